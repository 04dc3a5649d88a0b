"""Passes over a dense matrix. Those that square subtract a class's own mean first, so nothing cancels."""

from math import inf, log, nan, sqrt

import numpy as np

from gendisc_torch.kernels import simd
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP, sum_product
from gendisc_torch.kernels.simd import (
    LANES,
    Vector,
    first_lane,
    full,
    load,
    load_scores,
    prefetch,
    store,
    store_scores,
    where,
)
from gendisc_torch.matrices.backends.interface import LOG_ROOT_2_PI

_ROWS = 128
"""Rows in one block of work."""

_AHEAD = 1024
"""How many numbers ahead a product asks for its input."""

_RUN = 16
"""Columns summed in the working precision before their sum is added in float64."""


@inline
def _add_term(total: Vector, value: float, panel: Array, column: int) -> Vector:
    """Add the log-density of one value. The panel holds the mean in two parts, root / sqrt(2), and the peak."""
    if value != value:
        return total
    distance = (value - load(panel, (column, 0, 0))) * load(panel, (column, 2, 0)) - load(panel, (column, 1, 0))
    return total + (load(panel, (column, 3, 0)) - distance * distance)


@parallel
def _score_rows(task: int, _: int, x: Array, panels: Array, scores: Array) -> None:
    last, width = min(len(x), (task + 1) * _ROWS) - 1, x.shape[1]
    for block in range(len(panels)):
        panel = panels[block]
        for first in range(task * _ROWS, last + 1, 4):  # four rows share each load from the panel
            rows = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
            zero = full(np.float64, 0.0)
            sums = zero, zero, zero, zero
            for run in range(0, width, _RUN):
                a = b = c = d = full(x, 0.0)
                for column in range(max(run, 0), min(width, run + _RUN)):
                    a = _add_term(a, x[rows[0], column], panel, column)
                    b = _add_term(b, x[rows[1], column], panel, column)
                    c = _add_term(c, x[rows[2], column], panel, column)
                    d = _add_term(d, x[rows[3], column], panel, column)
                sums = sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d
            for k in range(4):
                spoilt = first_lane(sums[k] == -inf) < LANES and _has_infinity(x[rows[k]])
                store_scores(scores, (rows[k], block * LANES), full(np.float64, nan) if spoilt else sums[k])


@inline
def _has_infinity(values: Array) -> bool:
    found = False
    for value in values:
        found |= abs(value) == inf
    return found


