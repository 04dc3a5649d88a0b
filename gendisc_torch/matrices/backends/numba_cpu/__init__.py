"""The CPU backend. This file hands tensors to the kernels beside it as arrays, without copying them."""

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.kernels import allocate, cpu_threads
from gendisc_torch.kernels.numba_jit import Array
from gendisc_torch.matrices.backends.interface import Rows, Shares
from gendisc_torch.matrices.backends.numba_cpu import dense, sparse
from gendisc_torch.matrices.backends.numba_cpu.sparse import has_repeats

__all__ = ["has_repeats", "moments", "narrow_product", "normal_scores", "sparse_product", "sparse_totals"]

_ONES = np.empty(0)


def normal_scores(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    scores = allocate(x, x.shape[0], means.shape[0])
    dense.normal_kernel(_array(x), _array(means), _array(roots), scores.numpy(), cpu_threads())
    return scores


def moments(x: Tensor, shares: Shares, centers: Tensor) -> Tensor:
    sums = np.zeros((3, *centers.shape))
    if shares.classes is None:
        dense.soft_moments_kernel(_array(x), _array(shares.weights), _array(centers), sums, cpu_threads())
    else:
        labels = _array(shares.classes), _array(shares.weights)
        dense.hard_moments_kernel(_array(x), *labels, _array(centers), sums, cpu_threads())
    return torch.from_numpy(sums)


def narrow_product(x: Tensor, table: Tensor) -> Tensor:
    scores = allocate(table, x.shape[0], table.shape[1])
    dense.product_kernel(_array(x), _array(table.contiguous()), scores.numpy(), cpu_threads())
    return scores


def sparse_product(x: Rows, table: Tensor) -> Tensor:
    scores = allocate(table, x.offsets.shape[0] - 1, table.shape[1])
    sparse.product_kernel(*map(_array, x), _array(table), scores.numpy(), cpu_threads())
    return scores


def sparse_totals(x: Rows, shares: Shares, width: int) -> Tensor:
    if shares.classes is None:
        return torch.from_numpy(
            sparse.soft_totals_kernel(*map(_array, x), _array(shares.weights), width, cpu_threads())
        ).T
    sums = np.zeros((shares.num_classes, width))
    sparse.hard_totals_kernel(*map(_array, x), _array(shares.classes), _array(shares.weights), sums, cpu_threads())
    return torch.from_numpy(sums)


def _array(tensor: Tensor | None) -> Array:
    return _ONES if tensor is None else tensor.numpy(force=True)
