"""What a backend is given, and the loops it supplies.

``steps`` stands for the axes ``(batch, time)`` of a padded batch, or the one axis of a packed batch.
Kernels see both as a flat array in which a row is an offset and a length.
"""

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from gendisc_torch.checks import IGNORE
from gendisc_torch.kernels import allocate

FIRST = -1
"""In ``Messages.previous``: the step is the first that its row keeps."""

DROPPED = -2
"""In ``Messages.previous``: the step is masked, or labelled ``IGNORE``."""

BY_OFFSET = -1
"""As ``Scores.matrices_per_row``: packed rows have a matrix for each step, so a row's begin at its offset."""

MOST_STEPS = 2_000_000_000
"""In one row, whose times are int32. Offsets into the batch are int64."""

CEILING = 16.0
"""A cap on shifted scores, whose maximum is 0 but for rounding. Only scores beyond 1e8 reach it."""

Counts = Literal["none", "total", "row", "step"]


@functools.cache
def underflow_floor(dtype: torch.dtype) -> float:
    """Return the least sum of probabilities that is trusted; a smaller one is redone in log space.

    A term that underflows is below the least normal number, so above this floor the loss is under
    1e-12 of the sum for each term, and the reciprocal leaves 1e13 of room for weights before overflow.
    """
    return float(torch.finfo(dtype).tiny ** (2 / 3))


class Scores(NamedTuple):
    """A batch of chains. The tensors are contiguous, and the scores all float32 or all float64."""

    emissions: Tensor  # (*steps, tags)
    transitions: Tensor  # (tags, tags), (batch, tags, tags), (batch or 1, time - 1, tags, tags) or (1, steps - 1, ...)
    start: Tensor  # (tags,) or (batch, tags)
    end: Tensor  # likewise
    mask: Tensor | None  # steps, boolean
    offsets: Tensor | None  # (batch + 1,) where each packed row begins; None if padded

    @property
    def num_rows(self) -> int:
        return self.emissions.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def num_tags(self) -> int:
        return self.emissions.shape[-1]

    @property
    def steps(self) -> torch.Size:
        return self.emissions.shape[:-1]

    @property
    def mean_length(self) -> int:
        return self.emissions.numel() // max(self.num_rows * self.num_tags, 1)

    @property
    def per_step(self) -> bool:
        return self.transitions.dim() == 4

    @property
    def matrices_per_row(self) -> int:
        """How many transition matrices lie between one row's and the next's: 0 if rows share them."""
        if self.per_step and self.offsets is not None:
            return BY_OFFSET
        if self.transitions.dim() == 2 or self.transitions.shape[0] == 1:
            return 0
        return self.transitions.shape[1] if self.per_step else 1

    @property
    def owners(self) -> Tensor:
        """The row of each packed step."""
        assert self.offsets is not None
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.steps[0])

    def rescored(self, scores: Iterable[Tensor]) -> "Scores":
        """Return the same steps with other emissions, transitions, start and end scores."""
        emissions, transitions, start, end = scores
        return Scores(emissions, transitions, start, end, self.mask, self.offsets)

    def by_step(self) -> "Scores":
        """Return the same chains, with transitions for each step of each row."""
        moves = self.transitions
        if moves.dim() == 3:
            moves = moves[:, None] if self.offsets is None else moves[self.owners[1:]]
        return self._replace(transitions=moves.expand(self.counts_shape("step")).contiguous())

    def counts_shape(self, counts: Counts) -> tuple[int, ...]:
        """Return the shape of the table that ``Backend.expect`` gives."""
        if counts == "none":
            return (0,)
        if counts == "step":
            rows = self.num_rows if self.offsets is None else 1
            return rows, cast(int, torch.sym_max(self.steps[-1] - 1, 0)), self.num_tags, self.num_tags
        table = (self.num_tags + 2, self.num_tags)
        return (self.num_rows, *table) if counts == "row" else table

    def kept(self, tags: Tensor | None = None) -> Tensor:
        """Return which steps exist: those neither masked nor labelled ``IGNORE``."""
        mask = self.emissions.new_ones(self.steps, dtype=torch.bool) if self.mask is None else self.mask
        return mask if tags is None else mask & (tags != IGNORE)


