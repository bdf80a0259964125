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
    from tenferro_jax.cuda._kernel.interpreter.toolchain import RUNTIME

    folders = tj.cuda.include_dir(), jax.ffi.include_dir(), *cuda_header_folders(), RUNTIME
    includes = [f"-isystem{folder}" for folder in folders]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", *includes, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def build_library(source, library):
    """Once it is loaded, the handlers find it by the file's name."""
    flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-ldl"
    compile_cxx(HERE / source, "-o", library, *flags)
    return library


def build_driver(folder):
    return build_library("driver.cc", folder / "libcuda.so.1")
