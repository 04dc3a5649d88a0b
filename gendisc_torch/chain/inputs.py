"""Checking what users pass, and putting it in the form that the backends take."""

from typing import Any

import torch
from torch import Tensor

from gendisc_torch.chain.backends.interface import Scores
from gendisc_torch.chain.logspace import working_dtype
from gendisc_torch.chain.packed import Packed, values_of
from gendisc_torch.checks import as_integers, require, require_device, require_shape, require_tensor

LIMIT = 16_384
"""The most tags, and the most paths in ``topk``. A GPU program holds a vector of each in its registers."""

_DISTRIBUTED = torch.distributed.is_available()


def step_mask(x: Tensor | Packed, mask: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    """Return the boolean ``(batch, time)`` mask that ``mask`` or ``lengths`` describes, or None for neither."""
    if not isinstance(x, Packed):
        require_tensor(x, "the batch")
        if x.dim() < 2 or x.layout != torch.strided:
            raise ValueError(f"expected a dense (batch, time, ...) tensor or a Packed, got {x.layout} {tuple(x.shape)}")
    if mask is None and lengths is None:
        return None
    if isinstance(x, Packed):
        raise ValueError("a Packed batch has its own lengths, and takes neither mask nor lengths")
    if lengths is not None:
        if mask is not None:
            raise ValueError("expected mask or lengths, got both")
        lengths, time = as_integers(torch.as_tensor(lengths), "lengths"), x.shape[1]
        require_shape(lengths, "lengths", x.shape[:1])
        require((lengths >= 0) & (lengths <= time), lengths, "lengths", "a length lies between 0 and the padded length")
        return torch.arange(time, device=x.device) < lengths.to(x.device, non_blocking=x.is_cuda)[:, None]
    assert mask is not None
    require_shape(mask, "mask", x.shape[:2])
    require_device(mask, "mask", x.device)
    if mask.dtype == torch.bool:
        return mask.contiguous()
    kept = mask.bool()
    require(kept == mask, mask, "mask", "a mask holds 1 for a step and 0 for none; additive masks are not accepted")
    return kept.contiguous()


def aligned_values(x: Tensor | Packed, tags: Tensor | Packed) -> Tensor:
    """Return the values of ``tags``, having checked that they are packed as ``x`` is, and on its device."""
    if isinstance(tags, Packed):
        if not isinstance(x, Packed):
            raise ValueError("the tags are Packed but the inputs are padded: pack both, or neither")
        if tags.offsets is not x.offsets:
            require_shape(tags.lengths, "the lengths of the tags", (len(x),))
            require_device(tags.values, "tags", x.values.device)
            require(
                tags.lengths == x.lengths, tags.lengths, "the tags' lengths", "the inputs' lengths differ from that"
            )
    values = values_of(tags)
    require_tensor(values, "tags")
    require_device(values, "tags", values_of(x).device)
    return values


def step_tags(x: Tensor | Packed, tags: Tensor | Packed, num_tags: int | None = None) -> Tensor:
    """Return an int64 tag for each step of ``x``, or a boolean set for each, of width ``num_tags`` if that is known."""
    given = aligned_values(x, tags)
    steps = x.values.shape[:1] if isinstance(x, Packed) else x.shape[:2]
    if given.dtype == torch.bool:
        require_shape(given, "boolean tags", (*steps, given.shape[-1] if num_tags is None else num_tags))
        return given
    require_shape(given, "tags", steps)
    return as_integers(given, "tags").contiguous()


def make_scores(
    emissions: Tensor | Packed,
    transitions: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    mask: Tensor | None,
    lengths: Tensor | None,
) -> Scores:
    """Check the arguments of ``LinearChain``, and bring the scores to float32, or to float64 if one is."""
    values, offsets = (emissions.values, emissions.offsets) if isinstance(emissions, Packed) else (emissions, None)
    require_tensor(values, "emissions")
    if values.dim() != (3 if offsets is None else 2) or not 1 <= values.shape[-1] <= LIMIT:
        axes = "(batch, time, tags)" if offsets is None else "(steps, tags)"
        raise ValueError(f"expected emissions of shape {axes} with 1 to {LIMIT} tags, got {tuple(values.shape)}")
    if not values.is_floating_point():
        raise TypeError(f"expected emissions of a floating-point dtype, got {values.dtype}")
    batch, tags = values.shape[0] if offsets is None else offsets.shape[0] - 1, values.shape[-1]

    shapes: list[tuple[Any, ...]] = [(tags, tags), (batch, tags, tags)]
    if transitions.dim() != 2:
        moves = torch.sym_max(values.shape[-2] - 1, 0)
        shapes += [(batch if offsets is None else 1, moves, tags, tags), (1, moves, tags, tags)]
    require_shape(transitions, "transitions", *shapes)
    if start is None or end is None:
        zeros = values.new_zeros(tags)
        start, end = zeros if start is None else start, zeros if end is None else end
    require_shape(start, "start", (tags,), (batch, tags))
    require_shape(end, "end", (tags,), (batch, tags))
    for name, given in (("transitions", transitions), ("start", start), ("end", end)):
        require_device(given, name, values.device)

    scores = values, transitions, start, end
    dtype = working_dtype(values.dtype, transitions.dtype, start.dtype, end.dtype)
    values, transitions, start, end = [
        (score if score.dtype == dtype else score.to(dtype)).contiguous() for score in scores
    ]
    if _DISTRIBUTED and torch.distributed.is_initialized():  # DDP takes a parameter that is returned bare for unused
        values, transitions, start, end = [score.view_as(score) for score in (values, transitions, start, end)]
    return Scores(values, transitions, start, end, step_mask(emissions, mask, lengths), offsets)
