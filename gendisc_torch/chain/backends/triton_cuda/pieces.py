"""What the kernels share. In all of them ``mask``, ``offsets``, ``tags``, ``weights`` and ``noise`` may be None."""

import triton
import triton.language as tl

from gendisc_torch import checks
from gendisc_torch.chain.backends import interface
from gendisc_torch.kernels.log_blocks import INF
from gendisc_torch.kernels.triton_jit import Block, Pointer, Size

IGNORE = tl.constexpr(checks.IGNORE)
FIRST = tl.constexpr(interface.FIRST)
DROPPED = tl.constexpr(interface.DROPPED)
BY_OFFSET = tl.constexpr(interface.BY_OFFSET)
CEILING = tl.constexpr(interface.CEILING)


@triton.jit
def extent(offsets: Pointer, row: Block, width: Size) -> tuple[Block, Block]:
    """Return a row's first step, as int64, and its length."""
    if offsets is None:
        first, length = row * width, width
    else:
        first = tl.load(offsets + row)
        length = (tl.load(offsets + row + 1) - first).to(tl.int32)
    return first, length


@triton.jit
def num_steps(offsets: Pointer, num_rows: Size, width: Size) -> Block:
    """Return the steps in all rows, as int64."""
    return tl.cast(num_rows, tl.int64) * width if offsets is None else tl.load(offsets + num_rows)


@triton.jit
def first_matrix(row: Block, first: Block, matrices_per_row: Size, num_tags: Size) -> Block:
    """Return where the transitions of a row begin, given its first step."""
    return tl.where(matrices_per_row == BY_OFFSET, first, row * matrices_per_row) * num_tags * num_tags


@triton.jit
def matrix_into(transitions: Pointer, time: Block, num_tags: Size, PER_STEP: tl.constexpr) -> Pointer:
    """Return the address or index of the transitions that lead into a step, given that of the first of its row."""
    if PER_STEP:
        transitions += tl.cast(time - 1, tl.int64) * num_tags * num_tags
    return transitions


@triton.jit
def load_step(array: Pointer, step: Block, exists: Block, lanes: Block, num_tags: Size) -> Block:
    """Return one step's scores, and -inf in the lanes past the last tag or if the step does not exist."""
    return tl.load(array + step * num_tags + lanes, lanes < tl.where(exists, num_tags, 0), -INF)


@triton.jit
def load_tile(transitions: Pointer, sources: Block, targets: Block, num_tags: Size) -> Block:
    inside = (sources < num_tags)[:, None] & (targets < num_tags)[None, :]
    return tl.load(transitions + sources[:, None] * num_tags + targets[None, :], inside, -INF)


@triton.jit
def pick(values: Block, indices: Block, index: Block) -> Block:
    """Return the one of ``values`` at which ``indices`` equals ``index``, along the first axis."""
    return tl.sum(tl.where(indices == index, values, 0), 0)
