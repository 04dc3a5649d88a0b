"""Naive Bayes with each emission, beside scikit-learn. A size is rows, features, classes, and a sparse row's entries.

A fit includes making the model. On the CPU both get the same NumPy or SciPy arrays. On a GPU the data start there,
for scikit-learn too where it can use them.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from racing import OURS, Contender, Race, Work, largest_difference, share_that_differ
from torch import Tensor

import gendisc_torch as gd
from gendisc_torch import matrices
from gendisc_torch.emissions import Categorical, Gaussian, Independent, Poisson

SYMBOLS = 8
SIZES = {
    "Gaussian": ["150,4,3", "5000,30,2", "70000,784,10", "20000,32,1024", "1000000,256,20"],
    "multinomial": ["300,2000,3,12", "4460,7706,2,13", "10000,2320,77,10", "50000,300,12", "1000000,100000,20,100"],
    "Bernoulli": ["4460,7706,2,13", "200000,30000,20,50"],
    "categorical": ["435,16,2", "500000,12,5"],
    "full Gaussian": ["150,4,3", "100000,48,10"],
    "tied Gaussian": ["150,4,3", "100000,48,10"],
    "spherical Gaussian": ["100000,48,10"],
    "Gaussian with NaN": ["100000,48,10"],
    "Poisson": ["100000,48,10", "100000,30000,20,50"],
    "mixed": ["100000,48,10"],
}
MODELS: dict[str, Callable[[int, int], gd.NaiveBayes]] = {
    "Gaussian": gd.GaussianNB,
    "multinomial": gd.MultinomialNB,
    "Bernoulli": gd.BernoulliNB,
    "categorical": lambda width, count: gd.CategoricalNB([SYMBOLS] * width, count),
    "full Gaussian": functools.partial(gd.GaussianNB, covariance="full"),
    "tied Gaussian": functools.partial(gd.GaussianNB, covariance="full", tied=True),
    "spherical Gaussian": functools.partial(gd.GaussianNB, covariance="spherical"),
    "Gaussian with NaN": gd.GaussianNB,
    "Poisson": lambda width, count: gd.NaiveBayes(Poisson(width, count)),
    "mixed": lambda width, count: gd.NaiveBayes(
        Independent([Gaussian(width // 2, count), Categorical([SYMBOLS] * (width // 2), count)])
    ),
}
PEERS = {
    "Gaussian": ("naive_bayes.GaussianNB", {}),
    "multinomial": ("naive_bayes.MultinomialNB", {}),
    "Bernoulli": ("naive_bayes.BernoulliNB", {}),
    "categorical": ("naive_bayes.CategoricalNB", {}),
    "full Gaussian": ("discriminant_analysis.QuadraticDiscriminantAnalysis", {"solver": "eigen"}),
    "tied Gaussian": ("discriminant_analysis.LinearDiscriminantAnalysis", {"solver": "lsqr"}),
}
TARGETS = {  # for fit and predict
    ("Gaussian", "cpu"): (3, 3),
    ("Gaussian", "cuda"): (4, 20),
    ("multinomial", "cpu"): (2, 2),
    ("multinomial", "cuda"): (300, 300),
}


class Problem:
    def __init__(self, kind: str, size: str, device: str) -> None:
        rows, self.width, self.count, *entries = map(int, size.split(","))
        self.kind, self.device, self.fitted = kind, device, dict[str, Any]()
        torch.manual_seed(0)
        with torch.device(device):
            self.y = torch.randperm(rows) % self.count
            self.x = self._sparse(*entries) if entries else self._dense()

    def _dense(self) -> Tensor:
        shape = len(self.y), self.width
        if "Gaussian" in self.kind:
            x = torch.randn(shape).add_(torch.randn(self.count, self.width)[self.y])
            return x.masked_fill_(torch.rand(shape) < 0.1, torch.nan) if "NaN" in self.kind else x
        symbols = (torch.randint(SYMBOLS // 2, shape) + torch.randint(4, (self.count, self.width))[self.y]) % SYMBOLS
        return symbols if self.kind == "categorical" else symbols.float()

    def _sparse(self, entries: int) -> Tensor:
        """Each row has one entry in each band of columns, and the first tells the class."""
        rows, band = len(self.y), self.width // entries
        columns = torch.randint(band, (rows, entries), dtype=torch.int32).add_(band * torch.arange(entries).int())
        columns[:, 0] = self.y
        counts = torch.randint(1, 4, (rows * entries,), dtype=torch.float32)
        return matrices.csr(torch.arange(rows + 1).int() * entries, columns.flatten(), counts, (rows, self.width))

    @functools.cached_property
    def arrays(self) -> tuple[Any, Any]:
        import scipy.sparse

        x, y = self.x.cpu(), self.y.cpu().numpy()
        if not matrices.is_sparse(x):
            return x.numpy(), y
        return scipy.sparse.csr_array(
            (x.values().numpy(), x.col_indices().numpy(), x.crow_indices().numpy()), x.shape
        ), y

    def enter(self, name: str, make: Callable[[], Any], x: Any, y: Any, step: str, share: float = 1) -> Contender:
        """A fit is checked by what it predicts for the first rows, and is kept for the steps that follow."""

        def fit() -> Any:
            self.fitted[name] = make().fit(x, y)
            return self.fitted[name]

        if step == "fit":
            sparse = isinstance(x, Tensor) and matrices.is_sparse(x)
            query = matrices.select_rows(x, torch.arange(len(y), device=y.device) < 200) if sparse else x[:200]
            return Contender(fit, lambda model: model.predict(query))
        model, rows = self.fitted[name] if name in self.fitted else fit(), x if share == 1 else x[: int(share * len(y))]
        return Contender(lambda: getattr(model, step)(rows), lambda found: found[:10_000], share)


def gendisc(step: str, problem: Problem, kind: str | None = None) -> Contender:
    def make() -> gd.NaiveBayes:
        model = MODELS[kind or problem.kind](problem.width, problem.count)
        return model if problem.device == "cpu" else model.to(problem.device)

    x, y = problem.arrays if problem.device == "cpu" else (problem.x, problem.y)
    x = problem.x.nan_to_num() if kind and "NaN" in problem.kind else x
    return problem.enter(kind or OURS, make, x, y, step)


def scikit_learn(step: str, problem: Problem) -> Contender:
    """On the host it predicts for a tenth of a million rows."""
    import sklearn

    (module, name), options = PEERS[problem.kind][0].split("."), PEERS[problem.kind][1]
    make = functools.partial(getattr(importlib.import_module(f"sklearn.{module}"), name), **options)
    on_cuda = problem.device == "cuda" and problem.kind == "Gaussian"
    sklearn.set_config(array_api_dispatch=on_cuda)
    x, y = (problem.x, problem.y) if on_cuda else problem.arrays
    return problem.enter("scikit-learn", make, x, y, step, 0.1 if len(y) >= 10**6 and not on_cuda else 1)


def least_work(step: str, size: str) -> Work:
    rows, width, count, *entries = map(int, size.split(","))
    numbers, operations = rows * (entries[0] if entries else width), 2 if entries else 3
    return Work(numbers * (8 if entries else 4) + 8 * rows, numbers * operations * (1 if step == "fit" else count))


def races(device: str) -> Iterator[Race]:
    for kind, sizes in SIZES.items():
        for size in sizes:
            make, headline = functools.partial(Problem, kind, size, device), size.startswith("1000000,")
            steps = ["fit", "predict", *["predict_proba"] * (headline or (size == sizes[0] and kind in PEERS))]
            for number, step in enumerate(steps):
                entrants, baselines = {OURS: functools.partial(gendisc, step)}, {}
                if kind in PEERS:
                    entrants["scikit-learn"] = functools.partial(scikit_learn, step)
                else:
                    plain = "multinomial" if kind == "Poisson" else "Gaussian"
                    baselines[f"its {plain}"] = functools.partial(gendisc, step, kind=plain)
                aimed = (kind, device) in TARGETS and number < 2 and (kind == "Gaussian" or size.count(",") == 3)
                yield Race(
                    f"{kind} {step}",
                    size,
                    make,
                    entrants,
                    largest_difference if "proba" in step else share_that_differ,
                    baselines,
                    {"scikit-learn": TARGETS[kind, device][number]} if aimed else {},
                    least_work(step, size) if headline and number < 2 else None,
                    f"{kind} naive Bayes, {step}" if headline and number < 2 else None,
                )
