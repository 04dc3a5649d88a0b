"""Readers, features and the bundled task."""

from gendisc_torch.data.conllu import Sentence, read_conllu
from gendisc_torch.data.dates import handwritten_dates
from gendisc_torch.data.token_features import TokenVectorizer, core_features, rich_features

__all__ = ["Sentence", "TokenVectorizer", "core_features", "handwritten_dates", "read_conllu", "rich_features"]
