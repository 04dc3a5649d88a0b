"""What ``LinearChain`` computes with: each function picks the reference, an operator, or a quicker way on the CPU."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from gendisc_torch.chain import backends, operators
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Messages, Scores
from gendisc_torch.kernels.registration import (
    is_traced,
    needs_grad,
    needs_plain_torch,
)


def scan(backend: str, scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    if backend == "reference" or needs_plain_torch():
        return reference.scan(scores, tags, both, maximum)
    return Messages(*operators.scan(*scores, tags, both, maximum, backend))


def pair_marginals(backend: str, scores: Scores) -> tuple[Tensor, Messages]:
    """Return the expected moves into each step but the first, and the scan's messages."""
    if scores.transitions.dim() == 3 and needs_grad(scores.transitions):
        scores = scores.by_step()  # so that autograd knows which row each step's gradient belongs to
    messages = scan(backend, scores, None, both=True, maximum=False)
    return operators.expect(backend, scores, messages, None, None, "step")[1], messages


def elbo(backend: str, p: Scores, q: Sequence[Tensor] | None) -> tuple[Tensor, Tensor]:
    """Return what ``reference.elbo`` does. The four scores in ``q`` have the shapes and dtype of those in ``p``."""
    if backend == "reference" or needs_plain_torch():
        return reference.elbo(p, q)
    other = q or (None,) * 4
    bound, log_partition, *_ = operators.elbo(*p, *other, needs_grad(*p[:4], *other), backend)
    return bound, log_partition.detach()


def trace(backend: str, scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    if backend == "reference" or needs_plain_torch():
        return reference.trace(scores, messages, noise)
    paths: Tensor = operators.trace(*scores, *messages, noise, backend)
    return paths


def trace_best(backend: str, scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    if backend == "reference" or needs_plain_torch():
        return reference.trace_best(scores, messages, n)
    paths, regrets = operators.trace_best(*scores, *messages, n, backend)
    return paths, regrets


def smooth(backend: str, scores: Scores, weights: Tensor | None, counts: Counts) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log partition, the marginals, and the table of ``expect``, of which the ends may be left out."""
    if (cpu := _shortcuts(backend, scores, weights)) and (found := cpu.smooth(scores, weights, counts)):
        return cast(tuple[Tensor, Tensor, Tensor], found)
    messages = scan(backend, scores, None, both=True, maximum=False)
    return messages.value, *operators.expect(backend, scores, messages, None, weights, counts)


def log_partition(backend: str, scores: Scores) -> Tensor | None:
    """Return the value of a scan if there is a quicker way to it."""
    found = (cpu := _shortcuts(backend, scores, None)) and cpu.smooth(scores, None, None)
    return cast(Tensor, found[0]) if found else None


def decode(backend: str, scores: Scores) -> Tensor:
    """Return the best paths for scores that need no gradient."""
    if (cpu := _shortcuts(backend, scores, None)) and (paths := cpu.decode(scores)) is not None:
        return cast(Tensor, paths)
    return trace(backend, scores, scan(backend, scores, None, both=False, maximum=True), None)[0]


def _shortcuts(backend: str, scores: Scores, weights: Tensor | None) -> Any:
    """Return the CPU backend if its one-call paths for few tags may be tried. They keep no messages for a gradient."""
    plain = backend == "numba" and not (
        is_traced(scores.emissions) or needs_grad(*scores[:4], weights) or needs_plain_torch()
    )
    return backends.load(backend) if plain else None
