"""Expectation-maximisation (Dempster, Laird and Rubin, 1977), with restarts that run as one batch.

For a batch of restarts, every table of the model is given a leading axis. The same steps then serve all of them.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from gendisc_torch.emissions import Emission, Statistics
from gendisc_torch.emissions.estimates import Part, Stage
from gendisc_torch.fitting.guesses import Guess
from gendisc_torch.fitting.observations import Observations
from gendisc_torch.fitting.report import FitReport

_RESTARTS = 4
_TOLERANCE = 1e-9  # nats for each observation
_GRACE = 20  # iterations before a restart can be given up


class Latent(Part, ABC):
    """What EM asks of a model. Results have a leading axis while restarts are stacked."""

    emission: Emission

    @abstractmethod
    def guess(self, data: Observations, restart: int, generator: Generator) -> Guess:
        """Return a restart's first guess."""

    @abstractmethod
    def count_guesses(self, data: Observations, guesses: Sequence[Guess]) -> Statistics:
        """Return the statistics from which the restarts begin."""

    @abstractmethod
    def expect(self, data: Observations) -> tuple[Statistics, Tensor]:
        """Return the expected statistics and the log-likelihood: the E-step."""

    @abstractmethod
    def log_likelihood(self, data: Observations) -> Tensor:
        """Return the log-probability of the observations and of what is known of their labels."""

    @abstractmethod
    def update(self, statistics: Statistics, stage: Stage) -> None:
        """Set the parameters to the estimate from ``statistics``: the M-step."""

    @abstractmethod
    def log_prior(self, statistics: Statistics, stage: Stage) -> Tensor | float:
        """Return what smoothing adds to the objective."""

    @abstractmethod
    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        """Return the statistics of two batches together."""


class Options(NamedTuple):
    """The arguments of ``fit`` that only EM reads; ``HMM.fit`` describes them."""

    n_init: int | None
    max_iter: int
    tol: float | None
    seed: int | None
    generator: Generator | None
    warm_start: bool


class _Outcome(NamedTuple):
    report: FitReport
    values: list[Tensor]  # those of the tables
    statistics: Statistics  # what they were estimated from


def fit(model: Latent, data: Observations, options: Options, earlier: Statistics) -> tuple[FitReport, Statistics]:
    """Run EM, holding the ``earlier`` statistics fixed. After an error the model is as it was.

    Returns:
        The best restart's report, and the statistics from which its parameters follow.
    """
    if (options.n_init is not None and options.n_init < 1) or options.max_iter < 1:
        raise ValueError(f"expected n_init and max_iter of at least 1, got {options.n_init} and {options.max_iter}")
    tables, restore = model.estimates(), remember(model)
    fresh = [t for t in tables if not (t.frozen or t.given or (options.warm_start and t.fitted))]
    restarts = (options.n_init or _default_restarts(data, model.emission.num_classes)) if fresh else 1
    generator, size = make_generator(options.seed, options.generator), _stack_size(model, data)
    best: _Outcome | None = None
    try:
        for first in range(0, restarts, size):
            numbers = range(first, min(first + size, restarts))
            for table in tables if len(numbers) > 1 else ():
                table.value = table.value.expand(len(numbers), *table.shape)
            for table in fresh:
                table.fitted = False
            if fresh:
                start(model, model.count_guesses(data, [model.guess(data, number, generator) for number in numbers]))
            with torch.inference_mode(model.emission.can_stack()), torch.no_grad():  # it makes small steps cheaper
                best = _climb(model, data, len(numbers), options, earlier, best)
            restore()
        assert best is not None
        if not model.emission.can_stack():  # it keeps its parameters where it likes
            model.update(best.statistics, data.stage)
    except BaseException:
        restore()
        raise
    for table, value in zip(tables, best.values, strict=True):
        table.assign(value.clone())
    return best.report, {name: values.clone() for name, values in best.statistics.items()}


