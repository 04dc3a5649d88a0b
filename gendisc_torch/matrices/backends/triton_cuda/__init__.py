"""The CUDA backend. This file allocates and launches; the kernels beside it do the work."""

import math

import torch
from torch import Tensor

from gendisc_torch.kernels.triton_jit import launch, power_of_two
from gendisc_torch.matrices.backends.interface import LOG_ROOT_2_PI, Rows, Shares
from gendisc_torch.matrices.backends.triton_cuda.dense import moments_kernel, normal_kernel
from gendisc_torch.matrices.backends.triton_cuda.sparse import product_kernel, totals_kernel

_PROGRAMS = 2048  # enough to fill a GPU; it also bounds the partial sums


def normal_scores(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    (rows, width), num_classes = x.shape, means.shape[0]
    rounded, scales = means.to(x.dtype), roots * math.sqrt(0.5)
    peaks = (roots.log() - LOG_ROOT_2_PI).where(roots != 0, 0)
    panel = torch.stack([rounded, (means - rounded) * scales, scales, peaks]).to(x.dtype)
    scores, columns = x.new_empty(rows, num_classes), min(16, power_of_two(width))
    block = 4096 // x.element_size() // columns
    grid = (-(-rows // block) * -(-num_classes // 4),)
    launch(normal_kernel, grid, x, panel, scores, rows, width, num_classes, ROWS=block, CLASSES=4, COLUMNS=columns)
    return scores


def moments(x: Tensor, shares: Shares, centers: Tensor) -> Tensor:
    (rows, width), num_classes = x.shape, shares.num_classes
    order = bounds = None
    if shares.classes is not None:  # a class's programs then read its rows alone
        labels, order = shares.classes.int().sort(stable=True)
        bounds = torch.searchsorted(labels, torch.arange(num_classes + 1, dtype=torch.int32, device=x.device))
    columns = min(128, power_of_two(width))
    block, tiles = 1024 // columns, -(-width // columns)
    splits = max(1, min(_PROGRAMS // (num_classes * tiles), rows // block))
    sums = centers.new_empty(splits, 3, num_classes, width)
    launch(
        moments_kernel,
        (num_classes * tiles, splits),
        *(x, order, bounds, shares.weights, centers, sums, rows, width, num_classes),
        ROWS=block,
        COLUMNS=columns,
    )
    return sums.sum(0)


def sparse_product(x: Rows, table: Tensor) -> Tensor:
    rows, (width, num_classes) = x.offsets.shape[0] - 1, table.shape
    scores = table.new_empty(rows, num_classes)
    grid, tile = _tile(x, num_classes)
    launch(product_kernel, grid, *x, table, scores, rows, width, num_classes, **tile)
    return scores


def sparse_totals(x: Rows, shares: Shares, width: int) -> Tensor:
    sums = x.values.new_zeros(width, shares.num_classes, dtype=torch.float64)
    grid, tile = _tile(x, shares.num_classes if shares.classes is None else 1)
    launch(totals_kernel, grid, *x, *shares[:2], sums, x.offsets.shape[0] - 1, width, shares.num_classes, **tile)
    return sums.T


def _tile(x: Rows, num_classes: int) -> tuple[tuple[int, int], dict[str, int]]:
    """Return a grid, and a block of rows by entries by classes: many rows if they are short, many entries if long."""
    rows, classes = x.offsets.shape[0] - 1, min(32, power_of_two(num_classes))
    entries = 1 if x.values.shape[0] <= 4 * rows else 32 if classes == 1 else 8
    block = min(128, 1024 // (classes * entries))
    return (-(-rows // block), -(-num_classes // classes)), {"ROWS": block, "ENTRIES": entries, "CLASSES": classes}
