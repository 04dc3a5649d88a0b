"""A user's files as a LightningDataModule."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from gendisc_torch.chain import Packed
from gendisc_torch.data import Examples, Layout, images, labels, reading, samples
from gendisc_torch.recipes import Predictor, Recipe
from gendisc_torch.recipes.predictor import Origin, as_grid

_GUESSED = Layout()


class FileDataModule(LightningDataModule):
    """Reads and encodes a user's files. Call :meth:`prepare` or :meth:`use` before a Trainer does.

    Args:
        train: The file to train on.
        val: The file to validate on. By default it is a part of the training file.
        test: The file to test on. By default it is the same as for validation.
        predict: The file to label.
        sample: The bundled task that is used if there is no training file.
        holdout: The share of the training file that is held out if there is no ``val``.
        batch_size: Rows, sentences or images in a batch.
        seed: Chooses what is held out.
        layout: How the files are laid out.
    """

    def __init__(
        self,
        train: Path | None = None,
        *,
        val: Path | None = None,
        test: Path | None = None,
        predict: Path | None = None,
        sample: samples.Sample | None = None,
        holdout: float = 0.1,
        batch_size: int = 64,
        seed: int = 0,
        layout: Layout = _GUESSED,
    ) -> None:
        if not 0 <= holdout < 1 or batch_size < 1:
            raise ValueError(
                f"expected a holdout from 0 to below 1 and a positive batch_size, got {holdout} and {batch_size}"
            )
        super().__init__()
        self.paths = {"train": train, "val": val, "test": test, "predict": predict}
        self.sample, self.holdout, self.batch_size, self.seed = sample, holdout, batch_size, seed
        self.layout = layout
        self.examples: dict[str, Examples] = {}
        self.unseen: list[str] = []

    def prepare(self, recipe: Recipe) -> Predictor:
        """Read the files, and return an unfitted model with features learned from the training part."""
        path = self.paths["train"]
        whole = self._sample() if path is None else reading.read(path, self.layout, labelled=recipe.supervised)
        scheme = labels.choose_scheme(whole, self.layout.scheme)
        self._split(whole)
        self.predictor = Predictor.prepare(recipe, self.examples["train"], scheme)
        holdout = self.holdout if self.paths["val"] is None else 0
        self.predictor.origin = Origin(
            None if path else self.sample, holdout, self.seed, dataclasses.asdict(self.layout)
        )
        self._add("val")
        return self.predictor

    def use(self, predictor: Predictor, part: str) -> None:
        """Read "train", "val", "test" or "predict" for a model that has its features.

        Failing a file of its own, that is the held-out part of the training file, which is read and split as before.
        """
        self.predictor, (self.sample, self.holdout, self.seed, layout) = predictor, predictor.origin
        if self.layout == _GUESSED and part != "predict":
            self.layout = Layout(**layout or {})
        part = "val" if part == "test" and self.paths["test"] is None else part
        if part == "train" or self.paths[part] is None:
            self._split(self._sample() if self.paths["train"] is None else self._read("train"))
        self._add("val" if part == "train" else part)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.examples["train"], shuffle=True)

    def val_dataloader(self) -> Any:
        return self._loader(self.examples["val"]) if "val" in self.examples else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.examples.get("test") or self.examples["val"])

    def _sample(self) -> Examples:
        if self.sample is None:
            raise ValueError(
                "there is no file to read: give --data.train, or this command's --data.val, .test or .predict"
            )
        return samples.load(self.sample)

    def _split(self, whole: Examples) -> None:
        parts = whole.split(self.holdout, self.seed) if self.holdout and self.paths["val"] is None else [whole]
        self.examples = dict(zip(("train", "val"), parts, strict=False))

    def _read(self, part: str) -> Examples:
        predictor, path = self.predictor, self.paths[part]
        assert path is not None
        labelled = predictor.recipe.supervised and part != "predict"
        if predictor.takes_images:
            found = images.read(path, labelled=labelled)
        else:
            found = reading.read_like(path, self.layout, predictor.schema, labelled=labelled)
        if labelled:
            labels.conform(found, predictor.labels, self.layout.scheme)
        return found

    def _add(self, part: str) -> None:
        """Read a part's file if there is one, and list the labels that the model does not know."""
        if self.paths[part] is not None:
            self.examples[part] = self._read(part)
        found = {label for own in self.examples.values() if own.labels is not None for label in own.flat_labels()}
        self.unseen = sorted(found - set(self.predictor.labels))

    def _loader(self, examples: Examples, shuffle: bool = False) -> DataLoader[Any]:
        predictor, encoded = self.predictor, self.predictor.encoder.transform(examples.inputs)
        if not predictor.recipe.supervised:  # the rows are one series
            return DataLoader([0], collate_fn=lambda _: (predictor.tensors(encoded),))  # type: ignore[arg-type]
        tags = np.array(examples.label_numbers([*predictor.labels, *self.unseen]))
        tags = tags.reshape(len(examples), -1) if examples.are_images else tags

        def collate(chosen: list[int]) -> Any:
            x, y = predictor.tensors(encoded.take(chosen)), torch.from_numpy(tags[encoded.rows_of(chosen)])
            if examples.are_images:
                return {**as_grid(x), "y": y}
            return x, x.with_values(y) if isinstance(x, Packed) else y

        if encoded.offsets is not None and predictor.recipe.name in ("naive_bayes", "logistic_regression"):
            encoded = encoded._replace(offsets=None)  # each word is an example
        count = len(tags) if encoded.offsets is None else len(examples)
        return DataLoader(range(count), self.batch_size, shuffle=shuffle, collate_fn=collate)  # type: ignore[arg-type]
