"""Training data as a generative model counts it: checked, end to end, and without what is dropped."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.chain import Packed
from gendisc_torch.checks import (
    IGNORE,
    BadValue,
    as_integers,
    require_a_class,
    require_device,
    require_labels,
    require_shape,
)
from gendisc_torch.emissions import Emission
from gendisc_torch.emissions.estimates import Stage
from gendisc_torch.emissions.family import Family
from gendisc_torch.matrices import Shares


class Observations(NamedTuple):
    x: Tensor  # (rows, ...), dense or CSR
    labels: Tensor | None  # (rows,) classes, (rows, classes) booleans, or None if nothing is known
    weights: Tensor | None  # (rows,) float64
    stage: Stage  # how these are fitted
    kept: Tensor  # which of the user's rows or steps these are, shaped as the user's were
    sequences: Packed | None = None  # x, if its rows are steps

    @property
    def lengths(self) -> Tensor | None:
        return None if self.sequences is None else self.sequences.lengths

    @property
    def num_rows(self) -> int:
        return self.x.shape[0]

    def total_weight(self) -> float:
        return self.num_rows if self.weights is None else float(self.weights.sum())

    def allowed(self, num_classes: int) -> Tensor | None:
        """Return the labels as ``(rows, classes)`` booleans."""
        if self.labels is None or self.labels.dtype == torch.bool:
            return self.labels
        return Shares(self.labels, None, num_classes).table().bool()

    def place(self, row: int) -> list[int]:
        """Return where a row stood in the user's data."""
        return self.kept.nonzero()[row].tolist()

    def located(self, error: BadValue) -> BadValue:
        """Return an error about ``x`` with the place that the user knows."""
        return error.moved(lambda place: [*self.place(place[0]), *place[1:]] if place else place)


def observe(
    emission: Emission,
    x: Tensor,
    steps: Sequence[int],
    labels: Tensor | None,
    name: str,
    kept: Tensor | None,
    weights: Tensor | None,
) -> Observations:
    """Check the labels, and lay the observations end to end.

    Args:
        emission: What will count them.
        x: ``(*steps, ...)``.
        steps: The leading axes, which number the observations.
        labels: ``steps`` classes, where -100 drops one; ``(*steps, classes)`` booleans; or None.
        name: What the user calls the labels.
        kept: ``steps`` booleans, false where there is no observation.
        weights: ``steps`` float64 weights, where 0 drops one.
    """
    if isinstance(emission, Family) and x.shape[len(steps) :] != emission.event_shape:
        axes = ["batch", "time"] if len(steps) == 2 else ["rows"]
        expected = ", ".join(map(str, (*axes, *emission.event_shape)))
        raise ValueError(f"expected x of shape ({expected}), got {tuple(x.shape)}")
    num_classes, masks = emission.num_classes, [] if kept is None else [kept]
    if weights is not None:
        require_device(weights, "sample_weight", x.device)
        masks.append(weights > 0)
    if labels is not None:
        require_device(labels, name, x.device)
        if labels.dtype == torch.bool:
            require_shape(labels, f"boolean {name}", (*steps, num_classes))
        else:
            require_shape(labels, name, steps)
            labels = as_integers(labels, name)
            least, most = (int(bound) for bound in labels.aminmax()) if labels.numel() else (0, 0)
            if least < 0 or most >= num_classes:
                labels = labels.where(torch.stack(masks).all(0), IGNORE) if masks else labels
                require_labels(labels, num_classes, name, wait=True)
                masks.append(labels != IGNORE)

    kept = torch.stack(masks).all(0) if masks else x.new_ones((), dtype=torch.bool, layout=torch.strided).expand(steps)
    everything = not masks or bool(kept.all())

    def flatten(values: Tensor) -> Tensor:
        if everything:
            return values.flatten(0, len(steps) - 1) if len(steps) > 1 else values
        return matrices.select_rows(values, kept)

    if labels is not None and labels.dtype == torch.bool:
        sizes = flatten(require_a_class(labels, kept, name))
        labels = labels.byte().argmax(-1) if (sizes == 1).all() else None if (sizes == num_classes).all() else labels
    x = flatten(x.detach() if x.requires_grad else x)
    settled = labels is not None and labels.dtype != torch.bool and not emission.needs_em(x)
    return Observations(
        x,
        None if labels is None else flatten(labels).contiguous(),
        None if weights is None else flatten(weights).contiguous(),
        "count" if settled else "unlabelled" if labels is None else "labelled",
        kept,
    )


def common_stage(stages: Iterable[Stage]) -> Stage:
    """Return how batches of these stages are fitted together."""
    distinct = set(stages)
    return distinct.pop() if len(distinct) == 1 else "labelled"


def concatenate(batches: Sequence[Observations], num_classes: int) -> Observations:
    """Join batches, with their labels as sets."""
    x = matrices.concatenate([batch.x for batch in batches])
    labels, weights = [], []
    for batch in batches:
        ones, allowed = torch.ones(batch.num_rows, dtype=torch.bool, device=x.device), batch.allowed(num_classes)
        labels.append(ones[:, None].expand(-1, num_classes) if allowed is None else allowed)
        weights.append(ones.double() if batch.weights is None else batch.weights)
    stage = common_stage(batch.stage for batch in batches)
    lengths = [b.lengths for b in batches if b.lengths is not None]
    return Observations(
        x,
        None if stage == "unlabelled" else torch.cat(labels),
        torch.cat(weights),
        stage,
        torch.ones(x.shape[0], dtype=torch.bool, device=x.device),
        Packed(x, torch.cat(lengths)) if lengths else None,
    )
