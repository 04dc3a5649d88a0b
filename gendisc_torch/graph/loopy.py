"""Loopy belief propagation as differentiable operators.

No iteration is kept for backward. The Bethe log partition's gradient is the beliefs, and the beliefs' own comes from
differentiating the fixed point. Still higher orders, forward mode and ``torch.func`` unroll the reference backend.
"""

import warnings
from collections.abc import Sequence
from math import inf
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch.chain.logspace import widen
from gendisc_torch.checks import IGNORE, plainly_readable
from gendisc_torch.graph import backends, bethe
from gendisc_torch.graph.backends import reference
from gendisc_torch.graph.backends.interface import UNDECIDED, Backend, Messages, Problem, Schedule
from gendisc_torch.kernels.registration import Gradients, Operator, differentiate_plainly, needs_plain_torch


def propagate(backend: str, problem: Problem, schedule: Schedule) -> Messages:
    """Run sum-product."""
    if needs_plain_torch():
        return reference.propagate(problem, schedule, maximum=False, stop=False)
    return Messages(*_propagate(*problem, *schedule, backend))


def log_partition(problem: Problem, messages: Messages) -> Tensor:
    if needs_plain_torch():
        return bethe.log_partition(problem, messages.values, messages.totals)
    return cast(Tensor, _bethe(*problem, messages.values, messages.totals))


def decode(backend: str, problem: Problem, schedule: Schedule) -> tuple[Tensor, Tensor, Tensor]:
    """Return the labels that max-product finds, -100 if it finds none possible, and its iterations and residual."""
    problem = problem._replace(unary=problem.unary.detach(), scores=problem.scores.detach())
    return cast(tuple[Tensor, Tensor, Tensor], backends.call_constant(_decode, *problem, *schedule, backend))


# An operator's arguments are flat: the five parts of the problem, the three of the schedule if it has one, and its own.


def _load(backend: str, problem: Problem) -> Backend:
    fits = problem.pairwise and len(problem.scopes) > 0 and len(problem.unary) > 0
    return backends.load(backend if fits else "reference")


def _run(flat: Sequence[Any], maximum: bool) -> Messages:
    problem, schedule = Problem(*flat[:5]), Schedule(*flat[5:8])
    return _watched(_load(flat[8], problem).propagate(problem, schedule, maximum), schedule, "belief propagation")


def _watched(messages: Messages, schedule: Schedule, what: str) -> Messages:
    """Warn of an example that did not converge, where that can be read for free."""
    if schedule.tol > 0 and plainly_readable(messages.residual) and (messages.residual > schedule.tol).any():
        advice = "raise max_iter or damping, or pass tol=0 to run that many and no more"
        warnings.warn(f"{what} did not converge in {schedule.max_iter} iterations: {advice}", RuntimeWarning, 1)
    return messages


def _run_decode(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A variable with one clearly best state takes it. Tied ones must agree with each other, so they go in turn."""
    problem, (values, totals, iterations, residual) = Problem(*flat[:5]), _run(flat, maximum=True)
    rounding = torch.finfo(totals.dtype).eps
    slack = min(4 * Schedule(*flat[5:8]).tol, 1e-3) + 8 * rounding  # how far apart propagation may leave a true tie
    best, labels = totals.max(1)
    rivals = (totals >= (best - (32 * slack - 32 * rounding * best))[:, None]).sum(1)
    labels = labels.masked_fill_((rivals > 1) & (best != -inf), UNDECIDED).contiguous()
    _load(flat[8], problem).settle(problem, values, totals, labels, slack)
    return labels.where(bethe.possible(totals)[:, None], IGNORE), iterations, residual


def _fake_decode(*flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, totals, iterations, residual = Messages.empty(Problem(*flat[:5]))
    return iterations.new_empty(totals.shape[0], totals.shape[2]), iterations, residual


def _run_adjoint(*flat: Any) -> tuple[Tensor, Tensor]:
    """Take gradients in the values and totals back to the scores, through values = update(values, scores)."""
    problem, schedule, (backend, values, totals, *given) = Problem(*flat[:5]), Schedule(*flat[5:8]), flat[8:]
    scale = torch.cat([*(own.abs().flatten(1) for own in given), totals.new_zeros(len(totals), 1)], 1).amax(1)
    scale = scale.where(scale > 0, 1)[:, None, None]
    of_values, of_totals = ((own / scale).contiguous() for own in given)
    found = _load(backend, problem).propagate_back(problem, schedule, (values, totals), (of_values, of_totals))
    _watched(found, schedule, "the derivative of the beliefs")
    of_totals = (found.totals * scale).where(totals != -inf, 0)
    of_values = (of_values - found.values).mul_(scale).add_(of_totals.index_select(2, problem.scopes))
    return of_totals, bethe.pull_to_scores(problem, values, totals, of_values)


def _propagate_backward(
    flat: Sequence[Any], outputs: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    if torch.is_grad_enabled():

        def unroll(*flat: Any) -> Sequence[Tensor]:
            return reference.propagate(Problem(*flat[:5]), Schedule(*flat[5:8]), maximum=False, stop=False)

        return differentiate_plainly(unroll, flat, gradients, needs)
    if gradients[0] is None and gradients[1] is None:
        return []
    given = [
        torch.zeros_like(output) if own is None else own for output, own in zip(outputs[:2], gradients, strict=False)
    ]
    return cast(Gradients, _adjoint(*flat, *outputs[:2], *given))


def _bethe_backward(flat: Sequence[Any], _: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]) -> Gradients:
    assert gradients[0] is not None
    weights = gradients[0].to(flat[0].dtype)  # the caller passes none back for an impossible example
    count = _counts.run if torch.is_grad_enabled() else _counts
    return bethe.beliefs(flat[6]) * weights[:, None, None], count(*flat, weights) if needs[1] else None


_PROBLEM = "Tensor unary, Tensor scores, Tensor scopes, Tensor? mask, SymInt[] layout"
_SCHEDULE = "float damping, int max_iter, float tol"

_propagate = Operator(
    f"propagate({_PROBLEM}, {_SCHEDULE}, str backend) -> (Tensor, Tensor, Tensor, Tensor)",
    run=lambda *flat: tuple(_run(flat, maximum=False)),
    fake=lambda *flat: tuple(Messages.empty(Problem(*flat[:5]))),
    backward=_propagate_backward,
    keep_outputs=True,
)
_adjoint = Operator(
    f"propagate_back({_PROBLEM}, {_SCHEDULE}, str backend, Tensor values, Tensor totals, Tensor of_values, "
    "Tensor of_totals) -> (Tensor, Tensor)",
    run=_run_adjoint,
    fake=lambda unary, scores, *_: (torch.empty_like(unary), torch.empty_like(scores)),
)
_bethe = Operator(
    f"bethe({_PROBLEM}, Tensor values, Tensor totals) -> Tensor",
    run=lambda *flat: bethe.log_partition(Problem(*flat[:5]), *flat[5:]),
    fake=lambda unary, *_: widen(unary.new_empty(unary.shape[0])),
    backward=_bethe_backward,
)
_counts = Operator(
    f"bethe_counts({_PROBLEM}, Tensor values, Tensor totals, Tensor weights) -> Tensor",
    run=lambda *flat: bethe.expected_counts(Problem(*flat[:5]), *flat[5:]),
    fake=lambda _, scores, *__: torch.empty_like(scores),
)
_decode = Operator(
    f"max_product({_PROBLEM}, {_SCHEDULE}, str backend) -> (Tensor, Tensor, Tensor)", run=_run_decode, fake=_fake_decode
)
