"""NVIDIA's libraries, loaded on first use."""

from functools import cache
from types import ModuleType

_INSTALL = "pip install 'tenferro-jax[cuda13]'"


def _missing(library: str, cause: Exception) -> RuntimeError:
    reason = str(cause).partition("\n")[0]
    return RuntimeError(f"tenferro-jax needs {library} on CUDA ({reason}). Run: {_INSTALL}")


@cache
def nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc as bindings

        bindings.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("NVRTC and cuda-python", error) from error
    return bindings


@cache
def load_cublas() -> None:
    """Brings cuBLAS into the process, where the GEMM handler finds it by name."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cublasLt")
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("cuBLAS", error) from error
