"""What must hold for every emission."""

import copy
import io
from math import inf, nan

import pytest
import torch

import gendisc_torch as gd
from tests.emissions.families import CLASSES, COUNTS, FAMILIES, draw

every_family = pytest.mark.parametrize("name", FAMILIES)
smooth_in_x = pytest.mark.parametrize(
    "name", [name for name in FAMILIES if name not in ("symbols", "columns", "mixed")]
)


def fitted(name, rows=60, alpha=None):
    y = torch.arange(rows) % CLASSES
    x, emission = draw(name, y), FAMILIES[name](alpha).double()
    emission.update(emission.statistics(x, y))
    return emission, x, y


@every_family
def test_hard_soft_and_merged_statistics_agree(name, device):
    y, weights, emission = torch.randint(CLASSES, (4, 10)), torch.rand(4, 10), FAMILIES[name]().to(device)
    x = draw(name, y, 0 if "full" in name else 0.2)
    x[0, 0], weights[0, 0], y[:2] = -inf, 0, y[:2] % 2  # rubbish that does not count; a class absent from one half
    x, y, weights = x.to(device), y.to(device), weights.to(device)
    whole = emission.statistics(x, y, sample_weight=weights)
    soft = torch.eye(CLASSES, device=device)[y] * weights[..., None]
    torch.testing.assert_close(emission.statistics(x, soft), whole)
    torch.testing.assert_close(
        emission.merge(emission.statistics(x[:2], soft[:2]), emission.statistics(x[2:], soft[2:])), whole
    )
    assert {values.dtype for values in whole.values()} == {torch.float64}


@every_family
@pytest.mark.parametrize("missing", [0, 0.2])
def test_no_smoothing_is_the_maximum_likelihood(name, missing):
    """At the estimate, the likelihood's gradient in every trainable direction is zero."""
    y, weights = torch.arange(200) % CLASSES, torch.rand(200).double()
    x = draw(name, y, missing)
    model = gd.NaiveBayes(FAMILIES[name](0)).fit(x, y, sample_weight=weights, tol=1e-13).make_trainable().double()
    likelihood = model.log_joint(x).gather(1, y[:, None])[:, 0] @ weights
    for gradient in torch.autograd.grad(likelihood, list(model.parameters())):
        assert gradient.abs().max() < 1e-4


@every_family
def test_samples_give_the_parameters_back(name, device):
    emission, x, _ = fitted(name, alpha=5)
    emission, x, y = emission.to(device), x.to(device), (torch.arange(90_000, device=device) % CLASSES).view(300, 300)
    drawn = [emission.sample(y, generator=torch.Generator(device).manual_seed(1)) for _ in range(2)]
    assert torch.equal(*drawn)
    other = FAMILIES[name](0).to(device)
    other.update(other.statistics(drawn[0], y))
    assert (other(x) - emission(x)).abs().mean() < 0.05


@every_family
def test_shapes_dtypes_and_wholly_missing_rows(name, device):
    emission, x, _ = fitted(name)
    expected, x, emission = emission(x), x.to(device), emission.to(device).bfloat16()
    with torch.autocast(device):
        scores = emission(x.float().unflatten(0, (6, 10)))
    torch.testing.assert_close(scores.cpu(), expected.float().view(6, 10, CLASSES), atol=1e-4, rtol=1e-5)
    assert emission(x[0]).shape == (CLASSES,) and emission(x[:0]).shape == (0, CLASSES)
    assert emission(torch.full_like(x[:2], nan)).abs().max() < 1e-9


@smooth_in_x
def test_differentiable_in_the_input(name):
    emission, x, _ = fitted(name)
    x = (x[:5].clamp(0.1, 0.9)).requires_grad_()
    gaps = torch.rand(x.shape) < 0.3

    def score(x):
        return emission(x.masked_fill(gaps, nan))

    assert torch.autograd.gradcheck(score, x, check_forward_ad="full" not in name)
    assert torch.autograd.gradgradcheck(score, x)
    torch.testing.assert_close(torch.func.vmap(emission)(x), emission(x))


