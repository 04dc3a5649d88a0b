"""Feature matrices, dense or sparse CSR, behind one set of functions."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.checks import refuse


def is_sparse(x: Tensor) -> bool:
    return x.layout == torch.sparse_csr


def entries(x: Tensor) -> Tensor:
    """Return the numbers that ``x`` stores."""
    return x.values() if is_sparse(x) else x


def with_entries(x: Tensor, values: Tensor) -> Tensor:
    """Return ``x`` storing other numbers in the same places."""
    if not is_sparse(x):
        return values
    return torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False)


def from_scipy(matrix: Any) -> Tensor:
    """Return a SciPy sparse matrix as a CSR tensor."""
    matrix = matrix.tocsr().sorted_indices()
    parts = [torch.from_numpy(part) for part in (matrix.indptr, matrix.indices, matrix.data)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch announces that CSR is in beta
        return torch.sparse_csr_tensor(parts[0], parts[1], parts[2], matrix.shape, check_invariants=False)


def require_features(x: Tensor, num_features: int) -> None:
    """Raise an error unless ``x`` is a dense ``(..., features)`` or a CSR ``(rows, features)`` tensor."""
    if not isinstance(x, Tensor) or x.layout not in (torch.strided, torch.sparse_csr):
        raise TypeError(f"expected x as a dense or sparse CSR tensor, got {getattr(x, 'layout', type(x).__name__)}")
    if x.shape[-1:] != (num_features,) or (is_sparse(x) and x.dim() != 2):
        raise ValueError(f"expected x with {num_features} features on its last axis, got shape {tuple(x.shape)}")


def refuse_entries(x: Tensor, bad: Tensor, rule: str) -> None:
    """Raise a ``ValueError`` naming the first place in ``x`` where ``bad``, shaped like its entries, holds."""
    if not is_sparse(x):
        refuse(bad, x, "x", rule)
    elif bad.any():
        entry = bad.nonzero()[0, 0]
        row = int((x.crow_indices() <= entry).sum()) - 1
        raise ValueError(f"x[{row}, {int(x.col_indices()[entry])}] is {x.values()[entry].item()}, but {rule}")


def clear_rows(x: Tensor, kept: Tensor) -> Tensor:
    """Return ``x`` with zeros in the rows that are not ``kept``, whatever they held."""
    if is_sparse(x):
        return with_entries(x, x.values().masked_fill(~_for_each_entry(x, kept), 0))
    return x.masked_fill(~kept.view(*kept.shape, *[1] * (x.dim() - kept.dim())), 0)


def center(x: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``x`` less each column's mean under the ``(rows, 1)`` float64 ``shares``, its transpose, and the means.

    A sparse column is centred only if every row that counts stores it, so the matrix stays as sparse as it was.
    """
    columns = transpose(x)
    means = multiply(columns, shares)[:, 0].to(x.dtype)
    if not is_sparse(x):
        rows = x - means
        return rows, rows.T, means
    counted = (shares > 0).double()
    stored = multiply(with_entries(columns, torch.ones_like(columns.values())), counted)[:, 0]
    means = means.where(stored == counted.sum(), 0)
    rows = with_entries(x, x.values() - means[x.col_indices()])
    return rows, with_entries(columns, columns.values() - _for_each_entry(columns, means)), means


def transpose(x: Tensor) -> Tensor:
    """Return the transpose of a matrix, in the same layout."""
    return x.t().to_sparse_csr() if is_sparse(x) else x.T


def multiply(x: Tensor, table: Tensor) -> Tensor:
    """Return ``x @ table`` in the dtype of ``table``, under autocast too."""
    with torch.autocast(x.device.type, enabled=False):
        return x.to(table.dtype) @ table


def _for_each_entry(x: Tensor, by_row: Tensor) -> Tensor:
    """Repeat each row's value for every entry that a CSR matrix stores in that row."""
    return by_row.repeat_interleave(x.crow_indices().diff(), output_size=len(x.values()))
