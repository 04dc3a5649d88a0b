"""Logistic regression beside scikit-learn, and the feature CRF beside sklearn-crfsuite.

A fit's answer is the objective that it ends at, and gendisc's must be at least as low.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import corpora
import numpy as np
import torch
from racing import OURS, Contender, Entrant, Race, Work, largest_difference, share_that_differ
from torch import Tensor

import gendisc_torch as gd
from gendisc_torch.matrices import as_tensor

RECIPE: dict[str, Any] = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "all_possible_transitions": True}
SIZES = {  # rows, features, classes
    "cancer": "569,30,2",
    "digits": "1797,64,10",
    "SMS": "4460,7706,2",
    "BANKING77": "10003,2320,77",
    "binary": "300000,100,2",
    "dense": "1000000,256,20",
}


def lower_than_ours(theirs: Tensor, ours: Tensor) -> Tensor:
    """Fail the race if the peer ends lower by over 1e-7 of the objective, the rounding of float32 weights."""
    return (theirs < ours * (1 - 1e-7)).double().sum()


class Table:
    """On the CPU both libraries get ``arrays``. On a GPU, scikit-learn can take only dense ``tensors``."""

    def __init__(self, name: str, device: str) -> None:
        from sklearn import datasets

        rows, self.width, self.count = map(int, SIZES[name].split(","))
        loaders: dict[str, Callable[[], Any]] = {
            "cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
            "digits": lambda: datasets.load_digits(return_X_y=True),
            "SMS": lambda: corpora.sms()[0],
            "BANKING77": lambda: corpora.banking()[0],
        }
        if name in loaders:
            x, y = loaders[name]()
            self.arrays: Any = x, np.array(y)
            self.tensors = tuple(as_tensor(part, torch.device(device)) for part in self.arrays)
        else:
            torch.manual_seed(0)
            y = torch.randint(self.count, (rows,), device=device)
            x = torch.randn(self.count, self.width, device=device).mul_(0.1)[y]
            self.tensors = x.add_(torch.randn_like(x)), y
            self.arrays = self.tensors if device == "cuda" else (x.numpy(), y.numpy())
        self.device, self.models = device, dict[str, Any]()

    def enter(self, name: str, make: Callable[[], Any], given: Any, step: str) -> Contender:
        if step == "fit":
            return Contender(lambda: self.fit(name, make, given), self.objective)
        model = self.models[name] if name in self.models else self.fit(name, make, given)
        if name != OURS:  # the same weights, since scikit-learn stops short of the optimum
            for ours, theirs in ((self.models[OURS].weight, model.coef_), (self.models[OURS].bias, model.intercept_)):
                theirs[...] = ours.detach() if isinstance(theirs, Tensor) else ours.numpy(force=True)
        return Contender(lambda: model.predict_proba(given[0]), lambda found: found[:10_000])

    def fit(self, name: str, make: Callable[[], Any], given: Any) -> Any:
        self.models[name] = make().fit(*given)
        return self.models[name]

    @torch.no_grad()
    def objective(self, model: Any) -> Tensor:
        weight, bias = (model.coef_, model.intercept_) if hasattr(model, "coef_") else (model.weight, model.bias)
        judge = gd.LogisticRegression(self.width, self.count).to(self.device, torch.float64)
        judge.load_state_dict({"weight": torch.as_tensor(weight), "bias": torch.as_tensor(bias)})
        return (judge.loss(*self.tensors, reduction="sum") + judge.penalty())[None]


def logistic(step: str, table: Table) -> Contender:
    given = table.tensors if table.device == "cuda" else table.arrays
    return table.enter(OURS, lambda: gd.LogisticRegression(table.width, table.count).to(table.device), given, step)


def scikit_learn(step: str, table: Table, threads: int | None = None, **options: Any) -> Contender | None:
    """On small data its BLAS and OpenMP threads get in each other's way, so it is also tried with one of each."""
    import sklearn.linear_model
    import threadpoolctl  # type: ignore[import-untyped]

    on_cuda = table.device == "cuda" and table.tensors[0].layout == torch.strided
    sklearn.set_config(array_api_dispatch=on_cuda)
    make = functools.partial(sklearn.linear_model.LogisticRegression, **options)
    contender = table.enter("scikit-learn", make, table.tensors if on_cuda else table.arrays, step)
    if threads is not None:
        contender.run = threadpoolctl.ThreadpoolController().wrap(limits=threads)(contender.run)
    return None if on_cuda and threads else contender


