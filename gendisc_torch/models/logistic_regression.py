"""Logistic regression: p(y | x) = softmax(weight @ x + bias)."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.checks import require_labels
from gendisc_torch.matrices import ArrayLike
from gendisc_torch.models.classifier import Classifier, row_losses, row_weights
from gendisc_torch.models.log_linear import LogLinearModel


class LogisticRegression(LogLinearModel, Classifier):
    """Binary or multinomial logistic regression on ``(rows, features)``, dense or sparse CSR.

    Args:
        num_features: The number of columns.
        num_classes: The number of classes. With two, ``weight`` has one row, the log-odds of class 1.
        l2: The weight of |W|^2 / 2 against the summed loss: scikit-learn's 1 / C.
        l1: The weight of |W|_1, which gives exact zeros.
    """

    def __init__(self, num_features: int, num_classes: int, *, l2: float = 1.0, l1: float = 0.0) -> None:
        super().__init__(num_features, 1 if num_classes == 2 else num_classes, l2, l1)
        self.num_classes = num_classes

    def forward(self, x: ArrayLike) -> Tensor:
        """Return ``(rows, classes)`` log p(y | x)."""
        return self._log_posterior(self.scores(self._tensor(x)))

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        max_iter: int = 1000,
        tol: float = 1e-6,
        callback: Callable[[float], object] | None = None,
    ) -> Self:
        """Minimise the summed loss plus the penalty; ``fitting.minimize`` describes the last three options."""
        x, y = self._tensor(x), self._tensor(y, "y")
        weights = row_weights(x, y, self._optional(sample_weight, "sample_weight"))
        if y.dtype != torch.bool:
            require_labels(y.long(), self.num_classes, "y", wait=True)
        if not weights.any():
            raise ValueError("there is no labelled row of positive weight to fit")

        def loss(scores: Tensor, _: Sequence[Tensor]) -> Tensor:
            return row_losses(self._log_posterior(scores), y).double() @ weights

        self._fit(matrices.clear_rows(x, weights > 0), weights, loss, max_iter=max_iter, tol=tol, callback=callback)
        return self

    def _log_posterior(self, scores: Tensor) -> Tensor:
        return (torch.nn.functional.pad(scores, (1, 0)) if self.num_classes == 2 else scores).log_softmax(-1)
