"""Time the CRF layer beside its peers in one run, having checked that each gives the same answer."""

import argparse
import json
import platform
import statistics
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from contenders import CONTENDERS, Contender, Problem
from torch import Tensor

SHAPES = ["32,128,9", "64,512,17", "256,256,48", "32,512,128"]
TASKS = ["loss", "marginals", "viterbi"]
ROUNDS = 3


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


def check(name: str, task: str, answer: Tensor, expected: Tensor) -> None:
    """Stop if a contender solves another problem. Peers that do not renormalise lose digits, and flip near ties."""
    answer, expected = answer.detach().cpu().double(), expected[: len(answer)].detach().cpu().double()
    error = (answer != expected).double().mean() if task == "viterbi" else (answer - expected).abs().max()
    if not error < 0.01:
        raise SystemExit(f"{name} disagrees on {task}: error {error:.3g}")


def race(problem: Problem, task: str, names: list[str], seconds: float) -> dict[str, dict[str, float]]:
    """Time the contenders in turn, for several rounds so that a slow spell of the machine hits them all."""
    contenders, expected, cuda = {}, None, problem.emissions.is_cuda
    for name in names:
        try:
            if contender := CONTENDERS[name](problem, task):
                answer = contender.answer(contender.run())
                expected = answer if expected is None else expected
                check(name, task, answer, expected)
                contenders[name] = contender
        except (ModuleNotFoundError, RuntimeError) as error:  # not installed, not built for CUDA, or out of memory
            if name in ("gendisc", "stand-in"):
                raise
            print(f"{name} left out: {type(error).__name__}: {str(error)[:60]}", file=sys.stderr)
        torch.cuda.empty_cache()  # JAX cannot use what torch's allocator holds
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            times[name] += time_calls(contender, seconds / ROUNDS, cuda)
    quartiles = {name: statistics.quantiles(found, method="inclusive") for name, found in times.items()}
    return {name: {"ms": middle, "spread_ms": high - low} for name, (low, middle, high) in quartiles.items()}


def describe_machine(device: str) -> dict[str, Any]:
    libraries = {"torch", "triton", "numba", "pytorch-crf", "torch-struct", "hmmlearn", "dynamax", "jax"}
    versions = {
        found.name: found.version for found in metadata.distributions() if found.name.replace("_", "-") in libraries
    }
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {"device": torch.cuda.get_device_name() if device == "cuda" else cpu, **dict(sorted(versions.items()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="B,T,K")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--peers", nargs="*", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="torch's threads")
    parser.add_argument("--seconds", type=float, default=0.6, help="time spent on each figure")
    parser.add_argument("--json", type=Path, help="also write the figures and their spread here")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    machine, rows = describe_machine(arguments.device), []
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    for task in arguments.tasks:
        print(f"\n{task}: median ms, and each as a multiple of gendisc's")
        for shape, ragged in ((shape, ragged) for shape in arguments.shapes for ragged in (False, True)):
            batch, length, tags = map(int, shape.split(","))
            problem = Problem(batch, length, tags, ragged, arguments.device)
            with torch.set_grad_enabled(task == "loss"):
                results = race(problem, task, ["gendisc", *arguments.peers], arguments.seconds)
            rows.append({"task": task, "shape": shape, "ragged": ragged, "results": results})
            ours = results["gendisc"]["ms"]
            peers = [
                f"{name} {found['ms']:.3g} ({found['ms'] / ours:.1f}x)" for name, found in list(results.items())[1:]
            ]
            print(f"  {shape + ' ragged' * ragged:18} gendisc {ours:<7.3g}", " | ".join(peers), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
