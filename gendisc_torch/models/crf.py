"""The CRF layer: learned transitions on top of any encoder's scores."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from gendisc_torch.chain import LinearChain, Packed, TagConstraints
from gendisc_torch.chain.packed import Steps, values_of
from gendisc_torch.chain.reductions import Reduction
from gendisc_torch.checks import require_shape
from gendisc_torch.kernels import BackendName
from gendisc_torch.layer import Layer


class CRF(Layer):
    """A linear-chain conditional random field (Lafferty, McCallum and Pereira, 2001).

    Args:
        num_tags: The number of tags.
        constraints: Moves to rule out, in the loss as in decoding.
        backend: "reference", "numba" or "triton". By default the device decides.

    >>> crf = CRF(3, constraints=TagConstraints.from_labels(["O", "B-PER", "I-PER"], "BIO"))
    >>> crf.decode(torch.tensor([[[0.0, 2, 3], [0, 0, 3], [3, 0, 0]]]))
    tensor([[1, 2, 0]])
    """

    def __init__(
        self, num_tags: int, *, constraints: TagConstraints | None = None, backend: BackendName | None = None
    ) -> None:
        if num_tags <= 0:
            raise ValueError(f"invalid number of tags: {num_tags}")
        if constraints is not None and constraints.num_tags != num_tags:
            raise ValueError(f"expected constraints on {num_tags} tags, got {constraints.num_tags}")
        super().__init__()
        self.num_tags, self.constraints, self.backend = num_tags, constraints, backend
        self.start_transitions = nn.Parameter(torch.empty(num_tags))
        self.end_transitions = nn.Parameter(torch.empty(num_tags))
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags))
        self.reset_parameters()
        self._bring_constraints()

    def forward(
        self,
        emissions: Steps,
        *,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        moves: Tensor | None = None,
    ) -> LinearChain[Steps]:
        """Return the distribution over tag sequences.

        Args:
            emissions: ``(batch, time, tags)`` scores, or ``Packed``.
            mask: ``(batch, time)``, 0 where there is no step.
            lengths: ``(batch,)``, instead of ``mask``.
            moves: ``(batch, time, tags, tags)``, or packed ``(steps, tags, tags)``, added to the move into each step.
        """
        shape: torch.Size = values_of(emissions).shape
        if shape[-1:] != (self.num_tags,):
            raise ValueError(f"expected emissions with {self.num_tags} tags on the last axis, got shape {tuple(shape)}")
        scores: tuple[Tensor, Tensor, Tensor] = self.transitions, self.start_transitions, self.end_transitions
        transitions, start, end = scores if self.constraints is None else self.constraints.apply(*scores)
        if moves is not None:
            require_shape(moves, "moves", (*shape, self.num_tags))
            transitions = transitions + (moves[None] if isinstance(emissions, Packed) else moves)[:, 1:]
        return LinearChain(
            emissions, transitions, start=start, end=end, mask=mask, lengths=lengths, backend=self.backend
        )

    def loss(
        self,
        emissions: Tensor | Packed,
        tags: Tensor | Packed,
        *,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Return the negative log-likelihood of ``tags``; see :meth:`LinearChain.loss`."""
        chain: LinearChain[Tensor] = self(emissions, mask=mask, lengths=lengths)
        return chain.loss(tags, reduction=reduction)

    def decode(self, emissions: Steps, *, mask: Tensor | None = None, lengths: Tensor | None = None) -> Steps:
        """Return the ``(batch, time)`` best tags, with -100 where masked."""
        chain: LinearChain[Steps] = self(emissions, mask=mask, lengths=lengths)
        return chain.decode()

    def _bring_constraints(self) -> None:
        """Copy the bans to the parameters' device now, so that no forward pass waits for that or compiles it in."""
        if self.constraints is not None:
            self.constraints.penalties(self.transitions.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._bring_constraints()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bring_constraints()

    def _initialize(self, name: str, tensor: Tensor) -> None:
        if name in ("start_transitions", "end_transitions", "transitions"):
            nn.init.uniform_(tensor, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}" + (f", constraints={self.constraints}" if self.constraints else "")
