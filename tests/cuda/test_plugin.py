"""The plugin for pytest, in projects of their own."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.backends import has_gpu

TESTS = """
import os, pytest, tenferro_jax as tj

def test_kernel():
    kernel = tj.cuda.Kernel("__global__ void k(int* out) { *out = 7; }", "k")
    assert kernel(tj.cuda.Out((), "int32"), grid=1, block=1) == 7

def test_share():
    assert os.environ.get("XLA_CLIENT_MEM_FRACTION") == os.environ.get("EXPECTED_SHARE")

@pytest.mark.gpu
def test_marked():
    assert "TENFERRO_INTERPRET" not in os.environ

def test_fixture(cuda_session): pass
"""


def run_pytest(folder, *options, **environment):
    ours = "XLA_PYTHON_CLIENT_", "XLA_CLIENT_", "TENFERRO_REQUIRE_GPU"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-pno:cacheprovider", "--strict-markers"]
    done = subprocess.run(
        [*command, *options],
        cwd=folder,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    return done.stdout + done.stderr


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["tenferro_jax.testing.plugin"]')
    (tmp_path / "test_project.py").write_text(TESTS)
    return tmp_path


def test_with_no_gpu_kernels_are_interpreted_and_marked_tests_skip(project):
    assert "2 passed, 2 skipped" in run_pytest(project, "--interpret", JAX_PLATFORMS="cpu")


@pytest.mark.slow
def test_nothing_is_interpreted_unasked_and_a_required_gpu_fails_the_marked_tests(project):
    output = run_pytest(project, JAX_PLATFORMS="cpu", TENFERRO_REQUIRE_GPU="1")
    assert "1 failed, 1 passed, 2 errors" in output
    assert "tj.cuda.interpret()" in output and "but JAX finds no CUDA device" in output


@pytest.mark.slow
def test_workers_share_the_cards_memory(project):
    options = "-n2", "-m", "not gpu", "--interpret"
    assert "2 passed in" in run_pytest(
        project, *options, JAX_PLATFORMS="cpu", EXPECTED_SHARE="0.3750"
    )


@pytest.mark.gpu
@pytest.mark.slow  # it takes three quarters of the card
def test_on_a_gpu_each_worker_keeps_to_its_share(project):
    (project / "test_limit.py").write_text(
        "def test_limit(cuda_session):\n"
        "    info = cuda_session.info\n"
        "    assert 0.3 < info.device.memory_stats()['bytes_limit'] / info.total_memory < 0.38\n"
    )
    assert "5 passed" in run_pytest(project, "-n2", "--interpret", EXPECTED_SHARE="0.3750")


@pytest.mark.slow
def test_the_example_kernel_passes_its_own_tests():
    options = [] if has_gpu() else ["--interpret"]
    output = run_pytest(ROOT / "examples/kernel", *options, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert ("6 passed in" if has_gpu() else "5 passed, 1 skipped in") in output, output
