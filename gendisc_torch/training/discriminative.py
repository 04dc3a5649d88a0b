"""Fitting by gradient under Lightning."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gendisc_torch.models.generative import GenerativeModel
from gendisc_torch.models.log_linear import LogLinearModel
from gendisc_torch.training.batches import shuffled_batches
from gendisc_torch.training.evaluating import EvaluatingModule


class DiscriminativeModule(EvaluatingModule):
    """Fits a model by Adam, minimising mean loss + penalty / N. For logistic regression and the CRF, so does ``fit``.

    Args:
        model: One of those two; any other tagger; a ``GraphCRF``, or a net with its ``loss`` and ``decode``; or a
            fitted naive Bayes or HMM, which is made trainable.
        lr: The first learning rate. It falls to zero over a run whose length is known.
        num_examples: N, the training rows or sequences over all ranks. By default it is read from the loader.
        joint_weight: For naive Bayes or an HMM, the w of ``hybrid_loss``.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        lr: float = 0.05,
        num_examples: int | None = None,
        joint_weight: float = 0.0,
    ) -> None:
        if joint_weight and not isinstance(model, GenerativeModel):
            raise ValueError(f"joint_weight needs a model of p(x, y), and {type(model).__name__} is none")
        super().__init__(model.make_trainable() if isinstance(model, GenerativeModel) else model)
        self.lr, self.num_examples, self.joint_weight = lr, num_examples, joint_weight
        self._class_totals: Tensor | None = None
        self.save_hyperparameters(ignore="model")

    def configure_optimizers(self) -> Any:
        optimizer, steps = torch.optim.Adam(self.parameters(), lr=self.lr), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(1 - step / steps, 0) if steps > 0 else 1
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        """Count the classes in all the data, if their weights depend on that."""
        if getattr(self.model, "class_weight", None) == "balanced":
            batches = (
                self._read(batch) for _, batch in shuffled_batches(self.trainer.train_dataloader, torch.Generator())
            )
            totals = [self.model.class_totals(batch.labels, batch.sample_weight) for batch in batches]
            if not totals:
                raise ValueError("a stream's classes cannot be counted beforehand: give class_weight as numbers")
            self._class_totals = torch.stack(totals).sum(0).to(self.device)

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        model, batch = self.model, self._read(batch)
        penalty: Tensor | float = 0.0
        if isinstance(model, GenerativeModel):
            losses = model.hybrid_loss(batch.x, batch.labels, self.joint_weight, reduction="none", **batch.options)
        else:
            losses = self._losses(batch)
        if isinstance(model, LogLinearModel):
            penalty = model.penalty() / (self.num_examples or self._count_examples())
        if getattr(model, "class_weight", None) is not None:
            losses = losses * model.label_weights(batch.labels, self._class_totals).to(losses.dtype)
        objective: Tensor = (losses if batch.sample_weight is None else losses * batch.sample_weight).mean() + penalty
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
