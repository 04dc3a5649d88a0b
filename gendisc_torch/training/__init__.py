"""Training under Lightning."""

from gendisc_torch.training.dates import DatesDataModule
from gendisc_torch.training.discriminative import DiscriminativeModule
from gendisc_torch.training.generative import GenerativeModule

__all__ = ["DatesDataModule", "DiscriminativeModule", "GenerativeModule"]
