"""Derivatives of every order and mode are right, on graphs with loops too."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import gendisc_torch as gd
from tests.graph.problems import close, random_problem

METHODS = pytest.mark.parametrize("method", ["exact", "loopy"])
QUERIES = {
    "log_prob": lambda graph: graph.log_prob(torch.tensor([[0, 1, 1, 0], [1, -100, 0, 0]], device=graph.unary.device)),
    "marginals": lambda graph: graph.marginals(),
    "factor_marginals": lambda graph: torch.cat([own.flatten() for own in graph.factor_marginals()]),
}


def query_of(name, method, widest=2, device="cpu"):
    problem = random_problem(2, variables=4, states=2, widest=widest, scale=0.3)
    options = {"method": method, "damping": 0.1, "max_iter": 30, "tol": 1e-10}
    return lambda *leaves: QUERIES[name](problem.graph(device, leaves=leaves, **options)), problem.leaves


@METHODS
@pytest.mark.parametrize("widest", [2, 3])
@pytest.mark.parametrize("name", QUERIES)
def test_first_derivatives(name, widest, method, device):
    assert gradcheck(*query_of(name, method, widest, device), fast_mode=True, nondet_tol=1e-12, rtol=1e-5, atol=1e-7)


@METHODS
@pytest.mark.parametrize("name", ["log_prob", "marginals"])
def test_forward_mode_and_second_derivatives(name, method):
    function, leaves = query_of(name, method)
    assert gradcheck(function, leaves, fast_mode=True, check_forward_ad=True, check_backward_ad=False, rtol=1e-5)
    assert gradgradcheck(function, leaves, fast_mode=True, rtol=1e-5)


@METHODS
def test_transforms_agree_with_autograd(method):
    function, leaves = query_of("log_prob", method)
    stacked = torch.stack([leaves[0].detach(), -leaves[0].detach()])
    found = torch.func.vmap(torch.func.grad(lambda unary: function(unary, *leaves[1:]).sum()))(stacked)
    for unary, own in zip(stacked, found, strict=True):
        close(own, torch.autograd.grad(function(unary.requires_grad_(), *leaves[1:]).sum(), unary)[0])

    def decode(unary):
        return gd.FactorGraph(unary, [([[0, 1], [1, 2]], torch.eye(2))], method=method).decode()

    assert torch.equal(torch.func.vmap(decode)(stacked), torch.stack([decode(own) for own in stacked]))


@pytest.mark.parametrize("name", ["loss", "marginals"])
def test_what_is_kept_for_backward_does_not_grow_with_the_iterations(name):
    def kept(iterations):
        crf, sizes = gd.GraphCRF(8, gd.graph.grid(6, 6), method="loopy", max_iter=iterations, tol=0), []
        with torch.autograd.graph.saved_tensors_hooks(lambda own: sizes.append(own.numel()) or own, lambda own: own):
            graph = crf(torch.randn(2, 36, 8, requires_grad=True))
            graph.loss(torch.zeros(2, 36).long()) if name == "loss" else graph.marginals()
        return sizes

    assert sum(kept(2)) == sum(kept(100))
    assert max(kept(2)) == 2 * 120 * 8  # the messages, and no table for each factor
