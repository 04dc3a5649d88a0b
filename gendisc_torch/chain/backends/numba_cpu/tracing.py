"""Walks back along a scan: the best path, samples, and the n best paths.

The scan keeps no back-pointers. Finding the one that is needed takes O(tags) a step, against O(tags^2) for all.
"""

from math import inf, isfinite

import numba

from gendisc_torch.chain.backends.interface import DROPPED
from gendisc_torch.chain.backends.numba_cpu.chains import Chains, Lattice, matrix_into, own_row, padded_width
from gendisc_torch.checks import IGNORE
from gendisc_torch.kernels.elementary import exp
from gendisc_torch.kernels.numba_jit import Array, count_workers, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP
from gendisc_torch.kernels.simd import LANES, Vector, first_lane, full, largest, load_scores, maximum, store, total


@numba.njit(inline="always")  # pasted in before typing, as a kernel function cannot return an array
def _onward(chains: Chains, transposed: Array, row: int, later: int, tag: int, end: int) -> Array:
    """Return each tag's score for going on to ``tag`` at the time ``later``, or for ending if that is -1."""
    return chains.end[end] if later < 0 else transposed[matrix_into(chains, row, later), tag]


@inline
def _choices(belief: Array, onward: Array, block: int) -> Vector:
    return load_scores(belief, (block,)) + load_scores(onward, (block,))


@inline
def _peak(belief: Array, onward: Array) -> float:
    peaks = full(belief, -inf)
    for block in range(0, len(belief), LANES):
        peaks = maximum(_choices(belief, onward, block), peaks)
    return largest(peaks)


@inline
def _argmax(belief: Array, onward: Array, alone: bool) -> int:
    """Return the first tag at which belief + onward peaks."""
    if len(belief) <= (8 if alone else 3):  # over before a reduction across lanes would be
        peak, best = belief[0] + onward[0], 0
        for tag in range(1, len(belief)):
            score = belief[tag] + onward[tag]
            peak, best = max(peak, score), tag if score > peak else best
        return best
    if len(belief) <= LANES:
        choices = _choices(belief, onward, 0)
        return min(first_lane(choices == largest(choices)), len(belief) - 1)
    peak, best = _peak(belief, onward), len(belief) - 1
    for block in range(0, len(belief), LANES):
        lane = first_lane(_choices(belief, onward, block) == peak)
        best = min(best, block + lane if lane < LANES else best)
    return best


@inline
def _draw(belief: Array, onward: Array, uniform: float, mass: Array) -> int:
    """Return the last possible tag that the cumulative distribution of softmax(belief + onward) reaches."""
    peak, sums = _peak(belief, onward), full(belief, 0.0)
    for block in range(0, len(belief), LANES):
        vector = exp(_choices(belief, onward, block) - peak)
        store(mass, (block,), vector)
        sums = sums + vector
    drawn, remaining = 0, uniform * total(sums)
    for tag in range(len(belief)):
        drawn = tag if (remaining >= 0) & (mass[tag] > 0) else drawn
        remaining -= mass[tag]
    return drawn


@parallel
def _trace_group(
    task: int,
    worker: int,
    chains: Chains,
    transposed: Array,
    lattice: Lattice,
    noise: Array,
    paths: Array,
    mass: Array,
    states: Array,
    size: int,
) -> None:
    """Walk ``size`` paths in lockstep. Each choice waits for the one before, so the processor overlaps the paths."""
    walks, state, longest = min(size, len(paths) * len(lattice.value) - task * size), states[worker], 0
    for slot in range(walks):
        path, row = divmod(task * size + slot, len(lattice.value))
        state[slot, 0], state[slot, 1], state[slot, 2], state[slot, 3] = path, row, -1, 0
        longest = max(longest, chains.offsets[row + 1] - chains.offsets[row])
    for time in range(longest - 1, -1, -1):
        for slot in range(walks):
            path, row, later, tag = state[slot, 0], state[slot, 1], state[slot, 2], state[slot, 3]
            step = chains.offsets[row] + time
            if step >= chains.offsets[row + 1]:
                continue
            if lattice.previous[step] == DROPPED or not isfinite(lattice.value[row]):
                paths[path, step] = IGNORE
                continue
            end = task * size + slot if len(chains.end) > len(lattice.value) else own_row(chains.end, row)
            belief, onward = lattice.messages[0, step], _onward(chains, transposed, row, later, tag, end)
            tag = (
                _draw(belief, onward, noise[path, step], mass[worker])
                if len(noise)
                else _argmax(belief, onward, walks == 1)
            )
            paths[path, step], state[slot, 2], state[slot, 3] = tag, time, tag


