"""The HMM's statistics: counted from known states, or expected under the model (Baum-Welch)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gendisc_torch import matrices
from gendisc_torch.chain import LinearChain, Packed
from gendisc_torch.chain.inputs import aligned_values, step_mask
from gendisc_torch.chain.packed import first_steps, move_numbers, values_of
from gendisc_torch.checks import refuse, require_shape, require_weights
from gendisc_torch.emissions import Emission, Statistics
from gendisc_torch.emissions.estimates import Stage
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.fitting.guesses import Guess
from gendisc_torch.fitting.observations import Observations, observe
from gendisc_torch.kernels import BackendName
from gendisc_torch.matrices import ArrayLike, Shares
from gendisc_torch.models.generative import GenerativeModel
from gendisc_torch.models.tagger import Tagger, require_a_move, step_rows

_CONFIDENCE = 1e6  # the weight of a guessed table of transitions, which smoothing must not blur


class MarkovModel(GenerativeModel, Tagger):
    """The tables of an HMM, and the steps that fit them. ``HMM`` describes the arguments."""

    def __init__(
        self,
        emission: Emission,
        *,
        transition_alpha: float | None = None,
        allowed_starts: ArrayLike | None = None,
        allowed_transitions: ArrayLike | None = None,
        backend: BackendName | None = None,
    ) -> None:
        super().__init__(emission)
        states = emission.num_classes
        self.start = _table(allowed_starts, "allowed_starts", (states,), transition_alpha)
        self.transitions = _table(allowed_transitions, "allowed_transitions", (states,) * 2, transition_alpha)
        self.backend = backend
        self._join_emission()

    def tables(self) -> dict[str, Frequencies]:
        return {"start": self.start, "transitions": self.transitions}

    def observe(
        self,
        x: Tensor | Packed,
        tags: Tensor | Packed | None = None,
        *,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Observations:
        x, weights = self._steps(x), self._optional(sample_weight, "sample_weight")
        mask, rows = step_mask(x, self._optional(mask, "mask"), lengths), step_rows(x)
        labels = None if tags is None else aligned_values(x, self._steps(tags, "tags"))
        weights = None if weights is None else require_weights(weights, "sample_weight", (len(x),))[rows]
        data = observe(self.emission, values_of(x), rows.shape, labels, "tags", mask, weights)
        sizes = rows[data.kept].bincount(minlength=len(x)) if isinstance(x, Packed) else data.kept.sum(1)
        return data._replace(sequences=Packed(data.x, sizes))

    def count(self, data: Observations) -> Statistics:
        assert data.labels is not None and data.sequences is not None
        states, count, firsts = data.labels, self.emission.num_classes, first_steps(data.sequences)
        moves = move_numbers(states, firsts, count)
        statistics = {
            "start": Shares(states[firsts], _weights_at(data, firsts), count).totals(),
            "transitions": Shares(moves, data.weights, count**2).totals().view(count, count),
        }
        starts, transitions = self._allowed()
        if statistics["start"][~starts].any() or statistics["transitions"][~transitions].any():
            step = int((~transitions.flatten()[moves.clamp(min=0)].where(moves >= 0, starts[states])).nonzero()[0])
            move = "starting in" if moves[step] < 0 else f"moving from state {int(states[step - 1])} to"
            raise ValueError(f"tags{data.place(step)} is {int(states[step])}, but {move} that state is not allowed")
        return statistics | self._emitted(data)

    def count_guesses(self, data: Observations, guesses: Sequence[Guess]) -> Statistics:
        eye = torch.eye(self.emission.num_classes, dtype=torch.float64, device=data.x.device)
        moves = self._stacked([eye * (1 - 1 / guess.dwell) + 1 / (guess.dwell * len(eye)) for guess in guesses], 0)
        emitted = self._emitted(data, self._stacked([guess.weights for guess in guesses], 1))
        return {"start": torch.ones_like(moves[..., 0]), "transitions": _CONFIDENCE * moves, **emitted}

    def expect(self, data: Observations) -> tuple[Statistics, Tensor]:
        stack, count, weights = self._stack(), self.emission.num_classes, _sequence_weights(data)
        repeated = weights.repeat(stack[0]) if stack and weights is not None else weights
        evidence, marginals, moves, starts = self._posterior(data).expected_counts(repeated)
        evidence, posterior = evidence.view(*stack, -1), values_of(marginals).view(*stack, data.num_rows, count)
        self._require_possible(evidence, lambda row: f"sequence {row}")
        if stack:
            moves, starts = (counts.unflatten(0, (stack[0], -1)).sum(1) for counts in (moves, starts))
            posterior = posterior.transpose(0, 1)
        statistics = {"start": starts, "transitions": moves, **self._emitted(data, posterior)}
        return statistics, evidence.sum(-1) if weights is None else evidence @ weights

    def log_likelihood(self, data: Observations) -> Tensor:
        evidence, weights = self._posterior(data).log_partition().view(*self._stack(), -1), _sequence_weights(data)
        return evidence.sum(-1) if weights is None else evidence @ weights

    def update(self, statistics: Statistics, stage: Stage) -> None:
        require_a_move(statistics["transitions"])
        super().update(statistics, stage)

    def _posterior(self, data: Observations) -> LinearChain[Packed]:
        """Return the chain of each sequence, for one restart after another."""
        assert data.sequences is not None
        scores, start, transitions = self._scores(data), self.start(), self.transitions()
        if scores.dim() == 2:
            return LinearChain(data.sequences.with_values(scores), transitions, start=start, backend=self.backend)
        start, transitions = (table.repeat_interleave(len(data.sequences), 0) for table in (start, transitions))
        stacked = Packed(scores.transpose(0, 1).flatten(0, 1), data.sequences.lengths.repeat(scores.shape[1]))
        return LinearChain(stacked, transitions, start=start, backend=self.backend)

    def _allowed(self) -> tuple[Tensor, Tensor]:
        assert self.start.allowed is not None and self.transitions.allowed is not None
        return self.start.allowed, self.transitions.allowed

    def _runs_in_order(self) -> bool:
        return not self._allowed()[1].tril(-1).any()


def _table(allowed: ArrayLike | None, name: str, shape: tuple[int, ...], alpha: float | None) -> Frequencies:
    if allowed is None:
        return Frequencies(*shape, alpha=alpha, allowed=torch.ones(shape, dtype=torch.bool, device="cpu"))
    given = matrices.as_tensor(allowed, name=name).cpu()
    require_shape(given, name, shape)
    refuse((given != 0) & (given != 1), given, name, "it holds 1 for what is allowed and 0 for the rest")
    refuse(given.sum(-1) == 0, given.sum(-1), f"the number of {name}", "each distribution needs at least one")
    return Frequencies(*shape, alpha=alpha, allowed=given != 0)


def _weights_at(data: Observations, rows: Tensor) -> Tensor | None:
    return None if data.weights is None else data.weights[rows]


def _sequence_weights(data: Observations) -> Tensor | None:
    if data.weights is None or data.sequences is None:
        return None
    weights, lengths = data.weights[first_steps(data.sequences)], data.sequences.lengths
    return weights.new_zeros(len(lengths)).masked_scatter_(lengths > 0, weights)
