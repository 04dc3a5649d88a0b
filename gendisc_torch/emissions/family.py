"""What the built-in emissions share: they work on rows, check them, and count hard labels as such."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import working_dtype
from gendisc_torch.checks import (
    BadValue,
    as_integers,
    readable,
    refuse,
    require_device,
    require_labels,
    require_weights,
)
from gendisc_torch.emissions.base import Emission, Statistics
from gendisc_torch.kernels import cpu_threads
from gendisc_torch.kernels.registration import needs_grad, needs_plain_torch
from gendisc_torch.matrices import Shares

_BLOCK = 2**17


class Family(Emission):
    """An emission whose observations are ``(..., num_features)``, or single numbers if that is None."""

    precision: Tensor
    takes_sparse = False
    has_temporaries = True  # whether scoring makes tensors of the size of x

    def __init__(self, num_features: int | None, num_classes: int) -> None:
        super().__init__(num_classes)
        self.num_features = num_features
        self.register_buffer("precision", torch.empty(0), persistent=False)  # follows casts, as the tables do not

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return () if self.num_features is None else (self.num_features,)

    def forward(self, x: Tensor) -> Tensor:
        rows, batch = self._rows(x)
        scores = self._checked_scores(rows, batch, working_dtype(x.dtype, self.precision.dtype), False)
        return scores if len(batch) == 1 else scores.reshape(*batch, self.num_classes)

    def fitting_scores(self, x: Tensor) -> Tensor:
        return self._checked_scores(*self._rows(x), torch.float64, True)

    def statistics(self, x: Tensor, weights: Tensor, *, sample_weight: Tensor | None = None) -> Statistics:
        """Check ``x`` and count it.

        Args:
            x: The observations.
            weights: ``(..., classes)`` soft labels, or ``(...)`` integer ones where -100 drops an observation.
            sample_weight: ``(...)`` further weights.
        """
        batch, scale = self._rows(x)[1], None
        if sample_weight is not None:
            scale = require_weights(sample_weight, "sample_weight", batch).flatten()
        if weights.shape == batch:
            require_labels(as_integers(weights, "labels"), self.num_classes, "labels", wait=True)
            shares = Shares(weights.long().flatten(), scale, self.num_classes)
        else:
            table = require_weights(weights, "weights", (*batch, self.num_classes)).view(-1, self.num_classes)
            shares = Shares(None, table if scale is None else table * scale[:, None], self.num_classes)
        if not (used := shares.used()).all():  # an observation that does not count may hold anything
            x = matrices.clear_rows(x, used.view(batch))
        return self.tally(x, shares)

    def tally(self, x: Tensor, shares: Shares) -> Statistics:
        rows, batch = self._rows(x.detach() if x.requires_grad else x)
        if rows.shape[0] != shares.num_rows:
            raise ValueError(f"expected {shares.num_rows} observations, got x of shape {tuple(x.shape)}")
        try:
            return self._statistics(rows, shares)
        except BadValue as error:
            raise matrices.located(error, batch, self.num_features) from None

    def update(self, statistics: Statistics) -> None:
        self.solve(statistics, "count")

    def sample(self, classes: Tensor, *, generator: torch.Generator | None = None, **options: Any) -> Tensor:
        classes = as_integers(classes, "classes")
        refuse((classes < 0) | (classes >= self.num_classes), classes, "classes", f"there are {self.num_classes}")
        with torch.no_grad():
            rows = self._sample(classes.flatten(), generator, **options)
        rows = rows.to(working_dtype(self.precision.dtype)) if rows.is_floating_point() else rows
        return rows.reshape((*classes.shape, *self.event_shape))

    def can_stack(self) -> bool:
        return True

    @abstractmethod
    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        """Score ``(rows, features)``. With stacked restarts, each one's classes follow the last one's."""

    @abstractmethod
    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        """Check and count ``(rows, features)``, into tensors whose first axis is the classes."""

    @abstractmethod
    def _sample(self, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw ``(rows, features)``."""

    def _checked_scores(self, x: Tensor, batch: Sequence[int], dtype: torch.dtype, wait: bool) -> Tensor:
        first = 0
        try:
            if (size := self._block_size(x)) is None:
                return self._scores(x, dtype, wait=wait)
            blocks = []
            for first in range(0, len(x), size):
                blocks.append(self._scores(x[first : first + size], dtype, wait=wait))
            return torch.cat(blocks)
        except BadValue as error:
            error = error.moved(lambda place: [first + place[0], *place[1:]])
            raise matrices.located(error, batch, self.num_features) from None

    def _block_size(self, x: Tensor) -> int | None:
        """Return how many rows to score at once on the CPU, so that temporaries stay in its cache. None means all."""
        if not (self.has_temporaries and readable(x) and x.numel() > 4 * _BLOCK) or matrices.is_sparse(x):
            return None
        if needs_plain_torch() or needs_grad(x, *self.parameters()):
            return None
        entries = max(_BLOCK * cpu_threads(), 8 * sum(table.value.numel() for table in self.estimates()))
        return max(1, entries // x.shape[1])

    def _rows(self, x: Tensor) -> tuple[Tensor, Sequence[int]]:
        rows, batch = matrices.as_rows(x, self.num_features)
        require_device(x, "x", self.precision.device)
        if not self.takes_sparse and matrices.is_sparse(x):
            raise TypeError(f"{type(self).__name__} takes dense x, in which NaN is missing and 0 is a value")
        return rows, batch
