"""The CUDA backend. This file allocates and launches; the kernels beside it do the work."""

import functools
from math import inf
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.checks import IGNORE
from gendisc_torch.graph.backends.interface import Messages, Pair, PairList, Problem, Schedule
from gendisc_torch.graph.backends.triton_cuda.elimination import eliminate_kernel, trace_kernel
from gendisc_torch.graph.backends.triton_cuda.propagation import propagate_kernel, settle_kernel
from gendisc_torch.graph.ordering import Plan
from gendisc_torch.kernels.triton_jit import launch, power_of_two

_TILE_BYTES = 4096
_WARPS = 4
_RESIDENT = 4  # programs that one multiprocessor holds at once, given the cap on their registers


def propagate(problem: Problem, schedule: Schedule, maximum: bool) -> Messages:
    return _iterate(problem, schedule, "max" if maximum else "sum", [problem.unary] * 3)


def propagate_back(problem: Problem, schedule: Schedule, fixed: Pair, gradients: Pair) -> Messages:
    return _iterate(problem._replace(unary=gradients[1]), schedule, "back", [*fixed, gradients[0]])


def settle(problem: Problem, values: Tensor, totals: Tensor, labels: Tensor, slack: float) -> None:
    (graph, sizes), stacks = _graph(problem), labels.new_empty(labels.shape)
    arguments = (totals, values, *graph, labels, stacks, *sizes, slack)
    launch(settle_kernel, (len(labels),), *arguments, STATES=power_of_two(totals.shape[1]), BLOCK=1024, num_warps=1)


def sum_out(scores: Tensor, plan: Plan, marginals: bool) -> tuple[Tensor, Tensor]:
    return _eliminate(scores[:, None], plan, "marginals" if marginals else "sum")[:2]


def curvature(scores: Tensor, plan: Plan, direction: Tensor) -> Tensor:
    return _eliminate(torch.stack([scores, direction], 1), plan, "marginals")[1]


def trace(scores: Tensor, plan: Plan, noise: Tensor | None) -> Tensor:
    value, _, joints = _eliminate(scores[:, None], plan, "max" if noise is None else "sum")
    program, draws = plan.program(scores.device), 1 if noise is None else len(noise)
    labels = scores.new_empty(draws, len(scores), len(program.steps), dtype=torch.long)
    launch(
        trace_kernel,
        (draws * len(scores),),
        *(joints, noise, labels, program.steps, program.members),
        *(*labels.shape[1:], plan.states, plan.width, plan.entries),
        STATES=power_of_two(plan.states),
        num_warps=1,
    )
    return labels.where(value[:, None] != -inf, IGNORE)


def _eliminate(scores: Tensor, plan: Plan, mode: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the value of ``(batch, parts, entries)`` scores, the last part's marginals if asked, and the sums."""
    (batch, parts, given), program = scores.shape, plan.program(scores.device)
    tables = torch.nn.functional.pad(scores.detach(), (0, plan.table_entries - given))
    joints, value = scores.new_empty(batch, parts, plan.entries), scores.new_empty(batch)
    shares = tables.new_empty(tables.shape) if mode == "marginals" else None
    launch(
        eliminate_kernel,
        (batch,),
        *(tables, joints, value, shares, *program[:3]),
        *(len(program.steps), plan.states, plan.table_entries, plan.entries),
        MAXIMUM=mode == "max",
        PARTS=parts,
        STATES=power_of_two(plan.states),
        TILE=1024,
        num_warps=8,
    )
    return value, scores.new_empty(batch, 0) if shares is None else shares[:, -1, :given].contiguous(), joints


def _iterate(problem: Problem, schedule: Schedule, mode: str, back: list[Tensor]) -> Messages:
    messages, (graph, sizes) = Messages.empty(problem), _graph(problem)
    batch, states, variables = problem.unary.shape
    block = max(2, _TILE_BYTES // problem.unary.element_size() // power_of_two(states))
    room = _count_programs(problem.unary.device)
    members = max(1, min(room // batch, -(-max(len(problem.scopes), variables) // block)))
    arrivals, changes = problem.scopes.new_zeros(batch), problem.unary.new_empty(batch, members)
    launch(
        propagate_kernel,
        (min(batch, room // members), members),
        *(problem.unary, *graph, *back, *messages, arrivals, changes, batch, *sizes, *schedule),
        MODE=mode,
        STATES=power_of_two(states),
        BLOCK=block,
        MEMBERS=power_of_two(room),
        num_warps=_WARPS,
        maxnreg=65536 // (32 * _WARPS * _RESIDENT),
        launch_cooperative_grid=True,  # programs wait for each other, so all must run at once
    )
    return messages


def _graph(problem: Problem) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    pairs, (_, states, variables) = PairList.of(problem), problem.unary.shape
    if states * max(len(pairs.scopes), variables, states * pairs.tables.shape[3]) >= 2**31:
        raise ValueError("on CUDA, one example's messages and its scores must each have fewer than 2**31 entries")
    return (*pairs, problem.mask), (states, variables, len(pairs.scopes), len(pairs.tables), pairs.tables.shape[3])


@functools.cache
def _count_programs(device: torch.device) -> int:
    """Return how many programs can run at once. Triton's interpreter runs one."""
    return _RESIDENT * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
