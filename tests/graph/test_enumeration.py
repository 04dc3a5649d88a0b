"""Elimination on any small graph, and propagation on trees, against a sum over all labellings."""

from dataclasses import replace
from math import inf

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gendisc_torch as gd
from gendisc_torch.chain.logspace import log_ratio, logsumexp
from tests.graph.problems import close, random_problem, same_with_gradients


def problems(**fixed):
    drawn = {
        "seed": st.integers(0, 10_000),
        "batch": st.integers(1, 3),
        "variables": st.sampled_from([5, 6, 4, 2, 1, 0]),
        "states": st.sampled_from([3, 2, 1]),
        "widest": st.sampled_from([2, 3, 4]),
        "banned": st.sampled_from([0.1, 0.0, 0.3]),
        "holes": st.sampled_from([0.0, 0.3]),
        "scale": st.sampled_from([1.0, 400.0]),
        "whole": st.booleans(),
    }
    return st.builds(random_problem, **drawn | {name: st.just(value) for name, value in fixed.items()})


def check_sums(problem, graph, tolerance):
    value, marginals, _ = problem.answers()
    same_with_gradients(graph.log_partition(), value, problem, tolerance)
    same_with_gradients(graph.marginals(), marginals, problem, tolerance)


def check_best(problem, graph):
    labels, score = graph.map()
    best = problem.answers()[2]
    close(score, best)
    absent = (best == -inf)[:, None] | (False if problem.mask is None else ~problem.mask)
    assert torch.equal(labels.cpu() == -100, absent.expand_as(labels))
    close(graph.score(labels).cpu()[best != -inf], best[best != -inf])


def test_elimination_is_exact(engine):
    @settings(max_examples=4 if engine.interpreted else 50)
    @given(problem=problems())
    def check(problem):
        graph = problem.graph(engine.device, backend=engine.backend)
        check_sums(problem, graph, 1e-8)
        check_best(problem, graph)

    check()


def test_propagation_is_exact_on_trees(engine):
    @settings(max_examples=4 if engine.interpreted else 40)
    @given(problem=problems(tree=True, **({} if engine.backend == "reference" else {"widest": 2})))
    def check(problem):
        graph = problem.loopy(engine, damping=0.0, max_iter=10)
        check_sums(problem, graph, 1e-7)
        check_best(problem, graph)

    check()


@pytest.mark.parametrize("widest", [2, 3])
def test_damped_max_product_agrees_with_itself_under_ties(widest):
    for seed in range(25):
        problem = random_problem(seed, variables=7, states=2, widest=widest, tree=True, whole=True, banned=0.05)
        check_best(problem, problem.graph(method="loopy", leaves=[own.float() for own in problem.leaves]))


@pytest.mark.parametrize("options", [{}, {"method": "loopy", "damping": 0.0}], ids=["exact", "loopy"])
@settings(max_examples=25)
@given(data=st.data())
def test_labels_sets_and_evidence(options, data):
    problem = data.draw(problems(tree=bool(options), variables=4))
    (batch, variables, states), graph = problem.unary.shape, problem.graph(**options)
    kept = torch.ones(batch, variables, dtype=torch.bool) if problem.mask is None else problem.mask
    labellings, scores = problem.enumerate()
    value, gold = logsumexp(scores, 1), torch.randint(states, (batch, variables))

    picked = scores.gather(1, ((gold * kept) @ states ** torch.arange(variables))[:, None])[:, 0]
    same_with_gradients(graph.log_prob(gold), log_ratio(picked, value), problem)
    unmasked = replace(problem, mask=None).graph(**options)
    same_with_gradients(unmasked.log_prob(gold.where(kept, -100)), log_ratio(picked, value), problem)

    allowed = torch.rand(batch, variables, states) < 0.7
    fits = (allowed | ~kept[..., None])[:, torch.arange(variables), labellings].all(2)
    same_with_gradients(graph.log_prob(allowed), log_ratio(logsumexp(scores.where(fits, -inf), 1), value), problem)

    observed = torch.rand(batch, variables) < 0.4
    agrees = ~observed[..., None] | (gold[..., None] == torch.arange(states))
    expected = replace(problem, unary=problem.unary.where(agrees, -inf)).answers()[1]
    close(graph.clamp(gold.where(observed, 99), observed=observed).marginals(), expected)
    close(graph.clamp(agrees).marginals(), expected)


