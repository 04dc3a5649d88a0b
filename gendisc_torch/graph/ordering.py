"""The plan of variable elimination: an order, and what each step adds up. It is made once for each structure.

No one heuristic suits all graphs, so the cheapest of three orders is taken: the variables' own, SuperLU's multiple
minimum degree (Liu, 1985), and reverse Cuthill-McKee, which sweeps a lattice however it is numbered.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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


class Program(NamedTuple):
    """A plan as int32 arrays, for the kernels. One example's tables lie end to end, in the order of their numbers."""

    # For each step: its variable; the size of its result; its first term and one past its last; where its result
    # begins; where its sum begins among all the steps' sums; and whether its result is a term of no other step.
    steps: Tensor
    terms: Tensor  # for each: where its table begins, where its pattern begins, and the size of its table
    patterns: Tensor  # each is the term's entry for every entry of the sum, and then the sum's entries sorted by that
    members: Tensor  # (steps, 2, width): the variables of each result, and their strides, which are 0 in the padding


@dataclass(eq=False)
class Plan:
    shapes: list[tuple[int, ...]]  # (count, states, ..., states) for the variables, and then for each group
    steps: tuple[Step, ...] | None  # None if every order needs a table wider than WIDEST
    width: int  # of the largest table
    entries: int  # in all the steps' sums, for one example
    _programs: dict[torch.device, Program] = field(default_factory=dict)

    @property
    def states(self) -> int:
        return self.shapes[0][1]

    @functools.cached_property
    def table_entries(self) -> int:
        """The entries of all tables, the steps' results included."""
        return sum(map(math.prod, self.shapes)) + self.entries // self.states

    @functools.cached_property
    def suits_kernels(self) -> bool:
        """Whether the tables are small. Large ones keep torch's own loops busy, and would need large patterns."""
        if not self.steps or self.width > 32 or self.states > 1024 or self.entries + self.table_entries >= 2**30:
            return False
        kinds = {(len(step.variables), term.axes) for step in self.steps for term in step.terms}
        return self.entries <= 2**15 * len(self.steps) and sum(self.states**width for width, _ in kinds) <= 2**22

    def program(self, device: torch.device) -> Program:
        if device not in self._programs:
            arrays = _lay_out(self)
            self._programs[device] = Program(*(torch.from_numpy(own.astype(np.int32)).to(device) for own in arrays))
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _CAPTURED.add(self)
        return self._programs[device]


_CAPTURED: set[Plan] = set()  # a CUDA graph goes on reading their programs, even if the cache has let them go


@functools.lru_cache(maxsize=16)
def make_plan(scopes: bytes, arities: tuple[int, ...], counts: tuple[int, ...], variables: int, states: int) -> Plan:
    """Plan for groups of ``counts`` factors, whose int64 ``scopes`` lie end to end. The key is their content."""
    ends = np.cumsum(np.multiply(arities, counts), dtype=np.int64)
    parts = np.split(np.frombuffer(scopes, np.int64), ends)
    groups = [part.reshape(-1, arity) for part, arity in zip(parts, arities, strict=False)]
    shapes = [(variables, states), *((len(group), *[states] * group.shape[1]) for group in groups)]
    best, cost = None, inf
    for order in _orders(groups, variables):
        ranks = np.argsort(order)
        ranked = [ranks[group] for group in groups]
        if (cliques := _cliques(ranked, variables, states, cost)) is not None:
            best, cost = (order, ranked, cliques), sum(states ** len(clique) for clique in cliques)
        if cost <= variables * max(states**2, 32):  # no better order would repay the search
            break
    if best is None:
        return Plan(shapes, None, WIDEST + 1, states ** (WIDEST + 1))
    return Plan(shapes, _steps(*best), max(map(len, best[2]), default=0), int(cost))


def _orders(groups: Sequence[Array], variables: int) -> Iterator[Array]:
    """Yield the variables' own order first, so that it wins among equals and a chain breaks ties as chains do."""
    yield np.arange(variables)
    from scipy import sparse
    from scipy.sparse import csgraph, linalg

    pairs = [group[:, pair] for group in groups for pair in itertools.permutations(range(group.shape[1]), 2)]
    rows, columns = np.concatenate([np.zeros((0, 2), np.int64), *pairs]).astype(np.int32).T
    links = sparse.csc_array((np.ones(len(rows)), (rows, columns)), shape=(variables, variables))
    if _has_dense_minor(links):  # minimum degree would take minutes to find out
        return
    yield csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)
    # SciPy gives this order only with a factorisation, so ask for one that drops everything.
    dominant = (links + sparse.diags_array(2 * links.sum(0) + 1)).tocsc()
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    yield np.argsort(linalg.spilu(dominant, drop_tol=1, fill_factor=1, **options).perm_c)


