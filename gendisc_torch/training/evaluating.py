"""Validation, testing and prediction, which are the same however a model is fitted."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torchmetrics import MeanMetric

from gendisc_torch.chain.packed import values_of
from gendisc_torch.checks import IGNORE
from gendisc_torch.models.tagger import Tagger, step_rows
from gendisc_torch.training.batches import Batch


class EvaluatingModule(LightningModule):
    """Logs the mean loss of an example, which is -log p(x) if it has no labels, and the accuracy if it has."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.mean_loss, self.accuracy = MeanMetric(nan_strategy="error"), MeanMetric()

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
        return isinstance(self.model, Tagger)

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
        losses, metrics = self._losses(batch), {f"{stage}_loss": self.mean_loss}
        weights = torch.ones_like(losses) if batch.sample_weight is None else batch.sample_weight.to(losses.dtype)
        if batch.labels is not None:
            labels, predicted = values_of(batch.labels), values_of(self.predict_step(batch, 0))
            if labels.dtype == torch.bool:  # a prediction is right if it is among those allowed
                right = labels.gather(-1, predicted.clamp(min=0)[..., None])[..., 0] & (predicted >= 0)
                kept = ~labels.all(-1)  # where all are allowed, nothing is known
            else:
                right, kept = predicted == labels, labels != IGNORE
            kept = kept if batch.mask is None else kept & batch.mask.bool()
            weights = weights if self._tags else weights * kept
            self.accuracy.update(right, weights[step_rows(batch.x)] * kept if self._tags else weights)
            metrics[f"{stage}_accuracy"] = self.accuracy
        self.mean_loss.update(losses.where(weights > 0, 0), weights)
        self.log_dict(metrics, prog_bar=True, batch_size=batch.size)
