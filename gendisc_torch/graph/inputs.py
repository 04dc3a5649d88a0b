"""Checking what users pass, and the checked graph that both methods of inference start from."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gendisc_torch.chain.inputs import step_mask
from gendisc_torch.chain.logspace import finite, widen, working_dtype
from gendisc_torch.checks import (
    IGNORE,
    as_integers,
    may_hold,
    require,
    require_device,
    require_labels,
    require_shape,
    require_tensor,
)
from gendisc_torch.graph.backends.interface import Problem


class Graph(NamedTuple):
    """Scores in one working dtype, on one device."""

    unary: Tensor  # (batch, variables, states)
    factors: list[tuple[Tensor, Tensor]]  # (factors, arity) scopes; (batch or 1, factors or 1, states, ...) scores
    mask: Tensor | None  # (batch, variables) booleans

    def placed(self, scopes: Tensor) -> Tensor:
        """Return scopes on the scores' device. They may have been given on the CPU."""
        return scopes.to(self.unary.device, non_blocking=self.unary.is_cuda)

    def counted(self, scopes: Tensor) -> Tensor:
        """Return whether each of ``(batch, factors)`` has all its variables."""
        assert self.mask is not None
        return self.mask[:, self.placed(scopes)].all(2)

    def kept_unary(self) -> Tensor:
        """Return the unary scores, where a dropped variable has only state 0 and so adds nothing."""
        if self.mask is None:
            return self.unary
        return self.unary.where(self.mask[..., None], self.unary.new_zeros(()).where(self.states() == 0, -inf))

    def states(self) -> Tensor:
        return torch.arange(self.unary.shape[2], device=self.unary.device)

    def restricted(self, allowed: Tensor) -> "Graph":
        return self._replace(unary=self.unary.where(allowed, -inf))

    def labelled(self, labels: Tensor) -> tuple["Graph", Tensor]:
        """Check labels or sets of them. Return the graph less the variables labelled -100, and labels with 0 there."""
        require_tensor(labels, "labels")
        require_device(labels, "labels", self.unary.device)
        if labels.dtype == torch.bool:
            require_shape(labels, "boolean labels", self.unary.shape)
            return self, labels
        require_shape(labels, "labels", self.unary.shape[:2])
        labels = as_integers(labels, "labels")
        labels = labels if self.mask is None else labels.where(self.mask, IGNORE)
        require_labels(labels, self.unary.shape[2], "labels")
        kept = labels != IGNORE
        return self._replace(mask=kept if may_hold(~kept) else None), labels.clamp(0, self.unary.shape[2] - 1)

    def problem(self) -> tuple[Problem, Tensor]:
        """Return what propagation takes, and the ``(batch,)`` float64 that was taken out of its unary scores."""
        unary = self.kept_unary().mT.contiguous()
        peaks = finite(unary.detach().amax(1, keepdim=True))
        scopes = [self.placed(own).flatten() for own, _ in self.factors] or [unary.new_zeros(0, dtype=torch.long)]
        scores = [own.movedim(1, -1).flatten() for _, own in self.factors] or [unary.new_zeros(0)]
        layout = [size for own, table in self.factors for size in (*own.shape, *table.shape[:2])]
        mask = None if self.mask is None else self.mask.contiguous()
        return Problem(unary - peaks, torch.cat(scores), torch.cat(scopes), mask, layout), widen(peaks).sum((1, 2))


def make_graph(
    unary: Tensor, factors: Sequence[tuple[Any, Tensor]], mask: Tensor | None, lengths: Tensor | None
) -> Graph:
    """Check the arguments of ``FactorGraph``, and bring the scores to float32, or to float64 if one is."""
    require_tensor(unary, "unary")
    if unary.dim() != 3 or unary.shape[2] == 0:
        raise ValueError(f"expected unary of shape (batch, variables, states), got {tuple(unary.shape)}")
    if not unary.is_floating_point():
        raise TypeError(f"expected unary of a floating-point dtype, got {unary.dtype}")
    (batch, variables, states), checked = unary.shape, []
    for index, group in enumerate(factors):
        if not isinstance(group, (tuple, list)) or len(group) != 2:
            raise TypeError(f"expected factors as a list of (scopes, scores) pairs, but factors[{index}] is no pair")
        scopes = make_scopes(group[0], f"factors[{index}]'s scopes")
        scores = group[1]
        name = f"factors[{index}]'s scores"
        if not scopes.is_cpu:
            require_device(scopes, f"factors[{index}]'s scopes on the CPU or", unary.device)
        require_scopes(scopes, variables, f"factors[{index}]'s scopes")
        count, table = scopes.shape[0], (states,) * scopes.shape[1]
        leading = [(), (count,), (batch, count), (batch, 1), (1, count), (1, 1)]
        require_shape(scores, name, *((*own, *table) for own in leading))
        require_device(scores, name, unary.device)
        checked.append((scopes, scores[(None,) * (2 + len(table) - scores.dim())]))
    dtype = working_dtype(unary.dtype, *(scores.dtype for _, scores in checked))
    return Graph(unary.to(dtype), [(own, scores.to(dtype)) for own, scores in checked], step_mask(unary, mask, lengths))


def make_scopes(given: Any, name: str) -> Tensor:
    """Return ``(factors, arity)`` int64 scopes, from a tensor or from lists."""
    scopes = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    if scopes.dim() != 2 or scopes.shape[1] == 0:
        raise ValueError(f"expected {name} of shape (factors, arity), got {tuple(scopes.shape)}")
    return as_integers(scopes, name)


def require_scopes(scopes: Tensor, variables: int, name: str) -> None:
    """Refuse a scope that is out of range or repeats a variable."""
    rule = "a scope names variables from 0 to one less than their number"
    require((scopes >= 0) & (scopes < variables), scopes, name, rule)
    for shift in range(1, scopes.shape[1] // 2 + 1):
        require(scopes != scopes.roll(shift, 1), scopes, name, "a scope must not repeat a variable")
