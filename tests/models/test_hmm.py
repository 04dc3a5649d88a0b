from math import inf, log, nan

import numpy as np
import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.emissions import Categorical, Gaussian


def symbol_hmm(symbols=2, states=2, alpha=None, **options):
    return gd.HMM(gd.emissions.Categorical(symbols, states, alpha=alpha), transition_alpha=alpha, **options)


@pytest.fixture
def textbook(engine):
    emission = Categorical.from_probabilities([[0.8, 0.2], [0.3, 0.7]])
    return gd.HMM.from_probabilities(emission, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], backend=engine.backend).to(
        engine.device
    )


def test_known_values(textbook, engine):
    def rows(*values):
        return torch.tensor(values, device=engine.device)

    assert textbook.log_prob(rows([0, nan])).item() == pytest.approx(log(0.55))
    assert textbook.log_prob(rows([0, -7], [1, 99]), lengths=rows(1, 1)).sum().item() == pytest.approx(
        -1.39634, abs=1e-5
    )
    posterior = textbook(rows([0, 1, 1]))
    assert posterior.filtered()[0, 0, 0].item() == pytest.approx(0.72727, abs=1e-5)
    assert posterior.marginals()[0, 0, 0].item() == pytest.approx(0.36798, abs=1e-5)
    assert textbook.log_joint(rows([0, 5, 1]), rows([0, -100, 1])).item() == pytest.approx(log(0.5 * 0.8 * 0.1 * 0.7))


def test_counting_without_smoothing():
    model = symbol_hmm(alpha=0).fit(torch.tensor([[0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 1]]))
    assert model.transition_probabilities.tolist() == model.emission.probabilities.tolist() == [[0.5, 0.5], [0, 1]]
    assert model.start().exp().tolist() == [1, 0]


def test_counts_join_across_holes_and_not_across_rows(device):
    tags = torch.tensor([[-100, 0, -100, 1], [1, 1, 5, 5]], device=device)
    x, lengths = torch.tensor([[9, 0, 9, 1], [1, 0, 9, 9]], device=device), torch.tensor([4, 2])
    padded = symbol_hmm().to(device).fit(x, tags, lengths=lengths)
    assert padded.statistics["transitions"].tolist() == [[0, 1], [0, 1]]
    assert padded.statistics["start"].tolist() == [1, 1]
    packed = symbol_hmm().to(device).fit(*(gd.Packed(values.flatten()[:6], lengths) for values in (x, tags)))
    torch.testing.assert_close(packed.state_dict(), padded.state_dict())


def test_a_state_never_seen_keeps_valid_distributions():
    model = symbol_hmm(states=3, alpha=0).fit(torch.tensor([[0, 1]]), torch.tensor([[0, 1]]))
    for table in (model.transitions(), model.emission.theta()):
        assert table.exp().sum(1).tolist() == pytest.approx([1, 1, 1])


def test_agrees_with_hmmlearn():
    theirs = pytest.importorskip("hmmlearn.hmm").CategoricalHMM(4, n_features=6)
    x = torch.randint(6, (5, 40))
    ours = symbol_hmm(6, 4).double().fit(x, (x + torch.randint(2, x.shape)) % 4)
    theirs.startprob_, theirs.transmat_, theirs.emissionprob_ = (
        part().exp().numpy() for part in (ours.start, ours.transitions, ours.emission.theta)
    )
    column, lengths = x.reshape(-1, 1).numpy(), [40] * 5
    assert ours.log_prob(x).sum().item() == pytest.approx(theirs.score(column, lengths), rel=1e-12)
    np.testing.assert_allclose(ours(x).marginals().flatten(0, 1), theirs.predict_proba(column, lengths), atol=1e-12)
    assert ours.log_joint(x, ours.decode(x)).sum().item() == pytest.approx(theirs.decode(column, lengths)[0], rel=1e-12)


@pytest.mark.parametrize("symbol", [2, -1, 0.5])
def test_symbol_out_of_range(symbol):
    model, bad = symbol_hmm().fit(torch.tensor([[0, 1]]), torch.tensor([[0, 1]])), torch.tensor([[0, symbol]])
    for call in (model.log_prob, lambda x: model.fit(x, torch.tensor([[0, 1]]))):
        with pytest.raises(ValueError, match=rf"x\[0, 1\] is {symbol}, but symbols are whole numbers from 0 to 1"):
            call(bad)


@pytest.mark.parametrize("tags", [None, torch.zeros(9, 1).long()])
def test_a_column_is_not_a_sequence(tags):
    with pytest.raises(ValueError, match="no sequence has two steps"):
        symbol_hmm().fit(torch.zeros(9, 1).long(), tags)


def test_partly_labelled(textbook, engine):
    x = torch.tensor([[0, 1]], device=engine.device)
    first, both = (torch.tensor([[[False, True], [free, True]]], device=engine.device) for free in (True, False))
    assert (textbook.log_joint(x, both) - textbook.log_joint(x, first)).exp().item() == pytest.approx(63 / 65)
    with pytest.warns(UserWarning, match="max_iter=1"):
        textbook.fit(x, first, max_iter=1)
    np.testing.assert_allclose(textbook.statistics["transitions"].cpu(), [[0, 0], [2 / 65, 63 / 65]])


