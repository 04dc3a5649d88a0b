"""Time every operation and model beside its peers, and list the rows from the worst ratio to the best.

Rows run in a worker process, which is replaced if one crashes or hangs. On a GPU, several workers first make the calls
that compile, side by side, so that the timed run finds their code on disk.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import io
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

os.environ["SCIPY_ARRAY_API"] = "1"  # lets scikit-learn take CUDA tensors; it is read at import
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs a slow compilation as an error
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import machine
import tables
import torch
from racing import COMPILING, OURS, Race, Row, describe, run_race

from gendisc_torch.files import replacing

GROUPS = ["chain", "long", "hmm", "naive_bayes", "discriminative", "graph", "operations", "trainers", "command"]


def chosen_races(arguments: argparse.Namespace) -> list[tuple[str, Race]]:
    found: dict[tuple[str, ...], tuple[str, Race]] = {}
    for group in arguments.groups:
        for race in importlib.import_module(group).races(arguments.device):
            if re.search(arguments.match, f"{race.task} {race.size}") and (race.work or not arguments.headline):
                found.setdefault((group, race.task, "" if arguments.quick else race.size), (group, race))
    return list(found.values())


def serve(pipe: Connection, arguments: argparse.Namespace, timed: bool) -> None:
    """Run each race whose number arrives, until None does. Send its results as they grow, and then None."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(arguments.threads if timed else 1)
    races, cuda = chosen_races(arguments), arguments.device == "cuda"
    build = functools.lru_cache(1)(lambda make: make())
    pipe.send(machine.describe(arguments.device) if timed else None)
    gc.freeze()
    for _, race in map(races.__getitem__, iter(pipe.recv, None)):
        peers = [name for name in race.entrants if arguments.peers is None or name.startswith(tuple(arguments.peers))]
        names = [name for name in dict.fromkeys([OURS, *peers, *race.baselines]) if timed or name.startswith(COMPILING)]
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                for results in run_race(race, build(race.make), names, arguments.seconds if timed else None, cuda):
                    pipe.send(results)
        except FileNotFoundError as missing:
            pipe.send({OURS: {"left_out": f"{Path(missing.filename).name} is not at hand"}})
        except Exception as failure:
            pipe.send({OURS: {"failure": describe(failure)}})
        if cuda:
            torch.cuda.synchronize()  # after a fault on the device this raises, and the worker is replaced
        pipe.send(None)


def work_through(
    numbers: Iterator[int], arguments: argparse.Namespace, deadline: float, timed: bool
) -> Iterator[tuple[int, Row, Row]]:
    """Yield the number of each race that begins before the deadline, its results, and the machine."""
    context, worker = multiprocessing.get_context("spawn"), None
    try:
        for number in numbers:
            if time.monotonic() > deadline:
                return
            if worker is None:
                pipe, theirs = context.Pipe()
                worker = context.Process(target=serve, args=(theirs, arguments, timed))
                worker.start()
                theirs.close()
                hardware = pipe.recv()
            results: Row = {OURS: {"failure": "did not end"}}
            limit, ended = min(time.monotonic() + arguments.patience, deadline), False
            with contextlib.suppress(EOFError, ConnectionError):
                pipe.send(number)
                while not ended and pipe.poll(max(limit - time.monotonic(), 0)):
                    message = pipe.recv()
                    results, ended = message or results, message is None
            if not ended:
                worker.kill()
                worker.join()  # until it has let go of the device
                worker = None
            yield number, results, hardware
    finally:
        if worker is not None:
            with contextlib.suppress(ConnectionError):
                pipe.send(None)
            worker.join(5)
            worker.kill()


def compile_all(count: int, arguments: argparse.Namespace, deadline: float) -> dict[int, Row]:
    """Make the first calls of whatever compiles, and return their results."""
    numbers = iter(range(count))
    with ThreadPoolExecutor(max(arguments.compilers, 1)) as pool:
        jobs = [
            pool.submit(list, work_through(numbers, arguments, deadline, False)) for _ in range(arguments.compilers)
        ]
    return {number: results for job in jobs for number, results, _ in job.result()}


def main(arguments: argparse.Namespace) -> None:
    began, races = time.monotonic(), chosen_races(arguments)
    deadline = began + 60 * arguments.minutes
    cold = compile_all(len(races), arguments, began + (deadline - began) / 3)
    print(f"{len(races)} rows, of which {len(cold)} were compiled in {time.monotonic() - began:.0f} s", flush=True)
    rows: list[Row] = []
    last = time.monotonic()
    for number, results, hardware in work_through(iter(range(len(races))), arguments, deadline, True):
        group, race = races[number]
        for name, found in cold.get(number, {}).items():
            if name in results and "first_ms" in found:
                results[name]["first_ms"] = found["first_ms"]
        facts = {name: getattr(race, name) for name in ("task", "size", "targets", "work", "chart")}
        rows.append({"group": group, **facts, "results": results, "seconds": time.monotonic() - last})
        last = time.monotonic()
        print(f"{last - began:4.0f} s  {tables.line(rows[-1])}", flush=True)
        if arguments.json:
            with replacing(arguments.json) as draft:
                Path(draft).write_text(json.dumps({"machine": hardware, "rows": rows}))
    print(tables.ranking(rows))
    failed = sum(any("failure" in found for found in row["results"].values()) for row in rows)
    if failed or len(rows) < len(races):
        sys.exit(f"{failed} rows had a failure, and {len(races) - len(rows)} were not reached")


def parse() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, help="write the figures here, after every row; tables.py reads them")
    add("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="these, in this order")
    add("--match", default="", metavar="REGEX", help="only rows whose task and size match, as in 'loss 32,128'")
    add("--headline", action="store_true", help="only the headline rows")
    add("--quick", action="store_true", help="only each task's smallest size")
    add("--peers", nargs="*", metavar="NAME", help="only peers whose names begin so; with no name, gendisc alone")
    add("--threads", type=int, default=torch.get_num_threads(), help="torch's threads")
    add("--seconds", type=float, help="time spent on each figure (default: 0.2, on a GPU 0.05)")
    add("--minutes", type=float, default=60, help="stop after this long; a third of it may go to compiling")
    add("--patience", type=float, default=120, metavar="SECONDS", help="give up a row after this long")
    add("--compilers", type=int, help="processes that compile beforehand (default: 0, on a GPU most of the cores)")
    arguments = parser.parse_args()
    cuda = arguments.device == "cuda"
    if arguments.seconds is None:
        arguments.seconds = 0.05 if cuda else 0.2
    if arguments.compilers is None:
        arguments.compilers = min((os.cpu_count() or 1) - 1, 14) if cuda else 0
    return arguments


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
        os.environ["TMPDIR"] = folder  # so that what a killed worker leaves is removed too
        main(parse())
