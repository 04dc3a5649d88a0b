"""Train a model under Lightning: ``python scripts/train.py fit --config configs/crf.yaml``."""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(seed_everything_default=0, auto_configure_optimizers=False)
