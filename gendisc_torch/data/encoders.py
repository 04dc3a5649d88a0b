"""Turning examples into the matrices that models take. An encoder's fields are plain data, learned from training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer

from gendisc_torch import matrices
from gendisc_torch.chain import Packed
from gendisc_torch.data.examples import Kind
from gendisc_torch.data.token_features import TokenVectorizer, core_features, rich_features
from gendisc_torch.data.words import terms


class Encoded(NamedTuple):
    """A dense or CSR matrix with a row for each example, or for each step of sequences that begin at ``offsets``."""

    matrix: Any
    offsets: Any = None

    def rows_of(self, examples: Sequence[int]) -> Any:
        if self.offsets is None:
            return np.array(examples)
        return np.concatenate([np.arange(self.offsets[index], self.offsets[index + 1]) for index in examples])

    def take(self, examples: Sequence[int]) -> "Encoded":
        lengths = (
            None if self.offsets is None else [self.offsets[index + 1] - self.offsets[index] for index in examples]
        )
        return Encoded(self.matrix[self.rows_of(examples)], None if lengths is None else np.cumsum([0, *lengths]))

    def tensors(self, *, packed: bool) -> Any:
        """Return a tensor, or ``Packed`` sequences. Rows that are not steps are then one sequence."""
        values = matrices.as_tensor(self.matrix)
        return (
            Packed(values, [len(values)] if self.offsets is None else np.diff(self.offsets).tolist())
            if packed
            else values
        )


@dataclass
class TableEncoder:
    """Encodes numbers, then categories, then the words of texts.

    For a generative model, numbers are as they were and categories are numbered, with NaN for what is missing or new.
    If ``linear``, numbers are standardised, with a missing one at the mean and marked; and categories are one-hot.
    """

    kinds: list[Kind]
    linear: bool
    learned: list[Any]  # for each column: its mean, scale and whether any was missing; its categories; or its words

    @classmethod
    def fit(cls, rows: Sequence[tuple[Any, ...]], kinds: list[Kind], *, linear: bool) -> "TableEncoder":
        learned: list[Any] = []
        for kind, cells in zip(kinds, zip(*rows, strict=True), strict=True):
            if kind == "number":
                seen = np.array([cell for cell in cells if cell == cell] or [0.0])
                learned.append([float(seen.mean()), float(seen.std()) if np.ptp(seen) else 1.0, len(seen) < len(cells)])
            else:
                found = {term for cell in set(cells) for term in terms(cell)} if kind == "text" else set(cells) - {None}
                learned.append(sorted(found) or [""])
        return cls(kinds, linear, learned)

    def sizes(self, kind: Kind) -> list[int]:
        """Return how many categories or words each column of that kind has, or 1 for each column of numbers."""
        return [
            1 if kind == "number" else len(own)
            for other, own in zip(self.kinds, self.learned, strict=True)
            if other == kind
        ]

    @property
    def num_features(self) -> int:
        return int(self.transform([]).matrix.shape[1])

    def transform(self, rows: Sequence[tuple[Any, ...]]) -> Encoded:
        columns = list(zip(*rows, strict=True)) or [()] * len(self.kinds)
        blocks = [
            encode(cells, learned)
            for kind, encode in (("number", self._numbers), ("category", self._categories), ("text", self._texts))
            for own, cells, learned in zip(self.kinds, columns, self.learned, strict=True)
            if own == kind
        ]
        wide = any(scipy.sparse.issparse(block) for block in blocks)
        return Encoded(
            scipy.sparse.hstack(list(map(scipy.sparse.csr_array, blocks)), "csr") if wide else np.hstack(blocks)
        )

    def _numbers(self, cells: Sequence[float], learned: list[Any]) -> Any:
        values, (mean, scale, marked) = np.array(cells, float)[:, None], learned
        if not self.linear:
            return values
        return np.hstack([np.nan_to_num((values - mean) / scale), *[np.isnan(values)] * marked]).astype(np.float32)

    def _categories(self, cells: Sequence[str | None], learned: list[str]) -> Any:
        numbers: dict[str | None, int] = {category: number for number, category in enumerate(learned)}
        codes = np.array([numbers.get(cell, math.nan) for cell in cells], np.float32)
        if not self.linear:
            return codes[:, None]
        (known,) = np.nonzero(codes == codes)
        ones = scipy.sparse.csr_array(
            (np.ones(len(known), np.float32), (known, codes[known].astype(int))), (len(cells), len(learned))
        )
        return ones if len(learned) > 64 else ones.toarray()

    def _texts(self, cells: Sequence[str], learned: list[str]) -> Any:
        return CountVectorizer(analyzer=terms, vocabulary=learned, dtype=np.float32).transform(cells)


@dataclass
class WordEncoder:
    """Encodes each word of a sentence by ``rich_features`` or ``core_features``, and perhaps its neighbours."""

    rich: bool
    neighbours: bool
    vocabularies: list[list[str]]

    def __post_init__(self) -> None:
        describe = rich_features if self.rich else core_features
        self._vectorizer = TokenVectorizer(describe, neighbours=self.neighbours, vocabularies=self.vocabularies)

    @classmethod
    def fit(cls, sentences: Sequence[Sequence[str]], *, rich: bool, neighbours: bool) -> "WordEncoder":
        vectorizer = TokenVectorizer(rich_features if rich else core_features, neighbours=neighbours)
        return cls(rich, neighbours, vectorizer.fit(sentences).vocabularies)

    @property
    def num_features(self) -> int:
        return self._vectorizer.num_features

    def transform(self, sentences: Sequence[Sequence[str]]) -> Encoded:
        return Encoded(self._vectorizer.matrix(sentences), np.cumsum([0, *map(len, sentences)]))


@dataclass
class StepEncoder:
    """Passes on sequences whose steps are vectors already."""

    num_features: int

    def transform(self, sequences: Sequence[Any]) -> Encoded:
        steps = np.concatenate([np.zeros((0, self.num_features)), *sequences], dtype=np.float32)
        return Encoded(steps, np.cumsum([0, *map(len, sequences)]))


@dataclass
class ImageEncoder:
    """Standardises each channel of images of any size."""

    means: list[float]
    scales: list[float]

    @classmethod
    def fit(cls, images: Sequence[Any]) -> "ImageEncoder":
        pixels = np.stack(images).reshape(-1, images[0].shape[2])
        scales = np.where(np.ptp(pixels, 0) > 0, pixels.std(0, np.float64), 1)
        return cls(pixels.mean(0, np.float64).tolist(), scales.tolist())

    @property
    def num_features(self) -> int:
        return len(self.means)

    def transform(self, images: Sequence[Any]) -> Encoded:
        if images[0].shape[2] != self.num_features:
            raise ValueError(
                f"expected images of {self.num_features} channels as in training, got {images[0].shape[2]}"
            )
        return Encoded(((np.stack(images) - self.means) / self.scales).astype(np.float32))


Encoder = TableEncoder | WordEncoder | StepEncoder | ImageEncoder
