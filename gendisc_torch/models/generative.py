"""What naive Bayes and the HMM share: they are fitted by counting."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from gendisc_torch.checks import as_integers, require_labels
from gendisc_torch.emissions import Emission
from gendisc_torch.emissions.base import Statistics


class GenerativeModel(nn.Module, ABC):
    """A model of p(x, y). Fitting it is ``update(statistics(data))``, and the data may come in batches."""

    def __init__(self, emission: Emission) -> None:
        super().__init__()
        self.emission = emission

    @abstractmethod
    def statistics(self, x: Any, labels: Any, /) -> Statistics:
        """Check a labelled batch and count it."""

    @abstractmethod
    def update(self, statistics: Statistics) -> None:
        """Set the parameters to the estimate from ``statistics``."""

    def _one_hot(self, labels: Tensor, name: str) -> Tensor:
        """Return ``(..., classes)`` float64 indicators, all zero where the label is -100."""
        labels, classes = as_integers(labels, name), self.emission.num_classes
        require_labels(labels, classes, name, wait=True)
        return (labels[..., None] == torch.arange(classes, device=labels.device)).double()
