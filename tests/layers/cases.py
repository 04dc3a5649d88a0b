"""Every public module, as one layer of a net. A new module joins all the tests in this folder by an entry in CASES."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import gendisc_torch as gd
from gendisc_torch.interop import torchcrf
from tests.emissions import families

K = families.CLASSES
LABELS = ["O", "B-X", "I-X"]


def bio():
    return gd.TagConstraints.from_labels(LABELS)


def tag(layer, x, y, mask):
    return layer.loss(x, y, mask=mask), layer.decode(x, mask=mask)


def attend(layer, x, y, mask):
    chain = layer(x, mask=mask)
    return (chain.marginals() * y[..., None].eq(1)).square().mean() + chain.entropy().mean(), chain.log_partition()


def tag_like_torchcrf(layer, x, y, mask):
    return (-layer(x, y, mask, reduction="mean"),)  # its decode gives lists


def tag_sparse(layer, x, y, mask):
    x = gd.Packed(x[mask].to_sparse_csr(), mask.sum(1))
    return layer.loss(x, y[mask]), layer.decode(x).values


def label_graph(layer, x, y, mask):
    """The graph joins the steps in a ring, and in a second group each to the next but one."""
    steps = torch.arange(x.shape[1], device=x.device)
    structure = [torch.stack([steps, steps.roll(gap)], 1) for gap in (1, 2)]
    return layer.loss(x, y, structure=structure, mask=mask), layer.decode(x, structure=structure, mask=mask)


def graph_crf(lacks=(), **options):
    return Case(lambda: gd.GraphCRF(K, arities=[2, 2], **options), label_graph, lacks=("onnx", *lacks))


def classify(layer, x, y, mask):
    x, y = x.flatten(0, 1), y.where(mask, -100).flatten()
    return layer.loss(x, y), layer(x), layer.predict(x)


def classify_in_two(layer, x, y, mask):
    return classify(layer, x, y.clamp(max=1), mask)


def emit(layer, x, y, mask):
    scores = layer(x)
    return -scores.gather(-1, y[..., None])[..., 0].where(mask, 0).mean(), scores


class Case(NamedTuple):
    make: Callable  # builds the module, unfitted
    run: Callable  # (module, x, y, mask) -> (loss, *answers), on (batch, time, ...) inputs
    data: str = "diag"  # the family that x is drawn from
    missing: float = 0.0  # the share of x that is NaN
    lacks: tuple[str, ...] = ()  # the abilities that docs/layers.md says it has not


def emission(name, missing=0.15):
    return Case(families.FAMILIES[name], emit, name, missing)


CASES = {
    "crf": Case(lambda: gd.CRF(K), tag),
    "constrained_crf": Case(lambda: gd.CRF(K, constraints=bio()), tag),
    "attention": Case(lambda: gd.CRF(K, constraints=bio()), attend, lacks=("onnx",)),
    "torchcrf": Case(lambda: torchcrf.CRF(K, batch_first=True), tag_like_torchcrf, lacks=("onnx",)),
    "bilstm_crf": Case(
        lambda: gd.BiLSTMCRF(3, K, hidden_size=4, dropout=0),
        tag_sparse,
        "multinomial",
        lacks=("graph", "capture", "transforms", "onnx"),
    ),
    "graph_crf": graph_crf(lacks=("capture",), num_features=3),
    "loopy_graph_crf": graph_crf(method="loopy", symmetric=True, damping=0, max_iter=12, tol=0),
    "linear_crf": Case(lambda: gd.LinearCRF(3, K, constraints=bio(), transition_features=True), tag),
    "hmm": Case(lambda: gd.HMM(gd.emissions.Categorical(5, K)), tag, "symbols"),
    "logistic_regression": Case(lambda: gd.LogisticRegression(3, K), classify),
    "binary_regression": Case(lambda: gd.LogisticRegression(3, 2), classify_in_two),
    "multinomial_nb": Case(lambda: gd.MultinomialNB(3, K), classify, "multinomial", 0.15),
    "bernoulli_nb": Case(lambda: gd.BernoulliNB(3, K), classify, "multinomial", 0.15),
    "categorical_nb": Case(lambda: gd.CategoricalNB([5, 2, 3], K), classify, "columns", 0.15),
    "gaussian_nb": Case(lambda: gd.GaussianNB(3, K, priors=[0.5, 0.3, 0.2]), classify, "diag", 0.15),
    "poisson": emission("poisson"),
    "full": emission("full"),
    "tied_full": emission("tied_full", missing=0),
    "independent": emission("mixed"),
}
REAL = ("diag", "full", "tied_full")  # the data that an encoder could have made, and that take a gradient


def every_case(ability=None):
    return pytest.mark.parametrize("name", [name for name, case in CASES.items() if ability not in case.lacks])


class Net(nn.Module):
    """A user's module around the layer."""

    def __init__(self, name):
        super().__init__()
        self.layer, self.run = CASES[name].make(), CASES[name].run

    def forward(self, x, y, mask):
        return self.run(self.layer, x, y, mask)


def batch(name, size=4, length=5, device="cpu", missing=None):
    """Return float32 inputs, labels that obey BIO, and a mask with holes."""
    case, mask = CASES[name], torch.rand(size, length) < 0.8
    y = bio().repair(torch.randint(K, (size, length)), mask=mask)
    x = families.draw(case.data, y, case.missing if missing is None else missing)
    x = x.long() if case.data == "symbols" else x.float()
    return x.to(device).requires_grad_(case.data in REAL), y.to(device), mask.to(device)


def ready(name, device="cpu"):
    """Return the net with its layer fitted, if it is one that needs that, and its parameters moved by training."""
    net = Net(name).to(device)
    (x, y, mask), layer = batch(name, 12, 8, device, missing=0), net.layer
    if isinstance(layer, gd.HMM):
        layer.fit(x, y, mask=mask).make_trainable()
    elif isinstance(layer, gd.NaiveBayes):
        layer.fit(x.flatten(0, 1), y.flatten()).make_trainable()
    elif isinstance(layer, gd.emissions.Emission):
        layer.update(layer.statistics(x, y))
        layer.make_trainable()
    for parameter in net.parameters():
        parameter.detach().copy_(torch.randn(parameter.shape) / 4)
    return net


def step(net, inputs, function=None):
    """Return the outputs of ``function``, by default the net, then the gradients of its loss."""
    outputs = (net if function is None else function)(*inputs)
    leaves = [tensor for tensor in (inputs[0], *net.parameters()) if tensor.requires_grad]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs[0], leaves)]


close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
same = partial(torch.testing.assert_close, rtol=0, atol=0)
