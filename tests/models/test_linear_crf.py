import itertools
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


@pytest.mark.parametrize("layout", ["padded", "packed", "sparse"])
def test_transition_features_against_enumeration(engine, layout):
    constraints = gd.TagConstraints.from_labels(["O", "B-X", "I-X"])
    model = gd.LinearCRF(2, 3, transition_features=True, constraints=constraints, backend=engine.backend).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    x, mask = (
        torch.randn(4, 4, 2).double(),
        torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]]).bool(),
    )
    tags = torch.tensor([[1, 0, 2, 0], [0] * 4, [1] * 4, [0, 1, 2, 2]])
    moves, start, end = constraints.apply(model.crf.transitions, model.crf.start_transitions, model.crf.end_transitions)

    def score(steps, path):
        own = sum(model.weight[j] @ step + model.bias[j] for step, j in zip(steps, path, strict=True))
        pairs = zip(steps[1:], itertools.pairwise(path), strict=True)
        return (
            start[path[0]]
            + own
            + sum(moves[i, j] + model.transition_weight[i, j] @ step for step, (i, j) in pairs)
            + end[path[-1]]
        )

    loss, entropy, best = 0, 0, []
    for row in (0, 2, 3):
        paths = list(itertools.product(range(3), repeat=int(mask[row].sum())))
        logs = torch.stack([score(x[row, mask[row]], path) for path in paths]).log_softmax(0)
        loss, entropy = (
            loss - logs[paths.index(tuple(tags[row, mask[row]].tolist()))],
            entropy + torch.special.entr(logs.exp()).sum().item(),
        )
        best += paths[logs.argmax()]
    expected = torch.autograd.grad(loss, list(model.parameters()))

    model, x, tags, mask = (part.to(engine.device) for part in (model, x, tags, mask))
    if layout == "padded":
        chain = model(x, mask=mask)
    else:
        chain, tags = (
            model(gd.Packed(x[mask].to_sparse_csr() if layout == "sparse" else x[mask], mask.sum(1))),
            tags[mask],
        )
    found = chain.loss(tags, reduction="sum")
    assert found.item() == pytest.approx(loss.item())
    torch.testing.assert_close(torch.autograd.grad(found, list(model.parameters())), expected, check_device=False)
    assert chain.entropy().sum().item() == pytest.approx(entropy)
    assert (chain.decode()[mask] if layout == "padded" else chain.decode().values).tolist() == best
    torch.testing.assert_close(chain.score(tags) - chain.log_partition(), chain.log_prob(tags))


def test_transition_features_learn_what_state_features_cannot(device):
    flips = torch.randint(2, (30, 8), device=device)
    flips[:, 0] = 0
    x, tags = flips[..., None].float(), flips.cumsum(1) % 2
    plain, model = (
        gd.LinearCRF(1, 2).to(device).fit(x, tags),
        gd.LinearCRF(1, 2, transition_features=True, l1=0.1).to(device).fit(x, tags),
    )
    assert torch.equal(model.decode(x), tags) and (plain.decode(x) == tags).double().mean() < 0.8
    assert (model.loss(x, tags, reduction="sum") + model.penalty()).item() == pytest.approx(
        model.fit_report.objective, rel=1e-5
    )


def test_the_strongest_features():
    tags = torch.arange(12).view(2, 6) % 3
    model = gd.LinearCRF(4, 3).fit(torch.eye(4)[tags], tags)
    assert [[name for name, _ in row] for row in model.top_features(2, names=["a\nb", "c", "d", "e"])] == [
        ["a\nb"],
        ["c"],
        ["d"],
    ]
    assert model.top_features(1)[2] == [(2, model.weight[2, 2].item())]


@pytest.mark.parametrize("tags", [[0, 1, 0, 1, 1], [0] * 5])
@pytest.mark.parametrize("l2", [0, 1])
def test_empty_sequences_one_tag_and_separable_data(tags, l2):
    x = gd.Packed(torch.eye(2)[tags], [0, 2, 0, 3, 0])
    model = gd.LinearCRF(2, 2, l2=l2).fit(x, torch.tensor(tags))
    assert model.decode(x).values.tolist() == tags and model.loss(x, torch.tensor(tags)).isfinite()


def test_sets_that_allow_no_path_are_named():
    allowed = torch.ones(2, 2, 3, dtype=torch.bool)
    allowed[1, 0, :2] = False
    with pytest.raises(ValueError, match="sequence 1 has no allowed path"):
        gd.LinearCRF(1, 3, constraints=gd.TagConstraints.from_labels(["O", "B-X", "I-X"])).fit(
            torch.ones(2, 2, 1), allowed
        )
