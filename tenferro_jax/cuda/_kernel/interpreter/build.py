"""A user's source as a library that runs on the host, under the checks of runtime/checks.cc."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tenferro_jax._runtime.compiler import CompileError, cached
from tenferro_jax.cuda._kernel.includes import bundled_headers
from tenferro_jax.cuda._kernel.interpreter.launcher import (
    entry_source,
    one_at_a_time,
    runtime_library,
)
from tenferro_jax.cuda._kernel.interpreter.toolchain import (
    BARE,
    RUNTIME,
    build_library,
    host_key,
    is_clang,
    load_library,
    run_compiler,
)
from tenferro_jax.cuda._kernel.interpreter.translate import for_the_host
from tenferro_jax.cuda._kernel.programs import Image, Source
from tenferro_jax.cuda._kernel.signature import TABLE, Parameter

_HEADERS = Path(__file__).parent / "include"  # stand-ins for CUDA's
_MACRO = re.compile(r"(?:-([DU])|--(un)?define-macro=)(.*)")
_STANDARD = re.compile(r"--?(std=.*)")
_MISSING_HEADER = re.compile(r"fatal error: '?([^\s:']+)(?:: No such file|' file not found)")
_CUDAS_OWN = re.compile(r"cub/|thrust/|cuda[/_.]|cooperative_groups|mma\.h|nv/|curand")

_FLAGS = (
    *("-O1", "-w", "-fwrapv", "-ffp-contract=off", "-fno-exceptions", "-fno-rtti"),
    *("-fno-threadsafe-statics", "-fno-stack-protector", "-fsanitize-coverage=trace-pc"),
    "-fsanitize=kernel-address,alignment,bounds,return",
    "-fsanitize=integer-divide-by-zero,shift-exponent,float-cast-overflow",
    *BARE,
)
# Each access calls a hook, and nothing needs the sanitizer's own library.
_HOOKS = "asan-instrumentation-with-call-threshold=0", "asan-stack=0", "asan-globals=0"


@dataclass(frozen=True)
class HostKernel:
    library: ctypes.CDLL
    parameters: tuple[Parameter, ...]


@lru_cache(maxsize=256)
def host_kernel(program: Source | Image, capability: int) -> HostKernel:
    if isinstance(program, Image):
        raise NotImplementedError(
            f"{program.name}: the interpreter runs CUDA C++ source, and not PTX or a cubin. Use "
            "Kernel(source, name), or run it on a GPU."
        )
    standard = [f"-{x[1]}" for x in map(_STANDARD.fullmatch, program.options) if x]
    hooks = [
        x for hook in _HOOKS for x in (("-mllvm", f"-{hook}") if is_clang() else ("--param", hook))
    ]
    flags = *_FLAGS, *hooks, *standard
    try:
        source = _translation_unit(program, _preprocessed(program, capability, standard))
        library = _loaded(cached(host_key(source, flags), lambda: build_library(source, *flags)))
    except (CompileError, OSError) as error:
        raise _diagnosis(program, str(error)) from None
    size = ctypes.c_size_t.in_dll(library, "shim_table_bytes").value
    table = bytes((ctypes.c_char * size).in_dll(library, TABLE))
    return HostKernel(library, program.parameters_from(table))


def _preprocessed(program: Source, capability: int, standard: list[str]) -> str:
    macros = ["__CUDACC__", "__CUDACC_RTC__", f"__CUDA_ARCH__={capability}0", "TENFERRO_INTERPRET"]
    macros += ["assert(...)=((__VA_ARGS__) ? void(0) : SHIM_FAILED(#__VA_ARGS__))"]
    options = [f"-D{macro}" for macro in macros]
    for match in filter(None, map(_MACRO.fullmatch, program.options)):
        options.append(f"-{match[1] or ('U' if match[2] else 'D')}{match[3]}")
    options += [f"-I{folder}" for folder in (*program.folders, _HEADERS)]
    source = f'#line 1 "kernel.cu"\n{program.text}\n'
    return run_compiler("-E", "-w", "-nostdinc", *standard, *options, source=source)


def _translation_unit(program: Source, preprocessed: str) -> str:
    lines = [
        '#include "checked.h"',
        bundled_headers()["tenferro_signature.cuh"],
        for_the_host(preprocessed),
        '#line 1 "the launch"',
        entry_source(program.name),
        f'extern "C" {{ {program.table_source} size_t shim_table_bytes = sizeof {TABLE}; }}\n',
    ]
    return "\n".join(lines)


@cache
def checked_launcher() -> Any:
    with one_at_a_time:
        runtime_library(RUNTIME / "runtime.cc")
        return runtime_library(RUNTIME / "checks.cc").shim_launch_checked


@cache  # a library is never unloaded
def _loaded(content: bytes) -> ctypes.CDLL:
    with one_at_a_time:
        checked_launcher()
        return load_library(content)


def _diagnosis(program: Source, log: str) -> Exception:
    if (header := _MISSING_HEADER.search(log)) and _CUDAS_OWN.match(header[1]):
        return NotImplementedError(
            f"{program.name}: the interpreter cannot run <{header[1]}>. Test this kernel on a GPU, "
            "or give it another way under `#ifdef TENFERRO_INTERPRET`."
        )
    if (error := re.search(r"^(.*?):\d+:\d+: error", log, re.MULTILINE)) and error[
        1
    ] == "the launch":
        return program.fault_of_name((), f"\n{log}")
    return CompileError(
        f"{program.name}: the interpreter cannot build the source. It has a mistake, or uses a "
        f"part of CUDA that the interpreter lacks (see docs/extensions.md).\n{log}"
    )
