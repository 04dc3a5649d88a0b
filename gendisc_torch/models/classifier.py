"""What follows from log p(y | x), for any model of one label."""

from math import inf
from typing import Literal

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import logsumexp
from gendisc_torch.checks import IGNORE, as_integers, plainly_readable, require_labels, require_shape, require_weights
from gendisc_torch.kernels.registration import is_traced
from gendisc_torch.matrices import ArrayLike
from gendisc_torch.models.base import Model


class Classifier(Model):
    """A module that, when called on ``(rows, ...)`` inputs, gives ``(rows, classes)`` log p(y | x)."""

    def predict(self, x: ArrayLike) -> Tensor:
        """Return each row's most probable class, the lowest if tied, and -100 if none is possible."""
        with torch.no_grad():
            scores = self._ranking(x)
        few = not is_traced(scores) and plainly_readable(scores) and scores.numel() < 2**15
        if few and (array := scores.numpy()).min(initial=0) > -inf:  # torch's max wakes its threads even for two rows
            found = array[..., 1] > array[..., 0] if array.shape[-1] == 2 else array.argmax(-1)
            return torch.as_tensor(found, dtype=torch.long, device=scores.device)
        best, classes = scores.max(-1)
        return classes.where(best > -inf, IGNORE)

    def predict_proba(self, x: ArrayLike) -> Tensor:
        """Return ``(rows, classes)`` p(y | x)."""
        log_posterior: Tensor = self(x)
        return log_posterior.exp()

    def loss(self, x: ArrayLike, y: ArrayLike, *, reduction: Literal["none", "sum", "mean"] = "mean") -> Tensor:
        """Return -log p(y | x), without any penalty.

        Args:
            x: The inputs.
            y: ``(rows,)`` classes, where -100 drops the row; or ``(rows, classes)`` booleans, those allowed.
            reduction: "none", "sum", or the "mean" over the rows that are kept.
        """
        x, y = self._tensor(x), self._tensor(y, "y")
        kept = kept_rows(x, y)
        return reduce_losses(row_losses(self(matrices.clear_rows(x, kept)), y), kept, reduction)

    def _ranking(self, x: ArrayLike) -> Tensor:
        """Return scores in the order of the posterior's."""
        log_posterior: Tensor = self(x)
        return log_posterior


def kept_rows(x: Tensor, y: Tensor) -> Tensor:
    """Return which rows have a label or a set of labels."""
    if y.dtype == torch.bool and y.dim() == 2:
        require_shape(y, "boolean y", (x.shape[0], y.shape[1]))
        return y.new_ones(len(y))
    require_shape(y, "y", x.shape[:1])
    return as_integers(y, "y") != IGNORE


def row_losses(log_posterior: Tensor, y: Tensor) -> Tensor:
    """Return -log p(y | x) for each row, and 0 for a dropped one."""
    if y.dtype == torch.bool:
        require_shape(y, "boolean y", log_posterior.shape)
        return -logsumexp(log_posterior.where(y, -inf), -1)
    y = as_integers(y, "y")
    require_labels(y, log_posterior.shape[-1], "y")
    return nn.functional.nll_loss(log_posterior, y, reduction="none", ignore_index=IGNORE)


def reduce_losses(losses: Tensor, kept: Tensor, reduction: str) -> Tensor:
    """Return each row's loss, their sum, or their mean over the rows that are ``kept``."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"expected reduction to be none, sum or mean, got {reduction!r}")
    if reduction == "none":
        return losses
    return losses.sum() / kept.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def row_weights(x: Tensor, y: Tensor, sample_weight: Tensor | None) -> Tensor:
    """Return each row's float64 weight in a fit, which is 0 if it is dropped."""
    kept = kept_rows(x, y)
    if sample_weight is None:
        return kept.double()
    return require_weights(sample_weight, "sample_weight", kept.shape) * kept
