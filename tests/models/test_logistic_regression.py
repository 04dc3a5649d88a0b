from math import nan

import numpy as np
import pytest
import sklearn.datasets
import sklearn.linear_model
import torch

import gendisc_torch as gd
from gendisc_torch.fitting import design, softmax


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


@pytest.mark.parametrize("class_weight", ["balanced", {0: 3.0}])
@pytest.mark.parametrize("classes", [2, 3])
def test_class_and_sample_weights(device, classes, class_weight):
    x, y, weights = torch.randn(90, 4).double(), (torch.rand(90) ** 2 * classes).long(), torch.rand(90).double()
    theirs = sklearn.linear_model.LogisticRegression(class_weight=class_weight, tol=1e-10).fit(
        x.numpy(), y.numpy(), weights.numpy()
    )
    ours = (
        gd.LogisticRegression(4, classes, class_weight=class_weight)
        .to(device)
        .fit(x.numpy(), y.numpy(), sample_weight=weights.numpy())
    )
    np.testing.assert_allclose(ours.predict_proba(x.numpy()).detach().cpu(), theirs.predict_proba(x.numpy()), atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "classes"), [(1, 1, 2), (33, 16, 2), (70, 17, 3), (2100, 47, 21), (9, 5, 70)]
)
def test_the_shortcuts_equal_autograd(monkeypatch, device, rows, width, classes, sparse, dtype):
    monkeypatch.setattr(design, "_SMALL", 0)
    x, y, weights = (
        50 + torch.randn(rows, width, dtype=dtype),
        torch.randint(classes, (rows,)),
        torch.rand(rows).double(),
    )
    y[1::5], weights[1::5] = -100, 0
    x, y, weights = x.to(device), y.to(device), weights.to(device)
    model, inputs = (
        gd.LogisticRegression(width, classes).to(device, dtype),
        design.Design(x.to_sparse_csr() if sparse else x, 1, weights, center=True),
    )
    torch.nn.init.normal_(model.weight), torch.nn.init.normal_(model.bias)
    loss = model.loss(x - inputs.shift, y, reduction="none").double() @ weights
    for_weight, for_bias = torch.autograd.grad(loss, [model.weight, model.bias])
    value, gradient = softmax.shortcut(inputs, y, classes)(torch.cat([model.weight.T, model.bias[None]]).detach())
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    assert float(value) == pytest.approx(loss.item(), rel=tolerance)
    torch.testing.assert_close(gradient, torch.cat([for_weight.T, for_bias[None]]), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (700, 2), (200, 3), (150, 20), (5, 600)])
def test_errors_equal_autograd(monkeypatch, engine, rows, classes, dtype):
    find_errors = softmax.softmax_errors
    if engine.backend == "triton":
        from gendisc_torch.fitting.backends import triton_cuda

        monkeypatch.setattr(triton_cuda, "_PROGRAMS", 2)
        find_errors = triton_cuda.softmax_errors
    with torch.device(engine.device):
        model = gd.LogisticRegression(1, classes)
        y, weights, bias = torch.randint(classes, (rows,)), torch.rand(rows).double(), torch.randn_like(model.bias)
        scores = torch.randn(rows, len(bias)).double() * 100 ** torch.rand(rows, 1)
    y[1::5], weights[1::5] = -100, 0
    inputs = scores.requires_grad_(), bias.double().requires_grad_()
    loss = torch.nn.functional.nll_loss(model._log_posterior(sum(inputs)), y, reduction="none") @ weights
    found = find_errors(*(own.detach().to(dtype, copy=True) for own in inputs), y, weights)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    expected = loss, *torch.autograd.grad(loss, inputs)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("penalty", [{}, {"l1": 0.5}])
