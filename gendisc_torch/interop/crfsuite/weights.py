"""CRFsuite's model: weights for some pairs of an attribute or a label with a label, and no start, end or bias."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gendisc_torch import matrices
from gendisc_torch.chain import LinearChain, Packed
from gendisc_torch.chain.packed import first_steps, move_numbers
from gendisc_torch.fitting import FitReport, lbfgs
from gendisc_torch.fitting.design import Design
from gendisc_torch.fitting.linear_objective import LinearObjective
from gendisc_torch.matrices import Shares


class Selection(NamedTuple):
    """Which pairs get a weight: those seen, or all, unless they are seen less than ``min_freq``."""

    min_freq: float
    all_states: bool
    all_transitions: bool

    def keep(self, frequencies: Tensor, everything: bool) -> Tensor:
        return (frequencies >= self.min_freq) & ((frequencies > 0) | everything)


def device_for(steps: int) -> torch.device:
    """Return the GPU if there is one, and enough work to repay the trip."""
    return torch.device("cuda" if steps >= 2000 and torch.cuda.is_available() else "cpu")


def train(
    x: Any, tags: Packed, num_tags: int, selection: Selection, c1: float, c2: float, options: lbfgs.Options
) -> tuple[Tensor, Tensor, FitReport]:
    """Minimise the summed loss + c1 |w|_1 + c2 |w|^2. Return ``(attributes, tags)`` and ``(tags, tags)`` weights."""
    tags = tags.to(device := device_for(x.shape[0]))
    rows, gold = matrices.as_tensor(x, device), tags.values
    # CRFsuite sums the values themselves, and so loses a pair whose values are negative.
    states = matrices.totals(matrices.with_entries(rows, rows.values().abs()), Shares(gold, None, num_tags), x.shape[1])
    moves = move_numbers(gold, first_steps(tags), num_tags)
    moves = Shares(moves, None, num_tags**2).totals().view(num_tags, num_tags)
    no_bias = torch.empty(0, dtype=torch.bool, device=device)
    support = [selection.keep(states, selection.all_states), no_bias, selection.keep(moves, selection.all_transitions)]

    def loss(scores: Tensor, others: Sequence[Tensor]) -> Tensor:
        return LinearChain(tags.with_values(scores), others[0]).loss(tags, reduction="none").sum(dtype=torch.float64)

    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        design = Design(rows, num_tags, torch.ones_like(gold, dtype=torch.float64), center=False)
        start = [torch.zeros_like(part) for part in support]
        objective = LinearObjective(design, loss, start, 2 * c2, c1, support)
        (weight, _, transitions), report = objective.solve(options)
    return weight.T.cpu(), transitions.cpu(), report


def score(x: Sequence[Any], table: Tensor) -> Tensor:
    """Return each token's scores, from what ``to_rows`` gives. The table's first row, of zeros, is for column -1."""
    values, columns, offsets = map(torch.from_numpy, (x[0].astype(np.float64), x[1] + 1, x[2]))
    return embedding_bag(columns, table, offsets, mode="sum", per_sample_weights=values, include_last_offset=True)
