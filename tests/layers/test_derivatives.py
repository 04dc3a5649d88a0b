"""Derivatives of every order and mode, in the inputs and the parameters."""

from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call, grad, vmap

from tests.layers.cases import CASES, batch, close, every_case, ready, step


def as_function(name, device):
    """Return the loss as a function of float64 leaves, and those."""
    net, (x, y, mask) = ready(name, device).double(), batch(name, 2, 4, device)
    names, parameters = zip(*net.named_parameters(), strict=True)

    def loss(x, *parameters):
        return functional_call(net, dict(zip(names, parameters, strict=True)), (x, y, mask))[0]

    return loss, (x.detach().double().requires_grad_(x.requires_grad), *parameters)


@every_case()
def test_gradcheck(name, device):
    higher = "transforms" not in CASES[name].lacks
    loss, leaves = as_function(name, device)
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(loss, leaves, check_forward_ad=higher, **options)
    assert not higher or gradgradcheck(loss, leaves, **options)


@every_case("transforms")
def test_gradients_of_each_example(name, device):
    net, inputs = ready(name, device), batch(name, 3, 4, device)
    x, y, mask = (own.detach()[:, None] for own in inputs)
    parameters = {key: own.detach() for key, own in net.named_parameters()}

    def loss(parameters, *example):
        outputs = functional_call(net, parameters, example)
        return outputs[0], outputs

    gradients, outputs = vmap(grad(loss, has_aux=True), (None, 0, 0, 0))(parameters, x, y, mask)
    for row in range(3):
        close([own[row] for own in (*outputs, *gradients.values())], step(net, (x[row], y[row], mask[row])))
