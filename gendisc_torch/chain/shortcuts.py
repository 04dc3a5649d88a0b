"""The CPU's one-call paths for few tags. Each returns None where it does not apply, or cannot be exact."""

from collections.abc import Sequence
from math import isfinite
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch.chain import backends, operators
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Scores
from gendisc_torch.checks import as_dtype
from gendisc_torch.kernels import allocate
from gendisc_torch.kernels.registration import (
    Gradients,
    differentiate_plainly,
    for_every_input,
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
    """Return the log partition, and what ``expect`` does, unless they need a gradient."""
    cpu = None if needs_grad(*scores[:4], weights) else _cpu(backend, scores)
    found = cpu and cpu.smooth(scores, None, weights, counts)
    return (*found[:2], as_dtype(found[2], scores.emissions.dtype)) if found else None


def marginals(backend: str, scores: Scores) -> Tensor | None:
    found = (cpu := _cpu(backend, scores)) and cpu.smooth(scores, None, None, "none")
    if not found:
        return None
    return cast(Tensor, _Marginals.apply(*scores, found) if needs_grad(*scores[:4]) else found[1])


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
        (*given, marginals, tables), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or needs_plain_torch():
            return for_every_input(differentiate_plainly(_plain_value, given, [weights], needs[:-1]), len(needs))
        scores, by_row = Scores(*given[:6]), weights.to(marginals.dtype)[:, None]
        by_step = by_row[:, None] if scores.offsets is None else by_row.index_select(0, scores.owners)
        emissions = torch.mul(marginals, by_step, out=allocate(marginals, *marginals.shape))
        if not isfinite(weights.sum()):  # what has no gradient keeps none, as when an empty row's loss is divided by 0
            emissions = emissions.where(marginals != 0, 0)
            counts = (tables * weights[:, None, None]).where(tables != 0, 0)
        elif scores.transitions.dim() + scores.start.dim() + scores.end.dim() == 4:  # all rows share them
            counts = torch.mv(tables.flatten(1).T, weights).to(marginals.dtype).view(tables.shape[1:])
        else:
            counts = tables * weights[:, None, None]
        moves, start, end = counts.split_with_sizes([scores.num_tags, 1, 1], -2)
        return for_every_input([emissions, moves, start.squeeze(-2), end.squeeze(-2)], len(needs))


class _Marginals(torch.autograd.Function):
    """Marginals that keep no messages, since their gradient takes a scan of its own."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:-1])
        return cast(Tensor, inputs[-1][1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        scores, needs = Scores(*ctx.saved_tensors), ctx.needs_input_grad
        if torch.is_grad_enabled() or needs_plain_torch():
            found = differentiate_plainly(_plain_marginals, scores, [gradient], needs[:-1])
        else:
            found = operators.count_gradients("numba", scores, None, None, "none", [gradient, None], needs)
        return for_every_input(found, len(needs))


def _plain_value(*flat: Any) -> Sequence[Tensor]:
    return reference.scan(Scores(*flat[:6]), flat[6], True, False)[:1]


def _plain_marginals(*flat: Any) -> Sequence[Tensor]:
    scores = Scores(*flat)
    return reference.expect(scores, reference.scan(scores, None, True, False), None, None, "none")[:1]
