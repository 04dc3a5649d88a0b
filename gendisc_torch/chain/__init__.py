"""Exact inference on linear chains."""

from gendisc_torch.chain.constraints import TagConstraints
from gendisc_torch.chain.linear_chain import LinearChain
from gendisc_torch.chain.packed import Packed
from gendisc_torch.chain.schemes import Span, find_spans, repair_labels

__all__ = ["LinearChain", "Packed", "Span", "TagConstraints", "find_spans", "repair_labels"]
