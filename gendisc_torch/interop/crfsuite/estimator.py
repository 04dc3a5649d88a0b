"""The estimator: sklearn-crfsuite's arguments, methods and attributes."""

import itertools
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, cast

import numpy as np
import scipy.sparse
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from torch import Tensor
from torch.nn.functional import pad

from gendisc_torch.chain import LinearChain, Packed
from gendisc_torch.files import replacing
from gendisc_torch.fitting import FitReport, lbfgs
from gendisc_torch.interop.crfsuite import weights
from gendisc_torch.interop.crfsuite.attributes import Token, read_sequences, to_rows

_FORMAT = 1
_LABELS = (str, int, np.integer)
_NOT_LBFGS = [
    *(f"calibration_{name}" for name in ("eta", "rate", "samples", "candidates", "max_trials")),
    *("pa_type", "c", "error_sensitive", "averaging", "variance", "gamma", "trainer_cls"),
]


@dataclass(repr=False, eq=False)
class CRF(BaseEstimator):  # type: ignore[misc]
    """A linear-chain CRF on feature dicts, with CRFsuite's objective: summed loss + c1 |w|_1 + c2 |w|^2.

    The arguments are sklearn-crfsuite's, and None gives its default. ``epsilon``, ``linesearch`` and ``max_linesearch``
    steer CRFsuite's own solver to the same optimum, and are not used. ``model_filename`` names a file that ``fit``
    writes and that an unfitted estimator reads; its format is this library's.

    >>> crf = CRF(c2=0.1).fit([[{"word": "the"}, {"word": "cat", "length": 3}]], [["DET", "NOUN"]])
    >>> crf.predict_single([{"word": "the"}, {"word": "dog", "length": 3}])
    ['DET', 'NOUN']
    """

    algorithm: str | None = None
    min_freq: float | None = None
    all_possible_states: bool | None = None
    all_possible_transitions: bool | None = None
    c1: float | None = None
    c2: float | None = None
    max_iterations: int | None = None
    num_memories: int | None = None
    epsilon: float | None = None
    period: int | None = None
    delta: float | None = None
    linesearch: str | None = None
    max_linesearch: int | None = None
    calibration_eta: float | None = None
    calibration_rate: float | None = None
    calibration_samples: int | None = None
    calibration_candidates: int | None = None
    calibration_max_trials: int | None = None
    pa_type: int | None = None
    c: float | None = None
    error_sensitive: bool | None = None
    averaging: bool | None = None
    variance: float | None = None
    gamma: float | None = None
    verbose: bool = False
    model_filename: str | os.PathLike[str] | None = None
    keep_tempfiles: bool = False
    trainer_cls: Any = None

    def fit(self, X: Iterable[Any], y: Iterable[Sequence[str]], X_dev: Any = None, y_dev: Any = None) -> Self:
        """Train on sequences of feature dicts and their labels. With ``verbose``, score the holdout data."""
        if (X_dev is None) != (y_dev is None):
            raise ValueError("Pass both X_dev and y_dev to use the holdout data")
        clock: list[float] = []
        options, sequences = self._solver_options(clock), read_sequences(X)
        labels = _flat_labels(sequences, y)
        if not labels:
            raise ValueError("there is no token to fit")
        classes, numbers = {label: tag for tag, label in enumerate(dict.fromkeys(labels))}, dict[str, int]()
        tags = Packed(np.array([classes[label] for label in labels]), [len(tokens) for tokens in sequences])
        selection = weights.Selection(
            self.min_freq or 0, bool(self.all_possible_states), bool(self.all_possible_transitions)
        )
        penalties = float(self.c1 or 0), 1.0 if self.c2 is None else float(self.c2)
        x = scipy.sparse.csr_array(to_rows(sequences, numbers, grow=True), (len(labels), max(len(numbers), 1)))
        clock.append(time.perf_counter())
        states, transitions, report = weights.train(x, tags, len(classes), selection, *penalties, options)
        used = states[: len(numbers)].any(1)
        self.__dict__.pop("_derived", None)
        self._model = {
            "format": _FORMAT,
            "classes": [label.item() if isinstance(label, np.generic) else label for label in classes],
            "attributes": {name: column for column, name in enumerate(itertools.compress(numbers, used.tolist()))},
            "states": states[: len(numbers)][used],
            "transitions": transitions.clone(),
            "report": [report.converged, report.reason, report.history],
            "seconds": [later - earlier for earlier, later in itertools.pairwise(clock)],
        }
        if self.model_filename is not None:
            with replacing(self.model_filename) as draft:
                torch.save(self._model, draft)
        if self.verbose:
            print(f"Stopped after {report.iterations} iterations: {report.reason}")
            if X_dev is not None:
                print(f"Accuracy on the holdout data: {self.score(X_dev, y_dev):.4f}")
        return self

    def predict(self, X: Iterable[Any]) -> Any:
        """Return an object array of each sequence's best labels."""
        best = self._chain(X).decode()
        return _by_sequence(list(map(self._fitted()["classes"].__getitem__, best.values.tolist())), best)

    def predict_single(self, xseq: Sequence[Token]) -> list[str]:
        return list(map(self._fitted()["classes"].__getitem__, self._single_chain(xseq).decode().tolist()[0]))

    def predict_marginals(self, X: Iterable[Any]) -> Any:
        """Return an object array with, for each token of each sequence, a dict of the labels' probabilities."""
        marginals = self._chain(X).marginals()
        return _by_sequence(self._by_label(marginals.values), marginals)

    def predict_marginals_single(self, xseq: Sequence[Token]) -> list[dict[str, float]]:
        return self._by_label(self._single_chain(xseq).marginals()[0])

    def score(self, X: Iterable[Any], y: Iterable[Sequence[str]]) -> float:
        """Return the share of tokens that are labelled rightly."""
        predicted = self.predict(X)
        pairs = zip(itertools.chain.from_iterable(predicted), _flat_labels(predicted, y), strict=True)
        return float(np.mean([found == label for found, label in pairs]))

    @property
    def classes_(self) -> list[str] | None:
        """The labels, in the order of their first appearance. Like the other results, None before ``fit``."""
        return (model := self._loaded()) and list(model["classes"])

    @property
    def attributes_(self) -> list[str] | None:
        """The attributes that have a weight other than 0."""
        return (model := self._loaded()) and list(model["attributes"])

    @property
    def num_attributes_(self) -> int | None:
        return (model := self._loaded()) and len(model["attributes"])

    @property
    def state_features_(self) -> dict[tuple[str, str], float] | None:
        """The weights other than 0, by attribute and label."""
        return self._named_weights("states", "attributes")

    @property
    def transition_features_(self) -> dict[tuple[str, str], float] | None:
        """The weights other than 0, by label and next label."""
        return self._named_weights("transitions", "classes")

    @property
    def size_(self) -> int | None:
        """The bytes of the weights and the attributes' names."""
        if (model := self._loaded()) is None:
            return None
        return int(model["states"].nbytes + model["transitions"].nbytes) + sum(map(len, model["attributes"]))

    @property
    def fit_report_(self) -> FitReport | None:
        """Why training stopped, and the objective at each iteration."""
        return (model := self._loaded()) and FitReport(*model["report"])

    @property
    def training_log_(self) -> SimpleNamespace | None:
        """``iterations``, a list of dicts of ``num``, ``loss`` and ``time``, and ``last_iteration``."""
        if (report := self.fit_report_) is None:
            return None
        times = enumerate(zip(report.history, [0.0, *self._fitted()["seconds"]], strict=True))
        steps = [{"num": number, "loss": loss, "time": seconds} for number, (loss, seconds) in times]
        return SimpleNamespace(iterations=steps[1:], last_iteration=steps[-1])

    def __sklearn_is_fitted__(self) -> bool:
        return self._loaded() is not None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_derived"}

    def _solver_options(self, clock: list[float]) -> lbfgs.Options:
        """Check the options. The solver will add the time of each iteration to ``clock``."""
        if self.algorithm not in (None, "lbfgs"):
            raise ValueError(f"algorithm={self.algorithm!r} is not supported: only 'lbfgs' is")
        for name in _NOT_LBFGS:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is not an option of 'lbfgs', the only algorithm supported")
        least = {"c1": 0, "c2": 0, "delta": 0, "max_iterations": 0, "period": 0, "num_memories": 1}
        for name, bound in least.items():
            if getattr(self, name) is not None and not bound <= getattr(self, name) < inf:
                raise ValueError(f"expected a finite {name} of at least {bound}, got {getattr(self, name)}")

        def show(value: float) -> None:
            clock.append(time.perf_counter())
            if self.verbose:
                print(f"Iter {len(clock) - 1:<4} time={clock[-1] - clock[-2]:.2f} loss={value:.2f}")

        tol = 0 if self.period == 0 else 1e-5 if self.delta is None else self.delta
        return lbfgs.Options(
            int(self.max_iterations or sys.maxsize), tol, show, int(self.num_memories or 10), int(self.period or 10)
        )

    def _loaded(self) -> Any:
        if not hasattr(self, "_model") and self.model_filename is not None and os.path.exists(self.model_filename):
            self._model = _load(Path(self.model_filename))
        return getattr(self, "_model", None)

    def _fitted(self) -> Any:
        if (model := self._loaded()) is None:
            raise NotFittedError("this CRF is not fitted: call fit, or pass the model_filename of one that is")
        return model

    def _chain(self, X: Iterable[Any]) -> LinearChain[Packed]:
        scores, transitions = self._scores(sequences := read_sequences(X))
        return LinearChain(Packed(scores, [len(tokens) for tokens in sequences]), transitions)

    def _single_chain(self, xseq: Sequence[Token]) -> LinearChain[Tensor]:
        scores, transitions = self._scores(read_sequences([xseq]))
        return LinearChain(scores[None], transitions)

    def _scores(self, sequences: Sequence[Sequence[Token]]) -> tuple[Tensor, Tensor]:
        """Return the tokens' scores and the transitions, in float64. Reading the dicts outweighs any gain of a GPU."""
        model, derived = self._fitted(), self.__dict__.setdefault("_derived", {})
        if "float64" not in derived:
            derived["float64"] = pad(model["states"].double(), (0, 0, 1, 0)), model["transitions"].double()
        table, transitions = derived["float64"]
        return weights.score(to_rows(sequences, model["attributes"], grow=False), table), transitions

    def _by_label(self, marginals: Tensor) -> list[dict[str, float]]:
        """Read the numbers from one flat view. A list for each token would set off full garbage collections."""
        classes, numbers = self._fitted()["classes"], iter(marginals.flatten().numpy().data)
        return [dict(zip(classes, numbers, strict=False)) for _ in range(len(marginals))]

    def _named_weights(self, table: str, rows: str) -> dict[tuple[str, str], float] | None:
        """Build the dict once for each fit, since programs look it up in loops."""
        if (model := self._loaded()) is None:
            return None
        if table not in (named := self.__dict__.setdefault("_derived", {})):
            names, values = list(model[rows]), model[table]
            pairs = zip(values.nonzero().tolist(), values[values != 0].tolist(), strict=True)
            named[table] = {(names[row], model["classes"][tag]): value for (row, tag), value in pairs}
        return cast(dict[tuple[str, str], float], named[table])


