"""Logistic regression: p(y | x) = softmax(weight @ x + bias)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Self

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.checks import require_a_class, require_labels, require_shape, require_weights
from gendisc_torch.emissions.feature_maps import FeatureMap
from gendisc_torch.fitting import lbfgs, softmax
from gendisc_torch.fitting.design import Design
from gendisc_torch.matrices import ArrayLike, Shares
from gendisc_torch.models.classifier import Classifier, row_losses, row_weights
from gendisc_torch.models.log_linear import LogLinearModel


class LogisticRegression(LogLinearModel, Classifier):
    """Binary or multinomial logistic regression on ``(rows, features)``, dense or sparse CSR.

    Args:
        num_features: The number of columns.
        num_classes: The number of classes. With two, ``weight`` has one row, the log-odds of class 1.
        l2: The weight of |W|^2 / 2 against the summed loss: scikit-learn's 1 / C.
        l1: The weight of |W|_1, which gives exact zeros.
        class_weight: How much a row of each class counts in training: a list, a dict of those that are not 1, or
            "balanced", which gives each class the same total.
        feature_map: Makes the ``num_features`` columns from x.
    """

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        l2: float = 1.0,
        l1: float = 0.0,
        class_weight: Literal["balanced"] | Sequence[float] | Mapping[int, float] | None = None,
        feature_map: FeatureMap | None = None,
    ) -> None:
        super().__init__(num_features, 1 if num_classes == 2 else num_classes, l2, l1, feature_map)
        if isinstance(class_weight, Mapping):
            if unknown := set(class_weight) - set(range(num_classes)):
                raise ValueError(f"class_weight names {unknown.pop()!r}, but classes run from 0 to {num_classes - 1}")
            class_weight = [class_weight.get(label, 1.0) for label in range(num_classes)]
        if class_weight is not None and not (isinstance(class_weight, str) and class_weight == "balanced"):
            given = matrices.as_tensor(class_weight, name="class_weight")
            class_weight = require_weights(given, "class_weight", (num_classes,)).tolist()
        self.num_classes, self.class_weight = num_classes, class_weight

    def forward(self, x: ArrayLike) -> Tensor:
        """Return ``(rows, classes)`` log p(y | x)."""
        x = self._tensor(x)
        return self._log_posterior(self.scores(x)).to(self._result_dtype(x))

    @torch.inference_mode(False)  # the loss is differentiated
    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        max_iter: int = 1000,
        tol: float | None = None,
        warm_start: bool = False,
        callback: Callable[[float], object] | None = None,
    ) -> Self:
        """Minimise the summed loss plus the penalty, by L-BFGS. The columns need no standardising.

        Args:
            x: ``(rows, features)``.
            y: ``(rows,)`` classes, where -100 drops the row; or ``(rows, classes)`` booleans, those allowed.
            sample_weight: ``(rows,)`` how many times each row counts.
            max_iter: The most iterations.
            tol: Stop when the last few iterations lower the objective by less than this share of it.
                By default 1e-9 in float64, which small problems are solved in, and else 1e-8.
            warm_start: Whether to begin at the present weights, not at zero.
            callback: Is given the objective after each iteration.
        """
        x, y = self._tensor(x), self._tensor(y, "y")
        weights = row_weights(x, y, self._optional(sample_weight, "sample_weight"))
        if y.dtype == torch.bool:
            require_shape(y, "boolean y", (len(y), self.num_classes))
            require_a_class(y, weights > 0, "y")
            y = y | (weights == 0)[:, None]
        else:
            require_labels(y := y.long(), self.num_classes, "y", wait=True)
        if self.class_weight is not None:
            weights = weights * self.label_weights(y, self.class_totals(y, weights))
        if not weights.any():
            raise ValueError("there is no labelled row of positive weight to fit")
        features = self._checked_features(x if weights.all() else matrices.clear_rows(x, weights > 0))
        if features.shape[0] != len(y):
            raise ValueError(f"expected x of shape {(len(y), x.shape[-1])}, got {tuple(x.shape)}")

        def loss(scores: Tensor, _: Sequence[Tensor]) -> Tensor:
            return row_losses(self._log_posterior(scores), y).double() @ weights

        design = Design(features, len(self.bias), weights, center=True)
        shortcut = softmax.shortcut(design, y, self.num_classes) if y.dim() == 1 else None
        tol = (1e-9 if design.x.dtype == torch.float64 else 1e-8) if tol is None else tol
        self._fit(design, loss, lbfgs.Options(max_iter, tol, callback), warm_start, shortcut)
        return self

    def class_totals(self, y: Tensor, sample_weight: Tensor | None) -> Tensor:
        """Return each class's weight among the labels ``y``. A set shares its row's among its classes."""
        weights = None if sample_weight is None else sample_weight.double()
        if y.dim() == 1:
            return Shares(y.long(), weights, self.num_classes).totals()
        shares = y.double() / y.sum(1, keepdim=True)
        return shares.sum(0) if weights is None else weights @ shares

    def label_weights(self, y: Tensor, totals: Tensor | None) -> Tensor:
        """Return each label's ``class_weight``, or its mean over a set. "balanced" needs the classes' ``totals``."""
        if self.class_weight == "balanced" and totals is not None:
            table = (totals.sum() / totals.count_nonzero() / totals).where(totals > 0, 0)
        else:
            table = torch.tensor(self.class_weight, dtype=torch.float64, device=y.device)
        return table[y.long().clamp(min=0)] if y.dim() == 1 else y.double() @ table / y.sum(1)

    def _log_posterior(self, scores: Tensor) -> Tensor:
        return (torch.nn.functional.pad(scores, (1, 0)) if self.num_classes == 2 else scores).log_softmax(-1)
