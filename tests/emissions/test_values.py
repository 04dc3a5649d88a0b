"""Each family's densities against SciPy, and its own corner cases."""

from math import nan

import numpy as np
import pytest
import scipy.stats
import torch

import gendisc_torch as gd
from gendisc_torch.emissions import Bernoulli, Categorical, Gaussian, Independent, Multinomial, Poisson


def test_the_textbook_document_has_no_multinomial_coefficient():
    emission = Multinomial.from_probabilities([[0.5, 0.5], [0.2, 0.8]])
    assert emission(torch.tensor([2.0, 2])).exp().tolist() == pytest.approx([0.0625, 0.0256])
    assert emission.sample(torch.tensor([0, 1]), total_count=7).sum(1).tolist() == [7, 7]


def test_poisson_with_large_counts_in_float32():
    rates, x = np.array([[3e6, 0.5], [3.001e6, 0.0]]), np.array([[3e6, 0], [3_000_500, 2]])
    expected = scipy.stats.poisson.logpmf(x[:, None], rates).sum(-1)
    np.testing.assert_allclose(Poisson.from_rates(rates)(torch.tensor(x).float()), expected, rtol=1e-6)


def test_bernoulli_with_certain_features():
    emission, x = (
        Bernoulli.from_probabilities([[1, 0.25], [0.5, 0]]),
        torch.tensor([[1, 1], [0, 0], [nan, 0], [1, nan]]),
    )
    np.testing.assert_allclose(emission(x).exp(), [[0.25, 0], [0, 0.5], [0.75, 1], [1, 0.5]], rtol=1e-6)
    with pytest.raises(ValueError, match=r"x\[1\] is 2.0, but values lie from 0 to 1 unless binarize is set"):
        emission(torch.tensor([0, 2.0]))


def test_a_symbol_is_checked_against_its_own_column():
    with pytest.raises(ValueError, match=r"x\[1, 1\] is 2, but symbols"):
        gd.CategoricalNB([3, 2], 2).fit([[2, 1], [0, 2]], [0, 1])


def test_impossible_symbols_are_never_drawn():
    emission = Categorical.from_probabilities([[0, 0.25, 0, 0.75, 0], [0, 0, 0, 0, 1]])
    counts = emission.sample(torch.zeros(20_000, dtype=torch.long)).bincount(minlength=5)
    assert counts[[0, 2, 4]].sum() == 0
    assert scipy.stats.chisquare(counts[[1, 3]], [5000, 15000]).pvalue > 0.01


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("rows", [40, 30_000])
def test_gaussian_marginals(rank, tied, rows):
    means, factors = 1e4 + np.random.default_rng(0).normal(size=(2, 4)), torch.randn(2, 4, 4).double()
    matrices = (factors @ factors.mT + torch.eye(4)).numpy()[[0, 0 if tied else 1]]
    given = [matrices[:, 0, 0], np.einsum("kii->ki", matrices), matrices][rank]
    matrices = given if rank == 2 else np.eye(4) * given.reshape(2, -1, 1)
    emission, x = (
        Gaussian.from_moments(means, given[0] if tied else given, tied=tied),
        1e4 + torch.randn(rows, 4).double(),
    )
    np.testing.assert_allclose(emission.covariances, given[0] if tied else given, atol=1e-12)
    for gaps in ([], [1], [0, 3], [0, 1, 2]):
        x[len(gaps) :: 4, gaps] = nan
        seen = np.delete(np.arange(4), gaps)
        normals = [scipy.stats.multivariate_normal(means[k, seen], matrices[k][np.ix_(seen, seen)]) for k in range(2)]
        expected = np.stack([normal.logpdf(x[len(gaps) :: 4, seen]) for normal in normals], 1)
        np.testing.assert_allclose(emission(x)[len(gaps) :: 4], expected, rtol=1e-9)


def test_spherical_variance():
    x = torch.randn(50, 4).double() * torch.arange(1, 5)
    model = gd.GaussianNB(4, 1, covariance="spherical").fit(x, torch.zeros(50).long())
    assert model.emission.covariances.item() == pytest.approx((x - x.mean(0)).square().sum().item() / 200)


