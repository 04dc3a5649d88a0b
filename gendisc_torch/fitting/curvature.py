"""Rough inverse Hessians of a linear model's objective, each dearer and better than the last.

A score's block of the Hessian is X' diag(p (1 - p)) X + l2. A run starts with its diagonal, for one typical p (1 - p).
If that is slow it adds the correlations of the columns, and if that is slow too, each row's and score's own p (1 - p).
"""

import numpy as np
import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.fitting.design import Design

_PATIENCE = 8  # iterations before correlations are sought
_MOST_CORRELATED = 2048  # columns; beyond this they cost more than they save
_MOST_NUMBERS = 2**24  # in the matrix made dense, and in all the scores' blocks


def diagonal(design: Design, num_scores: int, variance: float, l2: float) -> tuple[Tensor, float]:
    """Return the curvature of each column's weights, and of a bias."""
    squares, total = design.squares, design.total
    if matrices.is_sparse(design.x) and num_scores == 1:
        variance *= 0.3  # the rows that a feature settles are surer than the typical one
    elif matrices.is_sparse(design.x):
        # The true diagonal grows with a column's uses. Its square root serves better, as frequent features overlap.
        squares, total, variance = squares / design.uses.sqrt().clamp(min=1), total**0.5, 5 * variance
    curvature = variance * squares + l2
    return curvature.where(curvature > 0, 1), variance * total


def correlations_due(design: Design, iteration: int) -> bool:
    return iteration == _PATIENCE and not matrices.is_sparse(design.x) and 1 < design.x.shape[1] <= _MOST_CORRELATED


def correlations(design: Design) -> Tensor | None:
    """Return the cosines between the columns of a dense matrix from a sample of its rows, or None if they are noise."""
    x, size = design.x, max(8192, 64 * design.x.shape[1])
    numbers = np.random.default_rng(0).choice(len(x), min(size, len(x)), replace=False)
    chosen = torch.from_numpy(numbers).to(x.device)
    sample: Tensor = (x[chosen] - design.mean) * (design.weights[chosen, None] / design.total).sqrt().to(x.dtype)
    sample = (sample / sample.norm(dim=0)).nan_to_num_(0, 0, 0)
    cosines = (sample.T @ sample).double().fill_diagonal_(0)
    return cosines if cosines.square().mean() > 2 / len(sample) or len(sample) == len(x) else None


def shared_block(cosines: Tensor, curvature: Tensor, l2: float) -> Tensor:
    """Return the block with that diagonal, whose part beyond ``l2`` has those ``cosines``."""
    lengths = (curvature - l2).clamp(min=0).sqrt()
    return (cosines * lengths * lengths[:, None]).diagonal_scatter(curvature)[None]


def blocks_due(design: Design, num_scores: int, iteration: int) -> bool:
    """Return whether it is time for new blocks: about when the iterations since the last have cost as much."""
    rows, width = design.x.shape
    interval = max(12, min(width, rows * width**2 * num_scores // 5_000_000))
    affordable = max(rows * width, num_scores * width**2) <= _MOST_NUMBERS and width <= _MOST_CORRELATED // 2
    return affordable and iteration > _PATIENCE and (iteration - _PATIENCE) % interval == 0


def own_blocks(design: Design, errors: Tensor, l2: float, *, with_bias: bool) -> Tensor:
    """Return each score's block, given the loss's gradient in the scores, which is weight * (p - indicator)."""
    rows, weights = design.rows.to_dense().double(), design.weights[:, None]
    rows = rows if design.rest is None else rows - design.rest
    rows = torch.nn.functional.pad(rows, (0, 1), value=1) if with_bias else rows
    variances = (errors.abs() * (1 - errors.abs() / weights)).where(weights > 0, 0).clamp_(min=0)
    variances += 1e-6 * weights * (variances.sum(0) / design.total + 1e-12)  # a row that is far out still bounds a step
    blocks = torch.stack([rows.T @ (rows * own[:, None]) for own in variances.T])
    blocks.diagonal(0, 1, 2)[:, : design.x.shape[1]] += l2
    return blocks


def invert(blocks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return scales s, ``(size, blocks)``, and matrices M such that each block's inverse is s M s."""
    diagonals = blocks.diagonal(0, 1, 2)
    scales = diagonals.where(diagonals > 0, 1).rsqrt()
    scaled = blocks * scales[..., None] * scales[:, None]
    margin = torch.finfo(dtype).eps ** (2 / 3)  # so that rounding leaves the inverse positive
    scaled.diagonal(0, 1, 2).fill_(1 + margin)
    factors, failed = torch.linalg.cholesky_ex(scaled)
    eye = torch.eye(blocks.shape[1], dtype=blocks.dtype, device=blocks.device)
    return scales.T.to(dtype), torch.cholesky_inverse(factors.where(failed[:, None, None] == 0, eye)).to(dtype)
