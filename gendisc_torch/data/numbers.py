"""Numbers as tables spell them."""

import math
import re
import unicodedata
from collections.abc import Iterable

_MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"])
_SPACES = " '"


def _pattern(mark: str, groups: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{groups}{_SPACES}]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?[$€£]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)? ?[%€]?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_CLEANERS = {
    mark: str.maketrans({mark: ".", "\u2212": "-", **dict.fromkeys(other + _SPACES + "$€£%")})
    for mark, other in (".,", ",.")
}


def _plain(cell: str) -> str:
    """Respell full-width digits, and an accountant's negatives: (5) and 5-."""
    cell = cell if cell.isascii() else unicodedata.normalize("NFKC", cell)
    return f"-{cell[1:-1]}" if cell[:1] + cell[-1:] == "()" else f"-{cell[:-1]}" if cell.endswith("-") else cell


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def looks_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(_plain(cell)) for pattern in _PATTERNS.values())


def parse(cell: str, mark: str) -> float | None:
    """Return a cell's finite number, NaN if it is missing, and else None.

    >>> parse("1.234,5", ","), parse("12%", "."), parse("1,5", ".")
    (1234.5, 0.12, None)
    """
    if not _PATTERNS[mark].fullmatch(cell := _plain(cell)):
        return math.nan if is_missing(cell) else None
    number = float(cell.translate(_CLEANERS[mark])) / (100 if cell.endswith("%") else 1)
    return number if math.isfinite(number) else None


def decimal_mark(cells: Iterable[str], delimiter: str) -> tuple[str, str | None]:
    """Return the mark that more cells need, and a cell such as 1,234 if the choice is a guess that matters for it."""
    points = commas = 0
    doubtful = None
    for cell in cells:
        if "," in cell or "." in cell:
            as_point, as_comma = (bool(pattern.fullmatch(_plain(cell))) for pattern in _PATTERNS.values())
            points, commas = points + (as_point > as_comma), commas + (as_comma > as_point)
            doubtful = (
                cell if as_point and as_comma and ("," in cell or (delimiter == ";" and not doubtful)) else doubtful
            )
    if points or commas or doubtful is None:
        return "," if commas > points else ".", None
    # A spreadsheet turns to semicolons because its decimals have commas, and uses commas only if they do not.
    return "," if delimiter == ";" else ".", None if delimiter in ",;" and "," in doubtful else doubtful
