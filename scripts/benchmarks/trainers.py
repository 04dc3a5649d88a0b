"""Each model under Lightning, for two epochs, beside a plain loop over the same batches.

A size is examples, steps in each, features, labels, and examples in a batch.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from racing import OURS, Contender, Race
from torch.utils.data import DataLoader, TensorDataset

import gendisc_torch as gd

EPOCHS = 2
SIZES = {"rows": ["64,1,8,3,32", "8192,1,256,20,512"], "sequences": ["8,10,8,3,4", "512,100,64,17,32"]}
MODELS: dict[str, tuple[str, Callable[[int, int], Any]]] = {
    "naive Bayes": ("rows", gd.GaussianNB),
    "logistic regression": ("rows", gd.LogisticRegression),
    "HMM": ("sequences", lambda width, count: gd.HMM(gd.emissions.Gaussian(width, count))),
    "LinearCRF": ("sequences", gd.LinearCRF),
}


class Problem:
    def __init__(self, name: str, size: str, device: str) -> None:
        examples, length, width, count, batch = map(int, size.split(","))
        torch.manual_seed(0)
        y = torch.randint(count, (examples, length)).squeeze(1)
        x = torch.randn(*y.shape, width) + torch.randn(count, width)[y]
        self.loader, self.examples = DataLoader(TensorDataset(x, y), batch), examples
        self.make, self.device = functools.partial(MODELS[name][1], width, count), device
        self.generative = name in ("naive Bayes", "HMM")


def trainer(problem: Problem) -> Contender:
    import lightning

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    module = gd.training.GenerativeModule if problem.generative else gd.training.DiscriminativeModule

    def fit() -> None:
        options: dict[str, Any] = {"accelerator": problem.device, "devices": 1, "max_epochs": EPOCHS, **quiet}
        lightning.Trainer(**options).fit(module(problem.make()), problem.loader)

    return Contender(fit, grad=True)


def plain_loop(problem: Problem) -> Contender:
    """Adam's steps; or for a counted model, a fit to each batch."""

    def fit() -> None:
        model = problem.make().to(problem.device)
        optimiser = None if problem.generative else torch.optim.Adam(model.parameters(), lr=0.05)
        for _ in range(EPOCHS):
            for batch in problem.loader:
                x, y = (part.to(problem.device) for part in batch)
                if optimiser is None:
                    model.fit(x, y)
                else:
                    optimiser.zero_grad()
                    (model.loss(x, y) + model.penalty() / problem.examples).backward()
                    optimiser.step()

    return Contender(fit, grad=True)


def races(device: str) -> Iterator[Race]:
    for name, (layout, _) in MODELS.items():
        for size in SIZES[layout]:
            make = functools.partial(Problem, name, size, device)
            yield Race(f"Lightning {name}", size, make, {OURS: trainer}, baselines={"a plain loop": plain_loop})
