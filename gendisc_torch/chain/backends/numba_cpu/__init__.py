"""The CPU backend. This file hands tensors to the kernels beside it as arrays, without copying them."""

import functools

import numpy as np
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
from gendisc_torch.chain.backends.numba_cpu import decoding, smoothing
from gendisc_torch.chain.backends.numba_cpu.chains import Chains, Lattice, Tangent
from gendisc_torch.chain.backends.numba_cpu.counting import expect_kernel
from gendisc_torch.chain.backends.numba_cpu.scanning import scan_kernel
from gendisc_torch.chain.backends.numba_cpu.tracing import search_kernel, trace_kernel
from gendisc_torch.chain.backends.numba_cpu.transferring import transfer_kernel
from gendisc_torch.kernels import allocate, cpu_threads
from gendisc_torch.kernels.numba_jit import Array
from gendisc_torch.kernels.simd import LANES

_NO_MASK, _NO_TAGS, _NO_WEIGHTS = np.empty(0, bool), np.empty(0, np.int64), np.empty(0)


def scan(scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    chains, messages = _chains(scores, tags), Messages.empty(scores, both)
    scan_kernel(chains, _reversed(chains, chains.transitions, both), _lattice(messages), None, maximum, cpu_threads())
    return messages


def tangent_scan(scores: Scores, tags: Tensor | None, both: bool, direction: Direction) -> tuple[Messages, Slopes]:
    chains, messages = _chains(scores, tags), Messages.empty(scores, both)
    slopes = Slopes.empty(messages)
    tangent = _tangent(chains, direction, slopes, both)
    scan_kernel(chains, _reversed(chains, chains.transitions, both), _lattice(messages), tangent, False, cpu_threads())
    return messages, slopes


def count_chunks(scores: Scores) -> int:
    """Chunks keep every thread busy, but take as long as a whole row would on about 0.6 * tags + 2 of them."""
    threads = cpu_threads()
    if scores.num_rows * (scores.num_tags + 3) > threads or scores.mean_length < 2**14:
        return 1
    return 8 * threads


def transfer(scores: Scores, maximum: bool) -> Transfers:
    transfers = Transfers.empty(scores)
    transfer_kernel(_chains(scores, None), *(part.numpy() for part in transfers), maximum, cpu_threads())
    return transfers


def expect(
    scores: Scores,
    messages: Messages,
    tags: Tensor | None,
    weights: Tensor | None,
    counts: Counts,
    tangent: tuple[Direction, Slopes] | None = None,
) -> tuple[Tensor, Tensor]:
    chains, marginals = _chains(scores, tags), allocate(scores.emissions, *scores.emissions.shape)
    flat, num_tags = marginals.numpy().reshape(chains.emissions.shape), chains.emissions.shape[1]
    table = np.zeros(scores.counts_shape(counts), flat.dtype)
    tables, pairs = (table[:0], table) if counts == "step" else (table, table[:0])
    expect_kernel(
        *(chains, _lattice(messages), tangent and _tangent(chains, *tangent, False), _weights(weights), flat),
        *(tables.reshape(-1, num_tags + 2, num_tags), pairs.reshape(-1, num_tags, num_tags), cpu_threads()),
    )
    return marginals, torch.from_numpy(table)


def trace(scores: Scores, messages: Messages, noise: Tensor | None, ends: Tensor | None = None) -> Tensor:
    n = len(noise) if noise is not None else 1 if ends is None else len(ends)
    chains = _chains(scores if ends is None else scores._replace(end=ends), None)
    paths = np.empty((n, len(chains.emissions)), np.int64)
    uniforms = chains.emissions[:0] if noise is None else noise.numpy().reshape(paths.shape)
    trace_kernel(chains, _transposed(chains.transitions), _lattice(messages), uniforms, paths, cpu_threads())
    return torch.from_numpy(paths.reshape(n, *scores.steps))


def trace_best(scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    chains = _chains(scores, None)
    paths, regrets = np.empty((n, len(chains.emissions)), np.int64), np.empty((n, scores.num_rows))
    search_kernel(chains, _transposed(chains.transitions), _lattice(messages), paths, regrets, cpu_threads())
    return torch.from_numpy(paths.reshape(n, *scores.steps)), torch.from_numpy(regrets)


def smooth(
    scores: Scores, tags: Tensor | None, weights: Tensor | None, counts: Counts | None
) -> tuple[Tensor, ...] | None:
    """Return the value of a scan, and unless ``counts`` is None what ``expect`` does; or None to decline.

    It takes ``tags`` or ``weights``, not both. The table is float64.
    """
    if scores.per_step or scores.num_tags > smoothing.MOST_TAGS or scores.emissions.numel() == 0:
        return None
    if scores.num_tags > smoothing.ALWAYS_QUICKER:
        _compile_general(scores.emissions.dtype)
        if counts == "row" and 2 * scores.mean_length < scores.num_tags:  # the tables would dwarf the scores
            return None
    chains = _chains(scores, tags)
    (steps, num_tags), dtype = chains.emissions.shape, chains.emissions.dtype
    value, marginals = np.zeros(len(chains.offsets) - 1), np.zeros((steps if counts else 0, num_tags), dtype)
    table = np.zeros(scores.counts_shape(counts or "none"))
    tables = table.reshape(-1, (num_tags + 2) * num_tags)
    if not smoothing.smooth_kernel(chains, _weights(weights), value, marginals, tables, cpu_threads()):
        return None
    found = (value, marginals.reshape(scores.emissions.shape), table) if counts else [value]
    return tuple(map(torch.from_numpy, found))


def decode(scores: Scores) -> Tensor | None:
    """Return the best paths of a max-product scan and ``trace``, or None to decline."""
    if scores.num_tags > decoding.MOST_TAGS or scores.per_step or scores.emissions.numel() == 0:
        return None
    chains, paths = _chains(scores, None), np.empty(scores.steps, np.int64)
    done = decoding.decode_kernel(chains, paths.reshape(-1), cpu_threads())
    return torch.from_numpy(paths) if done else None


@functools.cache
def _compile_general(dtype: torch.dtype) -> None:
    """The shape decides whether ``smooth`` declines, and a new shape must not set off a compilation."""
    tag = torch.zeros(1, dtype=dtype, device="cpu")
    scores = Scores(tag.view(1, 1, 1), tag.view(1, 1), tag, tag, None, None)
    expect(scores, scan(scores, None, True, False), None, None, "none")


def _weights(weights: Tensor | None) -> Array:
    return _NO_WEIGHTS if weights is None else weights.numpy(force=True).astype(np.float64)


def _chains(scores: Scores, tags: Tensor | None) -> Chains:
    emissions = scores.emissions.numpy(force=True)
    num_tags = emissions.shape[-1]
    return Chains(
        emissions.reshape(-1, num_tags),
        scores.transitions.numpy(force=True).reshape(-1, num_tags, num_tags),
        scores.start.numpy(force=True).reshape(-1, num_tags),
        scores.end.numpy(force=True).reshape(-1, num_tags),
        _NO_MASK if scores.mask is None else scores.mask.numpy().ravel(),
        _NO_TAGS if tags is None else tags.numpy().ravel(),
        _padded_offsets(*emissions.shape[:2]) if scores.offsets is None else scores.offsets.numpy(),
        scores.matrices_per_row,
        scores.per_step,
        underflow_floor(scores.emissions.dtype),
    )


def _padded_offsets(batch: int, length: int) -> Array:
    return np.arange(0, batch * length + 1, length) if length else np.zeros(batch + 1, np.int64)


def _lattice(messages: Messages) -> Lattice:
    value, lattice, shift, previous, last = [tensor.numpy(force=True) for tensor in messages]
    return Lattice(value, lattice.reshape(len(lattice), -1, lattice.shape[-1]), shift.ravel(), previous.ravel(), last)


def _tangent(chains: Chains, direction: Direction, slopes: Slopes, both: bool) -> Tangent:
    emissions, transitions, start, end = [None if part is None else part.numpy(force=True) for part in direction]
    value, lattice, shift = [part.numpy(force=True) for part in slopes]
    assert emissions is not None
    num_tags = emissions.shape[-1]
    if transitions is None or start is None or end is None:
        transitions, start = np.empty(0, emissions.dtype), np.zeros(num_tags, emissions.dtype)
        end = start
    transitions = transitions.reshape(-1, num_tags, num_tags)
    return Tangent(
        *(emissions.reshape(-1, num_tags), transitions, _reversed(chains, transitions, both)),
        *(start.reshape(-1, num_tags), end.reshape(-1, num_tags)),
        *(value, lattice.reshape(len(lattice), -1, num_tags), shift.ravel()),
    )


def _reversed(chains: Chains, transitions: Array, needed: bool) -> Array:
    """Return what a scan takes as ``transposed``."""
    if not needed or len(transitions) == 0:
        return transitions
    width = -(-transitions.shape[1] // LANES) * LANES
    return np.empty((cpu_threads(), width, width), transitions.dtype) if chains.per_step else _transposed(transitions)


def _transposed(transitions: Array) -> Array:
    if len(transitions) == 1 and transitions.size >= 2**18:  # torch copies a large matrix in blocks that fit the cache
        return torch.from_numpy(transitions[0]).T.contiguous().numpy()[None]
    return np.ascontiguousarray(transitions.swapaxes(1, 2))
