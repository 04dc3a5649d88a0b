"""The models on public data, against the figures that their peers reach."""

import numpy as np
import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.emissions import Categorical, Gaussian, Multinomial, Poisson
from gendisc_torch.interop.crfsuite import CRF
from scripts.benchmarks import corpora


def accuracy(model, train, test):
    return (model.fit(*train).predict(test[0]).numpy() == test[1]).mean()


def test_sms(shared_data):
    shared_data("sms_spam")
    split = corpora.sms()
    assert accuracy(gd.MultinomialNB(7706, 2), *split) == pytest.approx(0.9847, abs=5e-5)
    assert accuracy(gd.BernoulliNB(7706, 2), *split) == pytest.approx(0.9749, abs=5e-5)
    assert accuracy(gd.LogisticRegression(7706, 2), *split) == pytest.approx(0.9758, abs=5e-5)


def test_banking(shared_data):
    shared_data("banking77")
    split = corpora.banking()
    assert accuracy(gd.MultinomialNB(2320, 77), *split) == pytest.approx(0.7958, abs=5e-5)
    assert accuracy(gd.LogisticRegression(2320, 77), *split) > 0.8896 - 0.002


def crfsuite_recipe(read):
    (x, y), (test_x, test_y) = read("train"), read("test")
    return CRF(c1=0.1, c2=0.1, max_iterations=100, all_possible_transitions=True).fit(x, y).predict(test_x), test_y


def test_parts_of_speech(shared_data):
    shared_data("ud_english_ewt")
    assert np.equal(*map(np.concatenate, crfsuite_recipe(corpora.english))).mean() > 0.9452 - 0.002


def test_chunks(shared_data):
    shared_data("conll2000")
    found, gold = (
        {(n, span) for n, row in enumerate(rows) for span in gd.find_spans(row)}
        for rows in crfsuite_recipe(corpora.chunks)
    )
    assert 2 * len(found & gold) / (len(found) + len(gold)) > 0.9289 - 0.002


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
