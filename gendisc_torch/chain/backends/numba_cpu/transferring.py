"""The forward recursion from every first tag. A task takes ``GROUP`` of a row's, which share each matrix product."""

from math import inf

from gendisc_torch.chain.backends.numba_cpu.chains import Chains, fill_panel, is_kept, matrix_into, padded_width
from gendisc_torch.chain.backends.numba_cpu.stepping import (
    BELIEF,
    INCOMING,
    MASS,
    QUANTITIES,
    absorb,
    log_step,
    product_step,
)
from gendisc_torch.kernels.numba_jit import Array, inline, kernel, parallel, scratch
from gendisc_torch.kernels.products import GROUP
from gendisc_torch.kernels.simd import LANES, first_lane, load, store


@inline
def _take_step(chains: Chains, row: int, time: int, panels: Array, vectors: Array, best: bool) -> None:
    for block in range(0, vectors.shape[2], LANES):
        if chains.per_step or product_step(vectors, GROUP, panels[block // LANES], block, chains.floor, best):
            for slot in range(GROUP):
                if chains.per_step or first_lane(load(vectors, (INCOMING, slot, block)) == inf) < LANES:
                    moves = chains.transitions[matrix_into(chains, row, time)]
                    store(vectors, (INCOMING, slot, block), log_step(vectors[BELIEF, slot], moves, block, best))


@parallel
def _transfer_group(
    task: int,
    worker: int,
    chains: Chains,
    transfers: Array,
    begun: Array,
    all_panels: Array,
    all_vectors: Array,
    all_shifts: Array,
    best: bool,
) -> None:
    num_tags, panels, vectors, shifts = transfers.shape[2], all_panels[worker], all_vectors[worker], all_shifts[worker]
    row, group = divmod(task, -(-num_tags // GROUP))
    first, entry = group * GROUP, -1
    for block in range(0, vectors.shape[2], LANES):
        if not chains.per_step:
            fill_panel(panels[block // LANES], chains.transitions[matrix_into(chains, row, 0)], block, best)
        for slot in range(GROUP):
            store(vectors, (INCOMING, slot, block), -inf)
    for slot in range(GROUP):
        vectors[INCOMING, slot, min(first + slot, num_tags - 1)] = shifts[slot] = 0

    for time in range(chains.offsets[row + 1] - chains.offsets[row]):
        step = chains.offsets[row] + time
        if not is_kept(chains, step):
            continue
        if entry < 0:
            entry = time
        else:
            _take_step(chains, row, time, panels, vectors, best)
        for slot in range(GROUP):
            shifts[slot] += absorb(
                chains.emissions, step, vectors[INCOMING, slot], vectors[BELIEF, slot], vectors[MASS, slot], best
            )

    begun[2 * row] = begun[2 * row + 1] = entry >= 0
    entered, matrix = entry >= 0 and chains.offsets[row] + entry > 0, matrix_into(chains, row, entry)
    for slot in range(min(GROUP, num_tags - first)):
        for tag in range(num_tags):
            transfers[2 * row, first + slot, tag] = chains.transitions[matrix, first + slot, tag] if entered else 0
            transfers[2 * row + 1, first + slot, tag] = shifts[slot] + vectors[BELIEF, slot, tag]


@kernel
def transfer_kernel(chains: Chains, transfers: Array, begun: Array, best: bool, threads: int) -> None:
    """Fill the two arrays of ``Transfers``."""
    num_tags, width = transfers.shape[2], padded_width(chains)
    panels = scratch(chains.emissions, (threads, width // LANES, num_tags + 1, LANES))
    vectors = scratch(chains.emissions, (threads, QUANTITIES, GROUP, width))
    shifts = scratch(transfers, (threads, LANES))
    _transfer_group(
        len(begun) // 2 * -(-num_tags // GROUP), threads, (chains, transfers, begun, panels, vectors, shifts, best)
    )
