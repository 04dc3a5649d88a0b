"""Naive Bayes: p(x, y) = p(y) p(x | y)."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Generator, Tensor

from gendisc_torch import matrices
from gendisc_torch.chain.logspace import log_normalize, logsumexp, working_dtype
from gendisc_torch.checks import as_dtype, require_weights
from gendisc_torch.emissions import Bernoulli, Categorical, Emission, Gaussian, Multinomial, Statistics
from gendisc_torch.emissions.estimates import require_possible
from gendisc_torch.emissions.frequencies import Frequencies
from gendisc_torch.emissions.gaussian import CovarianceKind
from gendisc_torch.fitting import em
from gendisc_torch.fitting.guesses import Guess
from gendisc_torch.fitting.observations import Observations, observe
from gendisc_torch.matrices import ArrayLike, Shares
from gendisc_torch.models.classifier import Classifier, kept_rows, row_losses
from gendisc_torch.models.generative import GenerativeModel
from gendisc_torch.models.logistic_regression import LogisticRegression


class NaiveBayes(GenerativeModel, Classifier):
    """A class prior, and an emission that gives p(x | class).

    Args:
        emission: Takes ``(rows, ...)``.
        priors: ``(classes,)`` probabilities, which fitting then keeps. By default they are the classes' frequencies.
    """

    def __init__(self, emission: Emission, *, priors: ArrayLike | None = None) -> None:
        super().__init__(emission)
        self.prior = Frequencies(emission.num_classes, alpha=0.0)
        self._join_emission()
        if priors is not None:
            self.prior.give_probabilities(priors, "priors")
            self.prior.freeze()

    @property
    def priors(self) -> Tensor:
        """``(classes,)`` p(y)."""
        priors: Tensor = self.prior().exp()
        return priors

    def log_joint(self, x: ArrayLike) -> Tensor:
        """Return ``(rows, classes)`` log p(x, y)."""
        prior, scores = self.prior(), self.emission(self._tensor(x))
        joint: Tensor = scores + as_dtype(prior, working_dtype(scores.dtype))
        return joint

    def log_prob(self, x: ArrayLike) -> Tensor:
        """Return ``(rows,)`` log p(x)."""
        return logsumexp(self.log_joint(x), -1)

    def forward(self, x: ArrayLike) -> Tensor:
        """Return ``(rows, classes)`` log p(y | x)."""
        return log_normalize(self.log_joint(x))

    def sample(self, n: int, *, generator: Generator | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        """Draw ``n`` rows, and return them and their classes. Other options are the emission's."""
        classes = self.prior.draw(self.prior.value.new_zeros(n, dtype=torch.long), generator)
        return self.emission.sample(classes, generator=generator, **options), classes

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        n_init: int | None = None,
        max_iter: int = 1000,
        tol: float | None = None,
        seed: int | None = None,
        generator: Generator | None = None,
        warm_start: bool = False,
    ) -> Self:
        """Estimate the model: by counting if every class is known, and else by EM, as ``HMM.fit`` describes.

        Args:
            x: ``(rows, ...)``, dense or sparse.
            y: ``(rows,)`` classes, where -100 drops the row; ``(rows, classes)`` booleans, the classes that each row
                may have; or None, to fit a mixture.
            sample_weight: ``(rows,)`` how many times each row counts.
        """
        options = em.Options(n_init, max_iter, tol, seed, generator, warm_start)
        self._fit(self.observe(x, y, sample_weight=sample_weight), options, {})
        return self

    def partial_fit(self, x: ArrayLike, y: ArrayLike | None = None, *, sample_weight: ArrayLike | None = None) -> Self:
        """Add a batch to what the model has counted.

        If counting suffices, the result is that of one :meth:`fit` to all the batches. A batch that needs EM gets it
        with the earlier batches' statistics held fixed.
        """
        if not self.statistics and self._in_hf_model() and self._has_counted():
            raise RuntimeError("from_pretrained does not load the counts that partial_fit adds to: use load_state_dict")
        options = em.Options(None, 1000, None, None, None, warm_start=True)
        self._fit(self.observe(x, y, sample_weight=sample_weight), options, self.statistics)
        return self

    def to_logistic_regression(self, **options: Any) -> LogisticRegression:
        """Return the model with the same posterior on complete ``x``. Options are those of ``LogisticRegression``."""
        features, weight, bias = self.emission.log_linear()
        twin = LogisticRegression(weight.shape[1], len(weight), feature_map=features, **options)
        return twin.adopt(
            weight, bias + require_possible(self.prior().detach(), "priors", "every class needs a row"), self.emission
        )

    def observe(
        self, x: ArrayLike, y: ArrayLike | None = None, *, sample_weight: ArrayLike | None = None
    ) -> Observations:
        x, weights = self._tensor(x), self._optional(sample_weight, "sample_weight")
        weights = None if weights is None else require_weights(weights, "sample_weight", x.shape[:1])
        return observe(self.emission, x, x.shape[:1], self._optional(y, "y"), "y", None, weights)

    def tables(self) -> dict[str, Frequencies]:
        return {"prior": self.prior}

    def count(self, data: Observations) -> Statistics:
        return {"prior": Shares(data.labels, data.weights, self.emission.num_classes).totals(), **self._emitted(data)}

    def count_guesses(self, data: Observations, guesses: Sequence[Guess]) -> Statistics:
        return self._count_softly(data, self._stacked([guess.weights for guess in guesses], 1))

    def expect(self, data: Observations) -> tuple[Statistics, Tensor]:
        joint = self._scores(data) + self.prior()
        evidence = joint.logsumexp(-1)
        self._require_possible(evidence.movedim(0, -1), lambda row: f"row {data.place(row)[0]}")
        posterior = (joint - evidence[..., None]).exp_()
        if data.weights is not None:
            posterior.movedim(0, -1).mul_(data.weights)
        return self._count_softly(data, posterior), _weighted_sum(evidence, data.weights)

    def log_likelihood(self, data: Observations) -> Tensor:
        return _weighted_sum((self._scores(data) + self.prior()).logsumexp(-1), data.weights)

    def _has_counted(self) -> bool:
        return any(table.fitted and not (table.given or table.frozen) for table in self.estimates())

    def _both_losses(self, x: ArrayLike, y: ArrayLike) -> tuple[Tensor, Tensor, Tensor]:
        x, y = self._tensor(x), self._tensor(y, "y")
        kept = kept_rows(x, y)
        joint = self.log_joint(matrices.clear_rows(x, kept))
        return row_losses(log_normalize(joint), y), row_losses(joint, y), kept

    def _count_softly(self, data: Observations, weights: Tensor) -> Statistics:
        return {"prior": weights.sum(0), **self._emitted(data, weights)}

    def _ranking(self, x: ArrayLike) -> Tensor:
        return self.log_joint(x)


