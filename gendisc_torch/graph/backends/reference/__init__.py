"""The backend in plain torch: the definition, the test oracle, and the path for whatever the kernels do not take."""

from gendisc_torch.graph.backends.reference.elimination import curvature, sum_out, trace
from gendisc_torch.graph.backends.reference.propagation import propagate, propagate_back, settle

__all__ = ["curvature", "propagate", "propagate_back", "settle", "sum_out", "trace"]
