"""Belief propagation in plain torch, for factors of any arity (Kschischang, Frey and Loeliger, 2001).

What a variable tells a factor, its *cavity*, is its total less that factor's own message. Where that message is -inf
the cavity is taken to be -inf too. This changes no belief, since the factor has already ruled the state out.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import cast

import torch
from torch import Tensor

from gendisc_torch.chain.logspace import finite, logsumexp
from gendisc_torch.checks import plainly_readable
from gendisc_torch.graph.backends.interface import QUEUED, UNDECIDED, Group, Messages, Pair, Problem, Schedule


def sum_messages(problem: Problem, values: Tensor) -> Tensor:
    """Return the totals."""
    return problem.unary.index_add(2, problem.scopes, values)


def cavities(group: Group, values: Tensor, totals: Tensor) -> list[Tensor]:
    """Return the cavity at each place of the scopes, shaped to be added to the scores."""
    (batch, states, _), (count, arity) = totals.shape, group.scopes.shape
    own = values[..., group.slots].unflatten(2, (count, arity))
    found = []
    for place in range(arity):
        cavity = totals.gather(2, group.scopes[:, place].expand(batch, states, count)) - finite(own[..., place])
        found.append(cavity.view(batch, *[states if axis == place else 1 for axis in range(arity)], count))
    return found


def kept_scores(group: Group, mask: Tensor | None) -> Tensor:
    """Return the scores, with zeros for each factor that has a dropped variable."""
    if mask is None:
        return group.scores
    count, arity = group.scopes.shape
    return group.scores.where(mask[:, group.scopes].all(2).view(mask.shape[0], *[1] * arity, count), 0)


def update(problem: Problem, values: Tensor, totals: Tensor, maximum: bool) -> Tensor:
    """Return every factor's new messages, each shifted so that its largest entry is 0."""
    fresh = [values[..., :0]]
    for group in problem.groups():
        scores, incoming = kept_scores(group, problem.mask), cavities(group, values, totals)
        sent = [
            _send(scores, incoming, place, maximum).expand_as(values[..., : len(group.scopes)])
            for place in range(len(incoming))
        ]
        fresh.append(torch.stack(sent, 3).flatten(2))
    joined = torch.cat(fresh, 2)
    return joined - finite(joined.amax(1, keepdim=True))


def _send(scores: Tensor, incoming: Sequence[Tensor], place: int, maximum: bool) -> Tensor:
    """Return the ``(batch, states, factors)`` messages to one place, taking out the other places one by one."""
    for other in reversed(range(len(incoming))):
        if other != place:
            joint = scores + incoming[other]
            scores = (joint.amax(other + 1) if maximum else logsumexp(joint, other + 1)).unsqueeze(other + 1)
    return scores.flatten(1, -2)


def propagate(problem: Problem, schedule: Schedule, maximum: bool, *, stop: bool = True) -> Messages:
    """Without ``stop`` every iteration is run, as derivatives through them need: they may settle after the values."""
    return _iterate(problem, schedule, lambda values, totals: update(problem, values, totals, maximum), stop)


def propagate_back(problem: Problem, schedule: Schedule, fixed: Pair, gradients: Pair) -> Messages:
    # A cavity is a total less a message, so its gradient is minus that message's.
    pull = torch.func.vjp(lambda values: update(problem, values, fixed[1], maximum=False), fixed[0])[1]

    def step(values: Tensor, totals: Tensor) -> Tensor:
        return -cast(Tensor, pull(gradients[0] + totals[..., problem.scopes] - values)[0])

    return _iterate(problem._replace(unary=gradients[1]), schedule, step, stop=True)


def _iterate(problem: Problem, schedule: Schedule, step: Callable[[Tensor, Tensor], Tensor], stop: bool) -> Messages:
    batch, states, _ = problem.unary.shape
    values, totals = problem.unary.new_zeros(batch, states, len(problem.scopes)), problem.unary.clone()
    iterations, residual = values.new_zeros(batch, dtype=torch.long), values.new_full((batch,), inf)
    for _ in range(schedule.max_iter):
        going = residual >= (schedule.tol if stop else 0)
        if plainly_readable(going) and not going.any():
            break
        fresh = step(values, totals)
        change = ((fresh - values).abs() / (1 + fresh.abs())).detach().nan_to_num(1).clamp(max=1)
        change = torch.nn.functional.pad(change.where(fresh != values, 0).flatten(1), (0, 1))
        residual = change.amax(1).where(going, residual)
        values = (fresh + schedule.damping * (finite(values) - finite(fresh))).where(going[:, None, None], values)
        totals, iterations = sum_messages(problem, values), iterations + going
    return Messages(values, totals, iterations, residual)


def settle(problem: Problem, values: Tensor, totals: Tensor, labels: Tensor, slack: float) -> None:
    tied = (labels == UNDECIDED).any(1).nonzero()[:, 0].tolist()
    touching: list[list[tuple[Group, int, list[int]]]] = [[] for _ in range(labels.shape[1])]
    for group in problem.groups() if tied else ():
        for index, scope in enumerate(group.scopes.tolist()):
            for variable in scope:
                touching[variable].append((group, index, scope))

    for row in tied:
        chosen, kept = labels[row].tolist(), None if problem.mask is None else problem.mask[row].tolist()
        for root in reversed(range(len(chosen))):
            stack = [root] if chosen[root] == UNDECIDED else []
            while stack:
                variable = stack.pop()
                chosen[variable], scores = QUEUED, totals[row, :, variable]
                for group, index, scope in touching[variable]:
                    if kept is not None and not all(kept[other] for other in scope):
                        continue
                    if any(chosen[other] >= 0 for other in scope):
                        given = [chosen[other] for other in scope]
                        scores = scores + _revision(
                            group.part(index, 1), values, totals, row, given, scope.index(variable)
                        )
                    for other in scope:
                        if chosen[other] == UNDECIDED:
                            chosen[other] = QUEUED
                            stack.append(other)
                chosen[variable] = int((scores >= scores.max() - slack).byte().argmax())
        labels[row] = labels.new_tensor(chosen)


def _revision(factor: Group, values: Tensor, totals: Tensor, row: int, given: list[int], place: int) -> Tensor:
    """Return how one factor's message to ``place`` changes once the labels ``given`` in its scope are fixed."""
    incoming = cavities(factor, values[row : row + 1], totals[row : row + 1])
    states = torch.arange(totals.shape[1], device=totals.device)
    for other, label in enumerate(given):
        if label >= 0:
            incoming[other] = (states == label).to(totals.dtype).log().view_as(incoming[other])
    message = _send(factor.scores[None, row % len(factor.scores)], incoming, place, maximum=True)
    return message.flatten() - finite(values[row, :, factor.first_slot + place])
