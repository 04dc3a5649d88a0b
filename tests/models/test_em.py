"""Baum-Welch, and EM for naive Bayes."""

import copy

import numpy as np
import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.emissions import Categorical, Emission, Gaussian, Independent, Poisson
from gendisc_torch.fitting import em
from tests.emissions.families import CLASSES, FAMILIES, draw

pytestmark = pytest.mark.filterwarnings("ignore:.*did not converge")


def sticky(rows, length):
    return (torch.rand(rows, length) < 0.15).cumsum(1).add(torch.arange(rows)[:, None]) % CLASSES


def assert_climbs(report):
    assert min(np.diff(report.history)) > -1e-9 * abs(report.objective)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", [gd.HMM, gd.NaiveBayes])
@pytest.mark.parametrize("labelled", [False, True])
def test_the_objective_never_falls(name, kind, labelled, device):
    states = sticky(5, 20) if kind is gd.HMM else sticky(1, 60)[0]
    allowed = torch.eye(CLASSES, dtype=torch.bool)[states] | (torch.rand(*states.shape, CLASSES) < 0.7)
    x, model = draw(name, states, 0.15).to(device), kind(FAMILIES[name](0.5 if labelled else None)).to(device)
    model.fit(
        x,
        allowed.to(device) if labelled else None,
        sample_weight=torch.rand(len(x), device=device),
        n_init=2,
        max_iter=25,
    )
    assert_climbs(model.fit_report)
    assert model.fit_report.history[-1] > model.fit_report.history[0]


@pytest.mark.parametrize("covariance", ["spherical", "diag", "full"])
def test_the_objective_never_falls_while_variances_collapse(covariance):
    for seed in range(6):
        x = torch.randn(1, 24, 2).double().where(torch.rand(1, 24, 1) < 0.6, torch.randint(2, (1, 24, 2)))
        model = gd.HMM(Gaussian(2, 5, covariance=covariance)).fit(x, n_init=1, seed=seed, max_iter=60)
        assert_climbs(model.fit_report)
        assert model.log_prob(x).item() == pytest.approx(model.fit_report.objective)


@pytest.mark.parametrize("name", ["symbols", "poisson", "spherical", "diag", "full", "tied_full"])
def test_steps_agree_with_hmmlearn(name, engine):
    peers, states = pytest.importorskip("hmmlearn.hmm"), sticky(3, 14)
    x, lengths = draw(name, states), [14, 9, 12]
    ours = (
        gd.HMM(FAMILIES[name](), backend=engine.backend).fit(x, states)
        if engine.device == "cpu"
        else gd.HMM(FAMILIES[name]()).fit(x, states).to(engine.device)
    )
    options = {"n_iter": 2, "tol": -np.inf, "init_params": ""}
    if name == "symbols":
        theirs, tables = peers.CategoricalHMM(3, n_features=5, **options), {"emissionprob_": "probabilities"}
    elif name == "poisson":
        theirs, tables = peers.PoissonHMM(3, **options), {"lambdas_": "rates"}
    else:
        theirs = peers.GaussianHMM(3, name.removesuffix("_full"), covars_prior=0, **options)
        tables = {"means_": "means", "covars_": "covariances"}
    for their_name, our_name in tables.items():
        setattr(theirs, their_name, getattr(ours.emission, our_name).cpu().numpy())
    theirs.startprob_, theirs.transmat_ = (
        ours.start_probabilities.cpu().numpy(),
        ours.transition_probabilities.cpu().numpy(),
    )
    column = x[torch.arange(14) < torch.tensor(lengths)[:, None]].reshape(35, -1).numpy()
    column = column.astype(int) if name in ("symbols", "poisson") else column
    theirs.fit(column, lengths)
    ours.fit(x.to(engine.device), lengths=lengths, max_iter=2, warm_start=True)
    np.testing.assert_allclose(ours.transition_probabilities.cpu(), theirs.transmat_, atol=1e-9)
    assert ours.fit_report.objective == pytest.approx(theirs.score(column, lengths), rel=1e-9)
    data = gd.Packed(column[:, 0] if name == "symbols" else column, lengths).to(engine.device)
    assert (ours.aic(data), ours.bic(data)) == pytest.approx((theirs.aic(column, lengths), theirs.bic(column, lengths)))


