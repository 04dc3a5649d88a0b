"""Every method on every backend, against a sum over all paths."""

from dataclasses import replace
from math import inf

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chain.problems import KINDS, close, enumerate_row, random_problem

PROBLEMS = st.builds(
    random_problem,
    batch=st.integers(1, 3),
    length=st.sampled_from([4, 3, 5, 2, 1, 0]),
    tags=st.sampled_from([3, 2, 1]),
    kind=st.sampled_from(KINDS),
    scale=st.sampled_from([1.0, 400.0]),
    holes=st.sampled_from([0.3, 0.0]),
    banned=st.sampled_from([0.15, 0.0, 0.4]),
    whole=st.booleans(),
    seed=st.integers(0, 10_000),
)


def one_hot(paths, count):
    return (paths[..., None] == torch.arange(count)).double()


def log_sum(scores):
    return scores.logsumexp(0) if len(scores) else scores.sum() - inf


def rows(problem):
    return [enumerate_row(problem, row) for row in range(len(problem.mask))]


def agree(problem, ours, actual, expected):
    """Compare values, and gradients, to which infinite values must add nothing."""
    expected = torch.stack(expected)
    close(actual, expected)
    close(ours.gradients(actual), problem.gradients(expected.where(expected.isfinite(), 0)), 1e-7)


def partition(problem, ours, chain):
    agree(problem, ours, chain.log_partition(), [log_sum(scores) for _, scores in rows(problem)])


def log_prob(problem, ours, chain):
    tags = torch.randint(problem.emissions.shape[2], problem.mask.shape)
    tags[torch.rand(tags.shape) < 0.2] = -100
    given = tags.where(problem.mask, 77).to(ours.mask.device)
    for method, normalise in ((chain.log_prob, True), (chain.score, False)):
        expected = []
        for (paths, scores), gold in zip(
            rows(replace(problem, mask=problem.mask & (tags != -100))), tags.where(problem.mask, -100), strict=True
        ):
            own = scores[(paths == gold).all(1)]
            expected.append(log_sum(own) - (log_sum(scores) if normalise and len(own) else 0))
        agree(problem, ours, method(given), expected)


def partial_labels(problem, ours, chain):
    allowed, expected = torch.rand(problem.emissions.shape) < 0.7, []
    for (paths, scores), sets in zip(rows(problem), allowed, strict=True):
        own = scores[(one_hot(paths, sets.shape[1]) * ~sets).sum((1, 2)) == 0]
        expected.append(log_sum(own) - (log_sum(scores) if len(own) else 0))
    agree(problem, ours, chain.log_prob(allowed.to(ours.mask.device)), expected)


def marginals(problem, ours, chain):
    count = problem.emissions.shape[2]
    expected = [torch.einsum("p,ptk->tk", scores.softmax(0), one_hot(paths, count)) for paths, scores in rows(problem)]
    agree(problem, ours, chain.marginals(), expected)


def pair_marginals(problem, ours, chain):
    (_, length, count), expected = problem.emissions.shape, []
    for (paths, scores), mask in zip(rows(problem), problem.mask, strict=True):
        before, times = torch.full_like(paths, -100), mask.nonzero()[:, 0]
        before[:, times[1:]] = paths[:, times[:-1]]
        expected.append(
            torch.einsum("p,pti,ptj->tij", scores.softmax(0), one_hot(before, count), one_hot(paths, count))[1:length]
        )
    agree(problem, ours, chain.pair_marginals(), expected)


def filtered(problem, ours, chain):
    _, length, count = problem.emissions.shape
    steps = [problem.emissions[:, :0]]
    for time in range(length):
        past = replace(problem, end=torch.zeros(count).double(), mask=problem.mask & (torch.arange(length) <= time))
        steps.append(
            torch.stack([scores.softmax(0) @ one_hot(paths[:, time], count) for paths, scores in rows(past)])[:, None]
        )
    agree(problem, ours, chain.filtered(), list(torch.cat(steps, 1)))


def best_paths(problem, ours, chain):
    n, expected_paths, expected_scores = 6, [], []
    for paths, scores in rows(problem):
        order = scores.argsort(descending=True, stable=True)[:n]
        expected_paths.append(torch.nn.functional.pad(paths[order], (0, 0, 0, n - len(order)), value=-100))
        expected_scores.append(torch.nn.functional.pad(scores[order], (0, n - len(order)), value=-inf))
    paths, scores = chain.topk(n)
    close(paths, torch.stack(expected_paths, 1))
    agree(problem, ours, scores.T, expected_scores)
    with torch.no_grad():
        close(chain.topk(n)[1], scores)
        close(list(chain.viterbi()), [paths[0], scores[0]])
    close([chain.decode(), *chain.viterbi()], [paths[0], paths[0], scores[0]])


def entropy(problem, ours, chain):
    agree(problem, ours, chain.entropy(), [-scores.softmax(0) @ scores.log_softmax(0) for _, scores in rows(problem)])


@pytest.mark.parametrize(
    "check", [partition, log_prob, partial_labels, marginals, pair_marginals, filtered, best_paths, entropy]
)
def test_method(engine, check):
    @settings(max_examples=15 if engine.interpreted else 60)
    @given(PROBLEMS)
    def run(problem):
        ours = problem.with_rubbish().to(engine.device)
        check(problem, ours, ours.chain(engine.backend))

    run()


@pytest.mark.parametrize(("kind", "other_kind"), [("shared", "row"), ("row", "step"), ("shared step", "row start")])
@pytest.mark.parametrize(("banned", "other_banned"), [(0, 0), (0.2, 0), (0, 0.1)])
def test_kl(engine, kind, other_kind, banned, other_banned):
    p = random_problem(3, 4, 3, kind, banned=banned)
    q = replace(random_problem(3, 4, 3, other_kind, banned=other_banned, seed=1), mask=p.mask)
    expected = []
    for (paths, scores), (other_paths, other_scores) in zip(rows(p), rows(q), strict=True):
        same = (paths[:, None] == other_paths).all(-1).double()
        value = scores.softmax(0) @ (scores.log_softmax(0) - same @ other_scores.log_softmax(0))
        expected.append(value if same.any(1).all() else value + inf)
    expected, ours = torch.stack(expected), [p.to(engine.device), q.to(engine.device)]
    actual = ours[0].chain(engine.backend).kl(ours[1].chain(engine.backend))
    close(actual, expected)
    gradients = torch.autograd.grad(actual.sum(), [*ours[0].scores, *ours[1].scores])
    close(list(gradients), list(torch.autograd.grad(expected[expected < inf].sum(), [*p.scores, *q.scores])))


@pytest.mark.parametrize("kind", ["shared", "step"])
def test_samples_follow_the_distribution(engine, kind):
    problem = random_problem(1, 4, 3, kind, scale=0.5, banned=0.15, seed=5)
    problem.mask[:] = torch.tensor([True, False, True, True])
    n = 150 if engine.interpreted else 20_000
    samples = problem.to(engine.device, torch.float32).chain(engine.backend).sample(n)[:, 0].cpu()
    paths, scores = enumerate_row(problem, 0)
    counts = (samples[:, None] == paths).all(-1).sum(0)
    assert 5 < len(paths) < 27
    assert counts.sum() == n  # no impossible path was drawn
    assert scipy.stats.chisquare(counts, scores.detach().softmax(0) * n).pvalue > 1e-3