def test_underflow_with_a_zero_transition(engine):
    emission = Gaussian.from_moments([[0], [30]], [1, 1])
    model = gd.HMM.from_probabilities(emission, [1, 0], [[0.5, 0.5], [0, 1]], backend=engine.backend).to(engine.device)
    x = torch.tensor([0.0, 30, 30, 0, 0, 0, 0, 0], device=engine.device).view(1, 8, 1)
    assert model.log_prob(x).item() == pytest.approx(-912.2035, abs=1e-3)
    assert model.decode(x).tolist() == [[0] * 8]
    assert model(x).marginals()[0, :, 0].tolist() == pytest.approx([1] * 8)


def test_slow_underflow_survives_a_saved_state(device):
    model = gd.HMM.from_probabilities(
        Categorical.from_probabilities([[0.9, 0.1], [0.1, 0.9]]), [0.5, 0.5], torch.eye(2)
    )
    model, x = model.to(device), (torch.arange(1200, device=device) >= 400).long()[None]
    assert model.log_prob(x).item() == pytest.approx(-1006.0156, abs=1e-3)
    assert model.decode(x).all()
    past = model.filter(x[:, :400])
    assert (past.log_prob + model.filter(x[:, 400:], state=past.state).log_prob).item() == pytest.approx(
        -1006.0156, abs=0.02
    )


def test_a_million_steps_in_float32(device):
    emission = Gaussian.from_moments([[0.0], [1], [2]], [1, 1, 1])
    model = gd.HMM.from_probabilities(emission, [0.2, 0.3, 0.5], 0.97 * torch.eye(3) + 0.01).to(device)
    x = model.sample(1, 1_000_000)[0]
    assert x.dtype == torch.float32
    assert (model(x).marginals() - model(x.double()).marginals()).abs().max() < 1e-5
    assert model(x).expected_counts()[2].double().sum().item() == pytest.approx(999_999, rel=1e-6)


def test_impossible_sequence():
    model = gd.HMM.from_probabilities(Categorical.from_probabilities(torch.eye(2)), [1, 0], torch.eye(2))
    assert model.log_prob([[0, 0], [0, 1]]).tolist() == [0, -inf]
    with pytest.raises(ValueError, match="sequence 1 is impossible"):
        model.fit([[0, 0], [0, 1]])


@pytest.mark.parametrize("packed", [False, True])
def test_filtering_goes_on_from_a_state(textbook, engine, packed):
    x, cuts = torch.randint(2, (3, 6), device=engine.device), torch.tensor([0, 2, 6], device=engine.device)
    early, whole = torch.arange(6, device=engine.device) < cuts[:, None], textbook.filter(x)

    def go(mask, state):
        return (
            textbook.filter(gd.Packed(x[mask], mask.sum(1)), state=state)
            if packed
            else textbook.filter(x, mask=mask, state=state)
        )

    past = go(early, None)
    rest = go(~early, past.state)
    torch.testing.assert_close(
        rest.probabilities.values if packed else rest.probabilities[~early], whole.probabilities[~early]
    )
    torch.testing.assert_close(past.log_prob + rest.log_prob, textbook.log_prob(x))
    torch.testing.assert_close(rest.state.float(), whole.state.float())


def test_forecasts_and_sampled_futures(device):
    moves = torch.tensor([[0.9, 0.1], [0.3, 0.7]]).double()
    model = gd.HMM.from_probabilities(Categorical.from_probabilities([[0.8, 0.2], [0.3, 0.7]]), [1, 0], moves).to(
        device
    )
    past = model.filter([[0, 1, 1]])
    expected = torch.stack([past.probabilities[0, -1].double().cpu() @ moves.matrix_power(n) for n in (1, 2, 3)])
    np.testing.assert_allclose(model.forecast(past.state, 3)[0].cpu(), expected, atol=1e-6)
    x, states = model.sample(40_000, 3, state=past.state)
    np.testing.assert_allclose(states.double().mean(0).cpu(), expected[:, 1], atol=0.01)
    np.testing.assert_allclose(x.double().mean(0).cpu(), expected @ torch.tensor([0.2, 0.7]).double(), atol=0.01)
    assert not model.sample(50, 2)[1][:, 0].any()


def test_counted_tags_must_respect_structural_zeros():
    model = symbol_hmm(allowed_transitions=[[1, 1], [0, 1]], allowed_starts=[1, 0])
    assert model.fit([[0, 1, 1]], [[0, 0, 1]]).transition_probabilities[1].tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"tags\[0, 3\] is 0, but moving from state 1 to that state is not allowed"):
        model.fit([[0, 1, 1, 0]], [[0, 1, -100, 0]])
    with pytest.raises(ValueError, match=r"tags\[1, 0\] is 1, but starting in"):
        model.fit([[0, 1], [0, 1]], [[0, 1], [1, 1]])


def test_training_keeps_structural_zeros():
    emission = Gaussian.from_moments([[0.0], [1]], [1, 1])
    model, x = gd.HMM.from_probabilities(emission, [1, 0], [[0.5, 0.5], [0, 1]]), 2 + torch.randn(4, 9, 1)
    optimiser, before = (
        torch.optim.AdamW(model.freeze("emission.covariance").make_trainable().parameters(), 0.1),
        model.log_prob(x).sum(),
    )
    for _ in range(20):
        optimiser.zero_grad()
        (-model.log_prob(x).sum()).backward()
        optimiser.step()
    assert model.log_prob(x).sum() > before + 10
    assert model.transition_probabilities[1].tolist() == [0, 1] and model.emission.covariances.tolist() == [1, 1]
    assert all(parameter.isfinite().all() for parameter in model.parameters())
