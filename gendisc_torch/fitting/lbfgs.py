"""L-BFGS for convex objectives (Nocedal and Wright, "Numerical Optimization", 7.2), with L1 by OWL-QN.

``torch.optim.LBFGS`` has no L1 and does not say why it stopped, and SciPy's cannot run on a GPU.
"""

import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from gendisc_torch.fitting.report import FitReport

_MEMORY = 6  # pairs of steps and gradient changes that are kept
_WINDOW = 10  # iterations over which progress is judged
_HALVINGS = 30  # of a step, before the line search gives up


def minimize(
    objective: Callable[[Tensor], tuple[float, Tensor]],
    point: Tensor,
    *,
    l1: Tensor | None,
    max_iter: int,
    tol: float,
    callback: Callable[[float], object] | None,
) -> tuple[Tensor, FitReport]:
    """Minimise ``objective(point) + l1 @ |point|``.

    Args:
        objective: Gives the smooth part's value and gradient.
        point: Where to start.
        l1: The L1 weight of each coordinate. With it, steps stay within one orthant (Andrew and Gao, 2007).
        max_iter: The most iterations.
        tol: Stop when ten iterations lower the value by less than this share of it, or of 1 if that is more.
        callback: Is given the value after each iteration.
    """

    def evaluate(point: Tensor) -> tuple[float, Tensor]:
        value, gradient = objective(point)
        return value if l1 is None else value + float((l1 * point.abs()).sum(dtype=torch.float64)), gradient

    value, gradient = evaluate(point)
    if not math.isfinite(value):
        raise ValueError(f"the objective is {value} at the start: some label is impossible, or some value too large")
    values, history = [value], deque[tuple[Tensor, Tensor, float]](maxlen=_MEMORY)

    def report(converged: bool, reason: str) -> tuple[Tensor, FitReport]:
        return point, FitReport(converged, reason, values)

    while len(values) <= max_iter:
        slope = gradient if l1 is None else _steepest_slope(point, gradient, l1)
        direction = _direction(slope, history)
        if l1 is not None:
            direction = direction.where((direction * slope < 0) | (l1 == 0), 0)
        for halvings in range(_HALVINGS):
            trial = point.add(direction, alpha=0.5**halvings)
            if l1 is not None:
                trial = trial.where((trial * point >= 0) | (l1 == 0), 0)
            step, (trial_value, trial_gradient) = trial - point, evaluate(trial)
            if trial_value < value + 1e-4 * min(float(slope @ step), 0):
                break
        else:
            if not history:  # not even the steepest direction descends
                return report(math.isfinite(trial_value), "no step lowers the objective at this precision")
            history.clear()
            continue

        change = trial_gradient - gradient
        if (curvature := float(step @ change)) > 0:
            history.append((step, change, curvature))
        point, value, gradient = trial, trial_value, trial_gradient
        values.append(value)
        if callback is not None:
            callback(value)
        if len(values) > _WINDOW and values[-1 - _WINDOW] - value <= tol * max(abs(value), 1):
            return report(True, f"the objective fell by less than tol={tol} in {_WINDOW} iterations")
    return report(False, f"max_iter={max_iter} was reached")


def _direction(slope: Tensor, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    """Return minus the inverse Hessian's estimate times ``slope``, by the two-loop recursion."""
    direction, shares = -slope, []
    for step, change, curvature in reversed(history):
        shares.append(float(step @ direction) / curvature)
        direction.add_(change, alpha=-shares[-1])
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / (change @ change)
    for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - float(change @ direction) / curvature)
    return direction


def _steepest_slope(point: Tensor, gradient: Tensor, l1: Tensor) -> Tensor:
    """Return the subgradient of least norm."""
    return (gradient + l1 * point.sign()).where(point != 0, gradient - gradient.clamp(-l1, l1))
