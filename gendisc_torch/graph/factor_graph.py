"""The distribution over the labels of any factor graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.chain.logspace import finite, log_ratio, widen
from gendisc_torch.chain.packed import register_container
from gendisc_torch.chain.reductions import Reduction, reduce_rows
from gendisc_torch.checks import IGNORE, require_shape
from gendisc_torch.graph import bethe, exact, loopy, scoring
from gendisc_torch.graph.backends.interface import Messages, Problem, Schedule
from gendisc_torch.graph.inputs import Graph, make_graph
from gendisc_torch.graph.settings import Convergence, Method, Settings
from gendisc_torch.kernels import BackendName, choose


@dataclass(init=False, repr=False, eq=False)  # DDP looks for an output's tensors in dataclasses, and not in pytrees
class FactorGraph:
    """A batch of distributions over the labels of a graph's variables, given by scores in natural logs.

    log p(y) = sum_i unary[i, y[i]] + sum_f scores[f][y[scope of f]] - log Z.

    A score of -inf means impossible. A masked variable does not exist, and nor does any factor that has it in its
    scope. Results are float32, or float64 if any score is.

    Args:
        unary: ``(batch, variables, states)``.
        factors: Pairs of ``(scopes, scores)``. The scopes are ``(factors, arity)`` numbers of variables. The scores
            are ``(states,) * arity``, shared by those factors, or have a leading ``(factors,)`` or
            ``(batch or 1, factors or 1)``.
        method: "exact", by variable elimination, or "loopy", by belief propagation, which is exact only on trees.
        mask: ``(batch, variables)`` of 0 and 1, in any dtype and pattern.
        lengths: ``(batch,)``, instead of ``mask``.
        damping: The share of its old value that a message keeps in each iteration.
        max_iter: The most iterations.
        tol: An example stops once its residual is below this: by default 1e-5, or 1e-9 in float64.
        memory_limit: The bytes that the tables of exact inference may take.
        backend: "reference", "numba" or "triton". By default the device decides.

    >>> graph = FactorGraph(torch.tensor([[[0.0, -inf], [0, 0]]]), [([[0, 1]], torch.eye(2))])
    >>> graph.marginals()
    tensor([[[1.0000, 0.0000],
             [0.7311, 0.2689]]])
    >>> graph.map()
    (tensor([[0, 0]]), tensor([1.]))
    """

    unary: Tensor
    factors: list[tuple[Tensor, Tensor]]
    mask: Tensor | None
    method: Method
    damping: float
    max_iter: int
    tol: float | None
    memory_limit: int
    backend: BackendName | None

    def __init__(
        self,
        unary: Tensor,
        factors: Sequence[tuple[Any, Tensor]],
        *,
        method: Method = "exact",
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        damping: float = 0.5,
        max_iter: int = 200,
        tol: float | None = None,
        memory_limit: int = 2**31,
        backend: BackendName | None = None,
    ) -> None:
        self.unary, self.factors, self.mask = make_graph(unary, factors, mask, lengths)
        choose(backend, unary.device)
        settings = Settings(method, damping, max_iter, tol, memory_limit, backend).check()
        self.method, self.damping, self.max_iter, self.tol, self.memory_limit, self.backend = settings
        self._stopped: tuple[Tensor, Tensor] | None = None

    def log_partition(self) -> Tensor:
        """Return the ``(batch,)`` log of the sum of exp(score) over all labellings, or Bethe's estimate of it."""
        return self._value(self._graph).to(self._dtype)

    def log_prob(self, labels: Tensor) -> Tensor:
        """Return the ``(batch,)`` log-probability of ``labels``.

        Args:
            labels: ``(batch, variables)`` integers, where -100 drops the variable as a mask would. Or ``(batch,
                variables, states)`` booleans, the states allowed: the probability is then summed over them.
        """
        return 0.0 - self.loss(labels, reduction="none")

    def loss(self, labels: Tensor, *, reduction: Reduction = "mean") -> Tensor:
        """Return ``-log_prob(labels)``: for each example, summed, or averaged over examples or over kept variables."""
        graph, given = self._graph.labelled(labels)
        part, stopped = self._score(graph, given), self._stopped
        whole = self._value(graph)
        if self._exact:
            return self._reduce(log_ratio(part, whole), graph, reduction)
        if given.dtype == torch.bool and stopped is not None and self._stopped is not None:
            self._stopped = stopped[0].maximum(self._stopped[0]), stopped[1].maximum(self._stopped[1])
        return self._reduce((part - finite(whole)).where((part != -inf) | whole.isnan(), -inf), graph, reduction)

    def pseudo_loss(self, labels: Tensor, *, reduction: Reduction = "mean") -> Tensor:
        """Return -sum_i log p(labels[i] | all the other labels), which needs no inference."""
        graph, given = self._graph.labelled(labels)
        if given.dtype == torch.bool:
            raise ValueError("the pseudo-likelihood conditions on every label, so it takes no sets: use the likelihood")
        return self._reduce(scoring.pseudo_log_prob(graph, given), graph, reduction)

    def score(self, labels: Tensor) -> Tensor:
        """Return the ``(batch,)`` unnormalised score of ``labels``, summed over labellings if they are sets."""
        return self._score(*self._graph.labelled(labels)).to(self._dtype)

    def marginals(self) -> Tensor:
        """Return ``(batch, variables, states)`` p(y[i] = j), zero where masked."""
        graph = self._graph
        if self._exact:
            found = exact.infer(graph, self.memory_limit, self._backend, marginals=True)[1][0]
        else:
            found = bethe.beliefs(self._propagate(graph.problem()[0]).totals).mT
        return (found if graph.mask is None else found.where(graph.mask[..., None], 0)).to(self._dtype).contiguous()

    def factor_marginals(self) -> list[Tensor]:
        """Return each group's ``(batch, factors, states, ..., states)`` marginals, zero for a dropped factor."""
        graph = self._graph
        if not self._exact:
            problem = graph.problem()[0]
            values, totals, _, _ = self._propagate(problem)
            weights = bethe.possible(totals).to(self._dtype)
            return [
                bethe.factor_beliefs(problem, own, values, totals, weights).movedim(-1, 1) for own in problem.groups()
            ]
        found = exact.infer(graph, self.memory_limit, self._backend, marginals=True)[1][1:]
        if graph.mask is not None:
            for index, (scopes, _) in enumerate(graph.factors):
                found[index] = found[index].where(graph.counted(scopes)[(..., *[None] * scopes.shape[1])], 0)
        return [own.to(self._dtype) for own in found]

    def decode(self) -> Tensor:
        """Return the ``(batch, variables)`` best labels, with -100 where masked or where none is possible."""
        return self._masked(self._best())

    def map(self) -> tuple[Tensor, Tensor]:
        """Return what :meth:`decode` does, and each labelling's unnormalised score."""
        best = self._best()
        value = scoring.score(self._graph, best.clamp(min=0))
        return self._masked(best), value.to(self._dtype)

    def sample(self, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return ``(n, batch, variables)`` exact draws, with -100 as in :meth:`decode`."""
        if n < 1:
            raise ValueError(f"expected n of at least 1, got {n}")
        if not self._exact:
            raise ValueError('belief propagation gives no samples: pass method="exact"')
        shape, device = (n, *self.unary.shape), self.unary.device
        uniform = torch.rand(shape, generator=generator, dtype=widen(self.unary[:0]).dtype, device=device)
        noise = -(-uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log()).log()
        return self._masked(exact.trace(self._graph, self.memory_limit, self._backend, noise))

    def clamp(self, labels: Tensor, *, observed: Tensor | None = None) -> "FactorGraph":
        """Return the distribution given some evidence.

        Args:
            labels: ``(batch, variables)`` states, or ``(batch, variables, states)`` booleans, those still allowed.
            observed: ``(batch, variables)`` booleans. The other variables stay free, whatever their labels hold.
        """
        if observed is not None:
            require_shape(observed, "observed", self.unary.shape[:2])
            if observed.dtype != torch.bool:
                raise TypeError(f"expected observed as booleans, got {observed.dtype}")
            if labels.dtype != torch.bool:
                require_shape(labels, "labels", observed.shape)
                labels = labels.where(observed, 0)
        graph, given = self._graph.labelled(labels)
        allowed = given if given.dtype == torch.bool else given[..., None] == graph.states()
        return _assemble(
            graph.restricted(allowed if observed is None else allowed | ~observed[..., None]), self._settings
        )

    def convergence(self) -> Convergence:
        """Report on the latest propagation: that of :meth:`marginals`, if no method has run one yet."""
        if self._exact:
            residual = self.unary.new_zeros(self.unary.shape[0])
            return Convergence(residual == 0, residual.long(), residual)
        iterations, residual = self._stopped or self._propagate(self._graph.problem()[0])[2:]
        return Convergence(residual <= self._schedule.tol, iterations, residual.detach())

    def __repr__(self) -> str:
        groups = [tuple(scopes.shape) for scopes, _ in self.factors]
        return f"FactorGraph(unary of shape {tuple(self.unary.shape)}, scopes of {groups}, method={self.method!r})"

    @property
    def _graph(self) -> Graph:
        return Graph(self.unary, self.factors, self.mask)

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self.method, self.damping, self.max_iter, self.tol, self.memory_limit, self.backend

    @property
    def _dtype(self) -> torch.dtype:
        return self.unary.dtype

    @property
    def _exact(self) -> bool:
        return self.method == "exact"

    @property
    def _schedule(self) -> Schedule:
        tol = self.tol
        default = 1e-9 if self._dtype == torch.float64 else 1e-5
        return Schedule(float(self.damping), self.max_iter, default if tol is None else float(tol))

    @property
    def _backend(self) -> str:
        return choose(self.backend, self.unary.device)

    def _propagate(self, problem: Problem) -> Messages:
        messages = loopy.propagate(self._backend, problem, self._schedule)
        self._stopped = messages.iterations, messages.residual.detach()
        return messages

    def _value(self, graph: Graph) -> Tensor:
        if self._exact:
            value = exact.infer(graph, self.memory_limit, self._backend, marginals=False)[0]
        else:
            problem, offset = graph.problem()
            value = loopy.log_partition(problem, self._propagate(problem)) + offset
        return value.where(value != -inf, -inf)

    def _score(self, graph: Graph, given: Tensor) -> Tensor:
        return self._value(graph.restricted(given)) if given.dtype == torch.bool else scoring.score(graph, given)

    def _best(self) -> Tensor:
        if self._exact:
            return exact.trace(self._graph, self.memory_limit, self._backend, None)[0]
        labels, iterations, residual = loopy.decode(self._backend, self._graph.problem()[0], self._schedule)
        self._stopped = iterations, residual
        return labels

    def _masked(self, labels: Tensor) -> Tensor:
        return labels if self.mask is None else labels.where(self.mask, IGNORE)

    def _reduce(self, log_probs: Tensor, graph: Graph, reduction: Reduction) -> Tensor:
        def kept() -> Tensor:
            return torch.ones_like(graph.unary[..., 0], dtype=torch.bool) if graph.mask is None else graph.mask

        return reduce_rows(0.0 - log_probs, reduction, kept, self._dtype)


def _assemble(graph: Graph, settings: Sequence[Any]) -> FactorGraph:
    """Make a distribution from parts that are already checked."""
    made = object.__new__(FactorGraph)
    made.unary, made.factors, made.mask, made._stopped = *graph, None
    made.method, made.damping, made.max_iter, made.tol, made.memory_limit, made.backend = settings
    return made


def _flatten(distribution: FactorGraph) -> tuple[list[Any], Any]:
    unary, factors, mask = distribution._graph
    return [unary, factors, [] if mask is None else [mask]], distribution._settings


def _unflatten(children: Any, settings: Any) -> FactorGraph:
    unary, factors, masks = children
    return _assemble(Graph(unary, factors, masks[0] if masks else None), settings)


register_container(FactorGraph, _flatten, _unflatten)
