"""Taking NumPy arrays and SciPy sparse matrices as tensors, without a copy where there need be none."""

import warnings
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gendisc_torch import kernels
from gendisc_torch.matrices.layouts import csr

ArrayLike: TypeAlias = Any
"""A tensor, a SciPy sparse matrix, or whatever ``numpy.asarray`` makes numbers of."""


def as_tensor(given: ArrayLike, device: torch.device | None = None, name: str = "x") -> Tensor:
    """Return a tensor as it is, and anything else as a dense or CSR tensor on ``device``."""
    if isinstance(given, Tensor):
        return given
    return (_from_scipy(given, name) if hasattr(given, "tocsr") else _from_numpy(given, name)).to(device)


def _from_numpy(given: Any, name: str) -> Tensor:
    if np.ma.isMaskedArray(given):
        given = np.ma.filled(given.astype(np.float64), np.nan)
    array = np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"expected {name} as a tensor or an array of numbers, got {type(given).__name__} of {array.dtype}"
        )
    # torch cannot compute with wide unsigned integers or another byte order, nor view an array backwards.
    dtype = np.dtype(np.int64) if array.dtype.kind == "u" else array.dtype.newbyteorder("=")
    array = array.astype(dtype, copy=min(array.strides, default=0) < 0)
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # nothing here writes to its input
        return torch.from_numpy(array)


def _from_scipy(given: Any, name: str) -> Tensor:
    matrix = given.tocsr()
    offsets, columns = matrix.indptr, matrix.indices[: matrix.nnz]
    # Vectorisers leave columns unsorted, which does no harm. Sorting them would take longer than a fit.
    if not matrix.has_canonical_format and kernels.load(f"{__package__}.backends", "numba").has_repeats(
        offsets, columns, matrix.shape[1]
    ):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        return _from_scipy(matrix, name)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch announces that CSR is in beta
        values = _from_numpy(matrix.data[: matrix.nnz], name)
        return csr(torch.from_numpy(offsets), torch.from_numpy(columns), values, matrix.shape)
