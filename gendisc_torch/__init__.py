"""Generative and discriminative classifiers and taggers as fast, exact PyTorch modules."""

import importlib
from typing import Any

from gendisc_torch import emissions, graph
from gendisc_torch.chain import LinearChain, Packed, Span, TagConstraints, find_spans, repair_labels
from gendisc_torch.graph import FactorGraph
from gendisc_torch.models import (
    CRF,
    HMM,
    BernoulliNB,
    BiLSTMCRF,
    CategoricalNB,
    GaussianNB,
    GraphCRF,
    LinearCRF,
    LogisticRegression,
    MultinomialNB,
    NaiveBayes,
)

__all__ = [
    "CRF",
    "HMM",
    "BernoulliNB",
    "BiLSTMCRF",
    "CategoricalNB",
    "FactorGraph",
    "GaussianNB",
    "GraphCRF",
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
    "graph",
    "repair_labels",
]


def __getattr__(name: str) -> Any:
    """Load the packages that need Lightning or scikit-learn on first use."""
    if name in ("data", "recipes", "training"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "load":
        return __getattr__("recipes").load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
