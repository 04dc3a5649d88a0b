"""Writing predictions."""

import contextlib
import csv
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from gendisc_torch.data import Examples
from gendisc_torch.data.numbers import looks_numeric
from gendisc_torch.files import replacing
from gendisc_torch.recipes import Predictor

_CHUNK = 10_000  # examples whose probabilities are held at once


def require_writable(output: Path | None, flag: str, others: Sequence[Path | str | None]) -> None:
    """Refuse a place that cannot be written, or that is one of the ``others``."""
    if output is None:
        return
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"{flag} {output}: expected a file in a folder that exists")
    if any(other is not None and Path(other).resolve() == output.resolve() for other in others):
        raise ValueError(f"{flag} {output} would overwrite an input or another output")


def write_predictions(predictor: Predictor, examples: Examples, output: Path | None) -> None:
    """Write JSON Lines in the order of the input, or CSV if the name of ``output`` ends in ``.csv``."""
    records = _records(predictor, examples)
    with contextlib.ExitStack() as stack:
        file: TextIO = sys.stdout
        if output is not None:
            file = stack.enter_context(stack.enter_context(replacing(output)).open("w", encoding="utf-8", newline=""))
        if output is None or output.suffix.lower() != ".csv":
            file.writelines(json.dumps(record, ensure_ascii=output is None) + "\n" for record in records)
        elif examples.schema:
            csv.writer(file).writerow(["line", "label", "probability", *(f"p({label})" for label in predictor.labels)])
            rows = (
                [own["line"], _as_text(own["label"]), own["probability"], *own["probabilities"].values()]
                for own in records
            )
            csv.writer(file).writerows(rows)
        elif examples.are_images:
            csv.writer(file).writerow(["image", "row", "column", "label", "probability"])
            for own in records:
                for row, pixels in enumerate(map(zip, own["labels"], own["probabilities"]), 1):
                    csv.writer(file).writerows([own["image"], row, at, *pixel] for at, pixel in enumerate(pixels, 1))
        else:
            csv.writer(file).writerow(["sentence", "word", "tag", "probability"])
            for number, own in enumerate(records, 1):
                steps = zip(own["words"], own["tags"], own["probabilities"], strict=True)
                csv.writer(file).writerows([number, _as_text(word), _as_text(tag), share] for word, tag, share in steps)


def _records(predictor: Predictor, examples: Examples) -> Iterator[dict[str, Any]]:
    size = (16 if examples.are_images else _CHUNK) if predictor.recipe.supervised else max(len(examples), 1)
    for first in range(0, len(examples), size):
        chunk = examples.take(range(first, min(first + size, len(examples))))
        best, probabilities = predictor.infer(chunk)
        probabilities = probabilities.double().round(decimals=6)
        names = predictor.by_example(chunk, predictor.names(best))
        own = predictor.by_example(chunk, probabilities.gather(1, best.clamp(min=0)[:, None])[:, 0].tolist())
        for index, line in enumerate(chunk.lines):
            if chunk.schema:
                every = dict(zip(predictor.labels, probabilities[index].tolist(), strict=True))
                yield {"line": line, "label": names[index], "probability": own[index], "probabilities": every}
            elif chunk.are_images:
                yield {"image": line, "labels": names[index], "probabilities": own[index]}
            else:
                yield {
                    "line": line[0] if line else None,
                    "words": chunk.inputs[index],
                    "tags": names[index],
                    "probabilities": own[index],
                }


def _as_text(cell: str | None) -> str | None:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if cell and cell[0] in "=+-@\t\r" and not looks_numeric(cell) else cell
