"""Fit several generative models under Lightning, and save what each rank ends with. Run as a script."""

import sys
import warnings

import lightning
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gendisc_torch as gd
from tests.emissions.families import FAMILIES, draw

EPOCHS = 3


class Stream(IterableDataset):
    """Gives the first rank many more rows than the second."""

    def __init__(self, *columns):
        self.rows = list(zip(*columns, strict=True))

    def __iter__(self):
        return iter(self.rows[70:] if torch.distributed.get_rank() else self.rows[:70])


def jobs():
    """Return a maker and the data for each job. No number of examples is even, and bf16 would round the values."""
    torch.manual_seed(0)
    y, states = torch.arange(601) % 3, (torch.rand(9, 12) < 0.3).cumsum(1) % 3
    x, mask = (1000 + draw("diag", y)).float(), torch.rand(9, 12) > 0.2
    return {
        "counted": (lambda: gd.GaussianNB(3, 3, covariance="full"), (x, y)),
        "streamed": (lambda: gd.GaussianNB(3, 3), (x[:81], y[:81])),
        "tagged": (lambda: gd.HMM(FAMILIES["symbols"]()), (draw("symbols", states).long(), states, mask)),
        "baum_welch": (lambda: gd.HMM(FAMILIES["mixed"]()), (draw("mixed", states, 0.1).float(), mask)),
    }


def main(folder, precision):
    warnings.simplefilter("ignore")
    found = {}
    for name, (make, data) in jobs().items():
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            precision=precision,
            max_epochs=EPOCHS,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module, size = gd.training.GenerativeModule(make(), seed=0), 50 if name == "counted" else 4
        dataset = Stream(*data) if name == "streamed" else TensorDataset(*data)
        trainer.fit(
            module, DataLoader(dataset, size, shuffle=name != "streamed"), DataLoader(TensorDataset(*data), size)
        )
        found[name] = module.model.state_dict(), dict(trainer.callback_metrics)
    torch.save(found, f"{folder}/{trainer.global_rank}.pt")
    trainer.strategy.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
