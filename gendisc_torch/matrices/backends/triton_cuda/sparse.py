"""Passes over a CSR matrix. A program walks ``ROWS`` rows side by side, ``ENTRIES`` entries of each at a time."""

import triton
import triton.language as tl

from gendisc_torch.kernels.triton_jit import Block, Pointer, Size, kernel


@triton.jit
def _extents(offsets: Pointer, num_rows: Size, ROWS: tl.constexpr) -> tuple[Block, Block, Block]:
    """Return this program's rows, the first entry of each, and its number of entries."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    firsts = tl.load(offsets + rows, rows < num_rows, 0)
    return rows, firsts, (tl.load(offsets + rows + 1, rows < num_rows, 0) - firsts).to(tl.int32)


@triton.jit
def _entries(
    columns: Pointer, values: Pointer, firsts: Block, lengths: Block, done: Block, width: Size, ENTRIES: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Return the next ``(rows, entries, 1)`` columns and values, and which of them add anything."""
    steps = done + tl.arange(0, ENTRIES)[None, :, None]
    inside, entries = steps < lengths[:, None, None], firsts[:, None, None] + steps
    column, value = tl.load(columns + entries, inside, 0), tl.load(values + entries, inside, 0)
    return column.to(tl.int64), value, ((value > 0) | (value < 0)) & (column >= 0) & (column < width)


@kernel
def product_kernel(
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    table: Pointer,
    scores: Pointer,
    num_rows: Size,
    width: Size,
    num_classes: Size,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    rows, firsts, lengths = _extents(offsets, num_rows, ROWS)
    classes = tl.program_id(1) * CLASSES + tl.arange(0, CLASSES)
    sums = tl.zeros([ROWS, ENTRIES, CLASSES], table.dtype.element_ty)
    for done in range(0, tl.max(lengths, 0), ENTRIES):
        column, value, counts = _entries(columns, values, firsts, lengths, done, width, ENTRIES)
        used = counts & (classes < num_classes)[None, None, :]
        picked = tl.load(table + column * num_classes + classes[None, None, :], used, 0.0)
        sums += picked * tl.where(counts, value, 0).to(sums.dtype)
    inside = (rows < num_rows)[:, None] & (classes < num_classes)[None, :]
    tl.store(scores + rows[:, None] * num_classes + classes[None, :], tl.sum(sums, 1), inside)


@kernel
def totals_kernel(
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    labels: Pointer,
    weights: Pointer,
    sums: Pointer,
    num_rows: Size,
    width: Size,
    num_classes: Size,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Add to the ``(width, classes)`` float64 ``sums``. With soft labels ``labels`` is None."""
    rows, firsts, lengths = _extents(offsets, num_rows, ROWS)
    rows = rows[:, None, None]
    if labels is None:
        classes = tl.program_id(1) * CLASSES + tl.arange(0, CLASSES)[None, None, :]
        shares = tl.load(weights + rows * num_classes + classes, (rows < num_rows) & (classes < num_classes), 0.0)
    else:
        classes = tl.load(labels + rows, rows < num_rows, -1)
        shares = (classes >= 0).to(tl.float64) if weights is None else tl.load(weights + rows, classes >= 0, 0.0)
    for done in range(0, tl.max(lengths, 0), ENTRIES):
        column, value, counts = _entries(columns, values, firsts, lengths, done, width, ENTRIES)
        terms = shares * value.to(tl.float64)
        tl.atomic_add(sums + column * num_classes + classes, terms, counts & (shares != 0), sem="relaxed")
