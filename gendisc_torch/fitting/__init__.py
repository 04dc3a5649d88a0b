"""Iterative fitting."""

from gendisc_torch.fitting.lbfgs import FitReport, minimize

__all__ = ["FitReport", "minimize"]
