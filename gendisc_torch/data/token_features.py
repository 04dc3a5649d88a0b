"""Turning sentences into sparse features of their words."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer

from gendisc_torch.chain import Packed

Describer = Callable[[str], list[str]]
"""From a word to the names of its features."""


def shape(word: str) -> str:
    """Return a word's runs of capitals, small letters, digits and other characters.

    >>> shape("McCoy-99")
    'XxXx-d'
    """
    kinds = (
        "X" if letter.isupper() else "x" if letter.isalpha() else "d" if letter.isdigit() else letter for letter in word
    )
    return "".join(kind for kind, _ in itertools.groupby(kinds))


def context_features(word: str) -> list[str]:
    """The word in lower case, and its shape."""
    return [f"word={word.lower()}", f"shape={shape(word)}"]


def core_features(word: str) -> list[str]:
    """Three features that overlap little. A generative model would count the evidence of more of them twice."""
    return [*context_features(word), f"suffix={word.lower()[-3:]}"]


def rich_features(word: str) -> list[str]:
    """The word, its shape, and its first and last one, two and three letters."""
    lower = word.lower()
    affixes = [name for size in (1, 2, 3) for name in (f"prefix{size}={lower[:size]}", f"suffix{size}={lower[-size:]}")]
    return [*context_features(word), *affixes]


class TokenVectorizer:
    """Maps sentences to packed sparse indicators. Features not seen in ``fit`` are left out.

    Args:
        describe: Names the features of a word.
        neighbours: Whether to add the word and shape of the previous and of the next token.
    """

    def __init__(self, describe: Describer, *, neighbours: bool = False) -> None:
        self.neighbours = neighbours
        self._own = CountVectorizer(analyzer=describe, dtype=np.float32)
        self._context = CountVectorizer(analyzer=context_features, dtype=np.float32)

    def fit(self, sentences: Sequence[Sequence[str]]) -> "TokenVectorizer":
        """Learn the features that occur in ``sentences``."""
        words = ["", *set(itertools.chain.from_iterable(sentences))]
        self._own.fit(words[1:])
        if self.neighbours:
            self._context.fit(words)
        return self

    def transform(self, sentences: Sequence[Sequence[str]]) -> Packed:
        """Return a row of features for each word. Each distinct word is described once."""
        numbers = {"": 0}  # the empty word stands before and after every sentence
        tokens = np.array([numbers.setdefault(word, len(numbers)) for sentence in sentences for word in sentence], int)
        lengths = np.array([len(sentence) for sentence in sentences], int)
        blocks: list[Any] = [self._own.transform(numbers)[tokens]]
        if self.neighbours:
            context, rows = self._context.transform(numbers), np.repeat(np.arange(len(lengths)), lengths)
            blocks.append(context[np.where(np.diff(rows, prepend=-1) == 0, np.roll(tokens, 1), 0)])
            blocks.append(context[np.where(np.diff(rows, append=-1) == 0, np.roll(tokens, -1), 0)])
        return Packed(scipy.sparse.hstack(blocks).tocsr().sorted_indices(), lengths.tolist())
