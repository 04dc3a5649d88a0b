"""Scoring and counting under full covariance matrices, in float64 and a block of rows at a time.

``roots`` are as in ``covariances.Full``, so a class's precision is P = root.T @ root. Given a row's observed
residuals r, its missing ones are normal with covariance inverse(P_mm) and mean -inverse(P_mm) (P r)_m. Filling in
that mean gives the marginal's quadratic form, and EM's statistics.
"""

import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch import kernels, matrices
from gendisc_torch.chain.logspace import working_dtype
from gendisc_torch.checks import exports_onnx, plainly_readable
from gendisc_torch.kernels.registration import Gradients, Operator, differentiate_plainly, needs_grad, needs_plain_torch
from gendisc_torch.matrices import Shares
from gendisc_torch.matrices.backends.interface import LOG_ROOT_2_PI

_WIDEST_SWEEP = 64  # a GPU program holds a few matrices in its registers
WIDEST_ON_CPU = 256  # beyond it a matrix outgrows the cache, and a BLAS does better


def scores(x: Tensor, means: Tensor, roots: Tensor, tied: bool) -> Tensor:
    """Return the ``(rows, classes)`` log-densities of each row's observed values. If ``tied``, the roots are equal."""
    if exports_onnx():  # which has no Cholesky factorisation, so that a missing value gives NaN
        return _block_scores(x, means, roots, None, roots) + _peaks(roots)
    shared = tied and plainly_readable(x) and (needs_plain_torch() or needs_grad(x, means, roots) or not _whitening(x))
    if shared and math.isfinite(x.detach().sum(dtype=working_dtype(x.dtype))):
        return _tied_scores(x, means, roots[0]) + _peaks(roots)
    if needs_plain_torch():
        return _plain_scores(x, means, roots) + _peaks(roots)
    found: Tensor = _scores(x, means, roots, tied)
    return found + _peaks(roots)


def _peaks(roots: Tensor) -> Tensor:
    """Return each class's log-density at its mean. The other scores in this file leave that out."""
    diagonal = roots.diagonal(0, 1, 2)
    return (diagonal.where(diagonal != 0, 1).log() - LOG_ROOT_2_PI).where(diagonal != 0, 0).sum(1)


def _run_scores(x: Tensor, means: Tensor, roots: Tensor, tied: bool) -> Tensor:
    if whitening := _whitening(x):
        found: Tensor = whitening.scores(x, means, roots[:1] if tied else roots)
        if (spoilt := found[:, 0].isnan()).any():
            found[spoilt] = _plain_scores(x[spoilt], means, roots)
        return found
    if (sweeping := _sweeping(x)) is None:
        return _plain_scores(x, means, roots).contiguous()
    if tied:
        found = _tied_scores(x, means, roots[0]).where(x.isfinite().all(1, keepdim=True), torch.nan)
    else:
        found = torch.cat([_block_scores(x[rows], means, roots, None, roots) for rows in _slices(x, len(means))])
    sweeping.score(x, means, roots, _precisions(roots), found := found.contiguous())
    return found


