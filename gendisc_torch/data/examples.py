"""What a reader is told about a file, and what it finds there."""

import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gendisc_torch.data.source import fault, quote

Kind = Literal["number", "category", "text"]


@dataclass
class Layout:
    """How a file is laid out, where its contents do not say. A column is a name, or a number from 1.

    Args:
        format: The file's format. By default its name and contents decide.
        label: The column of labels or tags.
        text: The column of texts or words. A table's other columns are then left out.
        ignore: Columns to leave out.
        categorical: Columns whose values are categories, even if they look like numbers.
        header: Whether a table's first row names its columns.
        decimal: A table's decimal mark.
        scheme: The scheme in which tags mark spans, which the gold tags must then obey.
    """

    format: Literal["conllu", "conll", "table", "jsonl", "text"] | None = None
    label: str | int | None = None
    text: str | int | None = None
    ignore: list[str | int] = field(default_factory=list)
    categorical: list[str | int] = field(default_factory=list)
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    scheme: Literal["BIO", "BIOES", "BILOU", "BMES", "none"] | None = None


class Schema(NamedTuple):
    """The columns of a training table, by which later files are read."""

    names: list[str]  # of all its columns; numbers from 1 if it had no header
    label: int | None
    used: list[int]
    kinds: list[Kind]  # of those used


@dataclass
class Examples:
    """Rows of a table, sentences or images.

    Attributes:
        inputs: A tuple for each row, of floats and strings, with NaN and None for missing. Or a list of words for each.
            Or a ``(height, width, channels)`` array for each.
        labels: A label for each row, a list of tags for each sentence or image, or None.
        lines: The line of each row, or of each word of each sentence; or the number of each image.
        schema: A table's columns, and None for the others.
        notes: What the reader decided, for the user to check.
    """

    source: str
    inputs: list[Any]
    labels: list[Any] | None
    lines: list[Any]
    schema: Schema | None = None
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def are_images(self) -> bool:
        return len(self) > 0 and getattr(self.inputs[0], "ndim", 0) == 3

    def flat_labels(self) -> list[str]:
        """Return a label for each row or word."""
        if self.labels is None:
            raise fault(self.source, None, "there are no labels in this file")
        return self.labels if self.schema else list(itertools.chain.from_iterable(self.labels))

    def label_numbers(self, names: Sequence[str]) -> list[int]:
        """Return the place in ``names`` of each row's or word's label."""
        numbers = {name: number for number, name in enumerate(names)}
        return [numbers[label] for label in self.flat_labels()]

    def take(self, chosen: Sequence[int]) -> "Examples":
        labels = None if self.labels is None else [self.labels[index] for index in chosen]
        inputs, lines = [self.inputs[index] for index in chosen], [self.lines[index] for index in chosen]
        return dataclasses.replace(self, inputs=inputs, labels=labels, lines=lines)

    def shuffled(self, seed: int) -> list[int]:
        """Return an order in which any first part has each class of rows in proportion, and at least once if it can."""
        draw, order = random.Random(seed), list(range(len(self)))
        draw.shuffle(order)
        if self.schema is None or self.labels is None:
            return order
        sizes, seen, places = Counter(self.labels), Counter[str](), {}
        for index in order:
            label = self.labels[index]
            places[index] = (seen[label] + draw.random()) / sizes[label] if seen[label] else 0.0
            seen[label] += 1
        return sorted(order, key=places.__getitem__)

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """Hold out that share, and return the rest and it. Rows without labels are a series, whose end is held out."""
        if len(self) < 2:
            unit = "row" if self.schema else "image" if self.are_images else "sentence"
            raise fault(self.source, None, f"one {unit} cannot be split for training and testing; give a test file")
        order = range(len(self)) if self.labels is None else self.shuffled(seed)
        cut = len(self) - min(max(1, int(share * len(self))), len(self) - 1)
        return self.take(sorted(order[:cut])), self.take(sorted(order[cut:]))


def find_column(wanted: str | int, names: Sequence[str], source: str, line: int | None) -> int:
    """Return the index of a column given by name, in any letter case, or by number: from 1, or from -1 at the end."""
    text = str(wanted).strip()
    for spell in (str, str.casefold):
        if found := [index for index, name in enumerate(names) if spell(name) == spell(text)]:
            if len(found) > 1:
                raise fault(source, line, f"{len(found)} columns are named {quote(text)}; choose one by its number")
            return found[0]
    if text.removeprefix("-").isdecimal() and 1 <= abs(int(text)) <= len(names):
        return int(text) - 1 if int(text) > 0 else len(names) + int(text)
    shown = ", ".join(map(quote, names[:12])) + ", …" * (len(names) > 12)
    raise fault(source, line, f"there is no column {quote(text)}: the columns, counted from 1, are {shown}")
