"""Iterative fitting."""

from gendisc_torch.fitting.report import FitReport

__all__ = ["FitReport"]
