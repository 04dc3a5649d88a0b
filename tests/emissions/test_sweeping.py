"""The Triton kernel for missing values under full covariance, against plain torch."""

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.emissions import Gaussian, correlated

sweeping = pytest.importorskip("gendisc_torch.emissions.sweeping")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("width", [2, 7] + [33, 64] * (DEVICE == "cuda"))
def test_scores_gradients_and_statistics(width, tied, monkeypatch):
    x = torch.randn(300, width).double() @ (torch.eye(width) + torch.rand(width, width)).double()
    x[:, 1] = 5  # which is left out of the density
    x, y, emission = (
        x.to(DEVICE),
        torch.arange(300, device=DEVICE) % 2,
        Gaussian(width, 2, covariance="full", tied=tied),
    )
    emission.to(DEVICE).update(emission.statistics(x, y))
    x = x[: 200 if DEVICE == "cuda" else 6]
    x = x.where(torch.rand_like(x) < torch.linspace(0, 1, len(x), device=DEVICE)[:, None], torch.nan).requires_grad_()
    weights, leaves = torch.rand_like(x[:, :2]), [x, *emission.make_trainable().double().parameters()]

    monkeypatch.setattr(correlated, "_whitening", lambda _: None)

    def results(kernel):
        monkeypatch.setattr(correlated, "_sweeping", lambda _: kernel)
        scores = emission(x)
        with torch.no_grad():
            statistics = emission.statistics(x, weights)
        return scores, torch.autograd.grad(scores, leaves, weights - 0.5), statistics

    torch.testing.assert_close(results(sweeping), results(None))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("gap", [False, True])
def test_a_fit_names_an_infinite_value(tied, gap, monkeypatch):
    """It makes a class's mean NaN, which must not pass for a column of missing values."""
    monkeypatch.setattr(correlated, "_whitening", lambda _: None)
    monkeypatch.setattr(correlated, "_sweeping", lambda _: sweeping)
    x, y = torch.randn(3, 4, 3, device=DEVICE), torch.arange(12, device=DEVICE).view(3, 4) % 2
    model = gd.HMM(Gaussian(3, 2, covariance="full", tied=tied).to(DEVICE)).fit(x, y)
    x[2, 1, 2], x[0, 0, 0] = torch.inf, torch.nan if gap else 0
    for options in ({"tags": y}, {}, {"warm_start": True}):
        with pytest.raises(ValueError, match=r"x\[2, 1, 2\] is inf, but"):
            model.fit(x, **options)
