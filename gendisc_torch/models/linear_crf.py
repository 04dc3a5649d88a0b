"""The feature CRF: logistic regression's scores at each step, joined by a chain."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from gendisc_torch.chain import LinearChain, Packed, TagConstraints
from gendisc_torch.chain.packed import Steps, like, values_of
from gendisc_torch.checks import IGNORE, require_labels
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
        backend: BackendName | None = None,
    ) -> None:
        super().__init__(num_features, num_tags, l2, l1)
        self.crf = CRF(num_tags, constraints=constraints, backend=backend)

    def chain(self, x: Steps, mask: Tensor | None) -> LinearChain[Steps]:
        chain: LinearChain[Steps] = self.crf(like(x, self.scores(values_of(x))), mask=mask)
        return chain

    def fit(
        self,
        x: Steps,
        tags: Tensor | Packed,
        *,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        max_iter: int = 1000,
        tol: float = 1e-6,
        callback: Callable[[float], object] | None = None,
    ) -> Self:
        """Minimise the summed loss plus the penalty; ``fitting.minimize`` describes the last three options."""
        x, gold, mask = self._drop_steps(x, tags, mask, lengths)
        if gold.dtype == torch.bool:
            kept = gold.new_ones(gold.shape[:-1]) if mask is None else mask
        else:
            kept = gold != IGNORE
            require_labels(gold, self.crf.num_tags, "tags", wait=True)
            if self.crf.constraints is not None:
                self.crf.constraints.check(like(x, gold))
        require_a_move(step_rows(x)[kept].diff() == 0)
        names = [name for name, _ in self.crf.named_parameters()]

        def loss(scores: Tensor, others: Sequence[Tensor]) -> Tensor:
            chain = torch.func.functional_call(
                self.crf, dict(zip(names, others, strict=True)), (like(x, scores),), {"mask": mask}
            )
            losses: Tensor = chain.loss(gold, reduction="none")
            return losses.sum(dtype=torch.float64)

        self._fit(values_of(x), kept.double(), loss, max_iter=max_iter, tol=tol, callback=callback)
        return self
