"""Fitting by gradient under Lightning."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gendisc_torch.models.log_linear import LogLinearModel
from gendisc_torch.training.evaluating import EvaluatingModule


class DiscriminativeModule(EvaluatingModule):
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

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        batch = self._read(batch)
        losses = self._losses(batch)
        weighted = losses if batch.sample_weight is None else losses * batch.sample_weight
        objective: Tensor = weighted.mean() + self.model.penalty() / (self.num_examples or self._count_examples())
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
