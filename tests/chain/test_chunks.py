"""Rows cut into chunks give what whole rows do."""

from math import inf, nan

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.chain import backends, shortcuts
from tests.chain.problems import KINDS, close, random_problem


@pytest.fixture
def cut(fast, monkeypatch):
    """Return a function that sets the number of chunks for each length of row, the chain of chunks included."""
    monkeypatch.setattr(shortcuts, "_cpu", lambda *_: None)
    backend = backends.load(fast.backend)
    return lambda counts: monkeypatch.setattr(backend, "count_chunks", lambda scores: counts.get(scores.mean_length, 1))


def results(chain, tags, scores):
    loss = chain.log_prob(tags)
    found = [loss, *torch.autograd.grad(loss, scores, torch.arange(1, len(loss) + 1).to(loss), retain_graph=True)]
    with torch.no_grad():
        found += [chain.log_partition(), chain.marginals(), chain.pair_marginals(), *chain.forward_pass()]
        found += chain.viterbi()
    return [part.values if isinstance(part, gd.Packed) else part for part in found]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("holes", [0, 0.7])
def test_every_kind_of_transitions(fast, cut, kind, holes):
    """Whole-number scores give many ties, and with many holes some chunks are empty."""
    if fast.interpreted and holes == 0:
        pytest.skip("one pattern is enough for the interpreter")
    batch, length, count = (2, 11, 4) if fast.interpreted else (5, 100, 33)
    cut({length: count} if fast.interpreted else {length: count, 2 * count: 5})
    problem = random_problem(batch, length, 3, kind, holes=holes, banned=0.03, whole=True).with_rubbish()
    problem = problem.to(fast.device)
    chain, oracle = problem.chain(fast.backend), problem.chain("reference")
    tags = oracle.sample(1)[0].clamp(min=0)
    tags[0, 3] = -100
    close(results(chain, tags, problem.scores), results(oracle, tags, problem.scores), 1e-10)


@pytest.mark.parametrize("tags", [1, 5, 16, 33])
def test_float32_with_scores_that_underflow(fast, cut, tags):
    length = 6 if fast.interpreted else 70
    cut({length: 2 if fast.interpreted else 6})
    problem = random_problem(1, length, tags, scale=30, holes=0.1)
    with torch.no_grad():
        problem.transitions.masked_fill_(torch.ones(tags, tags).tril(-1).bool(), -inf)
    ours, oracle = problem.to(fast.device, torch.float32).chain(fast.backend), problem.chain("reference")
    with torch.no_grad():
        close(*([chain.log_partition(), chain.marginals(), *chain.viterbi()] for chain in (ours, oracle)), 3e-4)


@pytest.mark.parametrize("per_step", [False, True])
def test_packed_rows_of_uneven_length(fast, cut, per_step):
    cut({4: 3})
    emissions, transitions = torch.randn(16, 3), torch.randn((1, 15, 3, 3) if per_step else (4, 3, 3))
    scores = [part.to(fast.device, torch.float64).round().requires_grad_() for part in (emissions, transitions)]
    packed, tags = gd.Packed(scores[0], [2, 0, 13, 1]), torch.randint(3, (16,), device=fast.device)
    chains = (gd.LinearChain(packed, scores[1], backend=name) for name in (fast.backend, "reference"))
    close(*(results(chain, tags, scores) for chain in chains), 1e-10)


def test_an_unreachable_tag_that_fits_far_better_costs_no_digits(fast, cut):
    cut({12: 3})
    problem = random_problem(1, 12, 3, holes=0)
    with torch.no_grad():
        problem.emissions[..., 0] += 2**14
        problem.start[0] = problem.end[0] = problem.transitions[0, 1:] = problem.transitions[1:, 0] = -inf
    ours = problem.to(fast.device, torch.float32).chain(fast.backend)
    close(ours.marginals(), problem.chain("reference").marginals(), 1e-6)


def test_bad_impossible_and_empty_rows(fast, cut):
    cut({6: 2})
    emissions, tags = torch.zeros(4, 6, 2, device=fast.device), torch.zeros(4, 6, device=fast.device).long()
    emissions[0, 3, 1], emissions[1, 3] = nan, -inf
    chain = gd.LinearChain(emissions, torch.zeros(2, 2, device=fast.device), lengths=[6, 6, 0, 1], backend=fast.backend)
    for values in (chain.log_partition(), chain.log_prob(tags), chain.viterbi()[1]):
        assert values[0].isnan() and values[1:3].tolist() == [-inf, 0]
    assert chain.decode().tolist() == [[-100] * 6] * 3 + [[0] + [-100] * 5]
    assert not chain.marginals()[1:3].any()
    tags[3, 0] = 2
    if fast.device == "cpu":
        with pytest.raises(ValueError, match=r"tags\[3, 0\] is 2"):
            chain.log_prob(tags)
    else:
        assert chain.log_prob(tags)[3].isnan()


@pytest.mark.parametrize("chunked", [False, True])
def test_a_million_steps_in_float32(fast, request, chunked):
    if fast.interpreted:
        pytest.skip("too long for the interpreter")
    problem = random_problem(1, 10**6, 3, holes=0)
    with torch.no_grad():
        expected = problem.chain("numba").marginals(), problem.chain("numba").viterbi()[1]
    if chunked:
        request.getfixturevalue("cut")({10**6: 4000, 8000: 100})
    single = problem.to(fast.device, torch.float32)
    chain = single.chain(fast.backend)
    close(chain.marginals(), expected[0], 2e-6)
    close(single.gradients(chain.log_partition())[1].sum(), 10**6 - 1, 1e-6)
    close(problem.chain("numba").score(chain.decode().cpu()), expected[1], 1e-9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("batch", [1, 2**12])
def test_more_than_two_billion_scores(batch):
    """The emissions repeat every 2^10 steps, so the far end must look like the near one."""
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB")
    period, transitions = torch.randn(2**10, 32, device="cuda"), torch.randn(32, 32, device="cuda")
    emissions = period.repeat(2**16 + 2**12, 1).view(batch, -1, 32)
    large, small = gd.LinearChain(emissions, transitions), gd.LinearChain(period.repeat(2, 1)[None], transitions)
    assert emissions.numel() > 2**31
    close(large.expected_counts()[1][-1, -512:], small.marginals()[0, -512:], 1e-5)
    assert torch.equal(large.decode()[-1, -512:], small.decode()[0, -512:])
    del large, emissions
    torch.cuda.empty_cache()
