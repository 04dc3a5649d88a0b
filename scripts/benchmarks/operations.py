"""The CRF layer's other operations, and its main ones on other kinds of input. Top-k and sampling give four paths."""

import functools
from collections.abc import Iterator

from chain import race
from chain_problems import Problem, gendisc
from racing import OURS, Race

SIZES = ["1,25,5", "64,300,17 ragged", "16,100,70"]
TASKS = ["log partition", "filtering", "counts", "pair marginals", "top-k", "sampling", "entropy", "KL"]
GRADIENTS = ["gradient of marginals", "gradient of entropy", "gradient of KL"]
VARIANTS = {
    "holes": ["48,200,13"],
    "constraints": ["48,200,13 ragged"],
    "per-step": ["48,200,13", "16,100,48"],
    "float64": ["48,200,13", "16,100,70"],
    "bfloat16": ["48,200,13"],
    "packed": ["500,40,17 ragged"],
}


def races(device: str) -> Iterator[Race]:
    for size in SIZES:
        make = functools.partial(Problem, size, "", device)
        for task in TASKS:
            yield race(task, make, baselines={"its marginals": functools.partial(gendisc, "marginals")})
        for task in GRADIENTS:
            baselines = {"its loss": functools.partial(gendisc, "loss")}
            yield race(task, make, baselines=baselines, targets={"its loss": 1 / 3})
    for variant, sizes in VARIANTS.items():
        for size in sizes:
            make = functools.partial(Problem, size, variant, device)
            yield from (race(task, make) for task in ("loss", "marginals", "Viterbi"))
    yield race(
        "loss",
        functools.partial(Problem, "48,200,13", "partial labels", device),
        entrants={OURS: functools.partial(gendisc, "loss")},
        baselines={"full labels": functools.partial(gendisc, "full labels")},
    )
