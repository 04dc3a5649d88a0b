import copy
import io
from math import inf, nan

import numpy as np
import pytest
import sklearn.naive_bayes
import torch

import gendisc_torch as gd


@pytest.fixture(params=["dense", "sparse"])
def layout(request, device):
    return lambda x: x.to(device).to_sparse_csr() if request.param == "sparse" else x.to(device)


@pytest.mark.parametrize("alpha", [1.0, 0.1])
def test_agrees_with_scikit_learn(layout, device, alpha):
    x, y, weights = torch.poisson(torch.rand(60, 7).double()), torch.randint(3, (60,)), torch.rand(60).double()
    theirs = sklearn.naive_bayes.MultinomialNB(alpha=alpha).fit(x, y, weights.numpy())
    ours = gd.MultinomialNB(7, 3, alpha=alpha).to(device).fit(layout(x), y.to(device), sample_weight=weights.to(device))
    np.testing.assert_allclose(ours(layout(x)).cpu(), theirs.predict_log_proba(x), atol=1e-12)
    np.testing.assert_allclose(ours.log_joint(layout(x)).cpu(), theirs.predict_joint_log_proba(x), atol=1e-12)
    assert ours.predict(layout(x.long())).tolist() == theirs.predict(x).tolist()


def test_no_multinomial_coefficient():
    model = gd.MultinomialNB(2, 2, alpha=0).fit(torch.tensor([[5.0, 5], [2, 8]]), torch.tensor([0, 1]))
    assert model.emission(torch.tensor([2.0, 2])).exp().tolist() == pytest.approx([0.0625, 0.0256])
    assert model.log_prob(torch.tensor([[2.0, 2]])).exp().item() == pytest.approx((0.0625 + 0.0256) / 2)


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
    assert model.emission.theta.counts.tolist() == [[1, 0], [0, 3]]
    expected = -model(layout(torch.tensor([[1.0, 0], [0, 3]]))).diagonal().mean()
    torch.testing.assert_close(model.loss(layout(x), y), expected)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, 0], [0, -2]], [0, 1], r"x\[1, 1\] is -2.0, but counts are finite and not negative"),
        ([[1, 0], [inf, 0]], [0, 1], r"x\[1, 0\] is inf"),
        ([[1, 0, 0]], [0], r"x of shape \(1, 2\), got \(1, 3\)"),
        ([[1, 0]], [2], r"y\[0\] is 2"),
        ([[1, 0]], [0, 1], r"y of shape \(1,\)"),
        ([[1, 0]], [-100], "no labelled row"),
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
    assert torch.equal(loaded.emission.theta.counts, x.double())
    with torch.autocast("cpu"):
        assert torch.equal(loaded(x), expected)
    assert loaded.double()(x).dtype == torch.float64
