import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from gendisc_torch.chain import shortcuts

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when the kernels are defined
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # test processes, and those they start, already fill the cores
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_TRITON = importlib.util.find_spec("triton") is not None
collect_ignore = [] if HAS_TRITON else ["chain/compile_triton.py"]


class Engine(NamedTuple):
    """A backend and the device that it is tested on."""

    backend: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")


def choose(backend, monkeypatch):
    if backend == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if backend == "general":  # Numba without its paths for few tags, which would take nearly every small problem
        monkeypatch.setattr(shortcuts, "_cpu", lambda *_: None)
        backend = "numba"
    return Engine(backend, "cuda" if CUDA and backend != "numba" else "cpu")


def pytest_generate_tests(metafunc):
    compiled = ["numba", *["general"] * (metafunc.definition.path.parent.name == "chain"), "triton"]
    for name, backends in (("engine", ["reference", *compiled]), ("fast", compiled)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, backends, indirect=True)


@pytest.fixture
def engine(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture
def fast(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "cuda"] if CUDA else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed_and_poison(monkeypatch):
    """Seed torch, and fill fresh buffers with NaN, so that reading what a kernel never wrote shows."""
    torch.manual_seed(0)
    allocate = torch.Tensor.new_empty

    def new_empty(self, *size, **options):
        buffer = allocate(self, *size, **options)
        return buffer.fill_(torch.nan if buffer.is_floating_point() else 12345)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@pytest.fixture(scope="session")
def shared_data():
    """Return a function that finds a public data file, or skips the test."""

    def find(name):
        path = Path(os.environ.get("GENDISC_DATA", Path(__file__).parents[2] / "shared" / "data")) / name
        return path if path.exists() else pytest.skip(f"{name} is not at hand")

    return find
