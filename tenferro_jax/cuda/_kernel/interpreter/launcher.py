"""The libraries in runtime/, as Python calls them."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from tenferro_jax._runtime.compiler import disk_cache
from tenferro_jax.cuda._kernel.interpreter.toolchain import (
    build_library,
    host_key,
    load_library,
)

POISON = 0xFF  # NaN in every float type

# The runtime's state is global, and a kernel's library uses it from the moment that it is loaded.
one_at_a_time = threading.RLock()


class HostBuffer(ctypes.Structure):
    """`shim::Buffer` of runtime.h."""

    _fields_ = (
        ("begin", c_void_p),
        ("bytes", c_size_t),
        ("itemsize", c_size_t),
        ("written", c_void_p),
        ("name", c_char_p),
    )


class _HostLaunch(ctypes.Structure):
    """`shim::Launch` of runtime.h."""

    _fields_ = (
        ("entry", c_void_p),
        ("parameters", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("is_cooperative", c_bool),
        ("cluster", c_uint),
        ("buffers", POINTER(HostBuffer)),
        ("buffer_count", c_size_t),
    )


@cache
def runtime_library(path: Path) -> ctypes.CDLL:
    """Call it with the lock held. The libraries that are loaded later see its symbols."""
    source, flags = path.read_text("utf-8"), ["-O2"]
    key = host_key(source, flags)
    if (content := disk_cache().get(key)) is None:
        disk_cache().put(key, content := build_library(source, *flags))
    return load_library(content, ctypes.RTLD_GLOBAL)


def entry_source(kernel: str) -> str:
    """To follow a kernel's source. Its library then has a function `shim_entry`."""
    body = f"shim::call({kernel}, shim_parameters);"
    return f'extern "C" SHIM_EXPORT void shim_entry(void** shim_parameters) {{ {body} }}'


def run_grid(
    launcher: Any,
    library: ctypes.CDLL,
    parameters: Any,
    buffers: Sequence[HostBuffer],
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    cooperative: bool,
    cluster: int = 0,
) -> str | None:
    """What went wrong, if anything. `launcher` is a C function that wraps `shim_launch`."""
    launch = _HostLaunch(
        ctypes.cast(library.shim_entry, c_void_p),
        ctypes.cast(parameters, c_void_p),
        tuple(grid),
        tuple(block),
        shared_bytes,
        cooperative,
        cluster,
        (HostBuffer * len(buffers))(*buffers),
        len(buffers),
    )
    launcher.restype = c_char_p
    with one_at_a_time:
        failure = launcher(ctypes.byref(launch))
    return failure and failure.decode(errors="replace")
