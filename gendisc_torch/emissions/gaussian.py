"""The emission of real values."""

import math
from typing import Literal, Self, final

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.checks import as_dtype, detached, plainly_readable, refuse, require, require_shape
from gendisc_torch.emissions import correlated
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.covariances import Diagonal, Full, Spread
from gendisc_torch.emissions.estimates import Estimate, Stage, given_table
from gendisc_torch.emissions.family import Family
from gendisc_torch.emissions.feature_maps import LogLinear, Quadratic
from gendisc_torch.matrices import ArrayLike, Shares

CovarianceKind = Literal["spherical", "diag", "full"]

_FINITE = "values are finite, or NaN if missing"


@final
class Gaussian(Family):
    """A normal distribution over ``(..., features)`` for each class.

    A column that is constant in all the training data says nothing about the class, and is left out of the density.

    Args:
        num_features: The number of columns.
        num_classes: The number of classes or states.
        covariance: One variance for all columns, one for each, or a full matrix.
        tied: Whether the classes share their covariance.
        variance_floor: The least variance, as a share of the column's pooled variance within classes.
            0 gives the maximum-likelihood estimate wherever that exists.
    """

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        covariance: CovarianceKind = "diag",
        tied: bool = False,
        variance_floor: float = 1e-4,
    ) -> None:
        if covariance not in ("spherical", "diag", "full"):
            raise ValueError(f"expected covariance to be spherical, diag or full, got {covariance!r}")
        if not 0 <= variance_floor <= 1:
            raise ValueError(f"expected a variance_floor from 0 to 1, got {variance_floor}")
        super().__init__(num_features, num_classes)
        self.kind, self.tied, self.variance_floor = covariance, tied, variance_floor
        self.mean, count = Estimate(num_classes, num_features), 1 if tied else num_classes
        self.covariance = (
            Full(count, num_features, num_features)
            if covariance == "full"
            else Diagonal(count, num_features if covariance == "diag" else 1)
        )

    @property
    def has_temporaries(self) -> bool:  # type: ignore[override]
        return self.kind == "full" and self.tied and self.mean.shape[-1] > correlated.WIDEST_ON_CPU

    @classmethod
    def from_moments(cls, means: ArrayLike, covariances: ArrayLike, *, tied: bool = False, **options: float) -> Self:
        """Build one from ``(classes, features)`` means, and covariances shaped as :attr:`covariances` gives them."""
        centers = given_table(means, "means", 2)
        spreads = given_table(covariances, "covariances", *((0, 1, 2) if tied else (1, 2, 3))).to(centers.device)
        (count, width), rank = centers.shape, spreads.dim() - (not tied)
        require_shape(spreads, "covariances", (count,) * (not tied) + (width,) * rank)
        kinds: list[CovarianceKind] = ["spherical", "diag", "full"]
        emission = cls(width, count, covariance=kinds[rank], tied=tied, **options)._beside(centers)
        emission.mean.give(centers)
        emission.covariance.give_covariances(spreads)
        return emission

    @property
    def means(self) -> Tensor:
        """``(classes, features)``."""
        means: Tensor = self.mean().clone()
        return means

    @property
    def covariances(self) -> Tensor:
        """``(classes,)``, ``(classes, features)`` or ``(classes, features, features)``; tied, less the first axis."""
        covariances = self.covariance.covariances()
        covariances = covariances[:, 0] if self.kind == "spherical" else covariances
        return covariances[0] if self.tied else covariances

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        """Combine centred sums as Chan, Golub and LeVeque (1979) do."""
        weight, gap = first["weight"] + second["weight"], second["mean"] - first["mean"]
        share = (second["weight"] / weight).where(weight > 0, 0)
        between = self._outer(gap * (first["weight"] * share).sqrt())
        mean = first["mean"].lerp(second["mean"], share)
        return {"weight": weight, "mean": mean, "scatter": first["scatter"] + second["scatter"] + between}

    def solve(self, statistics: Statistics, stage: Stage) -> None:
        weight, mean, scatter = statistics["weight"], statistics["mean"], statistics["scatter"]
        if self.mean.frozen:
            mean, scatter = self.mean(), scatter + self._outer((mean - self.mean()) * weight.sqrt())
        total = weight.sum(-2, keepdim=True).clamp(min=1e-300)
        center = (weight * mean).sum(-2, keepdim=True) / total
        within = (scatter.diagonal(0, -2, -1) if self.kind == "full" else scatter).sum(-2, keepdim=True) / total
        overall = within + (weight * (mean - center).square()).sum(-2, keepdim=True) / total
        if not self.covariance.frozen:
            spread = Spread(within, overall.where(overall > (1e-14 * center).square(), 0))  # less is rounding
            in_em = stage in ("labelled", "unlabelled") and self.covariance.fitted
            self.covariance.solve(scatter, weight, spread, self.variance_floor, in_em=in_em)
        self.mean.assign(mean.where(weight > 0, center))

    def count_parameters(self) -> int:
        means = 0 if self.mean.frozen else self.mean.value.numel()
        return means + (0 if self.covariance.frozen else self.covariance.count_parameters())

    def coordinates(self, x: Tensor) -> Tensor:
        return self._rows(x)[0]

    def needs_em(self, x: Tensor) -> bool:
        return self.kind == "full" and bool(x.isnan().any())

    def log_linear(self) -> LogLinear:
        """Expand -(z - m)' P (z - m) / 2 in standardised z. Tied, its quadratic term is the same for all classes."""
        means, roots = (table.detach() for table in self._parameters_by_class())
        width, full = means.shape[1], self.kind == "full"
        features = Quadratic(width, "none" if self.tied else self.kind).to(means.device)
        variances = self.covariance.covariances().detach()
        variances = (variances.diagonal(0, 1, 2) if full else variances).mean(0) + means.var(0, correction=0)
        variances = variances.mean().expand(width) if self.kind == "spherical" else variances
        # Any values would do. These two survive a cast to float32.
        features.center, features.scale = (
            own.float().double() for own in (means.mean(0), variances.where(variances > 0, 1).sqrt())
        )
        centers, diagonal = (means - features.center) / features.scale, roots.diagonal(0, 1, 2) if full else roots
        if full:
            precisions = (roots * features.scale).mT @ (roots * features.scale)
            first, second = torch.triu_indices(width, width, device=means.device).unbind()
            linear = (precisions @ centers[..., None])[..., 0]
            squares = precisions[:, first, second] * (1 + (first != second))
        else:
            squares = (roots * features.scale).square()
            linear = squares * centers
        weight = torch.cat([linear, -squares[:, : features.num_features - width] / 2], 1)
        return LogLinear(features, weight, (diagonal.where(diagonal != 0, 1).log() - linear * centers / 2).sum(1))

    def extra_repr(self) -> str:
        return f"covariance={self.kind!r}, tied={self.tied}, variance_floor={self.variance_floor}"

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        means, roots = self._parameters_by_class()
        if self.kind != "full":  # float32 would round large integers
            scores = matrices.normal_scores(
                as_dtype(x, dtype if x.is_floating_point() else torch.float64), means, roots
            )
        else:
            scores = correlated.scores(x, means, roots, self.tied and len(means) == self.num_classes)
        # An infinite value spoils its scores, which are fewer to search. On CUDA it is left at that.
        if not (wait or plainly_readable(scores)) or math.isfinite(detached(scores).sum()):
            return as_dtype(scores, dtype)
        require(~x.isinf(), x, "x", _FINITE, wait=wait)
        return as_dtype(scores, dtype)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        weight, mean, scatter = matrices.centred_moments(x, shares)
        if self.kind == "full":
            roots = None
            if self.mean.fitted and self.covariance.fitted and self.needs_em(x):
                mean, roots = (table.detach() for table in self._parameters_by_class())
                weight = shares.totals()[:, None].expand_as(mean)
            totals, products = correlated.moments(x, shares, mean, roots)
            offset = (totals / weight).where(weight > 0, 0)
            mean, scatter = mean + offset, products - self._outer(offset * weight.sqrt())
        if not math.isfinite(scatter.sum()):
            refuse(x.isinf(), x, "x", _FINITE)
            refuse(x.abs() > 1e140, x, "x", "its square is too large to sum")
        return {"weight": weight, "mean": mean, "scatter": scatter}

    def _sample(self, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        means: Tensor = self.mean()[classes]
        noise = torch.randn(means.shape, generator=generator, dtype=means.dtype, device=means.device)
        owners = classes * (not self.tied)
        if not isinstance(self.covariance, Full):
            return means + noise * self.covariance.covariances().sqrt()[owners]
        for k, factor in enumerate(self.covariance.factors()):
            means[owners == k] += noise[owners == k] @ factor.T
        return means

    def _outer(self, residuals: Tensor) -> Tensor:
        return residuals[..., None] * residuals[..., None, :] if self.kind == "full" else residuals.square()

    def _parameters_by_class(self) -> tuple[Tensor, Tensor]:
        """Return a mean and a root for each class, of each restart in turn."""
        means, roots = self.mean(), self.covariance()
        if means.dim() == 2 and roots.shape[:2] == means.shape:
            return means, roots
        if self.kind == "full":
            return means.flatten(0, -2), roots.expand(*means.shape, -1).flatten(0, -3)
        return means.flatten(0, -2), roots.expand_as(means).flatten(0, -2)
