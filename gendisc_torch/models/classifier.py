"""What follows from log p(y | x), for any model of one label."""

from math import inf
from typing import Literal

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import logsumexp
from gendisc_torch.checks import IGNORE, as_integers, refuse, require_labels, require_shape, require_tensor


class Classifier(nn.Module):
    """A module that, when called on ``(rows, ...)`` inputs, gives ``(rows, classes)`` log p(y | x)."""

    def predict(self, x: Tensor) -> Tensor:
        """Return each row's most probable class, the lowest if tied, and -100 if none is possible."""
        log_posterior: Tensor = self(x)
        best, classes = log_posterior.max(-1)
        return classes.where(best > -inf, IGNORE)

    def loss(self, x: Tensor, y: Tensor, *, reduction: Literal["none", "sum", "mean"] = "mean") -> Tensor:
        """Return -log p(y | x), without any penalty.

        Args:
            x: The inputs.
            y: ``(rows,)`` classes, where -100 drops the row; or ``(rows, classes)`` booleans, those allowed.
            reduction: "none", "sum", or the "mean" over the rows that are kept.
        """
        if reduction not in ("none", "sum", "mean"):
            raise ValueError(f"expected reduction to be none, sum or mean, got {reduction!r}")
        kept = kept_rows(x, y)
        losses = row_losses(self(matrices.clear_rows(x, kept)), y)
        if reduction == "none":
            return losses
        return losses.sum() / kept.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def kept_rows(x: Tensor, y: Tensor) -> Tensor:
    """Return which rows have a label or a set of labels."""
    require_tensor(x, "x")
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


def row_weights(x: Tensor, y: Tensor, sample_weight: Tensor | None) -> Tensor:
    """Return each row's float64 weight in a fit, which is 0 if it is dropped."""
    kept = kept_rows(x, y)
    if sample_weight is None:
        return kept.double()
    require_shape(sample_weight, "sample_weight", kept.shape)
    refuse(
        ~((sample_weight >= 0) & (sample_weight < inf)),
        sample_weight,
        "sample_weight",
        "weights are finite and not negative",
    )
    return sample_weight.detach().double() * kept
