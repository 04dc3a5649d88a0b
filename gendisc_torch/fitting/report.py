"""How an iterative fit ended."""

import warnings
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FitReport:
    """How an iterative fit ended.

    Attributes:
        history: The objective at the start, and after each iteration. L-BFGS lowers a loss; EM raises a log-likelihood.
    """

    converged: bool
    reason: str
    history: list[float] = field(repr=False)

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    @property
    def objective(self) -> float:
        return self.history[-1]

    def warn(self, model: object, depth: int = 4) -> None:
        """Tell the caller of ``model.fit``, who is ``depth`` frames up, if it did not converge."""
        if not self.converged:
            warnings.warn(f"{type(model).__name__}.fit did not converge: {self.reason}", stacklevel=depth)