def _plain_scores(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or torch.func.debug_unwrap(x).shape != x.shape:  # rows cannot be sorted in vmap
        complete = not torch.compiler.is_compiling() and not torch.func.debug_unwrap(x).isnan().any()
        return _block_scores(x, means, roots, None if complete else x.isnan(), _precisions(roots))
    blocks = list(_blocks(x, len(means)))
    order = [rows for rows, _ in blocks if isinstance(rows, Tensor)]
    precisions = _precisions(roots) if order else roots
    found = torch.cat([_block_scores(x[rows], means, roots, gaps, precisions) for rows, gaps in blocks])
    return found[torch.cat(order).argsort()] if order else found


def _block_scores(x: Tensor, means: Tensor, roots: Tensor, gaps: Tensor | None, precisions: Tensor) -> Tensor:
    residuals = x.double() - means[:, None]
    if gaps is None:
        return _halved_squares(residuals @ roots.mT)
    residuals, factors = _fill(residuals, gaps, precisions)
    used = roots.diagonal(0, 1, 2) != 0
    used = used[:, None] & gaps if gaps.dtype == torch.bool else used[:, gaps]
    regained = (factors.diagonal(0, -2, -1).log() - LOG_ROOT_2_PI * used.double()).sum(-1)
    return _halved_squares(residuals @ roots.mT) - regained.T


def _tied_scores(x: Tensor, means: Tensor, root: Tensor) -> Tensor:
    """Score complete rows under one matrix, which whitens each row once for all classes."""
    center, used = means.detach().mean(0), (root.diagonal() != 0).double()
    found = matrices.normal_scores((x.double() - center) @ root.T, (means - center) @ root.T, used.expand_as(means))
    return found + LOG_ROOT_2_PI * used.sum()


def moments(x: Tensor, shares: Shares, centers: Tensor, roots: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each class's weighted sum of residuals about ``centers``, and of their outer products.

    Missing values enter by their expectation under ``centers`` and ``roots``, or as 0 if there are no roots yet.
    """
    if shares.classes is None:
        return _moments(x, shares.table(), centers, roots)
    order = shares.classes.argsort(stable=True)
    counts = Shares(shares.classes, None, len(centers)).totals().long().tolist()
    found = []
    for k, rows in enumerate(order[len(order) - sum(counts) :].split(counts)):
        weights = centers.new_ones(len(rows)) if shares.weights is None else shares.weights[rows]
        own = centers[k : k + 1], None if roots is None else roots[k : k + 1]
        found.append(_moments(x.index_select(0, rows), weights[:, None], *own))
    totals, products = zip(*found, strict=True)
    return torch.cat(totals), torch.cat(products)


def _moments(
    x: Tensor, weights: Tensor, centers: Tensor, roots: Tensor | None, pulls: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Also fill ``pulls``, if given, with each row's weighted sum over the classes of P r."""
    if roots is None and (whitening := _whitening(x)):
        return cast(tuple[Tensor, Tensor], whitening.moments(x, weights, centers))
    count, width = centers.shape
    totals, products = torch.zeros_like(centers), centers.new_zeros(count, width, width)
    precisions, sweeping = None if roots is None else _precisions(roots), _sweeping(x)
    for rows, gaps in [(rows, None) for rows in _slices(x, count)] if sweeping else _blocks(x, count):
        residuals, shares = x[rows].double() - centers[:, None], weights[rows].T[..., None]
        if roots is None or precisions is None:
            residuals = residuals if gaps is None and not sweeping else residuals.masked_fill(x[rows].isnan(), 0)
        elif sweeping:
            residuals = residuals.contiguous()
            products += sweeping.fill(x[rows], centers, roots, precisions, residuals, weights[rows].contiguous())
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
        if pulls is not None and roots is not None:
            pulls[rows] = (weighted @ (roots.mT @ roots)).sum(0)
    return totals, products


def _fill(residuals: Tensor, gaps: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``(classes, rows, features)`` residuals completed, and the Cholesky factor of each row's P_mm.

    ``gaps`` are each row's missing columns, or booleans for all of them, which pad P_mm with the identity.
    """
    if gaps.dtype == torch.bool:
        residuals, eye = residuals.where(~gaps, 0), torch.ones_like(precisions[0, 0]).diag()
        factors = torch.linalg.cholesky(precisions[:, None].where(gaps[..., None] & gaps[:, None], eye))
        pulls = (residuals @ precisions).where(gaps, 0)
        return residuals - torch.cholesky_solve(pulls[..., None], factors)[..., 0], factors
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


def _sweeping(x: Tensor) -> ModuleType | None:
    """Return the module of the Triton kernel, if that suits ``x``."""
    if x.shape[1] > _WIDEST_SWEEP or kernels.choose(None, x.device) != "triton":
        return None
    from gendisc_torch.emissions import sweeping

    return sweeping


def _whitening(x: Tensor) -> ModuleType | None:
    """Return the module of the Numba kernels, if they suit ``x``. A few wide rows do not repay copying the matrices."""
    if x.shape[1] > min(WIDEST_ON_CPU, len(x) + 16) or kernels.choose(None, x.device) != "numba":
        return None
    from gendisc_torch.emissions import whitening

    return whitening


def _budget(x: Tensor, num_classes: int) -> int:
    """Return how many numbers a block may have for each class, to fit a CPU's cache or keep a GPU busy."""
    return (2**17 if x.is_cpu else 2**24) // num_classes


def _slices(x: Tensor, num_classes: int) -> list[slice]:
    size = max(_budget(x, num_classes) // x.shape[1], 256)
    return [slice(first, first + size) for first in range(0, max(len(x), 1), size)]


def _blocks(x: Tensor, num_classes: int) -> Iterator[tuple[Tensor | slice, Tensor | None]]:
    """Yield blocks of rows that miss the same number of values, and their ``(rows, missing)`` columns."""
    missing = x.isnan()
    if not missing.any():
        yield from ((rows, None) for rows in _slices(x, num_classes))
        return
    counts = missing.sum(1)
    for count in counts.unique().tolist():
        size = max(_budget(x, num_classes) // max(x.shape[1], count**2), 16)
        for rows in (counts == count).nonzero()[:, 0].split(size):
            yield rows, missing[rows].nonzero()[:, 1].view(-1, count) if count else None


def _run_moments(x: Tensor, weights: Tensor, means: Tensor, roots: Tensor, pull: bool) -> tuple[Tensor, ...]:
    pulls = means.new_empty(x.shape if pull else (0,))
    return *_moments(x, weights, means.contiguous(), roots, pulls if pull else None), pulls


def _backward(flat: Sequence[Any], _: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]) -> Gradients:
    """A marginal's gradient is the expected gradient of the complete density, so EM's statistics give it."""
    if torch.is_grad_enabled():
        return differentiate_plainly(lambda *flat: [_plain_scores(*flat[:3])], flat, gradients, needs)
    x, means, roots = flat[:3]
    totals, products, pulls = _soft_moments(x, cast(Tensor, gradients[0]), means, roots, needs[0])
    for_x = (-pulls).where(~x.isnan(), 0).to(x.dtype) if needs[0] else None
    return for_x, (roots.mT @ (roots @ totals[..., None]))[..., 0], -roots @ products


_scores = Operator(
    "correlated_scores(Tensor x, Tensor means, Tensor roots, bool tied) -> Tensor",
    run=_run_scores,
    fake=lambda x, means, *_: means.new_empty(x.shape[0], means.shape[0]),
    backward=_backward,
)
_soft_moments = Operator(
    "correlated_moments(Tensor x, Tensor weights, Tensor means, Tensor roots, bool pull) -> (Tensor, Tensor, Tensor)",
    run=_run_moments,
    fake=lambda x, _, means, roots, pull: tuple(
        map(means.new_empty, (means.shape, roots.shape, x.shape if pull else (0,)))
    ),
)
