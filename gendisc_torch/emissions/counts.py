"""Emissions of counts. ``x`` is ``(..., features)``, dense or sparse CSR, and may be fractional."""

import copy
from math import inf, log, pi
from typing import Self, final

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import finite
from gendisc_torch.checks import exports_onnx, may_hold, plainly_readable
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.estimates import (
    Estimate,
    Stage,
    bounded,
    given_table,
    require_alpha,
    require_possible,
    smoothing,
)
from gendisc_torch.emissions.family import Family
from gendisc_torch.emissions.feature_maps import Identity, LogLinear, Presence
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.emissions.tabulated import Tabulated
from gendisc_torch.kernels.registration import needs_plain_torch
from gendisc_torch.matrices import ArrayLike, Shares

_COUNTS = "counts are finite and not negative"
_TABULATED = 1024


@final
class Multinomial(Tabulated):
    """A bag of items for each observation: p(x | k) = prod_d theta[k, d] ** x[d].

    There is no multinomial coefficient: this is the probability of the items in one given order.
    ``sample`` takes ``total_count``, the number of items to draw, which is 1 by default.

    Args:
        num_features: The number of kinds of item.
        num_classes: The number of classes or states.
        alpha: Added to every count. None means 1, and 0 in a fit without labels.
    """

    takes_sparse, has_temporaries = True, False

    def __init__(self, num_features: int, num_classes: int, *, alpha: float | None = None) -> None:
        super().__init__(num_features, num_classes)
        self.theta = Frequencies(num_classes, num_features, alpha=alpha)

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        missing = matrices.require_range(x, inf, _COUNTS, wait=wait)
        return matrices.log_product(x, self.theta().flatten(0, -2), dtype, missing=missing)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        matrices.require_range(x, inf, _COUNTS, wait=True)
        return {"counts": matrices.totals(x, shares, x.shape[1])}

    def _sample(self, classes: Tensor, generator: torch.Generator | None, total_count: int = 1) -> Tensor:
        items = self.theta.draw(classes[:, None].expand(-1, total_count), generator)
        return self.theta.value.new_zeros(len(classes), self.theta.shape[-1]).scatter_(1, items, 1, reduce="add")


