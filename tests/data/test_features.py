import datetime

import numpy as np
import sklearn.feature_extraction
import torch

from gendisc_torch.data import TokenVectorizer, handwritten_dates, rich_features
from gendisc_torch.data.token_features import context_features


def test_vectorizer_equals_describing_every_token():
    train, test = [["The", "cat", "sat"], [], ["Sat"], ["A", "cat", "9"]], [["cat", "The", "dog"], ["sat"]]

    def describe(sentences):
        for words in sentences:
            for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
                names = [
                    *(f"<{name}" for name in context_features(before)),
                    *(f">{name}" for name in context_features(after)),
                ]
                yield dict.fromkeys([*rich_features(word), *names], 1)

    oracle = sklearn.feature_extraction.DictVectorizer(sparse=False).fit(describe(train))
    vectorizer = TokenVectorizer(rich_features, neighbours=True).fit(train)
    ours = [vectorizer.transform(sentences).values.to_dense() for sentences in (train, test)]
    # The columns may come in any order, so compare how many features each pair of tokens shares.
    np.testing.assert_array_equal(
        ours[1] @ ours[0].T, oracle.transform(describe(test)) @ oracle.transform(describe(train)).T
    )
    assert vectorizer.transform(train).lengths.tolist() == [3, 0, 1, 3]


def test_dates_are_real_repeatable_and_share_no_image():
    (train, digits), (test, _) = handwritten_dates(seed=1)
    assert train.shape == test.shape == (500, 8, 32)
    assert {datetime.date.fromisoformat("".join(map(str, row))).year for row in digits.tolist()} == set(
        range(1990, 2000)
    )
    assert torch.cdist(train.flatten(0, 1), test.flatten(0, 1)).min() > 0.01
    assert torch.equal(handwritten_dates(seed=1)[0][0], train)
    assert not torch.equal(handwritten_dates(seed=2)[0][0], train)
