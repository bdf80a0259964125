"""Run by install.sh: does the installed package hold all that the checkout says it should?"""

import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np

import tenferro_jax as tj

checkout, package = Path(sys.argv[1]), Path(tj.__file__).parent
assert package.is_relative_to(Path(sys.prefix).resolve()), package
assert (package / "py.typed").exists()
assert (package / "_runtime/_ffi.abi3.so").exists()


def assert_shipped(source, installed, *patterns):
    names = [file.relative_to(source) for pattern in patterns for file in source.rglob(pattern)]
    missing = [name for name in names if not (installed / name).exists()]
    assert names and not missing, f"{installed} lacks {missing or patterns}"


assert_shipped(checkout / "tenferro_jax", package, "*.cuh", "*.pyi", "*.h", "*.cc", "cstdint")
assert_shipped(checkout / "ffi/include", Path(tj.cuda.include_dir()), "*.h")

x = np.ones((16, 16), np.float32)
assert tj.einsum("ab,bc,cd,da", x, x, x, x, memory_limit=4000) == 16**4
with tj.cuda.interpret():  # which needs no NVRTC
    kernel = tj.cuda.Kernel("__global__ void k(int* out) { *out = 7; }", "k")
    assert kernel(tj.cuda.Out((), "int32"), grid=1, block=1) == 7
if find_spec("cuda"):  # the installed kernel headers compile
    lowered = jax.jit(tj.transpose).trace(x).lower(lowering_platforms=("cuda",))
    assert "tenferro_launch" in lowered.as_text()