def start(model: Latent, statistics: Statistics) -> None:
    """Estimate the tables that are not fitted from the statistics of a guess."""
    held = [table for table in model.estimates() if table.fitted and not table.frozen]
    for table in held:
        table.frozen = True
    try:
        model.update(statistics, "start")
    finally:
        for table in held:
            table.frozen = False


def make_generator(seed: int | None, generator: Generator | None) -> Generator:
    """Return a CPU generator seeded by ``seed``, by a draw from ``generator``, or by one from torch's own."""
    if seed is None:
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))
    elif generator is not None:
        raise ValueError("expected seed or generator, got both")
    return Generator().manual_seed(seed)


def _climb(
    model: Latent, data: Observations, count: int, options: Options, earlier: Statistics, best: _Outcome | None
) -> _Outcome | None:
    """Iterate ``count`` stacked restarts until each stops. Return the best of them, or ``best`` if it is better."""
    tol = _TOLERANCE * data.total_weight() if options.tol is None else options.tol
    histories: list[list[float]] = [[] for _ in range(count)]
    tables, used = model.estimates(), earlier
    for remaining in range(options.max_iter, -1, -1):
        statistics, likelihood = model.expect(data) if remaining else (used, model.log_likelihood(data))
        statistics = model.merge(earlier, statistics) if earlier and remaining else statistics
        objectives = (likelihood + model.log_prior(statistics, data.stage)).view(-1).tolist()
        leader, running = max(-math.inf if best is None else best.report.objective, *objectives), []
        for index, (history, objective) in enumerate(zip(histories, objectives, strict=True)):
            if math.isnan(objective):
                raise ValueError(f"the log-likelihood is NaN after {len(history)} steps of EM: check the emission")
            gain = abs(objective - history[-1]) if history else math.inf
            history.append(objective)
            if remaining and not gain < tol:
                if len(history) <= _GRACE or objective + gain * remaining >= leader:  # else it cannot catch up
                    running.append(index)
            elif best is None or objective > best.report.objective:
                reason = (
                    f"a step gained less than tol={tol:.3g}"
                    if remaining
                    else f"max_iter={options.max_iter} was reached"
                )
                own = index if count > 1 else ...
                values = [table.value[own] for table in tables]
                best = _Outcome(FitReport(remaining > 0, reason, history), values, _select(used, own))
        if not running:
            break
        if len(running) < len(histories):
            histories, statistics = [histories[i] for i in running], _select(statistics, running)
            for table in tables:
                table.value = table.value[running]
        model.update(used := statistics, data.stage)
    return best


def _select(statistics: Statistics, restarts: Any) -> Statistics:
    return {name: values[restarts] for name, values in statistics.items()}


def _default_restarts(data: Observations, num_classes: int) -> int:
    """Return 1 if every class has a row of its own to start from."""
    allowed = data.allowed(num_classes)
    return 1 if allowed is not None and allowed[allowed.sum(1) == 1].any(0).all() else _RESTARTS


def _stack_size(model: Latent, data: Observations) -> int:
    """Return how many restarts run at once. More would cost memory, and gain nothing once the device is busy."""
    count, sequences = model.emission.num_classes, 0 if data.lengths is None else len(data.lengths)
    numbers = data.num_rows * count + sequences * count**2 + sum(table.value.numel() for table in model.estimates())
    return max(1, (2**20 if data.x.is_cpu else 2**25) // numbers) if model.emission.can_stack() else 1


def remember(model: Latent) -> Callable[[], None]:
    """Return a function that puts the model back as it is now. Tables are replaced, never changed, so need no copy."""
    tables = [(t, t.value, t.fitted, None if t.adjustment is None else t.adjustment.clone()) for t in model.estimates()]
    state = None if model.emission.can_stack() else copy.deepcopy(model.emission.state_dict())

    def restore() -> None:
        for table, value, fitted, adjustment in tables:
            table.value, table.fitted = value, fitted
            if table.adjustment is not None and adjustment is not None:
                table.adjustment.detach().copy_(adjustment)
        if state is not None:
            model.emission.load_state_dict(state)

    return restore