def test_means_that_are_left_to_the_bias(monkeypatch, device, sparse, penalty):
    x, y = problem(3)
    x, y = (x + 0.5 * (x != 0)).to(device), y.to(device)
    expected = gd.LogisticRegression(6, 3, **penalty).to(device, torch.float64).fit(x, y)
    monkeypatch.setattr(design, "_SMALL", 0)
    given = x.to_sparse_csr() if sparse else x
    inputs = design.Design(given, 3, torch.ones_like(x[:, 0]), center=True)
    assert inputs.rows is given and torch.allclose(inputs.mean, x.mean(0))
    model = gd.LogisticRegression(6, 3, **penalty).to(device, torch.float64).fit(given, y)
    assert model.fit_report.objective == pytest.approx(objective(model, x, y), rel=1e-12)
    assert model.fit_report.objective == pytest.approx(expected.fit_report.objective, rel=1e-8)


@pytest.mark.parametrize("column", [-1, 2])
def test_a_stored_column_outside_the_matrix(column):
    x = torch.sparse_csr_tensor([0, 1, 2], [0, column], [1.0, 1], (2, 2), check_invariants=False)
    with pytest.raises(ValueError, match=f"2 columns, but stores one numbered {column}"):
        gd.LogisticRegression(2, 2).fit(x, torch.tensor([0, 1]))


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.01}, {"l1": 1, "l2": 0}, {"l1": 0.1, "l2": 0.1}])
@pytest.mark.parametrize("name", ["breast_cancer", "wine", "digits"])
def test_raw_tables_reach_the_optimum(name, penalty):
    """No single weight can lower the objective: its slope, in units of its column's spread, is zero."""
    x, y = map(torch.tensor, getattr(sklearn.datasets, f"load_{name}")(return_X_y=True))
    model = gd.LogisticRegression(x.shape[1], int(y.max()) + 1, **penalty).double().fit(x, y)
    assert model.fit_report.converged
    slope, for_bias = torch.autograd.grad(
        model.loss(x, y, reduction="sum") + model.penalty(), [model.weight, model.bias]
    )
    slope = slope - for_bias[:, None] * x.mean(0)
    slope = slope.where(model.weight != 0, (slope.abs() - model.l1).clamp(min=0))
    assert max((slope / (1 + x.std(0))).abs().max(), for_bias.abs().max()) < 2e-3
    assert bool((model.weight == 0).any()) >= ("l1" in penalty)


def test_large_correlated_data_in_float32(device):
    y = torch.arange(20_000) % 3
    x = (torch.randn(20_000, 50) + 0.5 * torch.eye(50)[y]) @ (torch.randn(50, 50) / torch.arange(1, 51)[:, None]) + 10
    single, double = (
        gd.LogisticRegression(50, 3).to(device, kind).fit(x.to(device, kind), y.to(device))
        for kind in (torch.float32, torch.float64)
    )
    assert single.fit_report.iterations < 60
    assert single.fit_report.objective == pytest.approx(double.fit_report.objective, rel=1e-6)


def test_warm_start():
    x, y = sklearn.datasets.load_wine(return_X_y=True)
    model = gd.LogisticRegression(13, 3).double()
    cold = model.fit(x, y).fit_report
    warm = model.fit(x, y, warm_start=True).fit_report
    assert warm.history[0] == pytest.approx(cold.objective) and warm.iterations < 4
    torch.nn.init.normal_(model.weight, std=100)
    assert model.fit(x, y, warm_start=True).fit_report.objective == pytest.approx(cold.objective)
    assert model.fit(x, y).fit_report.history == cold.history


def test_a_weighted_sparse_column_is_centred():
    weights = torch.rand(5000).double()
    assert design.Design((1e4 + torch.randn(5000, 1)).to_sparse_csr(), 1, weights, center=True).mean.item() > 9000


def test_fitting_in_inference_mode():
    with torch.inference_mode():
        tags = torch.arange(12).view(3, 4) % 2
        x, allowed = torch.eye(2)[tags], torch.eye(2, dtype=torch.bool)[tags[0]]
        assert torch.equal(gd.LinearCRF(2, 2).fit(x, tags).decode(x), tags)
        assert torch.equal(gd.LogisticRegression(2, 2).fit(x[0], allowed).predict(x[0]), tags[0])
