"""The CUDA backend. This file allocates and launches; the kernels beside it do the work."""

import functools
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.graph.backends.interface import Messages, Pairs, Problem, Schedule
from gendisc_torch.graph.backends.triton_cuda.pairwise import propagate_kernel, settle_kernel
from gendisc_torch.kernels.triton_jit import launch, power_of_two

_TILE_BYTES = 4096
_WARPS = 4
_RESIDENT = 4  # programs that one multiprocessor holds at once, given the cap on their registers


def propagate(problem: Problem, schedule: Schedule, maximum: bool) -> Messages:
    messages, (graph, sizes) = Messages.empty(problem), _graph(problem)
    batch, states, variables = problem.unary.shape
    block = max(2, _TILE_BYTES // problem.unary.element_size() // power_of_two(states))
    room = _count_programs(problem.unary.device)
    members = max(1, min(room // max(batch, 1), -(-max(len(problem.scopes), variables) // block)))
    arrivals, changes = problem.scopes.new_zeros(batch), problem.unary.new_empty(batch, members)
    launch(
        propagate_kernel,
        (min(batch, room // members), members),
        *(problem.unary, *graph, *messages, arrivals, changes, batch, *sizes, *schedule),
        MAXIMUM=maximum,
        STATES=power_of_two(states),
        BLOCK=block,
        MEMBERS=power_of_two(room),
        num_warps=_WARPS,
        maxnreg=65536 // (32 * _WARPS * _RESIDENT),
        launch_cooperative_grid=True,  # programs wait for each other, so all must run at once
    )
    return messages


def settle(problem: Problem, values: Tensor, totals: Tensor, labels: Tensor, slack: float) -> None:
    (graph, sizes), stacks = _graph(problem), labels.new_empty(labels.shape)
    arguments = (totals, values, *graph, labels, stacks, *sizes, slack)
    launch(settle_kernel, (len(labels),), *arguments, STATES=power_of_two(totals.shape[1]), BLOCK=1024, num_warps=1)


def _graph(problem: Problem) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    pairs, (_, states, variables) = Pairs.of(problem), problem.unary.shape
    if states * max(len(pairs.scopes), variables, states * pairs.tables.shape[3]) >= 2**31:
        raise ValueError("on CUDA, one example's messages and its scores must each have fewer than 2**31 entries")
    return (*pairs, problem.mask), (states, variables, len(pairs.scopes), len(pairs.tables), pairs.tables.shape[3])


@functools.cache
def _count_programs(device: torch.device) -> int:
    """Return how many programs can run at once. Triton's interpreter runs one."""
    return _RESIDENT * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
