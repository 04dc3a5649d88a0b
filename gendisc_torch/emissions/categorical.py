"""The emission of symbols."""

from collections.abc import Sequence
from typing import Self, final

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.checks import refuse, require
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
        (offsets, sizes), floating = self.bounds.unbind(), x.is_floating_point()
        x = x.detach()
        observed = x == x if floating else torch.ones_like(x, dtype=torch.bool)
        symbols = (x.nan_to_num(0) if floating else x).long().clamp(min=0).minimum(sizes - 1)
        bad = (symbols != x) & observed
        largest = self.sizes[0] - 1 if min(self.sizes) == max(self.sizes) else "one less than their column's size"
        rule = f"symbols are whole numbers from 0 to {largest}"
        if wait:
            refuse(bad, x, "x", rule)
        else:
            require(~bad, x, "x", rule)
        rows = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
        return Rows(rows, (symbols + offsets).flatten(), observed.flatten().float())
