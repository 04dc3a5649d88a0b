"""Walks back along a scan: the best path, samples, and the n best paths.

The scan keeps no back-pointers. Finding the one that is needed takes O(tags) a step, against O(tags^2) for all.
"""

from math import exp, inf, isfinite

import numba

from gendisc_torch.chain.backends.interface import DROPPED
from gendisc_torch.chain.backends.numba_cpu.chains import Array, Chains, Lattice, matrix_into, own_row
from gendisc_torch.chain.backends.numba_cpu.compiling import inline, kernel, parallel
from gendisc_torch.checks import IGNORE


@numba.njit(inline="always")  # pasted in before typing, as a kernel function cannot return an array
def _onward(chains: Chains, transposed: Array, row: int, later: int, tag: int) -> Array:
    """Return each tag's score for going on to ``tag`` at the time ``later``, or for ending if that is -1."""
    return chains.end[own_row(chains.end, row)] if later < 0 else transposed[matrix_into(chains, row, later), tag]


@inline
def _argmax(belief: Array, onward: Array) -> int:
    best, peak = 0, belief[0] + onward[0]
    for tag in range(1, len(belief)):
        score = belief[tag] + onward[tag]
        best = tag if score > peak else best
        peak = max(peak, score)
    return best


@inline
def _draw(belief: Array, onward: Array, best: int, uniform: float, mass: Array) -> int:
    """Return the last possible tag that the cumulative distribution of softmax(belief + onward) reaches."""
    total = 0.0
    for tag in range(len(belief)):
        mass[tag] = exp((belief[tag] + onward[tag]) - (belief[best] + onward[best]))
        total += mass[tag]
    drawn, remaining = best, uniform * total
    for tag in range(len(belief)):
        drawn = tag if (remaining >= 0) & (mass[tag] > 0) else drawn
        remaining -= mass[tag]
    return drawn


@parallel
def _trace_row(
    task: int, worker: int, chains: Chains, transposed: Array, lattice: Lattice, noise: Array, paths: Array, mass: Array
) -> None:
    path, row = divmod(task, len(lattice.value))
    offset, later, tag = chains.offsets[row], -1, 0
    for step in range(chains.offsets[row + 1] - 1, offset - 1, -1):
        if lattice.previous[step] == DROPPED or not isfinite(lattice.value[row]):
            paths[path, step] = IGNORE
            continue
        onward = _onward(chains, transposed, row, later, tag)
        tag, later = _argmax(lattice.filtered[step], onward), step - offset
        if len(noise):
            tag = _draw(lattice.filtered[step], onward, tag, noise[path, step], mass[worker])
        paths[path, step] = tag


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
    possible = isfinite(lattice.value[row])
    beam[0], size, later = 0.0, 1, -1
    for step in range(stop - 1, offset - 1, -1):
        if lattice.previous[step] == DROPPED or not possible:
            continue
        belief, found = lattice.filtered[step], 0
        for parent in range(size):
            onward = _onward(chains, transposed, row, later, links[offset + max(later, 0), parent] % num_tags)
            best = _argmax(belief, onward)
            for tag in range(num_tags):
                regret = beam[parent] + ((belief[best] + onward[best]) - (belief[tag] + onward[tag]))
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
def trace_kernel(chains: Chains, transposed: Array, lattice: Lattice, noise: Array, paths: Array, mass: Array) -> None:
    _trace_row(len(paths) * len(lattice.value), len(mass), (chains, transposed, lattice, noise, paths, mass))


@kernel
def search_kernel(
    chains: Chains,
    transposed: Array,
    lattice: Lattice,
    links: Array,
    paths: Array,
    regrets: Array,
    floats: Array,
    integers: Array,
) -> None:
    _search_row(len(lattice.value), len(floats), (chains, transposed, lattice, links, paths, regrets, floats, integers))
