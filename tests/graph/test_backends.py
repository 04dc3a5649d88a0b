"""The kernels against the reference, on graphs with loops and at awkward sizes."""

from math import inf

import pytest
import torch

import gendisc_torch as gd
from tests.graph.problems import Problem, close, gradients, random_problem, same_with_gradients


def image(height, width, states, batch=2, dtype=torch.float64, holes=0.1):
    """Return a grid with a hub joined to every third pixel, and each way of sharing scores."""
    count = height * width
    spokes = torch.stack([torch.arange(2, count, 3), torch.zeros((count + 1) // 3 - (count % 3 == 2)).long()], 1)
    scopes = [*gd.graph.grid(height, width), spokes]
    shapes = [(), (batch, len(scopes[1])), (len(spokes),)]
    unary = torch.randn(batch, count, states, dtype=dtype)
    unary[..., 1:][torch.rand(batch, count, states - 1) < 0.2] = -inf
    factors = [
        (own, (0.3 * torch.randn(*shape, states, states, dtype=dtype)).requires_grad_())
        for own, shape in zip(scopes, shapes, strict=True)
    ]
    return Problem(unary.requires_grad_(), factors, torch.rand(batch, count) > holes if holes else None)


@pytest.mark.parametrize(
    ("height", "width", "states", "batch", "dtype"),
    [
        (17, 19, 2, 3, torch.float32),
        (5, 7, 5, 2, torch.float64),
        (3, 2, 33, 1, torch.float32),
        (2, 2, 1, 2, torch.float64),
        (40, 41, 8, 2, torch.float32),
        (2, 3, 3, 700, torch.float64),
    ],
)
def test_propagation_follows_the_reference(fast, height, width, states, batch, dtype):
    if fast.interpreted and height * width * states * batch > 3000:
        pytest.skip("too large for Triton's interpreter")
    problem, tolerance = image(height, width, states, batch, dtype), 2e-3 if dtype == torch.float32 else 1e-9
    options = {"max_iter": 3, "tol": 0, "damping": 0.25}
    graph, expected = problem.loopy(fast, **options), problem.graph(method="loopy", backend="reference", **options)
    same_with_gradients(graph.log_partition(), expected.log_partition(), problem, tolerance)
    same_with_gradients(graph.marginals(), expected.marginals(), problem, tolerance)
    close(graph.convergence().residual, expected.convergence().residual, tolerance)
    assert (graph.decode().cpu() != expected.decode()).double().mean() < 0.002


def test_each_example_stops_when_it_has_converged(engine):
    unary, strengths = torch.randn(1, 9, 2).expand(3, -1, -1), torch.tensor([0.0, 0.4, torch.nan])
    factors = [(scopes, strengths[:, None, None, None] * torch.eye(2)) for scopes in gd.graph.grid(3, 3)]
    graph = Problem(unary, factors).loopy(engine, max_iter=30, tol=1e-3)
    with pytest.warns(RuntimeWarning, match="not converge in 30") if engine.device == "cpu" else torch.no_grad():
        marginals = graph.marginals()
    converged, iterations, residual = (own.cpu() for own in graph.convergence())
    assert converged.tolist() == [True, True, False]
    assert iterations[0] == 1 and 5 < iterations[1] < 30 == iterations[2]
    assert residual[0] == 0 and 1e-4 < residual[1] < 1e-3
    assert marginals[2].isnan().all()
    alone = Problem(unary[1:2], [(scopes, own[1:2]) for scopes, own in factors]).loopy(engine, max_iter=30, tol=1e-3)
    close(alone.marginals(), marginals[1:2], 1e-6)


def test_tied_variables_settle_as_in_the_reference(fast):
    for seed in range(3 if fast.interpreted else 20):
        problem = random_problem(seed, variables=12, widest=2, tree=True, whole=True, holes=0.1)
        options = {"damping": 0.0, "max_iter": 13}
        expected = problem.graph(method="loopy", backend="reference", **options).decode()
        assert torch.equal(problem.loopy(fast, **options).decode().cpu(), expected)


def test_a_long_tied_chain_alternates(engine):
    """Every belief is uniform, so only the walk can tell that neighbours must differ."""
    count = 30 if engine.interpreted else 1500
    differ = torch.tensor([[-inf, 0], [0, -inf]])
    graph = Problem(torch.zeros(1, count, 2), [(gd.graph.factorial_chain(count, 1)[0], differ)]).loopy(engine)
    labels, score = graph.map()
    assert labels[0].tolist() == [1, 0] * (count // 2) and score == 0


@pytest.mark.parametrize(("height", "width", "states", "batch"), [(3, 4, 2, 19), (2, 3, 7, 1), (11, 10, 2, 2)])
def test_elimination_follows_the_reference(fast, height, width, states, batch):
    if fast.interpreted:
        height, batch = min(height, 3), min(batch, 2)
    problem = image(height, width, states, batch)
    graph, expected = (problem.graph(fast.device, backend=backend) for backend in (fast.backend, "reference"))
    same_with_gradients(graph.log_partition(), expected.log_partition(), problem)
    same_with_gradients(graph.marginals(), expected.marginals(), problem)
    assert torch.equal(graph.decode(), expected.decode())
    draws = [own.sample(2, generator=torch.Generator(fast.device).manual_seed(0)) for own in (graph, expected)]
    assert torch.equal(*draws)


@pytest.mark.parametrize("method", ["exact", "loopy"])
def test_a_second_run_gives_the_same_bits(method, device):
    problem = image(*((40, 40) if method == "loopy" else (4, 9)), 3, batch=20, dtype=torch.float32)
    graph = problem.graph(device, method=method, max_iter=10, tol=0)
    runs = [[graph.marginals(), graph.decode(), *gradients(graph.log_partition(), problem)] for _ in range(2)]
    assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["exact", "loopy"])
def test_nothing_waits_for_the_gpu_once_planned(method):
    crf = gd.GraphCRF(3, gd.graph.grid(4, 5), method=method).cuda()
    x, labels = torch.randn(2, 20, 3, device="cuda", requires_grad=True), torch.randint(3, (2, 20), device="cuda")
    crf.decode(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        graph = crf(x)
        (
            graph.loss(labels) + graph.pseudo_loss(labels) + graph.marginals().square().sum() + graph.map()[1].sum()
        ).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()

    with torch.no_grad():
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            found = crf(x).marginals(), crf.decode(x)
        x.normal_()
        captured.replay()
        assert torch.equal(found[0], crf(x).marginals()) and torch.equal(found[1], crf.decode(x))
