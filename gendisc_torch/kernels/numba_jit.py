"""How kernels are compiled, cached and spread over torch's threads.

Numba's ``parallel=True`` would load a second OpenMP, which dies in forked DataLoader workers, and a
thread pool of our own would compete with torch's workers while they spin. So the kernels run on torch's
pool itself, through ``torch_parallel_for`` of its stable C interface.
"""

import ctypes
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Array = np.ndarray[Any, Any]
Kernel = Callable[..., Any]

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Only entry points allocate. What they call runs without Numba's runtime, and so without atomic reference counts.
_INNER = {"_nrt": False, "no_cpython_wrapper": True, **_OPTIONS}

_library = next(
    path
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    if path.suffix in (".so", ".dylib", ".dll")
)
binding.add_symbol(
    "torch_parallel_for", ctypes.cast(ctypes.CDLL(str(_library)).torch_parallel_for, ctypes.c_void_p).value
)


def inline(function: Kernel) -> Kernel:
    """Compile a piece of a kernel into each place that calls it."""
    return numba.njit(forceinline=True, **_INNER)(function)


def kernel(function: Kernel) -> Kernel:
    """Compile an entry point, and keep it on disk if some cache folder is writable."""
    function.__qualname__ += f"_{_fingerprint(Path(function.__code__.co_filename).parent)}"
    try:
        return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(nogil=True, **_OPTIONS)(function)


@functools.cache
def _fingerprint(folder: Path) -> str:
    """Sum up the files that kernels in ``folder`` may draw on. Numba's cache watches only an entry point's own."""
    sources = [*Path(__file__).parent.glob("*.py"), *folder.glob("*.py"), *folder.parent.glob("interface.py")]
    return f"{zlib.crc32(b''.join(source.read_bytes() for source in sorted(sources))):08x}"


@numba.njit(no_cpython_wrapper=True, **_OPTIONS)
def uncleared(like: Any, shape: tuple[int, ...]) -> Any:
    """Return room in the dtype of ``like``, aligned so that no vector straddles two cache lines."""
    size = 1
    for length in shape:
        size *= length
    buffer = np.empty(size + 64, like.dtype)
    skip = -np.int64(buffer.ctypes.data) % 64 // buffer.itemsize
    return buffer[skip : skip + size].reshape(shape)


@numba.njit(no_cpython_wrapper=True, **_OPTIONS)
def scratch(like: Any, shape: tuple[int, ...]) -> Any:
    """Return such room, holding zeros."""
    room = uncleared(like, shape)
    room.reshape(-1).fill(0)
    return room


@inline
def count_workers(threads: int, cycles: int) -> int:
    """Return how many threads a job repays. Waking one costs about as much as 50,000 cycles of work."""
    return max(1, min(threads, cycles // 50_000))


def parallel(function: Kernel) -> Kernel:
    """Turn ``function(task, worker, *arguments)`` into ``run(tasks, workers, arguments)``, for use in a kernel.

    Each of the ``workers`` takes the next task until none is left, so uneven tasks balance.
    """
    body = numba.njit(**_INNER)(function)

    @intrinsic
    def run(_: Any, tasks: Any, workers: Any, arguments: Any) -> Any:
        signature = (types.int64, types.int64, *(types.unliteral(argument) for argument in arguments))
        body.compile(signature)
        compiled = body.overloads[signature]

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            context.add_linking_libs([compiled.library])
            integer, pointer = ir.IntType(64), cgutils.voidptr_t
            job = cgutils.alloca_once_value(
                builder, cgutils.make_anonymous_struct(builder, [integer(0), values[0], values[2]])
            )

            name = builder.module.get_unique_name("work")
            work = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [integer, integer, pointer]), name)
            work.linkage = "internal"
            inner = ir.IRBuilder(work.append_basic_block())
            counter, count, packed = (
                cgutils.gep_inbounds(inner, inner.bitcast(work.args[2], job.type), 0, i) for i in range(3)
            )
            with cgutils.for_range(inner, inner.load(count)) as loop:
                task = inner.atomic_rmw("add", counter, integer(1), "monotonic")
                with inner.if_then(inner.icmp_signed(">=", task, inner.load(count))):
                    loop.do_break()
                given = [task, work.args[0], *cgutils.unpack_tuple(inner, inner.load(packed))]
                context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, given)
            inner.ret_void()

            kind = ir.FunctionType(ir.IntType(32), [integer, integer, integer, work.type, pointer])
            spread = cgutils.get_or_insert_function(builder.module, kind, "torch_parallel_for")
            builder.call(spread, [integer(0), values[1], integer(1), work, builder.bitcast(job, pointer)])

        return types.none(types.int64, types.int64, arguments), generate

    return run
