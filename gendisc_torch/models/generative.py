"""What naive Bayes and the HMM share: an emission, tables of frequencies, and fitting by counting or by EM."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from math import inf, log
from typing import Any

import torch
from torch import Generator, Tensor

from gendisc_torch.checks import BadValue
from gendisc_torch.emissions import Emission, Statistics
from gendisc_torch.emissions.base import nest, unnest
from gendisc_torch.emissions.estimates import Stage
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.fitting import FitReport, em, guesses
from gendisc_torch.fitting.guesses import Guess
from gendisc_torch.fitting.observations import Observations, common_stage
from gendisc_torch.matrices import Shares
from gendisc_torch.models.classifier import reduce_losses


class GenerativeModel(em.Latent):
    """A model of p(x, y). Its statistics are named after its parts: those of ``emission``, and one for each table.

    Attributes:
        statistics: What the parameters were last estimated from, in float64. They are part of the ``state_dict``.
        fit_report: How the last EM ended, or None if the last fit only counted.
    """

    def __init__(self, emission: Emission) -> None:
        if not isinstance(emission, Emission):
            raise TypeError(f"expected a gendisc_torch.emissions.Emission, got {type(emission).__name__}")
        super().__init__()
        self.emission = emission
        self.statistics: Statistics = {}
        self.fit_report: FitReport | None = None

    @abstractmethod
    def observe(self, *data: Any, **options: Any) -> Observations:
        """Check a batch, given as to ``fit``."""

    @abstractmethod
    def count(self, data: Observations) -> Statistics:
        """Return the statistics of observations whose labels are known."""

    @abstractmethod
    def tables(self) -> dict[str, Frequencies]:
        """Return the distributions over labels."""

    @abstractmethod
    def _both_losses(self, *data: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return each example's -log p(labels | x) and -log p(x, labels), and whether it counts."""

    @property
    def fitted(self) -> bool:
        return all(table.fitted for table in self.estimates())

    def update(self, statistics: Statistics, stage: Stage) -> None:
        if not self.emission.frozen:
            self.emission.solve(unnest("emission", statistics), stage)
        for name, table in self.tables().items():
            table.solve(statistics[name], stage)

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        first = {name: values.to(second[name].device) for name, values in first.items()}
        emitted = self.emission.merge(unnest("emission", first), unnest("emission", second))
        return {name: first[name] + second[name] for name in self.tables()} | nest("emission", emitted)

    def log_prior(self, statistics: Statistics, stage: Stage) -> Tensor | float:
        emitted = self.emission.log_prior(unnest("emission", statistics), stage)
        return sum((table.log_prior(stage) for table in self.tables().values()), emitted)

    def guess(self, data: Observations, restart: int, generator: Generator) -> Guess:
        return guesses.guess(self.emission, data, restart, generator, in_order=self._runs_in_order())

    def count_parameters(self) -> int:
        """Return the number of free parameters: structural zeros and frozen parts are not among them."""
        emitted = 0 if self.emission.frozen else self.emission.count_parameters()
        return emitted + sum(table.count_parameters() for table in self.tables().values())

    def hybrid_loss(self, x: Any, labels: Any, w: float, *, reduction: str = "mean", **options: Any) -> Tensor:
        """Return (1 - w) * -log p(labels | x) + w * -log p(x, labels), for a model made trainable.

        At ``w`` = 1 its minimum is the unsmoothed count, and at 0 that of the discriminative twin. The other arguments
        are those of ``loss``. An example that allows every label adds w * -log p(x).
        """
        if not 0 <= w <= 1:
            raise ValueError(f"expected w from 0 to 1, got {w}")
        conditional, joint, kept = self._both_losses(x, labels, **options)
        return reduce_losses(
            joint if w == 1 else conditional if w == 0 else (1 - w) * conditional + w * joint, kept, reduction
        )

    def aic(self, x: Any, **options: Any) -> float:
        """Return Akaike's criterion, 2 parameters - 2 log p(x), for data given as to ``fit``. Lower is better."""
        with torch.no_grad():
            return 2 * self.count_parameters() - 2 * float(self.log_likelihood(self.observe(x, **options)))

    def bic(self, x: Any, **options: Any) -> float:
        """Return Schwarz's criterion, parameters log(observations) - 2 log p(x); see :meth:`aic`."""
        data = self.observe(x, **options)
        with torch.no_grad():
            return self.count_parameters() * log(max(data.total_weight(), 1)) - 2 * float(self.log_likelihood(data))

    def _fit(self, data: Observations, options: em.Options, earlier: Statistics) -> None:
        """Fit to ``data`` together with the ``earlier`` statistics."""
        if data.num_rows == 0 and not earlier:
            raise ValueError("there is no row or step of positive weight to fit")
        # Tables made in inference mode could not be used in training later.
        with torch.inference_mode(False), torch.no_grad():
            if data.stage == "count":
                statistics = self.merge(earlier, self.count(data)) if earlier else self.count(data)
                self.update(statistics, "count")
                report = None
            else:
                data = data._replace(stage=common_stage([data.stage, "count"])) if earlier else data
                report, statistics = em.fit(self, data, options, earlier)
        self.statistics, self.fit_report = statistics, report
        if report is not None:
            report.warn(self)

    def _runs_in_order(self) -> bool:
        return False

    def _stack(self) -> Sequence[int]:
        """Return ``(restarts,)`` while EM has them stacked, and else ``()``."""
        table = next(iter(self.tables().values()))
        return table.value.shape[: -len(table.shape)]

    def _stacked(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Join one tensor for each restart."""
        return torch.stack(list(parts), axis) if self._stack() else parts[0]

    def _device(self) -> torch.device:
        return next(iter(self.tables().values())).value.device

    def _join_emission(self) -> None:
        """Move the new tables to the emission's device."""
        beside = next(chain(self.emission.buffers(), self.emission.parameters()), None)
        if beside is not None and beside.device != self._device():
            self.to(beside.device)

    @staticmethod
    def _require_possible(log_probabilities: Tensor, describe: Callable[[int], str]) -> None:
        """Refuse data to which the model gives no probability. The last axis numbers the rows or sequences."""
        if float(log_probabilities.sum()) == -inf and (impossible := log_probabilities == -inf).any():
            raise ValueError(
                f"{describe(int(impossible.nonzero()[0, -1]))} is impossible under the model: its values or labels "
                "need something that has probability 0"
            )

    def _scores(self, data: Observations) -> Tensor:
        """Return ``(rows, *stack, classes)`` float64 log p(x | class), and -inf where the labels rule a class out."""
        stack, count = self._stack(), self.emission.num_classes
        try:
            scores = self.emission.fitting_scores(data.x)
        except BadValue as error:
            raise data.located(error) from None
        if scores.shape != (data.num_rows, count * (stack[0] if stack else 1)):
            raise ValueError(f"expected one observation in each row or step, got {tuple(data.x.shape[1:])} values")
        scores, allowed = scores.view(data.num_rows, *stack, count), data.allowed(count)
        return scores if allowed is None else scores.where(allowed[:, None] if stack else allowed, -inf)

    def _emitted(self, data: Observations, weights: Tensor | None = None) -> Statistics:
        """Return the emission's statistics under ``(rows, *stack, classes)`` weights, or under the known labels."""
        if weights is None:
            shares = Shares(data.labels, data.weights, self.emission.num_classes)
        else:
            shares = Shares(None, weights.flatten(1).contiguous(), weights.shape[1:].numel())
        try:
            statistics = self.emission.tally(data.x, shares)
        except BadValue as error:
            raise data.located(error) from None
        if weights is not None and weights.dim() == 3:
            statistics = {name: values.unflatten(0, weights.shape[1:]) for name, values in statistics.items()}
        return nest("emission", statistics)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(
            {
                name: own.clone(memory_format=torch.contiguous_format)
                for name, own in nest(f"{prefix}statistics", self.statistics).items()
            }
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take the statistics as they come, since only the emission knows their names and shapes."""
        if any(name.startswith(prefix) for name in state):
            self.statistics = {name: own.clone() for name, own in unnest(f"{prefix}statistics", state).items()}
        others = {name: own for name, own in state.items() if not name.startswith(f"{prefix}statistics.")}
        super()._load_from_state_dict(others, prefix, *rest)
