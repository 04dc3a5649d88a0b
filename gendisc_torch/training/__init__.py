"""Training under Lightning."""

from gendisc_torch.training.dates import DatesDataModule
from gendisc_torch.training.modules import DiscriminativeModule, GenerativeModule

__all__ = ["DatesDataModule", "DiscriminativeModule", "GenerativeModule"]
