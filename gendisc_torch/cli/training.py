"""``gendisc fit``, ``validate``, ``test`` and ``predict``, on LightningCLI."""

import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.io import TorchCheckpointIO

import gendisc_torch
from gendisc_torch.cli.writing import require_writable, write_predictions
from gendisc_torch.files import replacing
from gendisc_torch.recipes import Predictor, Recipe
from gendisc_torch.recipes.predictor import read_checkpoint, restore
from gendisc_torch.training import DiscriminativeModule, FileDataModule, GenerativeModule

_PACKAGE = Path(gendisc_torch.__file__).parent
CONFIGS = next(folder for folder in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if folder.is_dir())
"""A wheel holds the configurations inside the package, and a checkout beside it."""

_NOISE = [  # advice from Lightning and torch that a user of the command cannot act on, or that does not apply
    "does not have many workers",
    "args parameter is intended",
    "configure_optimizers` returned `None`",
    "smaller than the logging interval",
    "`tensorboardX` has been removed",
    "Sparse CSR",
    "ensure each sample/batch gets evaluated exactly once",
    "Total length of `list`",
    "LeafSpec",
    "``instantiate_classes`` was deprecated",
]


def run(arguments: Sequence[str]) -> None:
    arguments = [part for own in arguments for part in (own.split("=", 1) if own.startswith("--config=") else [own])]
    named = [
        _find_config(own) if flag in ("--config", "-c") else own
        for flag, own in zip(["", *arguments], arguments, strict=False)
    ]
    warnings.filterwarnings("ignore", f"(?s).*({'|'.join(_NOISE)})")
    for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    fitting = named[:1] == ["fit"]
    try:
        Command(
            args=named,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            parser_kwargs={"prog": "gendisc"},
            trainer_defaults={} if fitting else {"logger": False},
            save_config_kwargs={"overwrite": True},
            **({} if fitting else {"save_config_callback": None}),  # type: ignore[arg-type]
        )
    except MisconfigurationException as error:
        raise ValueError(str(error)) from None


class Command(LightningCLI):
    """A LightningCLI whose model takes its size from the data, or else comes whole from a checkpoint."""

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})
        parser.add_class_arguments(Recipe, "model")
        parser.add_class_arguments(FileDataModule, "data")
        parser.add_argument("--lr", type=float, default=0.05, help="Adam's first learning rate.")
        parser.add_argument("--output", type=Path | None, help="Where predict writes: CSV for .csv, else JSON Lines.")

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.instantiate_classes(self.config)
        command = str(self.subcommand)
        given, path = self.config_init[command], self.config[command]["ckpt_path"]
        data: FileDataModule = given["data"]
        if path is None and command != "fit":
            raise ValueError(f"{command} needs the checkpoint of a fitted model: give --ckpt_path")
        if path is None:
            self.predictor = data.prepare(given["model"])
        else:
            checkpoint = read_checkpoint(path)
            if command == "fit" and "loops" not in checkpoint:
                raise ValueError(f"{path} holds a model but no run to resume")
            self.predictor = restore(checkpoint)
            require_writable(given["output"], "--output", [path, *data.paths.values()])
            data.use(self.predictor, {"fit": "train", "validate": "val"}.get(command, command))
        self.datamodule, self.model = data, _wrap(self.predictor, data.unseen, given["lr"])
        self.trainer = self.instantiate_trainer()
        self.trainer.callbacks.insert(0, _Describe(self.predictor.describe()))  # type: ignore[attr-defined]
        self.trainer.strategy.checkpoint_io = _WholeFiles()
        if self.trainer.is_global_zero:
            for note in dict.fromkeys(note for own in data.examples.values() for note in own.notes):
                print(note, file=sys.stderr)

    def after_fit(self) -> None:
        saved = getattr(self.trainer.checkpoint_callback, "best_model_path", "")
        if self.trainer.is_global_zero and saved:
            print(f"The checkpoint is {saved}")

    def validate(self, **options: Any) -> None:
        self._require("val")
        self.trainer.validate(self.model, datamodule=self.datamodule, verbose=options["verbose"])

    def test(self, **options: Any) -> None:
        self._require("test", "val")
        self.trainer.test(self.model, datamodule=self.datamodule, verbose=options["verbose"])

    def predict(self, **_: Any) -> None:
        """Label the file in this process, which keeps its order."""
        examples = self._require("predict", *(["val", "train"] if self.datamodule.paths["train"] is None else []))
        write_predictions(
            self.predictor.to(self.trainer.strategy.root_device), examples, self.config_init["predict"]["output"]
        )

    def _parse_ckpt_path(self) -> None:
        """LightningCLI would take the module's hyperparameters for the recipe's."""

    def _require(self, *parts: str) -> Any:
        for part in parts:
            if part in self.datamodule.examples:
                return self.datamodule.examples[part]
        raise ValueError(f"there is nothing to {self.subcommand}: give --data.{parts[0]}")


class _Describe(Callback):
    """Puts the features and the labels' names into each checkpoint."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["gendisc"] = self.description


class _WholeFiles(TorchCheckpointIO):
    """Lightning drafts a checkpoint in the temporary folder, and copying it to another disk can be cut short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            torch.save(checkpoint, draft)


def _wrap(predictor: Predictor, unseen: list[str], lr: float) -> LightningModule:
    module = (
        GenerativeModule(predictor.model)
        if predictor.recipe.generative
        else DiscriminativeModule(predictor.model, lr=lr)
    )
    return module.name_labels(predictor.labels, unseen) if predictor.recipe.supervised else module


def _find_config(given: str) -> str:
    """Take the name of a bundled configuration for its file, unless a file has that name."""
    bundled = CONFIGS / f"{given.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if Path(given).is_file():
        return given
    if not bundled.is_file():
        names = ", ".join(sorted(own.stem for own in CONFIGS.glob("*.yaml")))
        raise ValueError(f"--config {given}: there is no such file, and the bundled ones are {names}")
    return str(bundled)