@pytest.mark.parametrize("name", ["symbols", "bernoulli", "poisson", "tied_diag", "full", "tied_full", "mixed"])
@pytest.mark.parametrize("kind", [gd.HMM, gd.NaiveBayes])
def test_restarts_as_one_batch_equal_restarts_in_turn(name, kind, monkeypatch):
    x = draw(name, sticky(4, 15) if kind is gd.HMM else sticky(1, 60)[0], 0.1)
    options = {"n_init": 5, "seed": 3, "max_iter": 15, "tol": 0.3, "sample_weight": torch.rand(len(x))}
    calls, expect = [], kind.expect
    monkeypatch.setattr(kind, "expect", lambda *given: calls.append(1) or expect(*given))
    together = kind(FAMILIES[name](0.2)).fit(x, **options)
    assert len(calls) <= 15
    for size in (1, 2):
        monkeypatch.setattr(em, "_stack_size", lambda *_, size=size: size)
        torch.testing.assert_close(kind(FAMILIES[name](0.2)).fit(x, **options).state_dict(), together.state_dict())


def test_seeds_repeat_and_a_refit_forgets():
    x, model = draw("diag", sticky(3, 30)), gd.HMM(FAMILIES["diag"]())

    def run(**options):
        return model.fit(x, max_iter=3, **options).fit_report.history

    assert run(seed=1) == run(seed=1) != run(seed=2)
    assert run(generator=torch.Generator().manual_seed(5)) == run(generator=torch.Generator().manual_seed(5))
    assert run()[-1] == pytest.approx(run(warm_start=True)[0], rel=1e-14)


def test_padded_packed_and_repeated_sequences_agree():
    x, mask = draw("diag", sticky(4, 20)), torch.rand(4, 20) > 0.3
    start = gd.HMM(FAMILIES["diag"]()).fit(x, max_iter=1)

    def run(*data, **options):
        return copy.deepcopy(start).fit(*data, **options, max_iter=4, warm_start=True).state_dict()

    weighted = run(x.where(mask[..., None], torch.inf), mask=mask, sample_weight=[2, 0, 1, 1])
    torch.testing.assert_close(run(gd.Packed.from_sequences([x[row][mask[row]] for row in (0, 0, 2, 3)])), weighted)


def test_stopping():
    model, x = gd.HMM(FAMILIES["diag"]()), draw("diag", sticky(3, 30))
    with pytest.warns(UserWarning, match="HMM.fit did not converge: max_iter=1 was reached") as caught:
        report = model.fit(x, max_iter=1).fit_report
    assert (report.converged, report.iterations, caught[0].filename) == (False, 1, __file__)
    assert model.fit(x).fit_report.converged


def test_states_never_left_or_never_used():
    model = gd.HMM.from_probabilities(Gaussian.from_moments([[0], [1000]], [1, 1]), [0.5, 0.5], [[0.5, 0.5]] * 2)
    for x in ([-1.0, 0, 1], [-1.0, 0, 1, 1000]):
        fitted = copy.deepcopy(model).fit(torch.tensor(x).view(1, -1, 1))
        assert fitted.transition_probabilities.sum(1).tolist() == pytest.approx([1, 1])
        assert fitted.emission.means.isfinite().all() and (fitted.emission.covariances > 0).all()
        assert_climbs(fitted.fit_report)


@pytest.mark.parametrize("part", ["start", "transitions", "emission", "emission.mean", "emission.covariance"])
def test_frozen_parts(part):
    states = sticky(6, 30)
    model = gd.HMM(FAMILIES["full"]()).fit(draw("full", states), states)
    before, free = copy.deepcopy(model.state_dict()), model.count_parameters()
    model.freeze(part).fit(draw("full", states), max_iter=10)
    assert_climbs(model.fit_report)
    for name in (name for name in before if name.endswith(".value")):
        assert torch.equal(model.state_dict()[name], before[name]) == name.startswith(part)
    assert model.count_parameters() < free == model.freeze(part, mode=False).count_parameters()