@every_family
def test_differentiable_in_the_parameters(name):
    emission, x, y = fitted(name)
    names, values = zip(*emission.make_trainable().double().named_parameters(), strict=True)
    x = draw(name, y[:6], 0.2)

    def score(*values):
        return torch.func.functional_call(emission, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(score, [0.1 * torch.randn_like(value).requires_grad_() for value in values])


@every_family
def test_valid_under_any_optimiser(name):
    emission, x, y = fitted(name)
    counted, optimiser = (
        emission(x),
        torch.optim.AdamW(emission.make_trainable().parameters(), lr=50.0, weight_decay=0.01),
    )
    torch.testing.assert_close(emission(x), counted)
    for _ in range(5):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(emission(x), y).backward()
        optimiser.step()
    trained = emission(x)
    assert trained.isfinite().all() and not torch.allclose(trained, counted)
    if name == "symbols":
        torch.testing.assert_close(emission(torch.arange(5)).exp().sum(0), torch.ones(CLASSES).double())

    torch.save(emission.state_dict(), file := io.BytesIO())
    loaded = FAMILIES[name]().double()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(loaded(x), trained)
    assert not list(loaded.make_trainable(False).parameters())
    torch.testing.assert_close(loaded(x), trained)
    emission.update(emission.statistics(x, y))
    torch.testing.assert_close(emission(x), counted)


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.parametrize("alpha", [0, 1])
def test_sparse_equals_dense(name, alpha, device):
    y = torch.arange(9, device=device) % CLASSES
    x, query = (draw(name, y.cpu(), 0.2).to(device) for _ in range(2))
    x[y == 0, 1], x[y == 1, 2] = 0, 1  # without smoothing, these give probabilities of 0 and of 1
    dense, sparse = (gd.NaiveBayes(FAMILIES[name](alpha)).to(device).fit(form, y) for form in (x, x.to_sparse_csr()))
    torch.testing.assert_close(sparse.emission(query.to_sparse_csr()), dense.emission(query))
    assert not dense.emission(query).isnan().any()


@pytest.mark.parametrize("name", COUNTS)
def test_sparse_input_is_differentiable(name):
    emission, x, _ = fitted(name)
    dense, sparse = x.clone().requires_grad_(), x.to_sparse_csr().requires_grad_()
    (emission(dense).square().sum() + emission(sparse).square().sum()).backward()
    torch.testing.assert_close(sparse.grad.to_dense(), dense.grad * (x != 0))


@pytest.mark.parametrize("family", [gd.emissions.Multinomial, gd.emissions.Bernoulli, gd.emissions.Poisson])
def test_sparse_input_is_never_densified(family):
    size = 400_000  # dense, this would take 640 GB
    x = torch.sparse_csr_tensor(torch.arange(size + 1), torch.arange(size) % 2, torch.ones(size), (size, size))
    y = torch.arange(size) % 2
    assert torch.equal(gd.NaiveBayes(family(size, 2)).fit(x, y).predict(x), y)


@every_family
def test_bad_values_are_named_and_change_nothing(name, device):
    y = torch.arange(12).view(3, 4) % CLASSES
    x, y = draw(name, y).to(device), y.to(device)
    model = gd.HMM(FAMILIES[name]().to(device)).fit(x, y)
    before, mask = copy.deepcopy(model.state_dict()), y < 2
    place = (2, 1) if name == "symbols" else (2, 1, 2)
    x[place] = inf
    calls = [lambda: model.fit(x, y), lambda: model.fit(x, mask=mask), lambda: model.fit(x, warm_start=True)]
    for call in calls + [lambda: model.log_prob(x)] * (device == "cpu"):
        with pytest.raises(ValueError, match=rf"x\{list(place)} is inf, but"):
            call()
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("name", ["columns", "bernoulli", "poisson", "tied_full", "mixed"])
def test_a_large_batch_scores_as_its_rows_do(name):
    emission, x = fitted(name)[0], draw(name, torch.arange(50) % CLASSES)
    x[0, 2] += 2000 * (name == "poisson")  # beyond the table of factorials, in the first block only
    rows = torch.randint(1, 50, (200_000,)).index_fill(0, torch.tensor(0), 0)
    torch.testing.assert_close(emission(large := x[rows]), emission(x)[rows])
    large[199_998, 2] = inf
    with pytest.raises(ValueError, match=r"x\[1, 99998, 2\] is inf, but"):
        emission(large.view(2, 100_000, -1))


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "symbols"])
def test_wrong_width(name):
    y = torch.arange(6) % CLASSES
    for labels in (y, None):
        with pytest.raises(ValueError, match=r"x of shape \(rows, \d\), got \(6, 2\)"):
            gd.NaiveBayes(FAMILIES[name]()).fit(draw(name, y)[:, :2], labels)
