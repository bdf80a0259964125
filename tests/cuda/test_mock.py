"""The handlers, the shipped headers and the transfers, on a mock driver."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, mock_cuda
from tests.support.backends import has_gpu

CHECKS = "bounds", "retention", "separation", "threads", "lifetime", "workspace", "errors"


@pytest.mark.jax_free
def test_the_session_and_its_caches_keep_their_rules(tmp_path):
    driver, program = mock_cuda.build_driver(tmp_path), tmp_path / "session_test"
    source = mock_cuda.HERE / "session_test.cc"
    mock_cuda.compile_cxx(source, driver, "-o", program, "-pthread", "-ldl")
    for check in CHECKS:
        environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
        done = subprocess.run([program, check], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{check}: {done.stderr}"


HANDLERS = (
    "cuda/test_launches.py",
    "cuda/test_session.py",
    "runtime/test_gemm_handler.py",
    "runtime/test_unfenced_calls.py",
    "runtime/test_released.py",
    "runtime/test_launch_handler.py",
    "cuda/test_eager.py",
    "cuda/test_autotune.py::test_the_fastest_config_that_works_wins_and_is_remembered",
    "cuda/test_extension.py::test_the_guides_transfers_run",
)


@pytest.mark.skipif(has_gpu(), reason="these tests run on the GPU itself")
@pytest.mark.parametrize(
    "names", [HANDLERS, pytest.param(["grouped/test_stream.py"], marks=pytest.mark.slow)]
)
def test_the_gpu_tests_of_handlers_and_transfers_pass(tmp_path, names):
    files = [f"tests/{name}" for name in names]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qrs", "-p", "tests.support.mock_cuda.plugin", *files],
        cwd=ROOT,
        env={
            **os.environ,
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "4",
            "TENFERRO_MOCK_CUDA": str(mock_cuda.build_driver(tmp_path)),
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
    assert "needs a CUDA device" not in done.stdout
