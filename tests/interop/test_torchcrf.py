import pytest
import torch

from gendisc_torch.interop.torchcrf import CRF

Original = pytest.importorskip("torchcrf").CRF


def pair(*arguments, **options):
    models = []
    for kind in (CRF, Original):
        torch.manual_seed(3)
        models.append(kind(*arguments, **options))
    return models


def test_same_initial_values_state_and_repr():
    ours, theirs = pair(5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (repr(ours), ours.num_tags, ours.batch_first) == (repr(theirs), 5, False)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_same_answers(device, batch_first, masked, reduction):
    emissions, tags = torch.randn(4, 7, 5), torch.randint(5, (4, 7))
    inputs = [emissions, tags, torch.arange(7) < torch.tensor([[7], [1], [4], [6]])][: 2 + masked]
    emissions, tags, *mask = ((given if batch_first else given.transpose(0, 1)).to(device) for given in inputs)
    results = []
    for model in pair(5, batch_first):
        value = model.to(device)(emissions.requires_grad_(), tags, *mask, reduction=reduction)
        results.append(
            (value, torch.autograd.grad(value.sum(), [emissions, *model.parameters()]), model.decode(emissions, *mask))
        )
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    assert type(results[0][2][0][0]) is int


@pytest.mark.parametrize(
    "call",
    [
        lambda model: type(model)(0),
        lambda model: model(torch.zeros(2, 3), torch.zeros(2, 3).long()),
        lambda model: model(torch.zeros(2, 3, 4), torch.zeros(2, 3).long()),
        lambda model: model(torch.zeros(2, 3, 5), torch.zeros(3, 2).long()),
        lambda model: model(torch.zeros(2, 3, 5), torch.zeros(2, 3).long(), reduction="foo"),
        lambda model: model.decode(torch.zeros(2, 3, 5), mask=torch.ones(2, 2).bool()),
    ],
)
def test_same_errors(call):
    messages = []
    for model in pair(5):
        with pytest.raises(ValueError, match=r"invalid|must|expected") as caught:
            call(model)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_right_where_the_original_is_wrong():
    ours, theirs = pair(2, batch_first=True)
    for model in (ours, theirs):
        zeros = torch.zeros(2)
        model.load_state_dict(
            {"transitions": torch.tensor([[1.0, -1], [0, 2]]), "start_transitions": zeros, "end_transitions": zeros}
        )
    inputs = torch.tensor([[[5.0, 0], [0, 0], [0, 5]]]), torch.tensor([[0, 1, 1]]), torch.tensor([[True, False, True]])
    assert theirs(*inputs) > 0
    assert ours(*inputs).item() == pytest.approx(-0.16995, abs=1e-5)
    assert ours.decode(inputs[0], inputs[2].byte()) == [[0, 1]]
    assert ours.decode(inputs[0], torch.tensor([[0, 1, 1]])) == [[1, 1]]
