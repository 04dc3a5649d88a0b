"""What a backend is given, and the four passes it supplies. In all of them a NaN in the data is skipped."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LOG_ROOT_2_PI = math.log(2 * math.pi) / 2


class Rows(NamedTuple):
    """The three arrays of a CSR matrix. Unlike a sparse tensor, they can be compiled and transformed."""

    offsets: Tensor  # (rows + 1,)
    columns: Tensor  # (entries,)
    values: Tensor  # (entries,)

    @classmethod
    def of(cls, x: Tensor) -> "Rows":
        return cls(x.crow_indices(), x.col_indices(), x.values())

    def owners(self) -> Tensor:
        """Return the row of each entry."""
        return torch.repeat_interleave(self.offsets.diff().long(), output_size=self.values.shape[0])


class Shares(NamedTuple):
    """How much each row counts towards each class. Hard labels stay as they are, so counting is O(1) in classes."""

    classes: Tensor | None  # (rows,) int64 hard labels, negative for none; or None if the labels are soft
    weights: Tensor | None  # float64: (rows, classes) if soft, else (rows,) or None for ones
    num_classes: int

    @property
    def num_rows(self) -> int:
        return len(self.table() if self.classes is None else self.classes)

    def table(self) -> Tensor:
        """Return the ``(rows, classes)`` weights."""
        if self.classes is None:
            assert self.weights is not None
            return self.weights
        table = (self.classes[:, None] == torch.arange(self.num_classes, device=self.classes.device)).double()
        return table if self.weights is None else table * self.weights[:, None]

    def totals(self) -> Tensor:
        """Return each class's weight."""
        if self.classes is None:
            return self.table().sum(0)
        places = self.classes.add(1).clamp_(min=0)
        if self.weights is None:
            return places.bincount(minlength=self.num_classes + 1)[1:].double()
        sums = self.weights.new_zeros(self.num_classes + 1)
        return sums.index_add_(0, places, self.weights)[1:]  # unlike bincount, repeatable on CUDA

    def used(self) -> Tensor:
        """Return which rows count at all."""
        if self.classes is None:
            return self.table().any(1)
        return self.classes >= 0 if self.weights is None else (self.classes >= 0) & (self.weights != 0)


class Backend(Protocol):
    """A module with these functions, on contiguous tensors. ``reference`` defines what each must return."""

    def normal_scores(self, x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
        """Return ``(rows, classes)`` sum_d log N(x[n, d]; means[k, d], 1 / roots[k, d]^2), in the dtype of ``x``.

        The parameters are float64. A root of 0 leaves its column out. An infinite ``x`` gives NaN.
        """

    def moments(self, x: Tensor, shares: Shares, centers: Tensor) -> Tensor:
        """Return ``(3, classes, features)`` float64 sum_n share[n, k] (x[n, d] - centers[k, d])^p, for p = 0, 1, 2."""

    def sparse_product(self, x: Rows, table: Tensor) -> Tensor:
        """Return ``x @ table`` in the dtype of ``table``, where 0 times -inf is 0."""

    def sparse_totals(self, x: Rows, shares: Shares, width: int) -> Tensor:
        """Return ``(classes, width)`` float64 sum_n share[n, k] x[n, d]."""
