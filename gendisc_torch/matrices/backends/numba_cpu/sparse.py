"""Passes over a CSR matrix, whose columns need not be sorted."""

import numpy as np

from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.simd import LANES, full, load, load_scores, store, store_scores

_ROWS = 128
"""Rows in one task of a product."""


@inline
def _counts(value: float, column: int, width: int) -> bool:
    """Return whether an entry adds anything. One outside the matrix must not reach memory."""
    return (value > 0 or value < 0) and 0 <= column < width


@parallel
def _multiply_rows(
    task: int, _: int, offsets: Array, columns: Array, values: Array, table: Array, scores: Array
) -> None:
    for row in range(task * _ROWS, min(len(scores), (task + 1) * _ROWS)):
        for block in range(0, table.shape[1], LANES):
            total = full(np.float64, 0.0)
            for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                if _counts(values[entry], columns[entry], len(table)):
                    total = total + full(np.float64, values[entry]) * load_scores(table, (columns[entry], block))
            store_scores(scores, (row, block), total)


@kernel
def product_kernel(offsets: Array, columns: Array, values: Array, table: Array, scores: Array, threads: int) -> None:
    workers = count_workers(threads, (len(values) + len(scores)) * (4 + table.shape[1] // 4))
    _multiply_rows(-(-len(scores) // _ROWS), workers, (offsets, columns, values, table, scores))


@parallel
def _hard_part(
    part: int,
    _: int,
    offsets: Array,
    columns: Array,
    values: Array,
    classes: Array,
    weights: Array,
    sums: Array,
    parts: int,
) -> None:
    """Sum the rows of every ``parts``-th class. No other task writes to those sums."""
    for row in range(len(classes)):
        k, weight = classes[row], weights[row] if len(weights) else 1.0
        if k >= 0 and k % parts == part and weight != 0:
            for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                if _counts(values[entry], columns[entry], sums.shape[1]):
                    sums[k, np.uint64(columns[entry])] += weight * values[entry]


@kernel
def hard_totals_kernel(
    offsets: Array, columns: Array, values: Array, classes: Array, weights: Array, sums: Array, threads: int
) -> None:
    workers = count_workers(min(threads, len(sums)), 2 * len(values))
    # With a part for each class the sums in use stay in cache, but every part reads all the labels.
    parts = min(len(sums), max(workers, len(values) // (4 * len(classes) + 1)))
    _hard_part(parts, workers, (offsets, columns, values, classes, weights, sums, parts))


@parallel
def _soft_part(part: int, _: int, offsets: Array, columns: Array, values: Array, weights: Array, parts: Array) -> None:
    sums, count = parts[part], len(weights)
    for row in range(part * count // len(parts), (part + 1) * count // len(parts)):
        for block in range(0, weights.shape[1], LANES):
            shares = load_scores(weights, (row, block))
            for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                if _counts(values[entry], columns[entry], len(sums)):
                    place = columns[entry], block
                    store(sums, place, load(sums, place) + shares * values[entry])


@kernel
def soft_totals_kernel(
    offsets: Array, columns: Array, values: Array, weights: Array, width: int, threads: int
) -> Array:
    workers = count_workers(min(threads, len(values) // (2 * width)), len(values) * (8 + weights.shape[1] // 2))
    parts = scratch(weights, (workers, width, -(-weights.shape[1] // LANES) * LANES))
    _soft_part(workers, workers, (offsets, columns, values, weights, parts))
    total, flat = parts[0], parts.reshape(workers, -1)
    for part in range(1, workers):
        for place in range(total.size):
            flat[0, place] += flat[part, place]
    return total[:, : weights.shape[1]]


@kernel
def has_repeats(offsets: Array, columns: Array, width: int) -> bool:
    """Return whether some row stores a column twice."""
    seen_in = np.zeros(width, np.int64)
    for row in range(1, len(offsets)):
        for column in columns[offsets[row - 1] : offsets[row]]:
            if _counts(1, column, width):
                if seen_in[column] == row:
                    return True
                seen_in[column] = row
    return False
