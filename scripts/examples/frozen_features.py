"""A Gaussian head fitted in closed form on a frozen net's features: one pass, no optimiser, and room for new classes.

The net learns the digits 0 to 4 only. The head then learns all ten from its features.
Usage: python scripts/examples/frozen_features.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import gendisc_torch as gd


def main() -> None:
    torch.manual_seed(0)
    pixels, digits = map(torch.as_tensor, load_digits(return_X_y=True))
    images, (train, test) = pixels.float().view(-1, 1, 8, 8) / 16, torch.randperm(len(digits)).split(1200)

    body = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    pretrained, early = nn.Sequential(body, nn.Linear(144, 5)), train[digits[train] < 5]
    optimizer = torch.optim.Adam(pretrained.parameters(), lr=0.01)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(pretrained(images[early]), digits[early]).backward()
        optimizer.step()
    body.requires_grad_(False)

    heads = {"naive Bayes": gd.GaussianNB(144, 10), "tied full": gd.GaussianNB(144, 10, covariance="full", tied=True)}
    for name, head in heads.items():
        for rows in train.split(100):
            head.partial_fit(body(images[rows]), digits[rows])
        net = nn.Sequential(body, head)  # gives log p(digit | image)
        print(f"{name} head: accuracy {(net(images[test]).argmax(1) == digits[test]).float().mean():.3f}")


if __name__ == "__main__":
    main()
