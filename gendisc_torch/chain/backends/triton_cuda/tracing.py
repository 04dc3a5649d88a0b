"""Walks back along a scan: the best path, samples, and the n best paths.

The scan keeps no back-pointers. Finding the one that is needed takes O(tags) a step, against O(tags^2) for all.
"""

import triton
import triton.language as tl

from gendisc_torch.chain.backends.triton_cuda.pieces import (
    DROPPED,
    IGNORE,
    extent,
    first_matrix,
    load_step,
    matrix_into,
    num_steps,
    pick,
)
from gendisc_torch.kernels.log_blocks import INF
from gendisc_torch.kernels.triton_jit import Block, Pointer, Size, kernel

_NEVER = tl.constexpr(2**31 - 1)


@triton.jit
def _least(chosen: Block, keys: Block) -> Block:
    """Return the least of the ``chosen`` integer keys."""
    return tl.min(tl.where(chosen, keys, _NEVER), 0)


@triton.jit
def _onward(
    transitions: Pointer, end: Pointer, later: Block, tag: Block, lanes: Block, num_tags: Size, PER_STEP: tl.constexpr
) -> Block:
    """Return each tag's score for going on to ``tag`` at the time ``later``, or for ending if that is -1."""
    column = matrix_into(transitions, later, num_tags, PER_STEP) + lanes * num_tags + tag
    return tl.load(tl.where(later < 0, end + lanes, column), lanes < num_tags, -INF)


@triton.jit
def _fetch(
    filtered: Pointer, previous: Pointer, step: Block, exists: Block, lanes: Block, num_tags: Size
) -> tuple[Block, Block]:
    """Begin loading a step's alpha and link, with ``DROPPED`` for a step that does not exist."""
    return load_step(filtered, step, exists, lanes, num_tags), tl.load(previous + step, exists, DROPPED)


@kernel
def trace_kernel(
    transitions: Pointer,
    end: Pointer,
    offsets: Pointer,
    value: Pointer,
    filtered: Pointer,
    previous: Pointer,
    paths: Pointer,
    noise: Pointer,
    path_stride: Size,
    num_rows: Size,
    width: Size,
    num_tags: Size,
    matrices_per_row: Size,
    end_stride: Size,
    BLOCK: tl.constexpr,
    PER_STEP: tl.constexpr,
) -> None:
    """Choose y[t] from alpha[t, :] + transition[:, y[t + 1]]: its argmax, or a draw from its softmax."""
    path, row = tl.program_id(0).to(tl.int64) // num_rows, tl.program_id(0).to(tl.int64) % num_rows
    first, length = extent(offsets, row, width)
    out = path * num_steps(offsets, num_rows, width) + first
    lanes = tl.arange(0, BLOCK)
    transitions += first_matrix(row, first, matrices_per_row, num_tags)
    end += path * path_stride + row * end_stride
    possible = tl.abs(tl.load(value + row)) < INF
    later, tag = tl.full([], -1, tl.int32), tl.zeros([], tl.int32)
    belief, link = _fetch(filtered, previous, first + length - 1, possible & (length > 0), lanes, num_tags)
    for done in range(length):
        time = length - 1 - done
        ahead = _fetch(filtered, previous, first + time - 1, possible & (time > 0), lanes, num_tags)
        if link != DROPPED:
            choices = belief + _onward(transitions, end, later, tag, lanes, num_tags, PER_STEP)
            if noise is None:
                tag = _least(choices == tl.max(choices, 0), lanes)
            else:  # the last possible tag that the cumulative distribution reaches
                mass = tl.exp(choices - tl.max(choices, 0))
                reached = (mass > 0) & (tl.cumsum(mass, 0) - mass <= tl.load(noise + out + time) * tl.sum(mass, 0))
                tag = tl.max(tl.where(reached, lanes, 0), 0)
            later = time
        tl.store(paths + out + time, tl.where(link != DROPPED, tag, IGNORE))
        belief, link = ahead


