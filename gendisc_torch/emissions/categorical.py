"""The emission of symbols."""

from collections.abc import Sequence
from typing import Self, final

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.checks import plainly_readable, require
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.estimates import Stage, given_table
from gendisc_torch.emissions.family import Family
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.matrices import ArrayLike, Rows, Shares


@final
class Categorical(Family):
    """One symbol for each observation, p(x | k) = theta[k, x]; or an independent one in each of several columns.

    ``x`` holds integers, or whole floats with NaN for missing.

    Args:
        num_symbols: The alphabet's size, for ``(...)`` symbols. Or a size for each column, for ``(..., columns)``.
        num_classes: The number of classes or states.
        alpha: Added to every count. None means 1, and 0 in a fit without labels.
    """

    bounds: Tensor

    def __init__(self, num_symbols: int | Sequence[int], num_classes: int, *, alpha: float | None = None) -> None:
        given = matrices.as_tensor(num_symbols, name="num_symbols")
        self.sizes: list[int] = given.flatten().tolist()
        if given.dim() > 1 or given.is_floating_point() or min(self.sizes, default=0) < 1:
            raise ValueError(f"expected one or more numbers of symbols, each at least 1, got {num_symbols}")
        super().__init__(len(self.sizes) if given.dim() else None, num_classes)
        self.theta = Frequencies(num_classes, sum(self.sizes), alpha=alpha, sizes=self.sizes)
        self.register_buffer("bounds", torch.tensor([[0, *self.theta.ends[:-1]], self.sizes]))  # offsets, then sizes

    @classmethod
    def from_probabilities(cls, probabilities: ArrayLike, *, alpha: float | None = None) -> Self:
        """Build one from ``(classes, symbols)`` probabilities."""
        table = given_table(probabilities, "probabilities", 2)
        emission = cls(table.shape[1], table.shape[0], alpha=alpha).to(table.device)
        emission.theta.give_probabilities(table, "probabilities")
        return emission

    @property
    def probabilities(self) -> Tensor:
        """``(classes, symbols)``, with the columns' alphabets end to end: ``split(sizes, 1)`` parts them."""
        probabilities: Tensor = self.theta().exp()
        return probabilities

    def solve(self, statistics: Statistics, stage: Stage) -> None:
        self.theta.solve(statistics["symbols"], stage)

    def log_prior(self, statistics: Statistics, stage: Stage) -> Tensor | float:
        return self.theta.log_prior(stage)

    def count_parameters(self) -> int:
        return self.theta.count_parameters()

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        return matrices.log_product(self._one_hot(x, wait), self.theta().flatten(0, -2), dtype)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        return {"symbols": matrices.totals(self._one_hot(x, True), shares, self.theta.shape[-1])}

    def _sample(self, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        columns = torch.arange(len(self.sizes), device=classes.device)
        return self.theta.draw(classes[:, None] * len(columns) + columns, generator) - self.bounds[0]

    def _one_hot(self, x: Tensor, wait: bool) -> Rows:
        """Check the symbols, and return a sparse 1 for each, or a 0 if it is missing."""
        rows, width = x.shape
        if self._plainly_valid(x, wait):
            symbols, observed = x, torch.ones(rows * width, dtype=torch.float32, device=x.device)
        else:
            known = x == x
            symbols = x.detach().nan_to_num(0).long().clamp(min=0).minimum(self.bounds[1] - 1)
            largest = self.sizes[0] - 1 if len(set(self.sizes)) == 1 else "one less than their column's size"
            require((symbols == x) | ~known, x, "x", f"symbols are whole numbers from 0 to {largest}", wait=wait)
            observed = known.flatten().float()
        columns = symbols.long() if width == 1 else symbols.to(torch.int32, copy=True).add_(self.bounds[0].int())
        return Rows(torch.arange(0, rows * width + 1, width, device=x.device), columns.flatten(), observed)

    def _plainly_valid(self, x: Tensor, wait: bool) -> bool:
        """Return whether a pass or two show ``x`` to be integers in range."""
        if x.is_floating_point() or not (wait or plainly_readable(x)) or x.numel() == 0:
            return False
        least, most = (int(bound) for bound in x.aminmax())
        return least >= 0 and (most < min(self.sizes) or bool((x < self.bounds[1]).all()))
