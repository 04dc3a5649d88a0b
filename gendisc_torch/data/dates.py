"""Handwritten dates: a tagging task that needs no download."""

import datetime

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor

DESCRIPTION = (
    "Handwritten dates: random days of the 1990s as YYYYMMDD, each digit drawn from the 8x8 images that ship with "
    "scikit-learn (UCI optical digits, by E. Alpaydin and C. Kaynak). Training and test dates use disjoint halves "
    "of the images. The lower half of each image is hidden, so that a digit's neighbours matter."
)


def handwritten_dates(*, count: int = 500, seed: int = 0) -> list[tuple[Tensor, Tensor]]:
    """Return a training and a test pair of ``(count, 8, 32)`` ink, from 0 to 1, and ``(count, 8)`` digits."""
    random = np.random.default_rng(seed)
    images, digits = load_digits(return_X_y=True)
    first, end = datetime.date(1990, 1, 1).toordinal(), datetime.date(2000, 1, 1).toordinal()
    pairs = []
    for half in np.array_split(random.permutation(len(images)), 2):
        days = [datetime.date.fromordinal(day) for day in random.integers(first, end, count)]
        tags = np.array([[int(digit) for digit in f"{day:%Y%m%d}"] for day in days], np.int64)
        chosen = np.empty_like(tags)
        for digit in range(10):
            chosen[tags == digit] = random.choice(half[digits[half] == digit], (tags == digit).sum())
        pairs.append((torch.tensor(images[chosen, :32] / 16, dtype=torch.float32), torch.from_numpy(tags)))
    return pairs
