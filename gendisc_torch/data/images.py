"""Images with a label for each pixel: reading them, and a bundled task."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor

from gendisc_torch.data.examples import Examples
from gendisc_torch.data.source import fault


def noisy_digits(*, count: int = 400, side: int = 32, noise: float = 0.8, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Return ``(count, side, side)`` pixels, and labels that are 1 for ink. A pixel is its label plus Gaussian noise.

    The shapes are scikit-learn's 8x8 images (UCI optical digits, by E. Alpaydin and C. Kaynak), enlarged.
    """
    generator, digits = torch.Generator().manual_seed(seed), torch.from_numpy(load_digits().images).float()
    chosen = digits[torch.randperm(len(digits), generator=generator)[:count], None]
    labels = (torch.nn.functional.interpolate(chosen, side, mode="bicubic")[:, 0] > 7).long()
    return labels + noise * torch.randn(labels.shape, generator=generator), labels


def read(path: str | Path, *, labelled: bool) -> Examples:
    """Read the arrays ``images`` and ``labels`` of a NumPy ``.npz`` file."""
    wanted = ["images", "labels"][: 1 + labelled]
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            found = [arrays[name] for name in wanted]
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise fault(str(path), None, f"expected NumPy arrays named {' and '.join(wanted)}: {error}") from None
    return from_arrays(str(path), *found)


def from_arrays(source: str, images: Any, labels: Any = None) -> Examples:
    """Take ``(count, height, width)`` or ``(count, height, width, channels)`` numbers, and each pixel's label."""
    images = np.asarray(images)
    if images.ndim not in (3, 4) or images.size == 0 or images.dtype.kind not in "biuf":
        expected = "numbers of shape (count, height, width) or (count, height, width, channels)"
        raise fault(source, None, f"expected the images as {expected}, got {images.dtype} {images.shape}")
    images = images.reshape(*images.shape[:3], -1).astype(np.float32)
    if not (sound := np.isfinite(images).all((1, 2, 3))).all():
        raise fault(source, None, f"image {sound.argmin() + 1} has a pixel that is not a finite number")
    if labels is not None:
        if (labels := np.asarray(labels)).shape != images.shape[:3] or labels.dtype.kind not in "biu":
            given = f"{labels.dtype} {labels.shape}"
            raise fault(source, None, f"expected the labels as integers of shape {images.shape[:3]}, got {given}")
        values, numbers = np.unique(labels, return_inverse=True)
        if values[0] < 0:
            raise fault(source, None, f"a pixel has the label {values[0]}, but each needs one of at least 0")
        labels = values.astype(int).astype(str).astype(object)[numbers.reshape(len(images), -1)].tolist()
    return Examples(source, list(images), labels, list(range(1, len(images) + 1)))
