"""The CRF layer's loss with its gradients, marginals and Viterbi, and the same through pytorch-crf's stand-in.

A size is batch, time, tags.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from chain_peers import PEERS, pytorch_crf, pytorch_crf_graphed
from chain_problems import Problem, gendisc
from racing import OURS, Contender, Entrant, Race, Work, largest_difference, relative_difference, share_that_differ
from torch import Tensor

TAGGING = ["32,128,9", "64,512,17", "256,256,48", "32,512,128"]
OTHERS = ["900,14,3", "200,77,2", "5,333,23", "3,60,400", "4,40,1024"]
FILLING = {"cpu": "1024,512,32", "cuda": "4096,1024,64"}
TARGETS: dict[str, dict[str, dict[str, float]]] = {
    "cpu": {"loss": {"pytorch-crf": 20}, "marginals": {"hmmlearn": 2}, "Viterbi": {"pytorch-crf": 15}},
    "cuda": {
        "loss": {"pytorch-crf": 150, "torch-struct": 8},
        "marginals": {"dynamax": 3, "dynamax parallel": 3},
        "Viterbi": {"torch-struct": 15, "dynamax": 15},
    },
}
ROUNDING = 1e-4  # what near ties in float32 may cost the paths of one problem, in all
CHARTED = {"loss": "CRF loss and gradients", "marginals": "marginals", "Viterbi": "Viterbi"}


def drawn_apart(answer: Tensor, expected: Tensor) -> Tensor:
    """Return 0.01 where two samples' means are six standard errors apart."""
    return (answer.mean() - expected.mean()).abs() / (2 * expected.var() / len(expected)).sqrt() / 600


def falls_short(answer: Tensor, expected: Tensor) -> Tensor:
    """Return 0.01 where a peer's paths miss the best score by a thousandth, and infinity if they beat gendisc's.

    Tags are not compared: on a long row, a peer that does not renormalise rounds many near ties the wrong way.
    """
    shortfall, size = (expected - answer).sum(), expected.abs().sum()
    return (10 * shortfall.clamp(min=0) / size).where(shortfall > -ROUNDING, math.inf)


def by_score(enter: Entrant, problem: Problem) -> Contender | None:
    """Enter a decoder whose answer is the scores along its paths."""
    found = enter(problem)
    return found and dataclasses.replace(found, answer=lambda output: problem.along(found.answer(output)))


ERRORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Viterbi": falls_short,
    "sampling": drawn_apart,
    **dict.fromkeys(["log partition", "top-k", "entropy", "KL"], relative_difference),
}


def race(task: str, make: "functools.partial[Problem]", **options: Any) -> Race:
    """Return the race of every peer on the problem that ``make`` builds."""
    size, variant, _ = make.args
    peers = PEERS | ({"pytorch-crf graphed": pytorch_crf_graphed} if options.get("work") and size in TAGGING else {})
    entrants = {name: functools.partial(enter, task) for name, enter in {OURS: gendisc, **peers}.items()}
    if task == "Viterbi":
        entrants = {name: functools.partial(by_score, enter) for name, enter in entrants.items()}
    options.setdefault("entrants", entrants)
    return Race(
        f"{task}, {variant}" if variant else task, size, make, error=ERRORS.get(task, largest_difference), **options
    )


def least_work(task: str, size: str) -> Work:
    """The scores are read, and as much is written unless it is a path. Each pass takes 2 K^2 operations a step."""
    *steps, count = map(int, size.split(","))
    numbers, passes = math.prod(steps) * count, {"Viterbi": 1, "marginals": 2}.get(task, 3)
    return Work(
        4 * numbers + (8 * math.prod(steps) if task == "Viterbi" else 4 * numbers), 2 * passes * numbers * count
    )


def races(device: str) -> Iterator[Race]:
    for size in ["1,25,5", *TAGGING, *(f"{size} ragged" for size in TAGGING), *OTHERS, FILLING[device]]:
        make = functools.partial(Problem, size, "", device)
        for task, label in CHARTED.items():
            yield race(
                task,
                make,
                targets=TARGETS[device][task] if size.split()[0] in TAGGING else {},
                work=least_work(task, size) if size in (*TAGGING, FILLING[device]) else None,
                chart=label if size == TAGGING[1] else None,
            )
        if size in ("1,25,5", "32,128,9 ragged", "900,14,3"):
            for task in ("loss", "Viterbi"):
                entrants = {
                    name: functools.partial(pytorch_crf, task, module=module)
                    for name, module in ((OURS, "gendisc_torch.interop.torchcrf"), ("pytorch-crf", "torchcrf"))
                }
                error = share_that_differ if task == "Viterbi" else largest_difference
                yield Race(f"{task}, stand-in", size, make, entrants, error)
