"""The backends' loops as differentiable functions, with the meanings given in ``backends.interface.Backend``.

The gradients of a scan's value, of expected counts and of the evidence lower bound run on the kernels. Every other
derivative is taken through the reference backend, so none is silently zero.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any, cast

import torch
from torch import Tensor

from gendisc_torch.chain import backends, chunks
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Direction, Messages, Scores, Slopes
from gendisc_torch.checks import may_hold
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


def pair_marginals(backend: str, scores: Scores) -> tuple[Tensor, Messages]:
    """Return the expected moves into each step but the first, and the scan's messages."""
    if scores.transitions.dim() == 3 and needs_grad(scores.transitions):
        scores = scores.by_step()  # so that autograd knows which row each step's gradient belongs to
    messages = scan(backend, scores, None, both=True, maximum=False)
    return expect(backend, scores, messages, None, None, "step")[1], messages


def elbo(backend: str, p: Scores, q: Sequence[Tensor] | None) -> tuple[Tensor, Tensor]:
    """Return what ``reference.elbo`` does. The four scores in ``q`` have the shapes and dtype of those in ``p``."""
    if backend == "reference" or needs_plain_torch():
        return reference.elbo(p, q)
    other = q or (None,) * 4
    bound, log_partition, *_ = _elbo(*p, *other, needs_grad(*p[:4], *other), backend)
    return bound, log_partition.detach()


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
    return tuple(chunks.scan(backends.load(flat[-1]), Scores(*flat[:6]), *flat[6:-1]))


def _run_tangent_scan(*flat: Any) -> tuple[Tensor, ...]:
    messages, slopes = backends.load(flat[-1]).tangent_scan(Scores(*flat[:6]), flat[10], True, Direction(*flat[6:10]))
    return *messages, *slopes


def _run_expect_tangent(*flat: Any) -> tuple[Tensor, Tensor]:
    scores, messages, *tangent, weights, counts = _unflatten(flat)
    tangent = Direction(*tangent[:4]), Slopes(*tangent[4:])  # type: ignore[assignment]
    return backends.load(flat[-1]).expect(scores, messages, None, weights, counts, tangent)  # type: ignore[arg-type]


def _run_elbo(*flat: Any) -> tuple[Tensor, ...]:
    """H(p) + E_p[q] = log Z_p - E_p[p - q], and that expectation is the slope of log Z_p along p - q."""
    p, q, (both, name) = Scores(*flat[:6]), flat[6:10], flat[10:]
    backend = backends.load(name)
    messages, slopes = backend.tangent_scan(p, None, both, _difference(p, q))
    bound = (messages.value - slopes.value).where(messages.value != -inf, 0)
    if q[0] is not None and any(may_hold(score == -inf) for score in q):
        # However improbable, a path that p allows and q bans makes it -inf. With a prize for each ban, one is the best.
        prize = torch.finfo(p.emissions.dtype).max / 1e4
        marks = [(mine - theirs).nan_to_num_(-inf, prize, -inf) for mine, theirs in zip(p[:4], q, strict=True)]
        best = chunks.scan(backend, Scores(*marks, *p[4:]), None, False, True).value
        bound = bound.masked_fill((best > prize / 2) & ~bound.isnan(), -inf)
    return bound, *messages, *slopes


def _difference(p: Scores, q: Sequence[Tensor | None]) -> Direction:
    pairs = zip(p[:4], q, strict=True)
    return Direction(*(mine if theirs is None else (mine - theirs).nan_to_num_(0, 0, 0) for mine, theirs in pairs))


def _unflatten(flat: Sequence[Any]) -> tuple[Any, ...]:
    return Scores(*flat[:6]), Messages(*flat[6:11]), *flat[11:-1]


def _fake_tangent_scan(scores: Scores, both: bool) -> tuple[Tensor, ...]:
    messages = Messages.empty(scores, both)
    return *messages, *Slopes.empty(messages)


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


def _score_gradients(
    scores: Scores, messages: Messages, needs: Sequence[bool], count: Callable[[Counts], Sequence[Tensor]]
) -> Gradients:
    """Share out what ``count`` gives among the four scores. Autograd sums each over the rows that share it."""
    counts: Counts = "row" if scores.transitions.dim() == 3 else "total"
    if scores.per_step or not any(needs[1:4]):
        counts = "step" if needs[1] else "none"
    marginals, table = count(counts)
    moves, start, end = table if counts == "step" else None, None, None
    if counts in ("total", "row"):
        moves, start, end = table[..., :-2, :], table[..., -2, :], table[..., -1, :]
    if any(needs[2:4]) and (start is None or scores.start.dim() == 2 or scores.end.dim() == 2):
        start, end = reference.boundaries(scores, messages, marginals)
    return marginals, moves, start, end


