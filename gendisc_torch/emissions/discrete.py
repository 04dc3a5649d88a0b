"""Emissions of symbols and of counts."""

from math import inf

from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import finite
from gendisc_torch.checks import refuse, require, require_shape
from gendisc_torch.emissions.base import Emission, Statistics
from gendisc_torch.emissions.frequencies import Frequencies


class Categorical(Emission):
    """One symbol for each observation: p(x | k) = theta[k, x].

    ``x`` holds integers below ``num_symbols``, or whole floats with NaN for missing.

    Args:
        num_symbols: The size of the alphabet.
        num_classes: The number of classes or states.
        alpha: Added to every count. None means 1.
    """

    def __init__(self, num_symbols: int, num_classes: int, *, alpha: float | None = None) -> None:
        super().__init__(num_classes)
        self.num_symbols = num_symbols
        self.theta = Frequencies(num_classes, num_symbols, alpha=alpha)

    def forward(self, x: Tensor) -> Tensor:
        symbols, missing = self._symbols(x), x.isnan()
        require((symbols == x) | missing, x, "x", self._rule())
        log_theta: Tensor = self.theta(x.dtype)
        return log_theta.T[symbols].where(~missing[..., None], 0)

    def statistics(self, x: Tensor, weights: Tensor) -> Statistics:
        require_shape(x, "x", weights.shape[:-1])
        symbols, used = self._symbols(x), weights.any(-1) & ~x.isnan()
        refuse((symbols != x) & used, x, "x", self._rule())
        counts = weights.new_zeros(self.num_symbols, self.num_classes)
        return {"symbols": counts.index_add(0, symbols[used], weights[used]).T.contiguous()}

    def update(self, statistics: Statistics) -> None:
        self.theta.update(statistics["symbols"])

    def _symbols(self, x: Tensor) -> Tensor:
        return x.nan_to_num(0).long().clamp(0, self.num_symbols - 1)

    def _rule(self) -> str:
        return f"symbols are whole numbers from 0 to {self.num_symbols - 1}"


class Multinomial(Emission):
    """A bag of counts for each observation: p(x | k) = prod_d theta[k, d] ** x[d].

    There is no multinomial coefficient: this is the probability of the items in one given order.
    ``x`` is ``(..., features)``, dense or sparse CSR, and may be fractional.

    Args:
        num_features: The number of kinds of item.
        num_classes: The number of classes or states.
        alpha: Added to every count. None means 1.
    """

    def __init__(self, num_features: int, num_classes: int, *, alpha: float | None = None) -> None:
        super().__init__(num_classes)
        self.num_features = num_features
        self.theta = Frequencies(num_classes, num_features, alpha=alpha)

    def forward(self, x: Tensor) -> Tensor:
        counts = self._counts(x)
        values = matrices.entries(counts)
        require((values >= 0) & (values < inf), values, "x.values()" if matrices.is_sparse(x) else "x", _COUNT_RULE)
        log_theta = self.theta(x.dtype).T
        if self.theta.alpha > 0:
            return matrices.multiply(counts, log_theta)
        # An item of probability 0 rules a class out if it occurs, and is harmless if it does not.
        impossible = matrices.multiply(counts, (log_theta == -inf).to(log_theta.dtype)) > 0
        return matrices.multiply(counts, finite(log_theta)).masked_fill(impossible, -inf)

    def statistics(self, x: Tensor, weights: Tensor) -> Statistics:
        require_shape(x, "x", (*weights.shape[:-1], self.num_features))
        counts = matrices.clear_rows(self._counts(x), weights.any(-1))
        values = matrices.entries(counts)
        matrices.refuse_entries(counts, (values < 0) | (values == inf), _COUNT_RULE)
        rows = counts if counts.dim() == 2 else counts.reshape(-1, self.num_features)
        return {
            "items": matrices.multiply(matrices.transpose(rows), weights.reshape(-1, self.num_classes)).T.contiguous()
        }

    def update(self, statistics: Statistics) -> None:
        self.theta.update(statistics["items"])

    def _counts(self, x: Tensor) -> Tensor:
        """Return ``x`` with its missing counts left out."""
        matrices.require_features(x, self.num_features)
        values = matrices.entries(x)
        return matrices.with_entries(x, values.masked_fill(values.isnan(), 0))


_COUNT_RULE = "counts are finite and not negative"
