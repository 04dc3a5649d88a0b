"""What a backend is given, and the loops it supplies.

A *slot* is one place in one factor's scope. Each holds the message from its factor to its variable. Variables, factors
and slots lie along the last axis, so that vectors run along them however few the states are.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gendisc_torch.chain.logspace import finite
from gendisc_torch.graph.ordering import Plan

UNDECIDED, QUEUED = -1, -2
"""What stands for a tied variable's label until ``settle`` has chosen it."""


class Group(NamedTuple):
    """Factors of one arity."""

    scopes: Tensor  # (factors, arity)
    scores: Tensor  # (batch or 1, states, ..., states, factors or 1)
    first_slot: int

    @property
    def slots(self) -> slice:
        return slice(self.first_slot, self.first_slot + self.scopes.numel())

    def part(self, first: int, count: int) -> "Group":
        """Return at most ``count`` of the factors."""
        scores = self.scores if self.scores.shape[-1] == 1 else self.scores[..., first : first + count]
        return Group(self.scopes[first : first + count], scores, self.first_slot + first * self.scopes.shape[1])


class Problem(NamedTuple):
    """A factor graph in a fixed number of contiguous tensors, as an operator takes it."""

    unary: Tensor  # (batch, states, variables); a dropped variable has one possible state
    scores: Tensor  # the groups' scores, flat and end to end
    scopes: Tensor  # (slots,) the variable in each
    mask: Tensor | None  # (batch, variables); a factor counts if all its variables are kept
    layout: Sequence[int]  # for each group: its factors, its arity, and the first and last sizes of its scores

    @property
    def pairwise(self) -> bool:
        return set(self.layout[1::4]) == {2}

    def groups(self) -> Iterator[Group]:
        states, slot, place = self.unary.shape[1], 0, 0
        for index in range(0, len(self.layout), 4):
            count, arity, rows, tables = self.layout[index : index + 4]
            size = rows * states**arity * tables
            scores = self.scores[place : place + size].view(rows, *[states] * arity, tables)
            yield Group(self.scopes[slot : slot + count * arity].view(count, arity), scores, slot)
            slot, place = slot + count * arity, place + size


class Schedule(NamedTuple):
    damping: float
    max_iter: int
    tol: float


class Messages(NamedTuple):
    """Where propagation stopped."""

    values: Tensor  # (batch, states, slots) logs, at most 0
    totals: Tensor  # (batch, states, variables): the unary scores plus the messages to each variable
    iterations: Tensor  # (batch,) int64
    residual: Tensor  # (batch,) the last iteration's largest |new - old| / (1 + |new|), before damping, up to 1

    @classmethod
    def empty(cls, problem: Problem) -> "Messages":
        """Allocate, with the messages at their first value."""
        unary, batch = problem.unary, problem.unary.shape[0]
        values = unary.new_zeros(batch, unary.shape[1], problem.scopes.shape[0])
        return cls(
            values, unary.new_empty(unary.shape), unary.new_empty(batch, dtype=torch.long), unary.new_empty(batch)
        )


Pair = tuple[Tensor, Tensor]
"""Something for the values, and something for the totals."""


class PairList(NamedTuple):
    """All the factors of a pairwise problem as one list, for the kernels. Factor f has slots 2f and 2f + 1."""

    scopes: Tensor  # (slots,)
    tables: Tensor  # (batch or 1, states, states, tables), each less its largest score
    table_of: Tensor  # (factors,) ascending
    by_variable: Tensor  # (slots,) the slots, sorted by their variable
    bounds: Tensor  # (variables + 1,) where each variable's slots begin in that

    @classmethod
    def of(cls, problem: Problem) -> "PairList":
        """This is a sort and reads no value, so it is done afresh for each call, on the device."""
        groups, scopes = list(problem.groups()), problem.scopes.int()
        rows, table_of, first = max(problem.layout[2::4]), [], 0
        for group in groups:
            stop = first + group.scores.shape[-1]
            table_of.append(
                torch.arange(first, stop, dtype=torch.int32, device=scopes.device).expand(len(group.scopes))
            )
            first = stop
        tables = [group.scores.expand(rows, -1, -1, -1) for group in groups]
        owners, by_variable = scopes.sort(stable=True)
        variables = torch.arange(problem.unary.shape[2] + 1, dtype=torch.int32, device=scopes.device)
        bounds = torch.searchsorted(owners, variables, out_int32=True)
        joined = torch.cat(tables, -1) if len(tables) > 1 else tables[0]
        joined = joined - finite(joined.amax((1, 2), keepdim=True))  # a large offset's rounding would never settle
        return cls(scopes, joined.contiguous(), torch.cat(table_of), by_variable.int(), bounds)


class Backend(Protocol):
    """A module with these functions. ``reference`` defines their results.

    The others take only pairwise problems, and plans that suit kernels.
    """

    def propagate(self, problem: Problem, schedule: Schedule, maximum: bool) -> Messages:
        """Update all messages at once, by sum-product or max-product, until an example's residual is below ``tol``."""

    def propagate_back(self, problem: Problem, schedule: Schedule, fixed: Pair, gradients: Pair) -> Messages:
        """Take gradients in the values and totals of a sum-product fixed point back through all iterations.

        The returned values are the gradients in the slots' cavities. The totals are the given ones plus those, and so
        the gradient in the unary scores. A message's gradient is the given one, plus its variable's total, less its own
        value. This iterates as propagation does. The gradients sum to 0 over the states, and are of order 1.
        """

    def settle(self, problem: Problem, values: Tensor, totals: Tensor, labels: Tensor, slack: float) -> None:
        """Fill in the ``UNDECIDED`` among the ``(batch, variables)`` labels, from max-product messages.

        A walk starts from the last of them and spreads to its undecided neighbours. Each variable takes the lowest
        state within ``slack`` of the best, given the labels so far. On a tree that gives a best labelling.
        """

    def sum_out(self, scores: Tensor, plan: Plan, marginals: bool) -> tuple[Tensor, Tensor]:
        """Return the log partition, and its gradient, which is the marginals, or else ``(batch, 0)``.

        ``scores`` is ``(batch, entries)`` float64: the table of each variable and then of each factor, end to end.
        """

    def curvature(self, scores: Tensor, plan: Plan, direction: Tensor) -> Tensor:
        """Return the marginals' derivative along ``direction``. By symmetry, this is also their backward."""

    def trace(self, scores: Tensor, plan: Plan, noise: Tensor | None) -> Tensor:
        """Return ``(1, batch, variables)`` best labels, or draws for ``(n, batch, variables, states)`` Gumbel noise.

        They are -100 in an example with no possible labelling.
        """
