"""The Numba kernels for full covariance, against plain torch."""

import pytest
import torch

from gendisc_torch.emissions import Gaussian, correlated


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "count"), [(0, 2, 2), (1, 1, 1), (67, 3, 17), (130, 16, 2), (2001, 37, 3), (600, 256, 2)]
)
def test_scores_and_statistics(rows, width, count, tied, dtype, monkeypatch):
    x = 1e5 + 10 * torch.randn(3000, width).double() @ (torch.eye(width) + torch.rand(width, width) / width).double()
    x[:, 2:3] = 5  # which is left out of the density
    x, y = x.to(dtype), torch.arange(3000) % count
    emission = Gaussian(width, count, covariance="full", tied=tied).double()
    emission.update(emission.statistics(x, y))
    x, y, weights = x[:rows], y[:rows], torch.rand(rows, count)
    gappy = x.double().where(torch.rand(x.shape) > 0.1 / width, torch.nan)

    @torch.no_grad()
    def results():
        fresh = Gaussian(width, count, covariance="full", tied=tied)
        return [(emission(own), fresh.statistics(own, y), fresh.statistics(own, weights)) for own in (x, gappy)]

    found = results()
    monkeypatch.setattr(correlated, "_whitening", lambda _: None)
    torch.testing.assert_close(found, results(), rtol=1e-9, atol=1e-7)
