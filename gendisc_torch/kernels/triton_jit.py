"""How Triton kernels are declared and launched.

A ``Pointer`` may be None, which compiles away the code that tests for it. A ``Size`` is never specialised on,
so a new batch size or length compiles nothing.
"""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

Block: TypeAlias = tl.tensor  # a tensor or a scalar, held in registers
Blocks: TypeAlias = tl.tuple
Pointer: TypeAlias = tl.pointer_type
Size: TypeAlias = tl.int32


def kernel(function: Callable[..., None]) -> Any:
    """Compile an entry point, specialising on nothing but dtypes and constants.

    That also keeps Triton from vectorising along rows when their width divides by 16, which would take
    the lanes off the axis that a step keeps, and turn reductions in registers into shuffles.
    """
    parameters = inspect.signature(function).parameters.values()
    sizes = [parameter.name for parameter in parameters if parameter.annotation is Size]
    pointers = [parameter.name for parameter in parameters if parameter.annotation is Pointer]
    return triton.jit(function, do_not_specialize=sizes, do_not_specialize_on_alignment=pointers)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run ``kernel`` on the device of its first argument."""
    if not arguments[0].is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(f"the triton backend runs on CUDA, but the scores are on {arguments[0].device}")
    if grid[0] > 0:
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # Triton's default is changing


def power_of_two(number: int) -> int:
    """Return the least power of two that is at least ``number``."""
    return 1 << (number - 1).bit_length()
