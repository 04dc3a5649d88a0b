"""The emission of symbols."""

import copy
from collections.abc import Sequence
from typing import Self, final

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.estimates import Stage, given_table
from gendisc_torch.emissions.family import Family
from gendisc_torch.emissions.feature_maps import LogLinear, OneHot
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.matrices import ArrayLike, Shares


@final
class Categorical(Family):
    """One symbol for each observation, p(x | k) = theta[k, x]; or an independent one in each of several columns.

    ``x`` holds integers, or whole floats with NaN for missing.

    Args:
        num_symbols: The alphabet's size, for ``(...)`` symbols. Or a size for each column, for ``(..., columns)``.
        num_classes: The number of classes or states.
        alpha: Added to every count. None means 1, and 0 in a fit without labels.
    """

    def __init__(self, num_symbols: int | Sequence[int], num_classes: int, *, alpha: float | None = None) -> None:
        one_hot = OneHot(num_symbols)
        super().__init__(one_hot.num_inputs, num_classes)
        self.one_hot, self.sizes = one_hot, one_hot.sizes
        self.theta = Frequencies(num_classes, one_hot.num_features, alpha=alpha, sizes=self.sizes)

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

    def log_linear(self) -> LogLinear:
        weight = self.theta.finite_logs("symbol probabilities")
        return LogLinear(copy.deepcopy(self.one_hot), weight, weight.new_zeros(self.num_classes))

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        return matrices.log_product(self.one_hot.rows(x, wait), self.theta().flatten(0, -2), dtype)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        return {"symbols": matrices.totals(self.one_hot.rows(x, True), shares, self.theta.shape[-1])}

    def _sample(self, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        columns = torch.arange(len(self.sizes), device=classes.device)
        return self.theta.draw(classes[:, None] * len(columns) + columns, generator) - self.one_hot.bounds[0]
