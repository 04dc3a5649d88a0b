"""Ragged sequences stored end to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils import _pytree as pytree

from gendisc_torch import matrices
from gendisc_torch.checks import as_integers, require
from gendisc_torch.matrices import ArrayLike


class Packed:
    """Sequences of different lengths, laid end to end without padding.

    Args:
        values: ``(steps, ...)``, dense or sparse CSR: every step of every sequence, in order.
        lengths: ``(batch,)`` steps in each sequence. Zero is allowed.

    >>> Packed.from_sequences([torch.tensor([1, 2]), torch.tensor([3])]).padded(-100)
    tensor([[   1,    2],
            [   3, -100]])
    """

    def __init__(self, values: ArrayLike, lengths: Tensor | Sequence[int]) -> None:
        values = matrices.as_tensor(values)
        lengths = torch.as_tensor(lengths, dtype=None if len(lengths) else torch.long)
        if lengths.dim() != 1:
            raise ValueError(f"expected lengths of shape (batch,), got {tuple(lengths.shape)}")
        lengths = as_integers(lengths, "lengths")
        offsets = pad(lengths.cumsum(0), (1, 0))
        require(lengths >= 0, lengths, "lengths", "a length cannot be negative")
        require(
            offsets[-1] == values.shape[0], offsets[-1], "the sum of lengths", f"there are {values.shape[0]} values"
        )
        self.values: Tensor = values
        self.offsets = offsets.to(values.device)

    @classmethod
    def from_sequences(cls, sequences: Sequence[ArrayLike]) -> "Packed":
        """Pack a list of ``(time, ...)`` tensors."""
        if not len(sequences):
            raise ValueError("expected at least one sequence")
        parts = [matrices.as_tensor(sequence) for sequence in sequences]
        return cls(matrices.concatenate(parts), [part.shape[0] for part in parts])

    @property
    def lengths(self) -> Tensor:
        """``(batch,)`` steps in each sequence."""
        return self.offsets.diff()

    def with_values(self, values: Tensor) -> "Packed":
        """Return the same sequences holding other values, such as a layer's output."""
        if values.shape[0] != self.values.shape[0]:
            raise ValueError(f"expected {self.values.shape[0]} values, got {values.shape[0]}")
        return _unchecked(values, self.offsets.to(values.device))

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Packed":
        """Return the sequences on ``device``."""
        return self.with_values(self.values.to(device, non_blocking=non_blocking))

    def mask(self) -> Tensor:
        """Return the ``(batch, longest)`` mask that goes with :meth:`padded`."""
        lengths = self.lengths
        longest = int(lengths.max()) if len(self) else 0
        return torch.arange(longest, device=lengths.device) < lengths[:, None]

    def padded(self, fill: float = 0) -> Tensor:
        """Return dense ``(batch, longest, ...)`` values, with ``fill`` after each sequence's end."""
        mask, values = self.mask(), self.values.to_dense()
        return values.new_full((*mask.shape, *values.shape[1:]), fill).index_put((mask,), values)

    def unbind(self) -> tuple[Tensor, ...]:
        """Return one dense ``(time, ...)`` tensor for each sequence."""
        return torch.split(self.values.to_dense(), self.lengths.tolist())

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __repr__(self) -> str:
        return f"Packed({len(self)} sequences, values of shape {tuple(self.values.shape)})"


@dataclass(init=False, repr=False, eq=False)
class _Visible(Packed):
    """The scores inside a chain, which DDP finds only in a dataclass. Lightning would cast a batch that was one."""

    values: Tensor
    offsets: Tensor

    def __init__(self, values: Tensor, offsets: Tensor) -> None:
        self.values, self.offsets = values, offsets


def visible(x: Packed, values: Tensor) -> Packed:
    """Return ``x.with_values(values)``, in a form that DDP looks into."""
    return _Visible(values, x.offsets)


def _unchecked(values: Tensor, offsets: Tensor) -> Packed:
    packed = object.__new__(Packed)
    packed.values, packed.offsets = values, offsets
    return packed


def register_container(
    kind: type, flatten: Callable[[Any], tuple[list[Any], Any]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make ``kind`` a pytree, which ``torch.func``, ``torch.export`` and FSDP take apart into its tensors."""

    def with_keys(container: Any) -> tuple[list[Any], Any]:
        children, context = flatten(container)
        return [(pytree.SequenceKey(index), child) for index, child in enumerate(children)], context

    name = f"{kind.__module__}.{kind.__name__}"
    pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)


register_container(Packed, lambda x: ([x.values, x.offsets], None), lambda parts, _: _unchecked(*parts))
register_container(_Visible, lambda x: ([x.values, x.offsets], None), lambda parts, _: _Visible(*parts))

Steps = TypeVar("Steps", Tensor, Packed)
"""Values for each step of a batch: a padded ``(batch, time, ...)`` tensor, or ``Packed``."""


def values_of(x: Tensor | Packed) -> Tensor:
    """Return the per-step values of a padded or packed batch."""
    return x.values if isinstance(x, Packed) else x


def first_steps(x: Packed) -> Tensor:
    """Return where each sequence that has a step begins."""
    return x.offsets[:-1][x.lengths > 0]


def move_numbers(tags: Tensor, firsts: Tensor, num_tags: int) -> Tensor:
    """Return ``previous * num_tags + tag`` for each step, and -1 at ``firsts``, which no move leads to."""
    return (tags.roll(1) * num_tags + tags).index_fill_(0, firsts, -1)


def like(x: Steps, values: Tensor) -> Steps:
    """Return per-step ``values``, packed if ``x`` is."""
    return x.with_values(values) if isinstance(x, Packed) else values
