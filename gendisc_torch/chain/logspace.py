"""Log-space arithmetic in which -inf means impossible, and gives no NaN in values or in gradients."""

from math import inf

import torch
from torch import Tensor

from gendisc_torch.checks import plainly_readable


def finite(scores: Tensor) -> Tensor:
    """Replace -inf by 0, so that the result can be subtracted."""
    return scores.where(scores != -inf, 0)


def cap(values: Tensor, limit: float) -> Tensor:
    """Cut off what rounding has put above ``limit``, leaving the gradient as it was."""
    return values - (values.detach() - limit).clamp(min=0)


def working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Return the dtype to compute in: float64 if any input is, and float32 for all others, half precision included."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def widen(values: Tensor) -> Tensor:
    """Cast to float64, on the devices that have it."""
    return values.to(torch.float32 if values.is_mps else torch.float64)


def logsumexp(scores: Tensor, dim: int) -> Tensor:
    """Compute ``torch.logsumexp``, with a zero gradient where every score is -inf."""
    peak = finite(scores.detach().amax(dim, keepdim=True))
    total = (scores - peak).exp().sum(dim)
    possible = total != 0
    return (total.where(possible, 1).log() + peak.squeeze(dim)).where(possible, -inf)


def log_normalize(scores: Tensor) -> Tensor:
    """Compute ``log_softmax`` over the last axis, leaving a row of -inf as it is."""
    if plainly_readable(scores) and not (normalized := scores.log_softmax(-1))[..., :1].sum().isnan():
        return normalized
    possible = (scores != -inf).any(-1, keepdim=True)
    return scores.where(possible, 0).log_softmax(-1).where(possible, -inf)


def log_ratio(part: Tensor, whole: Tensor) -> Tensor:
    """Return log(part / whole) from the two logs: at most 0, and -inf with zero gradient if ``part`` is."""
    ratio = cap(finite(part) - finite(whole), 0)  # rounding must not give a probability above 1
    return ratio.where((part != -inf) | whole.isnan(), -inf)
