"""Feature matrices, dense or sparse CSR: their layouts, and the passes over them that are compiled."""

from gendisc_torch.matrices.backends.interface import Rows, Shares
from gendisc_torch.matrices.converting import ArrayLike, as_tensor
from gendisc_torch.matrices.layouts import (
    center,
    clear_rows,
    concatenate,
    entries,
    is_sparse,
    multiply,
    refuse_entries,
    require_features,
    require_range,
    select_columns,
    select_rows,
    with_entries,
)
from gendisc_torch.matrices.ops import log_product, moments, normal_scores, totals

__all__ = [
    "ArrayLike",
    "Rows",
    "Shares",
    "as_tensor",
    "center",
    "clear_rows",
    "concatenate",
    "entries",
    "is_sparse",
    "log_product",
    "moments",
    "multiply",
    "normal_scores",
    "refuse_entries",
    "require_features",
    "require_range",
    "select_columns",
    "select_rows",
    "totals",
    "with_entries",
]
