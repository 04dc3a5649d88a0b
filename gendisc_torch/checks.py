"""Checks of shapes and values that never make the host wait for a GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

IGNORE = -100
"""The label of a step or row that is dropped, as in ``torch.nn.functional.cross_entropy``."""


class BadValue(ValueError):
    """A value that breaks a rule, and where it stands."""

    def __init__(self, name: str, place: list[int], value: float, rule: str) -> None:
        super().__init__(name, place, value, rule)
        self.name, self.place, self.value, self.rule = name, place, value, rule

    def __str__(self) -> str:
        return f"{self.name}{self.place or ''} is {self.value}, but {self.rule}"

    def moved(self, locate: Callable[[list[int]], list[int]]) -> "BadValue":
        """Return this error for the tensor that the checked one was cut from."""
        return BadValue(self.name, locate(self.place), self.value, self.rule)


def readable(tensor: Tensor) -> bool:
    """Return whether Python can branch on the values without a synchronisation or a graph break."""
    return not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) is Tensor


def plainly_readable(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is readable, and not wrapped by a ``torch.func`` transform."""
    return readable(tensor) and torch.func.debug_unwrap(tensor) is tensor


def exports_onnx() -> bool:
    """Return whether ``torch.onnx.export`` is tracing. ONNX has none of this package's operators."""
    return torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()


def may_hold(found: Tensor) -> bool:
    """Return whether any of ``found`` is true, and True if that cannot be read for free."""
    return not readable(found) or bool(torch.func.debug_unwrap(found).any())


def refuse(bad: Tensor, values: Tensor, name: str, rule: str) -> None:
    """Raise a ``BadValue`` naming the first of ``values`` where ``bad`` holds. This reads the device."""
    if bad.any():
        place = bad.nonzero()[0].tolist()
        raise BadValue(name, place, values[tuple(place)].item(), rule)


def require(good: Tensor, values: Tensor, name: str, rule: str, *, wait: bool = False) -> None:
    """Refuse values that are not ``good``: by name on the CPU or with ``wait``, and else by a device assertion."""
    if not torch.compiler.is_compiling():
        good, values = torch.func.debug_unwrap(good), torch.func.debug_unwrap(values)  # see through vmap
    if not (wait or readable(good)):
        torch._assert_async(good.all(), f"bad {name}: {rule}")
    elif not good.all():
        refuse(~good, values.expand_as(good), name, rule)


def require_tensor(given: object, name: str) -> None:
    """Raise a ``TypeError`` unless ``given`` is a tensor."""
    if not isinstance(given, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(given).__name__}")


def require_shape(tensor: Tensor, name: str, *shapes: Sequence[int]) -> None:
    """Raise a ``ValueError`` unless ``tensor`` has one of ``shapes``."""
    require_tensor(tensor, name)
    found = tensor.shape
    for shape in shapes:
        if len(found) == len(shape) and found == shape:
            return
    expected = " or ".join(dict.fromkeys(str(tuple(shape)) for shape in shapes))
    raise ValueError(f"expected {name} of shape {expected}, got {tuple(tensor.shape)}")


def require_device(tensor: Tensor, name: str, device: torch.device) -> None:
    """Raise a ``ValueError`` unless ``tensor`` is on ``device``."""
    if tensor.device != device:
        raise ValueError(f"expected {name} on {device}, got {tensor.device}")


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``tensor.to(dtype)``. At small sizes, a call into torch that does nothing costs as much as any other."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def detached(tensor: Tensor) -> Tensor:
    """Return ``tensor`` out of reach of backward; see :func:`as_dtype`."""
    return tensor.detach() if tensor.requires_grad else tensor


def as_integers(tensor: Tensor, name: str) -> Tensor:
    """Return ``tensor`` as int64, refusing floats and booleans."""
    if tensor.dtype == torch.int64:
        return tensor
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise TypeError(f"expected {name} of an integer dtype, got {tensor.dtype}")
    return tensor.long()


def require_weights(weights: Tensor, name: str, shape: Sequence[int]) -> Tensor:
    """Return ``weights`` in float64, having checked their shape and, on any device, their values."""
    require_shape(weights, name, shape)
    refuse(~((weights >= 0) & (weights < torch.inf)), weights, name, "weights are finite and not negative")
    return weights.detach().double().contiguous()


def require_a_class(allowed: Tensor, kept: Tensor, name: str) -> Tensor:
    """Return how many classes each row of booleans allows, refusing a ``kept`` row that allows none."""
    sizes = allowed.sum(-1)
    refuse((sizes == 0) & kept, sizes, f"the number of classes allowed by {name}", "it must be at least 1")
    return sizes


def require_labels(labels: Tensor, count: int, name: str, *, wait: bool = False) -> None:
    """Refuse labels that are neither below ``count`` nor ``IGNORE``. With ``wait``, by name on every device."""
    good = ((labels >= 0) & (labels < count)) | (labels == IGNORE)
    rule = f"labels run from 0 to {count - 1}, or are {IGNORE} to be dropped"
    require(good, labels, name, rule, wait=wait)
