"""Small tasks that need no file, so that every configuration runs as it is. The texts and the series are made up."""

import random
from typing import Literal

import numpy as np
from sklearn.datasets import load_wine

from gendisc_torch.data import dates, images, tables
from gendisc_torch.data.examples import Examples, Layout

Sample = Literal["requests", "tagged_requests", "wine", "regimes", "noisy_digits"]

_REQUESTS = {
    "travel": ["book a train from CITY to CITY on DAY", "is there a flight to CITY DAY", "how far is CITY from CITY"],
    "weather": ["will it rain in CITY on DAY", "how warm is it in CITY", "is there snow near CITY DAY"],
    "reminder": ["remind me on DAY to book a table", "wake me early DAY", "note that I am in CITY on DAY"],
}
_FILLERS = {
    "CITY": ["Oslo", "Lima", "New York", "Cape Town", "Kyoto", "San Juan", "Accra", "Buenos Aires", "Perth", "Graz"],
    "DAY": ["Monday", "Friday", "next Tuesday", "this weekend", "May 3", "the first of June", "tomorrow"],
}


def load(name: Sample, seed: int = 0) -> Examples:
    if name == "wine":  # UCI's wines, by M. Forina and others, as scikit-learn ships them
        wine = load_wine()
        pairs = zip(wine.data.tolist(), wine.target_names[wine.target].tolist(), strict=True)
        return _table(name, [dict(zip(wine.feature_names, row, strict=True), label=label) for row, label in pairs])
    if name == "noisy_digits":
        return images.from_arrays(name, *(own.numpy() for own in images.noisy_digits(seed=seed)))
    if name == "regimes":
        draw = np.random.default_rng(seed)
        levels = 3 * ((draw.random(1000) < 0.05).cumsum() % 2) + draw.normal(size=1000)
        return _table(name, [{"level": level} for level in levels.tolist()])
    intents, words, tags = _requests(random.Random(seed))
    if name == "requests":
        return _table(
            name, [{"text": " ".join(own), "label": intent} for own, intent in zip(words, intents, strict=True)]
        )
    return Examples(name, words, tags, [[line] * len(own) for line, own in enumerate(words, 1)])


def handwritten(seed: int) -> list[Examples]:
    """Return the training and the test dates."""
    return [
        Examples(
            "dates",
            list(ink.numpy()),
            digits.numpy().astype(str).tolist(),
            [[0] * 8] * len(ink),
            notes=[dates.DESCRIPTION],
        )
        for ink, digits in dates.handwritten_dates(seed=seed)
    ]


def _table(name: str, records: list[dict[str, object]]) -> Examples:
    grid = tables.grid_of(records, list(range(1, len(records) + 1)), name)
    return tables.interpret(name, grid, Layout(), None, labelled="label" in records[0])


def _requests(draw: random.Random) -> tuple[list[str], list[list[str]], list[list[str]]]:
    intents, sentences, tags = draw.choices(list(_REQUESTS), k=600), [], []
    for intent in intents:
        parts = [
            (slot, draw.choice(_FILLERS.get(slot, [slot])).split()) for slot in draw.choice(_REQUESTS[intent]).split()
        ]
        sentences.append([word for _, words in parts for word in words])
        tags.append(
            [
                f"{'BI'[place > 0]}-{slot}" if slot in _FILLERS else "O"
                for slot, words in parts
                for place in range(len(words))
            ]
        )
    return intents, sentences, tags
