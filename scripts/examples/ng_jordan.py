"""Naive Bayes against logistic regression on seven UCI tables, as Ng and Jordan (2002) compared them.

Usage: python scripts/examples/ng_jordan.py UCI_FOLDER OUT.png
"""

import sys
from pathlib import Path

import numpy as np
import torch

from gendisc_torch.cli import curves
from gendisc_torch.data import Layout, read
from gendisc_torch.recipes import Recipe

TABLES = {
    "Pima": ("pima-indians-diabetes.csv", Layout()),
    "Adult, numbers": ("adult-train.csv.gz", Layout(ignore=[2, 4, 6, 7, 8, 9, 10, 14])),
    "Ionosphere": ("ionosphere.csv", Layout()),
    "Sonar": ("sonar.csv", Layout()),
    "Liver disorders": ("bupa.data", Layout()),
    "Breast cancer": ("breast-cancer-wisconsin.data", Layout(ignore=[1])),
    "Adult, categories": ("adult-train.csv.gz", Layout(ignore=[1, 3, 5, 11, 12, 13])),
    "House votes": ("house-votes-84.data", Layout(label=1)),
}
RECIPES = [Recipe("naive_bayes", tied=True), Recipe("logistic_regression", l2=0)]


def main(folder: str, picture: str) -> None:
    found = {}
    for title, (name, layout) in TABLES.items():
        own = found[title] = curves.measure(
            RECIPES, read(Path(folder) / name, layout), None, None, torch.device("cpu"), 50, 0
        )
        for place, size in enumerate(own["sizes"]):
            print(
                f"{title:18}{size:7}",
                *(f"{model} {np.mean(errors[place]):.3f}" for model, errors in own["errors"].items()),
            )
    curves.save(found, Path(picture))


if __name__ == "__main__":
    main(*sys.argv[1:])
