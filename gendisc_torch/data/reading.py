"""Reading any supported file, or values from Python, as examples."""

import json
from pathlib import Path
from typing import Any

from gendisc_torch.data import images, labels, numbers, sentences, tables
from gendisc_torch.data.delimited import Grid, find_delimiter, read_grid
from gendisc_torch.data.examples import Examples, Layout, Schema, find_column
from gendisc_torch.data.source import Source, fault
from gendisc_torch.data.words import split_words

_FORMATS = {
    ".conllu": "conllu",
    **dict.fromkeys([".conll", ".iob", ".iob2", ".bio"], "conll"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    ".csv": "table",
}


def read(path: str | Path, layout: Layout | None = None, *, labelled: bool = True) -> Examples:
    """Read a file to train on: CoNLL-U, CoNLL columns, CSV, TSV, label-tab-text or JSON Lines, perhaps gzipped.

    A name that ends in ``.npz`` holds images.

    Raises:
        ValueError: Naming the file, the line and the cause.
    """
    if Path(path).suffix.lower() == ".npz":
        found = images.read(path, labelled=labelled)
    else:
        source, layout = Source.open(path), layout or Layout()
        found = _read(source, layout.format or _guess_format(source), layout, None, labelled)
    if labelled:
        labels.unify_spellings(found)
        labels.require_few_labels(found)
    return found


def read_like(path: str | Path, layout: Layout, schema: Schema | None, *, labelled: bool) -> Examples:
    """Read a table with the columns of ``schema``, or sentences if that is None. Unlabelled, it may be plain text."""
    source = Source.open(path)
    chosen = layout.format or _guess_format(source)
    if not (labelled or layout.format or source.suffix in _FORMATS) and _is_plain_text(source, chosen, schema):
        chosen = "text"
    elif not layout.format and chosen in ("table", "conll"):
        chosen = "table" if schema else "conll"
    found = _read(source, chosen, layout, schema, labelled)
    if (found.schema is None) != (schema is None):
        raise source.fault(None, f"expected {'a table' if schema else 'sentences'}, as in training")
    return found


def from_python(raw: Any, schema: Schema | None) -> Examples:
    """Take a data frame, or a list: of texts, of rows as lists or dicts, or of sentences as strings or words."""
    if isinstance(raw, str | bytes | dict):
        raise TypeError(f"expected a list of examples, got one {type(raw).__name__}: put it in a list")
    records = raw.to_dict("records") if hasattr(raw, "columns") else list(raw)
    records = [own.tolist() if hasattr(own, "tolist") else own for own in records]
    lines = list(range(1, len(records) + 1))
    if schema is None:
        words = [split_words(own) if isinstance(own, str) else list(own) for own in records]
        return Examples("the input", words, None, [[line] * len(own) for line, own in zip(lines, words, strict=True)])
    if not records:
        return Examples("the input", [], None, [], schema)
    return tables.interpret("the input", tables.grid_of(records, lines, "the input"), Layout(), schema, labelled=False)


def _read(source: Source, chosen: str, layout: Layout, schema: Schema | None, labelled: bool) -> Examples:
    if chosen in ("conllu", "conll"):
        return (sentences.conllu if chosen == "conllu" else sentences.conll)(source, layout, labelled=labelled)
    if chosen == "jsonl":
        return _json_lines(source, layout, schema, labelled)
    if chosen == "table":
        asked = [str(own) for own in (layout.label, layout.text) if own is not None]
        names = [schema.names[column] for column in schema.used] if schema else asked
        grid = read_grid(source, layout.header, names, expected=schema is not None)
    elif labelled:
        raise source.fault(None, "plain text has no labels")
    elif schema is None:
        return sentences.plain(source)
    else:
        lines = [number for number, line in enumerate(source.lines, 1) if line.strip()]
        if not lines:
            return Examples(source.name, [], None, [], schema)
        grid = Grid(None, [[source.lines[number - 1].strip()] for number in lines], lines)
    return tables.interpret(source.name, grid, layout, schema, labelled=labelled)


def _guess_format(source: Source) -> str:
    sample = Source(source.name, source.lines[:2000])
    first = next((line.strip() for line in sample.lines if line.strip() and not line.startswith("#")), "")
    if source.suffix in _FORMATS and source.suffix != ".conll":
        return _FORMATS[source.suffix]
    if first.startswith("{") and first[1:].lstrip().startswith('"'):
        return "jsonl"
    blocks, width = sentences.token_blocks(sample)
    if width == 10 and all(block[0][1][0].split("-")[0] == "1" for block in blocks) and "_" in first.split("\t"):
        return "conllu"
    if source.suffix == ".conll":
        return "conll"
    # Sentences are short runs of lines, equally wide, whose cells are neither phrases nor mostly numbers.
    rows = [fields[sentences.is_numbered(blocks) :] for block in blocks for _, fields in block]
    cells = [cell for fields in rows for cell in fields]
    odd = sum(" " in cell or numbers.looks_numeric(cell) or (len(cell) > 1 and cell[-1] in ",;") for cell in cells)
    even = sum(len(fields) == width for block in blocks for _, fields in block) >= 0.7 * len(rows)
    parted = len(rows) < 100 * (len(blocks) - 1) and len(blocks) < len(rows)
    tagged = width > 1 and labels.mark_spans({fields[-1] for fields in rows if fields})
    return (
        "conll"
        if width > 1 and even and odd < 0.2 * len(cells) and (parted or tagged or find_delimiter(sample)[1] == 1)
        else "table"
    )


def _is_plain_text(source: Source, guessed: str, schema: Schema | None) -> bool:
    """Return whether each line of an unlabelled file is one text or one sentence."""
    if guessed in ("conllu", "jsonl") or (schema is not None and schema.kinds != ["text"]):
        return False
    lines = [line for line in source.lines[:2000] if line.strip() and not line.startswith("# ")]
    if lines and sum("\t" in line.strip() for line in lines) > 0.9 * len(lines):
        return False
    if schema is not None:
        return source.suffix != ".tsv" and not (
            lines and lines[0].strip().casefold() == schema.names[schema.used[0]].casefold()
        )
    blocks, width = sentences.token_blocks(Source(source.name, source.lines[:2000]))
    in_columns = all(len(fields) == width for block in blocks for _, fields in block)
    last = [fields[-1] for block in blocks for _, fields in block]
    in_columns &= width == 1 or 2 * len(set(last)) <= len(last) or labels.mark_spans(set(last))  # else it is no tag
    return not (in_columns and 1 < len(blocks) < len(lines) and width < 10)


def _json_lines(source: Source, layout: Layout, schema: Schema | None, labelled: bool) -> Examples:
    """Read an object on each line: a row, or a sentence if it holds lists."""
    lines, records = [number for number, line in enumerate(source.lines, 1) if line.strip()], []
    for number in lines:
        try:
            records.append(json.loads(source.lines[number - 1]))
        except (json.JSONDecodeError, RecursionError) as error:
            raise source.fault(
                number, f"expected one JSON object on each line: {getattr(error, 'msg', error)}"
            ) from None
        if not isinstance(records[-1], dict):
            raise source.fault(number, f"expected one JSON object on each line, found a {type(records[-1]).__name__}")
    if not records:
        raise source.fault(None, "there is no row in this file")
    lists = [key for key, value in records[0].items() if isinstance(value, list)]
    if schema is not None or len(lists) < 1 + labelled or (layout.label is not None and layout.label not in lists):
        return tables.interpret(
            source.name, tables.grid_of(records, lines, source.name), layout, schema, labelled=labelled
        )

    usual = [key for key in lists if key.casefold() in ("tokens", "words")]
    word = lists[find_column(layout.text or (usual or lists)[0], lists, source.name, lines[0])]
    keys = [word, str(layout.label or [key for key in lists if key != word][-1])] if labelled else [word]
    found = Examples(
        source.name, [], [] if labelled else None, [], notes=[f"The keys read are {', '.join(map(repr, keys))}."]
    )
    for line, record in zip(lines, records, strict=True):
        parts = [record.get(key) for key in keys]
        if not all(isinstance(part, list) and len(part) == len(parts[0]) and None not in part for part in parts):
            raise fault(source.name, line, f"expected equally long lists under {' and '.join(map(repr, keys))}")
        if labelled and not parts[0]:
            continue
        found.inputs.append(list(map(str, parts[0])))
        found.lines.append([line] * len(parts[0]))
        if found.labels is not None:
            found.labels.append(list(map(str, parts[1])))
    if not found.inputs:
        raise source.fault(None, "there is no sentence in this file")
    return found
