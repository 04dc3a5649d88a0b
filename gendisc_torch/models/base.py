"""What every model does with its arguments."""

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.matrices import ArrayLike


class Model(nn.Module):
    """A module that also takes NumPy arrays and SciPy sparse matrices, and moves them to its own device."""

    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _tensor(self, given: ArrayLike, name: str = "x") -> Tensor:
        if isinstance(given, Tensor):
            return given
        return matrices.as_tensor(given, self._device(), name)

    def _optional(self, given: ArrayLike | None, name: str) -> Tensor | None:
        return None if given is None else self._tensor(given, name)
