import pickle

import pytest
import torch

import gendisc_torch as gd


@pytest.mark.parametrize("letters", ["BI", "BIES"])
def test_span_f1_agrees_with_seqeval(letters):
    seqeval, names = (
        pytest.importorskip("seqeval.metrics"),
        ["O", *(f"{letter}-{kind}" for letter in letters for kind in "XY")],
    )
    gold, mask = torch.randint(len(names), (40, 9)), torch.rand(40, 9) > 0.2
    guessed = gold.where(torch.rand(40, 9) > 0.3, torch.randint(len(names), (40, 9)))
    rows = [
        [[names[tag] for tag in row[kept]] for row, kept in zip(tags, mask, strict=True)] for tags in (gold, guessed)
    ]
    metric = gd.training.SpanF1(names)
    metric.update(guessed[:10], gold[:10], mask[:10])
    metric.update(guessed[10:25], gold.where(mask, -100)[10:25])
    metric = pickle.loads(pickle.dumps(metric))
    metric.update(*(gd.Packed(tags[25:][mask[25:]], mask[25:].sum(1)) for tags in (guessed, gold)))
    assert metric.compute().item() == pytest.approx(seqeval.f1_score(*rows))


def test_a_span_does_not_run_on_into_the_next_row():
    metric = gd.training.SpanF1(["O", "B-X", "I-X"])
    assert metric(torch.tensor([[0, 1], [2, 0]]), torch.tensor([[0, 1], [1, 0]])).item() == 1
    assert metric(torch.zeros(1, 2).long(), torch.zeros(1, 2).long()).item() == 0
    with pytest.raises(ValueError, match="'NOUN' is not a label"):
        gd.training.SpanF1(["NOUN"])
