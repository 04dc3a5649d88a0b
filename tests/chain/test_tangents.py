"""Gradients through marginals, counts, entropy and KL: each fast backend against autograd on the float64 reference."""

from math import inf

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.chain.backends import reference
from tests.chain.problems import KINDS, close, random_problem


def results(problem, other, backend, method):
    chain = problem.chain(backend)
    if method == "kl":
        output = chain.kl(other.chain(backend))
        theirs = torch.autograd.grad(output.sum(), other.scores, retain_graph=True)
        return [output, *theirs, *problem.gradients(output)]
    if method == "expected_counts":
        weights = torch.linspace(0.5, 2, len(problem.mask), device=problem.mask.device)
        output = torch.cat([part.flatten() for part in chain.expected_counts(weights)[1:]])
    else:
        output = getattr(chain, method)()
    return [output, *problem.gradients(output)]


def compare(engine, problem, other, method, dtype, tolerance, monkeypatch):
    expected = results(problem, other, "reference", method)
    monkeypatch.setattr(reference, "scan", None)  # the kernels must do it all
    ours = [each.with_rubbish().to(engine.device, dtype) for each in (problem, other)]
    close(results(*ours, engine.backend, method), expected, tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["marginals", "pair_marginals", "entropy", "kl"])
def test_every_kind_of_transitions(fast, kind, method, monkeypatch):
    shape = (2, 5, 3) if fast.interpreted else (9, 70, 18)
    problem, other = random_problem(*shape, kind, banned=0.1), random_problem(*shape, "row start", seed=1)
    other.mask = problem.mask
    compare(fast, problem, other, method, torch.float64, 1e-10, monkeypatch)


@pytest.mark.parametrize("tags", [1, 4, 17, 65, 130])
@pytest.mark.parametrize("method", ["marginals", "expected_counts", "entropy"])
def test_any_number_of_tags_in_float32(fast, tags, method, monkeypatch):
    problem = random_problem(*(1, 4) if fast.interpreted else (5, 19), tags, banned=0.1 * (tags > 2))
    compare(fast, problem, problem, method, torch.float32, 2e-5, monkeypatch)


@pytest.mark.parametrize("method", ["marginals", "expected_counts", "entropy"])
def test_paths_that_underflow_keep_their_slopes(fast, method, monkeypatch):
    """Two runs of tags that never meet are level in the end, though each falls 200 nats behind."""
    problem = random_problem(1, 8, 4, "row", holes=0)
    with torch.no_grad():
        problem.emissions[:, :4, :2] -= 50
        problem.emissions[:, 4:, 2:] -= 50
        problem.transitions[:, :2, 2:] = problem.transitions[:, 2:, :2] = -inf
    compare(fast, problem, problem, method, torch.float32, 3e-4, monkeypatch)


@pytest.mark.parametrize("kind", ["shared", "row"])
@pytest.mark.parametrize("method", ["marginals", "pair_marginals", "entropy"])
def test_packed_equals_padded(engine, kind, method):
    problem, lengths = random_problem(4, 5, 3, kind), torch.tensor([3, 0, 5, 1])
    problem.mask = torch.arange(5) < lengths[:, None]
    problem = problem.to(engine.device)
    emissions, transitions, start, end = problem.scores
    packed = gd.Packed(emissions[problem.mask], lengths)
    actual = getattr(gd.LinearChain(packed, transitions, start=start, end=end, backend=engine.backend), method)()
    actual = actual.padded() if isinstance(actual, gd.Packed) else actual
    close([actual, *problem.gradients(actual)], results(problem, None, "reference", method))


def test_kl_is_infinite_if_a_banned_path_is_possible_at_all(engine):
    """Tag 1 is all but impossible in the first row, and a dead end in the second."""
    emissions = torch.tensor([[[0.0, -900], [0, 0]], [[0, 5], [0, -inf]]], device=engine.device, requires_grad=True)
    stay, banned = torch.eye(2, device=engine.device).log(), torch.tensor([0, -inf], device=engine.device)
    p, q = (gd.LinearChain(emissions, stay, start=start, backend=engine.backend) for start in (None, banned))
    assert p.kl(q).tolist() == [inf, 0]
    close(torch.autograd.grad(p.kl(q).sum(), emissions)[0], torch.zeros(2, 2, 2), 1e-6)


def test_an_overflowed_gradient_is_not_hidden(fast):
    """A gradient scaler must see it."""
    problem = random_problem(1, 3, 2, holes=0).to(fast.device)
    incoming = torch.zeros_like(problem.emissions).index_fill(2, torch.tensor(1, device=fast.device), -inf)
    (gradient,) = torch.autograd.grad(problem.chain(fast.backend).marginals(), problem.emissions, incoming)
    assert not gradient.isfinite().all()


def test_gradients_keep_their_precision_along_a_sequence(fast):
    if fast.interpreted:
        pytest.skip("too long for the interpreter")
    problem = random_problem(1, 50_000, 3, holes=0)
    for method in ("marginals", "entropy"):
        single, double = (
            results(problem.to(fast.device, dtype), None, fast.backend, method)[:2]
            for dtype in (torch.float32, torch.float64)
        )
        close(single, double, 5e-6)
