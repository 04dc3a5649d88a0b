"""Turning python-crfsuite's feature dicts into a sparse matrix of attributes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Token = Mapping[str, Any] | Collection[str]

_TEXT = (str, bytes)
_FEW = 100  # tokens, among which too few entries repeat to be worth numbering
_LARGEST = 1e15
"""The largest value. A sum of squares must stay within float32."""


def attributes_of(key: Any, value: Any) -> Iterator[tuple[str, float]]:
    """Yield the attributes that one entry of a feature dict stands for, with their values.

    >>> dict(attributes_of("a", {"word": "the", "upper": False, "tags": ["x", "y"], "vector": [0.1, 0.2]}))
    {'a:word:the': 1.0, 'a:upper': 0.0, 'a:tags:x': 1.0, 'a:tags:y': 1.0, 'a:vector:0': 0.1, 'a:vector:1': 0.2}
    """
    name = _text(key)
    if type(value) in (float, int, bool) and abs(value) <= _LARGEST:  # the usual kinds, before the slower tests
        yield name, value + 0.0
    elif isinstance(value, _TEXT):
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

    An attribute that is not in ``numbers`` is added if ``grow``, and else gets a column of -1.
    """
    tokens = list(itertools.chain.from_iterable(sequences))
    try:
        return _read(tokens, _entries if set(map(type, tokens)) != {dict} else dict.items, numbers, grow)
    except (ValueError, TypeError):  # some entry stands for several attributes, or for none
        return _read(list(_flattened(sequences)), iter, numbers, grow)


def _read(
    tokens: Sequence[Any], entries_of: Callable[[Any], Any], numbers: dict[str, int], grow: bool
) -> tuple[Array, Array, Array]:
    """Read tokens whose every entry is one attribute.

    In a corpus entries repeat, so they are first numbered at the speed of a dict, and only the distinct ones are read.
    """
    offsets = np.fromiter(itertools.accumulate(map(len, tokens), initial=0), int)
    entries: Iterable[Any] = itertools.chain.from_iterable(map(entries_of, tokens))
    places: Array | slice = slice(None)
    if len(tokens) > _FEW:
        distinct: dict[Any, int] = defaultdict(itertools.count().__next__)
        places, entries = np.fromiter(map(distinct.__getitem__, entries), int), distinct
    names, others = list[str](), dict[int, float]()
    for key, value in entries:
        if type(value) is str and type(key) is str:
            names.append(f"{key}:{value}")
        else:
            ((name, others[len(names)]),) = attributes_of(key, value)
            names.append(name)
    values = np.ones(len(names), np.float32)
    values[list(others)] = list(others.values())
    if grow:
        columns: Iterable[int] = [numbers.setdefault(name, len(numbers)) for name in names]
    else:
        columns = map(numbers.get, names, itertools.repeat(-1))
    return values[places], np.fromiter(columns, int, len(names))[places], offsets


def _entries(token: Token) -> list[tuple[Any, Any]]:
    if isinstance(token, _TEXT):
        raise ValueError(f"the token is {token!r}, but a token is a dict of features or a list of their names")
    return list(token.items()) if isinstance(token, Mapping) else [(name, 1.0) for name in token]


def _flattened(sequences: Sequence[Sequence[Token]]) -> Iterator[list[tuple[str, float]]]:
    """Yield each token's attributes, or say where a fault lies."""
    for row, tokens in enumerate(sequences):
        for time, token in enumerate(tokens):
            try:
                yield [attribute for entry in _entries(token) for attribute in attributes_of(*entry)]
            except (ValueError, TypeError) as error:
                raise ValueError(f"X[{row}][{time}]: {error}") from None


def _text(given: Any) -> str:
    if not isinstance(given, _TEXT):
        raise ValueError(f"a feature's name is {given!r}, but names are text")
    return given.decode() if isinstance(given, bytes) else given
