"""CUDA source to cubin, by NVRTC, through the caches."""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tenferro_jax._codegen import MAY_SPILL, headers
from tenferro_jax._runtime.cache import DiskCache, MemoryCache, cache_root
from tenferro_jax._runtime.libraries import nvrtc

# NVRTC's own cache would initialise the driver, and ours makes it redundant.
_OPTIONS = ("--std=c++17", "--no-cache", "--ptxas-options=--verbose")
_OCCUPANCY_PERCENTS = (100, 55, 0)

_memory = MemoryCache()
_found: Counter[str] = Counter()
_counting, _digesting = threading.Lock(), threading.Lock()
_key_locks: WeakValueDictionary[str, Any] = WeakValueDictionary()


class CompileError(RuntimeError):
    pass


class Cubin(NamedTuple):
    key: str
    image: bytes


class Compiled(NamedTuple):
    image: bytes
    log: str
    symbol: str = ""  # of the kernel that was asked for by name

    @property
    def spills(self) -> bool:
        return re.search(r"\b[1-9]\d* bytes spill", self.log) is not None


class Counts(NamedTuple):
    """Since the process started."""

    compiles: int
    hits: int  # in memory or on disk
    disk_hits: int


def counts() -> Counts:
    with _counting:
        return Counts(_found["nowhere"], _found["memory"] + _found["disk"], _found["disk"])


def memory_usage() -> tuple[int, int, int]:
    return _memory.usage()


def forget_compiled(disk: bool) -> None:
    _memory.clear()
    if disk:
        disk_cache().clear()


def cubin_for(source: str, arch: str, options: tuple[str, ...] = ()) -> Cubin:
    key = key_of(arch, options, source)
    return Cubin(key, cached(key, lambda: compile_source(source, arch, options).image))


def key_of(*inputs: Any) -> str:
    with _digesting:  # or each thread of a first batch would read all the headers
        toolchain = _toolchain_digest()
    return hashlib.sha256(json.dumps([toolchain, *inputs]).encode()).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """Of the threads that ask for one key, the first builds and the others wait for it."""
    with _counting:
        lock = _key_locks.setdefault(key, threading.RLock())
    with lock:
        place, content = "memory", _memory.get(key)
        if content is None:
            disk = disk_cache()
            place, content = "disk", disk.get(key)
            if content is None:
                place, content = "nowhere", build()
                disk.put(key, content)
            _memory.put(key, content)
    with _counting:
        _found[place] += 1
    return content


def compile_source(source: str, arch: str, options: tuple[str, ...] = ()) -> Compiled:
    """Gives up resident blocks, and so gains registers, until nothing spills."""
    for percent in _OCCUPANCY_PERCENTS:
        target = f"--gpu-architecture={arch}", f"-DTF_OCCUPANCY_PERCENT={percent}"
        compiled = run_nvrtc(source, (*_OPTIONS, *target, *options), headers())
        if not compiled.spills or MAY_SPILL in options:
            break
    return compiled


def disk_cache() -> DiskCache:
    return _disk_cache(cache_root())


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


def run_nvrtc(
    source: str, options: Sequence[str], includes: Mapping[str, str], kernel: str = ""
) -> Compiled:
    """`kernel` is a C++ expression that names a kernel, which is instantiated if need be."""
    api = nvrtc()
    names = [name.encode() for name in includes]
    texts = [text.encode() for text in includes.values()]
    expression = kernel.encode()
    (program,) = _checked(
        api.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    )

    def output(get_size: Any, get_content: Any) -> bytes:
        (size,) = _checked(get_size(program))
        content = bytearray(size)
        _checked(get_content(program, content))
        return bytes(content)

    try:
        if kernel:
            _checked(api.nvrtcAddNameExpression(program, expression))
        (status,) = api.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != api.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed with {status.name} ({' '.join(options)}):\n{text}")
        (symbol,) = _checked(api.nvrtcGetLoweredName(program, expression)) if kernel else (b"",)
        return Compiled(output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), text, symbol.decode())
    finally:
        api.nvrtcDestroyProgram(program)
