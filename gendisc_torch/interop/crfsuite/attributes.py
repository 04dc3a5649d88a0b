"""Turning python-crfsuite's feature dicts into a sparse matrix of attributes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Token = Mapping[str, Any] | Collection[str]

_TEXT = (str, bytes)
_LARGEST = 1e15
"""The largest value. A sum of squares must stay within float32."""


def attributes_of(key: Any, value: Any) -> Iterator[tuple[str, float]]:
    """Yield the attributes that one entry of a feature dict stands for, with their values.

    >>> dict(attributes_of("a", {"word": "the", "upper": False, "tags": ["x", "y"], "vector": [0.1, 0.2]}))
    {'a:word:the': 1.0, 'a:upper': 0.0, 'a:tags:x': 1.0, 'a:tags:y': 1.0, 'a:vector:0': 0.1, 'a:vector:1': 0.2}
    """
    name = _text(key)
    if isinstance(value, _TEXT):
        yield f"{name}:{_text(value)}", 1.0
    elif isinstance(value, Mapping):
        for inner, part in value.items():
            yield from attributes_of(f"{name}:{_text(inner)}", part)
    elif isinstance(value, list | tuple | set | frozenset) or int(getattr(value, "ndim", 0)) > 0:
        for index, part in enumerate(value):
            yield from attributes_of(name if isinstance(part, _TEXT) else f"{name}:{index}", part)
    elif hasattr(value, "__float__") and abs(number := float(value)) <= _LARGEST:
        yield name, number
    else:
        raise ValueError(f"feature {name!r} is {value!r}, but a value is text or a finite number up to {_LARGEST:g}")


def read_sequences(sequences: Iterable[Any]) -> list[Sequence[Token]]:
    """Return each sequence as a list of tokens. A ``pycrfsuite.ItemSequence`` gives its own through ``items``."""
    found: list[Sequence[Token]] = []
    for row, tokens in enumerate(sequences):
        if isinstance(tokens, str | Mapping):
            raise ValueError(f"X[{row}] is a {type(tokens).__name__}, but X holds a list of tokens for each sequence")
        found.append(
            tokens if isinstance(tokens, list) else list(tokens.items() if hasattr(tokens, "items") else tokens)
        )
    return found


def to_rows(sequences: Sequence[Sequence[Token]], numbers: dict[str, int], *, grow: bool) -> tuple[Array, Array, Array]:
    """Return the values, columns and offsets of a CSR row for each token.

    An attribute that is not in ``numbers`` is added if ``grow``, and else gets a column of -1. Entries repeat, so they
    are first numbered at the speed of a dict, and only the distinct ones are then read.
    """
    tokens = list(itertools.chain.from_iterable(sequences))
    try:
        try:
            found, sizes, distinct = _number(tokens, _entries if set(map(type, tokens)) != {dict} else dict.items)
        except TypeError:  # a value that is a list or a dict has no hash
            found, sizes, distinct = _number([list(_attributes(token)) for token in tokens], iter)
        names, values, ends = [], [], [0]
        for key, value in distinct:
            plain = type(key) is str and type(value) is str
            for name, number in [(f"{key}:{value}", 1.0)] if plain else attributes_of(key, value):
                names.append(name)
                values.append(number)
            ends.append(len(names))
    except (ValueError, TypeError):
        _name_the_fault(sequences)
        raise
    columns = [numbers.setdefault(name, len(numbers)) if grow else numbers.get(name, -1) for name in names]
    bounds = np.array(ends)
    counts = np.diff(bounds)[found]  # an entry stands for one attribute, unless it is a tuple
    offsets = np.concatenate([[0], counts.cumsum()])
    places = np.repeat(bounds[found] - offsets[:-1], counts) + np.arange(offsets[-1])
    return np.array(values, np.float32)[places], np.array(columns, int)[places], offsets[np.cumsum([0, *sizes])]


def _number(tokens: Sequence[Any], entries_of: Callable[[Any], Any]) -> tuple[Array, list[int], list[Any]]:
    """Return the number of every entry of every token, how many each token has, and the distinct entries."""
    numbers: dict[Any, int] = defaultdict(itertools.count().__next__)
    found = np.fromiter(map(numbers.__getitem__, itertools.chain.from_iterable(map(entries_of, tokens))), int)
    return found, list(map(len, tokens)), list(numbers)


def _entries(token: Token) -> list[tuple[Any, Any]]:
    if isinstance(token, _TEXT):
        raise ValueError(f"the token is {token!r}, but a token is a dict of features or a list of their names")
    return list(token.items()) if isinstance(token, Mapping) else [(name, 1.0) for name in token]


def _attributes(token: Token) -> Iterator[tuple[str, float]]:
    return itertools.chain.from_iterable(itertools.starmap(attributes_of, _entries(token)))


def _name_the_fault(sequences: Sequence[Sequence[Token]]) -> None:
    for row, tokens in enumerate(sequences):
        for time, token in enumerate(tokens):
            try:
                list(_attributes(token))
            except (ValueError, TypeError) as error:
                raise ValueError(f"X[{row}][{time}]: {error}") from None


def _text(given: Any) -> str:
    if not isinstance(given, _TEXT):
        raise ValueError(f"a feature's name is {given!r}, but names are text")
    return given.decode() if isinstance(given, bytes) else given