def _has_dense_minor(links: Any) -> bool:
    """Return whether merging neighbours leaves ``WIDEST`` edges for each node. Every order is then wider than that."""
    random = np.random.default_rng(0)
    while links.nnz >= 2 * WIDEST**2:
        degrees, (rows, columns) = np.diff(links.indptr), links.nonzero()
        if links.nnz >= 2 * WIDEST * np.count_nonzero(degrees):
            return True
        # Half of the nodes with few edges move. Each joins the neighbour with the fewest edges among those that stay.
        stays = (random.random(len(degrees)) < 0.5) | (degrees > np.median(degrees[degrees > 0]))
        merged = np.arange(len(degrees))
        offers = np.flatnonzero(stays[columns] & ~stays[rows])
        offers = offers[np.argsort(-degrees[columns[offers]])]
        merged[rows[offers]] = columns[offers]  # the last offer wins
        apart = merged[rows] != merged[columns]
        links = type(links)((np.ones(apart.sum()), (merged[rows[apart]], merged[columns[apart]])), links.shape)
    return False


def _cliques(groups: Sequence[Array], variables: int, states: int, budget: float) -> list[list[int]] | None:
    """Eliminate 0, 1, ... and return each step's variables, or None on reaching ``budget`` entries or ``WIDEST``."""
    keys = [(group.min(1, keepdims=True) * variables + group).ravel() for group in groups]
    firsts, others = np.divmod(
        np.sort(np.concatenate([np.arange(variables) * (variables + 1), *keys])), max(variables, 1)
    )
    cliques, inherited = [], defaultdict[int, set[int]](set)
    for variable, (begin, end) in enumerate(
        itertools.pairwise(np.searchsorted(firsts, np.arange(variables + 1)).tolist())
    ):
        clique = sorted({*others[begin:end].tolist(), *inherited.pop(variable, ())})
        if len(clique) > WIDEST or (budget := budget - states ** len(clique)) <= 0:
            return None
        cliques.append(clique)
        if len(clique) > 1:
            inherited[clique[1]].update(clique[1:])
    return cliques


def _steps(ordered: Array, groups: Sequence[Array], cliques: list[list[int]]) -> tuple[Step, ...]:
    """Give each table to the step that eliminates the first of its variables."""
    order, scopes = ordered.tolist(), [scope for group in groups for scope in group.tolist()]
    terms = [[Term(variable, (0,))] for variable in order]
    for table, scope in enumerate([*scopes, *(clique[1:] for clique in cliques)], len(order)):
        if scope:
            first = min(scope)
            terms[first].append(Term(table, tuple(map(cliques[first].index, scope))))
    return tuple(
        Step(tuple(order[rank] for rank in clique), tuple(sorted(own, key=lambda term: len(term.axes))))
        for clique, own in zip(cliques, terms, strict=True)
    )


def _lay_out(plan: Plan) -> list[Array]:
    """Return the arrays of a ``Program``. Terms that lie alike in their steps share a pattern."""
    assert plan.steps is not None
    states, results = plan.states, [plan.states ** (len(step.variables) - 1) for step in plan.steps]
    sizes = [size for count, *table in plan.shapes for size in [math.prod(table)] * count] + results
    starts, given = list(itertools.accumulate(sizes, initial=0)), len(sizes) - len(results)
    steps, terms, patterns = [], list[tuple[int, ...]](), []
    known: dict[tuple[int, tuple[int, ...]], int] = {}
    members, used = np.zeros((len(results), 2, plan.width), np.int64), 0
    for number, ((variable, *others), own) in enumerate(plan.steps):
        result, first = starts[given + number], len(terms)
        for table, axes in own:
            if (len(others), axes) not in known:
                every = np.arange(states * results[number])
                entries = sum(
                    every // states ** (len(others) - axis) % states * states**place
                    for place, axis in enumerate(reversed(axes))
                )
                patterns += [entries, np.argsort(entries, kind="stable")]
                known[len(others), axes], used = used, used + 2 * len(every)
            terms.append((starts[table], known[len(others), axes], sizes[table]))
        steps.append(
            (variable, results[number], first, len(terms), result, states * (result - starts[given]), not others)
        )
        members[number, :, : len(others)] = others[::-1], [states**place for place in range(len(others))]
    return [np.array(steps), np.array(terms), np.concatenate(patterns), members]
