"""Naive Bayes: p(x, y) = p(y) p(x | y)."""

from typing import Self

from torch import Tensor

from gendisc_torch.chain.logspace import log_normalize, logsumexp
from gendisc_torch.emissions import Emission, Multinomial
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.models.classifier import Classifier, row_weights
from gendisc_torch.models.generative import GenerativeModel


class NaiveBayes(GenerativeModel, Classifier):
    """A class prior, and an emission that gives p(x | class)."""

    def __init__(self, emission: Emission) -> None:
        super().__init__(emission)
        self.prior = Frequencies(emission.num_classes, alpha=0.0)

    def log_joint(self, x: Tensor) -> Tensor:
        """Return ``(rows, classes)`` log p(x, y)."""
        joint: Tensor = self.prior(x.dtype) + self.emission(x)
        return joint

    def log_prob(self, x: Tensor) -> Tensor:
        """Return ``(rows,)`` log p(x)."""
        return logsumexp(self.log_joint(x), -1)

    def forward(self, x: Tensor) -> Tensor:
        """Return ``(rows, classes)`` log p(y | x)."""
        return log_normalize(self.log_joint(x))

    def fit(self, x: Tensor, y: Tensor, *, sample_weight: Tensor | None = None) -> Self:
        """Estimate the model from rows ``x`` and their ``(rows,)`` classes ``y``, where -100 drops a row."""
        self.update(self.statistics(x, y, sample_weight=sample_weight))
        return self

    def statistics(self, x: Tensor, y: Tensor, *, sample_weight: Tensor | None = None) -> Statistics:
        weights = row_weights(x, y, sample_weight)[:, None] * self._one_hot(y, "y")
        return {"prior": weights.sum(0), **self.emission.statistics(x, weights)}

    def update(self, statistics: Statistics) -> None:
        if not statistics["prior"].any():
            raise ValueError("there is no labelled row of positive weight to fit")
        self.emission.update(statistics)
        self.prior.update(statistics["prior"])


class MultinomialNB(NaiveBayes):
    """Naive Bayes for counts, such as those of words: ``(rows, features)``, dense or sparse CSR.

    Args:
        num_features: The number of columns.
        num_classes: The number of classes.
        alpha: Added to every count; 0 gives the maximum-likelihood estimate.
    """

    def __init__(self, num_features: int, num_classes: int, *, alpha: float = 1.0) -> None:
        super().__init__(Multinomial(num_features, num_classes, alpha=alpha))
