"""Time naive Bayes beside scikit-learn. A fit includes making the model; on the CPU both get the same arrays."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

os.environ["SCIPY_ARRAY_API"] = "1"  # lets scikit-learn take CUDA tensors; it is read at import

import numpy as np
import scipy.sparse
import sklearn
import sklearn.naive_bayes
from racing import Contender, Race, largest_difference, make_parser, report, share_that_differ

import gendisc_torch as gd
from gendisc_torch.matrices import as_tensor

SIZES = {  # rows, features, classes, and entries in a sparse row
    "gaussian": ["150,4,3", "5000,30,2", "70000,784,10", "1000000,256,20"],
    "multinomial": ["300,2000,3,12", "4460,7706,2,13", "10000,2320,77,10", "1000000,100000,20,100"],
    "bernoulli": ["4460,7706,2,13", "200000,30000,20,50"],
    "categorical": ["435,16,2", "500000,12,5"],
}
SYMBOLS = 8


def make_data(task: str, rows: int, features: int, classes: int, entries: int = 0) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    y = random.permutation(rows) % classes
    if task == "gaussian":
        x = random.standard_normal((rows, features), np.float32)
        x += random.standard_normal((classes, features), np.float32)[y]
        return x, y
    if task == "categorical":
        return (random.integers(SYMBOLS // 2, size=(rows, features)) + y[:, None]) % SYMBOLS, y
    band = features // entries  # one entry in each band of columns; the first tells the class
    columns = random.integers(band, size=(rows, entries), dtype=np.int32) + band * np.arange(entries, dtype=np.int32)
    columns[:, 0] = y
    counts = random.integers(1, 4, size=rows * entries, dtype=np.int8).astype(np.float32)
    offsets = np.arange(rows + 1, dtype=np.int32) * entries
    return scipy.sparse.csr_array((counts, columns.ravel(), offsets), (rows, features)), y


def enter(make: Callable[[], Any], x: Any, y: Any, query: Any, step: str) -> Contender:
    """A fit is checked by what it predicts for ``query``."""
    if step == "fit":
        return Contender(lambda: make().fit(x, y), lambda model: model.predict(query))
    return Contender(functools.partial(getattr(make().fit(x, y), step), x))


def make_ours(task: str, features: int, classes: int, device: str) -> Any:
    kinds: dict[str, Any] = {"gaussian": gd.GaussianNB, "multinomial": gd.MultinomialNB, "bernoulli": gd.BernoulliNB}
    model = gd.CategoricalNB([SYMBOLS] * features, classes) if task == "categorical" else kinds[task](features, classes)
    return model if device == "cpu" else model.to(device)


def races(arguments: argparse.Namespace) -> Iterator[Race]:
    for task in arguments.tasks:
        for size in arguments.sizes or SIZES[task]:
            rows, features, classes, *entries = map(int, size.split(","))
            x, y = make_data(task, rows, features, classes, *entries)
            arrays = data = x, y, x[:200]
            if arguments.device == "cuda":
                data = tuple(as_tensor(array, arguments.device) for array in arrays)  # type: ignore[assignment]
            on_cuda = arguments.device == "cuda" and task == "gaussian"  # the one that scikit-learn can run there
            ours = functools.partial(make_ours, task, features, classes, arguments.device)
            theirs = getattr(sklearn.naive_bayes, f"{task.title()}NB")
            for step in ("fit", "predict", "predict_proba"):
                entrants = {
                    "gendisc": functools.partial(enter, ours, *data, step),
                    "scikit-learn": functools.partial(enter, theirs, *(data if on_cuda else arrays), step),
                }
                with sklearn.config_context(array_api_dispatch=on_cuda):
                    yield Race(
                        f"{task} {step}", size, entrants, largest_difference if "proba" in step else share_that_differ
                    )


if __name__ == "__main__":
    parser = make_parser(__doc__, list(SIZES))
    parser.add_argument("--sizes", nargs="+", metavar="ROWS,FEATURES,CLASSES[,ENTRIES]")
    arguments = parser.parse_args()
    report(races(arguments), arguments)
