"""Missing values under full covariance on CUDA, where finding them from the host would mean waiting for the device."""

import torch
import triton.language as tl
from torch import Tensor

from gendisc_torch.kernels.triton_jit import Pointer, Size, kernel, launch, power_of_two

_PROGRAMS = 512  # enough to fill a GPU; it also bounds the partial sums


def score(x: Tensor, means: Tensor, roots: Tensor, precisions: Tensor, scores: Tensor) -> None:
    """Overwrite the ``(rows, classes)`` log-densities, less their peaks, of the rows that miss a value."""
    _sweep(x, means, roots, precisions, scores, None, None)


def fill(x: Tensor, means: Tensor, roots: Tensor, precisions: Tensor, residuals: Tensor, weights: Tensor) -> Tensor:
    """Complete the ``(classes, rows, features)`` residuals, and return each class's weighted sum of inverse(P_mm)."""
    return _sweep(x, means, roots, precisions, None, residuals, weights).sum(0)


def _sweep(x: Tensor, means: Tensor, roots: Tensor, precisions: Tensor, *outputs: Tensor | None) -> Tensor:
    incomplete, (count, width) = x.isnan().any(1).to(torch.uint8), means.shape
    splits, size = max(1, min(_PROGRAMS // count, len(x))), power_of_two(width)
    unknown = means.new_empty(0 if outputs[-1] is None else splits, count, width, width)
    launch(
        sweep_kernel,
        (count, splits),
        *(own.contiguous() for own in (x, means, roots, precisions)),
        *(incomplete.argsort(descending=True, stable=True), incomplete.sum(), *outputs, unknown, len(x), width, count),
        WIDTH=size,
        num_warps=max(1, size**2 // 512),
    )
    return unknown


@kernel
def sweep_kernel(
    x: Pointer,
    means: Pointer,
    roots: Pointer,
    precisions: Pointer,
    order: Pointer,
    num_incomplete: Pointer,
    scores: Pointer,
    residuals: Pointer,
    weights: Pointer,
    unknown: Pointer,
    num_rows: Size,
    width: Size,
    num_classes: Size,
    WIDTH: tl.constexpr,
) -> None:
    """Sweep one class's precision P on the missing columns of each row that has any. Axis 1 shares out those rows.

    That leaves -inverse(P_mm) among the missing columns and inverse(P_mm) P_mo beside it. The pivots multiply to
    det(P_mm).
    """
    k, split, columns = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    inside = columns < width
    square, entries = inside[:, None] & inside[None, :], columns[:, None] * width + columns[None, :]
    mean = tl.load(means + k * width + columns, inside, 0.0)
    used = tl.load(roots + k * width * width + columns * (width + 1), inside, 0.0) != 0
    total = tl.zeros([WIDTH, WIDTH], tl.float64)
    for place in range(split, tl.load(num_incomplete), tl.num_programs(1)):
        row = tl.load(order + place)
        value = tl.load(x + row * width + columns, inside, 0.0).to(tl.float64)
        missing = value != value
        swept = tl.load(precisions + k * width * width + entries, square, 0.0)
        pivots = tl.full([WIDTH], 1, tl.float64)
        for j in range(width):
            given = tl.load(x + row * width + j)
            if given != given:
                here = columns == j
                line = tl.sum(tl.where(here[None, :], swept, 0.0), 1)
                pivot = tl.sum(tl.where(here, line, 0.0), 0)
                line = tl.where(here, -1.0, line)
                swept = tl.where(here[:, None] | here[None, :], 0.0, swept) - line[:, None] * line[None, :] / pivot
                pivots = tl.where(here, pivot, pivots)
        residual = tl.where(missing, 0.0, value - mean)
        residual = tl.where(missing, -tl.sum(swept * residual[None, :], 1), residual)
        if scores is not None:
            whitened = tl.sum(tl.load(roots + k * width * width + entries, square, 0.0) * residual[None, :], 1)
            two_pi = tl.full([WIDTH], 6.283185307179586, tl.float64)
            regained = tl.where(missing & used, tl.log(pivots / two_pi), 0.0)
            tl.store(scores + row * num_classes + k, tl.sum(whitened * whitened + regained, 0) / -2)
        else:
            tl.store(residuals + (k * num_rows + row) * width + columns, residual, inside)
            both = (missing & used)[:, None] & missing[None, :]
            total -= tl.where(both, swept, 0.0) * tl.load(weights + row * num_classes + k)
    if scores is None:
        tl.store(unknown + (split * num_classes + k) * width * width + entries, total, square)
