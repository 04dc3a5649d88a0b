"""The CPU backend. This file hands tensors to the kernels beside it as arrays, without copying them."""

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.chain.backends.interface import Counts, Messages, Scores, underflow_floor
from gendisc_torch.chain.backends.numba_cpu.chains import Chains, Lattice
from gendisc_torch.chain.backends.numba_cpu.counting import expect_kernel
from gendisc_torch.chain.backends.numba_cpu.scanning import scan_kernel
from gendisc_torch.chain.backends.numba_cpu.tracing import search_kernel, trace_kernel
from gendisc_torch.kernels import cpu_threads
from gendisc_torch.kernels.numba_jit import Array

_NO_MASK, _NO_TAGS, _NO_WEIGHTS = np.empty(0, bool), np.empty(0, np.int64), np.empty(0)


def scan(scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    chains, messages = _chains(scores, tags), Messages.empty(scores, both)
    transposed = _transposed(chains) if both else chains.transitions
    scan_kernel(chains, transposed, _lattice(messages), maximum, cpu_threads())
    return messages


def expect(
    scores: Scores, messages: Messages, tags: Tensor | None, weights: Tensor | None, counts: Counts
) -> tuple[Tensor, Tensor]:
    chains, marginals = _chains(scores, tags), torch.empty_like(scores.emissions)
    table = marginals.new_empty(*scores.counts_shape(counts))
    flat, num_tags = marginals.numpy().reshape(chains.emissions.shape), chains.emissions.shape[1]
    row_weights = _NO_WEIGHTS if weights is None else weights.numpy(force=True).astype(np.float64)
    tables = table.numpy().reshape(-1, num_tags + 2, num_tags)
    expect_kernel(chains, _lattice(messages), row_weights, flat, tables, cpu_threads())
    return marginals, table


def trace(scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    chains, n = _chains(scores, None), 1 if noise is None else len(noise)
    paths = np.empty((n, len(chains.emissions)), np.int64)
    uniforms = chains.emissions[:0] if noise is None else noise.numpy().reshape(paths.shape)
    trace_kernel(chains, _transposed(chains), _lattice(messages), uniforms, paths, cpu_threads())
    return torch.from_numpy(paths.reshape(n, *scores.steps))


def trace_best(scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    chains = _chains(scores, None)
    paths, regrets = np.empty((n, len(chains.emissions)), np.int64), np.empty((n, scores.num_rows))
    search_kernel(chains, _transposed(chains), _lattice(messages), paths, regrets, cpu_threads())
    return torch.from_numpy(paths.reshape(n, *scores.steps)), torch.from_numpy(regrets)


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


def _transposed(chains: Chains) -> Array:
    return np.ascontiguousarray(chains.transitions.swapaxes(1, 2))
