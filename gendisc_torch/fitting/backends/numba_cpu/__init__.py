"""The CPU backend. This file hands tensors to the kernels beside it as arrays, without copying them."""

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.fitting.backends.numba_cpu.dense import dense_kernel
from gendisc_torch.fitting.backends.numba_cpu.sparse import sparse_kernel
from gendisc_torch.fitting.design import Design, Shortcut
from gendisc_torch.kernels import cpu_threads


def in_one_pass(design: Design, labels: Tensor, num_classes: int) -> Shortcut | None:
    width, rows = design.x.shape[1], (labels.numpy(), design.weights.numpy())
    inputs: list[object]
    if matrices.is_sparse(design.x):
        run, inputs = sparse_kernel, [tuple(part.contiguous().numpy() for part in matrices.Rows.of(design.rows))]
    elif num_classes <= 64 and width * max(num_classes, 16) <= 2**17:  # else the weights outgrow the cache
        run, inputs = dense_kernel, [design.x.contiguous().numpy(), design.shift.numpy()]
    else:
        return None

    def evaluate(table: Tensor) -> tuple[float, Tensor]:
        value, gradient = run(*inputs, *rows, table.numpy(), cpu_threads())
        return value, torch.from_numpy(gradient)

    return evaluate
