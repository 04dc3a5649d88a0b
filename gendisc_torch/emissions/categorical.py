"""The emission of symbols."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import final

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.checks import as_dtype, exports_onnx, plainly_readable
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.feature_maps import LogLinear, OneHot
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.emissions.tabulated import Tabulated
from gendisc_torch.matrices import Shares

_FEW = 2**14  # up to this many scores, looking them up is quicker than setting up a sparse product


@final
class Categorical(Tabulated):
    """One symbol for each observation, p(x | k) = theta[k, x]; or an independent one in each of several columns.

    ``x`` holds integers, or whole floats with NaN for missing.

    Args:
        num_symbols: The alphabet's size, for ``(...)`` symbols. Or a size for each column, for ``(..., columns)``.
        num_classes: The number of classes or states.
        alpha: Added to every count. None means 1, and 0 in a fit without labels.
    """

    def __init__(self, num_symbols: int | Sequence[int], num_classes: int, *, alpha: float | None = None) -> None:
        one_hot = OneHot(num_symbols)
        super().__init__(one_hot.num_inputs, num_classes)
        self.one_hot, self.sizes = one_hot, one_hot.sizes
        self.theta = Frequencies(num_classes, one_hot.num_features, alpha=alpha, sizes=self.sizes)

    def log_linear(self) -> LogLinear:
        return super().log_linear()._replace(feature_map=copy.deepcopy(self.one_hot))

    def _scores(self, x: Tensor, dtype: torch.dtype, *, wait: bool) -> Tensor:
        table = self.theta().flatten(0, -2)
        simple = x.dtype == torch.int64 and plainly_readable(x) and not table.requires_grad
        if simple and x.shape[1] == 1 and x.shape[0] * table.shape[0] <= _FEW:
            with suppress(RuntimeError):  # a symbol out of range, which is named below
                return as_dtype(table.T.gather(0, x.expand(-1, table.shape[0])), dtype)
        rows = self.one_hot.rows(x, wait)
        if not exports_onnx():
            return matrices.log_product(rows, table, dtype)
        # ONNX has neither sparse products nor assertions, so a bad symbol, which has been clamped, gives NaN.
        columns, observed = rows.columns.view(x.shape).long(), (x == x)[..., None]
        scores: Tensor = table.T.to(dtype)[columns].where((columns - self.one_hot.bounds[0] == x)[..., None], torch.nan)
        return scores.where(observed, 0).sum(1)

    def _statistics(self, x: Tensor, shares: Shares) -> Statistics:
        return {"counts": matrices.totals(self.one_hot.rows(x, True), shares, self.theta.shape[-1])}

    def _sample(self, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        columns = torch.arange(len(self.sizes), device=classes.device)
        return self.theta.draw(classes[:, None] * len(columns) + columns, generator) - self.one_hot.bounds[0]
