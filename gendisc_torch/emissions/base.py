"""What naive Bayes and the HMM ask of an emission."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.emissions.estimates import Part, Stage
from gendisc_torch.emissions.feature_maps import LogLinear
from gendisc_torch.matrices import Shares

Statistics = dict[str, Tensor]
"""Sufficient statistics, in float64."""


class Emission(Part, ABC):
    """A distribution over observations for each of ``num_classes`` classes.

    A subclass supplies :meth:`forward`, :meth:`statistics`, :meth:`update` and, to be sampled, :meth:`sample`.
    The methods after those have defaults that are right for statistics that add up.
    """

    def __init__(self, num_classes: int) -> None:
        if num_classes < 1:
            raise ValueError(f"expected at least one class, got {num_classes}")
        super().__init__()
        self.num_classes = num_classes

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Return ``(..., classes)`` log p(x | class). NaN in ``x`` means missing, and is marginalised out."""

    @abstractmethod
    def statistics(self, x: Tensor, weights: Tensor) -> Statistics:
        """Check ``x`` and count it, each observation towards each class by its ``(..., classes)`` float64 weight."""

    @abstractmethod
    def update(self, statistics: Statistics) -> None:
        """Set the parameters to the estimate from ``statistics``."""

    def sample(self, classes: Tensor, *, generator: torch.Generator | None = None, **options: Any) -> Tensor:
        """Draw one observation for each of the ``(...)`` classes."""
        raise NotImplementedError(f"{type(self).__name__} has no sample method")

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        """Return the statistics of two batches together."""
        return {name: values + second[name] for name, values in first.items()}

    def count_parameters(self) -> int:
        """Return the number of free parameters, for AIC and BIC."""
        raise NotImplementedError(f"{type(self).__name__} has no count_parameters method")

    def log_linear(self) -> LogLinear:
        """Return the scores as a linear function of features, for conversion to a discriminative model."""
        raise TypeError(f"{type(self).__name__} has no log_linear method, so it has no discriminative twin")

    def log_prior(self, statistics: Statistics, stage: Stage) -> Tensor | float:
        """Return what smoothing adds to the log-likelihood in the objective that :meth:`solve` maximises."""
        return 0.0

    def coordinates(self, x: Tensor) -> Tensor | None:
        """Return ``(rows, any)`` real numbers in which k-means can look for the classes, or None if there are none."""
        return None

    def needs_em(self, x: Tensor) -> bool:
        """Return whether the statistics of ``x`` depend on the parameters, so that labels alone do not settle them."""
        return False

    def can_stack(self) -> bool:
        """Return whether all parameters are ``Estimate``s that work with a leading axis of restarts."""
        return False

    def fitting_scores(self, x: Tensor) -> Tensor:
        """Return what :meth:`forward` does, in float64, and name a bad value on any device."""
        scores: Tensor = self(x)
        return scores.double()

    def tally(self, x: Tensor, shares: Shares) -> Statistics:
        """Return :meth:`statistics` for rows of ``x``. An emission may count hard labels faster than a table."""
        return self.statistics(x, shares.table())

    def solve(self, statistics: Statistics, stage: Stage) -> None:
        """Do :meth:`update` at the given stage of a fit."""
        self.update(statistics)


def nest(prefix: str, statistics: Statistics) -> Statistics:
    """Name a part's statistics as entries of its owner's."""
    return {f"{prefix}.{name}": values for name, values in statistics.items()}


def unnest(prefix: str, statistics: Statistics) -> Statistics:
    """Undo :func:`nest`, leaving out the other entries."""
    return {name[len(prefix) + 1 :]: values for name, values in statistics.items() if name.startswith(f"{prefix}.")}
