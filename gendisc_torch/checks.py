"""Checks of shapes and values that never make the host wait for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

IGNORE = -100
"""The label of a step or row that is dropped, as in ``torch.nn.functional.cross_entropy``."""


def readable(tensor: Tensor) -> bool:
    """Return whether Python can branch on the values without a synchronisation or a graph break."""
    return not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) is Tensor


def refuse(bad: Tensor, values: Tensor, name: str, rule: str) -> None:
    """Raise a ``ValueError`` naming the first of ``values`` where ``bad`` holds. This reads the device."""
    if bad.any():
        place = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{place or ''} is {values[tuple(place)].item()}, but {rule}")


def require(good: Tensor, values: Tensor, name: str, rule: str) -> None:
    """Refuse values that are not ``good``: by name on the CPU, and by a device assertion elsewhere."""
    if not torch.compiler.is_compiling():
        good, values = torch.func.debug_unwrap(good), torch.func.debug_unwrap(values)  # see through vmap
    if not readable(good):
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
    for shape in shapes:
        if tensor.dim() == len(shape) and tensor.shape == shape:
            return
    expected = " or ".join(dict.fromkeys(str(tuple(shape)) for shape in shapes))
    raise ValueError(f"expected {name} of shape {expected}, got {tuple(tensor.shape)}")


def require_device(tensor: Tensor, name: str, device: torch.device) -> None:
    """Raise a ``ValueError`` unless ``tensor`` is on ``device``."""
    if tensor.device != device:
        raise ValueError(f"expected {name} on {device}, got {tensor.device}")


def as_integers(tensor: Tensor, name: str) -> Tensor:
    """Return ``tensor`` as int64, refusing floats and booleans."""
    if tensor.dtype == torch.int64:
        return tensor
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise TypeError(f"expected {name} of an integer dtype, got {tensor.dtype}")
    return tensor.long()


def require_labels(labels: Tensor, count: int, name: str, *, wait: bool = False) -> None:
    """Refuse labels that are neither below ``count`` nor ``IGNORE``. With ``wait``, by name on every device."""
    good = ((labels >= 0) & (labels < count)) | (labels == IGNORE)
    rule = f"labels run from 0 to {count - 1}, or are {IGNORE} to be dropped"
    if wait:
        refuse(~good, labels, name, rule)
    else:
        require(good, labels, name, rule)
