"""Particular graphs with known answers, bad arguments, and the plan of elimination."""

from math import inf, log

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.graph.backends import call_constant
from gendisc_torch.graph.exact import _on_host
from gendisc_torch.graph.ordering import make_plan
from tests.graph.problems import Problem, close

METHODS = pytest.mark.parametrize("method", ["exact", "loopy"])
PAIR = torch.tensor([[0, 1]])


def chain(count):
    return gd.graph.factorial_chain(count, 1)[0]


@METHODS
def test_an_impossible_state(method, engine):
    problem = Problem(
        torch.tensor([[[0, -inf], [0, 0]]], requires_grad=True), [(PAIR, torch.eye(2, requires_grad=True))]
    )
    graph = problem.graph(engine.device, method=method, backend=engine.backend)
    assert graph.map()[0].tolist() == [[0, 0]]
    close(graph.marginals()[0, :, 0], torch.tensor([1, 0.73106]), 1e-5)
    impossible = graph.log_prob(torch.tensor([[1, 0]], device=engine.device))
    assert impossible == -inf
    assert not any(own.any() for own in torch.autograd.grad(impossible, problem.leaves))


@METHODS
def test_rubbish_in_a_dropped_variable_is_never_read(method, engine):
    unary, scores = torch.randn(1, 3, 2), torch.randn(1, 2, 2, 2)
    expected = gd.FactorGraph(unary[:, :2], [(PAIR, scores[:, :1])]).log_prob(torch.tensor([[0, 1]]))
    unary[0, 2], scores[0, 1] = torch.nan, torch.nan
    problem = Problem(unary.requires_grad_(), [(chain(3), scores.requires_grad_())], torch.tensor([[1, 1, 0]]))
    graph = problem.graph(engine.device, method=method, backend=engine.backend, damping=0)
    found = graph.log_prob(torch.tensor([[0, 1, 77]], device=engine.device))
    close(found, expected, 1e-5)
    for own in torch.autograd.grad(found.sum() + graph.marginals().square().sum(), problem.leaves):
        assert own.isfinite().all() and not own[0, -1].any()
    assert graph.decode()[0, 2] == -100


@METHODS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_precision_over_many_variables(method, dtype):
    factors, labels = [(chain(512), torch.zeros(2, 2, dtype=dtype))], torch.zeros(2, 512).long()
    unary = torch.tensor([[0, 0], [8, 0]], dtype=dtype)[:, None].expand(2, 512, 2)
    found = gd.FactorGraph(unary, factors, method=method).log_prob(labels)
    assert found.dtype == torch.float32
    close(found, torch.tensor([-512 * log(2), -0.17173]), 1e-4)


@METHODS
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 2)])
def test_no_examples_variables_or_factors(method, shape):
    unary = torch.randn(shape, requires_grad=True)
    graph = gd.FactorGraph(unary, [(PAIR, torch.eye(2))] if shape[0] == 0 else [], method=method)
    labels = unary.argmax(2)
    close(graph.marginals(), unary.softmax(2), 1e-6)
    close(graph.log_prob(labels), unary.log_softmax(2).amax(2).sum(1), 1e-6)
    assert torch.equal(graph.decode(), labels) and graph.convergence().converged.all()
    (graph.loss(labels) + graph.marginals().sum()).backward()
    assert unary.grad.isfinite().all()


def test_an_offset_in_the_scores_does_not_keep_propagation_from_converging():
    factors = [(scopes, 1000 + torch.eye(5)) for scopes in gd.graph.grid(8, 8)]
    assert gd.FactorGraph(torch.randn(2, 64, 5) + 1000, factors, method="loopy").convergence().converged.all()


def test_reductions():
    graph = gd.FactorGraph(torch.randn(2, 3, 2), [(chain(3), torch.eye(2))])
    labels = torch.tensor([[0, 1, -100], [1, 1, 0]])
    for reduction, count in {"sum": 1, "mean": 2, "token_mean": 5}.items():
        close(graph.loss(labels, reduction=reduction), -graph.log_prob(labels).sum() / count, 1e-6)


def test_loopy_is_close_on_a_weakly_coupled_grid_and_warns_on_a_frustrated_one():
    unary = torch.randn(3, 25, 3)
    exact, loopy = (
        gd.FactorGraph(unary, [(own, 0.4 * torch.eye(3)) for own in gd.graph.grid(5, 5)], method=method)
        for method in ("exact", "loopy")
    )
    assert 0 < (loopy.marginals() - exact.marginals()).abs().max() < 0.003
    close(loopy.log_partition(), exact.log_partition(), 1e-3)
    clique = torch.combinations(torch.arange(5))
    frustrated = gd.FactorGraph(unary[:, :5], [(clique, -6 * torch.eye(3))], method="loopy", damping=0)
    with pytest.warns(RuntimeWarning, match="raise max_iter or damping"):
        assert not frustrated.convergence().converged.all()