@final
class Bernoulli(Tabulated):
    """Features that are each present or absent: p(x | k) = prod_d p[k, d] ** x[d] * (1 - p[k, d]) ** (1 - x[d]).

    Args:
        num_features: The number of columns.
        num_classes: The number of classes or states.
        alpha: Added to the counts of present and of absent. None means 1, and 0 in a fit without labels.
        binarize: A value above this is present. With None, values must lie from 0 to 1.
    """

    takes_sparse = True

    def __init__(
        self, num_features: int, num_classes: int, *, alpha: float | None = None, binarize: float | None = None
    ) -> None:
        if binarize is not None and not 0 <= binarize < inf:
            raise ValueError(f"expected binarize to be None or a finite number of at least 0, got {binarize}")
        super().__init__(num_features, num_classes)
        self.theta = Frequencies(num_classes, num_features, 2, alpha=alpha)
        self.presence = None if binarize is None else Presence(num_features, binarize)

    @classmethod
    def from_probabilities(cls, probabilities: ArrayLike, *, alpha: float | None = None) -> Self:
        """Build one from the ``(classes, features)`` probabilities of being present."""
        table = given_table(probabilities, "probabilities", 2, low=0, high=1)
        emission = cls(table.shape[1], table.shape[0], alpha=alpha)._beside(table)
        emission.theta.give(torch.stack([(-table).log1p(), table.log()], -1))
        return emission

    @property
    def probabilities(self) -> Tensor:
        """``(classes, features)`` probabilities of being present."""
        probabilities: Tensor = self.theta()[..., 1].exp()
        return probabilities

    def log_linear(self) -> LogLinear:
        absent, present = self.theta.finite_logs("probabilities of absence and presence").unbind(-1)
        return LogLinear(copy.deepcopy(self.presence), present - absent, absent.sum(1))

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        """Score a row of zeros, then correct it for each stored entry."""
        (x, gaps), (absent, present) = _split(*self._presence(x, wait)), self.theta().flatten(0, -3).unbind(-1)
        certain, absent = absent == -inf, finite(absent)
        scores = matrices.log_product(x, present - absent, torch.float64, missing=False) + _observed_sum(gaps, absent)
        if may_hold(certain):
            found = matrices.log_product(x, needed := certain.double(), torch.float64, missing=False, finite=True)
            scores = scores.masked_fill(found < _observed_sum(gaps, needed), -inf)
        return scores.to(dtype)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        x, missing = self._presence(x, True)
        seen, present = _seen_and_totals(x, shares, missing)
        return {"counts": torch.stack([(seen - present).clamp_(min=0), present], -1)}

    def _sample(self, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.bernoulli(self.probabilities[classes], generator=generator)

    def _presence(self, x: Tensor, wait: bool) -> tuple[Tensor, bool]:
        """Return the checked values, and whether any may be missing."""
        if self.presence is None:
            return x, matrices.require_range(x, 1, "values lie from 0 to 1 unless binarize is set", wait=wait)
        missing = matrices.require_range(x, inf, _COUNTS, wait=wait)
        return self.presence(x, missing), missing


class _LogRates(Estimate):
    def adjusted(self, adjustment: Tensor) -> Tensor:
        return self.value + bounded(adjustment)


@final
class Poisson(Family):
    """Independent numbers of events: p(x | k) = prod_d rate[k, d] ** x[d] * exp(-rate[k, d]) / x[d]!.

    Args:
        num_features: The number of columns.
        num_classes: The number of classes or states.
        alpha: Events added to each class and column, over the time they take at the column's overall rate.
            None means 1, and 0 in a fit without labels.
    """

    takes_sparse = True

    def __init__(self, num_features: int, num_classes: int, *, alpha: float | None = None) -> None:
        require_alpha(alpha)
        super().__init__(num_features, num_classes)
        self.log_rates, self.alpha = _LogRates(num_classes, num_features), alpha

    @classmethod
    def from_rates(cls, rates: ArrayLike, *, alpha: float | None = None) -> Self:
        """Build one from ``(classes, features)`` rates."""
        table = given_table(rates, "rates", 2, low=0)
        emission = cls(table.shape[1], table.shape[0], alpha=alpha)._beside(table)
        emission.log_rates.give(table.log())
        return emission

    @property
    def rates(self) -> Tensor:
        """``(classes, features)`` mean counts."""
        rates: Tensor = self.log_rates().exp()
        return rates

    def solve(self, statistics: Statistics, stage: Stage) -> None:
        alpha, events, seen = smoothing(self.alpha, stage), statistics["events"], statistics["seen"]
        if alpha or not seen.all():
            overall = _overall_rates(statistics)
            events, seen = events + alpha, seen + alpha / overall
            events, seen = events.where(seen > 0, overall), seen.where(seen > 0, 1)
        self.log_rates.assign((events / seen).log_())

    def log_prior(self, statistics: Statistics, stage: Stage) -> Tensor | float:
        if self.log_rates.frozen or not (alpha := smoothing(self.alpha, stage)):
            return 0.0
        log_density: Tensor = self.log_rates() - self.rates / _overall_rates(statistics)
        return alpha * log_density.sum((-2, -1))

    def count_parameters(self) -> int:
        return 0 if self.log_rates.frozen else self.log_rates.value.numel()

    def coordinates(self, x: Tensor) -> Tensor | None:
        return None if matrices.is_sparse(x) else self._rows(x)[0].double().sqrt()  # a root varies alike at any rate

    def log_linear(self) -> LogLinear:
        weight = require_possible(self.log_rates().detach(), "rates")
        return LogLinear(Identity(weight.shape[1]), weight, -weight.exp().sum(1))

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        """Work in float64, since with large counts the three terms all but cancel."""
        x, gaps = _split(x, matrices.require_range(x, inf, _COUNTS, wait=wait))
        x = x if matrices.is_sparse(x) else x.double()
        log_rates, factorials = self.log_rates().flatten(0, -2), _log_factorial(matrices.entries(x).double())
        scores = matrices.log_product(x, log_rates, torch.float64, missing=False)
        if matrices.is_sparse(x):
            ones = log_rates.new_ones(1, x.shape[1])
            constant = matrices.log_product(matrices.with_entries(x, factorials), ones, torch.float64)
        else:
            constant = factorials.sum(1, keepdim=True)
        return (scores - _observed_sum(gaps, log_rates.exp()) - constant).to(dtype)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        seen, events = _seen_and_totals(x, shares, matrices.require_range(x, inf, _COUNTS, wait=True))
        return {"seen": seen, "events": events}

    def _sample(self, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.poisson(self.rates[classes], generator)


def _overall_rates(statistics: Statistics) -> Tensor:
    """Return each column's rate over all classes, with one more event so that it is positive."""
    events, seen = (statistics[name].sum(-2, keepdim=True) for name in ("events", "seen"))
    return (events + 1) / seen.where(seen > 0, 1)


def _log_factorial(counts: Tensor) -> Tensor:
    if (
        plainly_readable(counts)
        and counts.numel() > 4 * _TABULATED
        and not (counts.requires_grad or needs_plain_torch())
    ):
        whole = counts.clamp(max=_TABULATED - 1).long()
        if torch.equal(whole.double(), counts):  # looking up is several times as quick
            return torch.arange(1, _TABULATED + 1, dtype=counts.dtype, device=counts.device).lgamma().take(whole)
    if not exports_onnx():
        return (counts + 1).lgamma()
    # ONNX has no lgamma. Stirling's series at 16 and above is exact to 1e-11.
    z, terms = counts + 16, counts.new_tensor([log(2 * pi) / 2, 1 / 12, -1 / 360, 1 / 1260])
    series = (z - 0.5) * z.log() - z + terms[0] + (terms[1] + (terms[2] + terms[3] / (z * z)) / (z * z)) / z
    return series - (counts[..., None] + torch.arange(1, 16, device=counts.device)).log().sum(-1)


def _split(x: Tensor, missing: bool) -> tuple[Tensor, Tensor | None]:
    """Return ``x`` with 0 for NaN, and a matrix with 1 in those places. If nothing is ``missing``, that is None."""
    if not missing:
        return x, None
    values = matrices.entries(x)
    unknown = values.isnan()
    return matrices.with_entries(x, values.masked_fill(unknown, 0)), matrices.with_entries(x, unknown.double())


def _observed_sum(gaps: Tensor | None, table: Tensor) -> Tensor:
    """Sum each class's row of a finite ``table`` over the columns that each row does not miss."""
    if gaps is None:
        return table.sum(1)
    return table.sum(1) - matrices.log_product(gaps, table, table.dtype, missing=False, finite=True)


def _seen_and_totals(x: Tensor, shares: Shares, missing: bool) -> tuple[Tensor, Tensor]:
    """Return, for each class and column, the weight of the values that are not missing, and their sum."""
    if not matrices.is_sparse(x):
        seen, totals, _ = matrices.moments(x, shares).unbind()
        return seen, totals
    totals, weights = matrices.totals(x, shares, x.shape[1]), shares.totals()[:, None]
    if (gaps := _split(x, missing)[1]) is None:
        return weights.expand_as(totals), totals
    seen = weights - matrices.totals(gaps, shares, x.shape[1])
    return seen.where(seen > 1e-12 * weights, 0), totals  # what is left below that is rounding
