"""Inference on any factor graph, and builders of common structures."""

from gendisc_torch.graph.builders import edge_list, factorial_chain, grid, skip_chain
from gendisc_torch.graph.factor_graph import FactorGraph
from gendisc_torch.graph.settings import Convergence

__all__ = ["Convergence", "FactorGraph", "edge_list", "factorial_chain", "grid", "skip_chain"]
