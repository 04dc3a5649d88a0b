"""Passes over a dense matrix. Each subtracts a class's own mean before it squares, so nothing cancels."""

import triton.language as tl

from gendisc_torch.kernels.triton_jit import Pointer, Size, kernel


@kernel
def normal_kernel(
    x: Pointer,
    panel: Pointer,
    scores: Pointer,
    num_rows: Size,
    width: Size,
    num_classes: Size,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill a block of ``scores``. The panel holds the mean in two parts, root / sqrt(2), and the peak log-density.

    Each lane keeps its own sum until the end, so the loop has no reduction. Programs that read the same rows are
    neighbours, which lets the cache serve all but the first.
    """
    tiles = tl.cdiv(num_classes, CLASSES)
    rows = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    classes = tl.program_id(0) % tiles * CLASSES + tl.arange(0, CLASSES)
    values = x + tl.minimum(rows, num_rows - 1)[:, None, None] * width
    entries, part = panel + tl.minimum(classes, num_classes - 1)[None, :, None] * width, num_classes * width
    sums = tl.zeros([ROWS, CLASSES, COLUMNS], x.dtype.element_ty)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, None, :]
        value = tl.load(values + columns, columns < width, float("nan"))
        entry = entries + tl.minimum(columns, width - 1)
        poisoned = value + value * 0  # an infinite value becomes NaN, but still counts as observed
        distance = (poisoned - tl.load(entry)) * tl.load(entry + 2 * part) - tl.load(entry + part)
        sums = tl.where(value == value, sums + (tl.load(entry + 3 * part) - distance * distance), sums)
    inside = (rows < num_rows)[:, None] & (classes < num_classes)[None, :]
    tl.store(scores + rows[:, None] * num_classes + classes[None, :], tl.sum(sums, 2), inside)


@kernel
def moments_kernel(
    x: Pointer,
    order: Pointer,
    bounds: Pointer,
    weights: Pointer,
    centers: Pointer,
    sums: Pointer,
    num_rows: Size,
    width: Size,
    num_classes: Size,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill one partial sum for a class and a tile of columns. Axis 1 shares out the rows, so there are no atomics.

    With hard labels, class k's rows are ``order[bounds[k]:bounds[k + 1]]``. With soft ones ``order`` is None.
    """
    k, split = (tl.program_id(0) % num_classes).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) // num_classes * COLUMNS + tl.arange(0, COLUMNS)
    center = tl.load(centers + k * width + columns, columns < width, 0.0)
    if order is None:
        begin, stop = k * 0, tl.cast(num_rows, tl.int64)
    else:
        begin, stop = tl.load(bounds + k), tl.load(bounds + k + 1)
    count = tl.zeros([ROWS, COLUMNS], tl.float64)
    total, squares = tl.zeros_like(count), tl.zeros_like(count)
    for first in range(begin + split * ROWS, stop, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)
        inside = rows < stop
        if order is not None:
            rows = tl.load(order + rows, inside, 0)
        if weights is None:
            weight = inside.to(tl.float64)
        else:
            weight = tl.load(weights + (rows * num_classes + k if order is None else rows), inside, 0.0)
        used = (weight != 0)[:, None] & (columns < width)[None, :]
        value = tl.load(x + rows[:, None] * width + columns[None, :], used, float("nan"))
        share = tl.where(value == value, weight[:, None], 0.0)
        offset = tl.where(value == value, value.to(tl.float64) - center[None, :], 0.0)
        count, total, squares = count + share, total + share * offset, squares + share * offset * offset
    place, part = sums + (split * 3 * num_classes + k) * width + columns, num_classes * width
    tl.store(place, tl.sum(count, 0), columns < width)
    tl.store(place + part, tl.sum(total, 0), columns < width)
    tl.store(place + 2 * part, tl.sum(squares, 0), columns < width)
