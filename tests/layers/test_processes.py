"""DDP, forked workers, threads, and what a fresh process loads and compiles."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

import gendisc_torch as gd
from tests.layers.cases import CASES, batch, close, every_case, ready, step


@pytest.fixture(scope="module")
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def beside_an_idle_twin(module, **options):
    """Wrap in DDP as if a second process had zero gradients: those that are synchronised are halved."""

    def average(_, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer() / 2)
        return future

    wrapped = DistributedDataParallel(module, **options)
    wrapped.register_comm_hook(None, average)
    return wrapped


def assert_synchronised(module, loss, **options):
    expected = [own / 2 for own in torch.autograd.grad(loss(module), list(module.parameters()))]
    wrapped = beside_an_idle_twin(module, **options)
    for _ in range(2):  # an unused parameter shows in the second step
        wrapped.zero_grad()
        loss(wrapped).backward()
        close([parameter.grad for parameter in module.parameters()], expected)


@every_case()
def test_ddp(name, device, process_group):
    inputs = batch(name, device=device)
    assert_synchronised(ready(name, device), lambda net: net(*inputs)[0])


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
@pytest.mark.parametrize("packed", [False, True])
def test_ddp_synchronises_through_a_returned_chain(options, packed, device, process_group):
    x, y, mask = batch("crf", device=device)
    x, y, mask = (gd.Packed(x.detach()[mask], mask.sum(1)), y[mask], None) if packed else (x, y, mask)
    model = gd.LinearCRF(3, 3).to(device)
    assert_synchronised(model, lambda ddp: -ddp(x, mask=mask).log_prob(y).sum(), **options)


def test_a_chain_is_a_container(process_group):
    crf, (x, y, mask) = gd.CRF(3), batch("crf")
    for chain, tags in [(crf(x), y), (crf(x, mask=mask), y), (crf(gd.Packed(x[mask], mask.sum(1))), y[mask])]:
        detached = pytree.tree_map(torch.detach, chain)
        assert not detached.log_prob(tags).requires_grad
        close(detached.log_prob(tags), chain.log_prob(tags))
        close(distributed.utils._apply_to_tensors(torch.clone, chain).log_prob(tags), chain.log_prob(tags))  # FSDP's
    compiled = torch.compile(crf, fullgraph=True, backend="aot_eager")
    close(compiled(x, mask=mask).log_prob(y), crf(x, mask=mask).log_prob(y))


@every_case()
def test_threads(name, device):
    net, batches = ready(name, device), [batch(name, 4, 20 + extra, device) for extra in range(6)]
    with ThreadPoolExecutor(3) as pool:
        close(list(pool.map(lambda inputs: step(net, inputs), batches)), [step(net, inputs) for inputs in batches])


def test_forked_loader_workers():
    jobs = [(ready(name), batch(name, 16, 100)) for name in CASES]

    @torch.no_grad()
    def run(job):
        return [output.numpy() for output in job[0](*job[1])]

    expected = list(map(run, jobs))  # which starts the parent's threads
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    close(list(torch.utils.data.DataLoader(jobs, batch_size=None, collate_fn=run, **options)), expected)


FRESH = """
import sys
import torch

before = set(sys.modules)
import gendisc_torch as gd

print(sorted({name.split(".")[0] for name in set(sys.modules) - before} - {"gendisc_torch", *sys.stdlib_module_names}))
from numba.core import event

with event.install_recorder("numba:compile") as compiled:
    for size, length in [(4, 5), (1, 1), (7, 33)]:
        x = torch.randn(size, length, 3, requires_grad=True)
        gd.CRF(3).loss(x, gd.CRF(3).decode(x)).backward()
print(len(compiled.buffer))
from gendisc_torch.chain.backends.numba_cpu import expect_kernel, scan_kernel

loaded = set()
for size, length in [(32, 5), (1, 3000)]:  # these take different routes
    gd.CRF(16)(torch.randn(size, length, 16, requires_grad=True)).log_partition().sum().backward()
    loaded.add((len(scan_kernel.signatures), len(expect_kernel.signatures)))
print(loaded)
"""


def test_a_fresh_process_loads_only_torch_and_compiles_nothing():
    step(ready("crf"), batch("crf"))  # which fills the cache
    printed = subprocess.run([sys.executable, "-c", FRESH], capture_output=True, text=True, check=True).stdout
    assert printed.split("\n") == ["[]", "0", "{(1, 1)}", ""]