class Treebank:
    """The first sentences of a part of UD English. ``models`` keeps each library's last fit."""

    def __init__(self, part: str, sentences: int | None, device: str) -> None:
        self.x, self.y = (own[:sentences] for own in corpora.english(part))
        self.device, self.models = device, dict[str, Any]()

    def fit(self, name: str) -> Any:
        if name == OURS:
            from gendisc_torch.interop.crfsuite import CRF
        else:
            from sklearn_crfsuite import CRF  # type: ignore[no-redef]
        self.models[name] = CRF(**RECIPE).fit(self.x, self.y)
        return self.models[name]

    def fitted(self, name: str) -> Any:
        return self.models[name] if name in self.models else self.fit(name)

    def optimising(self, model: Any) -> float:
        """Return the milliseconds that a model's log shows until it reaches CRFsuite's last objective, or its own."""
        goal, steps = self.models.get("CRFsuite", model).training_log_.last_iteration, model.training_log_.iterations
        needed = next((count for count, step in enumerate(steps, 1) if step["loss"] <= goal["loss"]), len(steps))
        return 1000 * float(sum(step["time"] for step in steps[:needed]))


def tagger(name: str, step: str, corpus: Treebank) -> Contender:
    """The two fits differ a little, so predictions are compared as tags."""
    if step in ("fit", "optimisation"):
        run = corpus.fitted if step == "optimisation" and name != OURS else corpus.fit
        clock = corpus.optimising if step == "optimisation" else None
        return Contender(lambda: run(name), lambda model: [model.training_log_.last_iteration["loss"]], clock=clock)
    model, sentences = corpus.fitted(name), corpus.x[:2000]
    method, classes = getattr(model, step), sorted(model.classes_)

    def numbered(rows: Any) -> list[int]:
        tags = (max(tag, key=tag.__getitem__) if isinstance(tag, dict) else tag for tag in itertools.chain(*rows))
        return [classes.index(tag) for tag in tags]

    if step.endswith("single"):
        return Contender(lambda: [method(sentence) for sentence in sentences[:100]], numbered)
    return Contender(lambda: method(sentences), numbered)


def linear_crf(corpus: Treebank, **options: Any) -> Contender:
    """Ten iterations on sparse features that are made beforehand."""
    from sklearn.feature_extraction import DictVectorizer

    features = DictVectorizer(dtype=np.float32).fit_transform(itertools.chain(*corpus.x))
    names, tags = np.unique(list(itertools.chain(*corpus.y)), return_inverse=True)
    x, y = (gd.Packed(own, [len(row) for row in corpus.y]).to(corpus.device) for own in (features, tags))
    make = functools.partial(gd.LinearCRF, features.shape[1], len(names), **options)
    return Contender(lambda: make().to(corpus.device).fit(x, y, max_iter=10), lambda _: None)


def races(device: str) -> Iterator[Race]:
    cuda = device == "cuda"
    for name, size in SIZES.items():
        make, label = functools.partial(Table, name, device), f"{name} {size}"
        entrants: dict[str, Entrant] = {
            OURS: functools.partial(logistic, "fit"),
            "scikit-learn": functools.partial(scikit_learn, "fit"),
        }
        if name != "dense":
            entrants["scikit-learn on one thread"] = functools.partial(scikit_learn, "fit", threads=1)
        if name in ("cancer", "SMS", "binary"):
            entrants["scikit-learn to 1e-8"] = functools.partial(
                scikit_learn, "fit", threads=None if cuda and name != "SMS" else 1, tol=1e-8, max_iter=300
            )
        rows, width, count = map(int, size.split(","))
        yield Race(
            "logistic fit",
            label,
            make,
            entrants,
            lower_than_ours,
            targets=dict.fromkeys(list(entrants)[1:], 3 if cuda else 2) if name in ("dense", "BANKING77") else {},
            work=Work(10 * 4 * rows * width, 10 * 4 * rows * width * count)
            if name == "dense"
            else None,  # ten gradients
            chart={"dense": "logistic regression, dense", "BANKING77": "logistic regression, sparse"}.get(name),
        )
        peers: dict[str, Any] = {OURS: logistic, "scikit-learn": scikit_learn}
        entrants = {name: functools.partial(enter, "predict_proba") for name, enter in peers.items()}
        yield Race("logistic predict_proba", label, make, entrants, largest_difference)

    targets = {"fit": 10 if cuda else 2, "optimisation": 50 if cuda else 3}
    for label, part, sentences in (("50 sentences", "dev", 50), ("UD English", "train", None)):
        corpus = functools.partial(Treebank, part, sentences, device)
        for step in ("fit", "optimisation", "predict", "predict_marginals", "predict_single"):
            aimed = step in targets and not sentences
            if step != "optimisation" or aimed:
                yield Race(
                    f"stand-in {step}",
                    label,
                    corpus,
                    {name: functools.partial(tagger, name, step) for name in (OURS, "CRFsuite")},
                    lower_than_ours if step in targets else share_that_differ,
                    targets={"CRFsuite": targets[step]} if aimed else {},
                    chart="feature CRF, from dicts" if aimed and step == "fit" else None,
                )
    for sentences in (50, 2000):
        yield Race(
            "LinearCRF transition features",
            f"{sentences} sentences",
            functools.partial(Treebank, "dev", sentences, device),
            {OURS: functools.partial(linear_crf, transition_features=True)},
            baselines={"without them": linear_crf},
        )
