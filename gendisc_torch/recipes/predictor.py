"""A model with all that it needs to label raw data, and the checkpoint that holds it."""

import dataclasses
import itertools
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.checks import IGNORE
from gendisc_torch.data import images, reading
from gendisc_torch.data.encoders import Encoder, ImageEncoder, StepEncoder, TableEncoder, WordEncoder
from gendisc_torch.data.examples import Examples, Schema
from gendisc_torch.data.source import fault
from gendisc_torch.files import replacing
from gendisc_torch.graph import grid
from gendisc_torch.models.tagger import Tagger
from gendisc_torch.recipes.recipe import Recipe

FORMAT = 1
"""The version of what a checkpoint holds under ``"gendisc"``, which includes the meaning of the features' names."""

_ENCODERS = {kind.__name__: kind for kind in (TableEncoder, WordEncoder, StepEncoder, ImageEncoder)}
_BATCH = 2048  # examples labelled at once
_PIXELS = 2**20  # likewise


class Origin(NamedTuple):
    """How the training data were come by, so that scoring on their held-out part cannot take in the rest."""

    sample: Any = None  # the name of the bundled task
    holdout: float = 0.0
    seed: int = 0
    layout: Any = None  # the fields of a Layout


@dataclasses.dataclass(repr=False)
class Predictor:
    """Labels raw data: a list of texts, of rows as lists or dicts, of sentences as strings or words, or of images.

    Attributes:
        labels: The names of the classes, tags or states.
        scheme: The tagging scheme whose constraints the model has.
        schema: A table's columns, and None for sentences.
        model: The torch module.
    """

    recipe: Recipe
    encoder: Encoder
    labels: list[str]
    scheme: str | None
    schema: Schema | None
    origin: Origin = dataclasses.field(default_factory=Origin)

    def __post_init__(self) -> None:
        self.model = self.recipe.build(self.encoder, self.labels, self.scheme)
        self.device = torch.device("cpu")

    @classmethod
    def prepare(cls, recipe: Recipe, train: Examples, scheme: str | None = None) -> Self:
        """Learn the features and the labels' names from ``train``, and make a model that is yet to be fitted."""
        labels = (
            sorted(set(train.flat_labels())) if recipe.supervised else [str(state) for state in range(recipe.states)]
        )
        return cls(recipe, recipe.fit_encoder(train), labels, scheme, train.schema)

    def to(self, device: torch.device | str) -> Self:
        self.model.to(device)
        self.device = torch.device(device)
        return self

    def predict(self, raw: Any) -> list[Any]:
        """Return a label for each text or row, a list of tags for each sentence, or rows of them for each image."""
        examples = self._examples(raw)
        return self.by_example(examples, self.names(self.infer(examples, probabilities=False)[0]))

    def predict_proba(self, raw: Any) -> list[Any]:
        """Return a dict of the labels' probabilities for each text, row, word or pixel, grouped as by ``predict``."""
        examples = self._examples(raw)
        rows = self.infer(examples)[1].tolist()
        return self.by_example(examples, [dict(zip(self.labels, row, strict=True)) for row in rows])

    @torch.no_grad()
    def infer(self, examples: Examples, *, probabilities: bool = True) -> tuple[Tensor, Tensor]:
        """Return the number of the best label of each row, word or pixel, and the labels' probabilities, on the CPU."""
        best, found = [torch.empty(0, dtype=torch.long)], [torch.empty(0, len(self.labels))]
        size, model = _BATCH if self.recipe.supervised else max(len(examples), 1), self.model.eval()
        if examples.are_images:
            size = max(1, _PIXELS // examples.inputs[0][..., 0].size)
        for first in range(0, len(examples), size):
            x = self.tensors(self.encoder.transform(examples.inputs[first : first + size])).to(self.device)
            if isinstance(model, Tagger):
                chain = model(x)
                best.append(chain.decode().values.cpu())
                found += [chain.marginals().values.cpu()] if probabilities else []
            elif examples.are_images:
                graph = model(**as_grid(x))
                best.append(graph.decode().flatten().cpu())
                found += [graph.marginals().flatten(0, 1).cpu()] if probabilities else []
            else:
                found.append(model.predict_proba(x).cpu())
                best.append(found[-1].argmax(1).where(found[-1].any(1), IGNORE))
        return torch.cat(best), torch.cat(found)

    def tensors(self, encoded: Any) -> Any:
        return encoded.tensors(packed=isinstance(self.model, Tagger))

    def names(self, numbers: Tensor) -> list[str | None]:
        """Return the labels' names, and None where the model finds every label impossible."""
        return [None if number == IGNORE else self.labels[number] for number in numbers.tolist()]

    @staticmethod
    def by_example(examples: Examples, values: list[Any]) -> list[Any]:
        """Group what was found for each word into sentences, or each pixel into images. Rows stay as they are."""
        if examples.schema:
            return values
        if examples.are_images:
            return list(np.fromiter(values, object).reshape(-1, *examples.inputs[0].shape[:2]).tolist())
        ends = itertools.accumulate(map(len, examples.inputs), initial=0)
        return [values[first:stop] for first, stop in itertools.pairwise(ends)]

    def describe(self) -> dict[str, Any]:
        """Return all but the weights, as plain data."""
        return {
            "format": FORMAT,
            "recipe": dataclasses.asdict(self.recipe),
            "encoder": [
                type(self.encoder).__name__,
                {f.name: getattr(self.encoder, f.name) for f in dataclasses.fields(self.encoder)},
            ],
            "labels": self.labels,
            "scheme": self.scheme,
            "schema": self.schema and self.schema._asdict(),
            "origin": self.origin._asdict(),
        }

    def save(self, path: str | Path) -> None:
        with replacing(path) as draft:
            torch.save({"gendisc": self.describe(), "state_dict": self.model.state_dict(prefix="model.")}, draft)

    @property
    def takes_images(self) -> bool:
        return isinstance(self.encoder, ImageEncoder)

    def _examples(self, raw: Any) -> Examples:
        return images.from_arrays("the input", raw) if self.takes_images else reading.from_python(raw, self.schema)

    def __repr__(self) -> str:
        return f"Predictor({self.recipe.name}, {len(self.labels)} labels)"


def as_grid(x: Tensor) -> dict[str, Any]:
    """Return a ``GraphCRF``'s arguments for ``(batch, height, width, channels)`` images."""
    return {"x": x.flatten(1, 2), "structure": grid(x.shape[1], x.shape[2], device=x.device)}


def load(path: str | Path, *, device: torch.device | str = "cpu") -> Predictor:
    """Open a checkpoint of ``gendisc fit`` or ``gendisc compare --save``. No code in the file is run."""
    return restore(read_checkpoint(path)).to(device)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            whole = zipfile.is_zipfile(file) and file.seek(0) == 0
            checkpoint = torch.load(file, map_location="cpu", weights_only=True) if whole else None
        except (pickle.UnpicklingError, RuntimeError):
            checkpoint = None
    if not isinstance(checkpoint, dict) or "gendisc" not in checkpoint:
        raise fault(str(path), None, "this is not a whole checkpoint of the gendisc command")
    if (version := checkpoint["gendisc"]["format"]) > FORMAT:
        raise fault(str(path), None, f"its format is version {version}, but this release reads up to {FORMAT}: upgrade")
    return checkpoint


def restore(checkpoint: dict[str, Any]) -> Predictor:
    saved = checkpoint["gendisc"]
    (kind, fields), schema = saved["encoder"], saved["schema"] and Schema(**saved["schema"])
    predictor = Predictor(
        Recipe(**saved["recipe"]), _ENCODERS[kind](**fields), saved["labels"], saved["scheme"], schema
    )
    predictor.origin, state = Origin(**saved["origin"]), checkpoint["state_dict"]
    predictor.model.load_state_dict({name[6:]: own for name, own in state.items() if name.startswith("model.")})
    return predictor
