"""The plan of variable elimination: an order, and what each step adds up. It is made once for each structure.

No one heuristic suits all graphs, so the cheapest of three orders is taken: the variables' own, SuperLU's multiple
minimum degree (Liu, 1985), and reverse Cuthill-McKee, which sweeps a lattice however it is numbered.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

WIDEST = 60
"""The most variables in one table. A torch tensor has at most 64 axes."""


class Term(NamedTuple):
    """A table that a step adds in. The tables are numbered: unary scores, factors, then the steps' own results."""

    table: int
    axes: tuple[int, ...]  # where each of its variables stands among the step's


class Step(NamedTuple):
    variables: tuple[int, ...]  # in the order of their elimination, so this step's own is first
    terms: tuple[Term, ...]  # the smallest first


class Plan(NamedTuple):
    steps: tuple[Step, ...] | None  # None if every order needs a table wider than WIDEST
    width: int  # of the largest table
    entries: int  # in all the tables of one example


@functools.lru_cache(maxsize=16)
def make_plan(scopes: bytes, arities: tuple[int, ...], counts: tuple[int, ...], variables: int, states: int) -> Plan:
    """Plan for groups of ``counts`` factors, whose int64 ``scopes`` lie end to end. The key is their content."""
    ends = np.cumsum(np.multiply(arities, counts, dtype=np.int64))
    parts = np.split(np.frombuffer(scopes, np.int64), ends)
    groups = [part.reshape(-1, arity) for part, arity in zip(parts, arities, strict=False)]
    best, cost = None, inf
    for order in _orders(groups, variables):
        ranks = np.argsort(order)
        ranked = [scope for group in groups for scope in ranks[group].tolist()]
        if (cliques := _cliques(ranked, variables, states, cost)) is not None:
            best, cost = (order.tolist(), ranked, cliques), sum(states ** len(clique) for clique in cliques)
    if best is None:
        return Plan(None, WIDEST + 1, states ** (WIDEST + 1))
    return Plan(_steps(*best), max(map(len, best[2]), default=0), int(cost))


def _orders(groups: Sequence[Array], variables: int) -> Iterator[Array]:
    """Yield the variables' own order first, so that it wins among equals and a chain breaks ties as chains do."""
    yield np.arange(variables)
    pairs = [group[:, pair] for group in groups for pair in itertools.permutations(range(group.shape[1]), 2)]
    if not sum(map(len, pairs)):
        return
    from scipy import sparse
    from scipy.sparse import csgraph, linalg

    rows, columns = np.concatenate(pairs).astype(np.int32).T
    links = sparse.csc_array((np.ones(len(rows)), (rows, columns)), shape=(variables, variables))
    yield csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)
    # SciPy gives this order only with a factorisation, so ask for one that drops everything.
    dominant = (links + sparse.diags_array(2 * links.sum(0) + 1)).tocsc()
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    yield np.argsort(linalg.spilu(dominant, drop_tol=1, fill_factor=1, **options).perm_c)


def _cliques(scopes: list[list[int]], variables: int, states: int, budget: float) -> list[list[int]] | None:
    """Eliminate 0, 1, ... and return each step's variables, or None on reaching ``budget`` entries or ``WIDEST``."""
    members, cliques = [{variable} for variable in range(variables)], []
    for scope in scopes:
        members[min(scope)].update(scope)
    for own in members:
        if len(own) > WIDEST or (budget := budget - states ** len(own)) <= 0:
            return None
        cliques.append(clique := sorted(own))
        if len(clique) > 1:
            members[clique[1]].update(clique[1:])
    return cliques


def _steps(order: list[int], scopes: list[list[int]], cliques: list[list[int]]) -> tuple[Step, ...]:
    """Give each table to the step that eliminates the first of its variables."""
    terms = [[Term(variable, (0,))] for variable in order]
    for table, scope in enumerate([*scopes, *(clique[1:] for clique in cliques)], len(order)):
        if scope:
            first = min(scope)
            terms[first].append(Term(table, tuple(map(cliques[first].index, scope))))
    return tuple(
        Step(tuple(order[rank] for rank in clique), tuple(sorted(own, key=lambda term: len(term.axes))))
        for clique, own in zip(cliques, terms, strict=True)
    )
