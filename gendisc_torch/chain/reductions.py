"""From each row's loss to a batch's."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["none", "sum", "mean", "token_mean"]


def reduce_rows(losses: Tensor, reduction: Reduction, kept: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    """Return the ``(batch,)`` losses, their sum, or their mean over rows or over the steps that are ``kept()``."""
    if reduction not in ("none", "sum", "mean", "token_mean"):
        raise ValueError(f"expected reduction to be none, sum, mean or token_mean, got {reduction!r}")
    if reduction == "none":
        return losses.to(dtype, copy=True)  # a copy may be changed in place; backward reads the original
    if reduction == "token_mean":
        return (losses.sum() / kept().sum().clamp(min=1)).to(dtype)
    return (losses.mean() if reduction == "mean" and losses.shape[0] > 0 else losses.sum()).to(dtype)
