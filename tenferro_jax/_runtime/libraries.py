"""NVIDIA's libraries, loaded on first use."""

import ctypes
import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from tenferro_jax._runtime import device

# No index has this package, but pip reads the extra from the installed copy.
INSTALL = "pip install 'tenferro-jax[cuda13]'"
# These would be loaded in place of CUDA 13's.
_UNINSTALL = "pip uninstall jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvrtc-cu12"
_CUDA = 13
DRIVER = "the NVIDIA driver"


def driver_version() -> int | None:
    """The major version of the newest CUDA that the driver runs. Asking starts no device."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def require_cuda13(found: dict[str, int | None] | None = None) -> None:
    """One error for all that is too old. `found` has more parts, each with its CUDA version."""
    versions = dict(found or {})
    if gpus := device.local_gpus():  # lowering for another machine needs neither of these
        plugin = re.search(r"cuda (\d\d)", gpus[0].client.platform_version)  # 13000 or 13.0.0
        versions |= {DRIVER: driver_version(), "JAX's plugin": int(plugin[1]) if plugin else None}
    with suppress(metadata.PackageNotFoundError):
        versions["cuda-python"] = int(metadata.version("cuda-bindings").partition(".")[0])
    if old := {part: major for part, major in versions.items() if major and major < _CUDA}:
        parts = " and ".join(f"{part} is for CUDA {major}" for part, major in old.items())
        update = "Update the driver to 580 or newer. " * (DRIVER in old)
        reinstall = f"Run: {_UNINSTALL}; {INSTALL}. " * (old.keys() != {DRIVER})
        raise RuntimeError(
            f"tenferro-jax needs CUDA {_CUDA}, but {parts}. {update}{reinstall}"
            "To run without a GPU, set JAX_PLATFORMS=cpu."
        )


def _missing(library: str, cause: Exception) -> RuntimeError:
    reason = str(cause).partition("\n")[0]
    return RuntimeError(f"tenferro-jax needs {library} on CUDA ({reason}). Run: {INSTALL}")


@cache
def nvrtc() -> ModuleType:
    require_cuda13()
    try:
        from cuda.bindings import nvrtc as bindings
        from cuda.pathfinder import load_nvidia_dynamic_lib

        _, major, minor = bindings.nvrtcVersion()  # the first call loads the library
        folder = Path(load_nvidia_dynamic_lib("nvrtc").abs_path).parent
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("NVRTC and cuda-python", error) from error
    require_cuda13({"NVRTC": major})
    # NVRTC 13.0's wheel does not find its builtins if JAX's plugin has loaded it first.
    with suppress(OSError):
        ctypes.CDLL(f"{folder}/libnvrtc-builtins.so.{major}.{minor}")
    return bindings


@cache
def driver() -> ModuleType:
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        require_cuda13()
        raise _missing("cuda-python", error) from error
    return bindings


@cache
def cuda_header_folders() -> tuple[str, ...]:
    """Where CUB, cooperative groups and the like are, if they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    # <mma.h> needs crt/, which a toolkit keeps with its compiler.
    found = map(find_nvidia_header_directory, ("cccl", "cudart", "nvcc"))
    return tuple(dict.fromkeys(filter(None, found)))


@cache
def load_cublas() -> None:
    """Brings cuBLAS into the process, where the GEMM handler finds it by name."""
    require_cuda13()
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cublasLt")
        ctypes.CDLL("libcublasLt.so.13")  # the handler's name for it; pathfinder takes any version
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("cuBLAS 13", error) from error
