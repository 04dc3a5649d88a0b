import copy
import io
from math import inf, nan

import numpy as np
import pytest
import sklearn.mixture
import sklearn.naive_bayes
import torch

import gendisc_torch as gd
from tests.emissions.families import FAMILIES, draw


@pytest.fixture(params=["dense", "sparse"])
def layout(request, device):
    return lambda x: x.to(device).to_sparse_csr() if request.param == "sparse" else x.to(device)


PEERS = {
    "multinomial": (lambda: gd.MultinomialNB(7, 3, alpha=0.1), lambda: sklearn.naive_bayes.MultinomialNB(alpha=0.1)),
    "bernoulli": (lambda: gd.BernoulliNB(7, 3), sklearn.naive_bayes.BernoulliNB),
    "threshold": (lambda: gd.BernoulliNB(7, 3, binarize=1), lambda: sklearn.naive_bayes.BernoulliNB(binarize=1)),
    "categorical": (lambda: gd.CategoricalNB([9] * 7, 3), lambda: sklearn.naive_bayes.CategoricalNB(min_categories=9)),
    "gaussian": (
        lambda: gd.GaussianNB(7, 3, priors=[0.2, 0.3, 0.5]),
        lambda: sklearn.naive_bayes.GaussianNB(priors=[0.2, 0.3, 0.5], var_smoothing=0),
    ),
}


@pytest.mark.parametrize("name", PEERS)
def test_agrees_with_scikit_learn(layout, device, name):
    x, y, weights = torch.poisson(torch.rand(60, 7).double()), torch.randint(3, (60,)), torch.rand(60).double()
    layout = (lambda x: x.to(device)) if name in ("categorical", "gaussian") else layout
    theirs = PEERS[name][1]().fit(x.numpy(), y.numpy(), weights.numpy())
    ours = PEERS[name][0]().to(device).fit(layout(x), y.to(device), sample_weight=weights.to(device))
    np.testing.assert_allclose(ours(layout(x)).cpu(), theirs.predict_log_proba(x.numpy()), atol=1e-12)
    np.testing.assert_allclose(ours.log_joint(layout(x)).cpu(), theirs.predict_joint_log_proba(x.numpy()), atol=1e-12)
    assert ours.predict(layout(x.long())).tolist() == theirs.predict(x.numpy()).tolist()


def test_bayes_rule():
    model = gd.NaiveBayes(gd.emissions.Bernoulli.from_probabilities([[0.3], [0.6]]), priors=[0.3, 0.7])
    assert model.log_prob([[1]]).exp().item() == pytest.approx(0.51)
    assert model.predict_proba([[1]])[0, 0].item() == pytest.approx(0.17647, abs=1e-5)
    x, y = model.sample(50_000)
    assert (x.mean().item(), y.double().mean().item()) == pytest.approx((0.51, 0.7), abs=0.01)


def accuracy(model, x, y):
    return (model.fit(x, y).predict(x) == y).double().mean().item()


@pytest.mark.parametrize("covariance", ["spherical", "diag", "full"])
def test_offset_data(covariance, device):
    y = torch.arange(100_000, device=device) % 2
    x, model = (
        torch.randn(100_000, 2, device=device) + 2 * y[:, None],
        gd.GaussianNB(2, 2, covariance=covariance).to(device),
    )
    assert accuracy(model, x, y) == pytest.approx(accuracy(model, x + 1e6, y), abs=1e-3)
    assert model.emission.covariances.max().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_columns_on_different_scales(covariance):
    y = torch.arange(20_000) % 2
    signal = 0.01 * (torch.randn(20_000, 1) + 2 * y[:, None])
    both = accuracy(gd.GaussianNB(2, 2, covariance=covariance), torch.cat([signal, 1e7 * torch.randn(20_000, 1)], 1), y)
    assert both == pytest.approx(accuracy(gd.GaussianNB(1, 2), signal, y), abs=2e-3)


