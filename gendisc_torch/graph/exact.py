"""Variable elimination as differentiable operators, which look up their plan and check its size."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gendisc_torch.chain.logspace import widen
from gendisc_torch.graph import backends
from gendisc_torch.graph.inputs import Graph
from gendisc_torch.graph.ordering import Plan, make_plan
from gendisc_torch.kernels.registration import Gradients, Operator, is_traced, needs_grad, needs_plain_torch


class Structure(NamedTuple):
    """What the plan depends on, and the limit that it must keep."""

    scopes: Tensor  # on the CPU, flat and end to end
    arities: Sequence[int]
    counts: Sequence[int]
    variables: int
    states: int
    memory_limit: int
    backend: str

    def plan(self, batch: int) -> Plan:
        with torch._C._DisableFuncTorch():
            content = torch.func.debug_unwrap(self.scopes).numpy().tobytes()
        plan = make_plan(content, tuple(self.arities), tuple(self.counts), self.variables, self.states)
        if plan.steps is None or 8 * batch * plan.entries > self.memory_limit:
            largest, total = (_size(8 * batch * own) for own in (self.states**plan.width, plan.entries))
            raise ValueError(
                f"exact inference on this graph needs a table of {'at least ' * (plan.steps is None)}{batch} x "
                f"{self.states}^{plan.width} entries ({largest}; {total} for all tables), but memory_limit is "
                f'{_size(self.memory_limit)}: pass method="loopy", or use a smaller batch or a higher limit'
            )
        return plan


def _size(size: int) -> str:
    power = min(3, max(size, 1).bit_length() // 10)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def _flatten(graph: Graph, memory_limit: int, backend: str) -> tuple[Tensor, Structure]:
    """Return the scores as a backend takes them, having refused a graph that is too large."""
    batch, variables, states = graph.unary.shape
    scopes = [own if own.is_cpu else backends.call_constant(_on_host, own) for own, _ in graph.factors]
    joined = torch.cat([torch.zeros(0, dtype=torch.long, device="cpu"), *(own.flatten() for own in scopes)])
    arities, counts = [own.shape[1] for own in scopes], [own.shape[0] for own in scopes]
    structure = Structure(joined, arities, counts, variables, states, memory_limit, backend)
    if not is_traced(graph.unary):
        structure.plan(batch)
    tables = [graph.kept_unary().flatten(1)]
    for own, scores in graph.factors:
        flat = scores.flatten(2).expand(batch, own.shape[0], -1)
        tables.append((flat if graph.mask is None else flat.where(graph.counted(own)[..., None], 0)).flatten(1))
    return widen(torch.cat(tables, 1)), structure


def infer(graph: Graph, memory_limit: int, backend: str, marginals: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the log partition and, if asked for, the marginals of the variables and of each group's factors."""
    scores, structure = _flatten(graph, memory_limit, backend)
    if needs_plain_torch():
        value, found = _sum_out.run(scores, *structure[:6], "reference", marginals)
    else:
        value, found = _sum_out(scores, *structure, marginals or needs_grad(scores))
    if not marginals:
        return value, []
    shapes = [graph.unary.shape[1:], *((own.shape[0], *table.shape[2:]) for own, table in graph.factors)]
    parts = found.split([math.prod(shape) for shape in shapes], 1)
    return value, [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def trace(graph: Graph, memory_limit: int, backend: str, noise: Tensor | None) -> Tensor:
    """Return the best labels, or draws; see ``Backend.trace``."""
    scores, structure = _flatten(graph, memory_limit, backend)
    return cast(Tensor, backends.call_constant(_trace, scores.detach(), *structure, noise))


_COPIES = WeakIdKeyDictionary()


def _copy_to_host(scopes: Tensor) -> Tensor:
    """Read scopes from a GPU once, and again only when they have changed. The copy lives as long as they do."""
    if scopes.is_inference():  # it has no version
        return scopes.cpu().contiguous()
    owner = scopes if scopes._base is None else scopes._base
    views = _COPIES.setdefault(owner, {})
    key = (scopes.data_ptr(), scopes.shape, scopes.stride(), scopes._version)
    if (known := views.get(key)) is None:
        if len(views) >= 16:
            views.clear()
        known = views[key] = scopes.cpu().contiguous(), scopes.clone()
    # Writing through `.data`, or from another library, leaves the version as it was.
    torch._assert_async((scopes == known[1]).all(), "the scopes changed unseen by torch: pass a new tensor")
    return cast(Tensor, known[0].clone())


# An operator's arguments are flat: the scores, the seven parts of the structure, and its own.


def _runner(name: str) -> Callable[..., Any]:
    def run(scores: Tensor, *flat: Any) -> Any:
        structure = Structure(*flat[:7])
        plan = structure.plan(len(scores))
        backend = backends.load(structure.backend if len(scores) and plan.suits_kernels else "reference")
        return getattr(backend, name)(scores, plan, flat[7])

    return run


def _sum_out_backward(flat: Sequence[Any], outputs: Sequence[Tensor], gradients: Gradients, _: Any) -> Gradients:
    of_value, of_marginals = gradients
    found = 0 if of_value is None else of_value[:, None] * outputs[1]
    if of_marginals is not None:
        if torch.is_grad_enabled():
            found = found + _curvature.run(*flat[:7], "reference", of_marginals)
        else:
            found = found + _curvature(*flat[:8], of_marginals)
    return [cast(Tensor, found)]


def _fake_trace(scores: Tensor, *flat: Any) -> Tensor:
    draws = 1 if flat[7] is None else flat[7].shape[0]
    return scores.new_empty(draws, scores.shape[0], Structure(*flat[:7]).variables, dtype=torch.long)


_GRAPH = (
    "Tensor scores, Tensor scopes, SymInt[] arities, SymInt[] counts, SymInt variables, SymInt states, SymInt limit, "
    "str backend"
)

_on_host = Operator(
    "scopes_on_host(Tensor scopes) -> Tensor",
    run=_copy_to_host,
    fake=lambda scopes: scopes.new_empty(scopes.shape, device="cpu"),
)
_sum_out = Operator(
    f"sum_out({_GRAPH}, bool marginals) -> (Tensor, Tensor)",
    run=_runner("sum_out"),
    fake=lambda scores, *flat: (
        scores.new_empty(scores.shape[0]),
        scores.new_empty(scores.shape[0], scores.shape[1] if flat[7] else 0),
    ),
    backward=_sum_out_backward,
    keep_outputs=True,
)
_curvature = Operator(
    f"sum_out_curvature({_GRAPH}, Tensor gradient) -> Tensor",
    run=_runner("curvature"),
    fake=lambda scores, *_: scores.new_empty(scores.shape),
)
_trace = Operator(
    f"eliminate_and_trace({_GRAPH}, Tensor? noise) -> Tensor",
    run=_runner("trace"),
    fake=_fake_trace,
)
