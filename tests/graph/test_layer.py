"""GraphCRF learns, takes batches of different graphs, and hands its distribution through wrappers."""

import pytest
import torch
from torch import distributed
from torch.utils import _pytree as pytree

import gendisc_torch as gd
from tests.graph.problems import close
from tests.layers.test_processes import assert_synchronised, process_group  # noqa: F401


@pytest.mark.parametrize(
    "options", [{}, {"method": "loopy"}, {"objective": "pseudo"}], ids=["exact", "bethe", "pseudo"]
)
def test_each_objective_recovers_the_couplings(options):
    structure, unary, couplings = gd.graph.grid(3, 3), torch.randn(1500, 9, 2), [0.8, -0.4]
    true = [(scopes, coupling * torch.eye(2)) for scopes, coupling in zip(structure, couplings, strict=True)]
    labels, crf = gd.FactorGraph(unary, true).sample(1)[0], gd.GraphCRF(2, structure, **options)
    optimizer = torch.optim.LBFGS(crf.parameters(), max_iter=15)

    def step():
        optimizer.zero_grad()
        (loss := crf.loss(unary, labels)).backward()
        return loss

    optimizer.step(step)
    found = torch.stack([(2 * table.trace() - table.sum()) / 2 for table in crf.tables()])
    close(found, torch.tensor(couplings), 0.05)


@pytest.mark.parametrize("method", ["exact", "loopy"])
def test_a_batch_of_different_graphs_is_their_union_in_any_numbering(method):
    crf, x, labels = gd.GraphCRF(3, method=method).double(), torch.randn(1, 7, 3).double(), torch.randint(3, (1, 7))
    crf.table_0.detach().normal_()
    triangle, star = torch.tensor([[0, 1, 2], [1, 2, 0]]), torch.tensor([[1, 1, 1], [0, 2, 3]])

    def loss(nodes, edges):
        return crf.loss(
            x[:, nodes], labels[:, nodes], structure=gd.graph.edge_list(torch.cat([edges, edges.flip(0)], 1))
        )

    order, union = torch.randperm(7), torch.cat([triangle, star + 3], 1)
    close(loss(order, order.argsort()[union]), loss(slice(3), triangle) + loss(slice(3, 7), star), 1e-7)


def test_dropped_features_reach_no_weight():
    crf, x = gd.GraphCRF(2, gd.graph.grid(1, 3), num_features=4), torch.randn(1, 3, 4)
    x[0, 1] = torch.nan
    crf.loss(x, torch.tensor([[0, -100, 1]])).backward()
    assert crf.weight.grad.isfinite().all() and crf.weight.grad.any()


def test_the_structure_survives_the_meta_device(device):
    with torch.device("meta"):
        crf = gd.GraphCRF(2, gd.graph.grid(2, 3))
    fitted, x = gd.GraphCRF(2, gd.graph.grid(2, 3)), torch.randn(2, 6, 2)
    crf.to_empty(device=device).load_state_dict(fitted.state_dict())
    close(crf(x.to(device)).marginals(), fitted(x).marginals(), 1e-6)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_ddp_synchronises_through_a_returned_graph(options, device):
    x, labels = torch.randn(2, 6, 4, device=device), torch.randint(2, (2, 6), device=device)
    crf = gd.GraphCRF(2, gd.graph.grid(2, 3), num_features=4, method="loopy").to(device)
    assert_synchronised(crf, lambda ddp: -ddp(x).log_prob(labels).sum(), **options)


@pytest.mark.parametrize("method", ["exact", "loopy"])
def test_a_graph_is_a_container(method):
    crf, x, labels = gd.GraphCRF(2, gd.graph.grid(2, 2), method=method), torch.randn(2, 4, 2), torch.zeros(2, 4).long()
    graph = crf(x, lengths=torch.tensor([4, 3]))
    detached = pytree.tree_map(torch.detach, graph)
    assert not detached.log_prob(labels).requires_grad
    close(detached.log_prob(labels), graph.log_prob(labels))
    close(distributed.utils._apply_to_tensors(torch.clone, graph).log_prob(labels), graph.log_prob(labels))


@pytest.mark.parametrize("method", ["exact", "loopy"])
def test_marginals_and_their_gradient_compile(method):
    crf, x = gd.GraphCRF(2, gd.graph.grid(2, 2), method=method), torch.randn(2, 4, 2, requires_grad=True)

    def loss(x):
        return crf(x).marginals().square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for found, expected in zip(
        *(torch.autograd.grad(own(x), [x, crf.table_0]) for own in (compiled, loss)), strict=True
    ):
        close(found, expected, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gd.GraphCRF(2)(x), "each call must pass structure="),
        (lambda x: gd.GraphCRF(2)(x, structure=gd.graph.grid(2, 2)), r"arities \[2\], got \[2, 2\]"),
        (lambda x: gd.GraphCRF(2)(x, structure=torch.tensor([[0], [1]])), "use gd.graph.edge_list"),
        (lambda x: gd.GraphCRF(3, gd.graph.grid(2, 2))(x), r"3 states\), got \(1, 4, 2\)"),
        (lambda x: gd.GraphCRF(2, gd.graph.grid(3, 3))(x), "but a scope names variables"),
        (lambda x: gd.GraphCRF(2, objective="bethe"), "likelihood or pseudo"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(1, 4, 2))
