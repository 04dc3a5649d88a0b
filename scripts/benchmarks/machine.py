"""What the machine is, how fast it can go, and how much of its memory a call takes."""

import contextlib
import ctypes
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from operator import matmul
from pathlib import Path
from typing import Any

import torch

LIBRARIES = (
    *("torch", "triton", "numba", "lightning", "pytorch-crf", "torch-struct", "hmmlearn", "dynamax", "jax"),
    *("scikit-learn", "pomegranate", "python-crfsuite", "pgmax", "pgmpy"),
)


def describe(device: str) -> dict[str, Any]:
    """Return the hardware, the versions, and the best rates of a copy, a float32 matrix product and an empty call."""
    cuda, versions = device == "cuda", {"Python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    processor = _read("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    source, copy = torch.ones(2, 2**28 if cuda else 2**26, device=device)
    square, one = torch.randn(size := 8192 if cuda else 1024, size, device=device), source[:1]
    squares: list[Any] = [square] if cuda else [square, square.numpy()]  # either BLAS may be far the quicker on a CPU
    return {
        "device": device,
        "gpu": torch.cuda.get_device_name() if cuda else None,
        "cpu": f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads",
        "versions": versions,
        "bytes_per_second": 2 * source.nbytes / _quickest(lambda: copy.copy_(source), cuda),
        "operations_per_second": 2 * size**3 / min(_quickest(partial(matmul, own, own), cuda) for own in squares),
        "seconds_per_call": _quickest(one.zero_, cuda),
    }


@contextlib.contextmanager
def peak_memory(cuda: bool) -> Iterator[dict[str, float]]:
    """Give a dict that afterwards holds how far the use of memory rose. That of the host is known only on Linux."""
    found: dict[str, float] = {}
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    if cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    host, device = _host_peak(), torch.cuda.memory_allocated() if cuda else 0
    yield found
    found["host_mb"] = (_host_peak() - host) / 1e6
    found["device_mb"] = (torch.cuda.max_memory_allocated() - device) / 1e6 if cuda else 0


def _host_peak() -> int:
    return 1024 * int(_read("/proc/self/status", r"VmHWM:\s*(\d+)") or 0)


def _read(path: str, pattern: str) -> str | None:
    found = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return found[1] if found else None


def _quickest(call: Callable[[], object], cuda: bool) -> float:
    times = []
    for _ in range(10):
        began = time.perf_counter()
        call()
        if cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])
