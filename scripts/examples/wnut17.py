"""Fine-tune a pretrained encoder on WNUT-17 under Lightning, with a CRF head and with a softmax head.

Usage: python scripts/examples/wnut17.py WNUT17_FOLDER [--encoder NAME] [--heads crf softmax] [--seeds 0 1] [--steps N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForTokenClassification, AutoTokenizer, get_linear_schedule_with_warmup

import gendisc_torch as gd
from gendisc_torch.data import Layout, read
from gendisc_torch.interop.huggingface import AutoModelWithCRF, apply_head, tokenize_words
from gendisc_torch.training import SpanF1

FILES = {"train": "wnut17train.conll.gz", "dev": "emerging.dev.conll", "test": "emerging.test.annotated"}
KINDS = ["corporation", "creative-work", "group", "location", "person", "product"]
LABELS = ["O", *(f"{letter}-{kind}" for kind in KINDS for letter in "BI")]
BIO = gd.TagConstraints.from_labels(LABELS, "BIO")
QUIET: Any = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class Tagger(lightning.LightningModule):
    def __init__(self, encoder: str, head: str) -> None:
        super().__init__()
        options: dict[str, Any] = {"id2label": dict(enumerate(LABELS)), "dtype": torch.float32}
        if head == "crf":
            self.model = AutoModelWithCRF.from_pretrained(encoder, scheme="BIO", **options)
        else:
            self.model = AutoModelForTokenClassification.from_pretrained(encoder, **options)
        self.head, self.f1 = head, SpanF1(LABELS)
        self.train()

    def forward(self, batch: dict[str, Tensor]) -> Any:
        return self.model(**{name: own for name, own in batch.items() if self.head == "crf" or name != "word_mask"})

    def training_step(self, batch: dict[str, Tensor]) -> Any:
        return self(batch).loss

    def test_step(self, batch: dict[str, Tensor]) -> None:
        output = self({name: own for name, own in batch.items() if name != "labels"})
        tags = output.tags if self.head == "crf" else output.logits.argmax(-1).where(batch["word_mask"], -100)
        self.f1.update(tags, batch["labels"])
        self.log("f1", self.f1, batch_size=len(tags))
        self.log("invalid", (BIO.repair(tags) != tags).sum().float(), reduce_fx="sum")  # spans that begin with I

    def configure_optimizers(self) -> Any:
        body = set(self.model.base_model.parameters())
        head = [parameter for parameter in self.parameters() if parameter not in body]
        groups: Any = [{"params": list(self.model.base_model.parameters())}, {"params": head, "lr": 2e-3}]
        optimizer, steps = torch.optim.AdamW(groups, lr=1e-4), int(self.trainer.estimated_stepping_batches)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def loader(path: Path, tokenizer: Any, shuffle: bool) -> DataLoader[Any]:
    found = read(path, Layout(format="conll"))
    rows: Any = [
        (words, [LABELS.index(tag) for tag in tags])
        for words, tags in zip(found.inputs, found.labels or [], strict=True)
    ]
    return DataLoader(
        rows, 32, shuffle, collate_fn=lambda some: dict(tokenize_words(tokenizer, *zip(*some, strict=True)))
    )


def time_steps(tagger: Tagger, batches: DataLoader[Any], device: torch.device) -> str:
    """Time a step without loading or Lightning, and all that the CRF adds to it. This goes on training the model."""

    def seconds(work: Callable[[dict[str, Tensor]], None], batch: dict[str, Tensor]) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        work(batch)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    def step(batch: dict[str, Tensor]) -> None:
        optimizer.zero_grad()
        tagger(batch).loss.backward()
        optimizer.step()

    def crf_alone(batch: dict[str, Tensor]) -> None:
        logits = torch.randn(*batch["labels"].shape, len(LABELS), device=device, requires_grad=True)
        loss: Any = apply_head(tagger.model.crf, logits, batch["labels"], batch["word_mask"])[0]
        loss.backward()

    optimizer = torch.optim.AdamW(tagger.to(device).train().parameters(), lr=1e-6)
    moved = [{name: own.to(device) for name, own in batch.items()} for batch in islice(batches, 50)]
    whole = statistics.median(seconds(step, batch) for batch in moved)
    if tagger.head != "crf":
        return f"step {whole * 1e3:.2f} ms"
    own = statistics.median(seconds(crf_alone, batch) for batch in moved)
    return f"step {whole * 1e3:.2f} ms, of which the CRF {own * 1e3:.2f} ms ({own / whole:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--heads", nargs="+", default=["crf", "softmax"], choices=["crf", "softmax"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=1000)
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.encoder, add_prefix_space=True)
    data = {name: loader(given.folder / file, tokenizer, name == "train") for name, file in FILES.items()}
    for seed in given.seeds:
        for head in given.heads:
            lightning.seed_everything(seed, verbose=False)
            tagger = Tagger(given.encoder, head)
            trainer = lightning.Trainer(devices=1, max_steps=given.steps, **QUIET)
            trainer.fit(tagger, data["train"])
            for name in ("dev", "test"):
                found = trainer.test(tagger, data[name], verbose=False)[0]
                print(f"{head}, seed {seed}, {name}: F1 {found['f1']:.4f}, {found['invalid']:.0f} invalid spans")
            print(f"{head}, seed {seed}: {time_steps(tagger, data['train'], trainer.strategy.root_device)}", flush=True)


if __name__ == "__main__":
    main()
