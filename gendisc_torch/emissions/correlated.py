"""Scoring and counting under full covariance matrices, in float64 and a block of rows at a time.

``roots`` are as in ``covariances.Full``, so a class's precision is P = root.T @ root. Given a row's observed
residuals r, its missing ones are normal with covariance inverse(P_mm) and mean -inverse(P_mm) (P r)_m. Filling in
that mean gives the marginal's quadratic form, and EM's statistics.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gendisc_torch import matrices
from gendisc_torch.kernels.registration import needs_grad, needs_plain_torch
from gendisc_torch.matrices import Shares
from gendisc_torch.matrices.backends.interface import LOG_ROOT_2_PI


class _Block(NamedTuple):
    """Rows that miss the same number of values."""

    rows: Tensor | slice
    gaps: Tensor | None  # (rows, missing) their columns


def scores(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    """Return the ``(rows, classes)`` log-densities of each row's observed values."""
    diagonal = roots.diagonal(0, 1, 2)
    used = diagonal != 0
    peaks = (diagonal.where(used, 1).log() - LOG_ROOT_2_PI * used.double()).sum(1)
    blocks, parts = list(_blocks(x, len(means))), []
    order = [rows for rows, _ in blocks if isinstance(rows, Tensor)]
    precisions = _precisions(roots) if order else roots

    def score(values: Tensor, gaps: Tensor | None) -> Tensor:
        residuals = values.double() - means[:, None]
        if gaps is None:
            return _halved_squares(residuals @ roots.mT)
        residuals, factors = _fill(residuals, gaps, precisions)
        regained = (factors.diagonal(0, -2, -1).log() - LOG_ROOT_2_PI * used[:, gaps].double()).sum(-1)
        return _halved_squares(residuals @ roots.mT) - regained.T

    # Kept for backward, the blocks would add up to (classes, rows, features).
    recompute = len(blocks) > 1 and needs_grad(x, means, roots) and not needs_plain_torch()
    for rows, gaps in blocks:
        parts.append(checkpoint(score, x[rows], gaps, use_reentrant=False) if recompute else score(x[rows], gaps))
    found = torch.cat(parts) + peaks
    return found[torch.cat(order).argsort()] if order else found


def tied_scores(x: Tensor, means: Tensor, root: Tensor) -> Tensor:
    """Return :func:`scores` for complete rows and one matrix, which whitens each row once for all classes."""
    center, diagonal = means.detach().mean(0), root.diagonal()
    used = diagonal != 0
    found = matrices.normal_scores(
        (x.double() - center) @ root.T, (means - center) @ root.T, used.double().expand_as(means)
    )
    return found + diagonal.where(used, 1).log().sum()


def moments(x: Tensor, shares: Shares, centers: Tensor, roots: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each class's weighted sum of residuals about ``centers``, and of their outer products.

    Missing values enter by their expectation under ``centers`` and ``roots``, or as 0 if there are no roots yet.
    """
    if shares.classes is None:
        return _moments(x, shares.table(), centers, roots)
    order, counts = (
        shares.classes.argsort(stable=True),
        Shares(shares.classes, None, len(centers)).totals().long().tolist(),
    )
    found = []
    for k, rows in enumerate(order[len(order) - sum(counts) :].split(counts)):
        weights = centers.new_ones(len(rows)) if shares.weights is None else shares.weights[rows]
        found.append(
            _moments(x[rows], weights[:, None], centers[k : k + 1], None if roots is None else roots[k : k + 1])
        )
    totals, products = zip(*found, strict=True)
    return torch.cat(totals), torch.cat(products)


def _moments(x: Tensor, weights: Tensor, centers: Tensor, roots: Tensor | None) -> tuple[Tensor, Tensor]:
    count, width = centers.shape
    totals, products = torch.zeros_like(centers), centers.new_zeros(count, width, width)
    precisions = None if roots is None else _precisions(roots)
    for rows, gaps in _blocks(x, count):
        residuals, shares = x[rows].double() - centers[:, None], weights[rows].T[..., None]
        if roots is None or precisions is None:
            residuals = residuals if gaps is None else residuals.nan_to_num(0)
        elif gaps is not None:
            residuals, factors = _fill(residuals, gaps, precisions)
            used = roots.diagonal(0, 1, 2)[:, gaps, None] != 0
            unknown = torch.cholesky_inverse(factors) * used * shares[..., None]
            products.view(count, -1).index_add_(
                1, (gaps[..., None] * width + gaps[:, None]).flatten(), unknown.flatten(1)
            )
        weighted = residuals * shares
        totals += weighted.sum(1)
        products.baddbmm_(weighted.mT, residuals)
    return totals, products


def _fill(residuals: Tensor, gaps: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``(classes, rows, features)`` residuals completed, and the Cholesky factor of each row's P_mm."""
    places = gaps.expand(len(residuals), -1, -1)
    residuals = residuals.scatter(2, places, 0)
    factors = torch.linalg.cholesky(precisions[:, gaps[..., None], gaps[:, None]])
    filled = torch.cholesky_solve((residuals @ precisions).gather(2, places)[..., None], factors)
    return residuals.scatter(2, places, -filled[..., 0]), factors


def _precisions(roots: Tensor) -> Tensor:
    """Return the inverse covariances, with a 1 on the diagonal for a column that is left out."""
    return roots.mT @ roots + (roots.diagonal(0, 1, 2) == 0).double().diag_embed()


def _halved_squares(whitened: Tensor) -> Tensor:
    return whitened.square().sum(-1).T / -2


def _blocks(x: Tensor, num_classes: int) -> Iterator[_Block]:
    """Cut the rows into blocks whose temporaries fit a CPU's cache, or keep a GPU busy."""
    budget, missing = (2**17 if x.is_cpu else 2**24) // num_classes, x.isnan()
    if not torch.func.debug_unwrap(missing).any():
        size = max(budget // x.shape[1], 256)
        yield from (_Block(slice(first, first + size), None) for first in range(0, max(len(x), 1), size))
        return
    counts = missing.sum(1)
    for count in counts.unique().tolist():
        for rows in (counts == count).nonzero()[:, 0].split(max(budget // max(x.shape[1], count**2), 16)):
            yield _Block(rows, missing[rows].nonzero()[:, 1].view(-1, count) if count else None)
