"""Which tags may follow which."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.chain import schemes
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.inputs import step_mask
from gendisc_torch.chain.packed import Packed, Steps, like, values_of
from gendisc_torch.chain.schemes import Role, Span
from gendisc_torch.checks import IGNORE, as_integers, refuse, require_labels, require_shape


class TagConstraints:
    """The moves, first tags and last tags that a chain allows. Everything else gets a score of -inf.

    This is not a module and holds no parameter or buffer, so no initialiser, optimiser, cast or
    checkpoint loader can lift a ban.

    Args:
        allowed: ``(tags, tags)`` booleans, true where tag i may be followed by tag j.
        start: ``(tags,)`` booleans, the tags that may come first. By default all.
        end: Likewise for the last.
        labels: The tags' names.
        scheme: The tagging scheme of ``labels``, which :meth:`repair` needs.

    >>> constraints = TagConstraints.from_labels(["O", "B-PER", "I-PER"], "BIO")
    >>> constraints.repair(torch.tensor([[2, 2, 0]]))
    tensor([[1, 2, 0]])
    """

    def __init__(
        self,
        allowed: Tensor | Sequence[Sequence[bool]],
        *,
        start: Tensor | Sequence[bool] | None = None,
        end: Tensor | Sequence[bool] | None = None,
        labels: Sequence[str] | None = None,
        scheme: str | None = None,
    ) -> None:
        self.num_tags = count = len(allowed)
        self.allowed = _table(allowed, "allowed", (count, count))
        self.start = _table([True] * count if start is None else start, "start", (count,))
        self.end = _table([True] * count if end is None else end, "end", (count,))
        if labels is not None and not len(labels) == len(set(labels)) == count:
            raise ValueError(
                f"expected {count} distinct labels, got {len(labels)} of which {len(set(labels))} are distinct"
            )
        self.labels, self.scheme = None if labels is None else list(labels), scheme
        penalties = [None if table.all() else table.float().log() for table in (self.allowed, self.start, self.end)]
        self._penalties = {self.allowed.device: penalties}

    @classmethod
    def from_labels(cls, labels: Sequence[str], scheme: str = "BIO") -> "TagConstraints":
        """Build the constraints of a scheme: BIO (also called IOB2), BIOES (IOBES), BILOU or BMES.

        Args:
            labels: The name of each tag, in order: ``O``, or a letter and a type as in ``B-PER``, or a bare letter.
            scheme: The scheme's name.
        """
        labels = [labels[tag] for tag in range(len(labels))]  # which also reads an id2label dictionary
        parsed, edge = [schemes.parse(label, scheme) for label in labels], (Role.OUTSIDE, "")
        return cls(
            [[schemes.may_follow(before, after, scheme) for after in parsed] for before in parsed],
            start=[schemes.may_follow(edge, first, scheme) for first in parsed],
            end=[schemes.may_follow(last, edge, scheme) for last in parsed],
            labels=labels,
            scheme=scheme,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return plain data from which ``TagConstraints(**data)`` rebuilds these constraints."""
        tables = {"allowed": self.allowed.tolist(), "start": self.start.tolist(), "end": self.end.tolist()}
        return {**tables, "labels": self.labels, "scheme": self.scheme}

    def apply(self, transitions: Tensor, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the three scores with -inf wherever they are banned."""
        moves, first, last = self.penalties(transitions.device)
        return (
            transitions if moves is None else transitions + moves,
            start if first is None else start + first,
            end if last is None else end + last,
        )

    def penalties(self, device: torch.device) -> list[Tensor | None]:
        """Return the logs of the three tables on ``device``, with None for one that bans nothing."""
        found = self._penalties.get(device)
        if found is None:
            found = [None if own is None else own.to(device) for own in self._penalties[self.allowed.device]]
            real = all(own is None or type(own) is Tensor for own in found)  # never keep a tracer's stand-ins
            if real and not torch.compiler.is_compiling():
                self._penalties[device] = found
        return found

    def check(self, tags: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None) -> None:
        """Raise a ``ValueError`` naming the first place where ``(batch, time)`` gold ``tags`` break a constraint."""
        grid = self._grid(tags, mask, lengths)
        if grid.numel() == 0:
            return
        previous, last = reference.links(grid != IGNORE)
        tag = grid.clamp(min=0)
        before = tag.gather(1, previous.clamp(min=0))
        opens = self.allowed[before, tag].where(previous >= 0, self.start[tag])
        closes = self.end[tag] | (torch.arange(grid.shape[1]) != last[:, None])
        faults = ((grid != IGNORE) & ~(opens & closes)).nonzero()
        if len(faults) == 0:
            return
        (row, time), names = faults[0].tolist(), self.labels or range(self.num_tags)
        if opens[row, time]:
            fault = "end a sequence"
        else:
            fault = f"follow {names[before[row, time]]!r}" if previous[row, time] >= 0 else "start a sequence"
        remedy = f" in {self.scheme}; TagConstraints.repair mends IOB1 and cut spans" if self.scheme else ""
        place = f"step {time} of sequence {row}"
        raise ValueError(f"the tag at {place} is {names[tag[row, time]]!r}, which cannot {fault}{remedy}")

    def repair(self, tags: Steps, *, mask: Tensor | None = None, lengths: Tensor | None = None) -> Steps:
        """Return ``tags`` changed to obey the scheme while marking the same spans; see ``repair_labels``."""
        if self.scheme is None:
            raise ValueError("repair needs a tagging scheme: build the constraints with from_labels")
        grid = self._grid(tags, mask, lengths)
        numbers = {label: tag for tag, label in enumerate(self.labels or ())}
        repaired = [label for _, labels in self._rows(grid) for label in schemes.repair_labels(labels, self.scheme)]
        if missing := sorted(set(repaired) - set(numbers)):
            raise ValueError(
                f"the repaired tags need the labels {missing}, which are not among the constraints' labels"
            )
        values, kept = values_of(tags), grid != IGNORE
        kept = kept[tags.mask().cpu()] if isinstance(tags, Packed) else kept
        values = values.masked_scatter(
            kept.to(values.device), values.new_tensor([numbers[label] for label in repaired])
        )
        return like(tags, values)

    def spans(
        self, tags: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> list[list[Span]]:
        """Return each row's labelled spans. Positions count along ``tags``, dropped steps included."""
        return [
            [Span(times[start], times[stop - 1] + 1, label) for start, stop, label in schemes.find_spans(labels)]
            for times, labels in self._rows(self._grid(tags, mask, lengths))
        ]

    def __repr__(self) -> str:
        return f"TagConstraints({self.scheme or f'{int(self.allowed.sum())} allowed pairs'}, {self.num_tags} tags)"

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        TagConstraints.__init__(self, **state)

    def _grid(self, tags: Tensor | Packed, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
        """Return padded tags on the CPU, with ``IGNORE`` at every dropped step."""
        grid = (
            tags.with_values(as_integers(tags.values, "tags")).padded(IGNORE)
            if isinstance(tags, Packed)
            else as_integers(tags, "tags")
        )
        if grid.dim() != 2:
            raise ValueError(f"expected tags of shape (batch, time), got {tuple(grid.shape)}")
        mask = step_mask(tags, mask, lengths)
        grid = (grid if mask is None else grid.where(mask, IGNORE)).cpu()
        require_labels(grid, self.num_tags, "tags", wait=True)
        return grid

    def _rows(self, grid: Tensor) -> list[tuple[list[int], list[str]]]:
        """Return the times and the labels of each row's kept steps."""
        if self.labels is None:
            raise ValueError("these constraints have no labels: build them with from_labels")
        return [
            (
                [time for time, tag in enumerate(row) if tag != IGNORE],
                [self.labels[tag] for tag in row if tag != IGNORE],
            )
            for row in grid.tolist()
        ]


def _table(values: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    table = torch.as_tensor(values, device="cpu")  # a real tensor, even while a model is built on the meta device
    require_shape(table, name, shape)
    refuse(
        (table != 0) & (table != 1), table, name, "a table of constraints holds true for allowed and false for banned"
    )
    return table.bool().clone()
