"""Grids, sized as batch, side, states. Propagation runs 50 iterations at damping 0.5, and never stops early.

Install PGMax with ``pip install --no-deps pgmax absl-py``, beside JAX. Then delete the ``tests`` package that it puts
in site-packages, which would hide this repository's.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from racing import Contender, Entrant, Race, Work, largest_difference, share_that_differ

import gendisc_torch as gd

ITERATIONS = 50
HEADLINE = ["16,128,2", "16,128,8"]
LOOPY = {
    "loopy marginals": ["4,16,2", *HEADLINE, "1,128,5", "256,16,3", "4,32,21"],
    "loopy decode": ["4,16,2", *HEADLINE],
}
GRADIENTS = {"Bethe loss and gradients": "loopy marginals", "gradients of loopy marginals": "Bethe loss and gradients"}
"""These have no peer, and each is set beside a simpler task."""

GROWING = {
    "loopy marginals": ["16,32,2", "16,64,2", "16,128,2", "16,256,2"],
    "exact marginals": ["64,4x256,2", "64,4x1024,2", "64,4x4096,2"],
}
"""Each size has four times the factors of the one before, so a linear cost gives a ratio of 0.25."""


class Problem:
    def __init__(self, size: str, device: str) -> None:
        batch, sides, states = size.split(",")
        height, width = (int(side) for side in (sides.split("x") * 2)[:2])
        generator = torch.Generator().manual_seed(0)
        self.unary = torch.randn(int(batch), height * width, int(states), generator=generator).to(device)
        self.factors = [
            (
                scopes,
                (0.5 * torch.eye(int(states)) + 0.2 * torch.randn(int(states), int(states), generator=generator)).to(
                    device
                ),
            )
            for scopes in gd.graph.grid(height, width, device=device)
        ]


def ours(task: str, problem: Problem) -> Contender:
    options: dict[str, Any] = {} if "exact" in task else {"method": "loopy", "max_iter": ITERATIONS, "tol": 0}
    unary, tables = problem.unary.detach(), [scores.detach() for _, scores in problem.factors]
    factors, labels = [(scopes, own) for (scopes, _), own in zip(problem.factors, tables, strict=True)], unary.argmax(2)
    if "gradients" not in task:
        method = gd.FactorGraph.decode if "decode" in task else gd.FactorGraph.marginals
        return Contender(lambda: method(gd.FactorGraph(unary, factors, **options)))
    leaves = [own.requires_grad_() for own in (unary, *tables)]

    def run() -> Any:
        graph = gd.FactorGraph(unary, factors, **options)
        return torch.autograd.grad(graph.loss(labels) if "loss" in task else graph.marginals().square().sum(), leaves)

    return Contender(run, lambda _: None, grad=True)


def at_size(task: str, size: str, other: Problem) -> Contender:
    return ours(task, Problem(size, other.unary.device.type))


def pgmax(task: str, problem: Problem) -> Contender:
    """On the CPU it is given as many grids as take it a few seconds."""
    import jax
    import jax.extend.backend

    jax.lib.xla_bridge = jax.extend.backend  # where PGMax looks for it
    from pgmax import fgraph, fgroup, infer, vgroup

    (batch, count, states), cuda = problem.unary.shape, problem.unary.is_cuda
    variables = vgroup.NDVarArray(num_states=states, shape=(count,))
    graph, named = fgraph.FactorGraph(variable_groups=variables), variables[:]
    for scopes, scores in problem.factors:
        pairs = [[named[first], named[second]] for first, second in scopes.tolist()]
        graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=scores.numpy(force=True)))
    propagation = infer.build_inferer(graph.bp_state, backend="bp")
    temperature, read = (0.0, infer.decode_map_states) if "decode" in task else (1.0, infer.get_marginals)

    def solve(unary: Any) -> Any:
        start = propagation.init(evidence_updates={variables: unary})
        end = propagation.run(start, num_iters=ITERATIONS, damping=0.5, temperature=temperature)
        return read(propagation.get_beliefs(end))[variables]

    rows = batch if cuda else min(batch, max(2, 2**20 // (count * states**2)))
    jax.config.update("jax_enable_x64", False)
    unary = jax.device_put(problem.unary[:rows].numpy(force=True), jax.devices("gpu" if cuda else "cpu")[0])
    compiled = jax.jit(jax.vmap(solve))
    return Contender(lambda: jax.block_until_ready(compiled(unary)), np.array, rows / batch)


def pgmpy(problem: Problem) -> Contender:
    """It takes one grid at a time, on the CPU, and eliminates afresh for each variable's marginal."""
    from pgmpy.factors.discrete import DiscreteFactor
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteMarkovNetwork

    batch, count, states = problem.unary.shape
    factors = [DiscreteFactor([index], [states], own.exp().tolist()) for index, own in enumerate(problem.unary[0])]
    for scopes, scores in problem.factors:
        factors += [DiscreteFactor(scope, [states] * 2, scores.exp().tolist()) for scope in scopes.tolist()]
    network = DiscreteMarkovNetwork([tuple(factor.variables) for factor in factors[count:]])
    network.add_factors(*factors)
    solver = VariableElimination(network)

    def run() -> Any:
        found = np.stack([solver.query([variable], show_progress=False).values for variable in range(count)])
        return (found / found.sum(1, keepdims=True))[None]

    return Contender(run, share=1 / batch)


def least_work(size: str) -> Work:
    """Each iteration reads and writes every message, and adds each entry of a table into it."""
    batch, side, states = map(int, size.split(","))
    entries = ITERATIONS * batch * 4 * side * (side - 1) * states
    return Work(8 * entries, 2 * entries * states)


def races(device: str) -> Iterator[Race]:
    for task, sizes in LOOPY.items():
        for size in sizes:
            yield Race(
                task,
                size,
                functools.partial(Problem, size, device),
                {"gendisc": functools.partial(ours, task), "PGMax": functools.partial(pgmax, task)},
                share_that_differ if "decode" in task else largest_difference,
                targets={"PGMax": 10 if device == "cuda" else 3} if size in HEADLINE else {},
                work=least_work(size) if size in HEADLINE else None,
                chart="loopy marginals on grids" if (task, size) == ("loopy marginals", HEADLINE[0]) else None,
            )
    for size in ("1,4,2", "64,10,2"):
        entrants: dict[str, Entrant] = {"gendisc": functools.partial(ours, "exact"), "pgmpy": pgmpy}
        targets: dict[str, float] = {"pgmpy": 200} if size == "64,10,2" else {}
        yield Race("exact marginals", size, functools.partial(Problem, size, device), entrants, targets=targets)
    for (task, simpler), size in itertools.product(GRADIENTS.items(), ["4,16,2", *HEADLINE]):
        make, entrants = functools.partial(Problem, size, device), {"gendisc": functools.partial(ours, task)}
        yield Race(task, size, make, entrants, baselines={f"its {simpler}": functools.partial(ours, simpler)})
    for task, sizes in GROWING.items():
        for smaller, size in itertools.pairwise(sizes):
            make, entrants = functools.partial(Problem, size, device), {"gendisc": functools.partial(ours, task)}
            baselines = {"a quarter of the factors": functools.partial(at_size, task, smaller)}
            yield Race(f"{task}, growing", size, make, entrants, baselines=baselines)
