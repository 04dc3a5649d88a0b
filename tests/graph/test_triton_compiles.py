"""The graph's Triton kernels compile for real GPUs, which catches what the interpreter lets through."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_kernels_compile_once_for_all_sizes_and_keep_their_lanes_off_the_states():
    script = Path(__file__).with_name("compile_triton.py")
    paths = os.pathsep.join([str(script.parents[2]), *sys.path])
    cases = [[2, 4, 8, "float32", True], [1, 33, 5, "float32", True]]
    done = subprocess.run(
        [sys.executable, script, "90", json.dumps(cases)],
        capture_output=True,
        text=True,
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": paths},
    )
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert [kernel["hash"] for kernel in first] == [kernel["hash"] for kernel in second]
    assert {kernel["kernel"] for kernel in first} == {
        f"{own}_kernel" for own in ("propagate", "settle", "eliminate", "trace")
    }
    for kernel in first:
        if kernel["kernel"] == "propagate_kernel":
            assert kernel["reduced_orders"] == ["1, 0"] and kernel["registers"] <= 128, kernel
