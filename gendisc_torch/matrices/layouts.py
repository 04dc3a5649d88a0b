"""Feature matrices, dense or sparse CSR, behind one set of functions."""

from collections.abc import Sequence
from math import inf

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gendisc_torch.checks import BadValue, plainly_readable, refuse, require


def is_sparse(x: Tensor) -> bool:
    return x.layout == torch.sparse_csr


def entries(x: Tensor) -> Tensor:
    """Return the numbers that ``x`` stores."""
    return x.values() if is_sparse(x) else x


def with_entries(x: Tensor, values: Tensor) -> Tensor:
    """Return ``x`` storing other numbers in the same places."""
    return csr(x.crow_indices(), x.col_indices(), values, x.shape) if is_sparse(x) else values


def csr(offsets: Tensor, columns: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_csr_tensor(offsets, columns, values, tuple(shape), check_invariants=False)


def require_features(x: Tensor, num_features: int) -> None:
    """Raise an error unless ``x`` is a dense ``(..., features)`` or a CSR ``(rows, features)`` tensor."""
    if not isinstance(x, Tensor) or x.layout not in (torch.strided, torch.sparse_csr):
        raise TypeError(f"expected x as a dense or sparse CSR tensor, got {getattr(x, 'layout', type(x).__name__)}")
    rank = x.dim()
    if rank == 0 or x.shape[-1] != num_features or (rank != 2 and is_sparse(x)):
        raise ValueError(f"expected x with {num_features} features on its last axis, got shape {tuple(x.shape)}")


def as_rows(x: Tensor, num_features: int | None) -> tuple[Tensor, Sequence[int]]:
    """Return ``(..., num_features)`` as a matrix, and the axes that its rows stand for. None means single numbers."""
    if num_features is None and isinstance(x, Tensor) and x.layout == torch.strided:
        return x.reshape(-1, 1), x.shape
    require_features(x, num_features or 1)
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), x.shape[:-1]


def located(error: BadValue, batch: Sequence[int], num_features: int | None) -> BadValue:
    """Return an error about the result of :func:`as_rows` with its place in the original."""
    return error.moved(
        lambda place: [*map(int, np.unravel_index(place[0], batch)), *place[1 : 2 if num_features else 1]]
    )


def refuse_entries(x: Tensor, bad: Tensor, rule: str) -> None:
    """Raise a ``ValueError`` naming the first place in ``x`` where ``bad``, shaped like its entries, holds."""
    if not is_sparse(x):
        refuse(bad, x, "x", rule)
    elif bad.any():
        entry = bad.nonzero()[0, 0]
        row = int((x.crow_indices() <= entry).sum()) - 1
        raise BadValue("x", [row, int(x.col_indices()[entry])], x.values()[entry].item(), rule)


def require_range(x: Tensor, high: float, rule: str, *, wait: bool) -> bool:
    """Refuse entries that are negative, infinite or above ``high``, and return whether any may be NaN.

    With ``wait`` the error names the entry on every device, and without it only on the CPU.
    """
    values = entries(x).detach()  # of any forward-mode tangent too, which aminmax may refuse
    named = wait or plainly_readable(values)
    if values.numel() == 0:
        return False
    if named:  # one pass clears most data
        least, most = values.aminmax()
        if 0 <= least.item() <= (largest := most.item()) <= high and largest < inf:
            return False
    bad = (values < 0) | (values > high) | (values == inf)
    if named:
        refuse_entries(x, bad, rule)
    else:
        require(~bad, values, "x", rule)
    return True


def clear_rows(x: Tensor, kept: Tensor) -> Tensor:
    """Return ``x`` with zeros in the rows that are not ``kept``, whatever they held."""
    if is_sparse(x):
        return with_entries(x, x.values().masked_fill(~_for_each_entry(x, kept), 0))
    return x.masked_fill(~kept.view(*kept.shape, *[1] * (x.dim() - kept.dim())), 0)


def select_rows(x: Tensor, kept: Tensor) -> Tensor:
    """Return ``x[kept]`` for a boolean ``kept``, in the layout of ``x``."""
    if not is_sparse(x):
        return x[kept]
    stored, offsets = _for_each_entry(x, kept), pad(x.crow_indices().diff()[kept].cumsum(0), (1, 0))
    columns = x.col_indices()[stored]
    return csr(offsets.to(columns.dtype), columns, x.values()[stored], (len(offsets) - 1, x.shape[1]))


def select_columns(x: Tensor, columns: Tensor) -> Tensor:
    """Return ``x[..., columns]`` for distinct ``columns``, in the layout of ``x``."""
    if not is_sparse(x):
        return x.index_select(-1, columns)
    renumbered = columns.new_full(x.shape[1:], -1).index_put((columns,), torch.arange(len(columns), device=x.device))
    found = renumbered[x.col_indices()]
    kept = found >= 0
    offsets = pad(kept.cumsum(0), (1, 0))[x.crow_indices()]
    return csr(offsets, found[kept], x.values()[kept], (x.shape[0], len(columns)))


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors of one layout along their first axis."""
    if is_sparse(parts[0]):
        return torch.cat([part.to_sparse_coo() for part in parts]).to_sparse_csr()
    return torch.cat(list(parts))


def _for_each_entry(x: Tensor, by_row: Tensor) -> Tensor:
    """Repeat each row's value for every entry that a CSR matrix stores in that row."""
    return by_row.repeat_interleave(x.crow_indices().diff(), output_size=len(x.values()))
