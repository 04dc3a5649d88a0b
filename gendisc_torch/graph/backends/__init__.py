"""Belief propagation and variable elimination, once for each kind of device."""

from typing import Any, cast

from gendisc_torch import kernels
from gendisc_torch.graph.backends.interface import Backend
from gendisc_torch.kernels.registration import Operator, needs_plain_torch


def load(name: str) -> Backend:
    return cast(Backend, kernels.load(__name__, name))


def call_constant(operator: Operator, *inputs: Any) -> Any:
    """Call an operator that has no derivative. Under ``torch.func`` the dispatcher must take off the wrappers."""
    return (operator.registered if needs_plain_torch() else operator)(*inputs)
