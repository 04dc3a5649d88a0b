"""The options of inference, and the report of propagation."""

from typing import Literal, NamedTuple, Self

from torch import Tensor

from gendisc_torch.kernels import BackendName

Method = Literal["exact", "loopy"]


class Convergence(NamedTuple):
    """How propagation ended, for each example."""

    converged: Tensor
    iterations: Tensor
    residual: Tensor  # the last iteration's largest change in a log message m, over 1 + |m|


class Settings(NamedTuple):
    """How inference is done. These are ``FactorGraph``'s options."""

    method: Method = "exact"
    damping: float = 0.5
    max_iter: int = 200
    tol: float | None = None
    memory_limit: int = 2**31
    backend: BackendName | None = None

    def check(self) -> Self:
        if self.method not in ("exact", "loopy"):
            raise ValueError(f"expected method to be exact or loopy, got {self.method!r}")
        if not 0 <= self.damping < 1:
            raise ValueError(f"expected damping from 0 to below 1, got {self.damping}")
        if self.max_iter < 1:
            raise ValueError(f"expected max_iter of at least 1, got {self.max_iter}")
        if self.tol is not None and not 0 <= self.tol < 1:
            raise ValueError(f"expected tol from 0 to below 1, got {self.tol}")
        return self
