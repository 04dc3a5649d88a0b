"""Copying, saving, and building on the meta device."""

import copy
import inspect
import pickle

import pytest
import torch

import gendisc_torch as gd
from tests.layers.cases import CASES, Net, batch, close, every_case, ready, step


def test_every_public_module_has_a_case():
    public = [getattr(package, name) for package in (gd, gd.emissions) for name in package.__all__]
    kinds = [own for own in public if isinstance(own, type) and issubclass(own, torch.nn.Module)]
    modules = [module for name in CASES for module in Net(name).modules()]
    assert not [kind for kind in kinds if not any(isinstance(module, kind) for module in modules)]


@every_case()
def test_copies(name, device):
    net, inputs = ready(name, device), batch(name, device=device)
    expected, copies = step(net, inputs), [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    for parameter in net.parameters():
        parameter.detach().zero_()
    for other in copies:
        close(step(other, inputs), expected)


@every_case()
@pytest.mark.parametrize("way", ["plain", "to_empty", "assign"])
def test_safetensors(name, way, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    net, inputs = ready(name, device), batch(name, device=device)
    safetensors.save_file(net.state_dict(), tmp_path / "net")
    with torch.device(device if way == "plain" else "meta"):
        other = Net(name)
    other = other.to_empty(device=device) if way == "to_empty" else other
    other.load_state_dict(safetensors.load_file(tmp_path / "net", device), assign=way == "assign")
    close(step(other, inputs), step(net, inputs))


def initialised_from_meta(make, device):
    with torch.device("meta"):
        net = make()
    for tensor in (*net.to_empty(device=device).parameters(), *net.buffers()):
        tensor.detach().fill_(7 if tensor.dtype != torch.bool else False)
    torch.manual_seed(1)
    for module in net.modules():
        getattr(module, "reset_parameters", lambda: None)()
    return net


@every_case()
def test_initialised_after_the_meta_device(name, device):
    found = initialised_from_meta(lambda: Net(name), device).state_dict()
    torch.manual_seed(1)
    with torch.device(device):
        close(found, Net(name).state_dict(), check_device=False)


def test_given_values_survive_the_meta_device():
    def make():
        parts = [
            gd.emissions.Categorical.from_probabilities([[0.8, 0.2], [0.3, 0.7]]),
            gd.emissions.Gaussian.from_moments([[0.0], [1.0]], [[[1.0]], [[2.0]]]),
            gd.emissions.Poisson.from_rates([[1.0], [2.0]]),
            gd.emissions.Bernoulli.from_probabilities([[0.1], [0.6]]),
        ]
        return gd.HMM.from_probabilities(gd.emissions.Independent(parts), [1, 0], [[0.9, 0.1], [0, 1]])

    close(initialised_from_meta(make, "cpu").state_dict(), make().state_dict())


def test_inspecting_a_layer_changes_nothing():
    with torch.device("meta"):
        crf = gd.CRF(3)
    crf.to_empty(device="cpu").transitions.detach().fill_(7)
    inspect.getmembers(crf)
    assert (crf.transitions == 7).all()
