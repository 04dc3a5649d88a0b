"""The CPU's one-call paths for few tags: right when they answer, and declining whenever they could be wrong."""

from math import inf, nan

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.chain.backends import numba_cpu
from tests.chain.problems import close, random_problem


def problem(tags, rows, length, scale=1.0, own=False, dtype=torch.float64):
    lead = (rows,) if own else ()
    emissions, mask = scale * torch.randn(rows, length, tags, dtype=dtype), torch.rand(rows, length) > 0.2
    mask[1:2] = False
    options = {
        "start": scale * torch.randn(*lead, tags, dtype=dtype),
        "end": scale * torch.randn(*lead, tags, dtype=dtype),
    }
    return (
        emissions.where(mask[..., None], nan),
        scale * torch.randn(*lead, tags, tags, dtype=dtype),
        options | {"mask": mask},
    )


def compare(emissions, transitions, options):
    fast, plain = (gd.LinearChain(emissions, transitions, **options, backend=name) for name in ("numba", "reference"))
    weights = torch.rand(len(emissions), dtype=emissions.dtype)
    torch.testing.assert_close(fast.expected_counts(weights), plain.expected_counts(weights), equal_nan=True)
    torch.testing.assert_close(fast.log_partition(), plain.log_partition(), equal_nan=True)
    assert torch.equal(fast.decode(), plain.decode())
    return fast._scores


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("tags", [1, 2, 3, 4, 9, 16])
def test_ordinary_scores_are_answered(tags, own):
    scores = compare(*problem(tags, 5 if tags < 16 else 35, 260, own=own))
    assert numba_cpu.smooth(scores, None, None, "none") is not None
    assert numba_cpu.decode(scores) is not None


@pytest.mark.parametrize("scale", [10, 30, 100, 400])
@pytest.mark.parametrize("zeros", [0, 0.3])
def test_sharp_scores_lose_nothing(scale, zeros):
    for tags in [2, 3, 3, 3, 5] * 5:
        emissions, transitions, options = problem(tags, 1, 12, scale)
        compare(*(part.where(torch.rand(part.shape) >= zeros, -inf) for part in (emissions, transitions)), options)


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("place", ["emissions", "transitions", "start", "end"])
@pytest.mark.parametrize("tags", [2, 3, 7])
def test_odd_scores_are_declined(place, value, tags):
    emissions, transitions, options = problem(tags, 1, 6)
    options["mask"] = None
    parts = {"emissions": emissions.nan_to_num_(0), "transitions": transitions, **options}
    parts[place].view(-1)[1] = value
    scores = gd.LinearChain(emissions, transitions, **options)._scores
    assert numba_cpu.smooth(scores, None, None, "total") is None
    assert numba_cpu.decode(scores) is None


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", ["shared", "row", "row start"])
@pytest.mark.parametrize("shape", [(1, 1500, 3), (2, 700, 6), (3, 40, 2), (37, 9, 4), (33, 20, 20)])
def test_the_loss_and_its_gradients(threads, kind, shape):
    """A long hole leaves some pieces empty, and a ban at each end leaves a zero among the masses."""
    drawn = random_problem(*shape, kind)
    drawn.mask[0, shape[1] // 4 : shape[1] // 2] = False
    drawn.start.detach()[..., 0] = drawn.end.detach()[..., -1] = -inf
    drawn = drawn.with_rubbish()
    fast, plain = drawn.chain("numba"), drawn.chain("reference")
    tags = plain.sample(1)[0].clamp(min=0)
    assert numba_cpu.smooth(fast._scores, tags, None, "row") is not None
    close(*([losses := chain.log_prob(tags), *drawn.gradients(losses)] for chain in (fast, plain)))


@pytest.mark.parametrize("lengths", [[0, 900, 1, 0, 2, 70], [5, 0, 3, 1] * 20, [0, 0, 4]])
def test_packed_rows_of_any_lengths(threads, lengths):
    emissions, transitions = (torch.randn(size, 3, dtype=torch.float64).requires_grad_() for size in (sum(lengths), 3))
    tags, weights, found = torch.randint(3, (sum(lengths),)), torch.randn(len(lengths), dtype=torch.float64), []
    tags[::7] = -100
    for backend in ("numba", "reference"):
        losses = gd.LinearChain(gd.Packed(emissions, lengths), transitions, backend=backend).log_prob(tags)
        found.append([losses, *torch.autograd.grad(losses, [emissions, transitions], weights)])
    close(*found)


@pytest.mark.parametrize("memory", ["short", "endless"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tags", [2, 4, 7, 16])
def test_a_long_row_decoded_from_guesses(threads, tags, dtype, memory):
    """If no tag can be left, every guess is wrong. The general kernels, which guess nothing, give the same bits."""
    emissions, transitions, options = problem(tags, 1, 13_000, dtype=dtype)
    if memory == "endless":
        transitions = transitions.where(torch.eye(tags, dtype=torch.bool), -inf)
    chain = gd.LinearChain(emissions, transitions, **options)
    assert torch.equal(numba_cpu.decode(chain._scores), chain.viterbi()[0])
    emissions[0, -100], options["mask"][0, -100] = nan, True
    assert numba_cpu.decode(chain._scores) is None


@pytest.mark.parametrize("tags", [2, 4, 5, 16])
def test_ties_in_float32(tags):
    emissions, transitions, options = problem(tags, 40, 9, dtype=torch.float32)
    options = {name: value.round() if name != "mask" else value for name, value in options.items()}
    fast, plain = (
        gd.LinearChain(emissions.round(), transitions.round(), **options, backend=b) for b in ("numba", "reference")
    )
    assert torch.equal(fast.decode(), plain.decode())
