"""The CUDA backend. This file allocates and launches; the kernels beside it do the work.

At tagging sizes the host is the cost, so masks, gold scores and weights are handled inside the kernels,
and nothing here reads from the device.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.chain.backends.interface import Counts, Messages, Scores, underflow_floor
from gendisc_torch.chain.backends.triton_cuda.counting import expect_kernel
from gendisc_torch.chain.backends.triton_cuda.scanning import scan_kernel
from gendisc_torch.chain.backends.triton_cuda.tracing import search_kernel, trace_kernel
from gendisc_torch.kernels.triton_jit import launch, power_of_two

_TILE_BYTES = 2**16  # the largest transition matrix that a program keeps in registers
_PROGRAMS = 1024  # enough to fill a GPU; it also bounds the partial sums
_STEPS = 16  # steps in one block of the counts


def scan(scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    emissions, transitions, start, end, mask, offsets = scores
    messages, block, size = Messages.empty(scores, both), _block(scores), emissions.element_size()
    warps = 1 if block <= 32 else 4 if block == 64 else 8
    transposed = transitions.mT.contiguous() if both else transitions
    launch(
        scan_kernel,
        (scores.num_rows, 1 + both),
        *(emissions, transitions, transposed, start, end, mask, offsets, tags, *messages),
        *(*_sizes(scores), _stride(start), _stride(end)),
        BLOCK=block,
        SLAB=max(1, min(block, warps * 4096 // size // block)),  # 128 bytes for each thread
        RESIDENT=not scores.per_step and block * block * size <= _TILE_BYTES,
        PER_STEP=scores.per_step,
        MAXIMUM=maximum,
        LOG_FLOOR=math.log(underflow_floor(emissions.dtype)),
        num_warps=warps,
    )
    return messages


def expect(
    scores: Scores, messages: Messages, tags: Tensor | None, weights: Tensor | None, counts: Counts
) -> tuple[Tensor, Tensor]:
    emissions, rows, num_tags = scores.emissions, scores.num_rows, scores.num_tags
    tile = max(16, min(_block(scores), 256 // emissions.element_size()))
    tiles = -(-num_tags // tile)
    source_tiles = 1 if counts == "none" else tiles
    parts = max(1, _PROGRAMS // (tiles * tiles) if counts != "none" else 8 * _PROGRAMS // tiles)
    groups = rows if counts == "row" else min(rows, parts)
    splits = max(1, min(parts // max(groups, 1), -(-scores.steps.numel() // (max(rows, 1) * _STEPS))))
    marginals = torch.empty_like(emissions)
    sums = None if counts == "none" else emissions.new_empty(groups, splits, num_tags + 2, num_tags)
    launch(
        expect_kernel,
        (groups * splits, tiles, source_tiles),
        *(emissions, scores.transitions, scores.offsets, tags, weights, *messages, marginals, sums),
        *(rows, *_sizes(scores), 0 if weights is None else weights.stride(0), groups),
        TILE=tile,
        STEPS=_STEPS,
        LOG_FLOOR=math.log(underflow_floor(emissions.dtype)),
        num_warps=tile * emissions.element_size() // 32,
        num_stages=1,
    )
    return marginals, emissions.new_empty(0) if sums is None else sums.sum(1 if counts == "row" else (0, 1))


def trace(scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    n = 1 if noise is None else noise.shape[0]
    paths = scores.emissions.new_empty(n, *scores.steps, dtype=torch.long)
    _walk(trace_kernel, n * scores.num_rows, scores, messages, paths, noise)
    return paths


def trace_best(scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    paths = scores.emissions.new_empty(n, *scores.steps, dtype=torch.long)
    links, regrets = paths.new_empty(*scores.steps, n, dtype=torch.int32), messages.value.new_empty(n, scores.num_rows)
    _walk(search_kernel, scores.num_rows, scores, messages, paths, links, regrets, n, BEAM=max(32, power_of_two(n)))
    return paths, regrets


def _walk(kernel: Any, programs: int, scores: Scores, messages: Messages, *arguments: Any, **constants: int) -> None:
    block = _block(scores)
    launch(
        kernel,
        (programs,),
        *(scores.transitions, scores.end, scores.offsets, messages.value, messages.lattice, messages.previous),
        *(*arguments, scores.num_rows, *_sizes(scores), _stride(scores.end)),
        BLOCK=block,
        PER_STEP=scores.per_step,
        num_warps=max(1, min(8, max(block, *constants.values(), 0) // 256)),
        **constants,
    )


def _sizes(scores: Scores) -> tuple[int, int, int]:
    """Return the padded length (0 if packed), the number of tags, and the matrices for each row."""
    return scores.emissions.shape[1] if scores.offsets is None else 0, scores.num_tags, scores.matrices_per_row


def _stride(boundary: Tensor) -> int:
    return boundary.shape[1] if boundary.dim() == 2 else 0


def _block(scores: Scores) -> int:
    return max(2, power_of_two(scores.num_tags))
