"""The one estimator behind priors, transitions and discrete emissions."""

from collections.abc import Callable
from math import inf
from typing import Self

import torch
from torch import Tensor, nn

from gendisc_torch.chain.logspace import working_dtype


class Frequencies(nn.Module):
    """Distributions along the last axis, estimated as (count + alpha) / (total + size * alpha).

    With an ``alpha`` of 0 this is the maximum-likelihood estimate, and a row with no counts is uniform.
    None means 1. The counts stay float64 however the module is cast.
    """

    counts: Tensor
    log_probabilities: Tensor
    precision: Tensor

    def __init__(self, *shape: int, alpha: float | None) -> None:
        alpha = 1.0 if alpha is None else alpha
        if not 0 <= alpha < inf:
            raise ValueError(f"expected a finite alpha of at least 0, got {alpha}")
        if min(shape) < 1:
            raise ValueError(f"expected sizes of at least 1, got {shape}")
        super().__init__()
        self.alpha, self.fitted = alpha, False
        self.register_buffer("counts", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("log_probabilities", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("precision", torch.empty(0), persistent=False)  # follows casts, as the others do not

    def forward(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the log-probabilities in float32, or in float64 if that is ``dtype`` or the module's."""
        if not self.fitted:
            raise RuntimeError("this model is not fitted: call fit, or load a state_dict")
        return self.log_probabilities.to(working_dtype(dtype, self.precision.dtype))

    def update(self, counts: Tensor) -> None:
        """Estimate the distributions from ``counts``."""
        self.counts = counts.detach().to(self.counts)
        smoothed = self.counts + self.alpha
        smoothed = smoothed.where(smoothed.sum(-1, keepdim=True) > 0, 1)
        self.log_probabilities, self.fitted = (smoothed / smoothed.sum(-1, keepdim=True)).log(), True

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.fitted, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.fitted = bool(state)

    def extra_repr(self) -> str:
        return f"{', '.join(map(str, self.counts.shape))}, alpha={self.alpha}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_float64(buffer: Tensor) -> Tensor:
            result = fn(buffer)
            return result if buffer is self.precision or result.dtype == buffer.dtype else buffer.to(result.device)

        super()._apply(keep_float64, recurse)
        return self
