"""Reading CoNLL-U, the format of Universal Dependencies."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_COLUMNS = 10
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the ID of a multiword token or of an empty node


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


def read_conllu(path: str | Path) -> list[Sentence]:
    """Return the words and universal part-of-speech tags of a UTF-8 CoNLL-U file, gzipped if it ends in ``.gz``.

    Raises:
        ValueError: Naming the file, the line and the cause, if the file is not tagged CoNLL-U.
    """
    sentences: list[Sentence] = []
    current = Sentence([], [])
    for number, line in _lines(Path(path)):
        if not line.strip():
            current = Sentence([], [])
        elif not line.startswith("#"):
            try:
                token = _parse(line, len(current.words) + 1)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            if token is not None:
                if not current.words:
                    sentences.append(current)
                current.words.append(token[0])
                current.tags.append(token[1])
    if not sentences:
        raise ValueError(f"{path}: there is no sentence in this file")
    return sentences


def _parse(line: str, position: int) -> tuple[str, str] | None:
    """Return the word and tag on the line of the word at ``position``, or None if the line is not a word's."""
    fields = line.rstrip().split("\t")
    if len(fields) != _COLUMNS:
        raise ValueError(f"expected the {_COLUMNS} tab-separated columns of CoNLL-U, found {len(fields)}")
    identifier, word, tag = fields[0].strip(), fields[1].strip() or fields[1], fields[3].strip()
    if identifier != str(position):
        if _NOT_A_WORD.fullmatch(identifier):
            return None
        hint = ": is the blank line before this sentence missing?" if identifier == "1" else ""
        raise ValueError(f"expected word number {position}, found {identifier[:40]!r}{hint}")
    if not word or tag in ("", "_"):
        raise ValueError(f"the {'UPOS tag (column 4)' if word else 'word (column 2)'} is missing")
    return word, tag


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        data = path.read_bytes()
        lines = (gzip.decompress(data) if path.suffix.lower() == ".gz" else data).splitlines()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: cannot be unzipped: {error}") from None
    for number, line in enumerate(lines, 1):
        try:
            yield number, line.decode().removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: byte {line[error.start]:#x} is not UTF-8; save the file as UTF-8"
            ) from None
