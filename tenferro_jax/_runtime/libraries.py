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
def driver() -> ModuleType:
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise _missing("cuda-python", error) from error
    return bindings


@cache
def cuda_header_folders() -> tuple[str, ...]:
    """Where CUB, cooperative groups and the like are, if they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(filter(None, map(find_nvidia_header_directory, ("cccl", "cudart"))))


@cache
def load_cublas() -> None:
    """Brings cuBLAS into the process, where the GEMM handler finds it by name."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cublasLt")
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("cuBLAS", error) from error
