"""What compiled code needs, whatever it computes. This file chooses and loads a backend."""

import functools
import importlib
import importlib.util
import math
import os
import warnings
from types import ModuleType
from typing import Literal

import numpy as np
import torch
from torch import Tensor

BackendName = Literal["reference", "numba", "triton"]

_MODULES = {"reference": "reference", "numba": "numba_cpu", "triton": "triton_cuda"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_IMPORTED_BY = os.getpid()


def choose(name: BackendName | None, device: torch.device) -> BackendName:
    """Return the backend that was asked for, or else the fastest one for ``device``."""
    if name is not None:
        if name not in _MODULES:
            raise ValueError(f"expected backend to be one of {', '.join(_MODULES)}, got {name!r}")
        if name == "numba" and device.type != "cpu":
            raise ValueError(f"the numba backend runs on the CPU, but the scores are on {device}")
        return name
    if device.type == "cpu":
        return "numba"
    if device.type == "cuda":
        if _HAS_TRITON:
            return "triton"
        if not torch.compiler.is_compiling():
            _warn_no_triton()
    return "reference"


@functools.cache
def load(package: str, name: str) -> ModuleType:
    """Import one of the backends in ``package``, and with it Numba or Triton."""
    return importlib.import_module(f"{package}.{_MODULES[name]}")


def cpu_threads() -> int:
    """Return how many of torch's threads a kernel may use. In a forked child, OpenMP's would never answer."""
    return torch.get_num_threads() if os.getpid() == _IMPORTED_BY else 1


def allocate(like: Tensor, *shape: int) -> Tensor:
    """Return ``like.new_empty(shape)``. A large CPU buffer comes from NumPy, whose huge pages are quicker to fill."""
    if like.is_cpu and type(like) is Tensor and isinstance(size := math.prod(shape), int) and size >= 2**20:
        buffer = np.empty(size * like.element_size() + 64, np.uint8)
        return torch.frombuffer(buffer, dtype=like.dtype, count=size, offset=-buffer.ctypes.data % 64).resize_(shape)
    return like.new_empty(shape)


@functools.cache
def _warn_no_triton() -> None:
    warnings.warn("Triton is not installed, so CUDA tensors go to the much slower reference backend", stacklevel=4)
