"""The forward recursion from every first tag at once, one program for each row."""

import triton
import triton.language as tl

from gendisc_torch.chain.backends.triton_cuda.pieces import (
    CEILING,
    extent,
    first_matrix,
    load_step,
    load_tile,
    matrix_into,
)
from gendisc_torch.kernels.log_blocks import INF, finite, poisoned
from gendisc_torch.kernels.triton_jit import Block, Pointer, Size, kernel


@triton.jit
def _log_product(beliefs: Block, transitions: Pointer, num_tags: Size, MAXIMUM: tl.constexpr) -> Block:
    """Return logsumexp_i(beliefs[:, i] + transitions[i, :]), or the maximum."""
    lanes = tl.arange(0, beliefs.shape[1])
    peak, mass = tl.full(beliefs.shape, -INF, beliefs.dtype), tl.zeros_like(beliefs)
    for source in tl.range(beliefs.shape[1], loop_unroll_factor=min(beliefs.shape[1], 8)):
        scores = tl.gather(beliefs, tl.full([beliefs.shape[0], 1], source, tl.int32), 1)
        scores = poisoned(scores + load_step(transitions, source, source < num_tags, lanes, num_tags)[None, :])
        higher = tl.maximum(peak, scores)
        if not MAXIMUM:  # of the old peak and the new score, only the lesser needs an exponential
            ratio = tl.exp(tl.minimum(peak, scores) - finite(higher))
            mass = tl.where(scores > peak, mass * ratio + 1, mass + ratio)
        peak = higher
    return peak if MAXIMUM else peak + tl.log(mass)


@kernel
def transfer_kernel(
    emissions: Pointer,
    transitions: Pointer,
    mask: Pointer,
    offsets: Pointer,
    transfers: Pointer,
    begun: Pointer,
    num_tags: Size,
    matrices_per_row: Size,
    BLOCK: tl.constexpr,
    PER_STEP: tl.constexpr,
    MAXIMUM: tl.constexpr,
    LOG_FLOOR: tl.constexpr,
) -> None:
    """Fill a row's part of ``Transfers``. beliefs[s, j] is alpha[j] of the paths that begin with the tag s."""
    PRODUCT: tl.constexpr = BLOCK >= 16 and not PER_STEP and not MAXIMUM
    row = tl.program_id(0).to(tl.int64)
    first, length = extent(offsets, row, 0)
    lanes = tl.arange(0, BLOCK)
    tile, inside = lanes[:, None] * num_tags + lanes[None, :], (lanes < num_tags)[:, None] & (lanes < num_tags)[None, :]
    transitions += first_matrix(row, first, matrices_per_row, num_tags)
    if PRODUCT:
        moves = poisoned(load_tile(transitions, lanes, lanes, num_tags))
        peak = tl.max(moves, 0)[None, :]
        moves = tl.exp(moves - finite(peak))

    beliefs = tl.where(lanes[:, None] == lanes[None, :], 0.0, -INF).to(emissions.dtype.element_ty)
    totals, entry = tl.zeros([BLOCK, 1], tl.float64), tl.full([], -1, tl.int32)
    emission = load_step(emissions, first, length > 0, lanes, num_tags)
    for time in range(length):
        ahead = load_step(emissions, first + time + 1, time + 1 < length, lanes, num_tags)
        if True if mask is None else tl.load(mask + first + time):
            incoming = beliefs
            if entry < 0:
                entry = time
            elif PRODUCT:
                logs = tl.log(tl.dot(tl.exp(beliefs), moves, input_precision="ieee", out_dtype=beliefs.dtype))
                incoming = logs + peak
                if tl.max(((logs < LOG_FLOOR) & (peak > -INF) & (totals > -INF)).to(tl.int32)) > 0:
                    incoming = _log_product(beliefs, transitions, num_tags, MAXIMUM)
            else:
                incoming = _log_product(beliefs, matrix_into(transitions, time, num_tags, PER_STEP), num_tags, MAXIMUM)
            shift = tl.max(poisoned(incoming + emission[None, :]), 1, keep_dims=True)
            beliefs = tl.minimum((emission[None, :] - finite(shift)) + incoming, CEILING)
            totals += shift.to(tl.float64)
        emission = ahead

    transfers += 2 * row * num_tags * num_tags + tile
    if (entry >= 0) & (first + entry > 0):
        tl.store(transfers, tl.load(matrix_into(transitions, entry, num_tags, PER_STEP) + tile, inside), inside)
    tl.store(transfers + num_tags * num_tags, beliefs.to(tl.float64) + totals, inside)
    tl.store(begun + 2 * row + tl.arange(0, 2), entry >= 0)
