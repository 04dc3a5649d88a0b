"""Closed-form layers: each gives log p(x | class) for every class, and is fitted by counting."""

from gendisc_torch.emissions.base import Emission
from gendisc_torch.emissions.discrete import Categorical, Multinomial

__all__ = ["Categorical", "Emission", "Multinomial"]
