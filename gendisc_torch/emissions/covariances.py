"""Covariances, held as the root of their inverse: the scale or matrix that whitens x - mean.

A root of 0 leaves its column out of the density. That is what becomes of a column that never varied.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.checks import plainly_readable, refuse
from gendisc_torch.emissions.estimates import Estimate, bounded


class Spread(NamedTuple):
    """Each column's ``(..., 1, features)`` variances over all the data."""

    within: Tensor  # about each class's own mean
    overall: Tensor  # about the common mean, and 0 if the column is constant

    def floor(self, share: float) -> Tensor:
        """Return the least variance of a class. Only if no class varies does the distance between them count."""
        return max(share, 1e-12) * self.within.where(self.within > 1e-20 * self.overall, 1e-5 * self.overall)


class Covariance(Estimate, ABC):
    """The covariance of each class, or one for all if the first axis has a size of 1."""

    @abstractmethod
    def solve(self, scatter: Tensor, weight: Tensor, spread: Spread, share: float, *, in_em: bool) -> None:
        """Maximise the likelihood over covariances no smaller than ``spread.floor(share)``.

        ``in_em``, the floor gives way to the present covariance. Were it to push that up, the likelihood could fall.
        """

    @abstractmethod
    def give_covariances(self, covariances: Tensor) -> None: ...

    @abstractmethod
    def covariances(self) -> Tensor: ...

    @abstractmethod
    def count_parameters(self) -> int: ...


class Diagonal(Covariance):
    """``(classes or 1, features or 1)`` reciprocals of standard deviations."""

    def solve(self, scatter: Tensor, weight: Tensor, spread: Spread, share: float, *, in_em: bool) -> None:
        if shared := [axis for axis in (-2, -1) if self.shape[axis] < scatter.shape[axis]]:
            scatter, weight = scatter.sum(shared, keepdim=True), weight.sum(shared, keepdim=True)
        if -1 in shared:
            spread = Spread(*(variances.mean(-1, keepdim=True) for variances in spread))
        highest = spread.floor(share).rsqrt()
        roots = (scatter / weight).where(weight > 0, spread.overall).rsqrt()
        self.assign(roots.minimum(highest.maximum(self()) if in_em else highest).where(spread.overall > 0, 0))

    def give_covariances(self, covariances: Tensor) -> None:
        refuse(covariances <= 0, covariances, "covariances", "variances are positive")
        self.give(covariances.rsqrt().reshape(self.shape))

    def covariances(self) -> Tensor:
        roots: Tensor = self()
        return roots.where(roots != 0, torch.inf) ** -2

    def adjusted(self, adjustment: Tensor) -> Tensor:
        return self.value * bounded(adjustment).exp()

    def count_parameters(self) -> int:
        return int((self() != 0).sum())


class Full(Covariance):
    """``(classes or 1, features, features)`` inverses of the covariances' Cholesky factors."""

    def solve(self, scatter: Tensor, weight: Tensor, spread: Spread, share: float, *, in_em: bool) -> None:
        if self.shape[0] < scatter.shape[-3]:
            scatter, weight = scatter.sum(-3, keepdim=True), weight.sum(-2, keepdim=True)
        varies, eye = spread.overall > 0, _eye(scatter)
        unit = spread.floor(share).where(varies, 1).sqrt()  # in these units the floor is the identity
        seen = varies & (weight > 0)
        scale = (weight.rsqrt() / unit).where(seen, 0)
        unseen = (spread.overall / unit.square()).where(varies, 2).where(~seen, 0)
        matrix = scatter * scale[..., None] * scale[..., None, :] + unseen.diag_embed()
        if not _is_positive(matrix - eye):
            values, vectors = torch.linalg.eigh(matrix)
            least = torch.ones_like(values[..., :1])
            if in_em:
                least = torch.linalg.matrix_norm(self() * unit[..., None, :], 2)[..., None].clamp(min=1) ** -2
            matrix = (vectors * values.maximum(least).maximum(1e-14 * values[..., -1:])[..., None, :]) @ vectors.mT
        roots = _inverse(_cholesky(matrix)) / unit[..., None, :]
        self.assign(roots.where(varies[..., None] & varies[..., None, :], 0))

    def give_covariances(self, covariances: Tensor) -> None:
        covariances = covariances.reshape(self.shape)
        factors, failed = torch.linalg.cholesky_ex(covariances)
        scales = covariances.diagonal(0, 1, 2).abs().sqrt()
        lopsided = (covariances - covariances.mT).abs() > 1e-5 * scales[..., None] * scales[..., None, :]
        if (bad := (failed != 0) | lopsided.flatten(1).any(1)).any():
            raise ValueError(f"covariance matrix {int(bad.nonzero()[0])} is not symmetric and positive definite")
        self.give(_inverse(factors))

    def factors(self) -> Tensor:
        """Return the Cholesky factors."""
        roots: Tensor = self()
        left_out = (roots.diagonal(0, -2, -1) == 0).double().diag_embed()
        return _inverse(roots + left_out) - left_out

    def covariances(self) -> Tensor:
        factors = self.factors()
        return factors @ factors.mT

    def adjusted(self, adjustment: Tensor) -> Tensor:
        mixing = adjustment.tril(-1) + bounded(adjustment.diagonal(0, -2, -1)).exp().diag_embed()
        return (mixing @ self.value).where(self.value.diagonal(0, -2, -1)[..., None] != 0, 0)

    def count_parameters(self) -> int:
        sizes = (self().diagonal(0, -2, -1) != 0).sum(-1)
        return int((sizes * (sizes + 1) // 2).sum())


def _eye(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _cholesky(matrices: Tensor) -> Tensor:
    """Leave small ones to NumPy. torch wakes its threads for each, which takes milliseconds on a busy machine."""
    if plainly_readable(matrices) and matrices.shape[-1] <= 32 and not matrices.requires_grad:
        return torch.from_numpy(np.linalg.cholesky(matrices.numpy()))
    factors: Tensor = torch.linalg.cholesky(matrices)
    return factors


def _is_positive(matrices: Tensor) -> bool:
    try:
        _cholesky(matrices)
    except (np.linalg.LinAlgError, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return False
    return True


def _inverse(lower: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.solve_triangular(lower, _eye(lower), upper=False)
    return inverse
