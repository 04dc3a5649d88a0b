"""Cutting CSV, TSV and label-tab-text files into cells, as spreadsheets and people write them."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gendisc_torch.data.numbers import is_missing, looks_numeric
from gendisc_torch.data.source import Source, quote

LABEL_NAMES = ["label", "class", "target", "y", "category", "intent", "sentiment", "outcome"]
"""Headers that mark the column of labels, the likeliest first."""

_DELIMITERS = "\t;|,"  # in the order that settles a tie: a decimal comma can be in every row too
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_SAMPLE = 200


class Grid(NamedTuple):
    """A table's cells, all rows as wide as each other."""

    header: list[str] | None
    rows: list[list[str]]
    lines: list[int]  # of the rows
    top: int = 1  # the line of the header, or else of the first row
    delimiter: str = ","
    notes: Sequence[str] = ()


def read_grid(source: Source, header: bool | None, names: Sequence[str], *, expected: bool) -> Grid:
    """Read the rows that hold anything, less a title above them.

    A first row that holds ``names`` is a header. If they are ``expected``, words that merely never come again are not.
    """
    delimiter, width = find_delimiter(source)
    found = [(line, cells) for line, cells in _records(source, delimiter, width) if any(cells)]
    filled = [sum(map(bool, cells)) for _, cells in found[:_SAMPLE]]
    titles = next((index for index, count in enumerate(filled) if count > 1 and len(found[index][1]) >= width), 0)
    rows = [cells for _, cells in found[titles : titles + _SAMPLE]]
    if not rows:
        raise source.fault(None, "there is no row in this file")
    header = (
        _is_header([row for row in rows if len(row) >= width] or rows, names, expected) if header is None else header
    )
    if not header and any(
        count > 1 or looks_numeric(cells[0]) for count, (_, cells) in zip(filled, found[:titles], strict=False)
    ):
        titles = 0  # that is no title but a row that is cut short
    notes = [f"Line {line} is taken for a title: {quote(max(cells))}." for line, cells in found[:titles]]
    lines, rows = [line for line, _ in found[titles:]], [cells for _, cells in found[titles:]]
    if header and len(rows[0]) < width and any(rows[-1][len(rows[0]) :]):
        raise source.fault(lines[0], f"the header names {len(rows[0])} columns, but the rows have {width}")
    is_text = delimiter == "\t" and width == 2 and not header and any(" " in cells[-1] for cells in rows[:_SAMPLE])
    for line, cells in zip(lines, rows, strict=True):
        if is_text and len(cells) > 2:
            cells[1:] = ["\t".join(cells[1:])]
        if len(cells) < width or any(cells[width:]):
            raise source.fault(line, f"expected {width} columns as in the other rows, found {len(cells)}")
    used = [column for column in range(width) if any(cells[column] for cells in rows)]
    # Empty columns at the edges are a margin, unless few rows and no header leave room to think them missing values.
    rows = [cells[used[0] : used[-1] + 1] if header or len(rows) > 20 else cells[:width] for cells in rows]
    return Grid(rows[0] if header else None, rows[header:], lines[header:], lines[0], delimiter, notes)


def find_delimiter(source: Source) -> tuple[str, int]:
    """Return the delimiter under which most of the first rows are equally wide, and that width."""
    sample = [line + "\n" for line in source.lines[: 2 * _SAMPLE] if line.strip()]
    best = 0.5, "," if source.suffix == ".csv" else "\t", 1
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # its default refuses a long text
    for delimiter in _DELIMITERS:
        readings = [list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))]
        for rows in readings + [[line.split("\t") for line in sample]] * (delimiter == "\t"):
            widths = Counter(len(cells) for cells in rows)
            width = max(widths, key=lambda own: (widths[own], own == len(rows[0]) > 1, own), default=0)
            if width > 1 and (share := 1 - widths[1] / len(rows) / 2 - (1 - widths[width] / len(rows)) / 4) > best[0]:
                best = share, delimiter, width
    return best[1:]


def _records(source: Source, delimiter: str, width: int) -> list[tuple[int, list[str]]]:
    """Return each record's line and cells."""
    if delimiter != "\t":
        return list(_quoted_records(source, delimiter))
    # Tab-separated text is often written with no regard for quotes. They are heeded only if that mends ragged lines.
    bare = [(number, list(map(_unquote, line.split("\t")))) for number, line in enumerate(source.lines, 1)]
    ragged = sum(len(cells) != width and any(cells) for _, cells in bare)
    with contextlib.suppress(ValueError):
        quoted = list(_quoted_records(source, delimiter)) if ragged else bare
        return quoted if sum(len(cells) != width and any(cells) for _, cells in quoted) < ragged else bare
    return bare


def _quoted_records(source: Source, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines, line = (text.rstrip(" ") + "\n" for text in source.lines), 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise source.fault(line, f"a quoted cell is not closed properly ({error})") from None


def _unquote(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell


def _is_header(rows: list[list[str]], names: Sequence[str], expected: bool) -> bool:
    """Return whether the first row is unlike the others: words above numbers, or values that never come again."""
    first, columns = rows[0], list(zip(*rows[1:], strict=False))
    folded = [cell.casefold() for cell in first]
    known = {name.casefold() for name in names if name and not looks_numeric(name)}
    if known and len(known.intersection(folded)) >= min(2, len(known)):
        return True
    present = [[cell for cell in column if not is_missing(cell)] for column in columns]
    numeric = [bool(cells) and sum(map(looks_numeric, cells)) > 0.8 * len(cells) for cells in present]
    pairs = list(zip(folded, present, numeric, strict=False))
    if any(not is_numeric and cell in map(str.casefold, cells) for cell, cells, is_numeric in pairs):
        return False
    if above_numbers := [cell for cell, _, is_numeric in pairs if is_numeric and not is_missing(cell)]:
        counted = [cell for cell in first if cell.isdecimal()]  # pandas numbers the columns from 0
        numbered = len(counted) > 3 and counted == list(map(str, range(len(counted))))
        return 2 * sum(map(looks_numeric, above_numbers)) <= len(above_numbers) or numbered
    repeating = not expected and any(0 < len(set(cells)) <= len(cells) / 2 for cells in present)
    return all(len(cell.split()) <= 4 for cell in first) and (repeating or bool(set(folded) & set(LABEL_NAMES)))
