"""Error against training size, over repeated draws."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from gendisc_torch.cli import scoring
from gendisc_torch.data import Examples
from gendisc_torch.files import replacing
from gendisc_torch.recipes import Predictor, Recipe

TITLES = {"naive_bayes": "naive Bayes", "logistic_regression": "logistic regression", "hmm": "HMM", "crf": "CRF"}

_SIZES = 8
_MOST_TESTED = 2000  # examples in one draw
_BUDGET = 20_000  # rows or words, over the draws of one size; large sizes vary least, and get three draws


def measure(
    recipes: list[Recipe],
    pool: Examples,
    test: Examples | None,
    scheme: str | None,
    device: torch.device,
    draws: int,
    seed: int,
) -> dict[str, Any]:
    """Fit each model to draws from ``pool``, and test it on ``test``, or else on what the draw left."""
    largest, steps = len(pool) if test else max(1, int(0.8 * len(pool))), len(pool.flat_labels()) / len(pool)
    smallest = min(max(8, 2 * len(set(pool.flat_labels())) * bool(pool.schema)), max(1, largest // 2))
    sizes = sorted(set(np.geomspace(smallest, largest, _SIZES).round().astype(int).tolist()))
    counts = [
        1 if size == len(pool) else min(draws, max(3, int(_BUDGET * draws / 10 / (size * steps)))) for size in sizes
    ]
    errors: dict[str, list[list[float]]] = {recipe.name: [[] for _ in sizes] for recipe in recipes}
    with tqdm(total=sum(counts), desc="drawing the curves", leave=False) as bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*did not converge")  # a few rows with no penalty have no optimum
        for draw in range(max(counts)):
            order = pool.shuffled(seed + draw)
            if not pool.schema:  # so that even the smallest draw holds a move
                order.insert(0, order.pop(next(place for place, own in enumerate(order) if len(pool.inputs[own]) > 1)))
            held_out = (
                test.take(test.shuffled(seed)[:_MOST_TESTED]) if test else pool.take(order[largest:][-_MOST_TESTED:])
            )
            for place in (place for place, count in enumerate(counts) if draw < count):
                train = pool.take(order[: sizes[place]])
                for recipe in recipes:
                    scoring.fit(predictor := Predictor.prepare(recipe, train, scheme).to(device), train)
                    errors[recipe.name][place].append(scoring.error_rate(predictor, held_out))
                bar.update()
    return {"unit": "rows" if pool.schema else "sequences", "sizes": sizes, "errors": errors}


def save(tasks: dict[str, dict[str, Any]], path: Path) -> None:
    """Draw each task's mean errors, in a band from the first to the third quartile of the draws."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

    columns, rows = min(len(tasks), 4), math.ceil(len(tasks) / 4)
    figure = Figure((6.4, 4.4) if len(tasks) == 1 else (3.4 * columns, 2.9 * rows), layout="constrained")
    for number, (title, found) in enumerate(tasks.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for (name, errors), colour in zip(
            found["errors"].items(), ["#0072B2", "#D55E00", "#009E73", "#CC79A7"], strict=False
        ):
            style = "--" if Recipe(name).generative else "-"
            axes.plot(
                found["sizes"], [np.mean(own) for own in errors], style, color=colour, marker=".", label=TITLES[name]
            )
            low, high = zip(*(np.percentile(own, [25, 75]) for own in errors), strict=True)
            axes.fill_between(found["sizes"], low, high, color=colour, alpha=0.15, linewidth=0)
        axes.set_title("".join(own if own.isprintable() else "?" for own in title[:60]), parse_math=False)
        axes.set(xscale="log", xlabel=f"training {found['unit']}", ylabel="test error")
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
        axes.xaxis.set_major_locator(LogLocator(subs=[1, 3] if found["sizes"][-1] < 3000 else [1]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    figure.axes[0].legend(title="mean, and middle half of draws", title_fontsize="small", frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)
