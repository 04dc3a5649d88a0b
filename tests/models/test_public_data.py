"""The generative models on public data, against the figures that their peers reach."""

import csv
import gzip

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer

import gendisc_torch as gd
from gendisc_torch.emissions import Categorical, Gaussian, Multinomial, Poisson


def accuracy(model, train, test):
    return (model.fit(*train).predict(test[0]).numpy() == test[1]).mean()


def counted(train, test):
    """Turn two lists of (label, text) into word counts and class numbers."""
    words, names = CountVectorizer().fit(text for _, text in train), sorted({label for label, _ in train})
    return [
        (words.transform(text for _, text in rows), [names.index(label) for label, _ in rows]) for rows in (train, test)
    ]


@pytest.fixture(scope="module")
def banking(shared_data):
    with (
        gzip.open(shared_data("banking77/train.csv.gz"), "rt", encoding="utf-8", newline="") as train,
        open(shared_data("banking77/test.csv"), encoding="utf-8", newline="") as test,
    ):
        return counted(*([(row["category"], row["text"]) for row in csv.DictReader(file)] for file in (train, test)))


def test_sms(shared_data):
    with gzip.open(shared_data("sms_spam/SMSSpamCollection.gz"), "rt", encoding="utf-8") as file:
        rows = [line.split("\t", 1) for line in file]
    split = counted([row for number, row in enumerate(rows) if number % 5 != 4], rows[4::5])
    assert accuracy(gd.MultinomialNB(7706, 2), *split) == pytest.approx(0.9847, abs=5e-5)
    assert accuracy(gd.BernoulliNB(7706, 2), *split) == pytest.approx(0.9749, abs=5e-5)


def test_banking(banking):
    assert accuracy(gd.MultinomialNB(2320, 77), *banking) == pytest.approx(0.7958, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "least"),
    [("pima-indians-diabetes.csv", 0.7591), ("ionosphere.csv", 0.8860), ("sonar.csv", 0.7067), ("bupa.data", 0.5797)],
)
def test_numeric_tables(shared_data, name, least):
    table = np.loadtxt(shared_data(f"uci/{name}"), str, delimiter=",")
    x, y, folds = (
        table[:, :-1].astype(float),
        np.unique(table[:, -1], return_inverse=True)[1],
        np.arange(len(table)) % 5,
    )
    right = [
        accuracy(gd.GaussianNB(x.shape[1], 2), *[(x[rows], y[rows]) for rows in (folds != k, folds == k)])
        for k in range(5)
    ]
    assert np.average(right, weights=np.bincount(folds)) > least - 5e-5


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("file", "column", "family", "states", "loss"),
    [
        ("earthquakes/earthquakes.csv", 1, Poisson, 2, 341.8787),
        ("earthquakes/earthquakes.csv", 1, Poisson, 3, 328.5275),
        ("old_faithful/geyser.csv", 1, Gaussian, 2, 1092.3995),
        ("old_faithful/geyser.csv", 1, Gaussian, 3, 1050.3262),
    ],
)
def test_series_from_the_default_start(shared_data, file, column, family, states, loss, seed):
    x = np.loadtxt(shared_data(file), delimiter=",", skiprows=1, usecols=[column]).reshape(1, -1, 1)
    model = gd.HMM(family(1, states)).fit(x, seed=seed)
    assert model.fit_report.converged
    assert -model.log_prob(x).item() == pytest.approx(loss, abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_the_geysers_coded_durations_do_not_collapse_a_state(shared_data):
    x = np.loadtxt(shared_data("old_faithful/geyser.csv"), delimiter=",", skiprows=1, usecols=[1, 2])[None]
    emission = Gaussian.from_moments([[55, 4], [80, 2], [80, 4]], torch.tensor([50, 1e-3]).diag().expand(3, 2, 2))
    model, objectives = gd.HMM(emission), []
    for _ in range(30):
        objectives.append(model.fit(x, max_iter=1, warm_start=True).fit_report.objective)
        assert torch.linalg.eigvalsh(model.emission.covariances).min() > 1e-6
    assert min(np.diff(objectives)) > -1e-8


def test_lambda_phage_segments(shared_data):
    bases = "".join(shared_data("lambda_phage/lambda_virus.fa").read_text().splitlines()[1:])
    x = torch.tensor([["ACGT".index(base) for base in bases]])
    model = gd.HMM(Categorical(4, 2)).fit(x)
    assert -model.fit_report.objective == pytest.approx(66678.0713, abs=1e-3)
    assert (model.decode(x)[0].diff().nonzero()[:, 0] + 1).tolist() == [176, 22499, 31224, 33186, 38365, 46493]


def test_a_tagger_for_unseen_words(shared_data):
    splits = [
        gd.data.read_conllu(shared_data(f"ud_english_ewt/en_ewt-ud-{part}.conllu.gz")) for part in ("train", "test")
    ]
    words, names = (
        [[sentence.words for sentence in split] for split in splits],
        sorted({tag for s in splits[0] for tag in s.tags}),
    )
    tags = [torch.tensor([names.index(tag) for sentence in split for tag in sentence.tags]) for split in splits]
    train, test = map(gd.data.TokenVectorizer(gd.data.core_features).fit(words[0]).transform, words)
    model = gd.HMM(Multinomial(train.values.shape[1], 17, alpha=0.1), transition_alpha=0.1).fit(train, tags[0])
    assert (model.decode(test).values == tags[1]).double().mean() > 0.92
