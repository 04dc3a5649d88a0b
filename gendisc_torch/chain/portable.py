"""Viterbi in operators that ONNX has. Its two loops become ``Scan`` nodes, so the length stays dynamic."""

from math import inf, nan

import torch
from torch import Tensor
from torch.nn.functional import pad

from gendisc_torch.chain.backends.interface import Scores
from gendisc_torch.chain.logspace import finite
from gendisc_torch.checks import IGNORE


def viterbi(scores: Scores) -> tuple[Tensor, Tensor]:
    """Return what ``LinearChain.viterbi`` does. Back-pointers are kept, and a masked step's point straight through."""
    from torch._higher_order_ops.scan import scan  # which loads the compiler

    if scores.offsets is not None:
        raise ValueError("a Packed batch cannot be exported to ONNX: pad it, and pass a mask")
    # Time goes first, after one masked step: a Scan cannot be empty.
    kept = pad(scores.kept().int(), (1, 0)).T
    emissions = pad(scores.emissions, (0, 0, 1, 0)).transpose(0, 1).where(kept[..., None] > 0, 0)
    is_first, kept = (kept.cumsum(0) == 1)[..., None], kept[..., None] > 0
    start, arriving = scores.start, scores.transitions.mT.contiguous()
    moves = [pad(arriving, (0, 0, 0, 0, 2, 0)).transpose(0, 1)] if scores.per_step else []
    tags = torch.arange(scores.num_tags, device=kept.device)

    def advance(belief: Tensor, step: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        emission, here, first, *own = step
        incoming, pointers = _best(belief[:, None] + (own[0] if own else arriving))
        incoming = start.where(first, incoming)
        shift = _best(incoming + emission)[0][:, None].where(here, 0)
        return ((emission - finite(shift)) + incoming).where(here, belief), [pointers.where(here, tags), shift]

    def retreat(tag: Tensor, pointers: Tensor) -> tuple[Tensor, Tensor]:
        return pointers.gather(1, tag), tag.clone()

    steps = [emissions, kept, is_first, *moves]
    belief, (pointers, shifts) = scan(advance, emissions.new_zeros(emissions.shape[1:]), steps)
    closing, last = _best(belief + scores.end)
    value = (shifts.double().sum((0, 2)) + closing).where(kept.int().sum((0, 2)) > 0, 0)
    value = value.where((~(emissions < inf)).int().sum((0, 2)) == 0, nan)
    path = scan(retreat, last[:, None].clone(), pointers.flip(0))[1].flip(0)
    return path.where(kept & (value > -inf)[:, None], IGNORE)[1:, :, 0].T, value.to(emissions.dtype)


def _best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum over the last axis, and the first place that has it."""
    place = scores.argmax(-1, keepdim=True)
    return scores.gather(-1, place)[..., 0], place[..., 0]
