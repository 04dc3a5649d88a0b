"""The CPU backend. This file allocates and launches; the kernels beside it do the work."""

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.chain.backends.interface import Counts, Messages, Scores, underflow_floor
from gendisc_torch.chain.backends.numba_cpu.chains import GROUP, Array, Chains, Lattice
from gendisc_torch.chain.backends.numba_cpu.counting import PENDING, expect_kernel
from gendisc_torch.chain.backends.numba_cpu.scanning import scan_kernel
from gendisc_torch.chain.backends.numba_cpu.simd import LANES
from gendisc_torch.chain.backends.numba_cpu.tracing import search_kernel, trace_kernel

_CYCLES_PER_WORKER = 50_000  # less work than this does not repay waking a thread
_PARTIAL_SUMS = 2**25  # at most this many numbers in the workers' own counts
_NO_MASK, _NO_TAGS = np.empty(0, bool), np.empty(0, np.int64)


def scan(scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    chains, messages = _chains(scores, tags), Messages.empty(scores, both)
    directions, width = 1 + both, _width(scores)
    workers = _workers(chains, directions * scores.num_tags * width / LANES)
    group = 1 if chains.matrices_per_row else max(1, min(GROUP, directions * scores.num_rows // workers))
    matrices = 0 if scores.per_step else len(chains.transitions)
    panels = _scratch(scores, directions, matrices, width // LANES, scores.num_tags + 1, LANES)
    vectors = _scratch(scores, workers, 4, GROUP, width)
    vectors.fill(0)
    cursors = np.empty((workers, 8, GROUP), np.int64)
    transposed = _transposed(chains) if both else chains.transitions
    scan_kernel(chains, transposed, panels, _lattice(messages), vectors, cursors, group, maximum)
    return messages


def expect(
    scores: Scores, messages: Messages, tags: Tensor | None, weights: Tensor | None, counts: Counts
) -> tuple[Tensor, Tensor]:
    chains, marginals = _chains(scores, tags), scores.emissions.new_empty(scores.emissions.shape)
    (steps, num_tags), width = chains.emissions.shape, _width(scores)
    counting = counts != "none"
    workers = _workers(chains, counting * num_tags * width / LANES)
    parts = max(1, min(4 * workers - 3, _PARTIAL_SUMS // (num_tags * width if counting else 1)))
    bounds = chains.offsets if counts == "row" else np.arange(parts + 1) * steps // parts
    sums = np.zeros((counting * (len(bounds) - 1), num_tags + 2, width))
    panels = _scratch(scores, counting * len(chains.transitions), width // LANES, num_tags + 1, LANES)
    row_weights = np.empty(0) if weights is None else weights.numpy(force=True).astype(np.float64)
    vectors = _scratch(scores, workers, 2 * PENDING + 1, width)
    flat = marginals.numpy().reshape(steps, num_tags)
    expect_kernel(chains, panels, _lattice(messages), row_weights, bounds, flat, sums, vectors)
    if not counting:
        return marginals, marginals.new_empty(0)
    table = (sums if counts == "row" else sums.sum(0))[..., :num_tags]
    return marginals, torch.from_numpy(table.astype(flat.dtype))


def trace(scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    chains, n = _chains(scores, None), 1 if noise is None else len(noise)
    paths = np.empty((n, len(chains.emissions)), np.int64)
    uniforms = chains.emissions[:0] if noise is None else noise.numpy().reshape(paths.shape)
    mass = _scratch(scores, _workers(chains, n * scores.num_tags), _width(scores))
    trace_kernel(chains, _transposed(chains), _lattice(messages), uniforms, paths, mass)
    return torch.from_numpy(paths.reshape(n, *scores.steps))


def trace_best(scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    chains = _chains(scores, None)
    steps, workers = len(chains.emissions), _workers(chains, n * scores.num_tags)
    links, paths, regrets = (
        np.empty((steps, n), np.int64),
        np.empty((n, steps), np.int64),
        np.empty((n, scores.num_rows)),
    )
    floats, integers = np.empty((workers, 2, n + LANES)), np.empty((workers, n + LANES), np.int64)
    search_kernel(chains, _transposed(chains), _lattice(messages), links, paths, regrets, floats, integers)
    return torch.from_numpy(paths.reshape(n, *scores.steps)), torch.from_numpy(regrets)


def _chains(scores: Scores, tags: Tensor | None) -> Chains:
    emissions, transitions, start, end = [tensor.numpy(force=True) for tensor in scores[:4]]
    num_tags = emissions.shape[-1]
    return Chains(
        emissions.reshape(-1, num_tags),
        transitions.reshape(-1, num_tags, num_tags),
        start.reshape(-1, num_tags),
        end.reshape(-1, num_tags),
        _NO_MASK if scores.mask is None else scores.mask.numpy().ravel(),
        _NO_TAGS if tags is None else tags.numpy().ravel(),
        np.arange(len(emissions) + 1) * emissions.shape[1] if scores.offsets is None else scores.offsets.numpy(),
        scores.matrices_per_row,
        scores.per_step,
        underflow_floor(scores.emissions.dtype),
    )


def _lattice(messages: Messages) -> Lattice:
    value, filtered, future, shift, previous, last = [tensor.numpy(force=True) for tensor in messages]
    num_tags = filtered.shape[-1]
    return Lattice(
        value, filtered.reshape(-1, num_tags), future.reshape(-1, num_tags), shift.ravel(), previous.ravel(), last
    )


def _transposed(chains: Chains) -> Array:
    return np.ascontiguousarray(chains.transitions.swapaxes(1, 2))


def _width(scores: Scores) -> int:
    """Return the number of tags, rounded up to whole vectors."""
    return -(-scores.num_tags // LANES) * LANES


def _workers(chains: Chains, cycles_per_step: float) -> int:
    cycles = len(chains.emissions) * (50 + cycles_per_step)
    return max(1, min(torch.get_num_threads(), int(cycles / _CYCLES_PER_WORKER)))


def _scratch(scores: Scores, *shape: int) -> Array:
    """Allocate through torch, which aligns to a cache line as NumPy does not."""
    return scores.emissions.new_empty(shape).numpy()
