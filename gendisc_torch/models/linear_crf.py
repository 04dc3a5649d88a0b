"""The feature CRF: weights on feature functions f(y[t - 1], y[t], x[t]), joined by a chain.

A step scores weight[y[t]] @ x[t] + bias[y[t]], and the move into it transitions[y[t - 1], y[t]], to which
``transition_features`` adds transition_weight[y[t - 1], y[t]] @ x[t].
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Self

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.chain import LinearChain, Packed, TagConstraints
from gendisc_torch.chain.packed import Steps, like, values_of
from gendisc_torch.checks import IGNORE, require_labels, require_shape
from gendisc_torch.emissions.feature_maps import FeatureMap
from gendisc_torch.fitting import lbfgs
from gendisc_torch.fitting.design import Design
from gendisc_torch.kernels import BackendName
from gendisc_torch.models.crf import CRF
from gendisc_torch.models.log_linear import LogLinearModel
from gendisc_torch.models.tagger import Tagger, require_a_move, step_rows


class LinearCRF(LogLinearModel, Tagger):
    """A CRF with its own weights on ``(batch, time, features)`` inputs, or on ``Packed`` dense or CSR ones.

    Args:
        num_features: The number of features of a step.
        num_tags: The number of tags.
        l2: The weight of |W|^2 / 2 against the summed loss, over feature weights and transitions.
        l1: The weight of |W|_1, which gives exact zeros.
        constraints: Moves to rule out.
        transition_features: Whether a step's features also score the move into it.
        feature_map: Makes the ``num_features`` columns from x.
        backend: "reference", "numba" or "triton". By default the device decides.
    """

    def __init__(
        self,
        num_features: int,
        num_tags: int,
        *,
        l2: float = 1.0,
        l1: float = 0.0,
        constraints: TagConstraints | None = None,
        transition_features: bool = False,
        feature_map: FeatureMap | None = None,
        backend: BackendName | None = None,
    ) -> None:
        super().__init__(num_features, num_tags, l2, l1, feature_map)
        self.crf, shape = CRF(num_tags, constraints=constraints, backend=backend), (num_tags, num_tags, num_features)
        self.transition_weight = nn.Parameter(self.weight.new_zeros(shape)) if transition_features else None

    def chain(self, x: Steps, mask: Tensor | None) -> LinearChain[Steps]:
        scores, *moves = self._products(values_of(x), self._weights_on_features())
        scores, dtype = scores + self.bias, self._result_dtype(values_of(x))
        if scores.dtype != dtype:  # only differences within a step matter, and they survive the rounding
            scores = (scores - scores.detach().amax(-1, keepdim=True)).to(dtype)
        chain: LinearChain[Steps] = self.crf(like(x, scores), mask=mask, moves=moves[0].to(dtype) if moves else None)
        return chain

    @torch.inference_mode(False)  # the loss is differentiated
    def fit(
        self,
        x: Steps,
        tags: Tensor | Packed,
        *,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        max_iter: int = 1000,
        tol: float | None = None,
        warm_start: bool = False,
        callback: Callable[[float], object] | None = None,
    ) -> Self:
        """Minimise the summed loss plus the penalty; ``LogisticRegression.fit`` describes the last four options.

        ``tags`` are ``(batch, time)``, where -100 drops a step, or ``(batch, time, tags)`` booleans, those allowed.
        In float32, ``tol`` is 1e-6 by default.
        """
        x, gold, mask = self._drop_steps(x, tags, mask, lengths)
        rows: Tensor = step_rows(x)
        count = self.crf.num_tags
        if gold.dtype == torch.bool:
            require_shape(gold, "boolean tags", (*rows.shape, count))
            kept = gold.new_ones(rows.shape) if mask is None else mask
            impossible = self.crf(like(x, torch.zeros_like(gold, dtype=torch.float32)), mask=mask).score(gold) == -inf
            if impossible.any():
                raise ValueError(
                    f"sequence {int(impossible.nonzero()[0])} has no allowed path through its sets of tags"
                )
        else:
            kept = gold != IGNORE
            require_labels(gold, count, "tags", wait=True)
            if self.crf.constraints is not None:
                self.crf.constraints.check(like(x, gold))
        require_a_move(rows[kept].diff() == 0)
        features = self._checked_features(values_of(x))
        if features.shape[0] != kept.numel():
            raise ValueError(f"expected x with one observation at each step, got shape {tuple(values_of(x).shape)}")
        features = features if kept.all() else matrices.select_rows(features, kept.flatten())
        packed = Packed(gold[kept], rows[kept].bincount(minlength=len(x)))  # so no time is spent on padding
        plain = self.transition_weight is None
        names = [name for name, _ in self.crf.named_parameters()]

        def loss(scores: Tensor, others: Sequence[Tensor]) -> Tensor:
            emissions, moves = (scores, None) if plain else scores.split([count, count**2], 1)
            options = {} if moves is None else {"moves": moves.unflatten(1, (count, count))}
            parameters = dict(zip(names, others, strict=True))
            chain = torch.func.functional_call(self.crf, parameters, packed.with_values(emissions), options)
            losses: Tensor = chain.loss(packed, reduction="none")
            return losses.sum(dtype=torch.float64)

        # The scores of moves have no bias of their own, so with them the columns cannot be centred.
        weights = torch.ones(features.shape[0], dtype=torch.float64, device=features.device)
        design = Design(features, count if plain else count + count**2, weights, center=plain)
        tol = (1e-9 if design.x.dtype == torch.float64 else 1e-6) if tol is None else tol
        self._fit(design, loss, lbfgs.Options(max_iter, tol, callback), warm_start)
        return self

    def _weights_on_features(self) -> list[Tensor]:
        return [self.weight] if self.transition_weight is None else [self.weight, self.transition_weight]

    def _other_weights(self) -> list[Tensor]:
        return list(self.crf.parameters())
