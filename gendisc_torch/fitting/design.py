"""The inputs of a linear model, prepared once for many gradients."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.matrices import Shares

Loss = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""From the ``(rows, scores)`` of the inputs, and any other weights, to the summed loss."""


_SMALL = 2**21
"""Products in one evaluation. Up to this, float64 costs next to nothing, and finds the optimum of awkward data."""


class Design:
    """A matrix, less the mean of each column if ``center``, so that shifted columns are as easy as centred ones.

    A sparse column is centred only if every row that counts stores it, so the matrix stays as sparse as it was.

    Args:
        x: ``(rows, features)``, dense or sparse CSR, float32 or float64.
        num_scores: How many scores each row gets.
        weights: ``(rows,)`` float64, how much each row counts.
        center: Whether the model has a bias to take up the means.

    Attributes:
        mean: What is taken off each column.
        squares: Each column's weighted sum of squares after that, in float64.
        uses: The weight of the rows in which each column is not zero, at most.
    """

    def __init__(self, x: Tensor, num_scores: int, weights: Tensor, *, center: bool) -> None:
        x = x.double() if (matrices.entries(x).numel() + x.shape[0]) * num_scores <= _SMALL else x
        self.x, self.weights, self.total = x, weights, float(weights.sum())
        shares, width = Shares(weights.new_zeros(len(weights), dtype=torch.long), weights, 1), x.shape[1]
        if not matrices.is_sparse(x):
            self.uses, mean, scatter = (moment[0] for moment in matrices.centred_moments(x, shares))
            self.mean = (mean * center).to(x.dtype)
            self.squares = scatter + self.uses * (mean - self.mean).square()
            return

        def sums(values: Tensor, by_row: Tensor = weights) -> Tensor:
            return matrices.totals(matrices.with_entries(x, values), shares._replace(weights=by_row), width)[0]

        self.uses = sums(torch.ones_like(x.values()))
        counted = (weights > 0).double()  # whole numbers, so that the comparison is exact
        everywhere = sums(torch.ones_like(x.values()), counted) == counted.sum()
        self.mean = (sums(x.values()) / self.total).where(everywhere & center, 0).to(x.dtype)
        self.squares = sums(self.rows.values().double().square())

    @cached_property
    def rows(self) -> Tensor:
        x, mean = self.x, self.mean
        if not mean.any():
            return x
        return matrices.with_entries(x, x.values() - mean[x.col_indices()]) if matrices.is_sparse(x) else x - mean

    @cached_property
    def columns(self) -> Tensor:
        return self.rows.t().to_sparse_csr() if matrices.is_sparse(self.x) else self.rows.T

    def differentiate(self, loss: Loss, weight: Tensor, bias: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Return ``loss(rows @ weight + bias, others)``, and its gradients in the scores and in the others.

        The bias may cover only the first scores.
        """
        scores = self.rows @ weight
        scores[:, : len(bias)] += bias
        inputs = [part.detach().requires_grad_() for part in (scores, *others)]
        with torch.enable_grad():
            value = loss(inputs[0], inputs[1:])
            return value.detach(), *torch.autograd.grad(value, inputs, materialize_grads=True)
