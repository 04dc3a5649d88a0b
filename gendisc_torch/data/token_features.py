"""Turning sentences into sparse features of their words."""

import functools
import itertools
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer

from gendisc_torch.chain import Packed
from gendisc_torch.data.words import fold

Describer = Callable[[str], list[str]]
"""From a word to the names of its features."""


def shape(word: str) -> str:
    """Return a word's runs of capitals, small letters, digits and the rest. A script with no case gives its name.

    >>> shape("McCoy-99"), shape("食べる"), shape("हिंदी")
    ('XxXx-d', 'CJKHIRAGANA', 'DEVANAGARI')
    """
    return "".join(kind for kind, _ in itertools.groupby(filter(None, map(_kind, word))))


@functools.lru_cache(maxsize=2**14)
def _kind(letter: str) -> str:
    if letter.isalpha():
        return "X" if letter.isupper() else "x" if letter.islower() else unicodedata.name(letter, "x").split()[0]
    return "d" if letter.isdigit() else "" if unicodedata.category(letter)[0] == "M" else letter


def context_features(word: str) -> list[str]:
    """The word in lower case, and its shape."""
    return [f"word={fold(word)}", f"shape={shape(word)}"]


def core_features(word: str) -> list[str]:
    """Three features that overlap little. A generative model would count the evidence of more of them twice."""
    return [*context_features(word), f"suffix={fold(word)[-3:]}"]


def rich_features(word: str) -> list[str]:
    """The word, its shape, and its first one to three letters, and its last one to four."""
    lower = fold(word)
    affixes = [name for size in (1, 2, 3) for name in (f"prefix{size}={lower[:size]}", f"suffix{size}={lower[-size:]}")]
    return [*context_features(word), *affixes, f"suffix4={lower[-4:]}"]


class TokenVectorizer:
    """Maps sentences to packed sparse indicators. Features not seen in ``fit`` are left out.

    Args:
        describe: Names the features of a word.
        neighbours: Whether to add the word and shape of the previous and of the next token.
        vocabularies: Those of an earlier fit.
    """

    def __init__(
        self, describe: Describer, *, neighbours: bool = False, vocabularies: Sequence[list[str]] = ()
    ) -> None:
        self.describers = [describe, *[context_features] * neighbours]
        self._adopt(vocabularies)

    @property
    def num_features(self) -> int:
        return len(self.vocabularies[0]) + 2 * sum(map(len, self.vocabularies[1:]))

    def fit(self, sentences: Sequence[Sequence[str]]) -> "TokenVectorizer":
        """Learn the features that occur in ``sentences``."""
        words = set(itertools.chain.from_iterable(sentences))
        pairs = zip(self.describers, (words, {"", *words}), strict=False)
        self._adopt([sorted(set(itertools.chain.from_iterable(map(describe, own)))) for describe, own in pairs])
        return self

    def transform(self, sentences: Sequence[Sequence[str]]) -> Packed:
        """Return a row of features for each word."""
        return Packed(self.matrix(sentences), [len(sentence) for sentence in sentences])

    def matrix(self, sentences: Sequence[Sequence[str]]) -> Any:
        """Return those rows as a SciPy matrix. Each distinct word is described once."""
        if not self._counters:
            raise RuntimeError("this vectorizer is not fitted")
        numbers = {"": 0}  # the empty word stands before and after every sentence
        tokens = np.array([numbers.setdefault(word, len(numbers)) for sentence in sentences for word in sentence], int)
        blocks = [self._counters[0].transform(numbers)[tokens]]
        for counter in self._counters[1:]:
            context = counter.transform(numbers)
            rows = np.repeat(np.arange(len(sentences)), np.fromiter(map(len, sentences), int))
            blocks.append(context[np.where(np.diff(rows, prepend=-1) == 0, np.roll(tokens, 1), 0)])
            blocks.append(context[np.where(np.diff(rows, append=-1) == 0, np.roll(tokens, -1), 0)])
        return scipy.sparse.hstack(blocks, "csr")

    def _adopt(self, vocabularies: Sequence[list[str]]) -> None:
        self.vocabularies = list(vocabularies)
        pairs = zip(self.describers, vocabularies, strict=False)
        self._counters = [CountVectorizer(analyzer=own, vocabulary=names, dtype=np.float32) for own, names in pairs]
