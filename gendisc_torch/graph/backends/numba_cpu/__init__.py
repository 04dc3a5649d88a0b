"""The CPU backend. This file hands tensors to the kernels beside it as arrays, without copying them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.graph.backends.interface import Messages, Pair, PairList, Problem, Schedule
from gendisc_torch.graph.backends.numba_cpu.elimination import eliminate_kernel
from gendisc_torch.graph.backends.numba_cpu.propagation import propagate_kernel, settle_kernel
from gendisc_torch.graph.ordering import Plan
from gendisc_torch.kernels import allocate, cpu_threads
from gendisc_torch.kernels.numba_jit import Array
from gendisc_torch.kernels.simd import LANES

_NO_MASK = np.empty((0, 0), np.bool_)
_NO_DRAWS = np.empty((0, 0, 0, 0)), np.empty((0, 0, 0), np.int64)


def propagate(problem: Problem, schedule: Schedule, maximum: bool) -> Messages:
    return _iterate(problem, schedule, maximum, [problem.unary[:0]] * 3)


def propagate_back(problem: Problem, schedule: Schedule, fixed: Pair, gradients: Pair) -> Messages:
    return _iterate(problem._replace(unary=gradients[1]), schedule, False, [*fixed, gradients[0]])


def settle(problem: Problem, values: Tensor, totals: Tensor, labels: Tensor, slack: float) -> None:
    settle_kernel(_graph(problem), *_arrays([values, totals, labels]), slack)


def sum_out(scores: Tensor, plan: Plan, marginals: bool) -> tuple[Tensor, Tensor]:
    found = allocate(scores, len(scores), scores.shape[1] if marginals else 0)
    return _eliminate(scores[None], plan, found.numpy(), *_NO_DRAWS), found


def curvature(scores: Tensor, plan: Plan, direction: Tensor) -> Tensor:
    found = allocate(scores, *scores.shape)
    _eliminate(torch.stack([scores, direction]), plan, found.numpy(), *_NO_DRAWS)
    return found


def trace(scores: Tensor, plan: Plan, noise: Tensor | None) -> Tensor:
    draws = np.empty((1, len(scores), 0, 0)) if noise is None else noise.numpy()
    labels = np.zeros((*draws.shape[:2], plan.shapes[0][0]), np.int64)
    _eliminate(scores[None], plan, np.empty((0, 0)), draws, labels)
    return torch.from_numpy(labels)


def _eliminate(scores: Tensor, plan: Plan, *arrays: Array) -> Tensor:
    value, program = scores.new_empty(scores.shape[1]), _arrays(plan.program(scores.device))
    threads, lanes = min(cpu_threads(), -(-len(value) // LANES)), min(LANES, len(value))
    room = [allocate(value, threads, len(scores), plan.table_entries * used, lanes) for used in (1, arrays[0].size > 0)]
    eliminate_kernel(program, scores.numpy(force=True), value.numpy(), *arrays, *_arrays(room), plan.states)
    return value


def _iterate(problem: Problem, schedule: Schedule, maximum: bool, back: list[Tensor]) -> Messages:
    messages = Messages.empty(problem)
    arrays = _arrays([problem.unary, *messages])
    propagate_kernel(_graph(problem), _arrays(back), *arrays, *schedule, maximum, cpu_threads())
    return messages


def _arrays(tensors: Iterable[Tensor]) -> tuple[Array, ...]:
    return tuple(tensor.numpy(force=True) for tensor in tensors)


def _graph(problem: Problem) -> tuple[Array, ...]:
    pairs = PairList.of(problem)
    if pairs.bounds[0] != 0 or pairs.bounds[-1] != len(pairs.scopes):  # a compiler may put its own check off till later
        raise ValueError("a scope names a variable that is out of range")
    return *_arrays(pairs), _NO_MASK if problem.mask is None else problem.mask.numpy()
