"""The CPU's one-call paths for few tags: right when they answer, and declining whenever they could be wrong."""

from math import inf, nan

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.chain.backends import numba_cpu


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
    scores = compare(*problem(tags, 5, 260, own=own))
    assert numba_cpu.smooth(scores, None, "none") is not None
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
    assert numba_cpu.smooth(scores, None, "total") is None
    assert numba_cpu.decode(scores) is None


def test_one_row_split_between_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        compare(*problem(3, 1, 2500))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("tags", [2, 4, 5, 16])
def test_ties_in_float32(tags):
    emissions, transitions, options = problem(tags, 40, 9, dtype=torch.float32)
    options = {name: value.round() if name != "mask" else value for name, value in options.items()}
    fast, plain = (
        gd.LinearChain(emissions.round(), transitions.round(), **options, backend=b) for b in ("numba", "reference")
    )
    assert torch.equal(fast.decode(), plain.decode())
