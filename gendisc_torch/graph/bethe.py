"""Beliefs and the Bethe log partition, from sum-product messages (Yedidia, Freeman and Weiss, 2005).

log Z = sum_i logsumexp(total_i) + sum_f logsumexp(scores_f + sum_{i in f} (log belief_i - message_fi)).

At a fixed point this is stationary in the messages, so its gradient in the scores is the beliefs.
"""

import math
from collections.abc import Callable, Iterator
from math import inf

import torch
from torch import Tensor

from gendisc_torch.chain.logspace import finite, logsumexp, widen
from gendisc_torch.graph.backends.interface import Group, Problem
from gendisc_torch.graph.backends.reference.propagation import cavities, kept_scores


def possible(totals: Tensor) -> Tensor:
    """Return whether each variable of an example has a state left."""
    return (totals.detach().amax(1) != -inf).all(1)


def beliefs(totals: Tensor) -> Tensor:
    """Return ``(batch, states, variables)`` probabilities, which are zero in an impossible example."""
    alive = possible(totals)[:, None, None]
    return totals.where(alive, 0).softmax(1) * alive


def factor_beliefs(problem: Problem, group: Group, values: Tensor, totals: Tensor, weights: Tensor) -> Tensor:
    """Return ``(batch, states, ..., states, factors)`` probabilities times each example's weight, or 0 if dropped."""
    joint = _joint(problem, group, values, totals)
    mass = (joint - finite(joint.detach().amax(1, keepdim=True))).exp()
    total, weights = mass.sum(1, keepdim=True), weights[:, None, None]
    if problem.mask is not None:
        weights = weights * problem.mask[:, group.scopes].all(2)[:, None]
    return torch.unflatten(mass * (weights / total.where(total != 0, 1)), 1, group.scores.shape[1:-1])


def log_partition(problem: Problem, values: Tensor, totals: Tensor) -> Tensor:
    """Return the ``(batch,)`` Bethe log partition, in float64."""
    peaks = finite(totals.detach().amax(1, keepdim=True))
    rest = logsumexp(totals - peaks, 1)
    value, normalized = widen(peaks[:, 0]).sum(1) + widen(rest).sum(1), totals - peaks - finite(rest)[:, None]
    for group in problem.groups():
        for part in _parts(group, totals):
            value = value + widen(logsumexp(_joint(problem, part, values, normalized), 1)).sum(1)
    return value


def expected_counts(problem: Problem, values: Tensor, totals: Tensor, weights: Tensor) -> Tensor:
    """Return the gradient of ``weights @ log_partition`` in ``problem.scores``."""
    return _collect(problem, lambda part: factor_beliefs(problem, part, values, totals, weights))


def pull_to_scores(problem: Problem, values: Tensor, totals: Tensor, gradient: Tensor) -> Tensor:
    """Take a gradient in the messages, which sums to 0 over the states, back through one update to the scores."""

    def pull(part: Group) -> Tensor:
        scores, incoming = kept_scores(part, problem.mask), cavities(part, values, totals)
        own, found = gradient[..., part.slots].unflatten(2, part.scopes.shape), gradient.new_zeros(())
        if problem.mask is not None:
            own = own * problem.mask[:, part.scopes].all(2)[:, None, :, None]
        for place, cavity in enumerate(incoming):
            joint = sum(incoming[:place] + incoming[place + 1 :], scores[None])  # torch takes no axes to mean all
            others = [0, *(axis + 2 for axis in range(len(incoming)) if axis != place)]
            mass = (joint - finite(joint.amax(others, keepdim=True))).exp()
            total = mass.sum(others, keepdim=True).clamp(min=0.5)
            found = found + (mass * (own[..., place].reshape(cavity.shape) / total))[0]
        return found

    return _collect(problem, pull)


def _collect(problem: Problem, tables: Callable[[Group], Tensor]) -> Tensor:
    """Sum what ``tables`` gives for each example and factor over those that share scores."""
    flat = [problem.scores[:0]]
    for group in problem.groups():
        found = [tables(part).sum_to_size(part.scores.shape) for part in _parts(group, problem.unary)]
        flat.append(torch.cat(found, -1).sum_to_size(group.scores.shape).flatten())
    return torch.cat(flat)


def _joint(problem: Problem, group: Group, values: Tensor, totals: Tensor) -> Tensor:
    return sum(cavities(group, values, totals), kept_scores(group, problem.mask)).flatten(1, -2)


def _parts(group: Group, totals: Tensor) -> Iterator[Group]:
    """Cut a group so that shared scores are never spread over all its factors at once."""
    entries = max(1, len(totals)) * math.prod(group.scores.shape[1:-1])
    count = max(16, (2**19 if totals.is_cpu else 2**25) // entries)
    return (group.part(first, count) for first in range(0, max(1, len(group.scopes)), count))
