"""The Triton kernels compile for real GPUs, which catches what the interpreter lets through."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def compile_for(capability, cases):
    script = Path(__file__).with_name("compile_triton.py")
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join([str(script.parents[2]), *sys.path]),
    }
    done = subprocess.run(
        [sys.executable, script, str(capability), json.dumps(cases)], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "cases",
    [
        [{"tags": 1}, {"tags": 17}, {"tags": 48, "layout": "packed"}, {"tags": 128, "layout": "plain"}],
        [{"tags": 9, "layout": "per_step"}, {"tags": 200}, {"tags": 4096, "length": 2}],
        [{"tags": 9, "dtype": "float64"}, {"tags": 64, "dtype": "float64"}, {"tags": 128, "dtype": "float64"}],
    ],
    ids=["resident", "streamed", "float64"],
)
def test_kernels_compile_and_fit(capability, cases):
    for case, kernels in zip(cases, compile_for(capability, cases), strict=True):
        assert {kernel["kernel"] for kernel in kernels} == {
            "scan_kernel",
            "expect_kernel",
            "trace_kernel",
            "search_kernel",
        }
        for kernel in kernels:
            assert kernel["shared_bytes"] <= 48 * 1024, (case, kernel)
            if kernel["kernel"] == "scan_kernel" and case["tags"] <= 128 and "dtype" not in case:
                assert kernel["reduced_orders"] == ["1, 0"], (case, kernel)  # lanes lie along the axis a step keeps
                assert kernel["spilled_bytes"] < 32, (case, kernel)  # the matrix stays in registers


@pytest.mark.parametrize("capability", [80, 90])
def test_slopes_and_transfers_compile_and_fit(capability):
    cases = [{"tags": 3, "layout": "per_step", "dtype": "float64", "extras": True}, {"tags": 17, "extras": True}]
    for kernels in compile_for(capability, cases):
        assert "transfer_kernel" in {kernel["kernel"] for kernel in kernels}
        assert all(kernel["shared_bytes"] <= 48 * 1024 for kernel in kernels), kernels


def test_a_new_batch_size_or_length_compiles_nothing():
    reports = compile_for(
        90, [{"tags": 17}, {"tags": 17, "batch": 1, "length": 1}, {"tags": 32, "batch": 16, "length": 64}]
    )
    assert len({tuple(kernel["hash"] for kernel in kernels) for kernels in reports}) == 1


@pytest.mark.parametrize("capability", [80, 90])
def test_passes_over_matrices_compile_and_fit(capability):
    cases = [{"features": 256, "classes": 20}, {"features": 1, "classes": 2, "dtype": "float64", "index": "int64"}]
    for kernels in compile_for(capability, cases):
        assert {kernel["kernel"] for kernel in kernels} == {
            "normal_kernel",
            "moments_kernel",
            "product_kernel",
            "totals_kernel",
            "errors_kernel",
        }
        assert all(kernel["spilled_bytes"] == 0 and kernel["shared_bytes"] <= 48 * 1024 for kernel in kernels), kernels
