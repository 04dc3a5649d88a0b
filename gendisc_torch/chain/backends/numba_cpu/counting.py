"""Marginals and expected counts.

p(y[t - 1] = i, y[t] = j) factors into before[t, i] * exp(transition[i, j] - peak[j]) * after[t, j], so the
sum over many steps is one matrix product. A step at which ``after`` is huge, which means that the other
factors may have underflowed, is added in log space instead.
"""

from math import inf, isinf, isnan, nan
from math import log as scalar_log

import numpy as np

from gendisc_torch.chain.backends.interface import DROPPED, FIRST
from gendisc_torch.chain.backends.numba_cpu.chains import (
    Chains,
    Lattice,
    fill_panel,
    matrix_into,
    padded_width,
)
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP, sum_product
from gendisc_torch.kernels.simd import (
    LANES,
    first_lane,
    full,
    largest,
    load,
    load_scores,
    maximum,
    store,
    store_scores,
    total,
)

_PENDING = 64
"""Steps in one matrix product. Its sums are then added to the counts in float64."""

_PARTIAL_SUMS = 2**25
"""The most numbers in all the tasks' own counts, when only their total is wanted."""


@inline
def _posterior(lattice: Lattice, step: int, mass: Array) -> tuple[float, float]:
    """Fill ``mass`` with alpha * beta / exp(peak), and return the peak and the reciprocal of the sum."""
    peaks, sums = full(mass, -inf), full(mass, 0.0)
    for block in range(0, len(mass), LANES):
        scores = load_scores(lattice.messages, (0, step, block)) + load_scores(lattice.messages, (1, step, block))
        store(mass, (block,), scores)
        peaks = maximum(scores, peaks)
    peak = largest(peaks)
    for block in range(0, len(mass), LANES):
        vector = exp(load(mass, (block,)) - peak)
        store(mass, (block,), vector)
        sums = sums + vector
    return peak, 1.0 / total(sums)


@inline
def _add_products(counts: Array, panels: Array, before: Array, after: Array, pending: int) -> None:
    """Add the moves of the pending steps to the counts."""
    num_tags = len(counts) - 2
    for block in range(0, num_tags, LANES):
        for first in range(0, num_tags, GROUP):
            sums = sum_product(before.T, first, after, block, pending)
            for k in range(GROUP):
                if first + k < num_tags:
                    moves = sums[k] * load(panels, (block // LANES, first + k, 0))
                    store(counts, (first + k, block), load(counts, (first + k, block)) + moves)


@parallel
def _fill_panels(task: int, _: int, chains: Chains, panels: Array) -> None:
    matrix, block = divmod(task, panels.shape[1])
    fill_panel(panels[matrix, block], chains.transitions[matrix], block * LANES, False)


@parallel
def _expect_part(
    part: int,
    worker: int,
    chains: Chains,
    panels: Array,
    lattice: Lattice,
    weights: Array,
    bounds: Array,
    marginals: Array,
    all_counts: Array,
    vectors: Array,
) -> None:
    num_tags, width, counting = marginals.shape[1], padded_width(chains), len(all_counts) > 0
    before, after, mass = vectors[worker, :_PENDING], vectors[worker, _PENDING:-1], vectors[worker, -1, :width]
    counts, limit = all_counts[part if counting else 0], -scalar_log(chains.floor)
    row, matrix, pending = np.searchsorted(chains.offsets, bounds[part], side="right") - 1, 0, 0

    for step in range(bounds[part], bounds[part + 1]):
        while step >= chains.offsets[row + 1]:
            row += 1
        previous, value = lattice.previous[step], lattice.value[row]
        if previous == DROPPED or isinf(value):
            for block in range(0, width, LANES):
                store_scores(marginals, (step, block), 0.0)
            continue
        weight = nan if isnan(value) else weights[row] if len(weights) else 1.0
        tag = chains.tags[step] if len(chains.tags) and not isnan(value) else -1
        peak, scale = _posterior(lattice, step, mass)
        for block in range(0, width, LANES):
            store_scores(marginals, (step, block), load(mass, (block,)) * (scale * weight))
        if tag >= 0:
            marginals[step, tag] = (mass[tag] * scale - 1.0) * weight
        if not counting:
            continue

        if previous == FIRST:
            for k in range(num_tags):
                counts[num_tags, k] += marginals[step, k]
        if step - chains.offsets[row] == lattice.last[row]:
            for k in range(num_tags):
                counts[num_tags + 1, k] += marginals[step, k]
        if previous == FIRST:
            continue
        source, matrix = chains.offsets[row] + previous, matrix_into(chains, row, 0)
        if tag >= 0:
            counts[chains.tags[source], tag] -= weight
        for block in range(0, width, LANES):
            emission = load_scores(chains.emissions, (step, block)) - lattice.shift[step]
            future = load_scores(lattice.messages, (1, step, block)) - peak
            target = (emission + load(panels, (matrix, block // LANES, num_tags, 0))) + future
            store(before, (pending, block), exp(load_scores(lattice.messages, (0, source, block))))
            store(after, (pending, block), exp(target) * (scale * weight))
            if first_lane(target > limit) < LANES:
                store(after, (pending, block), 0.0)
                for k in range(num_tags):
                    moves = load_scores(chains.transitions, (matrix, k, block)) + lattice.messages[0, source, k]
                    store(
                        counts,
                        (k, block),
                        load(counts, (k, block)) + exp((moves + emission) + future) * (scale * weight),
                    )
        pending += 1
        if pending == _PENDING:
            _add_products(counts, panels[matrix], before, after, pending)
            pending = 0
    if pending:
        _add_products(counts, panels[matrix], before, after, pending)


@kernel
def expect_kernel(
    chains: Chains, lattice: Lattice, weights: Array, marginals: Array, counts: Array, threads: int
) -> None:
    """Fill ``marginals`` and ``counts``, which holds no table, one for all rows, or one for each."""
    (steps, num_tags), width, counting = marginals.shape, padded_width(chains), len(counts) > 0
    workers = count_workers(threads, steps * (50 + counting * num_tags * width // LANES))
    panels = scratch(marginals, (counting * len(chains.transitions), width // LANES, num_tags + 1, LANES))
    _fill_panels(len(panels) * width // LANES, workers, (chains, panels))

    bounds, parts = chains.offsets, len(counts)
    if len(counts) <= 1:
        parts = max(1, min(4 * workers if workers > 1 else 1, _PARTIAL_SUMS // (num_tags * width if counting else 1)))
        bounds = scratch(chains.offsets, (parts + 1,))
        for part in range(parts + 1):
            bounds[part] = part * steps // parts
    sums = scratch(lattice.value, (counting * parts, num_tags + 2, width))
    vectors = scratch(marginals, (workers, 2 * _PENDING + 1, width | LANES))  # an odd stride uses every cache set
    _expect_part(parts, workers, (chains, panels, lattice, weights, bounds, marginals, sums, vectors))

    for table in range(len(counts)):
        for source in range(num_tags + 2):
            for block in range(0, width, LANES):
                summed = full(sums, 0.0)
                for part in range(table, parts, len(counts)):  # in a fixed order, whichever worker was quickest
                    summed = summed + load(sums, (part, source, block))
                store_scores(counts, (table, source, block), summed)
