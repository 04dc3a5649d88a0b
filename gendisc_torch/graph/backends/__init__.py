"""Belief propagation and variable elimination, once for each kind of device."""

from typing import cast

from gendisc_torch import kernels
from gendisc_torch.graph.backends.interface import Backend


def load(name: str) -> Backend:
    return cast(Backend, kernels.load(__name__, name))
