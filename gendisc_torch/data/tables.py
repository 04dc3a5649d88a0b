"""Giving a grid's columns their meaning: which is the label, and which hold numbers, categories or texts."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gendisc_torch.data import numbers
from gendisc_torch.data.delimited import LABEL_NAMES, Grid
from gendisc_torch.data.examples import Examples, Kind, Layout, Schema, find_column
from gendisc_torch.data.source import fault, quote
from gendisc_torch.data.words import fold

_ROW_NAMES = ["", "id", "index", "rownames", "unnamed: 0"]


def interpret(source: str, grid: Grid, layout: Layout, schema: Schema | None, *, labelled: bool) -> Examples:
    """Return a grid's examples, with the columns of ``schema``, or else those that it and ``layout`` suggest."""
    if not grid.rows:
        raise fault(source, grid.top, "there is no row below this header")
    columns, notes = list(zip(*grid.rows, strict=True)), list(grid.notes)
    mark, doubtful = numbers.decimal_mark(itertools.chain.from_iterable(grid.rows[:5000]), grid.delimiter)
    if schema is None:
        schema = _infer(source, grid, columns, layout, labelled, notes)
        label, used = schema.label, schema.used
    else:
        label, used = _match(source, grid, schema, labelled)
    if layout.decimal is None and doubtful is not None and "number" in schema.kinds:
        line = next(line for line, cells in zip(grid.lines, grid.rows, strict=True) if doubtful in cells)
        raise fault(
            source, line, f"the separator in {quote(doubtful)} may mark decimals or thousands: give the decimal option"
        )

    values: list[Sequence[Any]] = []
    for column, own, kind in zip(used, schema.used, schema.kinds, strict=True):
        meanings = {cell: _meaning(cell, kind, layout.decimal or mark) for cell in set(columns[column])}
        values.append([meanings[cell] for cell in columns[column]])
        if kind == "number" and None in meanings.values():
            row = values[-1].index(None)
            cause = f"{quote(columns[column][row])} in column {quote(schema.names[own])} is not a finite number"
            raise fault(
                source, grid.lines[row], f"{cause}, as most of that column are: mend it, or call the column categorical"
            )
    labels = None if label is None else list(columns[label])
    if labels is not None and "" in labels:
        raise fault(source, grid.lines[labels.index("")], "the label is missing")
    return Examples(source, list(zip(*values, strict=True)), labels, grid.lines, schema, notes)


def grid_of(records: Sequence[Any], lines: list[int], source: str) -> Grid:
    """Return the grid of dicts, or of lists, of plain values."""
    if all(isinstance(record, Mapping) for record in records):
        keys = list(dict.fromkeys(key for record in [max(records, key=len), *records] for key in record))
        return Grid(list(map(str, keys)), [[_cell(record.get(key)) for key in keys] for record in records], lines)
    rows = [
        list(map(_cell, own)) if isinstance(own, Sequence) and not isinstance(own, str) else [_cell(own)]
        for own in records
    ]
    for line, cells in zip(lines, rows, strict=True):
        if len(cells) != len(rows[0]):
            raise fault(source, line, f"expected {len(rows[0])} values as in the first row, found {len(cells)}")
    return Grid(None, rows, lines)


