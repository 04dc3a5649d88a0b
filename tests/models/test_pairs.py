"""From each generative model to its discriminative twin, and the loss between them."""

import io
from math import inf

import pytest
import sklearn.datasets
import torch

import gendisc_torch as gd
from gendisc_torch.emissions import Categorical, Gaussian, Poisson, feature_maps
from tests.emissions.families import CLASSES, COUNTS, FAMILIES, draw
from tests.models.test_em import Exponential, sticky


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_twins_have_the_same_posterior(name, dtype, device):
    states = sticky(6, 20)
    x, mask, states = draw(name, states).to(device, dtype), torch.rand(6, 20, device=device) > 0.2, states.to(device)
    x = x + 1e6 if name not in (*COUNTS, "symbols", "columns", "mixed") else x
    hmm, bayes = (
        gd.HMM(FAMILIES[name]()).to(device).fit(x, states),
        gd.NaiveBayes(FAMILIES[name]()).to(device).fit(x[mask], states[mask]),
    )
    crf, logistic = hmm.to_crf(), bayes.to_logistic_regression()
    assert_same(crf(x, mask=mask).marginals(), hmm(x, mask=mask).marginals())
    assert_same(logistic.predict_proba(x[~mask]), bayes.predict_proba(x[~mask]))
    if name in COUNTS:
        assert_same(logistic.predict_proba(x[0].to_sparse_csr()), bayes.predict_proba(x[0]))


@pytest.mark.parametrize("name", FAMILIES)
def test_fitting_can_start_from_the_twin(name):
    states = sticky(8, 12)
    x = draw(name, states)
    for model, data in (
        (gd.HMM(FAMILIES[name]()), (x, states)),
        (gd.NaiveBayes(FAMILIES[name]()), (x.flatten(0, 1), states.flatten())),
    ):
        model.fit(*data)
        twin = model.to_crf(l2=0.1) if isinstance(model, gd.HMM) else model.to_logistic_regression(l2=0.1)
        start, warm = twin.loss(*data, reduction="sum") + twin.penalty(), twin.fit(*data, warm_start=True).fit_report
        cold = twin.fit(*data).fit_report
        assert warm.history[0] < min(start.item() + 1e-3, cold.history[0])
        assert warm.objective == pytest.approx(cold.objective, rel=1e-4)


@pytest.mark.parametrize("make", [gd.GaussianNB, gd.BernoulliNB, gd.MultinomialNB])
def test_digits_with_constant_and_nearly_constant_pixels(make):
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    model = make(64, 10).fit(x[:1000], y[:1000])
    assert_same(model.to_logistic_regression().predict_proba(x[1000:]), model.predict_proba(x[1000:]))


def test_large_poisson_counts():
    model = gd.NaiveBayes(Poisson.from_rates([[1e7], [1.0003e7]]), priors=[0.4, 0.6])
    x = model.sample(100)[0]
    assert_same(model.to_logistic_regression().predict_proba(x), model.predict_proba(x))


def test_two_class_multinomial_weights():
    model = gd.MultinomialNB(3, 2).fit(torch.poisson(3 * torch.rand(9, 3)), torch.arange(9) % 2)
    twin, theta = model.to_logistic_regression(), model.emission.probabilities
    assert twin.feature_map is None
    assert twin.weight[0].tolist() == pytest.approx((theta[1] / theta[0]).log().tolist())
    assert twin.bias.tolist() == pytest.approx(torch.tensor([4 / 5]).log().tolist())


def test_a_twin_is_whole_in_its_state_and_arguments():
    y = torch.arange(30) % CLASSES
    x = 1e6 + draw("full", y).float()
    twin = gd.GaussianNB(3, CLASSES, covariance="full").fit(x, y).to_logistic_regression()
    torch.save(twin.state_dict(), file := io.BytesIO())
    loaded = gd.LogisticRegression(9, CLASSES, feature_map=feature_maps.Quadratic(3, "full"))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(loaded(x), twin(x))
    assert_same(loaded.float().predict_proba(x), twin.predict_proba(x))


