"""torch.compile, CUDA graphs, and what must not wait for the device."""

import pytest
import torch

from tests.layers.cases import batch, close, every_case, ready, step

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def compiles_once(name, device, backend):
    net = ready(name, device)
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend=backend)
    for stance, size, length in [("default", 6, 7), ("fail_on_recompile", 4, 11), ("fail_on_recompile", 3, 3)]:
        inputs = batch(name, size, length, device)
        with torch.compiler.set_stance(stance):
            close(step(net, inputs, compiled), step(net, inputs))


@every_case("graph")
def test_one_graph_for_every_size(name, device):
    compiles_once(name, device, "aot_eager")


def test_inductor(device):
    compiles_once("constrained_crf", device, "inductor")


@on_cuda
@every_case("capture")
def test_nothing_waits_for_the_device(name):
    net, inputs = ready(name, "cuda"), batch(name, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(net, inputs)  # the very first call
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(found, step(net.cpu(), [own.cpu() for own in inputs]), check_device=False)


@on_cuda
@every_case("capture")
def test_cuda_graph(name):
    net, static, stream = ready(name, "cuda"), batch(name, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(net, static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = step(net, static)
    for _ in range(2):
        inputs = batch(name, device="cuda")
        for place, values in zip(static, inputs, strict=True):
            place.detach().copy_(values.detach())
        graph.replay()
        close(captured, step(net, inputs))


@on_cuda
def test_cuda_graphs_by_the_compiler():
    net = ready("constrained_crf", "cuda")
    compiled, skipped = torch.compile(net, fullgraph=True, mode="reduce-overhead"), torch._dynamo.utils.counters
    for _ in range(4):
        inputs = batch("constrained_crf", device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        close(step(net, inputs, compiled), step(net, inputs))
    assert skipped["inductor"]["cudagraph_skips"] == 0
