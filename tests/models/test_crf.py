from math import inf

import pytest
import torch

import gendisc_torch as gd

LABELS = ["O", "B-X", "I-X"]


def constrained(**options):
    return gd.CRF(3, constraints=gd.TagConstraints.from_labels(LABELS), **options)


def assert_bans_hold(crf):
    emissions = torch.tensor([[[0.0, 0, 50], [90, 0, 0], [0, 0, 50]]], device=crf.transitions.device)
    crf.constraints.check(crf.decode(emissions))
    for tags in ([2, 0, 0], [0, 0, 2]):
        assert crf.loss(emissions, torch.tensor([tags], device=emissions.device)) == inf


def test_constraints_survive_initialisers_casts_and_weight_decay(engine):
    crf = constrained(backend=engine.backend).to(engine.device)
    with torch.inference_mode():  # as in a validation run before training
        assert_bans_hold(crf)
    for tensor in (*crf.parameters(), *crf.buffers()):
        torch.nn.init.normal_(tensor)
    optimizer = torch.optim.SGD(crf.parameters(), lr=0.5, weight_decay=1)
    for _ in range(3):
        crf.loss(torch.randn(1, 3, 3, device=engine.device), torch.tensor([[1, 2, 0]], device=engine.device)).backward()
        optimizer.step()
    assert all(parameter.isfinite().all() for parameter in crf.parameters())
    assert_bans_hold(crf)
    assert_bans_hold(crf.half())


def test_constraints_survive_the_meta_device():
    with torch.device("meta"):
        crf = constrained()
    crf.to_empty(device="cpu").reset_parameters()
    assert_bans_hold(crf)


def test_constraints_survive_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.crf = gd.CRF(3, constraints=gd.TagConstraints.from_labels(config.id2label))
            self.post_init()

    model = Model(transformers.BertConfig(id2label=dict(enumerate(LABELS))))
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path)
    assert torch.equal(loaded.crf.transitions, model.crf.transitions)
    assert_bans_hold(loaded.crf)


def test_reductions():
    crf, emissions = gd.CRF(3), torch.randn(2, 4, 3)
    tags, lengths = torch.tensor([[0, -100, 2, 1], [1, 1, 0, 0]]), torch.tensor([4, 2])
    each = -crf(emissions, lengths=lengths).log_prob(tags)
    for reduction, expected in {
        "none": each,
        "sum": each.sum(),
        "mean": each.sum() / 2,
        "token_mean": each.sum() / 5,
    }.items():
        torch.testing.assert_close(crf.loss(emissions, tags, lengths=lengths, reduction=reduction), expected)
    torch.testing.assert_close(crf.loss(emissions, tags, lengths=lengths), each.mean())


def test_trains_an_encoder_under_autocast(device):
    tags = torch.arange(8, device=device).expand(16, 8) % 3
    x = (
        torch.nn.functional.one_hot(tags, 3).float() * (torch.arange(8, device=device) == 0)[:, None]
    )  # only step 0 is seen
    encoder, crf = torch.nn.Linear(3, 3).to(device), gd.CRF(3).to(device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *crf.parameters()], lr=0.2)
    for _ in range(30):
        with torch.autocast(device, torch.bfloat16):
            loss = crf.loss(encoder(x), tags)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1
    assert torch.equal(crf.decode(encoder(x)), tags)


def test_wrong_width():
    with pytest.raises(ValueError, match=r"3 tags on the last axis, got shape \(1, 2, 4\)"):
        gd.CRF(3)(torch.zeros(1, 2, 4))
