"""The definition of each pass in plain torch: the kernels' oracle, and differentiable to any order."""

from math import inf, nan

import torch
from torch import Tensor

from gendisc_torch.matrices.backends.interface import LOG_ROOT_2_PI, Rows, Shares


def normal_scores(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    observed, used = ~x.isnan(), roots > 0
    values, peaks = x.where(observed, 0).double(), (roots.where(used, 1).log() - LOG_ROOT_2_PI).where(used, 0)
    scores = [
        (peak - ((values - mean) * root).square() / 2).where(observed, 0).sum(1)
        for mean, root, peak in zip(means, roots, peaks, strict=True)
    ]
    return torch.stack(scores, 1).where(~x.isinf().any(1, keepdim=True), nan).to(x.dtype)


def moments(x: Tensor, shares: Shares, centers: Tensor) -> Tensor:
    sums = []
    for weights, center in zip(shares.table().T, centers, strict=True):
        observed = ~x.isnan() & (weights != 0)[:, None]
        offsets = (x.double() - center).where(observed, 0)
        sums.append(torch.stack([weights @ power for power in (observed.double(), offsets, offsets.square())]))
    return torch.stack(sums, 1)


def sparse_product(x: Rows, table: Tensor) -> Tensor:
    values, picked = x.values.where(~x.values.isnan(), 0).to(table.dtype)[:, None], table[x.columns]
    terms = (values * picked.where(picked != -inf, 0)).where((picked != -inf) | (values == 0), -inf)
    return terms.new_zeros(x.offsets.shape[0] - 1, table.shape[1]).index_add(0, x.owners(), terms)


def sparse_totals(x: Rows, shares: Shares, width: int) -> Tensor:
    weights = shares.table()[x.owners()]
    terms = (weights * x.values[:, None]).where(~x.values.isnan()[:, None] & (weights != 0), 0)
    return terms.new_zeros(width, shares.num_classes).index_add(0, x.columns, terms).T
