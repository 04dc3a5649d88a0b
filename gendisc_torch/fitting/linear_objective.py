"""The objective of a linear model, in coordinates that suit a solver."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gendisc_torch import matrices

Loss = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""From the ``(..., scores)`` of the inputs, and any other weights, to the summed loss."""

_VARIANCE = 0.1  # a rough p(1 - p) for one label of one row near the optimum


class LinearObjective:
    """``loss(x @ weight.T + bias, others) + l2 / 2 |weight, others|^2``, as a function of one flat point.

    The point is for centred columns, and each coordinate is in units of its own curvature. So shifted or
    badly scaled columns are as easy as standardised ones, while the optimum stays what it was.

    Args:
        x: ``(..., features)``, dense or sparse CSR, in the dtype to work in.
        row_weights: ``(...)`` float64, how much each row counts in ``loss``.
        loss: The summed loss.
        shapes: Those of the weight, the bias and the others.
        l2: The weight of the penalty.
    """

    def __init__(self, x: Tensor, row_weights: Tensor, loss: Loss, shapes: Sequence[torch.Size], l2: float) -> None:
        self.loss, self.steps, self.shapes = loss, x.shape[:-1], [torch.Size(reversed(shapes[0])), *shapes[1:]]
        weights, total = row_weights.reshape(-1, 1), float(row_weights.sum())
        self.rows, self.columns, self.mean = matrices.center(x if x.dim() == 2 else x.flatten(0, -2), weights / total)
        entries = matrices.entries(self.columns).double()
        squares, uses = (
            matrices.multiply(matrices.with_entries(self.columns, part), weights) for part in (entries**2, entries != 0)
        )
        # The true diagonal grows with a column's uses. Its square root serves better, as frequent features overlap.
        diagonal = self._spread(squares / uses.sqrt().clamp(min=1), total**0.5, (total / shapes[1].numel()) ** 0.5)
        penalized = self._spread(1, 0, 1)
        curvature = _VARIANCE * diagonal + l2 * penalized
        self.unit, self.penalized = curvature.where(curvature > 0, 1).rsqrt().to(x.dtype), penalized.to(x.dtype)
        self.l2 = l2 * self.penalized

    def __call__(self, point: Tensor) -> tuple[float, Tensor]:
        """Return the value and the gradient."""
        flat = point * self.unit
        weight, bias, *others = self._split(flat)
        scores = (self.rows @ weight).add_(bias).view(*self.steps, -1)
        inputs = [part.detach().requires_grad_() for part in (scores, *others)]
        with torch.enable_grad():
            value = self.loss(inputs[0], inputs[1:])
            errors, *gradients = torch.autograd.grad(value, inputs)
        errors = errors.reshape(-1, len(bias))
        gradient, shrinkage = (
            torch.cat([part.flatten() for part in (self.columns @ errors, errors.sum(0), *gradients)]),
            self.l2 * flat,
        )
        return float(value.detach() + (shrinkage * flat).sum() / 2), gradient.add_(shrinkage).mul_(self.unit)

    def l1_weights(self, l1: float) -> Tensor | None:
        """Return the weight of each coordinate's absolute value in the penalty ``l1 |weight, others|_1``."""
        return l1 * self.penalized * self.unit if l1 else None

    def parameters(self, point: Tensor) -> list[Tensor]:
        """Return the weight, bias and others that ``point`` stands for."""
        weight, bias, *others = self._split(point * self.unit)
        return [weight.T, bias - self.mean.double() @ weight.double(), *others]

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _spread(self, weight: Tensor | float, bias: float, others: float) -> Tensor:
        """Return a float64 point with the given value in each of its parts."""
        flat = self.mean.new_full((sum(shape.numel() for shape in self.shapes),), others, dtype=torch.float64)
        parts = self._split(flat)
        parts[0][:], parts[1][:] = weight, bias
        return flat
