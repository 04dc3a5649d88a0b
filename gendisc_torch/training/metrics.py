"""The metric that torchmetrics lacks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from gendisc_torch.chain import Packed, find_spans
from gendisc_torch.chain.inputs import aligned_values
from gendisc_torch.chain.packed import values_of
from gendisc_torch.checks import IGNORE, require_labels
from gendisc_torch.data.labels import count_spans
from gendisc_torch.models.tagger import step_rows


class SpanF1(Metric):
    """The F1 of whole labelled spans, over all their types, as the CoNLL evaluation and seqeval count it.

    Its state is three integers that add up, so it is exact across batches and processes.

    Args:
        labels: The name of each tag, in any scheme.

    >>> SpanF1(["O", "B-PER", "I-PER"])(torch.tensor([[1, 2, 0, 1]]), torch.tensor([[1, 2, 0, 0]]))
    tensor(0.6667)
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    counts: Tensor

    def __init__(self, labels: Sequence[str], **options: Any) -> None:
        super().__init__(**options)
        self.labels = [labels[tag] for tag in range(len(labels))]
        find_spans(self.labels)  # refuses a name that is no tag
        self.add_state("counts", torch.zeros(3, dtype=torch.long), dist_reduce_fx="sum")  # right, predicted, true

    def update(self, preds: Tensor | Packed, target: Tensor | Packed, mask: Tensor | None = None) -> None:
        """Count ``(batch, time)`` or packed tags, but for the steps that are masked or whose target is -100."""
        gold = aligned_values(preds, target)
        if gold.shape != values_of(preds).shape or gold.dim() != (1 if isinstance(preds, Packed) else 2):
            raise ValueError(
                f"expected (batch, time) tags twice, got {tuple(values_of(preds).shape)} and {tuple(gold.shape)}"
            )
        kept = gold != IGNORE if mask is None else (gold != IGNORE) & mask.bool()
        rows = step_rows(preds)[kept]
        sizes, named = rows.bincount(minlength=len(preds)).tolist(), []
        for name, tags in (("preds", values_of(preds)[kept]), ("target", gold[kept])):
            require_labels(tags, len(self.labels), name, wait=True)
            named.append(["O" if tag == IGNORE else self.labels[tag] for tag in tags.tolist()])
        self.counts += self.counts.new_tensor(count_spans(named[0], named[1], sizes))

    def compute(self) -> Tensor:
        return 2 * self.counts[0].float() / self.counts[1:].sum().clamp(min=1).float()