@pytest.mark.parametrize("constant", [0, 0.1, -3e7])
@pytest.mark.parametrize("options", [{}, {"tied": True}, {"covariance": "full"}, {"covariance": "full", "tied": True}])
def test_constant_columns_are_left_out(options, constant):
    x, query = torch.tensor([[constant, value] for value in (0.0, 2, 1, 3)]), torch.tensor([[1e5, 0], [nan, 0]])
    model = gd.GaussianNB(2, 2, **options).fit(x, [0, 0, 1, 1], sample_weight=[0.3] * 4)
    np.testing.assert_allclose(model.predict_proba(query), [[0.81757, 0.18243]] * 2, atol=1e-5)
    assert (model.sample(3)[0][:, 0] == x[0, 0]).all()
    np.testing.assert_allclose(model.fit(x[[0] * 4], [0, 1, 1, 1]).predict_proba(query), [[0.25, 0.75]] * 2, atol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_batches_equal_one_fit(name, device):
    y, weights = (torch.arange(45) // 15).to(device), torch.rand(45).to(device)
    x, model = draw(name, y.cpu(), 0 if "full" in name else 0.1).to(device), gd.NaiveBayes(FAMILIES[name]()).to(device)
    for rows in torch.arange(45).tensor_split([1, 9, 9, 31]):
        state, model = model.state_dict(), gd.NaiveBayes(FAMILIES[name]()).to(device)
        model.load_state_dict(state)
        model.partial_fit(x[rows], y[rows], sample_weight=weights[rows])
    batched = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(batched, model.fit(x, y, sample_weight=weights).state_dict())


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_a_row_of_weight_zero_changes_nothing(covariance):
    x, y = torch.cat([torch.randn(20, 2), torch.full((1, 2), 1e6)]), torch.arange(21) % 2
    weighted = gd.GaussianNB(2, 2, covariance=covariance).fit(x, y, sample_weight=torch.arange(21) < 20)
    torch.testing.assert_close(
        weighted.state_dict(), gd.GaussianNB(2, 2, covariance=covariance).fit(x[:20], y[:20]).state_dict()
    )


def test_unlabelled_rows_help():
    y = torch.arange(3000) % 3
    x, allowed = draw("diag", y), torch.eye(3, dtype=torch.bool)[y]
    allowed[9:] = True
    allowed[9:100] = ~torch.eye(3, dtype=torch.bool)[(y[9:100] + 1) % 3]  # one class ruled out
    few, model = (
        gd.GaussianNB(3, 3, covariance="full", tied=True).fit(x[:9], y[:9]),
        gd.GaussianNB(3, 3, covariance="full", tied=True),
    )
    best = accuracy(model, x, y)
    reached = [
        (fitted.predict(x) == y).double().mean()
        for fitted in (few, model.fit(x, allowed), copy.deepcopy(few).partial_fit(x[9:]))
    ]
    assert reached[0] + 0.02 < min(reached[1:]) and min(reached[1:]) > best - 0.01


def test_sets_of_one_label_are_counted():
    x, y = torch.poisson(torch.rand(20, 3)), torch.arange(20) % 2
    model = gd.MultinomialNB(3, 2).fit(x, torch.eye(2, dtype=torch.bool)[y])
    assert model.fit_report is None
    torch.testing.assert_close(model.state_dict(), gd.MultinomialNB(3, 2).fit(x, y).state_dict())
    with pytest.raises(ValueError, match=r"classes allowed by y\[1\] is 0"):
        model.fit(x[:2], torch.tensor([[True, True], [False, False]]))


def test_a_mixture_agrees_with_scikit_learn():
    x = draw("full", torch.arange(600) % 3)
    ours = gd.GaussianNB(3, 3, covariance="full").fit(x)
    theirs = sklearn.mixture.GaussianMixture(3, tol=1e-10, reg_covar=0, max_iter=1000, n_init=3, random_state=0).fit(
        x.numpy()
    )
    assert (ours.aic(x), ours.bic(x)) == pytest.approx((theirs.aic(x.numpy()), theirs.bic(x.numpy())), abs=1e-3)


def test_no_smoothing(layout, device):
    model = (
        gd.MultinomialNB(3, 2, alpha=0)
        .to(device)
        .fit(layout(torch.tensor([[2.0, 0, 0], [1, 1, 0]])), torch.tensor([0, 1], device=device))
    )
    query = layout(torch.eye(3))
    np.testing.assert_allclose(model(query).exp().cpu(), [[2 / 3, 1 / 3], [0, 1], [0, 0]], atol=1e-6)
    assert model.predict(query).tolist() == [0, 1, -100]


def test_missing_counts_and_dropped_rows(layout, device):
    x, y = torch.tensor([[1, nan], [0, 3], [-5, inf]]), torch.tensor([0, 1, -100], device=device)
    model = gd.MultinomialNB(2, 2).to(device).fit(layout(x), y)
    assert model.statistics["emission.counts"].tolist() == [[1, 0], [0, 3]]
    expected = -model(layout(torch.tensor([[1.0, 0], [0, 3]]))).diagonal().mean()
    torch.testing.assert_close(model.loss(layout(x), y), expected)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, 0], [0, -2]], [0, 1], r"x\[1, 1\] is -2.0, but counts are finite and not negative"),
        ([[1, 0], [inf, 0]], [0, 1], r"x\[1, 0\] is inf"),
        ([[1, 0, 0]], [0], r"x of shape \(rows, 2\), got \(1, 3\)"),
        ([[1, 0]], [2], r"y\[0\] is 2"),
        ([[1, 0]], [0, 1], r"y of shape \(1,\)"),
        ([[1, 0]], [-100], "no row or step of positive weight"),
    ],
)
def test_bad_data_leaves_the_model_as_it_was(layout, device, x, y, message):
    model = gd.MultinomialNB(2, 2).to(device).fit(layout(torch.eye(2)), torch.arange(2, device=device))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        model.fit(layout(torch.tensor(x).float()), torch.tensor(y, device=device))
    torch.testing.assert_close(model.state_dict(), before)


def test_state_is_whole_and_survives_casts():
    x, model, file = torch.tensor([[257.0, 1], [3, 1001]]), gd.MultinomialNB(2, 2), io.BytesIO()
    with pytest.raises(RuntimeError, match="not fitted"):
        model(x)
    expected = model.fit(x, torch.arange(2))(x)
    torch.save(model.bfloat16().state_dict(), file)
    loaded = gd.MultinomialNB(2, 2)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(loaded.statistics["emission.counts"], x.double())
    with torch.autocast("cpu"):
        assert torch.equal(loaded(x), expected)
    assert loaded.double()(x).dtype == torch.float64
