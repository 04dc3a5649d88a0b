"""Tagging tasks, with features for all four models."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gendisc_torch.chain import Packed
from gendisc_torch.data import TokenVectorizer, core_features, handwritten_dates, read_conllu, rich_features
from gendisc_torch.data.dates import DESCRIPTION

MOST_TAGS = 500
"""Universal Dependencies has 17. More than this in a file is taken for a wrong column."""


@dataclass
class Split:
    counts: Packed  # what naive Bayes and the HMM see
    features: Packed  # what logistic regression and the CRF see
    tags: Tensor  # one for each step; num_tags for a tag that training never saw

    def to(self, device: torch.device) -> "Split":
        return Split(self.counts.to(device), self.features.to(device), self.tags.to(device))


@dataclass
class Task:
    description: str
    units: tuple[str, str]  # what a sequence and a step are called
    num_tags: int
    train: Split
    test: Split


def dates(seed: int) -> Task:
    """Read the digits of handwritten dates."""
    splits = []
    for ink, digits in handwritten_dates(seed=seed):
        steps = Packed.from_sequences(ink.unbind())
        splits.append(Split(steps, steps, digits.flatten()))
    return Task(DESCRIPTION, ("dates", "digits"), 10, *splits)


def treebank(train_path: Path, test_path: Path | None, seed: int) -> Task:
    """Tag the words of a CoNLL-U file with their parts of speech."""
    train = read_conllu(train_path)
    if test_path is not None:
        test, scored_on = read_conllu(test_path), repr(test_path.name)
    else:
        if len(train) < 2:
            raise ValueError(f"{train_path}: one sentence cannot be split for training and testing; give --test")
        random.Random(seed).shuffle(train)
        held_out = max(1, len(train) // 5)
        train, test, scored_on = (
            train[held_out:],
            train[:held_out],
            f"a fifth of its sentences, held out with seed {seed}",
        )
    numbers = {tag: number for number, tag in enumerate(sorted({tag for sentence in train for tag in sentence.tags}))}
    if len(numbers) > MOST_TAGS:
        raise ValueError(f"{train_path}: column 4 holds {len(numbers)} different tags, over the limit of {MOST_TAGS}")
    if all(len(sentence.words) == 1 for sentence in train):
        raise ValueError(f"{train_path}: no training sentence has two words, so there are no transitions to learn")

    words = [sentence.words for sentence in train]
    vectorizers = TokenVectorizer(core_features).fit(words), TokenVectorizer(rich_features, neighbours=True).fit(words)
    splits = []
    for sentences in (train, test):
        counts, features = (
            vectorizer.transform([sentence.words for sentence in sentences]) for vectorizer in vectorizers
        )
        tags = [numbers.get(tag, len(numbers)) for sentence in sentences for tag in sentence.tags]
        splits.append(Split(counts, features, torch.tensor(tags)))
    description = (
        f"Parts of speech, learned from {train_path.name!r} and scored on {scored_on}. The generative models see "
        "each word, its shape and its last three letters. The discriminative ones, which overlapping features do not "
        "mislead, also see more affixes and the two neighbours."
    )
    return Task(description, ("sentences", "words"), len(numbers), *splits)
