"""Feature matrices, dense or sparse CSR: their layouts, and the passes over them that are compiled."""

from gendisc_torch.matrices.backends.interface import Rows, Shares
from gendisc_torch.matrices.converting import ArrayLike, as_tensor
from gendisc_torch.matrices.layouts import (
    as_rows,
    clear_rows,
    concatenate,
    csr,
    entries,
    is_sparse,
    located,
    refuse_entries,
    require_range,
    select_columns,
    select_rows,
    with_entries,
)
from gendisc_torch.matrices.ops import centred_moments, log_product, moments, multiply, normal_scores, totals

__all__ = [
    "ArrayLike",
    "Rows",
    "Shares",
    "as_rows",
    "as_tensor",
    "centred_moments",
    "clear_rows",
    "concatenate",
    "csr",
    "entries",
    "is_sparse",
    "located",
    "log_product",
    "moments",
    "multiply",
    "normal_scores",
    "refuse_entries",
    "require_range",
    "select_columns",
    "select_rows",
    "totals",
    "with_entries",
]
