"""Generative and discriminative classifiers and taggers as fast, exact PyTorch modules."""

import importlib
from types import ModuleType

from gendisc_torch import emissions
from gendisc_torch.chain import LinearChain, Packed, Span, TagConstraints, find_spans, repair_labels
from gendisc_torch.models import (
    CRF,
    HMM,
    BernoulliNB,
    CategoricalNB,
    GaussianNB,
    LinearCRF,
    LogisticRegression,
    MultinomialNB,
    NaiveBayes,
)

__all__ = [
    "CRF",
    "HMM",
    "BernoulliNB",
    "CategoricalNB",
    "GaussianNB",
    "LinearCRF",
    "LinearChain",
    "LogisticRegression",
    "MultinomialNB",
    "NaiveBayes",
    "Packed",
    "Span",
    "TagConstraints",
    "emissions",
    "find_spans",
    "repair_labels",
]


def __getattr__(name: str) -> ModuleType:
    """Load the packages that need Lightning or scikit-learn on first use."""
    if name in ("data", "training"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
