"""Entropy and divergence, from expected counts."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from gendisc_torch.chain import ops
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Scores
from gendisc_torch.chain.logspace import cap, finite, widen
from gendisc_torch.kernels.registration import needs_grad

_COUNTS_AT_ONCE = 2**22  # each row has its own (tags, tags) counts, so rows with many tags go a few at a time


def entropy(backend: str, p: Scores) -> Tensor:
    """Return H(p) = log Z_p - E_p[score_p]."""
    return torch.cat([_cross_entropies(backend, rows)[0] for rows in _groups(p, p)])


def divergence(backend: str, p: Scores, q: Scores) -> Tensor:
    """Return KL(p || q) = H(p, q) - H(p), where H(p, q) = log Z_q - E_p[score_q]."""
    pairs = [_cross_entropies(backend, *rows) for rows in zip(_groups(p, q), _groups(q, p), strict=True)]
    return torch.cat([(0.0 - cap(own - cross, 0)).where(cross != inf, inf) for own, cross in pairs])


def _cross_entropies(backend: str, p: Scores, *others: Scores) -> list[Tensor]:
    """Return H(p, q) for p itself and each other q. A p with no possible path gives 0, the empty sum."""
    per_step = any(q.per_step for q in (p, *others))
    messages = ops.scan(backend, p, None, both=True, maximum=False)
    marginals, table = ops.expect(backend, p, messages, None, None, "none" if per_step else "row")
    if per_step:
        moves = reference.pair_marginals(p, messages, None, None)
        start, end = reference.boundaries(p, messages, marginals)
    else:
        moves, start, end = table[:, None, :-2], table[:, -2], table[:, -1]

    results = []
    for q in (p, *others):
        if per_step and p.offsets is not None:  # the moves of all rows lie in one line
            transitions = q.transitions[reference.owners(p)[1:]] if q.transitions.dim() == 3 else q.transitions
            moved = _sum_by_row(p, pad(_expectation(moves, transitions).sum((0, 2, 3)), (1, 0))[: p.steps[0]])
        else:
            moved = _expectation(moves, q.transitions[:, None] if q.transitions.dim() == 3 else q.transitions).sum(
                (1, 2, 3)
            )
        expected = (
            _sum_by_row(p, _expectation(marginals, q.emissions).sum(-1))
            + moved
            + (_expectation(start, q.start) + _expectation(end, q.end)).sum(1)
        )
        log_partition = (messages if q is p else ops.scan(backend, q, None, needs_grad(*q), maximum=False)).value
        cross = 0.0 - cap(finite(expected) - finite(log_partition), 0)
        results.append(cross.where(expected != -inf, inf).where(messages.value != -inf, 0))
    return results


def _sum_by_row(scores: Scores, values: Tensor) -> Tensor:
    if scores.offsets is None:
        return values.sum(1)
    return torch.segment_reduce(values, "sum", offsets=scores.offsets, unsafe=True)


def _expectation(probabilities: Tensor, scores: Tensor) -> Tensor:
    """Return ``probabilities * scores``, in which a score of probability 0 counts for nothing."""
    scores = scores.where(probabilities != 0, 0)
    return (probabilities * finite(scores)).where(scores != -inf, -inf)


def _groups(scores: Scores, partner: Scores) -> Iterator[Scores]:
    """Yield groups of rows in float64, as an entropy is a small difference of two large sums."""
    emissions, transitions, start, end = (widen(score) for score in scores[:4])
    size = max(1, max(_COUNTS_AT_ONCE, emissions.numel()) // scores.num_tags**2)
    if size >= scores.num_rows or scores.per_step or partner.per_step:
        yield Scores(emissions, transitions, start, end, scores.mask, scores.offsets)
        return
    for first in range(0, scores.num_rows, size):
        rows = steps = slice(first, first + size)
        offsets = None
        if scores.offsets is not None:
            offsets = scores.offsets[first : first + size + 1]
            steps, offsets = slice(int(offsets[0]), int(offsets[-1])), offsets - offsets[0]
        yield Scores(
            emissions[steps],
            transitions[rows] if transitions.dim() == 3 else transitions,
            start[rows] if start.dim() == 2 else start,
            end[rows] if end.dim() == 2 else end,
            None if scores.mask is None else scores.mask[steps],
            offsets,
        )
