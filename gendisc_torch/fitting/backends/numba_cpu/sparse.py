"""Logistic regression's loss and gradient in one pass over a CSR matrix, which then needs no transpose."""

import numpy as np

from gendisc_torch.fitting.backends.numba_cpu.dense import softmax_errors
from gendisc_torch.kernels.elementary import exp, log
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.simd import LANES, full, load, load_scores, maximum, store, store_scores, total, where

_ROWS = 64

Matrix = tuple[Array, Array, Array]  # offsets, columns and values


@inline
def _entries(x: Matrix, row: int) -> range:
    return range(np.uint64(x[0][row]), np.uint64(x[0][row + 1]))


@inline
def _two_classes(x: Matrix, first: int, labels: Array, weights: Array, table: Array, sums: Array, work: Array) -> float:
    """Add a block of rows to the gradient, and return their loss. Lanes lie along the rows."""
    (_, columns, values), margins, errors, losses = x, work[0], work[1], full(np.float64, 0.0)
    for row in range(len(labels)):
        score = np.float64(table[-1, 0])
        for entry in _entries(x, first + row):
            score += values[entry] * table[np.uint64(columns[entry]), 0]
        margins[row] = -score if labels[row] > 0 else score
    for row in range(0, len(labels), LANES):
        margin, weight = load(margins, (row,)), maximum(load_scores(weights, (row,)), 0.0)
        odds = exp(0.0 - maximum(margin, 0.0 - margin))
        losses = losses + weight * (maximum(0.0, margin) + log(1.0 + odds))
        store(errors, (row,), weight * where(margin > 0.0, 1.0, odds) / (1.0 + odds))
    for row in range(len(labels)):
        error = -errors[row] if labels[row] > 0 else errors[row]
        for entry in _entries(x, first + row):
            sums[np.uint64(columns[entry]), 0] += error * values[entry]
        work[2, 0] += error
    return total(losses)


@inline
def _many_classes(
    x: Matrix, first: int, labels: Array, weights: Array, table: Array, sums: Array, work: Array, scores: Array
) -> float:
    """Likewise, with lanes along the classes."""
    (_, columns, values), count, masses, loss = x, table.shape[1], work[0], 0.0
    for row in range(len(labels)):
        for block in range(0, count, LANES):
            score = full(table, 0.0)
            for entry in _entries(x, first + row):
                score = score + load_scores(table, (columns[entry], block)) * values[entry]
            store_scores(scores[row, :count], (block,), score)
    for row in range(len(labels)):
        shortfall, masses[row] = softmax_errors(scores[row], table[-1], max(labels[row], 0), weights[row])
        loss += weights[row] * shortfall
    for row in range(len(labels)):
        for block in range(0, count, LANES):
            errors = load(scores, (row, block))
            for entry in _entries(x, first + row):
                place = columns[entry], block
                store_scores(sums, place, load_scores(sums, place) + errors * values[entry])
            store(work, (2, block), load(work, (2, block)) + errors)
    for row in range(0, len(labels), LANES):
        loss += total(log(load(masses, (row,))) * maximum(load_scores(weights, (row,)), 0.0))
    return loss


@parallel
def _part(
    part: int, _: int, x: Matrix, labels: Array, weights: Array, table: Array, sums: Array, work: Array, scores: Array
) -> None:
    """Sum a run of rows. ``work`` has two rows to spare, and then the gradient of the bias and the loss."""
    stop, own = (part + 1) * len(labels) // len(sums), work[part]
    sums[part] = 0
    for first in range(max(part * len(labels) // len(sums), 0), stop, _ROWS):
        rows = slice(first, min(first + _ROWS, stop))
        if table.shape[1] == 1:
            own[3, 0] += _two_classes(x, first, labels[rows], weights[rows], table, sums[part], own)
        else:
            own[3, 0] += _many_classes(x, first, labels[rows], weights[rows], table, sums[part], own, scores[part])


@kernel
def sparse_kernel(x: Matrix, labels: Array, weights: Array, table: Array, threads: int) -> tuple[float, Array]:
    """Return the loss and the gradient. Every column must lie inside the table."""
    (width, count), entries = table.shape, len(x[2])
    padded = -(-count // LANES) * LANES
    workers = count_workers(min(threads, 2 * entries // width), (entries + 10 * len(labels)) * (2 + count // 4))
    sums, work = np.empty((workers, width, count), table.dtype), scratch(weights, (workers, 4, max(padded, _ROWS)))
    _part(workers, workers, (x, labels, weights, table, sums, work, scratch(table, (workers, _ROWS, padded))))
    flat = sums.reshape(workers, -1)
    for part in range(1, workers):
        for place in range(table.size):
            flat[0, place] += flat[part, place]
    for k in range(count):
        sums[0, -1, k] = work[:, 2, k].sum()
    return work[:, 3, 0].sum(), sums[0]
