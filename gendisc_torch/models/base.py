"""What every model does with its arguments."""

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.layer import Layer
from gendisc_torch.matrices import ArrayLike


class Model(Layer):
    """A module that also takes NumPy arrays and SciPy sparse matrices, and moves them to its own device."""

    def _initialize(self, name: str, tensor: Tensor) -> None:
        """Weights that a model holds itself are those of a convex problem, and start at zero."""
        if isinstance(tensor, torch.nn.Parameter):
            tensor.zero_()
        super()._initialize(name, tensor)

    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _tensor(self, given: ArrayLike, name: str = "x") -> Tensor:
        if isinstance(given, Tensor):
            return given
        return matrices.as_tensor(given, self._device(), name)

    def _optional(self, given: ArrayLike | None, name: str) -> Tensor | None:
        return None if given is None else self._tensor(given, name)