def test_freezing_needs_a_known_and_fitted_part():
    with pytest.raises(
        ValueError, match=r"expected parts among emission, emission.theta, start, transitions, got 'moves'"
    ):
        gd.HMM(Categorical(2, 2)).freeze("moves")
    with pytest.raises(ValueError, match="must have values"):
        gd.HMM(Categorical(2, 2)).freeze("start")


def test_a_given_emission_is_where_em_starts():
    x = draw("poisson", sticky(5, 60))
    rates = gd.HMM(Poisson.from_rates(2 + torch.eye(3).flip(0))).fit(x).emission.rates
    assert rates.argmax(1).tolist() == [2, 1, 0]


def test_left_to_right():
    states = (torch.arange(40) + torch.randint(-5, 5, (12, 1))).clamp(0, 39) // 10
    x = torch.tensor([3.0, 0, 3, 6])[states, None] + torch.randn(12, 40, 1) / 2
    allowed = torch.eye(4) + torch.ones(3).diag(1)
    model = gd.HMM(Gaussian(1, 4), allowed_transitions=allowed, allowed_starts=[1, 0, 0, 0], transition_alpha=1).fit(x)
    assert torch.equal(model.transition_probabilities > 0, allowed > 0)
    assert (model.decode(x) == states).double().mean() > 0.99
    assert model.count_parameters() == 3 + 4 + 4


def test_a_few_tags_name_the_states():
    states = sticky(20, 50)
    allowed = torch.eye(3, dtype=torch.bool)[states] | (torch.rand(20, 50, 1) > 0.02)
    x = draw("poisson", states)
    assert (gd.HMM(FAMILIES["poisson"]()).fit(x, allowed).decode(x) == states).double().mean() > 0.95


def test_states_that_differ_only_in_variance():
    true = gd.HMM.from_probabilities(
        Gaussian.from_moments([[0], [0]], [1, 9]), [0.5, 0.5], [[0.98, 0.02], [0.02, 0.98]]
    )
    x = true.sample(1, 3000)[0]
    assert gd.HMM(Gaussian(1, 2)).fit(x).fit_report.objective > true.log_prob(x).item()


class Exponential(Emission):
    """A user's emission, with only the four methods."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("rate", torch.ones(num_classes))

    def forward(self, x):
        return self.rate.log() - self.rate * x[..., None]

    def statistics(self, x, weights):
        return {"count": weights.sum(0), "total": x.double() @ weights}

    def update(self, statistics):
        self.rate.copy_(statistics["count"] / statistics["total"])

    def sample(self, classes, *, generator=None):
        return torch.empty(classes.shape).exponential_(generator=generator) / self.rate[classes]


def test_a_users_own_emission():
    states = sticky(10, 200) % 2
    x = torch.empty(10, 200).exponential_() / torch.tensor([1.0, 20])[states]
    counted, found = gd.HMM(Exponential(2)).fit(x, states), gd.HMM(Exponential(2)).fit(x, tol=1e-2)
    assert counted.emission.rate.tolist() == pytest.approx([1, 20], rel=0.1)
    assert sorted(found.emission.rate.tolist()) == pytest.approx([1, 20], rel=0.1)
    assert found.log_prob(x).sum().item() == pytest.approx(found.fit_report.objective, rel=1e-5)
    assert found.sample(2, 5)[0].shape == (2, 5)

    table = torch.stack([x.flatten(), states.flatten() + torch.randn(2000)], 1)
    mixed = gd.NaiveBayes(Independent([Exponential(2), Gaussian(1, 2)], [0, [1]])).fit(table, tol=1e-2)
    assert sorted(mixed.emission.parts[0].rate.tolist()) == pytest.approx([1, 20], rel=0.2)

    before = copy.deepcopy(found.state_dict())
    with pytest.raises(ValueError, match="NaN"):
        found.fit(-x)
    torch.testing.assert_close(found.state_dict(), before)


def test_a_model_fitted_in_inference_mode_can_be_trained():
    x = draw("diag", sticky(2, 20))
    with torch.inference_mode():
        model = gd.HMM(FAMILIES["diag"]()).fit(x, max_iter=2)
    model.make_trainable().log_prob(x).sum().backward()
    assert all(parameter.grad.any() for parameter in model.emission.parameters())
