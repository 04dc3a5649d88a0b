from math import nan

import pytest
import torch

import gendisc_torch as gd


@pytest.fixture
def corpus():
    tags = (torch.arange(6) + torch.randint(3, (30, 1))) % 3
    return torch.eye(4)[tags].double() + torch.randn(30, 6, 4), tags, torch.randint(7, (30,))


@pytest.mark.parametrize("partial", [False, True])
def test_fit_reaches_a_stationary_point_of_the_stated_objective(corpus, device, partial):
    x, tags, lengths = (part.to(device) for part in corpus)
    if partial:
        tags = torch.nn.functional.one_hot(tags, 3).bool() | (torch.rand(30, 6, 1, device=device) < 0.3)
    x[torch.arange(6, device=device) >= lengths[:, None]] = nan
    model = gd.LinearCRF(4, 3, l2=0.5).to(device, torch.double).fit(x, tags, lengths=lengths, tol=1e-12)
    model.crf.backend = "reference"
    squares = sum(weight.square().sum() for name, weight in model.named_parameters() if name != "bias")
    objective = model.loss(x, tags, lengths=lengths, reduction="sum") + 0.25 * squares
    assert model.penalty().item() == pytest.approx(0.25 * squares.item())
    assert model.fit_report.objective == pytest.approx(objective.item())
    assert max(slope.abs().max() for slope in torch.autograd.grad(objective, list(model.parameters()))) < 1e-4


def test_packed_sparse_equals_padded_dense(corpus):
    x, tags, lengths = corpus
    mask = torch.arange(6) < lengths[:, None]
    packed = gd.Packed(x[mask].to_sparse_csr(), lengths)
    first, second = (
        gd.LinearCRF(4, 3).fit(x, tags, mask=mask, tol=1e-12),
        gd.LinearCRF(4, 3).fit(packed, tags[mask], tol=1e-12),
    )
    torch.testing.assert_close(
        second(packed).marginals().values, first(x, mask=mask).marginals()[mask], atol=1e-5, rtol=0
    )
    assert torch.equal(second.decode(packed).values, first.decode(x, mask=mask)[mask])


def test_constraints_hold_and_gold_that_breaks_them_is_named():
    model = gd.LinearCRF(3, 3, constraints=gd.TagConstraints.from_labels(["O", "B-X", "I-X"]))
    tags = torch.tensor([[0, 1, 2], [1, 2, 2]] * 5)
    model.fit(torch.eye(3)[tags], tags)
    model.crf.constraints.check(model.decode(10 * torch.randn(50, 4, 3)))
    weight = model.weight.clone()
    with pytest.raises(ValueError, match="step 1 of sequence 0 is 'I-X', which cannot follow 'O'"):
        model.fit(torch.zeros(1, 2, 3), torch.tensor([[0, 2]]))
    assert torch.equal(model.weight, weight)


def test_a_column_is_not_a_sequence():
    with pytest.raises(ValueError, match="no sequence has two steps"):
        gd.LinearCRF(2, 2).fit(torch.zeros(9, 1, 2), torch.zeros(9, 1).long())
