"""A stand-in for ``sklearn_crfsuite.CRF``, trained by L-BFGS on the GPU if there is one."""

from gendisc_torch.interop.crfsuite.estimator import CRF

__all__ = ["CRF"]
