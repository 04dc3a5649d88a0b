import copy
import itertools
import pickle
import re

import pytest
import torch

import gendisc_torch as gd

BIO = gd.TagConstraints.from_labels(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"], "BIO")


@pytest.mark.parametrize(
    ("scheme", "letters", "grammar"),
    [
        ("BIO", "BI", r"(O|B(.)(I\2)*)*"),
        ("bioes", "BIES", r"(O|S.|B(.)(I\2)*E\2)*"),
        ("BILOU", "BILU", r"(O|U.|B(.)(I\2)*L\2)*"),
        ("BMES", "BMES", r"(O|S.|B(.)(M\2)*E\2)*"),
    ],
)
def test_a_scheme_allows_exactly_its_grammar(scheme, letters, grammar):
    labels = ["O", *(f"{letter}-{kind}" for letter in letters for kind in "xy")]
    constraints = gd.TagConstraints.from_labels(labels, scheme)
    paths = torch.tensor(list(itertools.product(range(len(labels)), repeat=3)))
    legal = torch.tensor(
        [bool(re.fullmatch(grammar, "".join(labels[tag] for tag in path).replace("-", ""))) for path in paths.tolist()]
    )
    losses = gd.CRF(len(labels), constraints=constraints).loss(
        torch.zeros(len(paths), 3, len(labels)), paths, reduction="none"
    )
    assert torch.equal(losses.isfinite(), legal)
    assert losses.neg().exp().sum().item() == pytest.approx(1)

    repaired = constraints.repair(paths)
    constraints.check(repaired)
    assert torch.equal((repaired == paths).all(1), legal)
    assert constraints.spans(repaired) == constraints.spans(paths)
    for path in paths[~legal]:
        with pytest.raises(ValueError, match="cannot"):
            constraints.check(path[None])


def test_bare_letters_for_word_segmentation():
    constraints = gd.TagConstraints.from_labels(["B", "M", "E", "S"], "BMES")
    assert constraints.spans(torch.tensor([[0, 1, 2, 3]])) == [[(0, 3, ""), (3, 4, "")]]


@pytest.mark.parametrize(
    ("labels", "scheme", "expected"),
    [
        ("I-PER I-PER B-PER O I-LOC", "BIO", "B-PER I-PER B-PER O B-LOC"),  # IOB1
        ("I-PER E-PER O B-LOC I-LOC", "BIOES", "B-PER E-PER O B-LOC E-LOC"),  # a window cut at both ends
        ("B-PER I-LOC", "BILOU", "U-PER U-LOC"),
        ("i_work-of-art e_work-of-art o", "BIO", "b_work-of-art i_work-of-art o"),
    ],
)
def test_repair(labels, scheme, expected):
    assert gd.repair_labels(labels.split(), scheme) == expected.split()


def test_dropped_steps_are_passed_over(device):
    tags = torch.tensor([[-100, 2, -100, 2, 0, 3], [1, 9, 2, 9, 9, 9]], device=device)
    mask = torch.tensor([[1] * 6, [1, 0, 1, 0, 0, 0]], device=device)
    assert BIO.spans(tags, mask=mask) == [[(1, 4, "PER"), (5, 6, "LOC")], [(0, 3, "PER")]]
    assert BIO.repair(tags, mask=mask).tolist() == [[-100, 1, -100, 2, 0, 3], [1, 9, 2, 9, 9, 9]]
    packed = gd.Packed(torch.tensor([1, 2, 2, -100, 4], device=device), [2, 0, 3])
    assert BIO.repair(packed).values.tolist() == [1, 2, 1, -100, 3]
    assert BIO.spans(packed) == [[(0, 2, "PER")], [], [(0, 1, "PER"), (2, 3, "LOC")]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: BIO.check(torch.tensor([[0, 0, 0], [3, -100, 2]])),
            "step 2 of sequence 1 is 'I-PER', which cannot follow 'B-LOC' in BIO",
        ),
        (lambda: BIO.check(torch.tensor([[2]])), "cannot start a sequence"),
        (lambda: BIO.check(torch.tensor([[5]])), r"tags\[0, 0\] is 5"),
        (
            lambda: gd.TagConstraints([[1, 1], [1, 1]], end=[1, 0]).check(torch.tensor([[1, 1]])),
            "step 1 .* is 1, which cannot end",
        ),
        (
            lambda: gd.TagConstraints.from_labels(["O", "S-PER"], "BIO"),
            "'S-PER' is not a label of BIO: expected O, B-TYPE, I-TYPE",
        ),
        (lambda: gd.TagConstraints.from_labels(["O", "NOUN"]), "'NOUN' is not a label"),
        (lambda: gd.TagConstraints.from_labels(["O", "O"]), "2 distinct labels"),
        (lambda: gd.TagConstraints.from_labels(["O"], "IOB3"), "expected a scheme among"),
        (lambda: gd.TagConstraints.from_labels(["O", "I-X"]).repair(torch.tensor([[1]])), r"need the labels \['B-X'\]"),
        (lambda: gd.TagConstraints([[0, 1], [1, 2]]), r"allowed\[1, 1\] is 2"),
        (lambda: gd.TagConstraints([[0, 1], [1, 0], [1, 1]]), r"allowed of shape \(3, 3\)"),
        (lambda: gd.TagConstraints([[1]]).spans(torch.tensor([[0]])), "no labels"),
        (lambda: gd.CRF(4, constraints=BIO), "constraints on 4 tags, got 5"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_any_table(engine):
    cycle = gd.TagConstraints(torch.eye(3).roll(1, 1).bool(), start=[False, True, False])
    crf = gd.CRF(3, constraints=cycle, backend=engine.backend).to(engine.device)
    assert crf.decode(torch.randn(1, 5, 3, device=engine.device)).tolist() == [[1, 2, 0, 1, 2]]


def test_copies_and_plain_data():
    for other in (copy.deepcopy(BIO), pickle.loads(pickle.dumps(BIO)), gd.TagConstraints(**BIO.to_dict())):
        assert torch.equal(other.allowed, BIO.allowed)
        assert other.repair(torch.tensor([[2]])).item() == 1
