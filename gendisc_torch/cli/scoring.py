"""Fitting one model to one split, and scoring it."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from sklearn.metrics import f1_score

from gendisc_torch.data import Examples
from gendisc_torch.data.labels import count_spans, mark_spans
from gendisc_torch.recipes import Predictor

_LEAST_PROBABILITY = 1e-15  # so that one sure mistake does not make the log loss infinite
_TOLERANCE = 1e-3  # on sentences, accuracy has settled long before the objective's last digits do


def fit(predictor: Predictor, train: Examples, callback: Callable[[float], object] | None = None) -> float:
    """Fit the model, and return the seconds that took, less those for the features.

    With a ``callback`` the time is to be shown, so a short fit first loads the kernels.
    """
    x = predictor.tensors(predictor.encoder.transform(train.inputs)).to(predictor.device)
    y = _numbers(train, predictor.labels).to(predictor.device)
    options = {} if predictor.recipe.generative else {"callback": callback, "tol": None if train.schema else _TOLERANCE}
    if callback is not None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            predictor.model.fit(x, y, max_iter=1)
        predictor.infer(train.take([0]))
    began = time.perf_counter()
    predictor.model.fit(x, y, **options)
    if y.is_cuda:
        torch.cuda.synchronize(y.device)
    return time.perf_counter() - began


def error_rate(predictor: Predictor, test: Examples) -> float:
    best = predictor.infer(test, probabilities=False)[0]
    return (best != _numbers(test, _all_names(predictor, test))).double().mean().item()


def score(predictor: Predictor, test: Examples, *, spans: bool) -> dict[str, float | None]:
    """Return the metrics over rows or words. The log loss is over those whose label the model knows."""
    began, (best, probabilities) = time.perf_counter(), predictor.infer(test)
    seconds, names = time.perf_counter() - began, _all_names(predictor, test)
    gold = _numbers(test, names)
    known = gold < len(predictor.labels)
    losses = -probabilities[known].gather(1, gold[known, None]).double().clamp(min=_LEAST_PROBABILITY).log()
    found: dict[str, Any] = {
        "accuracy": (best == gold).double().mean().item(),
        "macro_f1": float(f1_score(gold.numpy(), best.numpy(), average="macro")),
        "log_loss": losses.mean().item() + 0.0 if len(losses) else None,
        "predict_seconds": seconds,
    }
    if spans and mark_spans(names):
        predicted = [name or "O" for name in predictor.names(best)]
        right, *counts = count_spans(predicted, test.flat_labels(), [len(words) for words in test.inputs])
        found["span_f1"] = 2 * right / max(sum(counts), 1)
    return found


def _all_names(predictor: Predictor, examples: Examples) -> list[str]:
    return [*predictor.labels, *sorted(set(examples.flat_labels()) - set(predictor.labels))]


def _numbers(examples: Examples, names: list[str]) -> torch.Tensor:
    return torch.tensor(examples.label_numbers(names), dtype=torch.long)