@inline
def _insert(keys: Array, values: Array, size: int, key: float, value: float) -> None:
    """Put a pair among the first ``size``, which are sorted by key, after its equals. The pair at ``size`` is lost."""
    while size > 0 and keys[size - 1] > key:
        keys[size], values[size] = keys[size - 1], values[size - 1]
        size -= 1
    keys[size], values[size] = key, value


@parallel
def _search_row(
    row: int,
    worker: int,
    chains: Chains,
    transposed: Array,
    lattice: Lattice,
    links: Array,
    paths: Array,
    regrets: Array,
    floats: Array,
    integers: Array,
) -> None:
    """Run the beam search of ``reference.trace_best``. A link is ``parent * tags + tag``."""
    n, num_tags = len(paths), chains.emissions.shape[1]
    offset, stop = chains.offsets[row], chains.offsets[row + 1]
    beam, ranked, ranked_links = floats[worker, 0], floats[worker, 1], integers[worker]
    possible, end = isfinite(lattice.value[row]), own_row(chains.end, row)
    beam[0], size, later = 0.0, 1, -1
    for step in range(stop - 1, offset - 1, -1):
        if lattice.previous[step] == DROPPED or not possible:
            continue
        belief, found = lattice.messages[0, step], 0
        for parent in range(size):
            onward = _onward(chains, transposed, row, later, links[offset + max(later, 0), parent] % num_tags, end)
            peak = _peak(belief, onward)
            for tag in range(num_tags):
                regret = beam[parent] + (peak - (belief[tag] + onward[tag]))
                if regret < (ranked[n - 1] if found == n else inf):
                    _insert(ranked, ranked_links, min(found, n - 1), regret, parent * num_tags + tag)
                    found = min(found + 1, n)
        for rank in range(found):
            _insert(links[step], beam, rank, ranked_links[rank], ranked[rank])
        size, later = found, step - offset

    for slot in range(size):
        _insert(ranked, ranked_links, slot, beam[slot], slot)
    for rank in range(n):
        regrets[rank, row], slot = ranked[rank] if rank < size else inf, ranked_links[rank]
        for step in range(offset, stop):
            if lattice.previous[step] == DROPPED or rank >= size or not possible:
                paths[rank, step] = IGNORE
            else:
                slot, paths[rank, step] = divmod(links[step, slot], num_tags)


@kernel
def trace_kernel(chains: Chains, transposed: Array, lattice: Lattice, noise: Array, paths: Array, threads: int) -> None:
    """Fill ``paths`` with draws if there is ``noise``, and else with the best. Each may have its own end scores."""
    width = padded_width(chains)
    workers = count_workers(threads, paths.size * (30 + width))
    walks, mass = len(paths) * len(lattice.value), scratch(noise, (workers, width + LANES))
    size, states = max(1, min(GROUP, walks // workers)), scratch(paths, (workers, GROUP + 2, 4))
    _trace_group(-(-walks // size), workers, (chains, transposed, lattice, noise, paths, mass, states, size))


@kernel
def search_kernel(
    chains: Chains, transposed: Array, lattice: Lattice, paths: Array, regrets: Array, threads: int
) -> None:
    """Fill ``paths`` with the best paths, and ``regrets`` with how far each scores below the first."""
    n, steps = paths.shape
    workers = count_workers(threads, paths.size * (30 + padded_width(chains)))
    links = scratch(paths, (steps, n))
    floats = scratch(regrets, (workers, 2, n + LANES))
    integers = scratch(paths, (workers, n + LANES))
    _search_row(len(lattice.value), workers, (chains, transposed, lattice, links, paths, regrets, floats, integers))
