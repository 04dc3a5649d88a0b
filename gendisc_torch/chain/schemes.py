"""Tagging schemes: how labels such as ``B-PER`` mark spans."""

import functools
import re
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple


class Role(Enum):
    BEGIN = "begin"
    INSIDE = "inside"
    END = "end"
    SINGLE = "single"
    OUTSIDE = "outside"


class Span(NamedTuple):
    """The steps ``start:stop`` form one span of type ``label``."""

    start: int
    stop: int
    label: str


# The letters that begin, continue and end a span, and that mark a span of one step.
_LETTERS = {"BIO": "BIIB", "IOB2": "BIIB", "BIOES": "BIES", "IOBES": "BIES", "BILOU": "BILU", "BMES": "BMES"}
_ROLES = {letter: role for letters, role in zip(("B", "IM", "EL", "SU", "O"), Role, strict=True) for letter in letters}
_LABEL = re.compile(r"(O)|([BIMELSU])(?:[-_](.+))?", re.IGNORECASE | re.DOTALL)


@functools.lru_cache(maxsize=2**14)
def parse(label: str, scheme: str | None = None) -> tuple[Role, str]:
    """Return a label's role and span type. If ``scheme`` is given, its letter must belong to that."""
    letters = "BIMELSU" if scheme is None else _letters(scheme)
    match = _LABEL.fullmatch(label)
    letter = (match[1] or match[2]).upper() if match else "?"
    if match is None or letter not in letters + "O":
        forms = ", ".join(f"{letter}-TYPE" for letter in dict.fromkeys(letters))
        raise ValueError(f"{label!r} is not a label of {scheme or 'any tagging scheme'}: expected O, {forms}")
    return _ROLES[letter], match[3] or ""


def may_follow(before: tuple[Role, str], after: tuple[Role, str], scheme: str) -> bool:
    """Return whether two parsed labels may be neighbours. The edges of a sequence count as ``O``."""
    is_open = before[0] in (Role.BEGIN, Role.INSIDE)
    if after[0] in (Role.INSIDE, Role.END):
        return is_open and before[1] == after[1]
    return not is_open or _letters(scheme) == _LETTERS["BIO"]  # only BIO leaves a span's end unmarked


def find_spans(labels: Sequence[str]) -> list[Span]:
    """Return the spans that ``labels`` mark, in any scheme.

    As in the CoNLL evaluation, a label that cannot continue a span begins one. So IOB1 is read correctly,
    and so is a window cut from the middle of a span.

    >>> find_spans(["I-PER", "I-PER", "O", "B-LOC"])
    [Span(start=0, stop=2, label='PER'), Span(start=3, stop=4, label='LOC')]
    """
    spans: list[Span] = []
    before = (Role.OUTSIDE, "")
    for step, label in enumerate(labels):
        role, kind = after = parse(label)
        if role in (Role.INSIDE, Role.END) and may_follow(before, after, "BIO"):
            spans[-1] = spans[-1]._replace(stop=step + 1)
        elif role != Role.OUTSIDE:
            spans.append(Span(step, step + 1, kind))
        before = after
    return spans


def repair_labels(labels: Sequence[str], scheme: str) -> list[str]:
    """Return labels that obey ``scheme`` and mark the spans of :func:`find_spans`. This also converts between schemes.

    >>> repair_labels(["I-PER", "I-PER", "O", "I-LOC"], "BIOES")
    ['B-PER', 'E-PER', 'O', 'S-LOC']
    """
    begin, inside, end, single = tuple(_letters(scheme))
    repaired = list(labels)
    for start, stop, _ in find_spans(labels):
        letters = single if stop - start == 1 else begin + inside * (stop - start - 2) + end
        for step, letter in enumerate(letters, start):
            repaired[step] = (letter.lower() if labels[step][0].islower() else letter) + labels[step][1:]
    return repaired


def _letters(scheme: str) -> str:
    if scheme.upper() not in _LETTERS:
        raise ValueError(f"expected a scheme among {', '.join(_LETTERS)}, got {scheme!r}")
    return _LETTERS[scheme.upper()]