@pytest.mark.parametrize("options", [{}, {"method": "loopy", "damping": 0.0}], ids=["exact", "loopy"])
def test_factor_marginals_are_the_gradient_in_each_factors_scores(options):
    problem = random_problem(3, batch=4, variables=6, tree=True, banned=0.1, holes=0.2)
    problem.factors = [
        (scopes, own.detach().expand(4, len(scopes), *[3] * scopes.shape[1]).clone().requires_grad_())
        for scopes, own in problem.factors
    ]
    expected = torch.autograd.grad(problem.answers()[0].sum(), problem.leaves[1:], materialize_grads=True)
    for found, own in zip(problem.graph(**options).factor_marginals(), expected, strict=True):
        close(found, own)


@settings(max_examples=25)
@given(problem=problems(variables=4, scale=1.0))
def test_pseudo_likelihood_is_the_product_of_the_conditionals(problem, device):
    batch, variables, states = problem.unary.shape
    gold = torch.randint(states, (batch, variables)) * (1 if problem.mask is None else problem.mask)
    labellings, scores = problem.enumerate()
    same = labellings == gold[:, None]
    picked, expected = logsumexp(scores.where(same.all(2), -inf), 1), 0
    for variable in range(variables):
        others = (same | (torch.arange(variables) == variable)).all(2)
        expected = expected - log_ratio(picked, logsumexp(scores.where(others, -inf), 1))
    same_with_gradients(problem.graph(device).pseudo_loss(gold.to(device), reduction="none"), expected, problem)


def test_samples_follow_the_distribution(device):
    problem = random_problem(1, variables=4, banned=0.05, holes=0.2, scale=0.4)
    draws = problem.graph(device).sample(20_000, generator=torch.Generator(device).manual_seed(0)).cpu()
    assert torch.equal(draws == -100, ~problem.mask.expand_as(draws))
    for row, scores in enumerate(problem.enumerate()[1].detach()):
        counts = (draws[:, row].clamp(min=0) @ 3 ** torch.arange(4)).bincount(minlength=len(scores))
        assert counts[scores == -inf].sum() == 0
        expected = 20_000 * scores.softmax(0)
        assert scipy.stats.chisquare(counts[scores != -inf], expected[scores != -inf]).pvalue > 1e-3


@pytest.mark.parametrize("method", ["exact", "loopy"])
@pytest.mark.parametrize("whole", [False, True], ids=["real", "tied"])
def test_a_chain_equals_linear_chain(method, whole, device):
    emissions, moves = (torch.randn(*shape, device=device).double() for shape in [(4, 9, 3), (4, 8, 3, 3)])
    emissions, moves = (emissions.round(), moves.round()) if whole else (emissions, moves)
    moves[..., 0, 1], lengths, tags = -inf, torch.tensor([9, 4, 1, 0]), torch.randint(1, 3, (4, 9), device=device)
    chain = gd.LinearChain(emissions, moves, lengths=lengths)
    graph = gd.FactorGraph(emissions, [(gd.graph.factorial_chain(9, 1)[0], moves)], lengths=lengths, method=method)
    close(graph.log_partition(), chain.log_partition())
    close(graph.log_prob(tags), chain.log_prob(tags))
    close(graph.marginals(), chain.marginals())
    close(graph.factor_marginals()[0], chain.pair_marginals())
    close(graph.map()[1], chain.viterbi()[1])
    assert torch.equal(graph.decode(), chain.decode())
