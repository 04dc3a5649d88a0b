"""The CPU's one-call paths for few tags. Each returns None where it does not apply, or cannot be exact."""

from math import isfinite
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch.chain import backends
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Scores
from gendisc_torch.kernels import allocate
from gendisc_torch.kernels.registration import (
    Gradients,
    differentiate_plainly,
    is_traced,
    needs_grad,
    needs_plain_torch,
)


def value(backend: str, scores: Scores, tags: Tensor | None) -> Tensor | None:
    """Return the value of a scan. If it needs a gradient, that is found in the same call."""
    trained = needs_grad(*scores[:4])
    found = (cpu := _cpu(backend, scores)) and cpu.smooth(scores, tags, None, "row" if trained else None)
    if not found:
        return None
    return cast(Tensor, _Value.apply(*scores, tags, found) if trained else found[0])


def smooth(backend: str, scores: Scores, weights: Tensor | None, counts: Counts) -> tuple[Tensor, ...] | None:
    """Return the log partition, and what ``expect`` does."""
    cpu = None if needs_grad(*scores[:4], weights) else _cpu(backend, scores)
    return cast(tuple[Tensor, ...] | None, cpu and cpu.smooth(scores, None, weights, counts))


def decode(backend: str, scores: Scores) -> Tensor | None:
    return cast(Tensor | None, (cpu := _cpu(backend, scores)) and cpu.decode(scores))


def _cpu(backend: str, scores: Scores) -> Any:
    eager = backend == "numba" and not (is_traced(scores.emissions) or needs_plain_torch())
    return backends.load(backend) if eager else None


class _Value(torch.autograd.Function):
    """A value whose gradient is known for each row, and only waits for the rows' weights."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        value, *gradients = inputs[-1]
        ctx.save_for_backward(*inputs[:-1], *gradients)
        return cast(Tensor, value)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> Gradients:
        *given, marginals, tables = ctx.saved_tensors
        if torch.is_grad_enabled():
            needs = ctx.needs_input_grad[:-1]
            found = differentiate_plainly(
                lambda *flat: reference.scan(Scores(*flat[:6]), flat[6], True, False)[:1], given, [weights], needs
            )
            return *found, *[None] * (8 - len(found))
        scores, by_row = Scores(*given[:6]), weights.to(marginals.dtype).view(-1, 1, 1)
        by_step = by_row if scores.offsets is None else by_row[scores.owners, 0]
        emissions, counts = torch.mul(marginals, by_step, out=allocate(marginals, *marginals.shape)), tables * by_row
        if not isfinite(weights.sum()):  # what has no gradient keeps none, as when an empty row's loss is divided by 0
            emissions, counts = emissions.where(marginals != 0, 0), counts.where(tables != 0, 0)
        moves, start, end = counts.split_with_sizes([scores.num_tags, 1, 1], 1)
        return emissions, moves, start.squeeze(1), end.squeeze(1), None, None, None, None