def _flat_labels(sequences: Sequence[Sequence[Any]], y: Iterable[Sequence[str]]) -> list[Any]:
    """Return all the labels, having checked that there is one for each token."""
    rows = list(y)
    if len(rows) != len(sequences):
        raise ValueError(f"X has {len(sequences)} sequences, but y has {len(rows)}")
    for row, (tokens, labels) in enumerate(zip(sequences, rows, strict=True)):
        if len(tokens) != len(labels):
            raise ValueError(f"X[{row}] has {len(tokens)} tokens, but y[{row}] has {len(labels)} labels")
        if isinstance(labels, str) or not all(issubclass(kind, _LABELS) for kind in set(map(type, labels))):
            raise ValueError(f"y[{row}] is {labels!r}, but y holds a list of labels, as text, for each sequence")
    return list(itertools.chain.from_iterable(rows))


def _by_sequence(values: list[Any], like: Packed) -> Any:
    return np.array([values[first:stop] for first, stop in itertools.pairwise(like.offsets.tolist())], dtype=object)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(4) == b"lCRF":
            raise ValueError(f"{path} is in CRFsuite's own format, which is not read: fit the model again")
    model = torch.load(path, weights_only=True)
    if not isinstance(model, dict) or model.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a CRF saved by this version of gendisc_torch")
    return model