def _weighted_sum(values: Tensor, weights: Tensor | None) -> Tensor:
    return values.sum(0) if weights is None else weights @ values


class MultinomialNB(NaiveBayes):
    """Naive Bayes for counts, such as those of words; see ``emissions.Multinomial``."""

    def __init__(
        self, num_features: int, num_classes: int, *, alpha: float = 1.0, priors: ArrayLike | None = None
    ) -> None:
        super().__init__(Multinomial(num_features, num_classes, alpha=alpha), priors=priors)


class BernoulliNB(NaiveBayes):
    """Naive Bayes for features that are present, meaning above ``binarize``, or absent; see ``emissions.Bernoulli``."""

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        alpha: float = 1.0,
        binarize: float | None = 0.0,
        priors: ArrayLike | None = None,
    ) -> None:
        super().__init__(Bernoulli(num_features, num_classes, alpha=alpha, binarize=binarize), priors=priors)


class CategoricalNB(NaiveBayes):
    """Naive Bayes for columns of symbols, column d having ``sizes[d]`` of them; see ``emissions.Categorical``."""

    def __init__(
        self, sizes: Sequence[int], num_classes: int, *, alpha: float = 1.0, priors: ArrayLike | None = None
    ) -> None:
        if isinstance(sizes, int):
            raise TypeError(f"expected a number of symbols for each column, such as [{sizes}] * num_features")
        super().__init__(Categorical(sizes, num_classes, alpha=alpha), priors=priors)


class GaussianNB(NaiveBayes):
    """Naive Bayes for real values, or with full covariance, discriminant analysis; see ``emissions.Gaussian``."""

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        covariance: CovarianceKind = "diag",
        tied: bool = False,
        variance_floor: float = 1e-4,
        priors: ArrayLike | None = None,
    ) -> None:
        emission = Gaussian(num_features, num_classes, covariance=covariance, tied=tied, variance_floor=variance_floor)
        super().__init__(emission, priors=priors)
