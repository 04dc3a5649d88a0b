"""Dtypes, layouts and autograd's modes."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.layers.cases import batch, close, every_case, ready, same, step

HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])


def cast(inputs, dtype):
    x, *rest = inputs
    return x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x, *rest


def agree_in_half(name, found, expected, half):
    """Outputs are as exact as in float32, unless an LSTM made the scores. Gradients are rounded to their leaves."""
    rounding = 4 * torch.finfo(half).eps
    assert found[0].dtype == torch.float32
    for own, exact in zip(found, expected, strict=True):
        loose = own.dtype == half or name == "bilstm_crf"
        if own.is_floating_point() or not loose:
            close(own.to(exact.dtype), exact, **({"rtol": rounding, "atol": rounding} if loose else {}))


@every_case()
@HALVES
def test_autocast(name, half, device):
    net, inputs = ready(name, device), cast(batch(name, device=device), half)
    expected = step(net, cast(inputs, torch.float32))
    with torch.backends.mkldnn.flags(enabled=False):  # its LSTM lacks half precision on some processors
        agree_in_half(name, step(net, inputs, torch.autocast(device, half)(net)), expected, half)


@every_case()
@HALVES
def test_true_half_precision(name, half, device):
    net, inputs = ready(name, device).to(half), cast(batch(name, device=device), half)
    agree_in_half(name, step(net, inputs), step(copy.deepcopy(net).float(), cast(inputs, torch.float32)), half)


@every_case()
def test_float64(name, device):
    net, inputs = ready(name, device), batch(name, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        single, double = step(net, inputs), step(net.double(), cast(inputs, torch.float64))
    assert {own.dtype for own in double} <= {torch.float64, torch.int64}
    close(single, double, check_dtype=False)


@every_case()
def test_non_contiguous_inputs(name, device):
    net, inputs = ready(name, device), batch(name, device=device)
    strided = [torch.stack([own.transpose(0, 1)] * 2, -1)[..., 0].transpose(0, 1) for own in inputs]
    assert not any(own.is_contiguous() for own in strided)
    close(step(net, strided), step(net, inputs))


@every_case()
def test_inference_mode_before_training(name, device):
    net, inputs = ready(name, device), batch(name, device=device)
    expected = step(copy.deepcopy(net), inputs)
    with torch.inference_mode():
        outputs = net(*(own.clone() for own in inputs))
    close(list(outputs), expected[: len(outputs)])
    close(step(net, inputs), expected)


@every_case()
def test_activation_checkpointing(name, device):
    net, inputs = ready(name, device), batch(name, device=device)
    close(step(net, inputs, lambda *given: checkpoint(net, *given, use_reentrant=False)), step(net, inputs))


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@every_case()
def test_a_second_run_gives_the_same_bits(name, device, deterministic):
    def run():
        torch.manual_seed(0)
        net = ready(name, device).double()  # rounding to float32 would hide the order of a float64 sum
        return step(net, cast(batch(name, 64 if device == "cuda" else 8, 50, device), torch.float64))

    same(run(), run())
