"""The inputs of a linear model, prepared once for many gradients."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gendisc_torch import matrices
from gendisc_torch.matrices import Shares

Loss = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""From the ``(rows, scores)`` of the inputs, and any other weights, to the summed loss."""

Shortcut = Callable[[Tensor], tuple[Tensor | float, Tensor]]
"""From a ``(features + 1, scores)`` table, whose last row is the bias, to the summed loss and the table's gradient."""

_SMALL = 2**21
"""Products in one evaluation. Up to this, float64 costs next to nothing, and finds the optimum of awkward data."""


class Design:
    """A matrix, less the mean of each column if ``center``, so that shifted columns are as easy as centred ones.

    A mean is taken off the entries themselves only where it could swamp their digits, and off those of a sparse column
    only if every row that counts stores it. The rest is left for the bias to take up, which copies and fills nothing.

    Args:
        x: ``(rows, features)``, dense or sparse CSR, float32 or float64.
        num_scores: How many scores each row gets.
        weights: ``(rows,)`` float64, how much each row counts.
        center: Whether the model has a bias to take up the means.

    Attributes:
        shift: What is taken off each column of ``rows``.
        rest: What is then left of its mean, or None if nothing is.
        squares: Each column's weighted sum of squares about its mean, in float64.
        uses: The weight of the rows in which each column is not zero, at most.
    """

    def __init__(self, x: Tensor, num_scores: int, weights: Tensor, *, center: bool) -> None:
        small = (matrices.entries(x).numel() + x.shape[0]) * num_scores <= _SMALL
        x = x.double() if small else x
        self.x, self.weights, self.total = x, weights.contiguous(), float(weights.sum())
        shares, width = Shares(weights.new_zeros(len(weights), dtype=torch.long), weights, 1), x.shape[1]
        if matrices.is_sparse(x):
            rows, ones = matrices.Rows.of(x), torch.ones_like(x.values())
            least, most = rows.columns.aminmax() if len(ones) else (0, 0)
            if least < 0 or most >= width:
                raise ValueError(f"x has {width} columns, but stores one numbered {int(least if least < 0 else most)}")

            def sums(values: Tensor, by_row: Tensor = weights) -> Tensor:
                return matrices.totals(rows._replace(values=values), shares._replace(weights=by_row), width)[0]

            self.uses, mean = sums(ones), sums(rows.values) / self.total * center
            counted = (weights > 0).double()  # whole numbers, so that the comparison is exact
            self.shift = mean.where(sums(ones, counted) == counted.sum(), 0).to(x.dtype)
            squares = sums(self.rows.values().double().square())
            self.squares = (squares - self.total * (mean - self.shift).square()).clamp_(min=0)
            rest = mean.where(self.shift == 0, 0)
        else:
            self.uses, mean, scatter = (moment[0] for moment in matrices.centred_moments(x, shares))
            self.squares, mean = scatter + self.uses * mean.square() * (not center), mean * center
            far = small or bool((self.uses * mean.square() > scatter).any())
            self.shift, rest = (mean * far).to(x.dtype), mean * (not far)
        self.rest = rest.to(x.dtype) if rest.any() else None

    @property
    def mean(self) -> Tensor:
        return self.shift if self.rest is None else self.shift + self.rest

    @cached_property
    def rows(self) -> Tensor:
        x, shift = self.x, self.shift
        if not shift.any():
            return x
        return matrices.with_entries(x, x.values() - shift[x.col_indices()]) if matrices.is_sparse(x) else x - shift

    @cached_property
    def columns(self) -> Tensor:
        if not matrices.is_sparse(self.x):
            return self.rows.T
        if not self.x.is_cpu:
            return self.rows.t().to_sparse_csr()
        import scipy.sparse  # it counts where torch sorts, in a tenth of the time

        offsets, columns, values = (part.numpy() for part in matrices.Rows.of(self.rows))
        return matrices.as_tensor(scipy.sparse.csc_array((values, columns, offsets), self.x.shape[::-1]))

    def differentiate(self, loss: Loss, weight: Tensor, bias: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Return ``loss(rows @ weight + bias, others)``, and its gradients in the scores and in the others.

        The bias may cover only the first scores.
        """
        scores = product(self.rows, weight)
        scores[:, : len(bias)] += bias
        inputs = [part.detach().requires_grad_() for part in (scores, *others)]
        with torch.enable_grad():
            value = loss(inputs[0], inputs[1:])
            return value.detach(), *torch.autograd.grad(value, inputs, materialize_grads=True)


def product(x: Tensor, table: Tensor) -> Tensor:
    """Return ``x @ table``. For sparse float32 on the CPU, torch's lookup is up to six times as fast as its product."""
    if not (matrices.is_sparse(x) and x.is_cpu and x.dtype == torch.float32):
        return x @ table
    offsets, columns, values = matrices.Rows.of(x)
    return embedding_bag(
        columns, table.contiguous(), offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )
