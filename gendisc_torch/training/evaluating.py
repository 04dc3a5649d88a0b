"""Validation, testing and prediction, which are the same however a model is fitted."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning import LightningModule
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from gendisc_torch.chain.packed import values_of
from gendisc_torch.checks import IGNORE
from gendisc_torch.data.labels import mark_spans
from gendisc_torch.models.tagger import Tagger, step_rows
from gendisc_torch.training.batches import Batch
from gendisc_torch.training.metrics import SpanF1


class EvaluatingModule(LightningModule):
    """Logs the mean loss of an example, which is -log p(x) if it has no labels, and the accuracy if it has."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.mean_loss, self.accuracy = MeanMetric(nan_strategy="error"), MeanMetric()
        self.span_f1: SpanF1 | None = None
        self._num_known: int | None = None

    def name_labels(self, labels: Sequence[str], unseen: Sequence[str] = ()) -> Self:
        """Give the labels' names, so that span F1 is logged if they mark spans.

        Evaluation may then use the numbers after them for ``unseen`` labels, which count as errors.
        """
        self._num_known, names = len(labels), [*labels, *unseen]
        self.span_f1 = SpanF1(names) if self._tags and mark_spans(names) else None
        return self

    def validation_step(self, batch: Any, batch_index: int) -> None:
        self._evaluate(self._read(batch).without_repeats(self.trainer.val_dataloaders, batch_index), "val")

    def test_step(self, batch: Any, batch_index: int) -> None:
        self._evaluate(self._read(batch).without_repeats(self.trainer.test_dataloaders, batch_index), "test")

    def predict_step(self, batch: Any, batch_index: int) -> Any:
        """Return the best labels for a batch, or for its ``x`` alone."""
        batch = self._read(batch)
        return self.model.decode(batch.x, **batch.options) if self._tags else self.model.predict(batch.x)

    @property
    def _tags(self) -> bool:
        """Whether the model labels each step or variable of an example."""
        return isinstance(self.model, Tagger) or (hasattr(self.model, "decode") and not hasattr(self.model, "predict"))

    def _read(self, given: Any) -> Batch:
        """Read a batch. In a tagger's pair, ``(batch, time)`` booleans cannot be tags, so they are the mask."""
        batch = Batch.of(given)
        second = batch.labels
        if self._tags and isinstance(batch.x, Tensor) and isinstance(second, Tensor) and batch.mask is None:
            return (
                batch._replace(labels=None, mask=second) if (second.dtype, second.dim()) == (torch.bool, 2) else batch
            )
        return batch

    def _losses(self, batch: Batch) -> Tensor:
        if batch.labels is None and hasattr(self.model, "log_prob"):
            losses: Tensor = -self.model.log_prob(batch.x, **batch.options)
        else:
            losses = self.model.loss(batch.x, batch.labels, reduction="none", **batch.options)
        return losses

    def _evaluate(self, batch: Batch, stage: str) -> None:
        for metric in (self.mean_loss, self.accuracy):
            if metric.dtype != torch.float32:  # true half precision casts them too, and bf16 cannot count past 256
                metric.set_dtype(torch.float32)
        scored = batch
        if self._num_known is not None and batch.labels is not None:  # a label that training never saw has no loss
            scored = batch._replace(labels=(given := values_of(batch.labels)).where(given < self._num_known, IGNORE))
        losses, metrics = self._losses(scored), dict[str, Metric]({f"{stage}_loss": self.mean_loss})
        weights = torch.ones_like(losses) if batch.sample_weight is None else batch.sample_weight.to(losses.dtype)
        if batch.labels is not None and scored.labels is not None:
            predicted, labels = self.predict_step(batch, 0), values_of(batch.labels)
            counted = weights[step_rows(batch.x)] if self._tags else weights
            counted = counted * _has_label(labels) * (1 if batch.mask is None else batch.mask.bool())
            self.accuracy.update(_is_right(values_of(predicted), labels), counted)
            metrics[f"{stage}_accuracy"] = self.accuracy
            if self.span_f1 is not None and labels.dtype != torch.bool:
                self.span_f1.update(predicted, batch.labels, counted > 0)
                metrics[f"{stage}_span_f1"] = self.span_f1
            weights = weights if self._tags else weights * _has_label(values_of(scored.labels))
        self.mean_loss.update(losses.where(weights > 0, 0), weights)
        self.log_dict(metrics, prog_bar=True, batch_size=batch.size)


def _has_label(labels: Tensor) -> Tensor:
    return ~labels.all(-1) if labels.dtype == torch.bool else labels != IGNORE


def _is_right(predicted: Tensor, labels: Tensor) -> Tensor:
    """Against a set of labels, a prediction is right if it is among them."""
    if labels.dtype == torch.bool:
        return labels.gather(-1, predicted.clamp(min=0)[..., None])[..., 0] & (predicted >= 0)
    return predicted == labels
