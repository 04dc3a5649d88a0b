"""What the emissions of symbols, bags of items and presences share."""

from collections.abc import Callable
from typing import Self

from torch import Tensor

from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.estimates import Stage, given_table
from gendisc_torch.emissions.family import Family
from gendisc_torch.emissions.feature_maps import LogLinear
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.matrices import ArrayLike


class Tabulated(Family):
    """An emission whose parameters are one table of frequencies, by default ``(classes, outcomes)``."""

    theta: Frequencies

    def solve(self, statistics: Statistics, stage: Stage) -> None:
        self.theta.solve(statistics["counts"], stage)

    def log_prior(self, statistics: Statistics, stage: Stage) -> Tensor | float:
        return self.theta.log_prior(stage)

    def count_parameters(self) -> int:
        return self.theta.count_parameters()

    @classmethod
    def from_probabilities(cls, probabilities: ArrayLike, *, alpha: float | None = None) -> Self:
        """Build one from ``(classes, outcomes)`` probabilities."""
        table = given_table(probabilities, "probabilities", 2)
        make: Callable[..., Self] = cls
        emission = make(table.shape[1], table.shape[0], alpha=alpha)._beside(table)
        emission.theta.give_probabilities(table, "probabilities")
        return emission

    @property
    def probabilities(self) -> Tensor:
        """``(classes, outcomes)``. Several columns' symbols lie end to end: ``split(sizes, 1)`` parts them."""
        probabilities: Tensor = self.theta().exp()
        return probabilities

    def log_linear(self) -> LogLinear:
        weight = self.theta.finite_logs("probabilities")
        return LogLinear(None, weight, weight.new_zeros(self.num_classes))
