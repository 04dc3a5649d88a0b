"""Public data for the benchmarks and the tests, with the features of the published baselines."""

import csv
import gzip
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sklearn.feature_extraction.text import CountVectorizer

from gendisc_torch.data import read_conllu
from gendisc_torch.data.token_features import shape

FOLDER = Path(os.environ.get("GENDISC_DATA", Path(__file__).parents[3] / "shared" / "data"))

Labelled = tuple[Any, Any]


def count_words(train: Sequence[Sequence[str]], test: Sequence[Sequence[str]]) -> list[Labelled]:
    """Turn two lists of (label, text) into word counts and class numbers."""
    words, names = CountVectorizer().fit(text for _, text in train), sorted({label for label, _ in train})
    return [
        (words.transform(text for _, text in rows), [names.index(label) for label, _ in rows]) for rows in (train, test)
    ]


def banking() -> list[Labelled]:
    with (
        gzip.open(FOLDER / "banking77/train.csv.gz", "rt", encoding="utf-8", newline="") as train,
        open(FOLDER / "banking77/test.csv", encoding="utf-8", newline="") as test,
    ):
        return count_words(
            *([(row["category"], row["text"]) for row in csv.DictReader(file)] for file in (train, test))
        )


def sms() -> list[Labelled]:
    """Every fifth message is for testing."""
    with gzip.open(FOLDER / "sms_spam/SMSSpamCollection.gz", "rt", encoding="utf-8") as file:
        rows = [line.split("\t", 1) for line in file]
    return count_words([row for number, row in enumerate(rows) if number % 5 != 4], rows[4::5])


def feature_dicts(words: Sequence[str], parts_of_speech: Sequence[str] = ()) -> list[dict[str, Any]]:
    """A bias; the word, its affixes and its shape; its neighbours' words and shapes; and any nearby parts of speech."""
    own, tokens = [{"word": word.lower(), "shape": shape(word)} for word in words], []
    for time, word in enumerate(word.lower() for word in words):
        token: dict[str, Any] = {"bias": 1.0, **own[time]}
        for size in (1, 2, 3):
            token |= {f"prefix{size}": word[:size], f"suffix{size}": word[-size:]}
        for offset, edge in ((-1, "BOS"), (1, "EOS")):
            inside = 0 <= time + offset < len(words)
            token |= (
                {f"{offset:+}{key}": value for key, value in own[time + offset].items()} if inside else {edge: True}
            )
        near = range(max(0, time - 2), min(len(parts_of_speech), time + 3))
        tokens.append(token | {f"{other - time:+}pos": parts_of_speech[other] for other in near})
    return tokens


def english(part: str) -> Labelled:
    sentences = read_conllu(FOLDER / f"ud_english_ewt/en_ewt-ud-{part}.conllu.gz")
    return [feature_dicts(sentence.words) for sentence in sentences], [list(sentence.tags) for sentence in sentences]


def chunks(part: str) -> Labelled:
    with gzip.open(FOLDER / f"conll2000/{part}.txt.gz", "rt", encoding="utf-8") as file:
        columns = [
            list(zip(*map(str.split, block.splitlines()), strict=True)) for block in file.read().strip().split("\n\n")
        ]
    return [feature_dicts(words, tags) for words, tags, _ in columns], [list(labels) for *_, labels in columns]
