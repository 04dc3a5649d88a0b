"""The CRF layer for any graph: learned factors on top of any encoder's scores."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from gendisc_torch.chain.inputs import step_mask
from gendisc_torch.chain.logspace import working_dtype
from gendisc_torch.chain.reductions import Reduction
from gendisc_torch.checks import IGNORE, require_shape, require_tensor
from gendisc_torch.graph.factor_graph import FactorGraph
from gendisc_torch.graph.inputs import make_scopes
from gendisc_torch.graph.settings import Settings
from gendisc_torch.layer import Layer
from gendisc_torch.matrices import multiply

Structure = Sequence[Tensor]


class GraphCRF(Layer):
    """A conditional random field with one learned table for each group of factors (Sutton and McCallum, 2012).

    Every parameter starts in U(-0.1, 0.1).

    Args:
        num_states: The number of states of each variable.
        structure: Each group's ``(factors, arity)`` scopes, as the builders in ``gd.graph`` give them. A call may
            bring its own.
        arities: Each group's arity, if there is no ``structure`` here. By default there is one group of pairs.
        num_features: If given, the inputs are features, which ``weight`` and ``bias`` turn into scores.
        symmetric: Whether a table is the same in any order of its variables, as undirected edges need. By default
            it is so if neither ``structure`` nor ``arities`` is given.
        objective: What :meth:`loss` is: the "likelihood", exact or Bethe's by ``method``, or the "pseudo" one.
        inference: ``FactorGraph``'s ``method``, ``damping``, ``max_iter``, ``tol``, ``memory_limit`` and ``backend``.

    >>> from gendisc_torch.graph import grid
    >>> GraphCRF(2, grid(2, 2)).decode(torch.tensor([[[3.0, 0], [3, 0], [0, 3], [0, 3]]]))
    tensor([[0, 0, 1, 1]])
    """

    def __init__(
        self,
        num_states: int,
        structure: Structure | None = None,
        *,
        arities: Sequence[int] | None = None,
        num_features: int | None = None,
        symmetric: bool | None = None,
        objective: Literal["likelihood", "pseudo"] = "likelihood",
        **inference: Any,
    ) -> None:
        if num_states < 1:
            raise ValueError(f"expected num_states of at least 1, got {num_states}")
        if objective not in ("likelihood", "pseudo"):
            raise ValueError(f"expected objective to be likelihood or pseudo, got {objective!r}")
        if arities is not None and (structure is not None or min(arities, default=1) < 1):
            raise ValueError(f"expected either a structure or arities of at least 1, got arities {list(arities)}")
        super().__init__()
        self.num_states, self.objective, self.settings = num_states, objective, Settings(**inference).check()
        self.symmetric = structure is None and arities is None if symmetric is None else symmetric
        # Not buffers: DDP would write over those in each step, and exact inference would then read them back.
        self.structure = None if structure is None else [own.clone() for own in _groups(structure)]
        if arities is None:
            arities = [2] if self.structure is None else [scopes.shape[1] for scopes in self.structure]
        self.num_features = num_features
        if num_features is not None:
            self.weight = nn.Parameter(torch.empty(num_states, num_features))
            self.bias = nn.Parameter(torch.empty(num_states))
        self.arities = list(arities)
        for index, arity in enumerate(arities):
            self.register_parameter(f"table_{index}", nn.Parameter(torch.empty((num_states,) * arity)))
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        *,
        structure: Structure | None = None,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> FactorGraph:
        """Return the distribution over labellings.

        Args:
            x: ``(batch, variables, states)`` scores, or ``(batch, variables, features)``.
            structure: The scopes for this batch, in place of the layer's own.
            mask: ``(batch, variables)``, 0 where there is no variable.
            lengths: ``(batch,)``, instead of ``mask``.
        """
        require_tensor(x, "x")
        width, kind = (self.num_states, "states") if self.num_features is None else (self.num_features, "features")
        if x.dim() != 3 or x.shape[2] != width:
            raise ValueError(f"expected x of shape (batch, variables, {width} {kind}), got {tuple(x.shape)}")
        groups = self.structure if structure is None else _groups(structure)
        if groups is None:
            raise ValueError("this GraphCRF was made without a structure, so each call must pass structure=")
        if (given := [own.shape[1] for own in groups]) != self.arities:
            raise ValueError(f"expected a structure whose groups have arities {self.arities}, got {given}")
        mask = step_mask(x, mask, lengths)
        if self.num_features is not None:
            weight = self.weight.to(working_dtype(x.dtype, self.weight.dtype))
            x = multiply(x if mask is None else x.where(mask[..., None], 0), weight.T) + self.bias
        return FactorGraph(x, list(zip(groups, self.tables(), strict=True)), mask=mask, **self.settings._asdict())

    def loss(
        self,
        x: Tensor,
        labels: Tensor,
        *,
        structure: Structure | None = None,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Return the negative log of the ``objective``; see :meth:`FactorGraph.loss`."""
        require_tensor(labels, "labels")
        if self.num_features is not None and labels.dtype != torch.bool:
            require_shape(labels, "labels", x.shape[:2])
            x = x.where((labels != IGNORE)[..., None], 0)  # what a dropped variable holds must not reach the weights
        graph: FactorGraph = self(x, structure=structure, mask=mask, lengths=lengths)
        return (graph.pseudo_loss if self.objective == "pseudo" else graph.loss)(labels, reduction=reduction)

    def decode(
        self,
        x: Tensor,
        *,
        structure: Structure | None = None,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        """Return the ``(batch, variables)`` best labels, with -100 where masked."""
        graph: FactorGraph = self(x, structure=structure, mask=mask, lengths=lengths)
        return graph.decode()

    def tables(self) -> list[Tensor]:
        """Return each group's scores: the parameters ``table_0``, ``table_1``, ..., made symmetric if need be."""
        tables = [getattr(self, f"table_{index}") for index in range(len(self.arities))]
        if not self.symmetric:
            return tables
        return [
            torch.stack([table.permute(order) for order in itertools.permutations(range(table.dim()))]).mean(0)
            for table in tables
        ]

    def extra_repr(self) -> str:
        return f"num_states={self.num_states}, method={self.settings.method!r}, objective={self.objective!r}"

    def _initialize(self, name: str, tensor: Tensor) -> None:
        nn.init.uniform_(tensor, -0.1, 0.1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the structure follow the parameters to another device."""
        super()._apply(fn, recurse)
        if self.structure and not (table := self.get_parameter("table_0")).is_meta:
            self.structure = [scopes.to(table.device) for scopes in self.structure]
        return self


def _groups(structure: Structure) -> list[Tensor]:
    if isinstance(structure, Tensor):
        raise TypeError("expected structure as a list of scopes; for an edge_index, use gd.graph.edge_list(edge_index)")
    return [make_scopes(scopes, f"structure[{index}]") for index, scopes in enumerate(structure)]