def _scan_backward(
    flat: Sequence[Any], outputs: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    """The gradient of a log partition is the expected counts, and that of a path's score the observed ones."""
    scores, messages, (tags, both, maximum, backend) = Scores(*flat[:6]), Messages(*outputs), flat[6:]
    weights, lattice_gradient = gradients[:2]
    if maximum or not both or lattice_gradient is not None:
        return differentiate_plainly(
            lambda *flat: reference.scan(Scores(*flat[:6]), *flat[6:-1]), flat, gradients, needs
        )
    return _score_gradients(scores, messages, needs, partial(expect, backend, scores, messages, tags, weights))


def _expect_backward(
    flat: Sequence[Any], _: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    """Expected counts have a symmetric Jacobian, so their gradient is their slope along the incoming one."""
    (scores, _, tags, weights, counts), (emissions, table), backend = _unflatten(flat), gradients, flat[-1]
    if torch.is_grad_enabled() or needs[12]:
        return differentiate_plainly(lambda *flat: reference.expect(*_unflatten(flat)), flat, gradients, needs)
    along: list[Any] = [torch.zeros_like(scores.emissions) if emissions is None else emissions, None, None, None]
    if table is not None and counts == "step":
        scores = scores.by_step()
        along[1:] = table, torch.zeros_like(scores.start), torch.zeros_like(scores.end)
    elif table is not None and counts != "none":
        start, end, *along[2:] = torch.broadcast_tensors(scores.start, scores.end, table[..., -2, :], table[..., -1, :])
        scores, along[1] = scores._replace(start=start.contiguous(), end=end.contiguous()), table[..., :-2, :]
    along = [part if part is None else part.contiguous() for part in along]
    found = _tangent_scan(*scores, *along, tags, backend)
    messages, slopes = Messages(*found[:5]), found[5:]
    return _score_gradients(
        scores,
        messages,
        needs,
        lambda counts: _expect_tangent(*scores, *messages, *along, *slopes, weights, counts, backend),
    )


def _elbo_backward(
    flat: Sequence[Any], outputs: Sequence[Tensor], gradients: Gradients, needs: Sequence[bool]
) -> Gradients:
    """For q the gradient is p's expected counts. For p it is their slope along q - p."""
    p, q, backend, messages, weights = Scores(*flat[:6]), flat[6:10], flat[-1], Messages(*outputs[1:6]), gradients[0]
    if torch.is_grad_enabled():
        other = slice(6, 6 if q[0] is None else 10)
        return differentiate_plainly(
            lambda *flat: reference.elbo(Scores(*flat[:6]), flat[other] or None)[:1], flat, [weights], needs
        )
    assert weights is not None
    found: list[Tensor | None] = [None] * 10
    if any(needs[:4]):
        given = *p, *messages, *_difference(p, q), *outputs[6:], -weights
        found[:4] = _score_gradients(p, messages, needs, lambda counts: _expect_tangent(*given, counts, backend))
    if any(needs[6:10]):
        found[6:] = _score_gradients(p, messages, needs[6:], partial(expect, backend, p, messages, None, weights))
    return found


_SCORES = "Tensor emissions, Tensor transitions, Tensor start, Tensor end, Tensor? mask, Tensor? offsets"
_MESSAGES = "Tensor value, Tensor lattice, Tensor shift, Tensor previous, Tensor last"
_ALONG = "Tensor? along_emissions, Tensor? along_transitions, Tensor? along_start, Tensor? along_end"
_SLOPES = "Tensor slope_value, Tensor slope_lattice, Tensor slope_shift"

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
_tangent_scan = Operator(
    f"tangent_scan({_SCORES}, {_ALONG}, Tensor? tags, str backend) -> ({_MESSAGES}, {_SLOPES})",
    run=_run_tangent_scan,
    fake=lambda *flat: _fake_tangent_scan(Scores(*flat[:6]), both=True),
)
_expect_tangent = Operator(
    f"expect_tangent({_SCORES}, {_MESSAGES}, {_ALONG}, {_SLOPES}, Tensor? weights, str counts, str backend)"
    " -> (Tensor, Tensor)",
    run=_run_expect_tangent,
    fake=_fake_expect,
)
_elbo = Operator(
    f"elbo({_SCORES}, {_ALONG}, bool both, str backend) -> (Tensor bound, {_MESSAGES}, {_SLOPES})",
    run=_run_elbo,
    fake=lambda *flat: (torch.empty_like((found := _fake_tangent_scan(Scores(*flat[:6]), flat[10]))[0]), *found),
    backward=_elbo_backward,
    keep_outputs=True,
)
_trace = Operator(
    f"trace({_SCORES}, {_MESSAGES}, Tensor? noise, str backend) -> Tensor",
    run=lambda *flat: chunks.trace(backends.load(flat[-1]), *_unflatten(flat)),
    fake=_fake_trace,
)
_trace_best = Operator(
    f"trace_best({_SCORES}, {_MESSAGES}, int n, str backend) -> (Tensor, Tensor)",
    run=lambda *flat: backends.load(flat[-1]).trace_best(*_unflatten(flat)),
    fake=_fake_trace_best,
)
