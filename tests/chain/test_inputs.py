"""Bad arguments get an error that says what was expected."""

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch.chain.backends.interface import Messages, Scores

EMISSIONS, TRANSITIONS = torch.zeros(2, 3, 4), torch.zeros(4, 4)
PACKED = gd.Packed(torch.zeros(5, 4), [2, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"emissions": torch.zeros(3, 4)}, r"emissions of shape \(batch, time, tags\).*got \(3, 4\)"),
        ({"emissions": torch.zeros(2, 3, 0)}, "1 to 16384 tags"),
        ({"emissions": torch.zeros(1, 1, 16385)}, "1 to 16384 tags"),
        ({"emissions": EMISSIONS.long()}, "floating-point dtype, got torch.int64"),
        ({"transitions": torch.zeros(4, 5)}, r"transitions of shape \(4, 4\) or \(2, 4, 4\), got \(4, 5\)"),
        ({"transitions": torch.zeros(2, 3, 4, 4)}, r"\(2, 2, 4, 4\) or \(1, 2, 4, 4\), got \(2, 3, 4, 4\)"),
        ({"transitions": TRANSITIONS.to("meta")}, "transitions on cpu, got meta"),
        ({"start": torch.zeros(3, 4)}, r"start of shape \(4,\) or \(2, 4\)"),
        ({"mask": torch.ones(3, 2)}, r"mask of shape \(2, 3\), got \(3, 2\)"),
        ({"mask": torch.tensor([[0, 0, -1e4], [0, 0, 0]])}, r"mask\[0, 2\] is -10000.0, but .* additive"),
        ({"mask": torch.full((2, 3), torch.nan)}, r"mask\[0, 0\] is nan"),
        ({"mask": torch.ones(2, 3), "lengths": torch.tensor([1, 1])}, "mask or lengths, got both"),
        ({"lengths": torch.tensor([3, 4])}, r"lengths\[1\] is 4"),
        ({"lengths": torch.tensor([1.5, 2])}, "integer dtype"),
        ({"emissions": PACKED, "lengths": torch.tensor([2, 3])}, "has its own lengths"),
        ({"emissions": PACKED, "transitions": torch.zeros(2, 2, 4, 4)}, "expected transitions of shape"),
        ({"backend": "cuda"}, "one of reference, numba, triton, got 'cuda'"),
    ],
)
def test_bad_scores(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gd.LinearChain(**{"emissions": EMISSIONS, "transitions": TRANSITIONS, **arguments})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda chain: chain.log_prob(torch.zeros(3, 2).long()), r"tags of shape \(2, 3\), got \(3, 2\)"),
        (lambda chain: chain.log_prob(torch.zeros(2, 3)), "integer dtype, got torch.float32"),
        (lambda chain: chain.log_prob(torch.ones(2, 3).bool()), r"boolean tags of shape \(2, 3, 4\)"),
        (lambda chain: chain.log_prob(PACKED), "pack both, or neither"),
        (lambda chain: chain.score(torch.full((2, 3), 4)), r"tags\[0, 0\] is 4"),
        (lambda chain: chain.loss(torch.zeros(2, 3).long(), reduction="avg"), "got 'avg'"),
        (lambda chain: chain.log_prob([[0] * 3] * 2), "tags as a tensor, got list"),
        (lambda chain: chain.topk(0), "n between 1 and 16384"),
        (lambda chain: chain.sample(-1), "n of at least 1"),
        (lambda chain: chain.kl(gd.LinearChain(EMISSIONS, TRANSITIONS, lengths=[3, 2])), "masks must be equal"),
        (lambda chain: chain.kl(gd.LinearChain(EMISSIONS[:1], TRANSITIONS)), "other chain's emissions"),
        (
            lambda _: gd.LinearChain(PACKED, TRANSITIONS).log_prob(gd.Packed(torch.zeros(5).long(), [3, 2])),
            "lengths differ",
        ),
        (lambda _: gd.Packed(torch.zeros(5), [2, 2]), "sum of lengths is 4, but there are 5 values"),
        (lambda _: gd.Packed(torch.zeros(1), [2, -1]), r"lengths\[1\] is -1"),
        (lambda _: gd.Packed.from_sequences([]), "at least one sequence"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(gd.LinearChain(EMISSIONS, TRANSITIONS))


def test_lengths_are_a_mask(device):
    emissions, transitions = torch.randn(2, 3, 4, device=device), torch.randn(4, 4, device=device)
    by_mask = gd.LinearChain(emissions, transitions, mask=torch.tensor([[1, 1, 0], [0, 0, 0]], device=device))
    assert torch.equal(
        gd.LinearChain(emissions, transitions, lengths=torch.tensor([2, 0])).marginals(), by_mask.marginals()
    )


@pytest.mark.parametrize(
    ("emissions", "transitions", "result"),
    [
        (torch.half, torch.half, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.double, torch.double),
    ],
)
def test_result_dtype(emissions, transitions, result):
    chain = gd.LinearChain(EMISSIONS.to(emissions), TRANSITIONS.to(transitions))
    outputs = chain.log_partition(), chain.marginals(), chain.pair_marginals(), chain.entropy(), chain.topk(2)[1]
    assert {output.dtype for output in outputs} == {result}


def test_a_row_too_long_for_int32_times_is_refused():
    emissions = torch.zeros(1, 1, 1).expand(1, 2**31, 1)
    with pytest.raises(ValueError, match="rows of at most 2000000000 steps, got 2147483648"):
        Messages.empty(Scores(emissions, *[emissions[0, 0]] * 3, None, None), both=False)


@pytest.mark.parametrize("sparse", [False, True])
def test_packing_round_trip(sparse):
    sequences = [torch.randn(length, 2) for length in (2, 0, 3)]
    packed = gd.Packed.from_sequences([sequence.to_sparse_csr() if sparse else sequence for sequence in sequences])
    assert packed.values.layout == (torch.sparse_csr if sparse else torch.strided)
    assert packed.lengths.tolist() == [2, 0, 3]
    assert all(torch.equal(*pair) for pair in zip(packed.unbind(), sequences, strict=True))
    assert torch.equal(packed.padded(7), torch.nn.utils.rnn.pad_sequence(sequences, True, 7))
