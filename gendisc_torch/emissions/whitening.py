"""Full covariance on the CPU, in float64 and one pass over the rows.

A BLAS would need the residuals of every class in memory, would multiply both halves of a triangular or symmetric
matrix, and wakes its threads for a batch of products however small.
"""

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.kernels import allocate, cpu_threads
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP, sum_product
from gendisc_torch.kernels.simd import LANES, full, load, load_scores, store, where

_ROWS = 64


def scores(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    """Return ``(rows, classes)`` -|root (x - mean)|^2 / 2, or NaN if a value is missing. One root may serve all."""
    found = allocate(means, len(x), len(means))
    scores_kernel(*_arrays(x, means, roots), found.numpy(), cpu_threads())
    return found


def moments(x: Tensor, weights: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's weighted sum of residuals, and of their outer products. A missing residual is 0."""
    totals, products = moments_kernel(*_arrays(x, weights, centers), cpu_threads())
    return torch.from_numpy(totals), torch.from_numpy(products)


def _arrays(x: Tensor, *others: Tensor) -> list[Array]:
    return [own.contiguous().numpy(force=True) for own in (x if x.dtype == torch.float32 else x.double(), *others)]


@inline
def _whiten(columns: Array, center: Array, root: Array, residuals: Array, whitened: Array) -> None:
    """Fill ``whitened`` with ``root @ (columns - center)``, for a lower triangular root."""
    for column in range(len(center)):
        store(residuals, (column, 0), load(columns, (column, 0)) - center[column])
    for first in range(0, len(center), GROUP):
        found = sum_product(root, first, residuals, 0, min(first + GROUP, len(center)))
        for k in range(GROUP):
            store(whitened, (first + k, 0), found[k])


@parallel
def _score_rows(
    task: int, worker: int, x: Array, centers: Array, roots: Array, targets: Array, tiles: Array, found: Array
) -> None:
    """Score a block of rows, with lanes along them. A root serves the classes that have a target under it."""
    columns, residuals, whitened = tiles[worker, 0], tiles[worker, 1], tiles[worker, 2]
    for first in range(task * _ROWS, min(len(x), (task + 1) * _ROWS), LANES):
        count, sharing = min(LANES, len(x) - first), targets.shape[1]
        for row in range(count):
            values = x[first + row]
            for column in range(len(values)):
                columns[column, row] = values[column]
        for owner in range(len(roots)):
            _whiten(columns, centers[owner], roots[owner], residuals, whitened)
            for k in range(sharing):
                target, even, odd = targets[owner, k], full(tiles, 0.0), full(tiles, 0.0)
                for pair in range(len(target) // 2):
                    a = load(whitened, (2 * pair, 0)) - target[2 * pair]
                    b = load(whitened, (2 * pair + 1, 0)) - target[2 * pair + 1]
                    even, odd = even + a * a, odd + b * b
                store(residuals, (0, 0), (even + odd) * -0.5)
                for row in range(count):
                    found[first + row, owner * sharing + k] = residuals[0, row]


@kernel
def scores_kernel(x: Array, means: Array, roots: Array, found: Array, threads: int) -> None:
    """Whiten about the middle of the means that share a root. A target is where that takes one of them."""
    (count, width, _), sharing = roots.shape, len(means) // len(roots)
    height = -(-width // GROUP) * GROUP
    centers, padded = scratch(means, (count, width)), scratch(means, (count, height, width))
    targets = scratch(means, (count, sharing, height))
    for owner, k, column in np.ndindex(count, sharing, width):
        centers[owner, column] += means[owner * sharing + k, column] / sharing
    for owner, row in np.ndindex(count, width):
        for column in range(row + 1):
            padded[owner, row, column] = entry = roots[owner, row, column]
            for k in range(sharing):
                targets[owner, k, row] += entry * (means[owner * sharing + k, column] - centers[owner, column])
    workers = count_workers(threads, len(x) * (count * height * height // 32 + len(means) * (1 + height // 8)))
    tiles = scratch(means, (workers, 3, height, LANES))
    _score_rows(-(-len(x) // _ROWS), workers, (x, centers, padded, targets, tiles, found))


@parallel
def _sum_part(part: int, _: int, x: Array, weights: Array, centers: Array, tiles: Array, parts: Array) -> None:
    """Sum one run of rows, with lanes along the features, into a lower triangle and a last row of totals."""
    residuals, weighted, width = tiles[part, 0], tiles[part, 1], x.shape[1]
    stop = (part + 1) * len(x) // len(parts)
    for first in range(max(part * len(x) // len(parts), 0), stop, _ROWS):
        count = min(_ROWS, stop - first)
        for k in range(len(centers)):
            sums = parts[part, k]
            for block in range(0, width, LANES):
                center, total = load_scores(centers, (k, block)), full(sums, 0.0)
                for row in range(count):
                    values = full(sums, 0.0) + load_scores(x, (first + row, block))
                    residual = where(values == values, values - center, 0.0)
                    share = residual * weights[first + row, k]
                    store(residuals, (row, block), residual)
                    store(weighted, (row, block), share)
                    total = total + share
                store(sums, (len(sums) - 1, block), load(sums, (len(sums) - 1, block)) + total)
            for line in range(0, width, GROUP):
                for block in range(0, line + 1, LANES):
                    found = sum_product(weighted.T, line, residuals, block, count)
                    for j in range(GROUP):
                        store(sums, (line + j, block), load(sums, (line + j, block)) + found[j])


@kernel
def moments_kernel(x: Array, weights: Array, centers: Array, threads: int) -> tuple[Array, Array]:
    count, width = centers.shape
    height, padded = -(-width // GROUP) * GROUP, -(-width // LANES) * LANES
    workers = count_workers(min(threads, len(x) // _ROWS), len(x) * count * height * padded // 16)
    parts = scratch(centers, (workers, count, height + 1, padded))
    _sum_part(workers, workers, (x, weights, centers, scratch(centers, (workers, 2, _ROWS, padded)), parts))
    totals, products = np.zeros((count, width)), np.zeros((count, width, width))
    for part, k, row in np.ndindex(workers, count, width):
        totals[k, row] += parts[part, k, height, row]
        for column in range(width):
            products[k, row, column] += parts[part, k, max(row, column), min(row, column)]
    return totals, products
