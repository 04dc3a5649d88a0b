"""The ``gendisc`` command, from a file to its results. Only the last row starts Python and imports torch."""

import csv
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import corpora
from racing import OURS, Contender, Race

import gendisc
import gendisc_torch as gd

TREEBANK = corpora.FOLDER / "ud_english_ewt/en_ewt-ud-dev.conllu.gz"
TEXTS = corpora.FOLDER / "banking77/test.csv"
CONFIGURATIONS = {"multinomial_nb": TEXTS, "logistic_regression": TEXTS, "hmm": TREEBANK, "crf": TREEBANK}


class Job:
    def __init__(self, file: Path, device: str) -> None:
        self.file, self.device, self.folder = file.resolve(strict=True), device, Path(tempfile.mkdtemp())

    def comparison(self) -> list[str]:
        """Both sides train and test on the same file, so that they need not agree on a split."""
        files = [str(self.file), "--test", str(self.file), "--json", str(self.folder / "results.json")]
        return ["compare", *files, "--device", self.device]

    def accuracies(self, _: object) -> list[float]:
        models = json.loads((self.folder / "results.json").read_text())["models"]
        return [model["accuracy"] for model in models.values()]

    def fit(self, configuration: str) -> None:
        trainer = {"max_epochs": 1, "accelerator": self.device, "devices": 1, "enable_progress_bar": "false"}
        options = [f"--trainer.{name}={value}" for name, value in (trainer | {"default_root_dir": self.folder}).items()]
        gendisc.main(["fit", "--config", configuration, "--data.train", str(self.file), *options])


def compare(job: Job) -> Contender:
    return Contender(lambda: gendisc.main(job.comparison()), job.accuracies, grad=True)


def compare_afresh(job: Job) -> Contender:
    command = [sys.executable, gendisc.__file__, *job.comparison()]
    return Contender(lambda: subprocess.run(command, check=True, capture_output=True), job.accuracies)


def scikit_learn(job: Job) -> Contender:
    import sklearn

    def run() -> list[float]:
        from sklearn.feature_extraction.text import CountVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.naive_bayes import MultinomialNB

        def read() -> Any:
            with job.file.open(encoding="utf-8", newline="") as file:
                return zip(*list(csv.reader(file))[1:], strict=True)

        (texts, labels), (tests, truth), words = read(), read(), CountVectorizer()
        x, test = words.fit_transform(texts), words.transform(tests)
        return [model.fit(x, labels).score(test, truth) for model in (MultinomialNB(), LogisticRegression())]

    sklearn.set_config(array_api_dispatch=False)
    return Contender(run)


def fit(configuration: str, job: Job) -> Contender:
    return Contender(lambda: job.fit(configuration), grad=True)


def predict(configuration: str, job: Job) -> Contender:
    if not any(job.folder.rglob("*.ckpt")):
        job.fit(configuration)
    files = {
        "ckpt_path": next(job.folder.rglob("*.ckpt")),
        "data.predict": job.file,
        "output": job.folder / "out.jsonl",
    }
    options = [f"--{name}={value}" for name, value in (files | {"trainer.accelerator": job.device}).items()]
    return Contender(lambda: gendisc.main(["predict", *options]))


def reading(job: Job) -> Contender:
    return Contender(lambda: gd.data.read(job.file))


def importing(_: Job) -> Contender:
    return Contender(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True))


def races(device: str) -> Iterator[Race]:
    sizes, read = {TEXTS: "3,080 texts", TREEBANK: "2,001 sentences"}, {"reading the file": reading}
    texts = functools.partial(Job, TEXTS, device)
    yield Race("gendisc compare", sizes[TEXTS], texts, {OURS: compare, "scikit-learn": scikit_learn})
    yield Race(
        "gendisc compare", sizes[TREEBANK], functools.partial(Job, TREEBANK, device), {OURS: compare}, baselines=read
    )
    for name, file in CONFIGURATIONS.items():
        make = functools.partial(Job, file, device)
        for step in (fit, predict):
            entrants = {OURS: functools.partial(step, name)}
            yield Race(f"gendisc {step.__name__} {name}", sizes[file], make, entrants, baselines=read)
    baselines = {"importing torch": importing}
    yield Race("gendisc compare, a new process", sizes[TEXTS], texts, {OURS: compare_afresh}, baselines=baselines)
