"""The compiled backends' loops as torch operators, with their derivatives.

The gradients of a scan's value, of expected counts and of the evidence lower bound run on the kernels. Every other
derivative is taken through the reference backend, so none is silently zero.

An operator's arguments are flat: the six scores, then the five messages if it reads them, its own, and the backend.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor

from gendisc_torch.chain import backends, chunks
from gendisc_torch.chain.backends import reference
from gendisc_torch.chain.backends.interface import Counts, Direction, Messages, Scores, Slopes
from gendisc_torch.checks import readable
from gendisc_torch.kernels.registration import Gradients, Operator, differentiate_plainly, needs_plain_torch


def expect(
    backend: str, scores: Scores, messages: Messages, tags: Tensor | None, weights: Tensor | None, counts: Counts
) -> tuple[Tensor, Tensor]:
    if backend == "reference" or needs_plain_torch():
        return reference.expect(scores, messages, tags, weights, counts)
    marginals, table = _expect(*scores, *messages, tags, weights, counts, backend)
    return marginals, table


def _run_scan(*flat: Any) -> tuple[Tensor, ...]:
    return tuple(chunks.scan(backends.load(flat[-1]), Scores(*flat[:6]), *flat[6:-1]))


def _run_tangent_scan(*flat: Any) -> tuple[Tensor, ...]:
    messages, slopes = backends.load(flat[-1]).tangent_scan(Scores(*flat[:6]), flat[10], True, Direction(*flat[6:10]))
    return *messages, *slopes


def _run_expect_tangent(*flat: Any) -> tuple[Tensor, Tensor]:
    (scores, messages, *_, weights, counts), tangent = _unflatten(flat), (Direction(*flat[11:15]), Slopes(*flat[15:18]))
    return backends.load(flat[-1]).expect(scores, messages, None, weights, counts, tangent)


def _run_elbo(*flat: Any) -> tuple[Tensor, ...]:
    """H(p) + E_p[q] = log Z_p - E_p[p - q], and that expectation is the slope of log Z_p along p - q."""
    p, q, (both, name) = Scores(*flat[:6]), flat[6:10], flat[10:]
    backend, direction, banned = backends.load(name), list(p[:4]), None
    if q[0] is not None:
        direction = [mine - theirs for mine, theirs in zip(p[:4], q, strict=True)]
        if any(not readable(part) or not isfinite(part.sum()) for part in direction):
            banned = reference.allows_a_banned_path(partial(chunks.scan, backend), p, direction)
            direction = [part.nan_to_num_(0, 0, 0) for part in direction]
    messages, slopes = backend.tangent_scan(p, None, both, Direction(*direction))
    expected = slopes.value if banned is None else slopes.value.masked_fill(banned, inf)
    kept = direction if q[0] is not None else [p.start.new_empty(0) for _ in range(4)]  # no output may be an input
    return (messages.value - expected).masked_fill_(messages.value == -inf, 0), *messages, *kept, *slopes


def _unflatten(flat: Sequence[Any]) -> tuple[Any, ...]:
    return Scores(*flat[:6]), Messages(*flat[6:11]), *flat[11:-1]


def _fake_tangent_scan(*flat: Any) -> tuple[Tensor, ...]:
    messages = Messages.empty(Scores(*flat[:6]), both=True)
    return *messages, *Slopes.empty(messages)


def _fake_elbo(*flat: Any) -> tuple[Tensor, ...]:
    messages = Messages.empty(Scores(*flat[:6]), both=flat[10])
    direction = [flat[0].new_empty(0 if theirs is None else theirs.shape) for theirs in flat[6:10]]
    return torch.empty_like(messages.value), *messages, *direction, *Slopes.empty(messages)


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
    if torch.is_grad_enabled() or needs_plain_torch() or needs[12]:
        return differentiate_plainly(lambda *flat: reference.expect(*_unflatten(flat)), flat, gradients, needs)
    scores, _, tags, weights, counts = _unflatten(flat)
    return count_gradients(flat[-1], scores, tags, weights, counts, gradients, needs)


def count_gradients(
    backend: str,
    scores: Scores,
    tags: Tensor | None,
    weights: Tensor | None,
    counts: Counts,
    gradients: Gradients,
    needs: Sequence[bool],
) -> Gradients:
    """Expected counts have a symmetric Jacobian, so their gradient is their slope along the incoming one."""
    emissions, table = gradients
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
    if torch.is_grad_enabled() or needs_plain_torch():
        other = slice(6, 6 if q[0] is None else 10)
        return differentiate_plainly(
            lambda *flat: reference.elbo(Scores(*flat[:6]), flat[other] or None)[:1], flat, [weights], needs
        )
    assert weights is not None
    found: list[Tensor | None] = [None] * 10
    if any(needs[:4]):
        given = *p, *messages, *(p[:4] if q[0] is None else outputs[6:10]), *outputs[10:], -weights
        found[:4] = _score_gradients(p, messages, needs, lambda counts: _expect_tangent(*given, counts, backend))
    if any(needs[6:10]):
        found[6:] = _score_gradients(p, messages, needs[6:], partial(expect, backend, p, messages, None, weights))
    return found


_SCORES = "Tensor emissions, Tensor transitions, Tensor start, Tensor end, Tensor? mask, Tensor? offsets"
_MESSAGES = "Tensor value, Tensor lattice, Tensor shift, Tensor previous, Tensor last"
_ALONG = "Tensor? along_emissions, Tensor? along_transitions, Tensor? along_start, Tensor? along_end"
_SLOPES = "Tensor slope_value, Tensor slope_lattice, Tensor slope_shift"

scan = Operator(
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
    fake=_fake_tangent_scan,
)
_expect_tangent = Operator(
    f"expect_tangent({_SCORES}, {_MESSAGES}, {_ALONG}, {_SLOPES}, Tensor? weights, str counts, str backend)"
    " -> (Tensor, Tensor)",
    run=_run_expect_tangent,
    fake=_fake_expect,
)
elbo = Operator(
    f"elbo({_SCORES}, {_ALONG}, bool both, str backend)"
    f" -> (Tensor bound, {_MESSAGES}, {_ALONG.replace('?', '')}, {_SLOPES})",
    run=_run_elbo,
    fake=_fake_elbo,
    backward=_elbo_backward,
    keep_outputs=True,
)
trace = Operator(
    f"trace({_SCORES}, {_MESSAGES}, Tensor? noise, str backend) -> Tensor",
    run=lambda *flat: chunks.trace(backends.load(flat[-1]), *_unflatten(flat)),
    fake=_fake_trace,
)
trace_best = Operator(
    f"trace_best({_SCORES}, {_MESSAGES}, int n, str backend) -> (Tensor, Tensor)",
    run=lambda *flat: backends.load(flat[-1]).trace_best(*_unflatten(flat)),
    fake=_fake_trace_best,
)
