"""The CPU backend's own machinery: vector arithmetic, threads and the cache."""

from concurrent.futures import ThreadPoolExecutor
from math import inf

import numba
import numpy as np
import pytest
import torch

from gendisc_torch.kernels import elementary, numba_jit, simd
from tests.chain.problems import close, random_problem


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log"])
def test_elementary_functions_are_within_three_units_in_the_last_place(dtype, name):
    function = getattr(elementary, name)

    @numba.njit
    def apply(x, out):
        for block in range(0, len(x), simd.LANES):
            simd.store_scores(out, (block,), function(simd.load_scores(x, (block,))))

    logs = np.concatenate([np.linspace(np.log(np.finfo(dtype).tiny) + 1, 80, 100_001), np.linspace(-1, 1, 100_000)])
    x = (logs if name == "exp" else np.exp(logs)).astype(dtype)
    out = np.full(len(x) + 1, 7, dtype)
    apply(x, out[:-1])
    exact = getattr(np, name)(x.astype(np.longdouble))
    assert (abs(out[:-1] - exact) / np.spacing(abs(exact).astype(dtype))).max() <= 3
    assert out[-1] == 7  # nothing is written past the end
    if name == "exp":
        apply(np.array([-inf, -1e30, -800, 0, np.nan], dtype), out[:5])
        np.testing.assert_array_equal(out[:5], [0, 0, 0, 1, np.nan])


def results(problem):
    chain = problem.chain("numba")
    loss = chain.log_prob(chain.decode())
    return [loss, *problem.gradients(loss), chain.marginals(), *chain.topk(2), chain.entropy()]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("shape", [(1, 9000, 3), (71, 90, 19)])
def test_threads_change_nothing_and_repeat_exactly(set_threads, threads, shape):
    problem = random_problem(*shape)
    set_threads(1)
    serial = results(problem)
    set_threads(threads)
    parallel = results(problem)
    close(parallel, serial, 1e-10)
    close(results(problem), parallel, 0)
    assert torch.get_num_threads() == threads


def test_calls_from_several_threads(set_threads):
    set_threads(2)
    problems = [random_problem(20, 200, 5, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        close(list(pool.map(results, problems)), [results(problem) for problem in problems])


@pytest.mark.parametrize("threads", [1, 2])
def test_forked_loader_workers(set_threads, threads):
    set_threads(2)
    problem = random_problem(16, 300, 5)
    expected = problem.chain("numba").decode()

    def decode(_):
        torch.set_num_threads(threads)  # a loader sets 1, but a plain fork leaves the parent's number
        return problem.chain("numba").decode().tolist()

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert list(torch.utils.data.DataLoader(range(2), collate_fn=decode, **options)) == [expected.tolist()] * 2


def test_kernels_work_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])

    def double(x):
        return 2 * x

    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(double)
    assert numba_jit.kernel(double)(4) == 8
