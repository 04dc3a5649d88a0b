"""Logistic regression's loss and gradient in one pass over a dense matrix.

A BLAS would read the matrix twice, and is slow when there are only a few classes. Here a block of rows is centred,
scored, and added to the gradient while it is in cache.
"""

from math import inf

import numpy as np

from gendisc_torch.kernels.elementary import exp, log
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP, Group
from gendisc_torch.kernels.simd import LANES, Vector, full, largest, load, load_scores, maximum, prefetch, store, total

_ROWS = 32


@inline
def _add_scaled(sums: Group, factors: Group, vector: Vector) -> Group:
    return (
        sums[0] + vector * factors[0],
        sums[1] + vector * factors[1],
        sums[2] + vector * factors[2],
        sums[3] + vector * factors[3],
    )


@inline
def _score(tile: Array, count: int, width: int, panel: Array, scores: Array) -> None:
    """Fill ``scores`` with ``tile @ panel.T``, two rows by four classes at a time. Lanes lie along the features."""
    zero = full(tile, 0.0)
    for row in range(0, count, 2):
        for label in range(0, len(panel), GROUP):
            upper = lower = (zero, zero, zero, zero)
            for block in range(0, width, LANES):
                a, b = load(panel, (label, block)), load(panel, (label + 1, block))
                weights = a, b, load(panel, (label + 2, block)), load(panel, (label + 3, block))
                upper = _add_scaled(upper, weights, load(tile, (row, block)))
                lower = _add_scaled(lower, weights, load(tile, (row + 1, block)))
            for k in range(GROUP):
                scores[row, label + k], scores[row + 1, label + k] = total(upper[k]), total(lower[k])


@inline
def _add_gradient(gradient: Array, errors: Array, tile: Array, count: int, label: int, block: int) -> None:
    """Add ``errors.T @ tile``, for four classes and two vectors of features."""
    zero = full(tile, 0.0)
    left = right = (zero, zero, zero, zero)
    for row in range(count):
        own = errors[row, label], errors[row, label + 1], errors[row, label + 2], errors[row, label + 3]
        left = _add_scaled(left, own, load(tile, (row, block)))
        right = _add_scaled(right, own, load(tile, (row, block + LANES)))
    for k in range(GROUP):
        store(gradient, (label + k, block), load(gradient, (label + k, block)) + left[k])
        store(gradient, (label + k, block + LANES), load(gradient, (label + k, block + LANES)) + right[k])


@inline
def softmax_errors(scores: Array, bias: Array, label: int, weight: float) -> tuple[float, float]:
    """Turn a row's scores into weight * (softmax - indicator). Return its label's shortfall, and the sum of exp."""
    peaks, sums = full(scores, -inf), full(np.float64, 0.0)
    for block in range(0, len(bias), LANES):
        store(scores, (block,), load(scores, (block,)) + load_scores(bias, (block,)))
        peaks = maximum(load(scores, (block,)), peaks)
    peak = largest(peaks)
    shortfall = np.float64(peak) - scores[label]
    for block in range(0, len(bias), LANES):
        store(scores, (block,), exp(load(scores, (block,)) - peak))
        sums = sums + load(scores, (block,))
    mass, own = total(sums), scores[label]
    for block in range(0, len(bias), LANES):
        store(scores, (block,), load(scores, (block,)) * (weight / mass))
    scores[label] = (own - mass) * (weight / mass)
    return shortfall, mass


@parallel
def _part(
    part: int,
    worker: int,
    x: Array,
    mean: Array,
    labels: Array,
    weights: Array,
    panel: Array,
    bias: Array,
    tiles: Array,
    errors: Array,
    sums: Array,
) -> None:
    """Sum a run of rows. The tile's column after the features is 1, so the gradient's is that of the bias."""
    (rows, width), num_classes, tile, scores = x.shape, len(bias), tiles[worker], errors[worker]
    gradient, masses, shares = sums[part, :-3], sums[part, -3], sums[part, -2]
    stop, loss, logs = (part + 1) * rows // len(sums), 0.0, full(np.float64, 0.0)
    for first in range(max(part * rows // len(sums), 0), stop, _ROWS):
        count = min(_ROWS, stop - first)
        for row in range(count):
            for block in range(0, width, LANES):
                store(tile, (row, block), load_scores(x, (first + row, block)) - load(mean, (block,)))
            store(tile, (row, width), 1.0)
        _score(tile, count, width, panel, scores)
        for row in range(count):
            shares[row] = weights[first + row]
            shortfall, masses[row] = softmax_errors(scores[row], bias, max(labels[first + row], 0), shares[row])
            loss += shares[row] * shortfall
        for row in range(0, count, LANES):
            logs = logs + log(load(masses, (row,))) * maximum(load_scores(shares[:count], (row,)), 0.0)
        for block in range(0, width + 1, 2 * LANES):
            for line in range(2 * _ROWS):  # the next rows arrive while these are summed
                prefetch(x, (first + _ROWS, block * _ROWS + line * LANES))
            for label in range(0, num_classes, GROUP):
                _add_gradient(gradient, scores, tile, count, label, block)
    sums[part, -1, 0] = loss + total(logs)


@kernel
def dense_kernel(
    x: Array, mean: Array, labels: Array, weights: Array, table: Array, threads: int
) -> tuple[float, Array]:
    """Return the loss of ``x - mean``, and the gradient."""
    weight, bias, gradient = table[:-1], table[-1], np.empty_like(table)
    (width, num_scores), num_classes = weight.shape, max(len(bias), 2)
    skipped = num_classes - num_scores
    padded = -(-num_classes // LANES) * LANES
    stride = (width // LANES | 1) * LANES + 2 * LANES
    panel = scratch(x, (-(-num_classes // GROUP) * GROUP, stride))
    biases, means = scratch(x, (num_classes,)), scratch(x, (stride,))
    for column in range(width):
        means[column] = mean[column]
        for k in range(num_scores):
            panel[skipped + k, column] = weight[column, k]
    for k in range(num_scores):
        biases[skipped + k] = bias[k]
    workers = count_workers(threads, len(x) * (60 + width * padded // 16))
    sums = scratch(weights, (workers, padded + 3, stride))
    tiles, errors = scratch(x, (workers, _ROWS, stride)), scratch(x, (workers, _ROWS, padded))
    _part(workers, workers, (x, means, labels, weights, panel, biases, tiles, errors, sums))
    for column, k in np.ndindex(width + 1, num_scores):
        summed = 0.0
        for part in range(workers):
            summed += sums[part, skipped + k, column]
        gradient[column, k] = summed
    return sums[:, -1, 0].sum(), gradient
