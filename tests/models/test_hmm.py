from math import log, nan

import numpy as np
import pytest
import torch

import gendisc_torch as gd


def symbol_hmm(symbols=2, states=2, alpha=None, **options):
    return gd.HMM(gd.emissions.Categorical(symbols, states, alpha=alpha), transition_alpha=alpha, **options)


@pytest.fixture
def textbook(engine):
    model = symbol_hmm(alpha=0, backend=engine.backend).to(engine.device)
    counts = {"start": [1, 1], "transitions": [[9, 1], [1, 9]], "symbols": [[8, 2], [3, 7]]}
    model.update({name: torch.tensor(values) for name, values in counts.items()})
    return model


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
    assert model.transitions().exp().tolist() == model.emission.theta().exp().tolist() == [[0.5, 0.5], [0, 1]]
    assert model.start().exp().tolist() == [1, 0]


def test_counts_join_across_holes_and_not_across_rows(device):
    tags = torch.tensor([[-100, 0, -100, 1], [1, 1, 5, 5]], device=device)
    x, lengths = torch.tensor([[9, 0, 9, 1], [1, 0, 9, 9]], device=device), torch.tensor([4, 2])
    padded = symbol_hmm().to(device).fit(x, tags, lengths=lengths)
    assert padded.transitions.counts.tolist() == [[0, 1], [0, 1]]
    assert padded.start.counts.tolist() == [1, 1]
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


def test_a_column_is_not_a_sequence():
    with pytest.raises(ValueError, match="no sequence has two steps"):
        symbol_hmm().fit(torch.zeros(9, 1).long(), torch.zeros(9, 1).long())
