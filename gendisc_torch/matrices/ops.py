"""The backends' passes as functions of any matrix, differentiable where they score."""

from collections.abc import Sequence
from math import inf
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch import kernels
from gendisc_torch.checks import as_dtype, exports_onnx, may_hold
from gendisc_torch.kernels.registration import Gradients, Operator, differentiate_plainly, is_traced, needs_plain_torch
from gendisc_torch.matrices.backends import reference
from gendisc_torch.matrices.backends.interface import Backend, Rows, Shares
from gendisc_torch.matrices.layouts import is_sparse


def normal_scores(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    """Return the ``(rows, classes)`` log-densities of independent normals; see ``Backend.normal_scores``."""
    if _plainly(x):
        return reference.normal_scores(x, means, roots)
    scores: Tensor = _normal_scores(x.contiguous(), means.contiguous(), roots.contiguous())
    return scores


def multiply(x: Tensor, table: Tensor) -> Tensor:
    """Return ``x @ table`` in the dtype of ``table``, under autocast too."""
    x, device = as_dtype(x, table.dtype), x.device.type
    if _is_narrow(x, table):
        return cast(Tensor, _narrow_product(x, table))
    if device == "meta" or not torch.is_autocast_enabled(device):
        return x @ table
    with torch.autocast(device, enabled=False):
        return x @ table


def log_product(
    x: Tensor | Rows, table: Tensor, dtype: torch.dtype, *, missing: bool = True, finite: bool = False
) -> Tensor:
    """Return ``x @ table.T`` for counts and a ``(classes, features)`` table of logs: 0 times -inf is 0.

    NaN in ``x`` counts as 0. Pass ``missing=False`` if it is known to hold none, and ``finite`` if the table is.
    """
    if isinstance(x, Rows) or is_sparse(x):
        return _multiply_rows(_rows(x), table, dtype)
    x, table = x.where(~x.isnan(), 0) if missing else x, as_dtype(table.T, dtype)
    if finite or not may_hold(impossible := table.isneginf()):
        return multiply(x, table)
    return multiply(x, table.where(~impossible, 0)).masked_fill(multiply(x, impossible.to(dtype)) > 0, -inf)


def moments(x: Tensor, shares: Shares, centers: Tensor | None = None) -> Tensor:
    """Return each class's ``(3, classes, features)`` weight, sum and sum of squares about ``centers``, or about 0."""
    if centers is None:
        centers = x.new_zeros(shares.num_classes, x.shape[1], dtype=torch.float64)
    x = x if x.dtype == torch.float32 else x.double()
    return _backend(x).moments(x.contiguous(), shares, centers.contiguous())


def centred_moments(x: Tensor, shares: Shares) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weight, mean and centred sum of squares of each class and column."""
    centers = None
    for _ in range(2):
        weight, total, squares = moments(x, shares, centers).unbind()
        offset = (total / weight).where(weight > 0, 0)
        centers, scatter = offset if centers is None else centers + offset, (squares - offset * total).clamp_(min=0)
        if (squares <= 1e3 * scatter).all():  # else over three digits cancelled, and it is done again about the mean
            break
    assert centers is not None
    return weight, centers, scatter


def totals(x: Tensor | Rows, shares: Shares, width: int) -> Tensor:
    """Return each class's ``(classes, width)`` float64 sum of rows."""
    if not isinstance(x, Rows) and not is_sparse(x):
        return moments(x, shares)[1]
    rows = _rows(x)
    if rows.values.is_cuda and torch.are_deterministic_algorithms_enabled():  # the kernel adds in no fixed order
        return reference.sparse_totals(rows, shares, width)
    return _backend(rows.values).sparse_totals(rows, shares, width)


def _rows(x: Tensor | Rows) -> Rows:
    """Return a sparse matrix with its values in one of the few dtypes that kernels are compiled for."""
    offsets, columns, values = x if isinstance(x, Rows) else Rows.of(x)
    if values.dtype not in (torch.float32, torch.float64, torch.int64):
        values = values.float() if values.element_size() <= 2 else values.long()
    return Rows(offsets.contiguous(), columns.contiguous(), values.contiguous())


def _multiply_rows(x: Rows, table: Tensor, dtype: torch.dtype) -> Tensor:
    entries = x.columns.shape[0]
    if not torch.compiler.is_compiling() and 4 * entries < table.shape[1]:  # copy only the columns that are read
        table = table[:, x.columns]
        x = x._replace(columns=torch.arange(entries, dtype=x.columns.dtype, device=table.device))
    table = table.T.to(dtype, memory_format=torch.contiguous_format).contiguous()
    return reference.sparse_product(x, table) if _plainly(table) else cast(Tensor, _sparse_product(*x, table))


def _is_narrow(x: Tensor, table: Tensor) -> bool:
    """Return whether this is a CPU product of many rows with a small table, at which a BLAS is slow."""
    if is_traced(x) or not (x.is_cpu and table.is_cpu) or x.layout != torch.strided or not x.dim() == table.dim() == 2:
        return False
    fits = x.numel() >= 2**20 and x.shape[1] == table.shape[0] <= 1024 and table.shape[1] <= 32
    return fits and x.dtype in (torch.float32, torch.float64) and x.is_contiguous() and not _plainly(x)


def _backend(beside: Tensor) -> Backend:
    return cast(Backend, kernels.load(f"{__package__}.backends", kernels.choose(None, beside.device)))


def _plainly(beside: Tensor) -> bool:
    return needs_plain_torch() or exports_onnx() or kernels.choose(None, beside.device) == "reference"


def _normal_backward(
    flat: Sequence[Any], _: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    """The parameters' gradients are the data's moments, with the incoming gradient as soft labels."""
    if torch.is_grad_enabled():
        return differentiate_plainly(lambda *flat: [reference.normal_scores(*flat)], flat, gradients, needs)
    (x, means, roots), weights = flat, cast(Tensor, gradients[0]).double().contiguous()
    precisions, for_x = roots.square(), None
    if needs[0]:
        for_x = (weights @ (precisions * means) - (weights @ precisions) * x).where(~x.isnan(), 0).to(x.dtype)
    if not any(needs[1:]):
        return [for_x]
    count, total, squares = _soft_moments(x, weights, means)
    return for_x, precisions * total, (count / roots - roots * squares).where(roots != 0, 0)


def _product_backward(
    flat: Sequence[Any], _: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    if torch.is_grad_enabled() or needs[2]:
        return differentiate_plainly(
            lambda *flat: [reference.sparse_product(Rows(*flat[:3]), flat[3])], flat, gradients, needs
        )
    weights, table = cast(Tensor, gradients[0]).double().contiguous(), flat[3]
    return None, None, None, _soft_totals(*flat[:3], weights, table.shape[0]).to(table.dtype).where(table != -inf, 0)


def _narrow_backward(
    flat: Sequence[Any], _: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    (x, table), weights = flat, cast(Tensor, gradients[0])
    return weights @ table.T if needs[0] else None, x.T @ weights if needs[1] else None


_ROWS = "Tensor offsets, Tensor columns, Tensor values"

_normal_scores = Operator(
    "normal_scores(Tensor x, Tensor means, Tensor roots) -> Tensor",
    run=lambda x, means, roots: _backend(x).normal_scores(x, means, roots),
    fake=lambda x, means, _: x.new_empty(x.shape[0], means.shape[0]),
    backward=_normal_backward,
)
_soft_moments = Operator(
    "soft_moments(Tensor x, Tensor weights, Tensor centers) -> Tensor",
    run=lambda x, weights, centers: moments(x, Shares(None, weights, len(centers)), centers),
    fake=lambda x, weights, centers: centers.new_empty(3, *centers.shape),
)
_narrow_product = Operator(
    "narrow_product(Tensor x, Tensor table) -> Tensor",
    run=lambda x, table: kernels.load(f"{__package__}.backends", "numba").narrow_product(x, table),
    fake=lambda x, table: x.new_empty(x.shape[0], table.shape[1]),
    backward=_narrow_backward,
)
_sparse_product = Operator(
    f"sparse_product({_ROWS}, Tensor table) -> Tensor",
    run=lambda *flat: _backend(flat[3]).sparse_product(Rows(*flat[:3]), flat[3]),
    fake=lambda offsets, _, __, table: table.new_empty(offsets.shape[0] - 1, table.shape[1]),
    backward=_product_backward,
)
_soft_totals = Operator(
    f"soft_totals({_ROWS}, Tensor weights, SymInt width) -> Tensor",
    run=lambda *flat: totals(Rows(*flat[:3]), Shares(None, flat[3], flat[3].shape[1]), flat[4]).T.contiguous(),
    fake=lambda *flat: flat[3].new_empty(flat[4], flat[3].shape[1]),
)
