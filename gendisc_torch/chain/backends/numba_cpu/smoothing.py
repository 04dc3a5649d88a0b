"""Smoothing of chains with few tags, from scores to marginals and counts in one call.

With few tags the general kernels spend their time on the exponential and logarithm of mostly idle lanes, and on a
single row each waits for the last. So this stays with float64 probabilities, scaled at each step (Rabiner, 1989).
It gives up if a sum is too small to trust, or a score is not a number, and the general kernels take over.
"""

from math import inf, isfinite, isnan, log, nan
from typing import NamedTuple

import numpy as np

from gendisc_torch.chain.backends.numba_cpu.chains import Chains, is_kept, matrix_into, own_row
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.log_vectors import poisoned
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.simd import (
    LANES,
    Vector,
    first_lane,
    full,
    largest,
    load,
    load_scores,
    maximum,
    minimum,
    store,
    store_scores,
    total,
)

_FLOOR = 1e-80
"""The least sum that is trusted. Beside the product of three, what underflows is still nothing."""

_STEPS = 1024
"""Steps in one task of exponentials."""


def suits(steps: int, num_tags: int) -> bool:
    """Return whether this is the quicker way. With most lanes in use, that ends when its arrays outgrow the cache."""
    return steps > 0 and num_tags <= (LANES if steps <= 2**16 else LANES // 2)


class Masses(NamedTuple):
    """Scores as float64 exp(score - peak). All but the emissions are padded to a vector with zeros."""

    emissions: Array  # (steps, tags)
    peaks: Array  # (steps,)
    moves: Array  # (2, matrices, tags, LANES): the transitions, and their transposes
    lifts: Array  # (matrices,) their peaks


@inline
def _probabilities(array: Array, index: tuple[int, ...]) -> Vector:
    """Read probabilities, with 0 in the lanes past the last tag."""
    return maximum(load_scores(array, index), 0.0)


@inline
def _boundary(scores: Array, row: int) -> tuple[Vector, float]:
    """Return a row's start or end scores as masses, and their peak, which is +inf if one is NaN."""
    vector = poisoned(full(np.float64, 0.0) + load_scores(scores, (own_row(scores, row), 0)))
    return exp(vector - largest(vector)), largest(vector)


@parallel
def _emit(task: int, _: int, chains: Chains, masses: Masses, flat: Array) -> None:
    """Fill the masses of some steps' emissions, which ``flat`` also views. A NaN makes the peak NaN."""
    (steps, num_tags), first = chains.emissions.shape, task * _STEPS
    for step in range(max(first, 0), min(steps, first + _STEPS)):
        peak, spoilt = -inf, False
        for tag in range(num_tags):
            peak, spoilt = max(peak, chains.emissions[step, tag]), spoilt | isnan(chains.emissions[step, tag])
        masses.peaks[step] = nan if spoilt else peak
        for tag in range(num_tags):
            masses.emissions[step, tag] = chains.emissions[step, tag] - peak
    own = flat[first * num_tags : (first + _STEPS) * num_tags]
    for block in range(0, len(own), LANES):  # lanes run across steps here, so none is idle
        store_scores(own, (block,), exp(load_scores(own, (block,))))


@parallel
def _sweep(task: int, worker: int, chains: Chains, masses: Masses, incoming: Array, value: Array, work: Array) -> None:
    """Store the message into each step of a row, in one direction, and the row's value, or NaN to give up."""
    backward, row = divmod(task, value.shape[1])
    num_tags, first, stop = incoming.shape[2], chains.offsets[row], chains.offsets[row + 1]
    matrix, belief = matrix_into(chains, row, 0), work[worker, 0]
    moves, stored = masses.moves[backward, matrix], incoming[backward]
    message, opening = _boundary(chains.end if backward else chains.start, row)
    # The running message is rescaled only when it must be, which keeps the division out of the loop's critical path.
    scaled, least, kept, logs, mass = message, full(np.float64, 1.0), 0, 0.0, 1.0
    for time in range(stop - first):
        step = max(stop - 1 - time if backward else first + time, 0)
        if not is_kept(chains, step):
            continue
        store_scores(stored, (step, 0), scaled)
        store(belief, (0,), message * _probabilities(masses.emissions, (step, 0)))
        message, mass = load(moves, (0, 0)) * belief[0], belief[0]
        for tag in range(1, num_tags):
            message, mass = message + load(moves, (tag, 0)) * belief[tag], mass + belief[tag]
        scaled, logs, kept = message * (1 / mass), logs + masses.peaks[step], kept + 1
        least = minimum(least, scaled)
        if not 1e-20 < mass < 1e10:
            if not mass > _FLOOR:
                logs = nan
                break
            message, logs, mass = scaled, logs + log(mass), 1.0
    closing_masses, closing = _boundary(chains.start if backward else chains.end, row)
    last = load(belief, (0,))
    remaining = total(last * closing_masses) / total(last)
    trusted = remaining > _FLOOR and first_lane(full(np.float64, _FLOOR) > least) >= num_tags
    found = logs + log(mass * remaining) + opening + closing + (kept - 1) * masses.lifts[matrix]
    value[backward, row] = 0.0 if kept == 0 else found if trusted else nan


@parallel
def _combine(
    part: int,
    _: int,
    chains: Chains,
    masses: Masses,
    incoming: Array,
    weights: Array,
    bounds: Array,
    marginals: Array,
    sums: Array,
) -> None:
    """Fill the marginals of a run of steps, and unless ``sums`` is empty, count their moves and starts."""
    num_tags, counts = marginals.shape[1], sums[part if len(sums) else 0]
    row, before = np.searchsorted(chains.offsets, bounds[part], side="right") - 1, bounds[part] - 1
    while before >= chains.offsets[row] and not is_kept(chains, before):
        before -= 1
    for step in range(max(bounds[part], 0), bounds[part + 1]):
        while step >= chains.offsets[row + 1]:
            row += 1
        if not is_kept(chains, step):
            store_scores(marginals, (step, 0), 0.0)
            continue
        message = _probabilities(incoming, (0, step, 0))
        onward = _probabilities(masses.emissions, (step, 0)) * _probabilities(incoming, (1, step, 0))
        onward = onward * ((weights[row] if len(weights) else 1.0) / total(message * onward))
        store_scores(marginals, (step, 0), message * onward)
        if len(sums) and before < chains.offsets[row]:
            store(counts, (num_tags, 0), load(counts, (num_tags, 0)) + message * onward)
        elif len(sums):  # the factor of the move itself is the same at every step, and is left for the end
            mass = 0.0
            for tag in range(num_tags):
                mass += incoming[0, before, tag] * masses.emissions[before, tag]
            onward = onward * (1 / mass)
            for tag in range(num_tags):
                belief = incoming[0, before, tag] * masses.emissions[before, tag]
                store(counts, (tag, 0), load(counts, (tag, 0)) + onward * belief)
        before = step


@kernel
def smooth_kernel(
    chains: Chains, weights: Array, work: Array, value: Array, marginals: Array, counts: Array, threads: int
) -> bool:
    """Fill ``value``, and unless they are empty ``marginals`` and ``counts`` less the ends. Or return False.

    ``work`` has a ``(steps, tags)`` array for the emissions, and one for each direction that is needed.
    """
    (steps, num_tags), rows, matrices = chains.emissions.shape, len(value), len(chains.transitions)
    masses = Masses(work[0], np.empty(steps), scratch(value, (2, matrices, num_tags, LANES)), np.empty(matrices))
    for matrix in range(matrices):
        masses.lifts[matrix] = lift = chains.transitions[matrix].max()
        for source, target in np.ndindex(num_tags, num_tags):
            mass = np.exp(np.float64(chains.transitions[matrix, source, target]) - lift)
            masses.moves[0, matrix, source, target] = masses.moves[1, matrix, target, source] = mass
    workers, values = count_workers(threads, steps * (60 + 10 * num_tags)), np.empty((len(work) - 1, rows))
    _emit(-(-steps // _STEPS), workers, (chains, masses, work[0].reshape(-1)))
    _sweep(values.size, workers, (chains, masses, work[1:], values, scratch(value, (workers, 2, LANES))))
    for row in range(rows):
        value[row] = values[0, row]
    trusted = isfinite(values.sum())
    if not trusted or len(marginals) == 0:
        return trusted

    bounds = chains.offsets if len(counts) > 1 else np.arange(workers + 1) * steps // workers
    sums = scratch(value, ((len(bounds) - 1) * min(len(counts), 1), num_tags + 1, LANES))
    _combine(len(bounds) - 1, workers, (chains, masses, work[1:], weights, bounds, marginals, sums))
    for table, source, target in np.ndindex(len(counts), num_tags + 1, num_tags):
        summed = sums[table :: len(counts), source, target].sum()
        counts[table, source, target] = summed * (
            masses.moves[0, min(table, matrices - 1), source, target] if source < num_tags else 1
        )
    return True
