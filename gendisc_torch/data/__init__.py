"""Readers, features and the bundled tasks."""

from gendisc_torch.data.dates import handwritten_dates
from gendisc_torch.data.examples import Examples, Layout
from gendisc_torch.data.images import noisy_digits
from gendisc_torch.data.reading import read
from gendisc_torch.data.sentences import Sentence, read_conllu
from gendisc_torch.data.token_features import TokenVectorizer, core_features, rich_features

__all__ = [
    "Examples",
    "Layout",
    "Sentence",
    "TokenVectorizer",
    "core_features",
    "handwritten_dates",
    "noisy_digits",
    "read",
    "read_conllu",
    "rich_features",
]
