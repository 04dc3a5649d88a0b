"""The hidden Markov model: p(x, y) = p(y[0]) prod_t p(y[t] | y[t - 1]) prod_t p(x[t] | y[t])."""

from typing import Self

from torch import Tensor

from gendisc_torch.chain import LinearChain, Packed
from gendisc_torch.chain.packed import Steps, like, values_of
from gendisc_torch.checks import IGNORE
from gendisc_torch.emissions import Emission
from gendisc_torch.emissions.base import Statistics
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.kernels import BackendName
from gendisc_torch.models.generative import GenerativeModel
from gendisc_torch.models.tagger import Tagger, drop_steps, require_a_move, step_rows


class HMM(GenerativeModel, Tagger):
    """A Markov chain of states, and an emission that gives p(x[t] | state) (Rabiner, 1989).

    Args:
        emission: Takes ``(batch, time)`` symbols or ``(batch, time, features)``.
        transition_alpha: Added to every count of first states and of moves. None means 1.
        backend: "reference", "numba" or "triton". By default the device decides.
    """

    def __init__(
        self, emission: Emission, *, transition_alpha: float | None = None, backend: BackendName | None = None
    ) -> None:
        super().__init__(emission)
        states = emission.num_classes
        self.start = Frequencies(states, alpha=transition_alpha)
        self.transitions = Frequencies(states, states, alpha=transition_alpha)
        self.backend = backend

    def chain(self, x: Steps, mask: Tensor | None) -> LinearChain[Steps]:
        """Return the posterior over states; its log partition is log p(x)."""
        scores = self.emission(values_of(x))
        start, transitions = self.start(scores.dtype), self.transitions(scores.dtype)
        return LinearChain(like(x, scores), transitions, start=start, mask=mask, backend=self.backend)

    def log_prob(self, x: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
        """Return ``(batch,)`` log p(x)."""
        posterior: LinearChain[Tensor] = self(x, mask=mask, lengths=lengths)
        return posterior.log_partition()

    def log_joint(
        self, x: Steps, tags: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Return ``(batch,)`` log p(x, tags)."""
        x, tags, mask = drop_steps(x, tags, mask, lengths)
        posterior: LinearChain[Steps] = self(x, mask=mask)
        return posterior.score(tags)

    def fit(
        self, x: Steps, tags: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> Self:
        """Estimate the model by counting, from sequences ``x`` whose states ``tags`` are known."""
        self.update(self.statistics(x, tags, mask=mask, lengths=lengths))
        return self

    def statistics(
        self, x: Steps, tags: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> Statistics:
        x, tags, _ = drop_steps(x, tags, mask, lengths)
        emitted, count = self.emission.statistics(values_of(x), self._one_hot(tags, "tags")), self.emission.num_classes
        rows, states = step_rows(x)[tags != IGNORE], tags[tags != IGNORE]
        first = rows.diff(prepend=rows.new_full((1,), -1)) != 0
        moves = (states[:-1] * count + states[1:])[~first[1:]]
        return {
            "start": states[first].bincount(minlength=count).double(),
            "transitions": moves.bincount(minlength=count * count).view(count, count).double(),
            **emitted,
        }

    def update(self, statistics: Statistics) -> None:
        require_a_move(statistics["transitions"])
        self.emission.update(statistics)
        self.start.update(statistics["start"])
        self.transitions.update(statistics["transitions"])
