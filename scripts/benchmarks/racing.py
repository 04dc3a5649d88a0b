"""Timing libraries side by side in one run, having checked that each gives the same answer."""

import argparse
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ROUNDS = 3


@dataclass
class Contender:
    """Only ``run`` is timed. A peer gets its input ready beforehand, in its own layout and precision."""

    run: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda output: output


@dataclass
class Race:
    task: str
    size: str
    entrants: Mapping[str, Callable[[], Contender | None]]  # gendisc first; None if one does not take part
    error: Callable[[Tensor, Tensor], Tensor]  # of an answer against gendisc's, which must be below 0.01


def largest_difference(answer: Tensor, expected: Tensor) -> Tensor:
    return (answer - expected).abs().max()


def share_that_differ(answer: Tensor, expected: Tensor) -> Tensor:
    return (answer != expected).double().mean()


def time_calls(contender: Contender, seconds: float, cuda: bool) -> list[float]:
    """Return the wall milliseconds of each call made in ``seconds``, and of at least one."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        began = time.perf_counter()
        contender.run()
        if cuda:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    return times


def run_race(race: Race, seconds: float, cuda: bool) -> dict[str, dict[str, float]]:
    """Time the contenders in turn, for several rounds so that a slow spell of the machine hits them all."""
    contenders, expected = {}, None
    for name, enter in race.entrants.items():
        try:
            if contender := enter():
                answer = torch.as_tensor(contender.answer(contender.run())).detach().cpu().double()
                expected = answer if expected is None else expected
                if not (error := race.error(answer, expected[: len(answer)])) < 0.01:
                    raise SystemExit(f"{name} disagrees on {race.task} at {race.size}: error {error:.3g}")
                contenders[name] = contender
        except (ModuleNotFoundError, RuntimeError) as failure:  # not installed, not built for CUDA, or out of memory
            if name.startswith(("gendisc", "stand-in")):
                raise
            print(f"{name} left out: {type(failure).__name__}: {str(failure)[:60]}", file=sys.stderr)
        torch.cuda.empty_cache()  # JAX cannot use what torch's allocator holds
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            time.sleep(0.2)  # until the last one's threads have stopped spinning
            times[name] += time_calls(contender, seconds / ROUNDS, cuda)
    quartiles = {name: statistics.quantiles(found, method="inclusive") for name, found in times.items()}
    return {name: {"ms": middle, "spread_ms": high - low} for name, (low, middle, high) in quartiles.items()}


def describe_machine(device: str) -> dict[str, Any]:
    libraries = {"torch", "triton", "numba", "pytorch-crf", "torch-struct", "hmmlearn", "dynamax", "jax"}
    libraries |= {"scikit-learn", "pomegranate", "python-crfsuite"}
    versions = {
        found.name: found.version for found in metadata.distributions() if found.name.replace("_", "-") in libraries
    }
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {"device": torch.cuda.get_device_name() if device == "cuda" else cpu, **dict(sorted(versions.items()))}


def make_parser(description: str | None, tasks: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="torch's threads")
    parser.add_argument("--seconds", type=float, default=0.6, help="time spent on each figure")
    parser.add_argument("--json", type=Path, help="also write the figures and their spread here")
    return parser


def report(races: Iterable[Race], arguments: argparse.Namespace) -> None:
    """Run the races, and print each median, with the peers' as multiples of gendisc's."""
    torch.set_num_threads(arguments.threads)
    machine, rows = describe_machine(arguments.device), []
    print(", ".join(f"{key} {value}" for key, value in machine.items()), "\nmedian ms")
    for race in races:
        results = run_race(race, arguments.seconds, arguments.device == "cuda")
        rows.append({"task": race.task, "size": race.size, "results": results})
        ours = results["gendisc"]["ms"]
        peers = [f"{name} {found['ms']:.3g} ({found['ms'] / ours:.1f}x)" for name, found in list(results.items())[1:]]
        print(f"{race.task:24} {race.size:24} gendisc {ours:<8.3g}", " | ".join(peers), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