class Messages(NamedTuple):
    """The result of a scan. At a dropped step only ``previous`` is meaningful."""

    value: Tensor  # (batch,) float64: the log partition or best score, less the tags' score if tags are given
    lattice: Tensor  # (1 or 2, *steps, tags): `filtered`, and `future` if both directions ran
    shift: Tensor  # steps: what was taken off alpha here
    previous: Tensor  # steps, int32: the time of the kept step before, or FIRST, or DROPPED
    last: Tensor  # (batch,) int32: the time of the last kept step, or -1

    @property
    def filtered(self) -> Tensor:
        """Log alpha, this step's emission included, shifted to a maximum of 0."""
        return self.lattice[0]

    @property
    def future(self) -> Tensor:
        """Log beta, up to a constant for each step."""
        return self.lattice[1]

    @classmethod
    def empty(cls, scores: Scores, both: bool) -> "Messages":
        """Allocate what a scan of ``scores`` fills."""
        new, rows = scores.emissions.new_empty, scores.num_rows
        *steps, num_tags = scores.emissions.shape
        if isinstance(longest := steps[-1], int) and longest > MOST_STEPS:
            longest = longest if scores.offsets is None else int(scores.offsets.diff().max())
            if longest > MOST_STEPS:
                raise ValueError(f"expected rows of at most {MOST_STEPS} steps, got {longest}")
        return cls(
            new(rows, dtype=torch.float64),
            allocate(scores.emissions, 1 + both, *steps, num_tags),
            new(*steps),
            new(*steps, dtype=torch.int32),
            new(rows, dtype=torch.int32),
        )


class Direction(NamedTuple):
    """A change to the scores, in their shapes. The last three are None together. It gives each path a sum, V."""

    emissions: Tensor
    transitions: Tensor | None
    start: Tensor | None
    end: Tensor | None


class Slopes(NamedTuple):
    """The derivatives of ``Messages`` along a ``Direction``. Where a tag has no mass, they may hold anything."""

    value: Tensor  # the expectation of V
    lattice: Tensor  # that of V's past, and of its future, given the tag; each less a constant for the step
    shift: Tensor  # what was taken off the former here

    @classmethod
    def empty(cls, messages: Messages) -> "Slopes":
        return cls(*(allocate(part, *part.shape) for part in messages[:3]))


class Transfers(NamedTuple):
    """Rows as the steps of a shorter chain. Each gives two: its first kept tag, and its last.

    They are float64, since the sums from two first tags may differ by thousands of nats, and the lesser still matter.
    """

    transitions: Tensor  # (2 * batch, tags, tags): those into its first kept step, then the sums over its paths
    mask: Tensor  # (2 * batch,): whether it keeps a step

    @classmethod
    def empty(cls, scores: Scores) -> "Transfers":
        new, steps, num_tags = scores.emissions.new_empty, 2 * scores.num_rows, scores.num_tags
        return cls(new(steps, num_tags, num_tags, dtype=torch.float64), new(steps, dtype=torch.bool))


class Backend(Protocol):
    """A module with these functions. ``reference`` defines their results; for slopes, through autograd."""

    def scan(self, scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
        """Run the forward recursion, and the backward one if ``both``; max-product if ``maximum``.

        With ``tags``, the value is their negative log-probability: +inf if they are impossible, and
        NaN if one is out of range. A NaN or +inf among the scores that are used gives NaN too.
        """

    def tangent_scan(
        self, scores: Scores, tags: Tensor | None, both: bool, direction: Direction
    ) -> tuple[Messages, Slopes]:
        """Run a sum-product scan together with its derivative, in the expectation semiring (Li and Eisner, 2009)."""

    def count_chunks(self, scores: Scores) -> int:
        """Return into how many chunks each row is best cut, judging by the shapes alone."""

    def transfer(self, scores: Scores, maximum: bool) -> Transfers:
        """Run the forward recursion of each packed row from each first tag, without start or end scores."""

    def expect(
        self,
        scores: Scores,
        messages: Messages,
        tags: Tensor | None,
        weights: Tensor | None,
        counts: Counts,
        tangent: tuple[Direction, Slopes] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient of ``weights @ messages.value``: expected less observed counts.

        The first tensor is for the emissions. The second is ``(tags + 2, tags)``: the moves, then a
        row of starts and one of ends. It has a leading batch axis if ``counts`` is "row", and is empty
        if "none". "total" needs shared transitions, and "row" shared or per-row ones. For "step" it
        holds the moves alone, into each step but the first; packed rows then count as one.

        With ``tangent`` and no ``tags``, return the derivatives of both along its direction.
        """

    def trace(self, scores: Scores, messages: Messages, noise: Tensor | None, ends: Tensor | None = None) -> Tensor:
        """Walk back along a scan, returning ``(n, *steps)`` paths with ``IGNORE`` where there is no tag.

        With ``(n, *steps)`` uniform ``noise`` the paths are samples. Without, n is 1 and the path is the best,
        unless ``(n, batch, tags)`` ``ends`` give each path its own end scores.
        """

    def trace_best(self, scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
        """Return the ``n`` best paths of a max-product scan, and how far each scores below the best.

        The shortfalls are ``(n, batch)`` float64, and +inf where the paths have run out.
        """
