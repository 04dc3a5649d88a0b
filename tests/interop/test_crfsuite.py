import inspect
import pickle
import random
from math import nan
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from gendisc_torch.interop.crfsuite import CRF


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("sklearn_crfsuite")


@pytest.fixture(scope="module")
def corpus():
    """Every kind of token and of value, and an empty sequence."""
    draw, X, y = random.Random(0), [], []
    for length in [0, 1, *range(2, 9)] * 5:
        labels = [draw.choice(["N", "V"] if time % 2 else ["D", "N", "ADJ"]) for time in range(length)]
        words = [draw.choice([label.lower(), label.lower() + "s", "x"]) for label in labels]
        y.append(labels)
        X.append(
            [
                [word, "bias", word]
                if draw.random() < 0.1
                else {
                    "bias": 1,
                    "w": word,
                    "short": len(word) < 2,
                    "size": draw.random() + len(word),
                    "in": {"last": word[-1], "n": 0.5},
                    "letters": list(word),
                }
                for word in words
            ]
        )
    return X, y


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"c1": 0.1, "c2": 0.1, "all_possible_transitions": True},
        {"c1": 0.5, "c2": 0.01, "all_possible_states": True},
        {"min_freq": 6, "c2": 0.2},
    ],
)
def test_agrees_with_crfsuite(peer, corpus, options):
    X, y = corpus
    ours, theirs = (kind(**options, delta=1e-9, epsilon=1e-9).fit(X, y) for kind in (CRF, peer.CRF))
    assert ours.training_log_.last_iteration["loss"] == pytest.approx(
        theirs.training_log_.last_iteration["loss"], rel=1e-6
    )
    assert CRF(**options).fit(X, y).fit_report_.objective == pytest.approx(ours.fit_report_.objective, rel=1e-4)
    assert ours.classes_ == theirs.classes_
    for name in ("state_features_", "transition_features_"):
        mine, expected = getattr(ours, name), getattr(theirs, name)
        assert {key: mine.get(key, 0) for key in mine | expected} == pytest.approx(
            {key: expected.get(key, 0) for key in mine | expected}, abs=5e-3
        )
        assert abs(len(mine) - len(expected)) <= 2
    X = [*X, [{"w": "unseen"}, {}]]
    for mine, expected in zip(*(np.concatenate(model.predict_marginals(X)) for model in (ours, theirs)), strict=True):
        assert mine == pytest.approx(expected, abs=2e-3)
    assert ours.predict(X[:-1]).tolist() == theirs.predict(X[:-1]).tolist()
    assert ours.predict([X[3], X[3]]).shape == theirs.predict([X[3], X[3]]).shape
    assert ours.score(*corpus) == pytest.approx(theirs.score(*corpus))


@pytest.mark.parametrize("keep", [lambda value: True, lambda value: not isinstance(value, list | dict)])
def test_a_corpus_is_read_as_its_sentences_are(corpus, keep):
    def simplified(token):
        return {key: value for key, value in token.items() if keep(value)} if isinstance(token, dict) else token

    X, model = [list(map(simplified, row)) for row in corpus[0]] * 3, CRF().fit(*corpus)
    assert model.predict(X).tolist() == list(map(model.predict_single, X))
    alone = [token for row in X for token in model.predict_marginals_single(row)]
    assert list(np.concatenate(model.predict_marginals(X))) == list(map(pytest.approx, alone))
    lazy = [[iter(token) if isinstance(token, list) else token for token in row] for row in X]
    assert model.predict(lazy).tolist() == model.predict(X).tolist()


def test_has_the_same_arguments(peer):
    assert list(inspect.signature(CRF).parameters) == list(inspect.signature(peer.CRF).parameters)
    assert CRF().get_params() == peer.CRF().get_params()


def test_item_sequences_and_generators(peer, corpus):
    import pycrfsuite

    X, y = corpus
    X = [[token if isinstance(token, dict) else token[:2] for token in row] for row in X]  # it would drop a repeat
    expected = CRF().fit(X, y).state_features_
    assert CRF().fit(map(pycrfsuite.ItemSequence, X), iter(y)).state_features_ == pytest.approx(expected, abs=1e-3)


def test_cloning_pickling_and_grid_search(peer, corpus):
    from sklearn.metrics import make_scorer
    from sklearn_crfsuite.metrics import flat_f1_score

    X, y = corpus
    for scoring in (None, make_scorer(flat_f1_score, average="weighted")):
        search = GridSearchCV(
            CRF(max_iterations=30), {"c2": [1000, 0.1]}, cv=3, scoring=scoring, error_score="raise"
        ).fit(X, y)
        assert search.best_params_ == {"c2": 0.1}
    model = search.best_estimator_
    loaded = pickle.loads(pickle.dumps(model))
    assert (loaded.state_features_, loaded.predict_single(X[5])) == (model.state_features_, model.predict_single(X[5]))
    assert clone(model).classes_ is None
    with pytest.raises(NotFittedError):
        clone(model).predict(X)
    assert model.state_features_ != model.set_params(c2=5).fit(X, y).state_features_


