"""The CPU backend. This file hands tensors to the kernels beside it as arrays, without copying them."""

import numpy as np
from torch import Tensor

from gendisc_torch.graph.backends.interface import Messages, Pairs, Problem, Schedule
from gendisc_torch.graph.backends.numba_cpu.pairwise import propagate_kernel, settle_kernel
from gendisc_torch.kernels import cpu_threads
from gendisc_torch.kernels.numba_jit import Array

_NO_MASK = np.empty((0, 0), np.bool_)


def propagate(problem: Problem, schedule: Schedule, maximum: bool) -> Messages:
    messages = Messages.empty(problem)
    outputs = (output.numpy() for output in messages)
    propagate_kernel(_graph(problem), problem.unary.numpy(force=True), *outputs, *schedule, maximum, cpu_threads())
    return messages


def settle(problem: Problem, values: Tensor, totals: Tensor, labels: Tensor, slack: float) -> None:
    settle_kernel(_graph(problem), values.numpy(), totals.numpy(), labels.numpy(), slack)


def _graph(problem: Problem) -> tuple[Array, ...]:
    pairs = Pairs.of(problem)
    if pairs.bounds[0] != 0 or pairs.bounds[-1] != len(pairs.scopes):  # a compiler may put its own check off till later
        raise ValueError("a scope names a variable that is out of range")
    return *(part.numpy(force=True) for part in pairs), _NO_MASK if problem.mask is None else problem.mask.numpy()
