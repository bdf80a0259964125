"""Your own CUDA kernels and libraries under `jax.jit`; devices, transfers and caches."""

import sys as _sys
from pathlib import Path as _Path

from tenferro_jax._runtime.compiler import CompileError
from tenferro_jax._runtime.extensions import register_extension
from tenferro_jax._runtime.fences import ffi_call
from tenferro_jax.cuda._caches import cache_info, clear_cache
from tenferro_jax.cuda._device.devices import DeviceInfo, devices, gpu_available
from tenferro_jax.cuda._device.pinned import Pinned
from tenferro_jax.cuda._device.session import Pending, Publication, Session, session
from tenferro_jax.cuda._kernel.api import Kernel
from tenferro_jax.cuda._kernel.arguments import InOut, Out, PerBatch, Scratch
from tenferro_jax.cuda._kernel.autotune import autotune
from tenferro_jax.cuda._kernel.interpreter.mode import interpret
from tenferro_jax.cuda._kernel.interpreter.run import KernelError

__all__ = [
    "CompileError",
    "DeviceInfo",
    "InOut",
    "Kernel",
    "KernelError",
    "Out",
    "Pending",
    "PerBatch",
    "Pinned",
    "Publication",
    "Scratch",
    "Session",
    "autotune",
    "cache_info",
    "clear_cache",
    "devices",
    "ffi_call",
    "gpu_available",
    "include_dir",
    "interpret",
    "register_extension",
    "session",
]


def include_dir() -> str:
    """The folder that holds `tenferro/extension.h`, for building a C++ extension."""
    if _sys.platform != "linux":
        raise RuntimeError("the C++ headers are installed on Linux only, as is JAX's CUDA plugin")
    from tenferro_jax._runtime import _ffi

    # An editable install keeps what CMake installs apart from the Python files.
    return str(_Path(_ffi.__file__).parents[1] / "include")
