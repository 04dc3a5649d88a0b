"""What naive Bayes and the HMM ask of an emission."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

Statistics = dict[str, Tensor]
"""Sufficient statistics in float64. Those of two batches add up to those of their union."""


class Emission(nn.Module, ABC):
    """A distribution over observations for each of ``num_classes`` classes."""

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
        """Check ``x`` and count it, each observation towards each class by its ``(..., classes)`` weight."""

    @abstractmethod
    def update(self, statistics: Statistics) -> None:
        """Set the parameters to the estimate from ``statistics``."""
