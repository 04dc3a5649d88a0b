"""The hidden Markov model: p(x, y) = p(y[0]) prod_t p(y[t] | y[t - 1]) prod_t p(x[t] | y[t])."""

from math import inf
from typing import Any, Generic, NamedTuple, Self

from torch import Generator, Tensor

from gendisc_torch import matrices
from gendisc_torch.chain import LinearChain, Packed, TagConstraints
from gendisc_torch.chain.logspace import finite, logsumexp, working_dtype
from gendisc_torch.chain.packed import Steps, like, values_of
from gendisc_torch.checks import as_dtype, require_shape
from gendisc_torch.emissions import Emission
from gendisc_torch.fitting import em
from gendisc_torch.matrices import ArrayLike
from gendisc_torch.models.baum_welch import MarkovModel
from gendisc_torch.models.linear_crf import LinearCRF


class Filtered(NamedTuple, Generic[Steps]):
    """What :meth:`HMM.filter` found."""

    probabilities: Steps  # (batch, time, states) p(y[t] | x up to t)
    log_prob: Tensor  # (batch,) log p(these steps | the earlier ones)
    state: Tensor  # (batch, states) log p(the next step's state | all steps so far), from which to go on


class HMM(MarkovModel):
    """A Markov chain of states, and an emission that gives p(x[t] | state) (Rabiner, 1989).

    Args:
        emission: Takes ``(batch, time)`` symbols or ``(batch, time, features)``.
        transition_alpha: Added to every count of first states and of moves. None means 1, and 0 in a fit without tags.
        allowed_starts: ``(states,)``, false where a sequence cannot start.
        allowed_transitions: ``(states, states)``, false where j cannot follow i. Fitting and training keep these zeros.
        backend: "reference", "numba" or "triton". By default the device decides.
    """

    @classmethod
    def from_probabilities(cls, emission: Emission, start: ArrayLike, transitions: ArrayLike, **options: Any) -> Self:
        """Build one from ``(states,)`` and ``(states, states)`` probabilities, whose zeros are structural."""
        start = matrices.as_tensor(start, name="start")
        transitions = matrices.as_tensor(transitions, name="transitions")
        require_shape(start, "start", (emission.num_classes,))
        require_shape(transitions, "transitions", (emission.num_classes,) * 2)
        model = cls(emission, allowed_starts=start != 0, allowed_transitions=transitions != 0, **options)
        model.start.give_probabilities(start, "start probabilities")
        model.transitions.give_probabilities(transitions, "transition probabilities")
        return model

    @property
    def start_probabilities(self) -> Tensor:
        """``(states,)`` p(y[0])."""
        probabilities: Tensor = self.start().exp()
        return probabilities

    @property
    def transition_probabilities(self) -> Tensor:
        """``(states, states)`` p(y[t] = j | y[t - 1] = i)."""
        probabilities: Tensor = self.transitions().exp()
        return probabilities

    def chain(self, x: Steps, mask: Tensor | None, state: Tensor | None = None) -> LinearChain[Steps]:
        """Return the posterior over states; its log partition is log p(x)."""
        start, scores = self.start() if state is None else state, self.emission(values_of(x))
        dtype = working_dtype(scores.dtype)
        return LinearChain(
            like(x, scores),
            as_dtype(self.transitions(), dtype),
            start=as_dtype(start, dtype),
            mask=mask,
            backend=self.backend,
        )

    def log_prob(self, x: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
        """Return ``(batch,)`` log p(x)."""
        posterior: LinearChain[Tensor] = self(x, mask=mask, lengths=lengths)
        return posterior.log_partition()

    def log_joint(
        self, x: Steps, tags: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Return ``(batch,)`` log p(x, tags)."""
        posterior, tags = self._labelled(x, tags, mask, lengths)
        return posterior.score(tags)

    def filter(
        self, x: Steps, *, mask: Tensor | None = None, lengths: Tensor | None = None, state: Tensor | None = None
    ) -> Filtered[Steps]:
        """Infer each state from the steps up to it. Pass the result's ``state`` back to go on with the next steps."""
        x, mask = self._cleared(x, mask, lengths)
        probabilities, log_prob, last = self.chain(x, mask, state).forward_pass()
        onward = logsumexp(last.double()[..., None] + self.transitions(), 1)
        empty = (last == -inf).all(1) & (log_prob == 0)
        return Filtered(
            probabilities, log_prob, onward.where(~empty[:, None], self.start() if state is None else state)
        )

    def forecast(self, state: Tensor, steps: int) -> Tensor:
        """Return ``(batch, steps, states)`` probabilities of the states to come after a :meth:`filter`."""
        return self._unobserved(len(state), steps, state).filtered()

    def sample(
        self, n: int, length: int, *, state: Tensor | None = None, generator: Generator | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Draw ``n`` sequences, and return their ``(n, length, ...)`` observations and ``(n, length)`` states.

        With a ``state`` of :meth:`filter`, for 1 or ``n`` rows, they are possible futures.
        Other options are the emission's.
        """
        states = self._unobserved(n, length, state).sample(1, generator=generator)[0]
        return self.emission.sample(states, generator=generator, **options), states

    def fit(
        self,
        x: Tensor | Packed,
        tags: Tensor | Packed | None = None,
        *,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        sample_weight: ArrayLike | None = None,
        n_init: int | None = None,
        max_iter: int = 1000,
        tol: float | None = None,
        seed: int | None = None,
        generator: Generator | None = None,
        warm_start: bool = False,
    ) -> Self:
        """Estimate the model: by counting if every state is known, and else by Baum-Welch, in float64.

        Args:
            x: ``(batch, time, ...)``, or ``Packed``.
            tags: ``(batch, time)`` states, where -100 drops the step; ``(batch, time, states)`` booleans, the states
                that each step may have; or None.
            mask: ``(batch, time)``, 0 where there is no step.
            lengths: ``(batch,)``, instead of ``mask``.
            sample_weight: ``(batch,)`` how many times each sequence counts.
            n_init: Restarts, of which the best is kept. By default 4, or 1 if each state is some step's only tag.
            max_iter: The most steps of EM.
            tol: Stop when a step gains fewer nats than this. By default 1e-9 for each observation.
            seed: Repeats the restarts. By default they follow ``torch.manual_seed``.
            generator: Instead of ``seed``.
            warm_start: Whether to go on from an earlier fit. Parts built from given values always go on.
        """
        data = self.observe(x, tags, mask=mask, lengths=lengths, sample_weight=sample_weight)
        self._fit(data, em.Options(n_init, max_iter, tol, seed, generator, warm_start), {})
        return self

    def to_crf(self, **options: Any) -> LinearCRF:
        """Return the CRF with the same posterior on complete ``x``. Other options are those of ``LinearCRF``.

        Starts and moves of probability 0 become its constraints.
        """
        features, weight, bias = self.emission.log_linear()
        start, transitions = self.start().detach(), self.transitions().detach()
        possible = bool(start.isfinite().all() and transitions.isfinite().all())
        constraints = None if possible else TagConstraints(transitions.isfinite(), start=start.isfinite())
        twin = LinearCRF(
            weight.shape[1],
            len(weight),
            constraints=constraints,
            feature_map=features,
            **{"backend": self.backend, **options},
        )
        scores = {"transitions": finite(transitions), "start_transitions": finite(start), "end_transitions": 0 * bias}
        twin.adopt(weight, bias, self.emission).crf.load_state_dict(scores)
        return twin

    def _both_losses(
        self, x: Steps, tags: Tensor | Packed, *, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        posterior, tags = self._labelled(x, tags, mask, lengths)
        conditional = posterior.loss(tags, reduction="none")
        return conditional, -posterior.score(tags), conditional.new_ones(len(conditional))

    def _unobserved(self, rows: int, length: int, state: Tensor | None) -> LinearChain[Tensor]:
        """Return the Markov chain alone."""
        start, transitions = self.start() if state is None else state, self.transitions()
        scores = transitions.new_zeros(rows, length, len(transitions))
        return LinearChain(
            scores, transitions, start=start[0] if start.shape[:-1] == (1,) else start, backend=self.backend
        )