@kernel
def search_kernel(
    transitions: Pointer,
    end: Pointer,
    offsets: Pointer,
    value: Pointer,
    filtered: Pointer,
    previous: Pointer,
    paths: Pointer,
    links: Pointer,
    regrets: Pointer,
    n: Size,
    num_rows: Size,
    width: Size,
    num_tags: Size,
    matrices_per_row: Size,
    end_stride: Size,
    BLOCK: tl.constexpr,
    PER_STEP: tl.constexpr,
    BEAM: tl.constexpr,
) -> None:
    """Run the beam search of ``reference.trace_best``, merging the suffixes' ranked extensions.

    The beam is held from best to worst. ``order`` ranks its suffixes by their tags, last tag first, and
    settles ties. A link is ``parent * tags + tag``.
    """
    row = tl.program_id(0).to(tl.int64)
    first, length = extent(offsets, row, width)
    lanes, slots = tl.arange(0, BLOCK), tl.arange(0, BEAM)
    transitions += first_matrix(row, first, matrices_per_row, num_tags)
    possible = tl.abs(tl.load(value + row)) < INF
    regret = tl.where(slots == 0, 0.0, INF).to(tl.float64)
    heads, order, later = tl.zeros([BEAM], tl.int32), slots, tl.full([], -1, tl.int32)

    for done in range(length):
        time = length - 1 - done
        belief, link = _fetch(filtered, previous, first + time, possible, lanes, num_tags)
        if link != DROPPED:
            # Each suffix offers its best unused extension, and that one's tag is at least `resume`.
            offer, resume = regret, tl.zeros([BEAM], tl.int32)
            new_regret, new_order = tl.full([BEAM], INF, tl.float64), tl.zeros([BEAM], tl.int32)
            keys, new_links = tl.full([BEAM], _NEVER, tl.int32), tl.zeros([BEAM], tl.int32)
            for rank in range(n):
                best = tl.min(offer, 0)
                if best < INF:
                    parent_order = _least(offer == best, order)
                    parent = _least((offer == best) & (order == parent_order), slots)
                    head = pick(heads, slots, parent)
                    choices = belief + _onward(
                        transitions, end + row * end_stride, later, head, lanes, num_tags, PER_STEP
                    )
                    extended = pick(regret, slots, parent) + (tl.max(choices, 0) - choices).to(tl.float64)
                    tag = _least((extended == best) & (lanes >= pick(resume, slots, parent)), lanes)
                    following = tl.min(
                        tl.where((extended > best) | ((extended == best) & (lanes > tag)), extended, INF), 0
                    )
                    offer = tl.where(slots == parent, following, offer)
                    resume = tl.where(slots == parent, tl.where(following == best, tag + 1, 0), resume)

                    key, here = parent_order * num_tags + tag, slots == rank
                    new_order = tl.where(
                        here, tl.sum((keys < key).to(tl.int32), 0), new_order + (keys > key).to(tl.int32)
                    )
                    keys, new_regret = tl.where(here, key, keys), tl.where(here, best, new_regret)
                    new_links = tl.where(here, parent * num_tags + tag, new_links)
            tl.store(links + (first + time) * n + slots, new_links, slots < n)
            regret, order, heads, later = new_regret, new_order, new_links % num_tags, time

    tl.store(regrets + slots.to(tl.int64) * num_rows + row, regret, slots < n)
    tl.debug_barrier()  # each thread now reads links that others wrote
    out = paths + slots.to(tl.int64) * num_steps(offsets, num_rows, width) + first
    slot = slots
    for time in range(length):
        tagged = tl.where(tl.load(previous + first + time, possible, DROPPED) != DROPPED, regret, INF) < INF
        found = tl.load(links + (first + time) * n + slot, tagged, 0)
        tl.store(out + time, tl.where(tagged, found % num_tags, IGNORE), slots < n)
        slot = tl.where(tagged, found // num_tags, slot)
