"""A mock CUDA driver, so that our real handlers and transfers run where there is no GPU."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ACTIVE = "TENFERRO_MOCK_CUDA" in os.environ

real_gpu = pytest.mark.skipif(ACTIVE, reason="needs more of a GPU than the mock has")
mock_only = pytest.mark.skipif(not ACTIVE, reason="looks inside the mock driver")


def compile_cxx(*arguments):
    import jax

    import tenferro_jax as tj
    from tenferro_jax._runtime.libraries import cuda_header_folders

    folders = tj.cuda.include_dir(), jax.ffi.include_dir(), *cuda_header_folders()
    includes = [f"-isystem{folder}" for folder in folders]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", *includes, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def build_driver(folder):
    library = folder / "libcuda.so.1"
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-ldl"
    compile_cxx(HERE / "driver.cc", "-o", library, *flags)
    return library
