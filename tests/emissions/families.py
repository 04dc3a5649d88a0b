"""One maker for each kind of emission, and data drawn from a known one."""

from math import nan

import torch

from gendisc_torch.emissions import Bernoulli, Categorical, Gaussian, Independent, Multinomial, Poisson

CLASSES = 3


def gaussian(covariance, tied):
    return lambda alpha=None: Gaussian(3, CLASSES, covariance=covariance, tied=tied)


FAMILIES = {
    "symbols": lambda alpha=None: Categorical(5, CLASSES, alpha=alpha),
    "columns": lambda alpha=None: Categorical([5, 2, 3], CLASSES, alpha=alpha),
    "multinomial": lambda alpha=None: Multinomial(3, CLASSES, alpha=alpha),
    "bernoulli": lambda alpha=None: Bernoulli(3, CLASSES, alpha=alpha),
    "poisson": lambda alpha=None: Poisson(3, CLASSES, alpha=alpha),
    **{"tied_" * tied + kind: gaussian(kind, tied) for kind in ("spherical", "diag", "full") for tied in (False, True)},
    "mixed": lambda alpha=None: Independent(
        [Gaussian(2, CLASSES), Categorical(5, CLASSES, alpha=alpha), Poisson(1, CLASSES, alpha=alpha)], [[3, 0], 1, [2]]
    ),
}
COUNTS = ["multinomial", "bernoulli", "poisson"]


def draw(name, classes, missing=0.0):
    """Return float64 observations that depend on ``classes``, and that the family ``name`` takes."""
    shape, lift = (*classes.shape, 3), torch.eye(3, dtype=torch.float64)[classes]
    symbols = (classes + torch.randint(3, classes.shape)).double()
    real = 2 * lift + torch.randn(shape).double() @ torch.tensor([[1, 0.5, 0], [0, 1, 0.5], [0, 0, 1.0]]).double()
    counts = torch.poisson(1 + 4 * lift)
    x = {
        "symbols": symbols,
        "columns": torch.stack([symbols, symbols % 2, (counts[..., 0] % 3)], -1),
        "multinomial": counts,
        "poisson": counts,
        "bernoulli": (counts > 2).double(),
        "mixed": torch.stack([real[..., 0], symbols, counts[..., 2], real[..., 1]], -1),
    }.get(name, real)
    return x.where(torch.rand(x.shape) >= missing, nan)