@pytest.mark.parametrize(
    ("factors", "options", "error", "message"),
    [
        ([([[0, 3]], torch.eye(2))], {}, ValueError, r"scopes\[0, 1\] is 3, but a scope names variables from 0"),
        ([([[0, 1], [-1, 2]], torch.eye(2))], {}, ValueError, r"scopes\[1, 0\] is -1"),
        ([([[1, 1]], torch.eye(2))], {}, ValueError, "must not repeat"),
        ([([[0, 1, 0, 2]], torch.zeros(2, 2, 2, 2))], {}, ValueError, "must not repeat"),
        ([(PAIR, torch.eye(2)), (PAIR, torch.eye(3))], {}, ValueError, r"factors\[1\]'s scores of shape \(2, 2\) or"),
        ([(PAIR, torch.zeros(3, 2, 2))], {}, ValueError, r"got \(3, 2, 2\)"),
        ([([0, 1], torch.eye(2))], {}, ValueError, r"shape \(factors, arity\)"),
        ([(PAIR.float(), torch.eye(2))], {}, TypeError, "integer dtype"),
        ((PAIR, torch.eye(2)), {}, TypeError, "list of .scopes, scores. pairs"),
        ([], {"method": "bethe"}, ValueError, "exact or loopy"),
        ([], {"damping": 1}, ValueError, "damping"),
        ([], {"max_iter": 0}, ValueError, "max_iter"),
        ([], {"mask": torch.tensor([[0, -inf, 0]])}, ValueError, "additive"),
    ],
)
def test_bad_arguments_are_named(factors, options, error, message):
    with pytest.raises(error, match=message):
        gd.FactorGraph(torch.zeros(1, 3, 2), factors, **options)


def test_bad_queries_are_named():
    graph = gd.FactorGraph(torch.zeros(1, 2, 2), [(PAIR, torch.eye(2))], method="loopy")
    with pytest.raises(ValueError, match=r"labels\[0, 1\] is 2"):
        graph.log_prob(torch.tensor([[0, 2]]))
    with pytest.raises(ValueError, match='method="exact"'):
        graph.sample(1)
    with pytest.raises(ValueError, match="takes no sets"):
        graph.pseudo_loss(torch.ones(1, 2, 2).bool())


@pytest.mark.parametrize(("side", "size"), [(30, r"4 x 2\^31 entries \(64 GiB"), (80, r"at least 4 x 2\^61 entries")])
def test_too_wide_a_graph_is_refused_with_its_size_and_the_remedy(side, size):
    graph = gd.FactorGraph(torch.zeros(4, side**2, 2), [(own, torch.eye(2)) for own in gd.graph.grid(side, side)])
    with pytest.raises(ValueError, match=f'{size}.*memory_limit is 2 GiB: pass method="loopy"'):
        graph.marginals()


def test_a_large_tangled_graph_is_refused_without_a_search_for_an_order(monkeypatch):
    monkeypatch.delattr("scipy.sparse.linalg.spilu")
    (scopes,) = gd.graph.edge_list(torch.randint(20_000, (2, 60_000)))
    with pytest.raises(ValueError, match='method="loopy"'):
        gd.FactorGraph(torch.zeros(1, 20_000, 2), [(scopes, torch.eye(2))]).decode()


def test_the_order_is_good_however_the_variables_are_numbered():
    def plan(scopes, count):
        shuffled = torch.randperm(count)[scopes]
        return make_plan(shuffled.numpy().tobytes(), (2,), (len(scopes),), count, 2)

    children = torch.arange(1, 500)
    assert plan(torch.stack([(children - 1) // 3, children], 1), 500).width == 2
    assert plan(torch.cat(gd.graph.grid(6, 60)), 360).entries <= 360 * 2**7  # a sweep along its length


def test_a_structure_is_planned_once_and_again_when_it_changes(device):
    unary, scopes = torch.randn(1, 4, 2, device=device), torch.tensor([[0, 1], [1, 2]], device=device)
    problem = Problem(unary, [(scopes, torch.eye(2))])
    make_plan.cache_clear()
    problem.graph(device).marginals(), problem.graph(device).decode()
    assert make_plan.cache_info().misses == 1
    scopes[1, 1] = 3
    close(problem.graph(device).marginals(), Problem(unary.cpu(), [(scopes.cpu(), torch.eye(2))]).answers()[1], 1e-6)


def test_the_copy_of_a_devices_scopes_is_never_stale(device):
    edges = torch.tensor([[0, 1], [1, 2]], device=device)

    def copy():
        return call_constant(_on_host, edges.T).tolist()

    assert copy() == copy() == [[0, 1], [1, 2]]
    edges[1, 0] = 2
    torch.func.grad(lambda x: x * len(copy()))(torch.ones(()))
    assert copy() == [[0, 2], [1, 2]]


def test_builders():
    assert [own.tolist() for own in gd.graph.grid(2, 2, diagonals=True)[2:]] == [[[0, 3]], [[1, 2]]]
    assert [own.tolist() for own in gd.graph.factorial_chain(2, 2)] == [[[0, 2]], [[1, 3]], [[0, 1], [2, 3]]]
    edges = torch.tensor([[2, 0, 1, 1, 2], [0, 2, 1, 0, 0]])
    assert gd.graph.edge_list(edges)[0].tolist() == [[0, 1], [0, 2]]
    assert gd.graph.edge_list(edges, directed=True)[0].tolist() == [[0, 2], [1, 0], [2, 0]]
    assert gd.graph.edge_list(edges[:, :0])[0].shape == (0, 2)
    moves, skips = gd.graph.skip_chain(torch.tensor([4, 9, 4, 9, 4]), linked=torch.tensor([1, 1, 0, 1, 1]))
    assert torch.equal(moves, chain(5)) and skips.tolist() == [[0, 4], [1, 3]]
    with pytest.raises(ValueError, match=r"shape \(2, edges\), got \(5, 2\)"):
        gd.graph.edge_list(edges.T)
