"""The backends' loops as differentiable functions, with the meanings given in ``backends.interface.Backend``.

The gradient of a scan's value runs on the kernels. Every other derivative is taken through the reference
backend, so none is silently zero.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch.chain import backends
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Messages, Scores
from gendisc_torch.kernels.registration import (
    Gradients,
    Operator,
    differentiate_plainly,
    is_traced,
    needs_grad,
    needs_plain_torch,
)


def scan(backend: str, scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    if backend == "reference" or needs_plain_torch():
        return reference.scan(scores, tags, both, maximum)
    return Messages(*_scan(*scores, tags, both, maximum, backend))


def expect(
    backend: str, scores: Scores, messages: Messages, tags: Tensor | None, weights: Tensor | None, counts: Counts
) -> tuple[Tensor, Tensor]:
    if backend == "reference" or needs_plain_torch():
        return reference.expect(scores, messages, tags, weights, counts)
    marginals, table = _expect(*scores, *messages, tags, weights, counts, backend)
    return marginals, table


def trace(backend: str, scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    if backend == "reference" or needs_plain_torch():
        return reference.trace(scores, messages, noise)
    paths: Tensor = _trace(*scores, *messages, noise, backend)
    return paths


def trace_best(backend: str, scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    if backend == "reference" or needs_plain_torch():
        return reference.trace_best(scores, messages, n)
    paths, regrets = _trace_best(*scores, *messages, n, backend)
    return paths, regrets


def smooth(backend: str, scores: Scores, weights: Tensor | None, counts: Counts) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log partition, the marginals, and the table of ``expect``, of which the ends may be left out."""
    if (cpu := _shortcuts(backend, scores, weights)) and (found := cpu.smooth(scores, weights, counts)):
        return cast(tuple[Tensor, Tensor, Tensor], found)
    messages = scan(backend, scores, None, both=True, maximum=False)
    return messages.value, *expect(backend, scores, messages, None, weights, counts)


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


# An operator's arguments are flat: the six scores, then the five messages if it reads them, its own, and the backend.


def _run_scan(*flat: Any) -> tuple[Tensor, ...]:
    return tuple(backends.load(flat[-1]).scan(Scores(*flat[:6]), *flat[6:-1]))


def _unflatten(flat: Sequence[Any]) -> tuple[Any, ...]:
    return Scores(*flat[:6]), Messages(*flat[6:11]), *flat[11:-1]


def _fake_expect(*flat: Any) -> tuple[Tensor, Tensor]:
    scores, *_, counts = _unflatten(flat)
    return torch.empty_like(scores.emissions), scores.emissions.new_empty(scores.counts_shape(counts))


def _fake_trace(*flat: Any) -> Tensor:
    scores, _, noise = _unflatten(flat)
    paths: Tensor = scores.emissions.new_empty((1, *scores.steps) if noise is None else noise.shape, dtype=torch.long)
    return paths


def _fake_trace_best(*flat: Any) -> tuple[Tensor, Tensor]:
    scores, messages, n = _unflatten(flat)
    return messages.value.new_empty((n, *scores.steps), dtype=torch.long), messages.value.new_empty(n, scores.num_rows)


def _scan_backward(
    flat: Sequence[Any], outputs: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    """The gradient of a log partition is the expected counts, and that of a path's score the observed ones."""
    scores, (tags, both, maximum, backend) = Scores(*flat[:6]), flat[6:]
    weights, lattice_gradient = gradients[:2]
    if maximum or not both or lattice_gradient is not None:
        return differentiate_plainly(lambda *flat: _run_scan(*flat[:-1], "reference"), flat, gradients, needs)

    messages = Messages(*outputs)
    counts: Counts = (
        "none" if scores.per_step or not any(needs[1:4]) else "row" if scores.transitions.dim() == 3 else "total"
    )
    marginals, table = expect(backend, scores, messages, tags, weights, counts)
    moves = start = end = None
    if counts != "none":
        moves, start, end = table[..., :-2, :], table[..., -2, :], table[..., -1, :]
    elif needs[1]:
        moves = reference.pair_marginals(scores, messages, tags, weights)
    if any(needs[2:4]) and (counts == "none" or scores.start.dim() == 2 or scores.end.dim() == 2):
        start, end = reference.boundaries(scores, messages, marginals)
    return marginals, moves, start, end  # autograd sums these over the rows that share a score


def _expect_backward(
    flat: Sequence[Any], _: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    return differentiate_plainly(lambda *flat: reference.expect(*_unflatten(flat)), flat, gradients, needs)


_SCORES = "Tensor emissions, Tensor transitions, Tensor start, Tensor end, Tensor? mask, Tensor? offsets"
_MESSAGES = "Tensor value, Tensor lattice, Tensor shift, Tensor previous, Tensor last"

_scan = Operator(
    f"scan({_SCORES}, Tensor? tags, bool both, bool maximum, str backend) -> ({_MESSAGES})",
    run=_run_scan,
    fake=lambda *flat: tuple(Messages.empty(Scores(*flat[:6]), both=flat[7])),
    backward=_scan_backward,
    keep_outputs=True,
)
_expect = Operator(
    f"expect({_SCORES}, {_MESSAGES}, Tensor? tags, Tensor? weights, str counts, str backend) -> (Tensor, Tensor)",
    run=lambda *flat: backends.load(flat[-1]).expect(*_unflatten(flat)),
    fake=_fake_expect,
    backward=_expect_backward,
)
_trace = Operator(
    f"trace({_SCORES}, {_MESSAGES}, Tensor? noise, str backend) -> Tensor",
    run=lambda *flat: backends.load(flat[-1]).trace(*_unflatten(flat)),
    fake=_fake_trace,
)
_trace_best = Operator(
    f"trace_best({_SCORES}, {_MESSAGES}, int n, str backend) -> (Tensor, Tensor)",
    run=lambda *flat: backends.load(flat[-1]).trace_best(*_unflatten(flat)),
    fake=_fake_trace_best,
)
