"""Fitting the four models to one task, and reporting how they did."""

import textwrap
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from gendisc_torch.chain.packed import values_of
from gendisc_torch.cli.tasks import Split, Task
from gendisc_torch.emissions import Multinomial
from gendisc_torch.models import CRF, HMM, LinearCRF, LogisticRegression, MultinomialNB
from gendisc_torch.models.generative import GenerativeModel
from gendisc_torch.models.tagger import Tagger

Result = TypeVar("Result")

_SMOOTHING = 0.1  # on a treebank, 1 costs several points of accuracy
_TOLERANCE = 1e-3  # accuracy has settled long before the objective's last digits do
_TITLES = {"naive_bayes": "naive Bayes", "logistic_regression": "logistic regression", "hmm": "HMM", "crf": "CRF"}


def describe(task: Task) -> str:
    """Say what the task is."""
    sequences, steps = task.units
    train, test = (
        f"{len(split.counts):,} {sequences} ({len(split.tags):,} {steps})" for split in (task.train, task.test)
    )
    lines = [
        textwrap.fill(task.description, 100, break_on_hyphens=False),
        f"Training on {train}, testing on {test}; {task.num_tags} tags.",
    ]
    if unseen := int((task.test.tags == task.num_tags).sum()):
        lines.append(f"Test {steps} whose tag never occurs in training count as errors: there are {unseen:,}.")
    return "\n".join(lines) + "\n"


def compare(task: Task, device: torch.device) -> dict[str, Any]:
    """Fit and score each model, with a progress bar on standard error."""
    train, test, tags = task.train.to(device), task.test.to(device), task.num_tags
    counts, features = train.counts.values.shape[1], train.features.values.shape[1]
    models = {
        "naive_bayes": MultinomialNB(counts, tags, alpha=_SMOOTHING),
        "logistic_regression": LogisticRegression(features, tags),
        "hmm": HMM(Multinomial(counts, tags, alpha=_SMOOTHING), transition_alpha=_SMOOTHING),
        "crf": LinearCRF(features, tags),
    }
    results = {}
    with tqdm(
        total=len(models), leave=False, miniters=0, bar_format="{desc} |{bar:20}| {n}/{total} [{elapsed}{postfix}]"
    ) as bar:
        bar.set_description_str("loading kernels (the first run compiles them)")
        backend = _warm_up(train, tags)
        for name, model in models.items():
            bar.set_description_str(f"fitting {_TITLES[name]:19}")
            results[name] = _fit_and_score(model.to(device), train, test, bar)
            bar.set_postfix_str("", refresh=False)
            bar.update()
    return {"device": device.type, "backend": backend, "models": results}


def tabulate(report: dict[str, Any]) -> str:
    """Lay out what :func:`compare` returned."""
    rows = [f"{'model':21}{'fitted to':11}{'accuracy':>8}{'fit (s)':>10}{'predict (s)':>13}"]
    for name, result in report["models"].items():
        figures = f"{result['accuracy']:8.4f}{result['fit_seconds']:10.2f}{result['predict_seconds']:13.3f}"
        rows.append(f"{_TITLES[name]:21}{result['fitted_to']:11}{figures}")
    return "\n".join([*rows, "", f"Chains ran on the {report['backend']} backend ({report['device']})."])


def _fit_and_score(model: Any, train: Split, test: Split, bar: Any) -> dict[str, Any]:
    generative, tagger = isinstance(model, GenerativeModel), isinstance(model, Tagger)

    def inputs(split: Split) -> Any:
        x = split.counts if generative else split.features
        return x if tagger else x.values

    def show(objective: float) -> None:
        bar.set_postfix_str(f"objective {objective:,.1f}", refresh=False)
        bar.update(0)

    options = {} if generative else {"tol": _TOLERANCE, "callback": show}
    _, fit_seconds = _timed(lambda: model.fit(inputs(train), train.tags, **options), train.tags)
    with torch.no_grad():
        predicted, predict_seconds = _timed(
            lambda: (model.decode if tagger else model.predict)(inputs(test)), test.tags
        )
    return {
        "fitted_to": "p(x, y)" if generative else "p(y | x)",
        "accuracy": (values_of(predicted) == test.tags).double().mean().item(),
        "fit_seconds": fit_seconds,
        "predict_seconds": predict_seconds,
    }


def _warm_up(train: Split, num_tags: int) -> str:
    """Load the kernels, so that no model's time includes that, and return the backend's name."""
    scores = torch.zeros(len(train.tags), num_tags, device=train.tags.device)
    chain = CRF(num_tags).to(scores.device)(train.counts.with_values(scores))
    chain.loss(train.tags).backward()
    chain.decode()
    return str(chain.backend)


def _timed(work: Callable[[], Result], beside: Tensor) -> tuple[Result, float]:
    """Return the result and the seconds taken, having waited for the device that ``beside`` is on."""
    began, result = time.perf_counter(), work()
    if beside.is_cuda:
        torch.cuda.synchronize(beside.device)
    return result, time.perf_counter() - began
