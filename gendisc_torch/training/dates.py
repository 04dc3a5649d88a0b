"""The bundled task as a LightningDataModule."""

from typing import Any

from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from gendisc_torch.data import handwritten_dates


class DatesDataModule(LightningDataModule):
    """Handwritten dates, with 32 features and 10 labels.

    Args:
        sequences: Whether an example is a whole date, for a tagger, or one digit, for a classifier.
        batch_size: Examples in a batch.
        seed: Chooses the dates and their images.
    """

    def __init__(self, *, sequences: bool, batch_size: int = 64, seed: int = 0) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.train_set, self.test_set = (
            TensorDataset(ink, digits) if sequences else TensorDataset(ink.flatten(0, 1), digits.flatten())
            for ink, digits in handwritten_dates(seed=seed)
        )

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.test_set, self.batch_size)
