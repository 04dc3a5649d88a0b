"""The emission of a table whose columns are of different kinds."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast, final

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.checks import BadValue
from gendisc_torch.emissions.base import Emission, Statistics, nest, unnest
from gendisc_torch.emissions.counts import Multinomial
from gendisc_torch.emissions.estimates import Stage
from gendisc_torch.emissions.family import Family
from gendisc_torch.emissions.feature_maps import Columns, Identity, LogLinear
from gendisc_torch.matrices import Shares

Result = TypeVar("Result")


@final
class Independent(Family):
    """Emissions that each explain some columns of ``(..., features)``, independently given the class.

    Args:
        emissions: The parts, all with the same number of classes.
        columns: Each part's list of columns, or one column for a part that takes single symbols. Together they name
            every column once. By default the parts' columns follow one another.

    >>> from gendisc_torch.emissions import Categorical, Gaussian
    >>> Independent([Gaussian(2, 3), Categorical(5, 3)], columns=[[0, 2], 1]).num_features
    3
    """

    takes_sparse = True
    order: Tensor

    def __init__(self, emissions: Sequence[Emission], columns: Sequence[int | Sequence[int]] | None = None) -> None:
        if len({part.num_classes for part in emissions}) != 1:
            raise ValueError(f"expected parts with one number of classes, got {[p.num_classes for p in emissions]}")
        if columns is not None and len(columns) != len(emissions):
            raise ValueError(f"expected columns for each of {len(emissions)} parts, got {len(columns)}")
        chosen = [matrices.as_tensor(some, name="columns") for some in columns or _in_turn(emissions)]
        self.columns: list[list[int]] = [some.flatten().tolist() for some in chosen]
        self.single = [some.dim() == 0 for some in chosen]
        order = [column for some in self.columns for column in some]
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"expected the columns 0 to {len(order) - 1} once each, got {sorted(order)}")
        for index, (part, some) in enumerate(zip(emissions, self.columns, strict=True)):
            if isinstance(part, Family):
                self.single[index] = part.num_features is None
                if len(some) != (part.num_features or 1):
                    raise ValueError(f"part {index} takes {part.num_features or 1} columns, but is given {some}")
        super().__init__(len(order), emissions[0].num_classes)
        self.parts = nn.ModuleList(emissions)
        self.register_constant("order", torch.tensor(order, device="cpu"))

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        return _join(part.merge(unnest(name, first), unnest(name, second)) for name, part in self._named())

    def solve(self, statistics: Statistics, stage: Stage) -> None:
        for name, part in self._named():
            if not part.frozen:
                part.solve(unnest(name, statistics), stage)

    def log_prior(self, statistics: Statistics, stage: Stage) -> Tensor | float:
        return sum(part.log_prior(unnest(name, statistics), stage) for name, part in self._named())

    def count_parameters(self) -> int:
        return sum(part.count_parameters() for _, part in self._named() if not part.frozen)

    def coordinates(self, x: Tensor) -> Tensor | None:
        found = [
            some for some in self._each(self._rows(x)[0], lambda part, own: part.coordinates(own)) if some is not None
        ]
        return torch.cat([some.double() for some in found], 1) if found else None

    def needs_em(self, x: Tensor) -> bool:
        x = self._rows(x)[0]
        return bool(matrices.entries(x).isnan().any()) and any(self._each(x, lambda part, own: part.needs_em(own)))

    def log_linear(self) -> LogLinear:
        forms = [part.log_linear() for _, part in self._named()]
        maps = [form.feature_map or Identity(form.weight.shape[1]) for form in forms]
        weight, bias = torch.cat([form.weight for form in forms], 1), torch.stack([form.bias for form in forms]).sum(0)
        return LogLinear(Columns(maps, self.columns), weight, bias)

    def can_stack(self) -> bool:
        return all(part.can_stack() for _, part in self._named())

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        scores: Iterator[Tensor] = self._each(x, lambda part, own: part.fitting_scores(own) if wait else part(own))
        return functools.reduce(torch.add, scores).to(dtype)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        return _join(self._each(x, lambda part, own: part.tally(own, shares)))

    def _sample(self, classes: Tensor, generator: torch.Generator | None, **options: Any) -> Tensor:
        """Options are for the multinomial parts."""
        drawn = [
            part.sample(classes, generator=generator, **(options if isinstance(part, Multinomial) else {}))
            for _, part in self._named()
        ]
        table = torch.cat(
            [some.double().reshape(len(classes), len(own)) for some, own in zip(drawn, self.columns, strict=True)], 1
        )
        return table[:, self.order.argsort()]

    def _named(self) -> Iterator[tuple[str, Emission]]:
        return ((str(index), cast(Emission, part)) for index, part in enumerate(self.parts))

    def _each(self, x: Tensor, work: Callable[[Emission, Tensor], Result]) -> Iterator[Result]:
        """Apply ``work`` to each part and its columns of ``x``."""
        indices = self.order.split([len(some) for some in self.columns])
        for (_, part), columns, index, single in zip(self._named(), self.columns, indices, self.single, strict=True):
            in_a_run = not matrices.is_sparse(x) and columns == list(range(columns[0], columns[-1] + 1))
            own = x[:, columns[0] : columns[-1] + 1].contiguous() if in_a_run else matrices.select_columns(x, index)
            if matrices.is_sparse(own) and (single or not getattr(part, "takes_sparse", False)):
                own = own.to_dense()
            try:
                yield work(part, own[:, 0] if single else own)
            except BadValue as error:
                raise BadValue(
                    "x", [error.place[0], columns[0 if single else error.place[1]]], *error.args[2:]
                ) from None


def _in_turn(emissions: Sequence[Emission]) -> Iterator[range]:
    first = 0
    for part in emissions:
        if not isinstance(part, Family):
            raise ValueError(f"pass columns, to say which ones {type(part).__name__} takes")
        yield range(first, first := first + (part.num_features or 1))


def _join(statistics: Iterator[Statistics]) -> Statistics:
    return {name: values for index, own in enumerate(statistics) for name, values in nest(str(index), own).items()}