def test_zero_transitions_become_constraints():
    hmm = gd.HMM.from_probabilities(
        Categorical.from_probabilities([[0.8, 0.2], [0.3, 0.7]]), [1, 0], [[0.5, 0.5], [0, 1]]
    )
    crf, x = hmm.to_crf(), torch.tensor([[0, 1, 0, 0]])
    assert_same(crf(x).marginals(), hmm(x).marginals())
    assert all(parameter.isfinite().all() for parameter in crf.parameters())
    crf.fit(x, torch.tensor([[0, 0, 1, 1]]))
    assert crf(x).log_prob(torch.tensor([[0, 1, 0, 0]])).item() == -inf
    with pytest.raises(ValueError, match=r"x\[0, 1\] is 2, but symbols"):
        crf(torch.tensor([[0, 2]]))


def test_what_has_no_twin_is_refused_by_name():
    with pytest.raises(ValueError, match=r"probabilities\[0, 1\] is 0.0, but .* alpha above 0"):
        gd.MultinomialNB(2, 2, alpha=0).fit([[1, 0], [1, 1]], [0, 1]).to_logistic_regression()
    with pytest.raises(ValueError, match=r"priors\[2\] is 0.0"):
        gd.MultinomialNB(2, 3).fit([[1, 0], [1, 1]], [0, 1]).to_logistic_regression()
    with pytest.raises(TypeError, match="Exponential has no log_linear method"):
        gd.HMM(Exponential(2)).fit(torch.rand(1, 4), [[0, 1, 0, 1]]).to_crf()


def test_the_hybrid_loss_is_the_stated_mixture():
    states = sticky(4, 6)
    x, tags = draw("diag", states), states.where(torch.rand(4, 6) > 0.2, -100)
    hmm, bayes = (
        gd.HMM(FAMILIES["diag"]()).fit(x, states),
        gd.NaiveBayes(FAMILIES["diag"]()).fit(x[0], torch.arange(6) % 3),
    )
    torch.testing.assert_close(
        hmm.hybrid_loss(x, tags, 0.3), 0.7 * hmm.loss(x, tags) - 0.3 * hmm.log_joint(x, tags).mean()
    )
    x, y = x[1], torch.tensor([0, 1, -100, 2, 0, 1])
    joint = torch.nn.functional.nll_loss(bayes.log_joint(x), y)
    torch.testing.assert_close(bayes.hybrid_loss(x, y, 0.3), 0.7 * bayes.loss(x, y) + 0.3 * joint)
    unknown = torch.ones(6, 3, dtype=torch.bool)
    torch.testing.assert_close(bayes.hybrid_loss(x, unknown, 0.3, reduction="none"), -0.3 * bayes.log_prob(x))
    with pytest.raises(ValueError, match="w from 0 to 1"):
        bayes.hybrid_loss(x, y, 2)


def test_the_hybrid_loss_ends_at_the_count_and_at_the_twin():
    y = torch.arange(300) % CLASSES
    x, losses = draw("full", y), []
    for w in (1, 0.1, 0):
        model = gd.NaiveBayes(Gaussian(3, CLASSES, tied=True)).fit(x, y).make_trainable().double()
        optimiser = torch.optim.LBFGS(model.parameters(), max_iter=300, line_search_fn="strong_wolfe")

        def closure(model=model, w=w):
            model.zero_grad()
            (loss := model.hybrid_loss(x, y, w)).backward()
            return loss

        optimiser.step(closure)
        losses.append(model.loss(x, y).item())
    assert losses[0] == pytest.approx(model.fit(x, y).loss(x, y).item())
    assert losses[0] > losses[1] > losses[2]
    assert losses[2] == pytest.approx(gd.LogisticRegression(3, CLASSES, l2=0).fit(x, y).loss(x, y).item(), rel=1e-4)