@kernel
def normal_kernel(x: Array, means: Array, roots: Array, scores: Array, threads: int) -> None:
    (num_classes, width), blocks = means.shape, -(-len(means) // LANES)
    panels = scratch(x, (blocks, width, 4, LANES))
    for k in range(num_classes):
        for column in range(width):
            mean, root, entry = means[k, column], roots[k, column], panels[k // LANES, column, :, k % LANES]
            entry[0] = mean  # rounded to the working precision; the next entry makes up for that
            entry[1], entry[2] = (mean - entry[0]) * root * sqrt(0.5), root * sqrt(0.5)
            entry[3] = log(root) - LOG_ROOT_2_PI if root != 0 else 0.0
    workers = count_workers(threads, len(x) * blocks * (10 + 3 * width))
    _score_rows(-(-len(x) // _ROWS), workers, (x, panels, scores))


@parallel
def _multiply_rows(task: int, _: int, x: Array, panel: Array, scores: Array) -> None:
    stop = len(x) if task == len(x) // _ROWS - 1 else (task + 1) * _ROWS  # the last task takes the rest
    for row in range(task * _ROWS, stop, GROUP):
        first = max(min(row, stop - GROUP), 0)
        for place in range(0, GROUP * len(panel), LANES):
            prefetch(x, (first + GROUP, place + _AHEAD))
        for block in range(0, scores.shape[1], LANES):
            found = sum_product(x, first, panel, block, len(panel))
            for k in range(GROUP):
                store_scores(scores, (first + k, block), found[k])


@parallel
def _dot_rows(task: int, _: int, x: Array, vector: Array, scores: Array) -> None:
    """Multiply by a single column, with lanes along the features."""
    whole = len(vector) & -LANES
    for row in range(task * _ROWS, min(len(x), (task + 1) * _ROWS)):
        values, sums = x[row], full(x, 0.0)
        for block in range(0, whole, LANES):
            prefetch(x, (row, block + _AHEAD))
            sums = sums + load(values, (block,)) * load(vector, (block,))
        found = simd.total(sums)
        for column in range(max(whole, 0), len(vector)):
            found += values[column] * vector[column]
        scores[row, 0] = found


@kernel
def product_kernel(x: Array, table: Array, scores: Array, threads: int) -> None:
    """Fill ``scores`` with ``x @ table``, where ``x`` has at least a block of rows."""
    if table.shape[1] == 1:
        _dot_rows(-(-len(x) // _ROWS), count_workers(threads, x.size // 4), (x, table.reshape(-1), scores))
        return
    panel = scratch(x, (len(table), -(-table.shape[1] // LANES) * LANES))
    for column, k in np.ndindex(table.shape):
        panel[column, k] = table[column, k]
    _multiply_rows(len(x) // _ROWS, count_workers(threads, len(x) * panel.size // LANES), (x, panel, scores))


@parallel
def _hard_part(part: int, _: int, x: Array, classes: Array, weights: Array, centers: Array, parts: Array) -> None:
    """Sum one run of rows, with lanes along the features."""
    for row in range(part * len(x) // len(parts), (part + 1) * len(x) // len(parts)):
        k, weight = classes[row], weights[row] if len(weights) else 1.0
        if k < 0 or weight == 0:
            continue
        sums = parts[part, k]
        for block in range(0, x.shape[1], LANES):
            values = full(sums, 0.0) + load_scores(x, (row, block))
            share = where(values == values, full(sums, weight), 0.0)
            offset = where(values == values, values - load_scores(centers, (k, block)), 0.0)
            store(sums, (0, block), load(sums, (0, block)) + share)
            store(sums, (1, block), load(sums, (1, block)) + share * offset)
            store(sums, (2, block), load(sums, (2, block)) + share * offset * offset)


@kernel
def hard_moments_kernel(x: Array, classes: Array, weights: Array, centers: Array, sums: Array, threads: int) -> None:
    (num_classes, width), padded = centers.shape, -(-x.shape[1] // LANES) * LANES
    workers = count_workers(min(threads, len(x) // num_classes), len(x) * padded // 2)
    parts = scratch(sums, (workers, num_classes, 3, padded))
    _hard_part(workers, workers, (x, classes, weights, centers, parts))
    for part, k, power, column in np.ndindex(workers, num_classes, 3, width):
        sums[power, k, column] += parts[part, k, power, column]


@parallel
def _soft_part(part: int, _: int, x: Array, weights: Array, centers: Array, parts: Array) -> None:
    """Sum one run of rows, with lanes along the classes."""
    stop = (part + 1) * len(x) // len(parts)
    for first in range(part * len(x) // len(parts), stop, _ROWS):
        for block in range(0, weights.shape[1], LANES):
            for column in range(x.shape[1]):
                sums, center = parts[part, column], load(centers, (column, block))
                count, total, squares = load(sums, (0, block)), load(sums, (1, block)), load(sums, (2, block))
                for row in range(max(first, 0), min(stop, first + _ROWS)):
                    value = x[row, column]
                    if value == value:
                        share, offset = load_scores(weights, (row, block)), value - center
                        count, total, squares = count + share, total + share * offset, squares + share * offset * offset
                store(sums, (0, block), count)
                store(sums, (1, block), total)
                store(sums, (2, block), squares)


@kernel
def soft_moments_kernel(x: Array, weights: Array, centers: Array, sums: Array, threads: int) -> None:
    (num_classes, width), padded = centers.shape, -(-len(centers) // LANES) * LANES
    workers = count_workers(min(threads, len(x) // 4), x.size * padded // 4)
    parts, columns = scratch(sums, (workers, width, 3, padded)), scratch(sums, (width, padded))
    for k, column in np.ndindex(num_classes, width):
        columns[column, k] = centers[k, column]
    _soft_part(workers, workers, (x, weights, columns, parts))
    for part, column, power, k in np.ndindex(workers, width, 3, num_classes):
        sums[power, k, column] += parts[part, column, power, k]
