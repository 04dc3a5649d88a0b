"""Chains of up to ten million steps. "Counts" are the marginals with the expected transitions."""

import functools
from collections.abc import Iterator

from chain import least_work, race
from chain_problems import Problem
from racing import Race

TASKS = {
    "1,30000,7": ["counts", "marginals", "Viterbi", "loss", "log partition"],
    "1,1048576,4": ["counts", "marginals", "Viterbi", "loss"],
    "1,1048576,16": ["counts", "Viterbi"],
    "8,16384,32": ["counts", "marginals", "Viterbi"],
    "1,10000000,3": ["marginals", "Viterbi"],
}
HEADLINE = ["1,1048576,4", "1,1048576,16", "8,16384,32"]
CHARTED = {"marginals": "marginals, a million steps", "Viterbi": "Viterbi, a million steps"}


def races(device: str) -> Iterator[Race]:
    for size, tasks in TASKS.items():
        make = functools.partial(Problem, size, "", device)
        for task in tasks:
            if size not in HEADLINE or task == "loss":
                yield race(task, make)
                continue
            targets: dict[str, float] = {"hmmlearn": 2}
            if device == "cuda":
                targets = {"dynamax parallel": 3} if task != "Viterbi" else {"ms": 3} if size == HEADLINE[0] else {}
            chart = CHARTED.get(task) if size == HEADLINE[0] else None
            yield race(task, make, targets=targets, work=least_work(task, size), chart=chart)