def _cell(value: Any) -> str:
    if value is None or str(value) in ("<NA>", "NaT") or (isinstance(value, float) and value != value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _meaning(cell: str, kind: Kind, mark: str) -> float | str | None:
    if kind == "number":
        return numbers.parse(cell, mark)
    return cell if kind == "text" else None if cell in ("", "?") else fold(cell) if len(cell) > 1 else cell.lower()


def _kind(cells: Sequence[str]) -> Kind | None:
    """Return what a column holds, and None if that is nothing, or only names each row."""
    distinct = {cell: count for cell, count in Counter(cells).items() if not numbers.is_missing(cell)}
    if not (present := sum(distinct.values())):
        return None
    if sum(count for cell, count in distinct.items() if numbers.looks_numeric(cell)) >= 0.8 * present:
        counting = len(cells) == len(distinct) > 20 and all(map(str.isdecimal, cells))
        return None if counting and all(int(b) - int(a) == 1 for a, b in itertools.pairwise(cells)) else "number"
    words = sum(len(cell.split()) if cell.isascii() else max(len(cell.split()), len(cell) / 4) for cell in distinct)
    if words >= 4 * len(distinct) or (words >= 1.5 * len(distinct) and len(distinct) > present / 2):
        return "text"
    return None if len(distinct) == present > 20 else "category"


def _infer(
    source: str, grid: Grid, columns: list[tuple[str, ...]], layout: Layout, labelled: bool, notes: list[str]
) -> Schema:
    names = grid.header or [str(number + 1) for number in range(len(columns))]
    folded, kinds = [name.casefold() for name in names], [_kind(cells) for cells in columns]

    def find(wanted: str | int) -> int:
        return find_column(wanted, names, source, grid.top)

    ignored, label = set(map(find, layout.ignore)), None
    for wanted in layout.categorical:
        kinds[find(wanted)] = "category"
    text = None if layout.text is None else find(layout.text)
    if layout.label is not None:
        label = find(layout.label)
    elif labelled:
        free = [column for column in range(len(names)) if column not in ignored and column != text]
        named = [column for name in LABEL_NAMES for column in free if folded[column] == name]
        if len(free) == 2 and kinds[free[1]] != "number" and len(set(columns[free[0]])) < len(set(columns[free[1]])):
            free.reverse()  # a label, then its text
        elif (
            len(free) > 2 and "?" in columns[free[-1]] and kinds[free[0]] == "category" and "?" not in columns[free[0]]
        ):
            free.reverse()  # labels are not unknown
        label = next(iter(named + [column for column in free[::-1] if kinds[column] != "text"] + free[::-1]), None)
    inputs = [column for column in range(len(names)) if column != label and column not in ignored]
    if text is not None or (len(inputs) == 1 and labelled and kinds[inputs[0]] != "number" and not layout.categorical):
        inputs = inputs if text is None else [text]
        kinds[inputs[0]] = "text" if text is not None or max(map(len, columns[inputs[0]])) > 1 else "category"
    used = [c for c in inputs if kinds[c] == "text" or (kinds[c] and folded[c] not in _ROW_NAMES)]
    if not used or (labelled and label is None) or label in used:
        raise fault(
            source, grid.top, f"expected a column of inputs{' and one of labels' * labelled}, found {len(names)} in all"
        )
    if label is not None:
        notes.append(f"The labels are column {quote(names[label]) if grid.header else label + 1}.")
    if left := [quote(names[column]) for column in inputs if column not in used]:
        notes.append(f"Left out, as empty or only naming the rows: column {', '.join(left[:10])}.")
    return Schema(names, label if labelled else None, used, [kinds[column] or "number" for column in used])


def _match(source: str, grid: Grid, schema: Schema, labelled: bool) -> tuple[int | None, list[int]]:
    """Find the training table's columns: by name if both have a header, and else by place."""
    wanted = [*schema.used, *([schema.label] if labelled and schema.label is not None else [])]
    width = len(grid.rows[0])
    anonymous = schema.names == [str(number + 1) for number in range(len(schema.names))]
    if grid.header is not None and not anonymous and grid.header != schema.names:
        found = [find_column(schema.names[column], grid.header, source, grid.top) for column in wanted]
    else:
        everything = list(range(len(schema.names)))
        orders = [everything, sorted(wanted), [column for column in everything if labelled or column != schema.label]]
        order = next((order for order in orders if len(order) == width), None)
        if order is None:
            sizes = " or ".join(map(str, sorted({len(order) for order in orders})))
            raise fault(source, grid.top, f"expected {sizes} columns as in training, found {width}")
        found = [order.index(column) for column in wanted]
    return found[-1] if len(found) > len(schema.used) else None, found[: len(schema.used)]
