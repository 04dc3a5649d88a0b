"""Fitting in closed form under Lightning: an epoch sums statistics over its batches and ranks, then solves."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from gendisc_torch import matrices
from gendisc_torch.chain.packed import values_of
from gendisc_torch.emissions import Statistics
from gendisc_torch.emissions.estimates import Estimate, Stage
from gendisc_torch.fitting import em
from gendisc_torch.fitting.observations import Observations, common_stage, concatenate
from gendisc_torch.models.generative import GenerativeModel
from gendisc_torch.training.batches import Batch, shuffled_batches
from gendisc_torch.training.evaluating import EvaluatingModule

Item = TypeVar("Item")

_SAMPLE = 2**16, 2**24
"""The first guess reads batches until it has this many observations, or this many numbers."""


@dataclass
class _Epoch:
    """What one rank has summed so far."""

    statistics: Statistics = field(default_factory=dict)
    stages: set[Stage] = field(default_factory=set)
    log_likelihood: float = 0.0
    observations: float = 0.0


class GenerativeModule(EvaluatingModule):
    """Fits naive Bayes or an HMM. With known labels one epoch is enough; otherwise each is a step of EM.

    Args:
        model: The model. If it is fitted, EM goes on from there.
        seed: Repeats the first guess. By default it is torch's, which ``seed_everything`` sets.
    """

    def __init__(self, model: GenerativeModel, *, seed: int | None = None) -> None:
        super().__init__(model)
        self.automatic_optimization, self.seed = False, seed
        self.anchor = nn.Parameter(torch.empty(0))  # DDP refuses a module that has nothing to train
        self._epoch: _Epoch | None = None
        self._undo: Callable[[], None] | None = None  # until the first epoch is solved
        self._train_loss: float | None = None
        self.save_hyperparameters(ignore="model")

    def setup(self, stage: str) -> None:
        # Every rank solves for the same tables, so DDP need not send them before each batch.
        tables = [(name, module) for name, module in self.named_modules() if isinstance(module, Estimate)]
        ignored = [name for prefix, table in tables for name, _ in table.named_buffers(prefix)]
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, ignored)
        # True half precision would round the data, and there is no network here for it to speed up.
        self.trainer.precision_plugin.convert_input = lambda data: data  # type: ignore[method-assign]

    def teardown(self, stage: str) -> None:
        vars(self.trainer.precision_plugin).pop("convert_input", None)

    def configure_optimizers(self) -> None:
        return None

    def on_train_start(self) -> None:
        self._epoch, self._undo = None, None if self.model.fitted else em.remember(self.model)

    def training_step(self, batch: Any, batch_index: int) -> None:
        try:
            self._add(self._read(batch).without_repeats(self.trainer.train_dataloader, batch_index))
            last = self.trainer.is_last_batch or batch_index + 1 == self.trainer.num_training_batches
            self._keep_pace(last)
            if last:  # validation and checkpoints come before the epoch's end
                self._solve()
                self._epoch = self._undo = None
        except Exception:
            if self._undo is not None:
                self._undo()
            raise
        optimizer: Any = self.optimizers()
        optimizer.step()  # Lightning's placeholder; without a step it would write no checkpoint

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit" and self._epoch is not None and not self.model.fitted:
            self._solve()  # inside the first epoch: use what has been counted

    def validation_step(self, batch: Any, batch_index: int) -> None:
        if self.model.fitted or not self.trainer.sanity_checking:  # before the first count there is nothing to check
            super().validation_step(batch, batch_index)

    def on_train_epoch_end(self) -> None:
        if self._epoch is not None and self._undo is not None:
            self._solve()  # the first epoch was cut short. A later one is dropped, as the last saw all the data
        self._epoch = None
        if self._train_loss is not None:
            self.log("train_loss", self._train_loss, prog_bar=True, sync_dist=True)
        self._train_loss = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make a run that is resumed inside an epoch begin that epoch again, since a loader would not skip ahead."""
        if self._epoch is not None and "loops" in checkpoint:
            loop = checkpoint["loops"]["fit_loop"]
            progress = loop["epoch_loop.batch_progress"]
            progress["current"] = dict.fromkeys(progress["current"], 0)
            progress["total"] = dict.fromkeys(progress["total"], progress["total"]["ready"])
            loop["state_dict"].pop("combined_loader", None)

    def _observe(self, batch: Batch) -> Observations:
        data: Observations = self.model.observe(
            batch.x, batch.labels, sample_weight=batch.sample_weight, **batch.options
        )
        return data

    @torch.no_grad()
    def _add(self, batch: Batch) -> None:
        model, data, epoch = self.model, self._observe(batch), self._epoch or _Epoch()
        with torch.autocast(self.device.type, enabled=False):
            if not model.fitted and (batch.labels is None or values_of(batch.labels).dtype == torch.bool):
                self._start(data)
            if data.num_rows:
                if model.fitted and data.stage != "count":
                    statistics, likelihood = model.expect(data)
                else:
                    statistics = model.count(data)
                    likelihood = model.log_likelihood(data) if model.fitted else torch.nan
                epoch.statistics = model.merge(epoch.statistics, statistics) if epoch.statistics else statistics
                epoch.stages.add(data.stage)
                epoch.log_likelihood += float(likelihood)
                epoch.observations += data.total_weight()
        self._epoch = epoch

    def _start(self, first: Observations) -> None:
        """Make the first guess, from a sample that does not depend on how the data are sharded."""
        seed, found, rows, numbers = torch.initial_seed() if self.seed is None else self.seed, {}, 0, 0
        for number, batch in shuffled_batches(self.trainer.train_dataloader, em.make_generator(seed, None)):
            moved = self.trainer.strategy.batch_to_device(self.on_before_batch_transfer(batch, 0))
            found[number] = data = self._observe(self._read(moved))
            rows, numbers = rows + data.num_rows, numbers + matrices.entries(data.x).numel()
            if rows >= _SAMPLE[0] or numbers >= _SAMPLE[1]:
                break
        data = concatenate([found[number] for number in sorted(found)] or [first], self.model.emission.num_classes)
        if data.num_rows == 0:
            raise ValueError("the first guess found no row or step of positive weight to start from")
        statistics = self.model.count_guesses(data, [self.model.guess(data, 0, em.make_generator(seed, None))])
        em.start(self.model, _to(self._gather(_to(statistics, "cpu"))[0], self.device))

    def _solve(self) -> None:
        """Do the M-step, from the same sums in the same order on every rank."""
        assert self._epoch is not None
        own = self._epoch
        ranks = self._gather(_Epoch(_to(own.statistics, "cpu"), own.stages, own.log_likelihood, own.observations))
        if not (parts := [_to(rank.statistics, self.device) for rank in ranks if rank.statistics]):
            raise ValueError("there is no row or step of positive weight to fit")
        model, stage = self.model, common_stage(stage for rank in ranks for stage in rank.stages)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            statistics = functools.reduce(model.merge, parts)
            likelihood = sum(rank.log_likelihood for rank in ranks)
            if likelihood == likelihood:  # there was a model to score
                objective = likelihood + float(model.log_prior(statistics, stage))
                self._train_loss = -objective / sum(rank.observations for rank in ranks)
            model.update(statistics, stage)
            model.statistics, model.fit_report = statistics, None

    def _gather(self, item: Item) -> list[Item]:
        """Return every rank's ``item``, in order."""
        items = [item] * self.trainer.world_size
        if len(items) > 1:
            distributed.all_gather_object(items, item)
        return items

    def _keep_pace(self, last: bool) -> None:
        """After the ``last`` batch, wait for ranks with more, answering Lightning's broadcast before each of theirs."""
        while self.trainer.world_size > 1:
            running = self.trainer.strategy.reduce_boolean_decision(not last, all=False)
            if not (last and running):
                return
            self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()


def _to(statistics: Statistics, device: torch.device | str) -> Statistics:
    return {name: values.to(device) for name, values in statistics.items()}
