"""The definition of every chain operation, in plain torch.

It is the oracle for the compiled backends, runs on any device, and is differentiable to any order.
The recursions are those of Sutton and McCallum, "An Introduction to Conditional Random Fields", 4.1.
"""

from collections.abc import Callable, Sequence
from math import inf, nan

import torch
from torch import Tensor
from torch.nn.functional import pad

from gendisc_torch.chain.backends.interface import CEILING, DROPPED, FIRST, Counts, Messages, Scores
from gendisc_torch.chain.logspace import cap, finite, log_normalize, log_ratio, logsumexp, widen
from gendisc_torch.chain.packed import Packed
from gendisc_torch.checks import IGNORE


def scan(scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    """Run alpha[t, j] = emission[t, j] + logsumexp_i(alpha[t - 1, i] + transition[i, j]), and its reverse."""
    reduce = torch.amax if maximum else logsumexp
    kept = _grid(scores, scores.kept(tags), False)
    emissions = _grid(scores, scores.emissions).where(kept[..., None], 0)
    previous, last = links(kept)
    moves = _moves(scores, previous)

    _, filtered, shift = _sweep(emissions, previous, moves, scores.start, reduce)
    closing = reduce(filtered[:, -1] + scores.end, -1).where(last >= 0, 0)
    value = widen(shift).sum(1) + closing
    value = value * torch.ones_like(value).where(value < inf, nan)  # a product, so that the gradient is NaN too
    if tags is not None:
        value = -log_ratio(path_scores(scores, tags[None])[0], value)
    value = value.where(~value.isinf(), value.detach())

    lattice = [filtered]
    if both:
        following, _ = links(kept.flip(1))
        if scores.per_step:  # a move is scored at its later step, which the reversed chain has just left
            moves = moves.flip(1).take_along_dim(following.clamp(min=0)[..., None, None], 1)
        lattice.append(_sweep(emissions.flip(1), following, moves.mT, scores.end, reduce)[0].flip(1))
    *lattice, shift, previous = (_steps(scores, part) for part in (*lattice, finite(shift), previous.int()))
    return Messages(value, torch.stack(lattice), shift, previous, last.int())


def expect(
    scores: Scores, messages: Messages, tags: Tensor | None, weights: Tensor | None, counts: Counts
) -> tuple[Tensor, Tensor]:
    """Return p(y[t] = j), proportional to alpha[t, j] beta[t, j], and the pair marginals summed over time."""
    previous = _grid(scores, messages.previous, DROPPED)
    kept = (previous != DROPPED)[..., None]
    marginals = log_normalize(_grid(scores, messages.filtered + messages.future).where(kept, -inf)).exp()
    if tags is not None:
        marginals = (
            marginals - (_grid(scores, tags)[..., None] == torch.arange(scores.num_tags, device=tags.device)).int()
        )
    marginals = _steps(scores, (marginals * _row_weights(messages, weights)[:, None, None]).where(kept, 0))
    if counts == "none":
        return marginals, marginals.new_empty(0)
    moves = _pair_marginals(scores, messages, tags, weights)
    if counts == "step":
        return marginals, moves
    if scores.offsets is None:
        moves = moves.sum(1)
    else:
        moves = moves.new_zeros(scores.num_rows, *moves.shape[2:]).index_add(0, scores.owners[1:], moves[0])
    table = torch.cat([moves, torch.stack(boundaries(scores, messages, marginals), 1)], 1)
    return marginals, table if counts == "row" else table.sum(0)


def _pair_marginals(scores: Scores, messages: Messages, tags: Tensor | None, weights: Tensor | None) -> Tensor:
    """Return ``(batch, time - 1, tags, tags)`` expected less observed moves into each step but the first.

    Packed rows are taken as one, ``(1, steps - 1, tags, tags)``, with zeros where one ends and the next begins.
    p(y[t - 1] = i, y[t] = j) is proportional to alpha[t - 1, i] transition[i, j] emission[t, j] beta[t, j].
    """
    previous, weights, moves = messages.previous.long(), _row_weights(messages, weights)[:, None], scores.transitions
    filtered, future, emissions = messages.filtered, messages.future, scores.emissions - messages.shift[..., None]
    if scores.offsets is not None:
        rows = scores.owners
        previous = (previous + scores.offsets[rows]).where(previous >= 0, FIRST)[None]
        weights = weights[rows[1:], 0][None]
        filtered = filtered[None]
        future = future[None]
        emissions = emissions[None]
        tags = None if tags is None else tags[None]
        moves = moves[rows[1:]][None] if moves.dim() == 3 else moves
    moved, before, future = (previous[:, 1:] >= 0)[..., None], previous[:, 1:].clamp(min=0), future[:, 1:]
    normalizer = finite(logsumexp((filtered[:, 1:] + future).where(moved, 0), -1))[..., None]
    source = filtered.gather(1, before[..., None].expand(-1, -1, scores.num_tags))
    target = emissions[:, 1:] + (future - normalizer)
    moves = moves[:, None] if moves.dim() == 3 else moves
    pairs = (source[..., None] + moves).add_(target[:, :, None]).masked_fill_(~moved[..., None], 0).exp_()
    weights = weights[..., None].where(moved, 0)
    pairs = pairs.flatten(2) * weights
    if tags is not None:
        tags = tags.clamp(0, scores.num_tags - 1)
        pairs.scatter_add_(2, (tags.gather(1, before) * scores.num_tags + tags[:, 1:])[..., None], -weights)
    return torch.unflatten(pairs, 2, (scores.num_tags, scores.num_tags))


def elbo(p: Scores, q: Sequence[Tensor] | None) -> tuple[Tensor, Tensor]:
    """Return H(p) + E_p[q's score], which is 0 if p has no possible path, and p's log partition. No ``q`` scores 0.

    H(p) = log Z - E_p[p's score] is a small difference of two large sums, so this works in float64.
    """
    p = p.rescored(map(widen, p[:4]))
    messages = scan(p, None, both=True, maximum=False)
    marginals, pairs = expect(p, messages, None, None, "step")
    probabilities = marginals, pairs, *boundaries(p, messages, marginals)

    def expected(scores: Sequence[Tensor]) -> Tensor:
        emitted, moved, started, ended = map(_weigh, probabilities, p.rescored(scores).by_step()[:4])
        moved = pad(moved.sum((2, 3)), (1, 0))[:, : p.steps[-1]].reshape(p.steps)
        return _grid(p, emitted.sum(-1) + moved).sum(1) + (started + ended).sum(1)

    value = finite(messages.value) - expected(p[:4])
    if q is not None:
        differences = [(mine - theirs).detach() for mine, theirs in zip(p[:4], q, strict=True)]
        banned = allows_a_banned_path(scan, p, differences) & ~value.isnan()
        value = (value + expected(q)).masked_fill(banned, -inf)
    return value, messages.value


def allows_a_banned_path(scan: Callable[..., Messages], p: Scores, differences: Sequence[Tensor]) -> Tensor:
    """Return whether p allows a path that q bans, however improbable. With a prize for a ban in p - q, it wins."""
    prize = torch.finfo(p.emissions.dtype).max / 1e4
    return (
        scan(p.rescored(part.nan_to_num(-inf, prize, -inf) for part in differences), None, False, True).value
        > prize / 2
    )


def filtered_marginals(scores: Scores, messages: Messages) -> Tensor:
    """Return p(y[t] = j) given the scores up to step t: alpha, normalised."""
    kept = messages.previous != DROPPED
    mass = messages.filtered.where(kept[..., None], -inf).exp()
    total, sound = mass.sum(-1), ~messages.value.isnan()
    sound = sound[:, None] if scores.offsets is None else sound[scores.owners]
    return mass / total.where(total != 0, 1).where(sound | ~kept, nan)[..., None]


def last_beliefs(scores: Scores, messages: Messages) -> Tensor:
    """Return each row's normalised log alpha at its last kept step, and -inf if it has none."""
    rows, time = torch.arange(scores.num_rows, device=messages.last.device), messages.last.long()
    steps = pad(messages.filtered.reshape(-1, scores.num_tags), (0, 0, 1, 0), value=-inf)
    firsts = rows * scores.steps[1] if scores.offsets is None else scores.offsets[:-1]
    return log_normalize(steps[(firsts + time + 1).where(time >= 0, 0)].where(~messages.value.isnan()[:, None], nan))


def boundaries(scores: Scores, messages: Messages, marginals: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's ``marginals`` at its first and at its last kept step, ``(batch, tags)`` each."""
    if scores.offsets is not None:
        rows, empty = scores.owners, marginals.new_zeros(scores.num_rows, scores.num_tags)
        is_last = (
            torch.arange(len(rows), device=rows.device)
            == (scores.offsets[:-1] + messages.last).where(messages.last >= 0, -1)[rows]
        )
        first, last = (
            empty.index_add(0, rows, marginals.where(own[:, None], 0)) for own in (messages.previous == FIRST, is_last)
        )
        return first, last
    previous = messages.previous
    is_last = torch.arange(previous.shape[1], device=previous.device) == messages.last[:, None]
    return marginals.where((previous == FIRST)[..., None], 0).sum(1), marginals.where(is_last[..., None], 0).sum(1)


def path_scores(scores: Scores, paths: Tensor) -> Tensor:
    """Return the ``(n, batch)`` float64 scores of ``(n, *steps)`` paths, NaN where a tag is out of range."""
    paths = _grid(scores, paths.where(scores.kept(), IGNORE).movedim(0, -1), IGNORE).movedim(-1, 0)
    kept = paths != IGNORE
    previous, last = links(kept)
    batch, length = paths.shape[1:]
    row, time = torch.arange(batch, device=paths.device)[:, None], torch.arange(length, device=paths.device)
    tags = paths.clamp(0, scores.num_tags - 1)
    before = tags.gather(-1, previous.clamp(min=0))
    moves = _moves(scores)
    terms = [
        (_grid(scores, scores.emissions)[row, time, tags].where(tags == paths, nan), kept),
        (moves[row % max(moves.shape[0], 1), time % moves.shape[1], before, tags], previous >= 0),
        (scores.start.expand(batch, -1)[row, tags], previous == FIRST),
        (scores.end.expand(batch, -1)[row, tags], time == last[..., None]),
    ]
    return torch.stack([widen(term).where(used, 0).sum(-1) for term, used in terms]).sum(0)


def trace(scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    """Choose y[t] from alpha[t, :] + transition[:, y[t + 1]]: its argmax, or a draw from its softmax."""
    filtered, kept, moves = _walk(scores, messages)
    uniforms = None if noise is None else _grid(scores, noise.movedim(0, -1))
    onward = scores.end.expand(len(filtered), -1)[:, None]
    path = []
    for time in reversed(range(kept.shape[1])):
        choices = filtered[:, time, None] + onward
        if uniforms is None:
            tags = choices.argmax(-1)
        else:  # the last possible tag that the cumulative distribution reaches
            mass = (choices - choices.amax(-1, keepdim=True)).exp()
            reached = (mass > 0) & (mass.cumsum(-1) - mass <= uniforms[:, time, :, None] * mass.sum(-1, keepdim=True))
            tags = (reached * torch.arange(scores.num_tags, device=mass.device)).amax(-1)
        onward = moves[time].mT.take_along_dim(tags[..., None], 1).where(kept[:, time, None, None], onward)
        path.append(tags.where(kept[:, time, None], IGNORE))
    return _steps(scores, torch.stack(path[::-1], 1)).movedim(-1, 0).contiguous()


def trace_best(scores: Scores, messages: Messages, n: int) -> tuple[Tensor, Tensor]:
    """Search backwards with a beam of ``n`` suffixes. It is exact, as alpha gives each one's best completion.

    The beam is held in the order of its tags, last tag first, so that a stable sort breaks ties by the rule.
    """
    filtered, kept, moves = _walk(scores, messages)
    slots = torch.arange(n, device=kept.device)
    regret = torch.zeros_like(messages.value)[:, None].where(slots == 0, inf)
    onward = scores.end.expand(len(filtered), -1)[:, None]
    history = []
    for time in reversed(range(kept.shape[1])):
        here = kept[:, time, None]
        choices = filtered[:, time, None] + onward
        lost = (choices.amax(-1, keepdim=True) - choices).where(choices > -inf, inf)
        regrets = (regret[..., None] + lost).flatten(1)
        chosen = regrets.argsort(dim=1, stable=True)[:, :n].sort(1).values
        parents, tags = chosen // scores.num_tags, chosen % scores.num_tags
        regret = regrets.gather(1, chosen).where(here, regret)
        onward = moves[time].mT.take_along_dim(tags[..., None], 1).where(here[..., None], onward)
        history.append((parents.where(here, slots), tags.where(here, IGNORE)))
    regret, slot = regret.sort(dim=1, stable=True)
    path = []
    for parents, tags in reversed(history):
        path.append(tags.gather(1, slot).where(regret < inf, IGNORE))
        slot = parents.gather(1, slot)
    return _steps(scores, torch.stack(path, 1)).movedim(-1, 0).contiguous(), regret.T.contiguous()


def _sweep(
    emissions: Tensor, previous: Tensor, moves: Tensor, start: Tensor, reduce: Callable[[Tensor, int], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the message into each step, the belief after it, and the shift that renormalised the belief."""
    belief = emissions.new_zeros(emissions.shape[0], emissions.shape[2])
    steps = []
    for emission, before, move in zip(emissions.unbind(1), previous.unbind(1), _by_time(moves, previous), strict=True):
        kept = before != DROPPED
        incoming = reduce(belief[..., None] + move, 1).where((before >= 0)[:, None], start)
        shift = (incoming + emission).detach().amax(-1).where(kept, 0)
        belief = cap((emission - finite(shift)[:, None]) + incoming, CEILING).where(kept[:, None], belief)
        steps.append((incoming, belief, shift))
    incomings, beliefs, shifts = zip(*steps, strict=True)
    return torch.stack(incomings, 1), torch.stack(beliefs, 1), torch.stack(shifts, 1)


def _walk(scores: Scores, messages: Messages) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """Return alpha, the steps that get a tag, and the transitions into each step."""
    previous = _grid(scores, messages.previous, DROPPED)
    kept = (previous != DROPPED) & messages.value.isfinite()[:, None]
    return _grid(scores, messages.filtered), kept, _by_time(_moves(scores), previous)


def links(kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``Messages.previous`` and ``Messages.last`` for a mask with time as its last axis."""
    latest = torch.arange(kept.shape[-1], device=kept.device).where(kept, FIRST).cummax(-1).values
    return pad(latest[..., :-1], (1, 0), value=FIRST).where(kept, DROPPED), latest[..., -1]


def _moves(scores: Scores, previous: Tensor | None = None) -> Tensor:
    """Return the ``(batch or 1, time or 1, tags, tags)`` transitions into each step, cleared where unused."""
    if not scores.per_step:
        return scores.transitions.reshape(-1, 1, scores.num_tags, scores.num_tags)
    moves = pad(scores.transitions, (0, 0, 0, 0, 1, 0))
    if scores.offsets is not None:
        moves = _grid(scores, moves[0, : scores.steps[0]])
    return moves if previous is None else moves.where((previous >= 0)[..., None, None], 0)


def _by_time(moves: Tensor, previous: Tensor) -> Sequence[Tensor]:
    return moves.unbind(1) if moves.shape[1] > 1 else [moves[:, 0]] * previous.shape[1]


def _weigh(probabilities: Tensor, scores: Tensor) -> Tensor:
    """Return ``probabilities * scores``, in which a ban, or a score of probability 0, counts for nothing."""
    return probabilities * finite(scores.where(probabilities != 0, 0))


def _row_weights(messages: Messages, weights: Tensor | None) -> Tensor:
    """Return each row's weight: 0 where it is impossible, NaN where its value is."""
    value = messages.value.detach()
    weights = torch.ones_like(value) if weights is None else weights
    return weights.where(~value.isinf(), 0).where(~value.isnan(), nan).to(messages.lattice.dtype)


def _grid(scores: Scores, values: Tensor, fill: float = 0) -> Tensor:
    """Lay per-step values out as ``(batch, time, ...)``, with a time of at least 1."""
    if scores.offsets is not None:
        values = Packed(values, scores.offsets.diff()).padded(fill)
    if values.shape[1] == 0:
        values = torch.cat([values, values.new_full((values.shape[0], 1, *values.shape[2:]), fill)], 1)
    return values


def _steps(scores: Scores, grid: Tensor) -> Tensor:
    """Undo :func:`_grid`."""
    if scores.offsets is None:
        return grid[:, : scores.steps[1]]
    return grid[torch.arange(grid.shape[1], device=grid.device) < scores.offsets.diff()[:, None]]
