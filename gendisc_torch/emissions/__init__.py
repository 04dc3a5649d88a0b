"""Closed-form layers: each gives log p(x | class) for every class, and is fitted by counting."""

from gendisc_torch.emissions import feature_maps
from gendisc_torch.emissions.base import Emission, Statistics
from gendisc_torch.emissions.categorical import Categorical
from gendisc_torch.emissions.counts import Bernoulli, Multinomial, Poisson
from gendisc_torch.emissions.gaussian import Gaussian
from gendisc_torch.emissions.independent import Independent

__all__ = [
    "Bernoulli",
    "Categorical",
    "Emission",
    "Gaussian",
    "Independent",
    "Multinomial",
    "Poisson",
    "Statistics",
    "feature_maps",
]
