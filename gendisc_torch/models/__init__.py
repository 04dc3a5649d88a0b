"""The models: inference, emissions and fitting, joined."""

from gendisc_torch.models.bilstm_crf import BiLSTMCRF
from gendisc_torch.models.crf import CRF
from gendisc_torch.models.graph_crf import GraphCRF
from gendisc_torch.models.hmm import HMM
from gendisc_torch.models.linear_crf import LinearCRF
from gendisc_torch.models.logistic_regression import LogisticRegression
from gendisc_torch.models.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB, NaiveBayes

__all__ = [
    "CRF",
    "HMM",
    "BernoulliNB",
    "BiLSTMCRF",
    "CategoricalNB",
    "GaussianNB",
    "GraphCRF",
    "LinearCRF",
    "LogisticRegression",
    "MultinomialNB",
    "NaiveBayes",
]
