"""The two ways to fit a model, as LightningModules.

A batch is ``(x, y)`` for a classifier, and ``(x, tags)`` or ``(x, tags, mask)`` for a tagger.
"""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

from gendisc_torch.chain.packed import values_of
from gendisc_torch.checks import IGNORE
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.models.generative import GenerativeModel
from gendisc_torch.models.log_linear import LogLinearModel
from gendisc_torch.models.tagger import Tagger

Batch = Sequence[Any]


class _SupervisedModule(LightningModule):
    """Validation, testing and prediction, which are the same however a model is fitted."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.mean_loss, self.accuracy = MeanMetric(nan_strategy="disable"), MeanMetric()

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_index: int) -> Any:
        """Return the best labels for a batch, or for its ``x`` alone."""
        batch = batch if isinstance(batch, Sequence) else [batch]
        if isinstance(self.model, Tagger):
            return self.model.decode(batch[0], **_options(batch))
        return self.model.predict(batch[0])

    def _losses(self, batch: Batch) -> Tensor:
        losses: Tensor = self.model.loss(batch[0], batch[1], reduction="none", **_options(batch))
        return losses

    def _evaluate(self, batch: Batch, stage: str) -> None:
        losses, labels, predicted = self._losses(batch), values_of(batch[1]), values_of(self.predict_step(batch, 0))
        if labels.dtype == torch.bool:  # a prediction is right if it is among those allowed
            right = labels.gather(-1, predicted.clamp(min=0)[..., None])[..., 0] & (predicted >= 0)
            kept = torch.ones_like(right)
        else:
            right, kept = predicted == labels, labels != IGNORE
        self.mean_loss.update(losses if isinstance(self.model, Tagger) else losses[kept])
        self.accuracy.update(right, kept & batch[2].bool() if len(batch) > 2 else kept)
        self.log_dict(
            {f"{stage}_loss": self.mean_loss, f"{stage}_accuracy": self.accuracy}, prog_bar=True, batch_size=len(losses)
        )


class GenerativeModule(_SupervisedModule):
    """Fits naive Bayes or an HMM in closed form, in one process: an epoch counts the batches, then solves."""

    def __init__(self, model: GenerativeModel) -> None:
        super().__init__(model)
        self.automatic_optimization = False
        self._totals: Statistics = {}

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer.world_size > 1:
            raise ValueError("GenerativeModule counts in one process: pass devices=1 to the Trainer")

    def configure_optimizers(self) -> None:
        return None

    def on_train_epoch_start(self) -> None:
        self._totals = {}

    def training_step(self, batch: Batch, batch_index: int) -> None:
        if batch_index > 0 and not self._totals:
            raise ValueError("this checkpoint lacks its epoch's earlier counts: resume from the end of an epoch")
        for name, counts in self.model.statistics(batch[0], batch[1], **_options(batch)).items():
            self._totals[name] = self._totals.get(name, 0) + counts
        optimizer: Any = self.optimizers()
        optimizer.step()  # Lightning's placeholder; without a step it would write no checkpoint

    def on_validation_start(self) -> None:
        self._solve()  # validation comes before the end of its epoch

    def on_train_epoch_end(self) -> None:
        self._solve()

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        if not self.trainer.sanity_checking:  # before the first count there is no model to check
            super().validation_step(batch, batch_index)

    def on_fit_end(self) -> None:
        self._totals = {}

    def _solve(self) -> None:
        if self._totals:
            with torch.inference_mode(False):
                self.model.update(self._totals)


class DiscriminativeModule(_SupervisedModule):
    """Fits logistic regression or a feature CRF by Adam, minimising mean loss + penalty / N as ``fit`` does.

    Args:
        model: The model.
        lr: The first learning rate. It falls to zero over a run whose length is known.
        num_examples: N, the training rows or sequences over all ranks. By default it is read from the loader.
    """

    def __init__(self, model: LogLinearModel, *, lr: float = 0.05, num_examples: int | None = None) -> None:
        super().__init__(model)
        self.lr, self.num_examples = lr, num_examples
        self.save_hyperparameters(ignore="model")

    def configure_optimizers(self) -> Any:
        optimizer, steps = torch.optim.Adam(self.parameters(), lr=self.lr), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(1 - step / steps, 0) if steps > 0 else 1
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        losses = self._losses(batch)
        objective: Tensor = losses.mean() + self.model.penalty() / (self.num_examples or self._count_examples())
        self.log("train_objective", objective, prog_bar=True, batch_size=len(losses))
        return objective

    def _count_examples(self) -> int:
        loader = self.trainer.train_dataloader
        if (
            not isinstance(loader, DataLoader)
            or loader.batch_sampler is None
            or isinstance(loader.dataset, IterableDataset)
        ):
            raise ValueError(
                "this loader does not say how many examples it holds: pass num_examples to DiscriminativeModule"
            )
        sampler: Any = loader.sampler
        return len(getattr(sampler, "dataset", sampler))  # a distributed sampler's own length is one rank's share


def _options(batch: Batch) -> dict[str, Tensor]:
    return {"mask": batch[2]} if len(batch) > 2 else {}
