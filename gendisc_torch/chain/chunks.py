"""Long rows, cut into chunks that run side by side.

A backend gives each row one serial scan, so a few long rows would leave the machine idle. Instead, ``transfer`` sums
each chunk's paths from each first tag to each last. Those sums are the moves of a far shorter chain, whose messages are
the ones that enter the chunks. The chunks are then scanned as rows of their own. That is exact, at about ``tags`` times
the work (Särkkä and García-Fernández, "Temporal Parallelization of Bayesian Smoothers", 2021, in blocks).
"""

from math import inf, nan

import torch
from torch import Tensor
from torch.nn.functional import pad

from gendisc_torch.chain.backends.interface import DROPPED, FIRST, Backend, Messages, Scores
from gendisc_torch.chain.logspace import log_ratio


def scan(backend: Backend, scores: Scores, tags: Tensor | None, both: bool, maximum: bool) -> Messages:
    """Do what ``backend.scan`` does."""
    if (count := backend.count_chunks(scores)) == 1:
        return backend.scan(scores, tags, both, maximum)
    if tags is not None:
        scores = scores._replace(mask=scores.kept(tags))
    chunks, (value, lattice, shift, previous, last) = _scan_chunks(backend, scores, count, both, maximum)
    if tags is not None:
        value = 0.0 - log_ratio(_path_score(backend, scores, count, tags), value)
    previous, last = _join(chunks, count, previous, last)
    shape = scores.emissions.shape
    return Messages(value, lattice.view(1 + both, *shape), shift.view(shape[:-1]), previous.view(shape[:-1]), last)


def trace(backend: Backend, scores: Scores, messages: Messages, noise: Tensor | None) -> Tensor:
    """Do what ``backend.trace`` does. Each chunk is walked once for each tag that could follow it."""
    if noise is not None or (count := backend.count_chunks(scores)) == 1:
        return backend.trace(scores, messages, noise)
    chunks, num_tags, steps = _cut(scores, count), scores.num_tags, scores.steps.numel()
    assert chunks.offsets is not None
    kept_before = pad((messages.previous != DROPPED).flatten().cumsum(0), (1, 0))
    firsts = torch.searchsorted(kept_before[1:], kept_before[chunks.offsets], right=True)  # kept, at or after each cut
    followed = firsts[1:] < chunks.offsets[count::count].repeat_interleave(count)
    moves = chunks.transitions[0, (firsts[1:] - 1).clamp(0, steps - 2)] if chunks.per_step else chunks.transitions
    ends = moves.where(followed[:, None, None], _for_chunks(scores.end, count, 1)[..., None]).permute(2, 0, 1)
    value = messages.value.repeat_interleave(count)
    paths = backend.trace(chunks, messages._replace(value=value), None, ends.contiguous())

    # leads[row, c, j] is the first tag from chunk c on, if j follows the chunk; after doubling, if j follows the row.
    leads = paths[:, firsts[:-1].clamp(max=steps - 1)].T.clamp(min=0)
    leads = leads.where((firsts[:-1] < chunks.offsets[1:])[:, None], torch.arange(num_tags, device=leads.device))
    leads = leads.reshape(-1, count, num_tags)
    for reach in (2**power for power in range((count - 1).bit_length())):
        leads[:, :-reach] = leads[:, :-reach].gather(2, leads[:, reach:])
    following = pad(leads[:, 1:, 0], (0, 1)).flatten()
    return paths.gather(0, following[chunks.owners][None]).view(1, *scores.steps)


def _scan_chunks(backend: Backend, scores: Scores, count: int, both: bool, maximum: bool) -> tuple[Scores, Messages]:
    """Return the chunks, and their messages with the values of the whole rows."""
    chunks = _cut(scores, count)
    outer = _scan_outer(backend, scores, chunks, both, maximum)
    start = (outer.filtered[::2] + outer.shift[::2, None]).to(chunks.emissions.dtype)
    end = outer.future[1::2].to(start.dtype).contiguous() if both else start
    return chunks, backend.scan(chunks._replace(start=start, end=end), None, both, maximum)._replace(value=outer.value)


def _scan_outer(backend: Backend, scores: Scores, chunks: Scores, both: bool, maximum: bool) -> Messages:
    """Scan the chain of the chunks' first and last tags, itself in chunks if it is long. Its links are not joined."""
    transitions, mask = backend.transfer(chunks, maximum)
    offsets = torch.arange(0, len(mask) + 1, len(mask) // scores.num_rows, device=mask.device)
    emissions = transitions.new_zeros(len(mask), scores.num_tags)
    outer = Scores(emissions, transitions[None, 1:], scores.start.double(), scores.end.double(), mask, offsets)
    if (count := backend.count_chunks(outer)) == 1:
        return backend.scan(outer, None, both, maximum)
    return _scan_chunks(backend, outer, count, both, maximum)[1]


def _cut(scores: Scores, count: int) -> Scores:
    """Return each row as ``count`` packed rows of nearly equal length. Their start and end scores are yet to be set."""
    emissions, transitions, start, end, mask, offsets = scores
    cuts = scores.num_rows * count + 1
    if offsets is None:
        length = emissions.shape[1]
        offsets = torch.arange(0, cuts * length, length, device=emissions.device) // count
        if scores.per_step:  # packed rows have a matrix for their first steps too
            transitions = transitions.expand(len(emissions), -1, -1, -1)
            transitions = pad(transitions, (0, 0, 0, 0, 1, 0)).flatten(0, 1)[None, 1:]
    else:
        offsets = pad(offsets.diff().repeat_interleave(count).cumsum(0) // count, (1, 0))
    if transitions.dim() == 3:
        transitions = _for_chunks(transitions, count, 2)
    return Scores(emissions.flatten(0, -2), transitions, start, end, None if mask is None else mask.flatten(), offsets)


def _for_chunks(scores: Tensor, count: int, dims: int) -> Tensor:
    """Repeat each row's scores for its chunks, unless they have only ``dims`` axes and so are shared."""
    return scores if scores.dim() == dims else scores.repeat_interleave(count, 0)


def _join(chunks: Scores, count: int, previous: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the chunks' ``previous`` and ``last`` into those of the whole rows."""
    assert chunks.offsets is not None
    begins, last, owners = chunks.offsets[:-1].view(-1, count), last.view(-1, count), chunks.owners
    begins = (begins - begins[:, :1]).int()
    latest = (begins + last).where(last >= 0, FIRST).cummax(1).values
    before = pad(latest[:, :-1], (1, 0), value=FIRST).flatten()
    previous = (previous + begins.flatten()[owners]).where(
        previous >= 0, before[owners].where(previous == FIRST, DROPPED)
    )
    return previous, latest[:, -1].contiguous()


def _path_score(backend: Backend, scores: Scores, count: int, tags: Tensor) -> Tensor:
    """Return the score of ``tags``, as the best of a chain that allows no others; NaN if one is out of range."""
    allowed = tags[..., None] == torch.arange(scores.num_tags, device=tags.device)
    others = torch.where((tags >= 0) & (tags < scores.num_tags), -inf, nan).to(scores.emissions.dtype)
    scores = scores._replace(emissions=scores.emissions.where(allowed, others[..., None]))
    return _scan_outer(backend, scores, _cut(scores, count), both=False, maximum=True).value
