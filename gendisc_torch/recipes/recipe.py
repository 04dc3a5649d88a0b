"""Which features and which model suit a kind of data."""

from dataclasses import dataclass
from typing import Any, Literal

from gendisc_torch.chain import TagConstraints
from gendisc_torch.data.encoders import Encoder, ImageEncoder, StepEncoder, TableEncoder, WordEncoder
from gendisc_torch.data.examples import Examples
from gendisc_torch.data.source import fault
from gendisc_torch.emissions import Categorical, Emission, Gaussian, Independent, Multinomial, Poisson
from gendisc_torch.emissions.gaussian import CovarianceKind
from gendisc_torch.models import HMM, BiLSTMCRF, GraphCRF, LinearCRF, LogisticRegression, NaiveBayes

Name = Literal["naive_bayes", "logistic_regression", "hmm", "crf", "bilstm_crf", "unsupervised_hmm", "grid_crf"]


@dataclass
class Recipe:
    """A model and its settings, before the data have given it a size.

    Args:
        name: The model. Naive Bayes and logistic regression take any labelled data, and label words one by one.
            The unsupervised HMM takes a table whose rows are one series, and the grid CRF images. The others take
            tagged sentences.
        alpha: The smoothing of a generative model. By default 1 for tables, 0.1 for sentences and 0 for a series.
        numbers: What a generative model takes a table's numbers for: real values, or counts.
        covariance: That of real values.
        tied: Whether the classes share it.
        l2: The weight of |W|^2 / 2. By default 1 for tables and 0.2 for sentences.
        l1: The weight of |W|_1.
        states: The unsupervised HMM's.
        hidden_size: The BiLSTM's, in each direction.
        objective: The grid CRF's: Bethe's likelihood, or the pseudo-likelihood.
    """

    name: Name = "naive_bayes"
    alpha: float | None = None
    numbers: Literal["real", "counts"] = "real"
    covariance: CovarianceKind = "diag"
    tied: bool = False
    l2: float | None = None
    l1: float = 0.0
    states: int = 2
    hidden_size: int = 100
    objective: Literal["likelihood", "pseudo"] = "likelihood"

    @property
    def generative(self) -> bool:
        return self.name in ("naive_bayes", "hmm", "unsupervised_hmm")

    @property
    def supervised(self) -> bool:
        return self.name != "unsupervised_hmm"

    def fit_encoder(self, train: Examples) -> Encoder:
        """Learn the features. A generative model gets few for a word, as it would count overlapping ones twice."""
        if train.are_images != (self.name == "grid_crf"):
            raise fault(
                train.source, None, "images, which come in a .npz file, are for grid_crf, and it takes no other"
            )
        if train.are_images:
            return ImageEncoder.fit(train.inputs)
        for_sentences = self.name in ("hmm", "crf", "bilstm_crf")
        if for_sentences if train.schema else not self.supervised:
            raise fault(
                train.source,
                None,
                f"{self.name} takes {'tagged sentences, not a table' if for_sentences else 'a table'}",
            )
        if train.schema:
            if self.generative and self.numbers == "counts":
                _require_counts(train)
            return TableEncoder.fit(train.inputs, train.schema.kinds, linear=not self.generative)
        if not isinstance(train.inputs[0], list):
            return StepEncoder(train.inputs[0].shape[1])
        return WordEncoder.fit(
            train.inputs, rich=not self.generative, neighbours=self.name in ("logistic_regression", "crf")
        )

    def build(self, encoder: Encoder, labels: list[str], scheme: str | None) -> Any:
        """Return the model, not yet fitted."""
        count, for_words = len(labels), isinstance(encoder, WordEncoder)
        constraints = None if scheme is None else TagConstraints.from_labels(labels, scheme)
        if self.name == "grid_crf":
            inference: dict[str, Any] = {"method": "loopy", "max_iter": 60, "tol": 0}
            return GraphCRF(
                count, arities=[2, 2], num_features=encoder.num_features, objective=self.objective, **inference
            )
        if self.name == "bilstm_crf":
            return BiLSTMCRF(encoder.num_features, count, hidden_size=self.hidden_size, constraints=constraints)
        if not self.generative:
            l2 = (0.2 if for_words else 1.0) if self.l2 is None else self.l2
            if self.name == "crf":
                return LinearCRF(encoder.num_features, count, l2=l2, l1=self.l1, constraints=constraints)
            return LogisticRegression(encoder.num_features, count, l2=l2, l1=self.l1)
        if isinstance(encoder, TableEncoder):
            alpha, emission = self.alpha, self._table_emission(encoder, count)
        else:
            alpha = 0.1 if self.alpha is None else self.alpha
            emission = Multinomial(encoder.num_features, count, alpha=alpha)
        if self.name == "naive_bayes":
            return NaiveBayes(emission)
        starts, moves = (None, None) if constraints is None else (constraints.start, constraints.allowed)
        return HMM(emission, transition_alpha=alpha, allowed_starts=starts, allowed_transitions=moves)

    def _table_emission(self, encoder: TableEncoder, count: int) -> Emission:
        parts: list[Emission] = []
        if width := len(encoder.sizes("number")):
            counted = Multinomial if self.supervised else Poisson
            real = self.numbers == "real"
            parts.append(
                Gaussian(width, count, covariance=self.covariance, tied=self.tied)
                if real
                else counted(width, count, alpha=self.alpha)
            )
        if sizes := encoder.sizes("category"):
            parts.append(Categorical(sizes, count, alpha=self.alpha))
        parts += [Multinomial(size, count, alpha=self.alpha) for size in encoder.sizes("text")]
        return parts[0] if len(parts) == 1 else Independent(parts)


def _require_counts(train: Examples) -> None:
    for line, row in zip(train.lines, train.inputs, strict=True):
        if negative := [value for value in row if isinstance(value, float) and value < 0]:
            raise fault(train.source, line, f"{negative[0]:g} is not a count; gaussian_nb takes real values")
