"""Timing libraries side by side, having checked that each gives the same answer.

A group of benchmarks is a module whose ``races(device)`` yields each ``Race``, smallest first, and does no work itself.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import machine
import torch
from torch import Tensor

OURS = "gendisc"
COMPILING = (OURS, "dynamax", "PGMax")  # the beginnings of the names whose first call compiles
ROUNDS = 3
PATIENCE = 1000  # milliseconds; a first call on the host that takes longer, and compiles nothing, is the only one

Row = dict[str, Any]


@dataclass
class Contender:
    """Only ``run`` is timed. A peer gets its input ready beforehand, in its own layout and precision.

    Attributes:
        answer: Makes the output comparable. It may give only the first rows, or None if there is nothing to compare.
        share: The share of the rows that a slow peer is given, if its cost is linear in them. Its time is scaled up.
        device_bytes: What it needs on the GPU outside torch's allocator.
        grad: Whether autograd is on.
        clock: Reads the milliseconds from the output, if only a part of ``run`` counts.
    """

    run: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda output: output
    share: float = 1.0
    device_bytes: Callable[[], int] = lambda: 0
    grad: bool = False
    clock: Callable[[Any], float] | None = None


Entrant = Callable[[Any], Contender | None]
"""From the problem to a contender, or to None if it does not take part."""


class Work(NamedTuple):
    """The least that any method must do, from which the hardware's floor follows."""

    bytes: float  # read and written
    operations: float  # additions, multiplications and comparisons


def largest_difference(answer: Tensor, expected: Tensor) -> Tensor:
    return (answer - expected).abs().max()


def relative_difference(answer: Tensor, expected: Tensor) -> Tensor:
    return largest_difference(answer, expected) / expected.abs().max()


def share_that_differ(answer: Tensor, expected: Tensor) -> Tensor:
    return (answer != expected).double().mean()


@dataclass
class Race:
    """One row of the benchmark.

    Attributes:
        make: Builds the problem. Races that follow one another with the same ``make`` share it.
        entrants: "gendisc" first, and then its peers.
        error: Of a peer's answer against gendisc's. It must be below 0.01: peers that do not renormalise lose digits.
        baselines: Other work to measure against, for where no peer exists. Its answers are not compared.
        targets: How many times as fast as each named peer or baseline gendisc should be; under "ms", its longest time.
        work: Given for the headline rows.
        chart: The row's label, if it is in the README's chart.
    """

    task: str
    size: str
    make: Callable[[], Any]
    entrants: Mapping[str, Entrant]
    error: Callable[[Tensor, Tensor], Tensor] = largest_difference
    baselines: Mapping[str, Entrant] = field(default_factory=dict)
    targets: Mapping[str, float] = field(default_factory=dict)
    work: Work | None = None
    chart: str | None = None


def run_race(race: Race, problem: Any, names: list[str], seconds: float | None, cuda: bool) -> Iterator[Row]:
    """Yield the results so far as each of ``names`` is about to run, and at the end, so that a crash loses little.

    With ``seconds`` of None, each makes only its first call. Else they are timed in turn, for several rounds, so that a
    slow spell of the machine hits them all.
    """
    results: Row = {}
    waiting: dict[str, Contender] = {}
    times: dict[str, list[float]] = {}
    expected = None
    for name in names:
        yield results | {name: {"failure": "did not end"}}
        try:
            if (contender := {**race.entrants, **race.baselines}[name](problem)) is None:
                continue
            output, first, memory = _watch(contender, cuda)
            results[name] = {"first_ms": first, "share": contender.share, "baseline": name in race.baselines}
            answer = None if name in race.baselines else contender.answer(output)
            del output
            if answer is not None:
                answer = torch.as_tensor(answer).detach().cpu().double()
                expected = answer if name == OURS else expected
                if name != OURS and expected is not None:
                    results[name]["error"] = error = float(race.error(answer, expected[: len(answer)]))
                    if not error < 0.01:
                        results[name]["failure"] = f"disagrees, with an error of {error:.3g}"
            if seconds is None:
                continue
            last = first
            if first < PATIENCE or name.startswith(COMPILING) or memory["device_mb"] > 0:
                _settle(cuda)
                last, memory = _watch(contender, cuda)[1:]
            times[name] = [last] if last > max(1000 * seconds, 100) else []
            waiting |= {} if times[name] else {name: contender}
            results[name] |= memory | _summary([last], contender.share)
        except ModuleNotFoundError as missing:
            results[name] = {"left_out": f"{missing.name} is not installed"}
        except (Exception, SystemExit) as failure:  # whatever one library does, the others still run
            results[name] = {"left_out" if "out of memory" in str(failure).lower() else "failure": describe(failure)}
        torch.cuda.empty_cache()  # JAX cannot use what torch's allocator holds
    yield results
    for _ in range(ROUNDS):
        for name, contender in waiting.items():
            _settle(cuda)
            deadline = time.perf_counter() + (seconds or 0) / ROUNDS
            times[name].append(_time(contender, cuda)[1])
            while time.perf_counter() < deadline:
                times[name].append(_time(contender, cuda)[1])
            results[name] |= _summary(times[name], contender.share)
    yield results


def describe(failure: BaseException) -> str:
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[:200]}"


def _settle(cuda: bool) -> None:
    """Wait, for half a second at most, until no thread pool spins. One that does takes cores from the next library."""
    for _ in range(0 if cuda else 50):
        began = time.process_time()
        time.sleep(0.01)
        if time.process_time() - began < 0.001:
            return


def _time(contender: Contender, cuda: bool) -> tuple[Any, float]:
    with torch.set_grad_enabled(contender.grad):
        began = time.perf_counter()
        output = contender.run()
        if cuda:
            torch.cuda.synchronize()
        elapsed = time.perf_counter() - began
    return output, contender.clock(output) if contender.clock else 1000 * elapsed


def _watch(contender: Contender, cuda: bool) -> tuple[Any, float, dict[str, float]]:
    """Return a call's output, its milliseconds and its peak memory."""
    with machine.peak_memory(cuda) as memory:
        output, milliseconds = _time(contender, cuda)
    memory["device_mb"] += contender.device_bytes() / 1e6
    return output, milliseconds, memory


def _summary(times: list[float], share: float) -> Row:
    """Return the median, and the interquartile range if there are several calls."""
    low, middle, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return {"ms": middle / share, "spread_ms": (high - low) / share if len(times) > 1 else None, "calls": len(times)}
