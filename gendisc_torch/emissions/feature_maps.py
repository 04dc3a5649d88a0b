"""The features in which each emission's log-density is linear, and which its discriminative twin therefore uses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.checks import plainly_readable, require
from gendisc_torch.layer import Layer
from gendisc_torch.matrices import Rows


class FeatureMap(Layer, ABC):
    """Turns ``(rows, num_inputs)`` into ``(rows, num_features)``, dense or sparse CSR.

    A ``num_inputs`` of None stands for single numbers, which arrive as one column.
    """

    def __init__(self, num_inputs: int | None, num_features: int) -> None:
        super().__init__()
        self.num_inputs, self.num_features = num_inputs, num_features

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor: ...


class LogLinear(NamedTuple):
    """log p(x | k) = weight[k] @ feature_map(x) + bias[k], plus a term that is the same for all classes."""

    feature_map: FeatureMap | None
    weight: Tensor
    bias: Tensor


class Identity(FeatureMap):
    """The inputs as they are. Like any map, it has the model that carries it work in float64."""

    def __init__(self, num_inputs: int) -> None:
        super().__init__(num_inputs, num_inputs)

    def forward(self, x: Tensor) -> Tensor:
        return x


class Presence(FeatureMap):
    """1 where an input is above ``threshold``, and else 0. NaN stays NaN."""

    def __init__(self, num_inputs: int, threshold: float) -> None:
        super().__init__(num_inputs, num_inputs)
        self.threshold = threshold

    def forward(self, x: Tensor, missing: bool = True) -> Tensor:
        values = matrices.entries(x)
        if not (missing or values.requires_grad) and plainly_readable(values):
            return matrices.with_entries(
                x, torch.gt(values, self.threshold, out=torch.empty_like(values, dtype=torch.float32))
            )
        binary = (values > self.threshold).float()  # a value that is already 0 or 1 keeps its gradient
        return matrices.with_entries(x, values.where(values.isnan() | (values == binary), binary))


class OneHot(FeatureMap):
    """A sparse indicator of a symbol, or of each column's if ``num_symbols`` is a list. NaN gives zeros."""

    bounds: Tensor

    def __init__(self, num_symbols: int | Sequence[int]) -> None:
        given = matrices.as_tensor(num_symbols, name="num_symbols")
        self.sizes: list[int] = given.flatten().tolist()
        if given.dim() > 1 or given.is_floating_point() or min(self.sizes, default=0) < 1:
            raise ValueError(f"expected one or more numbers of symbols, each at least 1, got {num_symbols}")
        super().__init__(len(self.sizes) if given.dim() else None, sum(self.sizes))
        offsets = [0, *accumulate(self.sizes[:-1])]
        self.register_constant("bounds", torch.tensor([offsets, self.sizes], device="cpu"))

    def forward(self, x: Tensor) -> Tensor:
        offsets, columns, values = self.rows(x, False)
        return matrices.csr(offsets, columns.long(), values, (len(x), self.num_features))

    def rows(self, x: Tensor, wait: bool) -> Rows:
        """Check the symbols, and return a sparse 1 for each, or a 0 if it is missing."""
        rows, width = x.shape
        if self._plainly_valid(x, wait):
            symbols, observed = x, torch.ones(rows * width, dtype=torch.float32, device=x.device)
        else:
            known = x == x
            symbols = x.detach().nan_to_num(0).long().clamp(min=0).minimum(self.bounds[1] - 1)
            largest = self.sizes[0] - 1 if len(set(self.sizes)) == 1 else "one less than their column's size"
            require((symbols == x) | ~known, x, "x", f"symbols are whole numbers from 0 to {largest}", wait=wait)
            observed = known.flatten().float()
        columns = symbols.long() if width == 1 else symbols.to(torch.int32, copy=True).add_(self.bounds[0].int())
        return Rows(torch.arange(0, rows * width + 1, width, device=x.device), columns.flatten(), observed)

    def _plainly_valid(self, x: Tensor, wait: bool) -> bool:
        """Return whether a pass or two show ``x`` to be whole numbers in range."""
        if not (wait or plainly_readable(x)) or x.numel() == 0:
            return False
        least, most = x.detach().aminmax()
        inside = least.item() >= 0 and (most.item() < min(self.sizes) or bool((x.amax(0) < self.bounds[1]).all()))
        return inside and (not x.is_floating_point() or not x.frac().amax())


class Quadratic(FeatureMap):
    """z = (x - center) / scale, followed by its squared length, its squares, all its products, or nothing.

    ``center`` and ``scale`` are float64 buffers, at first 0 and 1.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, num_inputs: int, terms: Literal["spherical", "diag", "full", "none"]) -> None:
        extra = {"spherical": 1, "diag": num_inputs, "full": num_inputs * (num_inputs + 1) // 2, "none": 0}[terms]
        super().__init__(num_inputs, num_inputs + extra)
        self.terms = terms
        self.register_constant("center", torch.zeros(num_inputs, dtype=torch.float64, device="cpu"))
        self.register_constant("scale", torch.ones(num_inputs, dtype=torch.float64, device="cpu"))

    def forward(self, x: Tensor) -> Tensor:
        z = (x.double() - self.center) / self.scale
        if self.terms == "full":
            first, second = torch.triu_indices(z.shape[1], z.shape[1], device=z.device).unbind()
            return torch.cat([z, z[:, first] * z[:, second]], 1)
        if self.terms == "none":
            return z
        return torch.cat([z, z.square() if self.terms == "diag" else z.square().sum(1, keepdim=True)], 1)


class Columns(FeatureMap):
    """Several maps side by side, each on its own ``columns``. The result is sparse if one of theirs is."""

    order: Tensor

    def __init__(self, maps: Sequence[FeatureMap], columns: Sequence[Sequence[int]]) -> None:
        super().__init__(sum(map(len, columns)), sum(part.num_features for part in maps))
        self.maps, self.widths = nn.ModuleList(maps), [len(own) for own in columns]
        self.register_constant("order", torch.tensor([column for own in columns for column in own], device="cpu"))

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        for part, columns in zip(self.maps, self.order.split(self.widths), strict=True):
            own = matrices.select_columns(x, columns)
            parts.append(
                part(
                    own.to_dense() if matrices.is_sparse(own) and isinstance(part, OneHot | Quadratic) else own
                ).double()
            )
        if not any(map(matrices.is_sparse, parts)):
            return torch.cat(parts, 1)
        return torch.cat([part.to_sparse_coo() for part in parts], 1).to_sparse_csr()