@pytest.mark.parametrize("floor", [1e-4, 0])
def test_collapse_stays_positive_definite(floor):
    x = torch.tensor([[1.0, 2], [2, 4], [3, 6]])
    model = gd.GaussianNB(2, 1, covariance="full", variance_floor=floor).fit(x, [0, 0, 0])
    assert torch.linalg.eigvalsh(model.emission.covariances).min() > 0
    np.testing.assert_allclose(model.emission.covariances[0], np.cov(x.T, bias=True), rtol=1e-3)
    assert model.log_prob(x).isfinite().all()


def test_distant_classes_keep_their_own_variance():
    y = torch.arange(2000) % 2
    x = 1e8 * y[:, None] + torch.randn(2000, 1).double()
    np.testing.assert_allclose(gd.GaussianNB(1, 2).fit(x, y).emission.covariances, 1, rtol=0.15)


def test_full_covariance_keeps_no_table_of_rows_by_classes_by_features():
    emission, x, kept = (
        Gaussian.from_moments(torch.randn(20, 30), torch.eye(30).expand(20, -1, -1)),
        torch.randn(4000, 30),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: kept.append(saved.numel()) or saved, lambda saved: saved
    ):
        scores = emission(x.requires_grad_())
    assert sum(kept) < 3 * x.numel()
    torch.testing.assert_close(torch.autograd.grad(scores[:, 0].sum(), x)[0], emission.means[0].float() - x)


def test_a_mixed_table_is_the_sum_of_its_parts():
    real, symbols, counts, y = (
        torch.randn(40, 2),
        torch.randint(3, (40,)),
        torch.poisson(torch.rand(40, 2)),
        torch.arange(40) % 2,
    )
    x = torch.cat([real, symbols[:, None], counts], 1)

    def parts():
        return [Gaussian(2, 2), Categorical(3, 2), Multinomial(2, 2)]

    expected = sum(
        gd.NaiveBayes(part).fit(own, y).emission(own)
        for part, own in zip(parts(), (real, symbols, counts), strict=True)
    )
    torch.testing.assert_close(gd.NaiveBayes(Independent(parts())).fit(x, y).emission(x), expected)
    backwards = x.flip(1).to_sparse_csr()
    model = gd.NaiveBayes(Independent(parts(), [[4, 3], 2, [1, 0]])).fit(backwards, y)
    torch.testing.assert_close(model.emission(backwards), expected)
    assert model.sample(5, total_count=4)[0][:, :2].sum(1).tolist() == [4] * 5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Categorical.from_probabilities([[0.5, 0.5], [0.5, 0.4]]), r"sum of probabilities\[1\] is 0.9"),
        (lambda: Categorical.from_probabilities([[1.5, -0.5]]), r"probabilities\[0, 0\] is 1.5"),
        (lambda: Poisson.from_rates([1, 2]), r"rates with 2 axes, got shape \(2,\)"),
        (lambda: Gaussian.from_moments([[0, 0]], [[1, 0]]), r"covariances\[0, 1\] is 0.0"),
        (
            lambda: Gaussian.from_moments([[0, 0]], [[[1, 2], [2, 1]]]),
            "matrix 0 is not symmetric and positive definite",
        ),
        (lambda: Gaussian.from_moments([[0, 0]], [[[1, 0.5], [0, 1]]]), "matrix 0 is not symmetric"),
        (lambda: Gaussian(2, 2, covariance="tied"), "spherical, diag or full"),
        (lambda: Multinomial(2, 2, alpha=-1), "alpha of at least 0"),
        (lambda: Independent([Gaussian(2, 2), Poisson(1, 3)]), "one number of classes"),
        (lambda: Independent([Gaussian(2, 2), Poisson(1, 2)], [[0, 1], [1]]), "once each"),
        (lambda: Independent([Gaussian(2, 2), Poisson(1, 2)], [[0], [1, 2]]), "part 0 takes 2 columns"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_infinities_are_not_taken_for_missing_once_whitened():
    with pytest.raises(ValueError, match=r"x\[0, 0\] is inf"):
        Gaussian.from_moments([[0, 0]], torch.eye(2), tied=True)(torch.full((1, 2), torch.inf))


def test_large_integers_are_not_rounded():
    x, y = 1_700_000_000 + torch.tensor([[0], [1], [4], [5]]), [0, 0, 1, 1]
    assert gd.GaussianNB(1, 2).fit(x, y).predict(x).tolist() == y


def test_a_sequence_without_its_batch_axis_is_refused():
    with pytest.raises(ValueError, match=r"x of shape \(batch, time, 2\), got \(9, 2\)"):
        gd.HMM(Gaussian(2, 2)).fit(torch.randn(9, 2))
