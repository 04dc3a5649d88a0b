"""Time logistic regression beside scikit-learn, and the CRFsuite stand-in beside sklearn-crfsuite.

Each answer is the objective that a fit ends at, and gendisc's must be at least as low.
"""

import argparse
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

os.environ["SCIPY_ARRAY_API"] = "1"  # lets scikit-learn take CUDA tensors; it is read at import

import corpora
import numpy as np
import sklearn
import sklearn.datasets
import sklearn.linear_model
import torch
from racing import Contender, Race, make_parser, report
from torch import Tensor

import gendisc_torch as gd
from gendisc_torch.interop import crfsuite
from gendisc_torch.matrices import as_tensor

RECIPE: dict[str, Any] = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "all_possible_transitions": True}


def lower_than_ours(theirs: Tensor, ours: Tensor) -> Tensor:
    """Fail the race if the peer ends lower by over 1e-7 of the objective, the rounding of float32 weights."""
    return (theirs < ours * (1 - 1e-7)).double().sum()


def dense(rows: int, features: int, classes: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    x, y = random.standard_normal((rows, features), np.float32), random.integers(classes, size=rows)
    x += 0.1 * random.standard_normal((classes, features), np.float32)[y]
    return x, y


TABLES = {
    "dense": lambda: dense(1_000_000, 256, 20),
    "binary": lambda: dense(300_000, 100, 2),
    "banking": lambda: corpora.banking()[0],
    "sms": lambda: corpora.sms()[0],
    "digits": lambda: sklearn.datasets.load_digits(return_X_y=True),
    "cancer": lambda: sklearn.datasets.load_breast_cancer(return_X_y=True),
}


def logistic(name: str, device: str) -> Iterator[Race]:
    x, y = TABLES[name]()
    y, data = np.array(y), [as_tensor(part, torch.device(device)) for part in (x, y)]
    on_cuda = device == "cuda" and isinstance(x, np.ndarray)  # scikit-learn takes only dense data there
    judge = gd.LogisticRegression(x.shape[1], int(y.max()) + 1).to(device, torch.float64).requires_grad_(False)

    def objective(weight: Any, bias: Any) -> Tensor:
        judge.load_state_dict({"weight": torch.as_tensor(weight), "bias": torch.as_tensor(bias)})
        return (judge.loss(*data, reduction="sum") + judge.penalty())[None]

    def ours() -> Contender:
        make = functools.partial(gd.LogisticRegression, x.shape[1], judge.num_classes)
        given = data if device == "cuda" else (x, y)
        return Contender(lambda: make().to(device).fit(*given), lambda model: objective(model.weight, model.bias))

    def theirs(**options: Any) -> Contender:
        make, given = functools.partial(sklearn.linear_model.LogisticRegression, **options), data if on_cuda else (x, y)
        return Contender(lambda: make().fit(*given), lambda model: objective(model.coef_, model.intercept_))

    entrants: dict[str, Any] = {
        "gendisc": ours,
        "scikit-learn": theirs,
        "with tol=1e-8": functools.partial(theirs, tol=1e-8, max_iter=300),
    }
    with sklearn.config_context(array_api_dispatch=on_cuda):
        yield Race(f"logistic {name}", f"{x.shape[0]},{x.shape[1]},{judge.num_classes}", entrants, lower_than_ours)


def crf(name: str) -> Iterator[Race]:
    """Race the whole fit. Then compare the optimisation alone, by the times that each logs for its iterations."""
    import sklearn_crfsuite

    x, y = corpora.english("train") if name == "english" else corpora.chunks("train")
    kinds, size = {"gendisc": crfsuite.CRF, "CRFsuite": sklearn_crfsuite.CRF}, f"{sum(map(len, y))} tokens"

    def enter(kind: Any) -> Contender:
        return Contender(lambda: kind(**RECIPE).fit(x, y), lambda model: [model.training_log_.last_iteration["loss"]])

    yield Race(
        f"crf {name}", size, {key: functools.partial(enter, kind) for key, kind in kinds.items()}, lower_than_ours
    )
    ours, theirs = (kind(**RECIPE).fit(x, y).training_log_.iterations for kind in kinds.values())
    needed = next(count for count, step in enumerate(ours, 1) if step["loss"] <= theirs[-1]["loss"])
    seconds = [sum(step["time"] for step in log) for log in (ours[:needed], theirs)]
    print(
        f"  optimisation to an objective of {theirs[-1]['loss']:.1f}: gendisc {seconds[0]:.2f} s in {needed} "
        f"iterations, CRFsuite {seconds[1]:.2f} s ({seconds[1] / seconds[0]:.1f}x)"
    )


def races(arguments: argparse.Namespace) -> Iterator[Race]:
    for name in arguments.tasks:
        try:
            yield from logistic(name, arguments.device) if name in TABLES else crf(name)
        except FileNotFoundError as error:
            print(f"{name} left out: {error.filename} is not at hand")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=sklearn.exceptions.ConvergenceWarning)
    arguments = make_parser(__doc__, [*TABLES, "english", "chunks"]).parse_args()
    report(races(arguments), arguments)
