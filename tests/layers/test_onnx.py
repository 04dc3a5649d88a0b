"""Exporting at one size, and running under onnxruntime at others."""

from math import inf, nan

import pytest
import torch

import gendisc_torch as gd
from tests.layers.cases import batch, bio, close, every_case, ready

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class Deployed(torch.nn.Module):
    def __init__(self, layer, answer):
        super().__init__()
        self.layer, self.answer = layer, answer

    def forward(self, x, mask):
        return self.answer(self.layer, x, mask)


class Exported:
    def __init__(self, module, x, mask):
        self.module, axes = module.eval(), ({0: "batch", 1: "time"},) * 2
        program = torch.onnx.export(module, (x, mask), dynamo=True, dynamic_shapes=axes, verbose=False)
        self.session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(self, x, mask):
        given = {"x": x.detach().numpy(), "mask": mask.numpy()}
        found = self.session.run(None, {own.name: given[own.name] for own in self.session.get_inputs()})
        return list(map(torch.from_numpy, found))

    def check(self, x, mask):
        close(self.run(x, mask), list(self.module(x, mask)), equal_nan=True)


def answer(layer, x, mask):
    if hasattr(layer, "decode"):
        return (layer.decode(x, mask=mask),)
    return (layer(x.flatten(0, 1)), layer.predict(x.flatten(0, 1))) if hasattr(layer, "predict") else (layer(x),)


@every_case("onnx")
def test_export(name):
    x, _, mask = batch(name, 1 if "crf" in name else 2, 6, missing=0)  # examples of one row are common
    exported = Exported(Deployed(ready(name).layer, answer), x.detach(), mask)
    for size, length in [(1, 1), (5, 23)]:
        exported.check(*batch(name, size, length, missing=0 if name == "full" else None)[::2])


@pytest.mark.parametrize(("name", "value"), [("full", nan), ("categorical_nb", 5)])
def test_what_cannot_be_scored_gives_nan(name, value):
    x, _, mask = batch(name, missing=0)
    run = Exported(Deployed(ready(name).layer, answer), x.detach(), mask).run
    x.detach()[0, 0, 0] = value
    assert run(x, mask)[0].reshape(20, -1).isnan().all(1).tolist() == [True] + [False] * 19


def test_ties_impossible_rows_and_rubbish():
    crf = gd.CRF(3, constraints=bio())
    for parameter in crf.parameters():
        parameter.detach().copy_(torch.randint(2, parameter.shape))
    x, mask = torch.randint(2, (40, 9, 3)).float(), (torch.rand(40, 9) < 0.7).long()  # a tokenizer's dtype
    exported = Exported(Deployed(crf, lambda crf, x, mask: crf(x, mask=mask).viterbi()), x, mask)
    mask[0], mask[1:4], x[1, 4], x[2, 3, 1], x[3, 0] = 0, 1, -inf, nan, torch.tensor([-inf, -inf, 0])
    exported.check(x.where(mask[..., None] == 1, nan), mask)
    exported.check(x[:, :0], mask[:, :0])
