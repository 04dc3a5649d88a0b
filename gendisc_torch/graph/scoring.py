"""What needs no inference: the score of a labelling, and its pseudo-likelihood."""

from math import inf

from torch import Tensor

from gendisc_torch.chain.logspace import finite, logsumexp, widen
from gendisc_torch.graph.inputs import Graph


def score(graph: Graph, labels: Tensor) -> Tensor:
    """Return the ``(batch,)`` float64 sum of the scores that ``labels`` pick, with zero gradient if it is -inf."""
    value = widen(graph.kept_unary().gather(2, labels[..., None])).sum((1, 2))
    for scopes, scores in graph.factors:
        picked = _pick(scores, _entries(graph, scopes, labels)[0][..., None])[..., 0]
        value = value + (picked if graph.mask is None else picked.where(graph.counted(scopes), 0)).sum(1)
    return value.where(value != -inf, -inf)


def pseudo_log_prob(graph: Graph, labels: Tensor) -> Tensor:
    """Return the ``(batch,)`` float64 sum_i log p(y[i] | all the other labels) (Besag, 1975)."""
    totals, states = widen(graph.kept_unary()), graph.states()
    for scopes, scores in graph.factors:
        (entries, given), arity = _entries(graph, scopes, labels), scopes.shape[1]
        for place in range(arity):
            stride = graph.unary.shape[2] ** (arity - 1 - place)
            picked = _pick(scores, (entries - stride * given[..., place])[..., None] + stride * states)
            picked = picked if graph.mask is None else picked.where(graph.counted(scopes)[..., None], 0)
            totals = totals.index_add(1, graph.placed(scopes)[:, place], picked)
    value = (totals.gather(2, labels[..., None])[..., 0] - finite(logsumexp(totals, 2))).sum(1)
    return value.where(value != -inf, -inf)


def _entries(graph: Graph, scopes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each of ``(batch, factors)`` has its labels in its flat table, and those labels."""
    given = labels[:, graph.placed(scopes)]
    entries = given[..., 0]
    for place in range(1, scopes.shape[1]):
        entries = entries * graph.unary.shape[2] + given[..., place]
    return entries, given


def _pick(scores: Tensor, entries: Tensor) -> Tensor:
    """Return ``(batch, factors, n)`` entries of each factor's table, in float64.

    An axis that shares its tables joins the entries' axis, so that backward does not make a table for each factor.
    """
    tables, (batch, count, size) = scores.flatten(2), entries.shape
    if tables.shape[1] == 1:
        return widen(tables[:, 0]).expand(batch, -1).gather(1, entries.flatten(1)).view(batch, count, size)
    if tables.shape[0] == 1:
        return widen(tables[0].gather(1, entries.transpose(0, 1).flatten(1)).view(count, batch, size).transpose(0, 1))
    return widen(tables.gather(2, entries))
