"""CUDA source to cubin, by NVRTC, through the caches."""

import hashlib
import json
import re
import threading
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tenferro_jax._codegen import headers
from tenferro_jax._runtime.cache import DiskCache, MemoryCache, cache_root
from tenferro_jax._runtime.libraries import nvrtc

# NVRTC's own cache would initialise the driver, and ours makes it redundant.
_OPTIONS = ("--std=c++17", "--no-cache", "--ptxas-options=--verbose")
_OCCUPANCY_PERCENTS = (100, 55, 0)

_memory = MemoryCache()
_found: Counter[str] = Counter()
_counting = threading.Lock()


class CompileError(RuntimeError):
    pass


class Cubin(NamedTuple):
    key: str
    image: bytes


class Compiled(NamedTuple):
    image: bytes
    log: str

    @property
    def spills(self) -> bool:
        return re.search(r"\b[1-9]\d* bytes spill", self.log) is not None


class CacheInfo(NamedTuple):
    """Counts since the process started."""

    compiles: int
    hits: int  # in memory or on disk
    disk_hits: int


def cache_info() -> CacheInfo:
    """How many kernels have been compiled, and how many were found in a cache instead."""
    with _counting:
        return CacheInfo(_found["nowhere"], _found["memory"] + _found["disk"], _found["disk"])


def cubin_for(source: str, arch: str, options: tuple[str, ...] = ()) -> Cubin:
    key = hashlib.sha256(
        json.dumps([_toolchain_digest(), arch, options, source]).encode()
    ).hexdigest()
    place, image = "memory", _memory.get(key)
    if image is None:
        disk = _disk_cache(cache_root())
        place, image = "disk", disk.get(key)
        if image is None:
            place, image = "nowhere", compile_source(source, arch, options).image
            disk.put(key, image)
        _memory.put(key, image)
    with _counting:
        _found[place] += 1
    return Cubin(key, image)


def compile_source(source: str, arch: str, options: tuple[str, ...] = ()) -> Compiled:
    """Gives up resident blocks, and so gains registers, until nothing spills."""
    for percent in _OCCUPANCY_PERCENTS:
        target = f"--gpu-architecture={arch}", f"-DTF_OCCUPANCY_PERCENT={percent}"
        compiled = _run_nvrtc(source, (*_OPTIONS, *target, *options))
        if not compiled.spills:
            break
    return compiled


@cache
def _disk_cache(root: Path) -> DiskCache:
    return DiskCache(root)


@cache
def _toolchain_digest() -> str:
    described = [_checked(nvrtc().nvrtcVersion()), _OPTIONS, _OCCUPANCY_PERCENTS, headers()]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    status, *values = returned
    if status != nvrtc().nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {status.name}")
    return tuple(values)


def _run_nvrtc(source: str, options: tuple[str, ...]) -> Compiled:
    api = nvrtc()
    names = [name.encode() for name in headers()]
    texts = [text.encode() for text in headers().values()]
    (program,) = _checked(
        api.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    )

    def output(get_size: Any, get_content: Any) -> bytes:
        (size,) = _checked(get_size(program))
        content = bytearray(size)
        _checked(get_content(program, content))
        return bytes(content)

    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != api.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed with {status.name} ({' '.join(options)}):\n{text}")
        return Compiled(output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), text)
    finally:
        api.nvrtcDestroyProgram(program)
