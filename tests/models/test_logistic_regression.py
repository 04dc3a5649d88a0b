from math import nan

import numpy as np
import pytest
import sklearn.datasets
import sklearn.linear_model
import torch

import gendisc_torch as gd


def problem(classes):
    x = torch.randn(200, 6).double() * (torch.rand(200, 6) > 0.3)
    return x, (x[:, :3] @ torch.randn(3, classes).double() + torch.randn(200, classes)).argmax(1)


def objective(model, x, y):
    return (model.loss(x, y, reduction="sum") + model.penalty()).item()


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("sparse", [False, True])
def test_agrees_with_scikit_learn(device, classes, sparse):
    (x, y), weights = problem(classes), torch.rand(200).double()
    theirs = sklearn.linear_model.LogisticRegression(C=0.5, tol=1e-10, max_iter=1000).fit(x, y, weights.numpy())
    given = x.to(device).to_sparse_csr() if sparse else x.to(device)
    ours = gd.LogisticRegression(6, classes, l2=2).to(device).fit(given, y.to(device), sample_weight=weights.to(device))
    assert ours.fit_report.converged
    np.testing.assert_allclose(ours.weight.numpy(force=True), theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(ours(given).exp().numpy(force=True), theirs.predict_proba(x), atol=1e-4)


def test_l1_reaches_the_optimum_with_exact_zeros():
    x, y = problem(3)
    model = gd.LogisticRegression(6, 3, l2=0, l1=8).double().fit(x, y, tol=1e-12)
    slope, bias_slope = torch.autograd.grad(model.loss(x, y, reduction="sum"), [model.weight, model.bias])
    zero = model.weight == 0
    assert 0 < zero.sum() < zero.numel()
    assert (slope[zero].abs() <= 8).all()
    assert (slope + 8 * model.weight.sign())[~zero].abs().max() < 1e-3
    assert bias_slope.abs().max() < 1e-3
    assert model.fit_report.objective == pytest.approx(objective(model, x, y))


def test_unscaled_columns():
    x, y = (torch.as_tensor(part) for part in sklearn.datasets.load_breast_cancer(return_X_y=True))
    assert objective(gd.LogisticRegression(30, 2).fit(x.float(), y), x, y) == pytest.approx(53.7946, abs=2e-3)


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse_csr])
def test_shifted_feature(layout):
    x = torch.randn(500, 1)
    y = (x[:, 0] > 0).long()
    plain, shifted = (gd.LogisticRegression(1, 2).fit(layout(x + shift), y).predict(x + shift) for shift in (0, 1e4))
    assert (plain == y).float().mean() > 0.98
    assert (plain != shifted).sum() <= 1


def test_large_logit():
    model = gd.LogisticRegression(1, 2)
    torch.nn.init.ones_(model.weight)
    assert model(torch.tensor([[135.0]])).tolist() == [[-135, 0]]


def test_dropped_rows_and_sets_of_labels():
    x, y = problem(3)
    model = gd.LogisticRegression(6, 3).fit(x[1:], y[1:])
    sets = gd.LogisticRegression(6, 3).fit(x, torch.cat([torch.ones(1, 3), torch.eye(3)[y[1:]]]).bool())
    x[0], y[0] = nan, -100
    for other in (sets, gd.LogisticRegression(6, 3).fit(x, y)):
        torch.testing.assert_close(other.weight, model.weight, atol=1e-3, rtol=0)
    torch.testing.assert_close(model.loss(x, y), model.loss(x[1:], y[1:]))
    assert torch.autograd.grad(model.loss(x, y), model.weight)[0].isfinite().all()


@pytest.mark.parametrize(("y", "classes"), [([0, 0, 1, 1], 2), ([1, 1, 1, 1], 3), ([0, 0, 0, 0], 1)])
def test_problems_with_no_finite_optimum_end_without_nan(y, classes):
    x = torch.tensor([[0.0, 5], [1, 5], [2, 5], [3, 5]])
    model = gd.LogisticRegression(2, classes, l2=0).fit(x, torch.tensor(y))
    assert model(x).isfinite().all()
    assert model.predict(x).tolist() == y


def test_the_cap_is_not_convergence():
    with pytest.warns(UserWarning, match="did not converge: max_iter=1 was reached"):
        report = gd.LogisticRegression(6, 3).fit(*problem(3), max_iter=1).fit_report
    assert (report.converged, report.iterations) == (False, 1)


@pytest.mark.parametrize(
    ("x", "y", "weights", "message"),
    [
        ([[0], [nan]], [0, 1], [1, 1], r"x\[1, 0\] is nan, but features are finite"),
        ([[0], [1]], [0, 2], [1, 1], r"y\[1\] is 2"),
        ([[0], [1]], [0, 1], [1, -1], r"sample_weight\[1\] is -1"),
        ([[0], [1]], [0, 1], [0, 0], "no labelled row"),
        ([[0, 1]], [0], [1], "1 features on its last axis"),
        ([[[0], [1]]], [0], [1], r"x of shape \(1, 1\)"),
    ],
)
def test_bad_data(x, y, weights, message):
    with pytest.raises(ValueError, match=message):
        gd.LogisticRegression(1, 2).fit(torch.tensor(x), torch.tensor(y), sample_weight=torch.tensor(weights))
