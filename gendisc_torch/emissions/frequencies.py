"""The one estimator behind priors, transitions and discrete emissions."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from gendisc_torch.checks import refuse, require_shape
from gendisc_torch.emissions.estimates import (
    Estimate,
    Stage,
    bounded,
    given_table,
    require_alpha,
    require_possible,
    smoothing,
)
from gendisc_torch.matrices import ArrayLike


class Frequencies(Estimate):
    """Log-probabilities along the last axis, estimated as (count + alpha) / (total + size * alpha).

    With an ``alpha`` of 0 this is the maximum-likelihood estimate, and a distribution with no counts is uniform.

    Args:
        shape: The table's shape.
        alpha: Added to every count. None means 1, and 0 in a fit without labels.
        allowed: Which entries may be above zero. By default, all.
        sizes: Cuts the last axis into several distributions.
    """

    allowed: Tensor | None
    segments: Tensor | None

    def __init__(
        self, *shape: int, alpha: float | None, allowed: Tensor | None = None, sizes: Sequence[int] | None = None
    ) -> None:
        require_alpha(alpha)
        super().__init__(*shape)
        self.alpha, self.ends = alpha, list(accumulate(sizes or shape[-1:]))
        self.register_constant("allowed", allowed)
        segments = torch.repeat_interleave(torch.tensor(sizes, device="cpu")) if len(self.ends) > 1 else None
        self.register_constant("segments", segments)

    def solve(self, counts: Tensor, stage: Stage) -> None:
        """Estimate the distributions from ``counts``."""
        alpha, allowed = smoothing(self.alpha, stage), self.allowed
        counts = counts + alpha if alpha else counts
        counts = counts if allowed is None else counts * allowed
        totals = self._totals(counts)
        if alpha == 0 and not totals.all():
            counts = counts.where(totals > 0, 1 if allowed is None else allowed)
            totals = self._totals(counts)
        self.assign((counts / totals).log_())

    def give_probabilities(self, given: ArrayLike, name: str) -> None:
        """Take the user's probabilities, which may be off by rounding."""
        table = given_table(given, name, len(self.shape), low=0, high=1)
        require_shape(table, name, self.shape)
        totals = self._totals(table)
        refuse((totals - 1).abs().squeeze(-1) > 1e-3, totals.squeeze(-1), f"the sum of {name}", "it must be 1")
        self.give((table / totals).log())

    def adjusted(self, adjustment: Tensor) -> Tensor:
        logits = self.value + bounded(adjustment)
        return logits - self._totals(logits.exp()).log()

    def log_prior(self, stage: Stage) -> Tensor | float:
        """Return the log-density, less a constant, of the Dirichlet prior whose mode :meth:`solve` finds."""
        if self.frozen or not (alpha := smoothing(self.alpha, stage)):
            return 0.0
        logs: Tensor = self() if self.allowed is None else self().where(self.allowed, 0)
        return alpha * logs.flatten(-len(self.shape)).sum(-1)

    def count_parameters(self) -> int:
        entries = prod(self.shape) if self.allowed is None else int(self.allowed.sum())
        return 0 if self.frozen else entries - prod(self.shape[:-1]) * len(self.ends)

    def finite_logs(self, name: str) -> Tensor:
        """Return the table to become weights, which cannot be -inf."""
        logs: Tensor = self().detach()
        return require_possible(logs, name)

    def draw(self, distributions: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return the index along the last axis of one draw from each of the ``distributions``, numbered in order."""
        running = self().detach().exp().flatten().cumsum(0)  # over the whole table, so that one search serves all
        lasts = torch.tensor(self.ends, device=running.device) - 1
        highs = running.view(-1, self.shape[-1])[:, lasts].flatten()
        widths = highs.diff(prepend=highs.new_zeros(1))
        noise = torch.rand(distributions.shape, generator=generator, dtype=running.dtype, device=running.device)
        return torch.searchsorted(running, highs[distributions] - noise * widths[distributions]) % self.shape[-1]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, alpha={self.alpha}"

    def _totals(self, table: Tensor) -> Tensor:
        """Return the sum of the distribution that each entry belongs to."""
        segments = self.segments
        if segments is None:  # torch is slow to reduce an axis of two
            return table[..., :1] + table[..., 1:] if self.shape[-1] == 2 else table.sum(-1, keepdim=True)
        return table.new_zeros(*table.shape[:-1], len(self.ends)).index_add(-1, segments, table)[..., segments]
