"""The parts of one step of a recursion, and their derivatives along a direction.

They work in ``vectors``, which holds each of the quantities below for each of ``GROUP`` slots.
"""

from math import inf
from math import log as scalar_log

from gendisc_torch.chain.backends.interface import CEILING
from gendisc_torch.chain.backends.numba_cpu.chains import Tangent
from gendisc_torch.kernels.elementary import exp, log
from gendisc_torch.kernels.log_vectors import finite, poisoned, times
from gendisc_torch.kernels.numba_jit import Array, inline
from gendisc_torch.kernels.products import GROUP, max_product, row_product, sum_product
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
    where,
)

# The message into a step; the belief after it; exp(belief); the slopes of the first two; and mass * slope.
INCOMING, BELIEF, MASS, SLOPE_IN, SLOPE, MOMENT = range(6)
QUANTITIES = 7  # the spare one keeps workers off each other's cache lines


@inline
def log_step(belief: Array, transitions: Array, block: int, best: bool) -> Vector:
    """Return logsumexp_i(belief[i] + transitions[i, block:]), or the maximum, without leaving log space."""
    peak, mass = full(belief, -inf), full(belief, 0.0)
    for source in range(len(transitions)):
        peak = maximum(peak, poisoned(load_scores(transitions, (source, block)) + belief[source]))
    if best:
        return peak
    for source in range(len(transitions)):
        mass = mass + exp((load_scores(transitions, (source, block)) + belief[source]) - finite(peak))
    return peak + log(mass)


@inline
def absorb(emissions: Array, step: int, incoming: Array, belief: Array, mass: Array, best: bool) -> float:
    """Add a step's emissions to the incoming message, shift the sum to a maximum of 0, and return the shift."""
    peak = full(belief, -inf)
    for block in range(0, len(belief), LANES):
        peak = maximum(peak, poisoned(load(incoming, (block,)) + load_scores(emissions, (step, block))))
    shift = largest(peak)
    for block in range(0, len(belief), LANES):
        # The shift comes off the emission first: the two are close, so large emissions lose nothing.
        scores = (load_scores(emissions, (step, block)) - finite(full(belief, shift))) + load(incoming, (block,))
        scores = minimum(scores, CEILING)
        store(belief, (block,), scores)
        if not best:
            store(mass, (block,), exp(scores))
    return shift


@inline
def close(belief: Array, end: Array, best: bool) -> float:
    """Return logsumexp(belief + end), or the maximum."""
    peak, mass = full(belief, -inf), full(belief, 0.0)
    for block in range(0, len(belief), LANES):
        peak = maximum(peak, poisoned(load(belief, (block,)) + load_scores(end, (block,))))
    top: float = largest(peak)
    if best or top == -inf:
        return top
    for block in range(0, len(belief), LANES):
        mass = mass + exp((load(belief, (block,)) + load_scores(end, (block,))) - top)
    return top + scalar_log(total(mass) * 1.0)


@inline
def _deliver(vectors: Array, slot: int, block: int, sums: Vector, panel: Array, floor: float, best: bool) -> Vector:
    """Store and return the message that a product gave, with +inf where a sum is too small. Keep the sums too."""
    message = sums
    if not best:
        peak = load(panel, (len(panel) - 1, 0))
        message = where(sums > floor, log(sums) + peak, where(peak > -inf, full(panel, inf), peak))
        store(vectors, (SLOPE_IN, slot, block), sums)
    store(vectors, (INCOMING, slot, block), message)
    return message


@inline
def product_step(vectors: Array, slots: int, panel: Array, block: int, floor: float, best: bool) -> bool:
    """Send one block of the messages of one slot, or of all, by a matrix product. Return whether one must be redone."""
    num_tags = len(panel) - 1
    if slots == 1:
        single = row_product(vectors[BELIEF if best else MASS, 0], panel, num_tags, best)
        worst = _deliver(vectors, 0, block, single, panel, floor, best)
    else:
        sums = (
            max_product(vectors[BELIEF], panel, num_tags) if best else sum_product(vectors[MASS], 0, panel, 0, num_tags)
        )
        worst = full(panel, -inf)
        for slot in range(GROUP):
            worst = maximum(worst, _deliver(vectors, slot, block, sums[slot], panel, floor, best))
    return not best and first_lane(worst == inf) < LANES


@inline
def slope_product_step(vectors: Array, panel: Array, slope_panel: Array, block: int, moving: bool) -> None:
    """Follow ``product_step``, which has left its sums where the incoming slopes go."""
    moments = sum_product(vectors[MOMENT], 0, panel, 0, len(panel) - 1)
    moved = sum_product(vectors[MASS], 0, slope_panel, 0, len(panel) - 1 if moving else 0)
    for slot in range(GROUP):
        store(vectors, (SLOPE_IN, slot, block), (moments[slot] + moved[slot]) / load(vectors, (SLOPE_IN, slot, block)))


@inline
def slope_log_step(vectors: Array, slot: int, transitions: Array, along: Array, matrix: int, block: int) -> None:
    """Follow ``log_step``."""
    incoming, moment, mass = load(vectors, (INCOMING, slot, block)), full(vectors, 0.0), full(vectors, 0.0)
    for source in range(len(transitions)):
        shares = exp((load_scores(transitions, (source, block)) + vectors[BELIEF, slot, source]) - incoming)
        moved = load_scores(along, (matrix, source, block)) if len(along) else full(vectors, 0.0)
        moment, mass = moment + times(shares, moved + vectors[SLOPE, slot, source]), mass + shares
    store(vectors, (SLOPE_IN, slot, block), moment / mass)


@inline
def absorb_slopes(tangent: Tangent, step: int, backward: int, vectors: Array, slot: int) -> float:
    """Follow ``absorb``, store the slopes, and return the likeliest tag's: it is taken off to keep the others small."""
    peaks = centers = full(vectors, -inf)
    for block in range(0, vectors.shape[2], LANES):
        belief = load(vectors, (BELIEF, slot, block))
        own = load(vectors, (SLOPE_IN, slot, block)) + load_scores(tangent.emissions, (step, block))
        peaks, centers = maximum(belief, peaks), where(belief > peaks, poisoned(own), centers)
    center: float = largest(where(peaks == largest(peaks), centers, -inf))
    for block in range(0, vectors.shape[2], LANES):
        incoming = load(vectors, (SLOPE_IN, slot, block))
        slope = (load_scores(tangent.emissions, (step, block)) - center) + incoming
        store(vectors, (SLOPE, slot, block), slope)
        store(vectors, (MOMENT, slot, block), times(load(vectors, (MASS, slot, block)), slope))
        store_scores(tangent.messages, (backward, step, block), incoming if backward else slope)
    if not backward:
        tangent.shift[step] = center
    return center


@inline
def close_slopes(vectors: Array, slot: int, end: Array, along: Array, closing: float) -> float:
    """Follow ``close``, which gave ``closing``."""
    moment, mass = full(vectors, 0.0), full(vectors, 0.0)
    for block in range(0, vectors.shape[2], LANES):
        shares = exp((load(vectors, (BELIEF, slot, block)) + load_scores(end, (block,))) - closing)
        slope = load(vectors, (SLOPE, slot, block)) + load_scores(along, (block,))
        moment, mass = moment + times(shares, slope), mass + shares
    return total(moment) / total(mass)
