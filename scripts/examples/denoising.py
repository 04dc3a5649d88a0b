"""Denoise handwritten digits with a grid CRF, beside logistic regression on each pixel alone.

Usage: python scripts/examples/denoising.py OUT.png
"""

import sys
from typing import Literal

import lightning
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import gendisc_torch as gd
from gendisc_torch.data import noisy_digits

SIDE, SHOWN = 32, 8


def fit_crf(x: Tensor, labels: Tensor, objective: Literal["likelihood", "pseudo"]) -> gd.GraphCRF:
    crf = gd.GraphCRF(
        2, gd.graph.grid(SIDE, SIDE), num_features=1, objective=objective, method="loopy", max_iter=60, tol=0
    )
    trainer = lightning.Trainer(max_epochs=8, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(gd.training.DiscriminativeModule(crf, lr=0.1), DataLoader(TensorDataset(x, labels), 16, shuffle=True))
    return crf


def main(picture: str) -> None:
    torch.manual_seed(0)
    pixels, ink = noisy_digits(count=600, side=SIDE)
    (x, new), (labels, truth) = pixels.flatten(1)[..., None].chunk(2), ink.flatten(1).chunk(2)

    regression = gd.LogisticRegression(1, 2).fit(x.flatten(0, 1), labels.flatten())
    found = {
        "logistic regression": regression.predict(new.flatten(0, 1)).view_as(truth),
        "CRF, pseudo-likelihood": fit_crf(x, labels, "pseudo")(new).marginals().argmax(2),
        "CRF, Bethe likelihood": fit_crf(x, labels, "likelihood")(new).marginals().argmax(2),
    }
    rows = {"noisy": new}
    for name, own in found.items():
        print(f"{name:24}{(accuracy := (own == truth).float().mean()):.4f}")
        rows[f"{name}\n{accuracy:.1%} right"] = own
    figure = Figure(figsize=(SHOWN + 2, 5), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(5, SHOWN), (rows | {"clean": truth}).items(), strict=True):
        axes[0].set_ylabel(title, rotation=0, ha="right", va="center")
        for own, image in zip(axes, images, strict=False):
            own.imshow(image.view(SIDE, SIDE), cmap="gray_r")
            own.set(xticks=[], yticks=[])
    figure.savefig(picture, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
