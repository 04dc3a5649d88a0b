"""Reading sentences: CoNLL-U, CoNLL columns, and plain text."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gendisc_torch.data.examples import Examples, Layout, find_column
from gendisc_torch.data.labels import mark_spans
from gendisc_torch.data.source import Source, quote
from gendisc_torch.data.words import split_words

_CONLLU = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the ID of a multiword token or of an empty node

Block = list[tuple[int, list[str]]]
"""A sentence's lines: the number and the fields of each."""


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


def read_conllu(path: str | Path) -> list[Sentence]:
    """Return the words and universal part-of-speech tags of a CoNLL-U file."""
    found = conllu(Source.open(path), Layout(), labelled=True)
    return list(map(Sentence, found.inputs, found.labels or []))


def conllu(source: Source, layout: Layout, *, labelled: bool) -> Examples:
    word, tag = (
        find_column(own, _CONLLU, source.name, None) for own in (layout.text or "FORM", layout.label or "UPOS")
    )
    found = Examples(source.name, [], [] if labelled else None, [])
    for block in _blocks(source, tabs=True):
        words: Block = []
        for number, fields in block:
            if fields[0].startswith("#"):
                continue
            if len(fields) != len(_CONLLU):
                raise source.fault(number, f"expected the 10 tab-separated columns of CoNLL-U, found {len(fields)}")
            if fields[0] == str(len(words) + 1):
                if not fields[word] or (labelled and fields[tag] in ("", "_")):
                    column = f"{_CONLLU[tag]} tag (column {tag + 1})" if fields[word] else f"word (column {word + 1})"
                    raise source.fault(number, f"the {column} is missing")
                words.append((number, fields))
            elif not _NOT_A_WORD.fullmatch(fields[0]):
                hint = ": is the blank line before this sentence missing?" if fields[0] == "1" else ""
                raise source.fault(number, f"expected word number {len(words) + 1}, found {quote(fields[0])}{hint}")
        _add(found, words, word, tag)
    return _unless_empty(found, source)


def conll(source: Source, layout: Layout, *, labelled: bool) -> Examples:
    """Read a word on each line, with blank lines between sentences."""
    blocks, width = token_blocks(source)
    for number, fields in itertools.chain.from_iterable(blocks):
        if len(fields) != width:
            raise source.fault(number, f"expected {width} columns as on the other lines, found {len(fields)}")
    found, names = Examples(source.name, [], [] if labelled else None, []), [str(n + 1) for n in range(width)]
    word = (
        find_column(layout.text or 1 + (width > 1 and is_numbered(blocks)), names, source.name, None) if blocks else 0
    )
    tag = (
        word
        if not (labelled and blocks)
        else find_column(layout.label or _tag_column(blocks, width), names, source.name, None)
    )
    if labelled and blocks and tag == word:
        raise source.fault(blocks[0][0][0], "there is no column of tags beside the words")
    for block in blocks:
        if empty := [number for number, fields in block if not (fields[word] and fields[tag])]:
            raise source.fault(empty[0], "the word or its tag is missing")
        _add(found, block, word, tag)
    found.notes.append(f"The words are column {word + 1}" + f", and the tags column {tag + 1}" * labelled + ".")
    return _unless_empty(found, source)


def plain(source: Source) -> Examples:
    """Read a sentence on each line, and split it into words."""
    found = [(number, words) for number, line in enumerate(source.lines, 1) if (words := split_words(line))]
    return Examples(source.name, [words for _, words in found], None, [[line] * len(words) for line, words in found])


def token_blocks(source: Source) -> tuple[list[Block], int]:
    """Return the sentences of a file of columns without its comments, and the usual number of columns.

    ``#`` is also a word, so a line that begins with it is a comment only if it is not shaped like the others.
    """
    blocks = list(_blocks(source, tabs=any("\t" in line.strip() for line in source.lines[:1000])))
    plain_lines = [[entry for entry in block if not entry[1][0].startswith("#")] for block in blocks]
    widths = Counter(len(fields) for block in plain_lines for _, fields in block)
    width, numbered = max(widths, key=widths.__getitem__, default=0), is_numbered(plain_lines)

    def is_token(fields: list[str]) -> bool:
        comment = fields[0].startswith("#") and (numbered or len(fields) != width or fields[0].startswith("# "))
        return not comment and fields[0] != "-DOCSTART-"

    return [kept for block in blocks if (kept := [entry for entry in block if is_token(entry[1])])], width


def is_numbered(blocks: list[Block]) -> bool:
    """Return whether the first column counts each sentence's words."""
    return all(block[0][1][0] in ("0", "1") and block[-1][1][0].isdecimal() for block in blocks[:100] if block)


def _tag_column(blocks: list[Block], width: int) -> int:
    """Return the number of the last column that marks spans, or else of the last."""
    columns = [{fields[column] for block in blocks for _, fields in block} for column in range(1, width)]
    return max((number for number, tags in enumerate(columns, 2) if mark_spans(tags)), default=width)


def _blocks(source: Source, *, tabs: bool) -> Iterator[Block]:
    for blank, lines in itertools.groupby(enumerate(source.lines, 1), lambda entry: not entry[1].strip(" \t")):
        if not blank:
            yield [(number, _fields(line.rstrip(" \t"), tabs)) for number, line in lines]


def _fields(line: str, tabs: bool) -> list[str]:
    return [field.strip(" ") for field in line.split("\t")] if tabs else [field for field in line.split(" ") if field]


def _add(found: Examples, block: Block, word: int, tag: int) -> None:
    if block:
        found.inputs.append([fields[word] for _, fields in block])
        found.lines.append([number for number, _ in block])
        if found.labels is not None:
            found.labels.append([fields[tag] for _, fields in block])


def _unless_empty(found: Examples, source: Source) -> Examples:
    if not found.inputs:
        raise source.fault(None, "there is no sentence in this file")
    return found
