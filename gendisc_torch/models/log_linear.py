"""What logistic regression and the feature CRF share: linear scores, a penalty, and fitting by L-BFGS."""

from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import working_dtype
from gendisc_torch.checks import require_shape
from gendisc_torch.fitting import FitReport, minimize
from gendisc_torch.fitting.linear_objective import LinearObjective, Loss


class LogLinearModel(nn.Module):
    """A model of p(y | x) whose scores are ``x @ weight.T + bias``.

    Attributes:
        fit_report: How the last ``fit`` ended.
    """

    def __init__(self, num_features: int, num_scores: int, l2: float, l1: float) -> None:
        if num_features < 1 or num_scores < 1:
            raise ValueError(f"expected at least one feature and one label, got {num_features} and {num_scores}")
        if not (0 <= l2 < inf and 0 <= l1 < inf):
            raise ValueError(f"expected finite penalties of at least 0, got l2={l2} and l1={l1}")
        super().__init__()
        self.num_features, self.l2, self.l1 = num_features, l2, l1
        self.weight = nn.Parameter(torch.zeros(num_scores, num_features))
        self.bias = nn.Parameter(torch.zeros(num_scores))
        self.fit_report: FitReport | None = None

    def scores(self, x: Tensor) -> Tensor:
        """Return the scores of ``(..., features)`` inputs, dense or sparse CSR, in float32 or float64."""
        matrices.require_features(x, self.num_features)
        dtype = working_dtype(x.dtype, self.weight.dtype)
        return matrices.multiply(x, self.weight.T.to(dtype)) + self.bias.to(dtype)

    def penalty(self) -> Tensor:
        """Return l2 / 2 |W|^2 + l1 |W|_1, over every parameter but the bias."""
        weights = torch.cat([weight.flatten() for weight in (self.weight, *self._other_weights())])
        weights = weights.to(working_dtype(weights.dtype))
        return self.l2 / 2 * weights.square().sum() + (self.l1 * weights.abs().sum() if self.l1 else 0)

    def extra_repr(self) -> str:
        return f"num_features={self.num_features}, l2={self.l2}, l1={self.l1}"

    def _other_weights(self) -> list[Tensor]:
        return [parameter for child in self.children() for parameter in child.parameters()]

    def _fit(self, x: Tensor, row_weights: Tensor, loss: Loss, **options: Any) -> None:
        """Set the parameters to the minimum of ``loss(scores, other weights) + penalty()``."""
        matrices.require_features(x, self.num_features)
        require_shape(x, "x", (*row_weights.shape, self.num_features))
        matrices.refuse_entries(x, ~matrices.entries(x).isfinite(), "features are finite")
        parameters = [self.weight, self.bias, *self._other_weights()]
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            shapes = [parameter.shape for parameter in parameters]
            objective = LinearObjective(
                x.detach().to(working_dtype(x.dtype, self.weight.dtype)), row_weights, loss, shapes, self.l2
            )
            start = torch.zeros_like(objective.unit)
            point, self.fit_report = minimize(objective, start, l1=objective.l1_weights(self.l1), **options)
            for parameter, values in zip(parameters, objective.parameters(point), strict=True):
                parameter.copy_(values)
        self.fit_report.warn(self)
