"""What logistic regression and the feature CRF share: linear scores, a penalty, and fitting by L-BFGS."""

from collections.abc import Sequence
from math import inf, isfinite
from typing import Any, Self

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import working_dtype
from gendisc_torch.checks import BadValue
from gendisc_torch.emissions import Emission
from gendisc_torch.emissions.feature_maps import FeatureMap
from gendisc_torch.fitting import FitReport, lbfgs
from gendisc_torch.fitting.design import Design, Loss
from gendisc_torch.fitting.linear_objective import LinearObjective


class LogLinearModel(nn.Module):
    """A model of p(y | x) whose scores are ``features @ weight.T + bias``, the features being x or a map of it.

    With a map the weights are float64, since the terms of a quadratic all but cancel. Results are as without one.

    Attributes:
        fit_report: How the last ``fit`` ended.
    """

    precision: Tensor

    def __init__(
        self, num_features: int, num_scores: int, l2: float, l1: float, feature_map: FeatureMap | None
    ) -> None:
        if num_features < 1 or num_scores < 1:
            raise ValueError(f"expected at least one feature and one label, got {num_features} and {num_scores}")
        if not (0 <= l2 < inf and 0 <= l1 < inf):
            raise ValueError(f"expected finite penalties of at least 0, got l2={l2} and l1={l1}")
        if feature_map is not None and feature_map.num_features != num_features:
            raise ValueError(f"expected a map to {num_features} features, got one to {feature_map.num_features}")
        super().__init__()
        self.num_features, self.l2, self.l1, self.feature_map = num_features, l2, l1, feature_map
        dtype = None if feature_map is None else torch.float64
        self.weight = nn.Parameter(torch.zeros(num_scores, num_features, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(num_scores, dtype=dtype))
        self.register_buffer("precision", torch.empty(0), persistent=False)  # follows casts, whatever the weights are
        self.fit_report: FitReport | None = None

    def scores(self, x: Tensor) -> Tensor:
        """Return the ``(..., scores)`` of dense or sparse CSR inputs, in float32 or float64."""
        return self._products(x, [self.weight])[0] + self.bias

    def penalty(self) -> Tensor:
        """Return l2 / 2 |W|^2 + l1 |W|_1, over every parameter but the bias."""
        weights = torch.cat([own.flatten() for name, own in self.named_parameters() if name != "bias"])
        weights = weights.to(working_dtype(weights.dtype))
        return self.l2 / 2 * weights.square().sum() + (self.l1 * weights.abs().sum() if self.l1 else 0)

    def top_features(self, n: int = 10, *, names: Sequence[str] | None = None) -> list[list[tuple[int | str, float]]]:
        """For each row of ``weight``, return the ``n`` strongest features, by number or name, and their weights."""
        if names is not None and len(names) != self.num_features:
            raise ValueError(f"expected {self.num_features} names, got {len(names)}")
        values, columns = (found.tolist() for found in self.weight.topk(min(n, self.num_features)))
        return [
            [
                (column if names is None else names[column], value)
                for column, value in zip(*row, strict=True)
                if value > 0
            ]
            for row in zip(columns, values, strict=True)
        ]

    def extra_repr(self) -> str:
        return f"num_features={self.num_features}, l2={self.l2}, l1={self.l1}"

    def _features(self, x: Tensor) -> tuple[Tensor, Sequence[int]]:
        """Return a matrix of features, and the axes that its rows stand for."""
        if self.feature_map is None:
            return matrices.as_rows(x, self.num_features)
        rows, batch = matrices.as_rows(x, self.feature_map.num_inputs)
        try:
            return self.feature_map(rows), batch
        except BadValue as error:
            raise matrices.located(error, batch, self.feature_map.num_inputs) from None

    def _products(self, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the features of ``x`` times each weight, whose last axis is theirs."""
        (features, batch), dtype = self._features(x), working_dtype(x.dtype, self.weight.dtype)
        return [
            matrices.multiply(features, own.flatten(0, -2).T.to(dtype)).view(*batch, *own.shape[:-1]) for own in weights
        ]

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        return working_dtype(x.dtype, (self.weight if self.feature_map is None else self.precision).dtype)

    def adopt(self, weight: Tensor, bias: Tensor, emission: Emission) -> Self:
        """Take an emission's scores, less their mean over the classes, which changes no posterior."""
        self.to(
            weight.device,
            torch.float64 if getattr(emission, "precision", self.precision).dtype == torch.float64 else None,
        )
        for parameter, values in ((self.weight, weight), (self.bias, bias)):
            parameter.detach().copy_(values - values.mean(0) if len(parameter) == len(values) else values.diff(dim=0))
        return self

    def _checked_features(self, x: Tensor) -> Tensor:
        """Return the matrix to fit to, in the dtype to work in."""
        values = matrices.entries(x)
        if values.is_floating_point() and not isfinite(values.sum()):
            matrices.refuse_entries(x, ~values.isfinite(), "features are finite")
        features = self._features(x.detach() if x.requires_grad else x)[0]
        large = not (features.is_floating_point() or matrices.is_sparse(features))  # integers that float32 may round
        return features.to(torch.float64 if large else working_dtype(x.dtype, self.weight.dtype))

    def _fit(self, design: Design, loss: Loss, options: lbfgs.Options, warm_start: bool, shortcut: Any = None) -> None:
        """Set the parameters to the minimum of ``loss`` plus the penalty; see ``LinearObjective``."""
        weights, others = self._weights_on_features(), self._other_weights()
        with torch.no_grad(), torch.autocast(self.weight.device.type, enabled=False):
            start = [torch.cat([weight.flatten(0, -2) for weight in weights]), self.bias, *others]
            start = start if warm_start else [torch.zeros_like(part) for part in start]
            objective = LinearObjective(design, loss, start, self.l2, self.l1, shortcut=shortcut)
            (weight, *rest), self.fit_report = objective.solve(options)
        parts = weight.split([own.shape[:-1].numel() for own in weights])
        for parameter, values in zip([*weights, self.bias, *others], [*parts, *rest], strict=True):
            with torch.inference_mode(parameter.is_inference()), torch.no_grad():
                parameter.copy_(values.reshape(parameter.shape))
        self.fit_report.warn(self, depth=5)

    def _weights_on_features(self) -> list[Tensor]:
        return [self.weight]

    def _other_weights(self) -> list[Tensor]:
        return []
