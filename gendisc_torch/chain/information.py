"""Entropy and divergence, from the evidence lower bound H(p) + E_p[q's score]."""

from math import inf

import torch
from torch import Tensor

from gendisc_torch.chain import ops
from gendisc_torch.chain.backends.interface import Scores
from gendisc_torch.chain.logspace import cap, log_ratio


def entropy(backend: str, p: Scores) -> Tensor:
    """Return H(p), which is 0 if p has no possible path."""
    return 0.0 - cap(-ops.elbo(backend, p, None)[0], 0)


def divergence(backend: str, p: Scores, q: Scores) -> Tensor:
    """Return KL(p || q) = log Z_q - H(p) - E_p[q's score], which is 0 if p has no possible path."""
    log_partition = ops.value(backend, q)
    if p.per_step != q.per_step:
        p, q = p.by_step(), q.by_step()
    mine, theirs = zip(*map(_alike, p[:4], q[:4]), strict=True)
    bound, own = ops.elbo(backend, p.rescored(mine), theirs)
    return (0.0 - log_ratio(bound, log_partition)).where(own != -inf, 0)


def _alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Bring two scores to one shape and dtype."""
    if first.shape == second.shape and first.dtype == second.dtype:
        return first, second
    dtype, (first, second) = torch.promote_types(first.dtype, second.dtype), torch.broadcast_tensors(first, second)
    return first.to(dtype).contiguous(), second.to(dtype).contiguous()
