"""The CUDA backend. This file allocates and launches; the kernels beside it do the work.

At tagging sizes the host is the cost, so masks, gold scores and weights are handled inside the kernels,
and nothing here reads from the device.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.chain.backends.interface import (
    Counts,
    Direction,
    Messages,
    Scores,
    Slopes,
    Transfers,
    underflow_floor,
)
from gendisc_torch.chain.backends.triton_cuda.counting import expect_kernel
from gendisc_torch.chain.backends.triton_cuda.scanning import scan_kernel
from gendisc_torch.chain.backends.triton_cuda.tracing import search_kernel, trace_kernel
from gendisc_torch.chain.backends.triton_cuda.transferring import transfer_kernel
from gendisc_torch.kernels.triton_jit import launch, power_of_two

_TILE_BYTES = 2**16  # the largest transition matrix that a program keeps in registers
_OVERHEAD = 1_500_000  # nanoseconds that the host takes to launch what chunks need
_PROGRAMS = 1024  # enough to fill a GPU; it also bounds the partial sums


def scan(scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    messages = Messages.empty(scores, both)
    _scan(scores, tags, both, maximum, messages, (None,) * 8)
    return messages


def tangent_scan(scores: Scores, tags: Tensor | None, both: bool, direction: Direction) -> tuple[Messages, Slopes]:
    messages, (emissions, transitions, start, end) = Messages.empty(scores, both), direction
    slopes = Slopes.empty(messages)
    transposed = transitions.mT.contiguous() if both and transitions is not None else transitions
    _scan(scores, tags, both, False, messages, (emissions, transitions, transposed, start, end, *slopes))
    return messages, slopes


def _scan(
    scores: Scores,
    tags: Tensor | None,
    both: bool,
    maximum: bool,
    messages: Messages,
    tangent: tuple[Tensor | None, ...],
) -> None:
    emissions, transitions, start, end, mask, offsets = scores
    block, size = _block(scores), emissions.element_size()
    warps = 1 if block <= 32 else 4 if block == 64 else 8
    transposed = transitions.mT.contiguous() if both else transitions
    launch(
        scan_kernel,
        (scores.num_rows, 1 + both),
        *(emissions, transitions, transposed, start, end, mask, offsets, tags, *messages, *tangent),
        *(*_sizes(scores), _stride(start), _stride(end)),
        BLOCK=block,
        SLAB=max(1, min(block, warps * 4096 // size // block)),  # 128 bytes for each thread
        RESIDENT=not scores.per_step and block * block * size <= _TILE_BYTES,
        MAXIMUM=maximum,
        **_constants(scores),
        num_warps=warps,
    )


def count_chunks(scores: Scores) -> int:
    """Whole rows wait for each step in turn. Chunks are bound by arithmetic, cubic in the tags, and by launches."""
    length, block = scores.mean_length, _block(scores)
    if length < 1024 or block > 64:
        return 1
    waiting, working = length * (300 + 5 * block), length * scores.num_rows * (0.5 + block**3 / 3000)  # nanoseconds
    if scores.per_step:
        waiting, working = 3 * waiting, 4 * working
    return length // int(2.5 * length ** (1 / 3)) if working + _OVERHEAD < waiting else 1


def transfer(scores: Scores, maximum: bool) -> Transfers:
    transfers, block = Transfers.empty(scores), _block(scores)
    launch(
        transfer_kernel,
        (scores.num_rows,),
        *(scores.emissions, scores.transitions, scores.mask, scores.offsets, *transfers, *_sizes(scores)[1:]),
        BLOCK=block,
        MAXIMUM=maximum,
        **_constants(scores),
        num_warps=max(1, min(16, block * block * scores.emissions.element_size() // 1024)),
    )
    return transfers


def expect(
    scores: Scores,
    messages: Messages,
    tags: Tensor | None,
    weights: Tensor | None,
    counts: Counts,
    tangent: tuple[Direction, Slopes] | None = None,
) -> tuple[Tensor, Tensor]:
    emissions, rows, num_tags = scores.emissions, scores.num_rows, scores.num_tags
    tile = min(_block(scores), 16 if counts == "step" else 256 // emissions.element_size())
    steps, tiles = max(16, 256 // tile), -(-num_tags // tile)
    summed = counts in ("total", "row")
    parts = max(1, _PROGRAMS // (tiles * tiles) if summed else 8 * _PROGRAMS // tiles)
    groups = rows if counts == "row" else min(rows, parts)
    splits = max(1, min(parts // max(groups, 1), -(-scores.steps.numel() // (max(rows, 1) * steps))))
    marginals = torch.empty_like(emissions)
    table = emissions.new_empty((groups, splits, num_tags + 2, num_tags) if summed else scores.counts_shape(counts))
    launch(
        expect_kernel,
        (groups * splits, tiles, 1 if counts == "none" else tiles),
        *(emissions, scores.transitions, scores.offsets, tags, weights, *messages),
        *((None,) * 4 if tangent is None else (*tangent[0][:2], *tangent[1][1:])),
        *(marginals, table if summed else None, table if counts == "step" else None),
        *(rows, *_sizes(scores), 0 if weights is None else weights.stride(0), groups),
        TILE=tile,
        STEPS=steps,
        **_constants(scores),
        num_warps=max(tile, 16) * emissions.element_size() // (16 if counts == "step" else 32),
        num_stages=1,
    )
    return marginals, table.sum(1 if counts == "row" else (0, 1)) if summed else table


def trace(scores: Scores, messages: Messages, noise: Tensor | None, ends: Tensor | None = None) -> Tensor:
    n = len(noise) if noise is not None else 1 if ends is None else len(ends)
    paths, path_stride = scores.emissions.new_empty(n, *scores.steps, dtype=torch.long), 0
    if ends is not None:
        scores, path_stride = scores._replace(end=ends[0]), ends.stride(0)
    _walk(trace_kernel, n * scores.num_rows, scores, messages, paths, noise, path_stride)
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


def _constants(scores: Scores) -> dict[str, Any]:
    return {"PER_STEP": scores.per_step, "LOG_FLOOR": math.log(underflow_floor(scores.emissions.dtype))}


def _stride(boundary: Tensor) -> int:
    return boundary.shape[1] if boundary.dim() == 2 else 0


def _block(scores: Scores) -> int:
    return max(2, power_of_two(scores.num_tags))
