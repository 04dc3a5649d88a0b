"""Preconditioned L-BFGS for convex objectives, with L1 by the orthant-wise method (Andrew and Gao, 2007).

``torch.optim.LBFGS`` has no L1 and does not say why it stopped, and SciPy's cannot run on a GPU.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gendisc_torch.fitting.report import FitReport

_TRIALS = 30  # before the line search gives up


class Objective(Protocol):
    diagonal: Tensor  # a rough inverse of the Hessian's diagonal

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return the smooth part's float64 value and its gradient."""

    def precondition(self, vector: Tensor) -> Tensor:
        """Multiply by a rough inverse Hessian."""

    def adapt(self, iteration: int, point: Tensor, value: float) -> None:
        """Take note of progress, by which the rough Hessian may improve."""


class Options(NamedTuple):
    max_iter: int
    tol: float  # stop when the last iterations have lowered the value by less than this share of it, or of 1
    callback: Callable[[float], object] | None = None  # is given the value after each iteration
    memory: int = 10  # pairs of steps and gradient changes that are kept
    window: int = 10  # the most iterations that count as the last; it is a quarter of a short run, which converges fast


class _History:
    """The latest steps S and changes of gradient Y.

    With R the upper triangle of S'Y, the two-loop recursion is four products and two small solves (Byrd, Nocedal and
    Schnabel, 1994). So an iteration takes a few tensor operations, however long the memory.
    """

    def __init__(self, point: Tensor, memory: int) -> None:
        self.steps, self.changes = point.new_empty(2, memory, len(point)).unbind()
        self.slots = list(zip(self.steps, self.changes, strict=True))  # a ring
        self.inverse, self.curvatures = np.zeros((memory, memory)), np.zeros(memory)  # of R, and its diagonal
        self.count, self.scale = 0, 1.0

    def add(self, points: tuple[Tensor, Tensor], gradients: tuple[Tensor, Tensor], *, moved_only: bool) -> None:
        """Keep the difference of each pair, which is the later and the earlier. :meth:`direction` must follow."""
        (step, change), self.count = self.slots[self.count % len(self.slots)], self.count + 1
        torch.sub(*points, out=step)
        torch.sub(*gradients, out=change)
        if moved_only:
            change.masked_fill_(step == 0, 0)

    def direction(self, slope: Tensor, precondition: Callable[[Tensor], Tensor]) -> Tensor:
        """Return minus the inverse Hessian's estimate times ``slope``."""
        if self.count == 0:
            return -precondition(slope)
        kept, slot = slice(self.count), (self.count - 1) % len(self.slots)
        steps, changes, change = self.steps[kept], self.changes[kept], self.slots[slot][1]
        inverse, curvatures = self.inverse[kept, kept], self.curvatures[kept]
        found = _read(torch.cat([steps @ change, steps @ slope, (change @ precondition(change))[None]]))
        column, slopes = found[:-1].reshape(2, -1)
        # R loses its first row and column, and gains a last. A pair that shows no curvature is left out.
        inverse[slot], inverse[:, slot], curvatures[slot] = 0, 0, column[slot]
        if column[slot] > 0:
            inverse[:, slot] = inverse @ column / -column[slot]
            inverse[slot, slot], self.scale = 1 / column[slot], column[slot] / max(found[-1], 1e-300)
        first = inverse @ slopes
        middle = precondition(torch.addmv(slope, changes.T, torch.from_numpy(first).to(slope), alpha=-1))
        second = (curvatures * first - self.scale * _read(changes @ middle)) @ inverse
        return middle.addmv_(steps.T, torch.from_numpy(second).to(slope), beta=-self.scale, alpha=-1)


def _read(values: Tensor) -> np.ndarray[Any, Any]:
    return values.numpy(force=True).astype(np.float64)


def minimize(objective: Objective, point: Tensor, l1: Tensor | None, options: Options) -> tuple[Tensor, FitReport]:
    """Minimise ``objective(point) + l1 @ |point|``, starting from ``point``."""

    def evaluate(point: Tensor) -> tuple[float, Tensor]:
        value, gradient = objective(point)
        if l1 is not None:
            value = value + torch.linalg.vector_norm(l1 * point, 1, dtype=torch.float64)
        return float(value), gradient

    def stop(converged: bool, reason: str) -> tuple[Tensor, FitReport]:
        return point, FitReport(converged, reason, values)

    value, gradient = evaluate(point)
    # A start that is too sure of itself lies where the loss is all but straight, and is best drawn in towards zero.
    for share in [0.5] * 20 + [0.0] if point.any() else []:
        if (nearer := evaluate(point * share))[0] >= value:
            break
        point, (value, gradient) = point * share, nearer
    if not math.isfinite(value):
        raise ValueError(f"the objective is {value} at the start: some label is impossible, or some value too large")
    values, history, stuck = [value], _History(point, options.memory), False
    while True:
        slope, at_zero = gradient, None
        if l1 is not None:  # a weight at zero moves only downhill, and only if the penalty lets it
            at_zero = (point == 0) & (l1 > 0)
            slope = (gradient + l1 * point.sign()).where(~at_zero, gradient - gradient.clamp(-l1, l1))
        if stuck:  # this direction is sure to descend
            direction = -slope * objective.diagonal
        else:
            objective.adapt(len(values) - 1, point, value)
            direction = history.direction(slope, objective.precondition)
        if at_zero is not None:
            direction = direction.masked_fill_(at_zero & (direction * slope >= 0), 0)
        promise, size = -float(slope @ direction), max(abs(value), 1)
        window = min(options.window, max(1, len(values) // 4))
        if len(values) > window and max(values[-1 - window] - value, abs(promise)) <= options.tol * size:
            return stop(True, f"the objective falls by less than tol={options.tol} of itself")
        if len(values) > options.max_iter:
            return stop(False, f"max_iter={options.max_iter} was reached")

        noise = 0.05 * torch.finfo(point.dtype).eps * size
        found = _search(evaluate, point, value, direction, promise, noise, l1)
        if found is None:
            if stuck or (l1 is None and 0 <= promise <= 100 * noise):
                return stop(math.isfinite(promise), "no step lowers the objective at this precision")
            history.count, stuck = 0, True
            continue

        history.add((found[0], point), (found[2], gradient), moved_only=l1 is not None)
        (point, value, gradient), stuck = found, False
        values.append(value)
        if options.callback is not None:
            options.callback(value)


def _search(
    evaluate: Callable[[Tensor], tuple[float, Tensor]],
    point: Tensor,
    value: float,
    direction: Tensor,
    promise: float,
    noise: float,
    l1: Tensor | None,
) -> tuple[Tensor, float, Tensor] | None:
    """Return the first of ever shorter steps that keeps a little of its ``promise``, with its value and gradient."""
    length = 1.0
    for _ in range(_TRIALS):
        if not length * promise > noise:
            break
        trial = point.add(direction, alpha=length)
        if l1 is not None:  # no weight crosses zero in one step
            trial = trial.masked_fill_((trial * point < 0) & (l1 > 0), 0)
        reached, gradient = evaluate(trial)
        if reached < value - 1e-4 * length * promise * (l1 is None):  # a step cut short at zero may keep any less
            return trial, reached, gradient
        shrink = length * promise / (2 * (reached - value + length * promise))  # to the low point of a parabola
        length *= min(0.5, shrink) if shrink > 0.1 else 0.1
    return None
