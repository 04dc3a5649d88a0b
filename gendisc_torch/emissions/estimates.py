"""The tables that a closed-form fit sets, and how they are frozen or made trainable."""

from collections.abc import Callable
from math import inf
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from gendisc_torch import matrices
from gendisc_torch.checks import refuse
from gendisc_torch.layer import Layer
from gendisc_torch.matrices import ArrayLike

Stage = Literal["count", "start", "labelled", "unlabelled"]
"""Why a table is estimated: from known labels, as a first guess for EM, or in a step of EM with or without labels."""

_REACH = 30
"""The most that training adds to a log. Beyond it, an exponential could overflow."""


class Part(Layer):
    """A generative model, or a piece of one.

    Attributes:
        frozen: Whether fitting leaves it as it is.
    """

    frozen = False

    def estimates(self) -> list["Estimate"]:
        """Return the tables in this part."""
        return [module for module in self.modules() if isinstance(module, Estimate)]

    def freeze(self, *names: str, mode: bool = True) -> Self:
        """Keep the named submodules out of fitting and training, or with ``mode=False`` let them in again."""
        parts = {name: module for name, module in self.named_modules() if isinstance(module, Part) and name}
        if unknown := [name for name in names if name not in parts]:
            raise ValueError(f"expected parts among {', '.join(parts)}, got {unknown[0]!r}")
        chosen = [parts[name] for name in names] or [self]
        if mode and not all(estimate.fitted for part in chosen for estimate in part.estimates()):
            raise ValueError("a part must have values before it is frozen: build it from given ones, or fit first")
        for part in chosen:
            part.requires_grad_(not mode)
            for module in part.modules():
                if isinstance(module, Part):
                    module.frozen = mode
        for module in self.modules():
            if isinstance(module, Part):  # one that holds a free part is not frozen as a whole
                module.frozen &= all(inner.frozen for inner in module.modules() if isinstance(inner, Part))
        return self

    def make_trainable(self, mode: bool = True) -> Self:
        """Give each table a parameter that an optimiser can move, or with ``mode=False`` fold those in."""
        for estimate in self.estimates():
            if mode and estimate.adjustment is None and not estimate.frozen:
                estimate.adjustment = nn.Parameter(torch.zeros_like(estimate.value, dtype=torch.get_default_dtype()))
            elif not mode and estimate.adjustment is not None:
                estimate.value, estimate.adjustment = estimate.adjusted(estimate.adjustment.double()).detach(), None
        return self


class Estimate(Part):
    """A table that stays float64 however the module is cast. Calling it gives the table.

    Training leaves ``value`` alone, zeros of probability included, and moves an ``adjustment`` that starts at 0.
    Subclasses combine the two so that any finite adjustment is valid.

    Attributes:
        fitted: Whether it has a value.
        given: Whether the user supplied its first value, in which case EM never starts it afresh.
    """

    value: Tensor
    adjustment: nn.Parameter | None

    def __init__(self, *shape: int) -> None:
        if min(shape) < 1:
            raise ValueError(f"expected sizes of at least 1, got {shape}")
        super().__init__()
        self.shape, self.fitted, self.given = shape, False, False
        self.register_buffer("value", torch.zeros(shape, dtype=torch.float64))
        self.register_parameter("adjustment", None)

    def forward(self) -> Tensor:
        if not self.fitted:
            raise RuntimeError("this model is not fitted: call fit, or load a state_dict")
        adjustment = self.adjustment
        return self.value if adjustment is None else self.adjusted(adjustment.double())

    def adjusted(self, adjustment: Tensor) -> Tensor:
        """Return the table as training has moved it."""
        return self.value + adjustment

    def assign(self, value: Tensor) -> None:
        """Take a new estimate, unless frozen. The old tensor is left as it was, for whoever holds it."""
        if not self.frozen:
            self._buffers["value"], self.__dict__["fitted"] = value.contiguous(), True  # __setattr__ would be slow
            if self.adjustment is not None:
                self.adjustment.detach().zero_()

    def give(self, value: Tensor) -> None:
        """Take the user's value."""
        self.assign(value.to(self.value.device, copy=True))
        self._remember("value", value)
        self.given = True

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.fitted, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.fitted = bool(state)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.shape))

    def _initialize(self, name: str, tensor: Tensor) -> None:
        tensor.zero_()
        super()._initialize(name, tensor)
        if name == "value":
            self.fitted = name in self._constants

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        value = self.value
        super()._apply(fn, recurse)
        if self.value.dtype != value.dtype:
            self.value = value.to(self.value.device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load a trained table into a counted one, and the reverse."""
        name = f"{prefix}adjustment"
        if name in state and self.adjustment is None:
            self.adjustment = nn.Parameter(torch.zeros_like(self.value, dtype=state[name].dtype), not self.frozen)
        elif name not in state and f"{prefix}value" in state and self.adjustment is not None:
            state[name] = torch.zeros_like(self.adjustment)
        super()._load_from_state_dict(state, prefix, *rest)


def bounded(adjustment: Tensor) -> Tensor:
    """Return an adjustment that is safe to exponentiate."""
    return adjustment.clamp(-_REACH, _REACH)


def require_alpha(alpha: float | None) -> None:
    if alpha is not None and not 0 <= alpha < inf:
        raise ValueError(f"expected a finite alpha of at least 0, got {alpha}")


def smoothing(alpha: float | None, stage: Stage) -> float:
    """Return the count that is added at ``stage``. A first guess always gets some, as EM never leaves a zero."""
    if stage == "start":
        return max(alpha or 0.0, 0.01)
    return float(stage != "unlabelled") if alpha is None else alpha


def given_table(given: ArrayLike, name: str, *ranks: int, low: float = -inf, high: float = inf) -> Tensor:
    """Return the user's values in float64, having checked that they are finite and within bounds."""
    table = matrices.as_tensor(given, name=name).detach().double()
    if table.dim() not in ranks:
        raise ValueError(f"expected {name} with {' or '.join(map(str, ranks))} axes, got shape {tuple(table.shape)}")
    bounds = f" and from {low} to {high}" if high < inf else f" and at least {low}" if low > -inf else ""
    refuse(~(table.isfinite() & (table >= low) & (table <= high)), table, name, f"{name} are finite{bounds}")
    return table


def require_possible(logs: Tensor, name: str, remedy: str = "fit with an alpha above 0") -> Tensor:
    """Return ``logs``, having checked that none is of 0."""
    refuse(logs == -inf, logs.exp(), name, f"a discriminative model has no weight for that: {remedy}")
    return logs
