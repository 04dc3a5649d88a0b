"""What follows from p(tags | x), for any model that scores the steps of a chain itself."""

from abc import ABC, abstractmethod
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.chain import LinearChain, Packed
from gendisc_torch.chain.inputs import step_mask, step_tags
from gendisc_torch.chain.packed import Steps, like, values_of
from gendisc_torch.chain.reductions import Reduction
from gendisc_torch.checks import IGNORE
from gendisc_torch.models.base import Model


class Tagger(Model, ABC):
    """A module that turns a padded ``(batch, time, ...)`` or ``Packed`` input into a ``LinearChain``."""

    @abstractmethod
    def chain(self, x: Steps, mask: Tensor | None) -> LinearChain[Steps]:
        """Return p(tags | x), for an ``x`` whose dropped steps hold zeros."""

    def forward(self, x: Steps, *, mask: Tensor | None = None, lengths: Tensor | None = None) -> LinearChain[Steps]:
        """Return the distribution p(tags | x).

        Args:
            x: ``(batch, time, ...)`` inputs, or ``Packed``.
            mask: ``(batch, time)``, 0 where there is no step.
            lengths: ``(batch,)``, instead of ``mask``.
        """
        return self.chain(*self._cleared(x, mask, lengths))

    def loss(
        self,
        x: Steps,
        tags: Tensor | Packed,
        *,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Return -log p(tags | x), without any penalty; see :meth:`LinearChain.loss`."""
        chain, tags = self._labelled(x, tags, mask, lengths)
        return chain.loss(tags, reduction=reduction)

    def decode(self, x: Steps, *, mask: Tensor | None = None, lengths: Tensor | None = None) -> Steps:
        """Return the ``(batch, time)`` best tags, with -100 where masked."""
        chain: LinearChain[Steps] = self(x, mask=mask, lengths=lengths)
        return chain.decode()

    def _steps(self, given: Any, name: str = "x") -> Any:
        return given if isinstance(given, Packed) else self._tensor(given, name)

    def _cleared(self, x: Steps, mask: Tensor | None, lengths: Tensor | None) -> tuple[Steps, Tensor | None]:
        """Return the inputs, with zeros in place of whatever a masked step held, and the boolean mask."""
        x = self._steps(x)
        mask = step_mask(x, self._optional(mask, "mask"), lengths)
        return x if mask is None else like(x, matrices.clear_rows(values_of(x), mask)), mask

    def _labelled(
        self, x: Steps, tags: Tensor | Packed, mask: Tensor | None, lengths: Tensor | None
    ) -> tuple[LinearChain[Steps], Tensor]:
        """Return the chain over the steps that are kept, and its tags. Calling the module lets its hooks run."""
        x = self._steps(x)
        if isinstance(x, Packed):  # which takes no mask
            cleared, labels, _ = self._drop_steps(cast(Any, x), tags, mask, lengths)
            return self(cleared), labels
        mask, labels = step_mask(x, self._optional(mask, "mask"), lengths), step_tags(x, self._steps(tags, "tags"))
        if labels.dtype != torch.bool:
            mask = labels != IGNORE if mask is None else mask & (labels != IGNORE)
        return self(x, mask=mask), labels

    def _drop_steps(
        self, x: Steps, tags: Tensor | Packed, mask: Tensor | None, lengths: Tensor | None
    ) -> tuple[Steps, Tensor, Tensor | None]:
        """Return the inputs, tags and mask, with zeros and -100 in place of whatever a dropped step held."""
        x = self._steps(x)
        kept = mask = step_mask(x, self._optional(mask, "mask"), lengths)
        labels = step_tags(x, self._steps(tags, "tags"))
        if labels.dtype != torch.bool:
            labels = labels if mask is None else labels.where(mask, IGNORE)
            kept = labels != IGNORE
        return x if kept is None else like(x, matrices.clear_rows(values_of(x), kept)), labels, mask


def require_a_move(moves: Tensor) -> None:
    """Refuse to fit a chain to data that hold no move."""
    if not moves.any():
        raise ValueError("no sequence has two steps: x is (batch, time, ...), so a single sequence is (1, time, ...)")


def step_rows(x: Tensor | Packed) -> Tensor:
    """Return the row that each step belongs to."""
    if isinstance(x, Packed):
        return torch.repeat_interleave(x.lengths)
    return torch.arange(x.shape[0], device=x.device)[:, None].expand(x.shape[:2])
