"""Training under Lightning."""

from gendisc_torch.training.dates import DatesDataModule
from gendisc_torch.training.discriminative import DiscriminativeModule
from gendisc_torch.training.files import FileDataModule
from gendisc_torch.training.generative import GenerativeModule
from gendisc_torch.training.metrics import SpanF1

__all__ = ["DatesDataModule", "DiscriminativeModule", "FileDataModule", "GenerativeModule", "SpanF1"]
