"""The CUDA backend: one kernel between the two matrix products, in place of a dozen passes over the scores."""

import triton.language as tl
from torch import Tensor

from gendisc_torch.kernels.triton_jit import Pointer, Size, kernel, launch, power_of_two

MOST_CLASSES = 2048  # a program holds whole rows
_PROGRAMS = 2048


def softmax_errors(scores: Tensor, bias: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, count = scores.shape
    classes = max(2, power_of_two(count))
    block = max(1, 512 // classes)
    sums = weights.new_empty(min(_PROGRAMS, -(-rows // block)), count + 1)
    launch(errors_kernel, (len(sums),), scores, bias, labels, weights, sums, rows, count, ROWS=block, CLASSES=classes)
    sums = sums.sum(0)
    return sums[-1], scores, sums[:-1]


@kernel
def errors_kernel(
    scores: Pointer,
    bias: Pointer,
    labels: Pointer,
    weights: Pointer,
    sums: Pointer,
    num_rows: Size,
    num_scores: Size,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Turn ``scores`` into weight * (softmax - indicator). Store this program's sums of those, and then of the loss."""
    classes = tl.arange(0, CLASSES)
    columns = classes - (num_scores == 1).to(tl.int32)  # of two classes, the first has no score of its own
    scored = (columns >= 0) & (columns < num_scores)
    biases = tl.where(columns < num_scores, tl.load(bias + columns, scored, 0.0), float("-inf"))
    totals, losses = tl.zeros([ROWS, CLASSES], tl.float64), tl.zeros([ROWS], tl.float64)
    for block in range(tl.program_id(0), tl.cdiv(num_rows, ROWS), tl.num_programs(0)):
        rows = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)
        places, inside = scores + rows[:, None] * num_scores + columns[None, :], rows < num_rows
        weight = tl.load(weights + rows, inside, 0.0)
        gold = classes[None, :] == tl.maximum(tl.load(labels + rows, inside, 0), 0)[:, None]
        logits = tl.load(places, inside[:, None] & scored[None, :], 0.0) + biases[None, :]
        logits -= tl.max(logits, 1)[:, None]
        masses = tl.exp(logits)
        others, logit = tl.sum(tl.where(gold, 0.0, masses), 1), tl.sum(tl.where(gold, logits, 0.0), 1)
        mass = others + tl.exp(logit)
        rounded_off = others - (mass - tl.exp(logit))  # which is most of a small loss
        losses += weight * (tl.log(mass) + rounded_off / mass - logit)
        errors = tl.where(gold, -others[:, None], masses) * (weight.to(mass.dtype) / mass)[:, None]
        tl.store(places, errors, inside[:, None] & scored[None, :])
        totals += errors
    own = sums + tl.program_id(0) * (num_scores + 1)
    tl.store(own + columns, tl.sum(totals, 0), scored)
    tl.store(own + num_scores, tl.sum(losses, 0))
