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
    Tangent,
    fill_panel,
    fill_slope_panel,
    matrix_into,
    padded_width,
)
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.log_vectors import times
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP, sum_product
from gendisc_torch.kernels.simd import (
    LANES,
    Vector,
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
def _own_slopes(tangent: Tangent, step: int, block: int) -> Vector:
    return load_scores(tangent.messages, (0, step, block)) + load_scores(tangent.messages, (1, step, block))


@inline
def _fill_marginals(
    marginals: Array, step: int, mass: Array, scale: float, weight: float, tangent: Tangent | None
) -> float:
    """Fill a step's weighted marginals, or their derivatives, and return its mean slope."""
    mean = 0.0
    if tangent is not None:
        moment = full(mass, 0.0)
        for block in range(0, len(mass), LANES):
            moment = moment + times(load(mass, (block,)), _own_slopes(tangent, step, block))
        mean = total(moment) * scale
    for block in range(0, len(mass), LANES):
        vector = load(mass, (block,)) * (scale * weight)
        if tangent is not None:
            vector = times(vector, _own_slopes(tangent, step, block) - mean)
        store_scores(marginals, (step, block), vector)
    return mean


@inline
def _onward_slopes(tangent: Tangent, step: int, block: int, mean: float) -> Vector:
    """Return the part of a move's slope that depends only on the tag moved to."""
    emission = load_scores(tangent.emissions, (step, block)) - tangent.shift[step]
    return emission + (load_scores(tangent.messages, (1, step, block)) - mean)


@inline
def _add_product(counts: Array, panels: Array, order: int, before: Array, after: Array, pending: int) -> None:
    num_tags = len(counts) - 2
    for block in range(0, num_tags, LANES):
        for first in range(0, num_tags, GROUP):
            sums = sum_product(before.T, first, after, block, pending)
            for k in range(GROUP):
                if first + k < num_tags:
                    moves = times(load(panels, (block // LANES, order, first + k, 0)), sums[k])
                    store(counts, (first + k, block), load(counts, (first + k, block)) + moves)


@inline
def _add_pending(counts: Array, panels: Array, factors: Array, pending: int, tangent: Tangent | None) -> None:
    """Add the moves of the pending steps to the counts, or their derivatives by the product rule."""
    if tangent is None:
        _add_product(counts, panels, 0, factors[0], factors[1], pending)
        return
    _add_product(counts, panels, 0, factors[2], factors[1], pending)
    _add_product(counts, panels, 0, factors[0], factors[3], pending)
    if len(tangent.transitions):
        _add_product(counts, panels, 1, factors[0], factors[1], pending)


@parallel
def _fill_panels(task: int, _: int, chains: Chains, tangent: Tangent | None, panels: Array) -> None:
    matrix, block = divmod(task, panels.shape[1])
    own = panels[matrix, block]
    fill_panel(own[0], chains.transitions[matrix], block * LANES, False)
    if tangent is not None and len(tangent.transitions):
        fill_slope_panel(own[1], own[0], tangent.transitions[matrix], block * LANES)


@parallel
def _expect_part(
    part: int,
    worker: int,
    chains: Chains,
    panels: Array,
    lattice: Lattice,
    tangent: Tangent | None,
    weights: Array,
    bounds: Array,
    marginals: Array,
    all_counts: Array,
    pairs: Array,
    all_factors: Array,
) -> None:
    num_tags, width, counting = marginals.shape[1], padded_width(chains), len(all_counts) > 0
    factors = all_factors[worker]  # before, after, and their derivatives
    mass, counts, limit = factors[0, _PENDING, :width], all_counts[part if counting else 0], -scalar_log(chains.floor)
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
        mean = _fill_marginals(marginals, step, mass, scale, weight, tangent)
        if tag >= 0:
            marginals[step, tag] = (mass[tag] * scale - 1.0) * weight
        if counting and previous == FIRST:
            for k in range(num_tags):
                counts[num_tags, k] += marginals[step, k]
        if counting and step - chains.offsets[row] == lattice.last[row]:
            for k in range(num_tags):
                counts[num_tags + 1, k] += marginals[step, k]
        if previous == FIRST or not (counting or len(pairs)):
            continue

        source, matrix = chains.offsets[row] + previous, matrix_into(chains, row, step - chains.offsets[row])
        move = step - 1 - (row if len(pairs) < len(marginals) - 1 else 0)  # a padded row's first step has no place
        for block in range(0, width, LANES):
            emission = load_scores(chains.emissions, (step, block)) - lattice.shift[step]
            future = load_scores(lattice.messages, (1, step, block)) - peak
            if counting:
                target = (emission + load(panels, (matrix, block // LANES, 0, num_tags, 0))) + future
                trusted = first_lane(target > limit) == LANES
                before = exp(load_scores(lattice.messages, (0, source, block)))
                after = exp(target) * (scale * weight) if trusted else full(mass, 0.0)
                store(factors, (0, pending, block), before)
                store(factors, (1, pending, block), after)
                if tangent is not None:
                    store(
                        factors, (2, pending, block), times(before, load_scores(tangent.messages, (0, source, block)))
                    )
                    store(factors, (3, pending, block), times(after, _onward_slopes(tangent, step, block, mean)))
                if trusted:
                    continue
            for k in range(num_tags):
                moves = load_scores(chains.transitions, (matrix, k, block)) + lattice.messages[0, source, k]
                moves = exp((moves + emission) + future) * (scale * weight)
                if tangent is not None:
                    slopes = _onward_slopes(tangent, step, block, mean) + tangent.messages[0, source, k]
                    if len(tangent.transitions):
                        slopes = slopes + load_scores(tangent.transitions, (matrix, k, block))
                    moves = times(moves, slopes)
                if counting:
                    store(counts, (k, block), load(counts, (k, block)) + moves)
                else:
                    store_scores(pairs, (move, k, block), moves)
        if tag >= 0 and counting:
            counts[chains.tags[source], tag] -= weight
        elif tag >= 0:
            pairs[move, chains.tags[source], tag] -= weight
        pending += counting
        if pending == _PENDING:
            _add_pending(counts, panels[matrix], factors, pending, tangent)
            pending = 0
    if pending:
        _add_pending(counts, panels[matrix], factors, pending, tangent)


@kernel
def expect_kernel(
    chains: Chains,
    lattice: Lattice,
    tangent: Tangent | None,
    weights: Array,
    marginals: Array,
    counts: Array,
    pairs: Array,
    threads: int,
) -> None:
    """Fill ``marginals``, and ``counts`` (no table, one for all rows, or one for each) or the zeroed ``pairs``."""
    (steps, num_tags), width, counting = marginals.shape, padded_width(chains), len(counts) > 0
    workers = count_workers(threads, steps * (50 + (counting + 8 * (len(pairs) > 0)) * num_tags * width // LANES))
    orders = 1 if tangent is None else 2
    panels = scratch(marginals, (counting * len(chains.transitions), width // LANES, orders, num_tags + 1, LANES))
    _fill_panels(len(panels) * width // LANES, workers, (chains, tangent, panels))

    bounds, parts = chains.offsets, len(counts)
    if len(counts) <= 1:
        parts = max(1, min(4 * workers if workers > 1 else 1, _PARTIAL_SUMS // (num_tags * width if counting else 1)))
        bounds = scratch(chains.offsets, (parts + 1,))
        for part in range(parts + 1):
            bounds[part] = part * steps // parts
    sums = scratch(lattice.value, (counting * parts, num_tags + 2, width))
    stride = width | LANES  # an odd one uses every cache set
    factors = scratch(marginals, (workers, 2 * orders, _PENDING + 1, stride))
    _expect_part(parts, workers, (chains, panels, lattice, tangent, weights, bounds, marginals, sums, pairs, factors))

    for table in range(len(counts)):
        for source in range(num_tags + 2):
            for block in range(0, width, LANES):
                summed = full(sums, 0.0)
                for part in range(table, parts, len(counts)):  # in a fixed order, whichever worker was quickest
                    summed = summed + load(sums, (part, source, block))
                store_scores(counts, (table, source, block), summed)
