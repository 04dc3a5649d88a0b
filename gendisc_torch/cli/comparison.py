"""``gendisc compare``: fitting the models that apply to one task, and reporting how they did."""

import argparse
import dataclasses
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from gendisc_torch.cli import curves, scoring
from gendisc_torch.cli.curves import TITLES
from gendisc_torch.cli.writing import require_writable
from gendisc_torch.data import Examples, Layout, labels, reading, samples
from gendisc_torch.data.source import fault
from gendisc_torch.files import replacing
from gendisc_torch.kernels import choose
from gendisc_torch.recipes import Predictor, Recipe
from gendisc_torch.recipes.predictor import Origin
from gendisc_torch.recipes.recipe import Name

_HOLDOUT = 0.2
_KINDS: dict[Any, str] = {"number": "numbers", "category": "categories", "text": "text"}


def run(arguments: argparse.Namespace) -> None:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, but torch sees no GPU")
    _check_outputs(arguments)
    layout = Layout(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Layout)})
    whole, train, test = _read(arguments, layout)
    scheme = labels.choose_scheme(whole, layout.scheme)
    names: list[Name] = ["naive_bayes", "logistic_regression", *([] if train.schema else ["hmm", "crf"])]  # type: ignore[list-item]
    recipes = [Recipe(name, alpha=arguments.alpha, tied=arguments.tied, l2=arguments.l2) for name in names]
    report: dict[str, Any] = {"device": device.type, "backend": choose(None, device)}
    report |= {"train_examples": len(train), "test_examples": len(test)}
    report["unseen_labels"] = labels.note_unseen(test, train.flat_labels())
    print(_describe(train, test, scheme, None if arguments.test or not arguments.train else arguments.seed), flush=True)

    report["models"] = {}
    origin = Origin(None, 0.0 if whole is train else _HOLDOUT, arguments.seed, dataclasses.asdict(layout))
    for predictor, seconds in _fit_each(recipes, train, scheme, device):
        name, predictor.origin = predictor.recipe.name, origin
        scores = scoring.score(predictor, test, spans=train.schema is None and layout.scheme != "none")
        fitted_to = "p(x, y)" if predictor.recipe.generative else "p(y | x)"
        report["models"][name] = {"fitted_to": fitted_to, "fit_seconds": seconds, **scores}
        if arguments.save is not None:
            predictor.save(arguments.save / f"{name}.ckpt")
    print(_tabulate(report), flush=True)
    if arguments.plot is not None:
        fixed = test if whole is train else None
        report["curves"] = curves.measure(recipes, whole, fixed, scheme, device, arguments.draws, arguments.seed)
        curves.save({Path(whole.source).name: report["curves"]}, arguments.plot)
    if arguments.json is not None:
        with replacing(arguments.json) as draft:
            draft.write_text(json.dumps(report, indent=2) + "\n")


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse, before any work is done, a place where the results cannot or must not go."""
    inputs = [arguments.train, arguments.test]
    require_writable(arguments.json, "--json", [*inputs, arguments.plot])
    require_writable(arguments.plot, "--plot", inputs)
    if arguments.plot is not None and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot {arguments.plot}: expected a name that ends in .png, .svg or .pdf")
    if arguments.save is not None:
        if arguments.train is None:
            raise ValueError("--save needs a TRAIN file")
        arguments.save.mkdir(parents=True, exist_ok=True)


def _read(arguments: argparse.Namespace, layout: Layout) -> tuple[Examples, Examples, Examples]:
    """Return all that the training file holds, the part to train on, and the examples to test on."""
    if arguments.train is None:
        if arguments.test is not None:
            raise ValueError("--test needs a TRAIN file too")
        train, test = samples.handwritten(arguments.seed)
        return train, train, test
    whole = train = reading.read(arguments.train, layout)
    if whole.are_images:
        raise fault(whole.source, None, "images have one model: use gendisc fit --config grid_crf")
    if arguments.test is None:
        train, test = whole.split(_HOLDOUT, arguments.seed)
    else:
        test = reading.read_like(arguments.test, layout, train.schema, labelled=True)
        labels.conform(test, sorted(set(train.flat_labels())), layout.scheme)
    if train.schema is None and all(len(words) < 2 for words in train.inputs):
        raise fault(train.source, None, "no training sentence has two words, so there are no transitions to learn")
    if train.schema and len(set(train.flat_labels())) < 2:
        raise fault(train.source, None, "every row has the same label: is that the right column?")
    return whole, train, test


def _describe(train: Examples, test: Examples, scheme: str | None, seed: int | None) -> str:
    """Say what the task is, and what was decided in reading it."""
    count, notes = len(set(train.flat_labels())), list(dict.fromkeys([*train.notes, *test.notes]))
    if train.schema:
        sizes, kinds = [f"{len(part):,} rows" for part in (train, test)], train.schema.kinds
        columns = ", ".join(f"{kinds.count(kind)} of {plural}" for kind, plural in _KINDS.items() if kind in kinds)
        rest, notes = f"{count} classes.", [f"Columns: {columns}.", *notes]
    else:
        whole, step = ("sentences", "words") if isinstance(train.inputs[0], list) else ("dates", "digits")
        sizes = [f"{len(part):,} {whole} ({len(part.flat_labels()):,} {step})" for part in (train, test)]
        rest = f"{count} tags{f' in {scheme}' if scheme else ''}."
    held_out = "" if seed is None else f" held out with seed {seed}"
    lines = [f"Training on {sizes[0]}, testing on {sizes[1]}{held_out}; {rest}", *notes]
    return "\n".join(textwrap.fill(line, 120, break_on_hyphens=False) for line in lines) + "\n"


def _fit_each(
    recipes: list[Recipe], train: Examples, scheme: str | None, device: torch.device
) -> Iterator[tuple[Predictor, float]]:
    """Yield each fitted model and its seconds, with a progress bar on standard error."""
    shape = "{desc} |{bar:20}| {n}/{total} [{elapsed}{postfix}]"
    with tqdm(total=len(recipes), leave=False, miniters=0, bar_format=shape) as bar:

        def show(objective: float) -> None:
            bar.set_postfix_str(f"objective {objective:,.1f}", refresh=False)
            bar.update(0)

        for recipe in recipes:
            bar.set_description_str(f"fitting {TITLES[recipe.name]:19}")
            predictor = Predictor.prepare(recipe, train, scheme).to(device)
            yield predictor, scoring.fit(predictor, train, show)
            bar.set_postfix_str("", refresh=False)
            bar.update()


def _tabulate(report: dict[str, Any]) -> str:
    models = report["models"]
    spans = "span_f1" in models["naive_bayes"]
    f1, title = ("span_f1", "span F1") if spans else ("macro_f1", "macro F1")
    rows = [f"{'model':21}{'fitted to':11}accuracy{title:>10}  log loss  fit (s)  predict (s)"]
    for name, own in models.items():
        loss = "-" if own["log_loss"] is None else f"{own['log_loss']:.4f}"
        scores = f"{own['accuracy']:8.4f}{own[f1]:10.4f}{loss:>10}"
        rows.append(
            f"{TITLES[name]:21}{own['fitted_to']:11}{scores}{own['fit_seconds']:9.2f}{own['predict_seconds']:13.3f}"
        )
    found = {TITLES[name]: own[f1 if spans else "accuracy"] for name, own in models.items()}
    winners = " and ".join(name for name, value in found.items() if value == max(found.values()))
    where = f"Ran on the {report['backend']} backend ({report['device']})."
    return "\n".join([*rows, "", f"Best {title if spans else 'accuracy'}: {winners}. {where}"])