def test_both_weights_of_a_negative_feature_are_learned():
    model = CRF().fit([[{"v": -1}], [{"v": 1}]], [["A"], ["B"]])
    assert model.state_features_["v", "A"] < 0 < model.state_features_["v", "B"]
    marginals = model.predict_marginals_single([{"v": 1000}, {"v": -1000}])
    assert marginals == [pytest.approx({"A": 0, "B": 1}), pytest.approx({"A": 1, "B": 0})]


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_vector_is_numeric_features(kind):
    model = CRF().fit([[{"a": kind([0.1, 0.2]), "b": 1}, {"a": kind([0.3, -1])}]], [["A", "B"]])
    plain = CRF().fit([[{"a:0": 0.1, "a:1": 0.2, "b": 1}, {"a:0": 0.3, "a:1": -1}]], [["A", "B"]])
    assert model.attributes_ == ["a:0", "a:1", "b"] and model.state_features_ == plain.state_features_


def test_odd_text_survives_a_file(tmp_path):
    X, y = [[{"w": "a\nb"}, {"w": "\x00 --> \t"}]], [["A\n", "B"]]
    CRF(model_filename=tmp_path / "model").fit(X, y)
    loaded = CRF(model_filename=str(tmp_path / "model"))
    assert set(loaded.state_features_) == {("w:a\nb", "A\n"), ("w:\x00 --> \t", "B")}
    assert loaded.predict(X).tolist() == y and [path.name for path in tmp_path.iterdir()] == ["model"]


def test_crfsuites_own_file_is_refused(peer, tmp_path):
    peer.CRF(model_filename=str(tmp_path / "model")).fit([[{"w": "a"}]], [["A"]])
    with pytest.raises(ValueError, match="CRFsuite's own format"):
        CRF(model_filename=tmp_path / "model").predict([[{"w": "a"}]])


@pytest.mark.parametrize(
    ("X", "y", "options"),
    [
        ([[{"w": "a"}, {"w": "b"}]], [["A", "A"]], {}),
        ([[{"w": "a"}, {"w": "b"}], []], [["A", "B"], []], {"c2": 0}),
        ([[{}, {}]], [["A", "A"]], {"c1": 99}),
    ],
)
def test_degenerate_data_end_with_a_result(X, y, options):
    model = CRF(**options).fit(X, y)
    assert model.predict(X).tolist() == y and model.fit_report_.converged
    assert len(model.predict([])) == 0 and model.predict_single([]) == []


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        ([[{}], [{}]], [["A"]], {}, "X has 2 sequences, but y has 1"),
        ([[{}], [{}, {}]], [["A"], ["A"]], {}, r"X\[1\] has 2 tokens, but y\[1\] has 1"),
        ([[{}], [{}, {"v": nan}]], [["A"], ["A", "B"]], {}, r"X\[1\]\[1\]: feature 'v' is nan"),
        ([[{"v": {"w": None}}]], [["A"]], {}, r"X\[0\]\[0\]: feature 'v:w' is None"),
        ([["word"]], [["A"]], {}, r"X\[0\]\[0\]: the token is 'word'"),
        ([{"w": "a"}], [["A"]], {}, r"X\[0\] is a dict"),
        ([[{}]], [[None]], {}, r"y\[0\] is \[None\]"),
        ([[]], [[]], {}, "no token"),
        ([[{}]], [["A"]], {"algorithm": "l2sgd"}, "algorithm='l2sgd' is not supported"),
        ([[{}]], [["A"]], {"pa_type": 1}, "pa_type is not an option"),
        ([[{}]], [["A"]], {"c1": -1}, "c1 of at least 0"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(X, y, options, message):
    model = CRF().fit([[{"w": "a"}, {"w": "b"}]], [["P", "Q"]])
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X, y)
    assert model.predict_single([{"w": "b"}]) == ["Q"]


def test_a_saved_model_still_opens():
    """This file is never made again: a later release must read it as it is."""
    model = CRF(model_filename=Path(__file__).with_name("crfsuite_format_1.model"))
    assert (model.classes_, model.attributes_) == (["D", "N"], ["w:the", "w:cat", "n"])
    assert model.predict_single([{"w": "the"}, {"n": 3}]) == ["D", "N"]
