"""A user's source as a library that runs on the host, under the checks of runtime/checks.cc."""

import ctypes
import re
from collections.abc import Sequence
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
    KERNEL_FLAGS,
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
_IN_THE_LAUNCH = re.compile(r"(?:(?!error:).)*?^the launch:[\d:]+ error", re.DOTALL | re.MULTILINE)
_CUDAS_OWN = re.compile(r"cub/|thrust/|cuda[/_.]|cooperative_groups|mma\.h|nv/|curand")

_FLAGS = (
    *("-O1", "-w", "-fwrapv", "-ffp-contract=off", "-fno-exceptions", "-fno-rtti"),
    *("-fno-threadsafe-statics", "-fno-stack-protector", "-fsanitize-coverage=trace-pc"),
    "-fsanitize=kernel-address,alignment,bounds,return",
    "-fsanitize=integer-divide-by-zero,shift-exponent,float-cast-overflow",
    *KERNEL_FLAGS,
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
    options = *_FLAGS, *_hook_options(), *standard
    kernel = ""
    try:
        kernel = _prelude() + for_the_host(_preprocessed(program, capability, standard))
        source = kernel + _exports(program)
        content = cached(host_key(source, options), lambda: build_library(source, *options))
    except CompileError as error:
        raise _diagnosis(program, kernel, options, error) from None
    try:
        library = _loaded(content)
    except OSError as error:  # such as for a function that is only declared
        raise CompileError(f"{program.name}: the interpreter cannot load it: {error}") from None
    size = ctypes.c_size_t.in_dll(library, "shim_table_bytes").value
    table = bytes((ctypes.c_char * size).in_dll(library, TABLE))
    return HostKernel(library, program.parameters_from(table))


def _preprocessed(program: Source, capability: int, standard: list[str]) -> str:
    macros = ["__CUDACC__", "__CUDACC_RTC__", f"__CUDA_ARCH__={capability}0", "TENFERRO_INTERPRET"]
    macros += ["assert(...)=((__VA_ARGS__) ? void(0) : SHIM_FAILED(#__VA_ARGS__))"]
    options = [f"-D{macro}" for macro in macros]
    for match in filter(None, map(_MACRO.fullmatch, program.options)):
        options.append(f"-{match[1] or ('U' if match[2] else 'D')}{match[3]}")
    options += [f"-I{folder}" for folder in (_HEADERS, *program.folders)]
    source = f'#line 1 "kernel.cu"\n{program.text}\n'
    return run_compiler("-E", "-w", "-nostdinc", *standard, *options, source=source)


def _prelude() -> str:
    return f'#include "checked.h"\n{bundled_headers()["tenferro_signature.cuh"]}\n'


def _hook_options() -> list[str]:
    if is_clang():
        return [word for hook in _HOOKS for word in ("-mllvm", f"-{hook}")]
    return [f"--param={hook}" for hook in _HOOKS]


def _exports(program: Source) -> str:
    """The entry point, and the table of the kernel's parameters."""
    table = (
        f"SHIM_EXPORT {program.table_source} SHIM_EXPORT size_t shim_table_bytes = sizeof {TABLE};"
    )
    return f'\n#line 1 "the launch"\n{entry_source(program.name)}\nextern "C" {{ {table} }}\n'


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


def _diagnosis(
    program: Source, kernel: str, options: Sequence[str], failure: CompileError
) -> Exception:
    """Tells a fault of the source from one of the name. `kernel` is "" if preprocessing failed."""
    if (header := _MISSING_HEADER.search(str(failure))) and _CUDAS_OWN.match(header[1]):
        return NotImplementedError(
            f"{program.name}: the interpreter cannot run <{header[1]}>. Test this kernel on a GPU, "
            "or give it another way under `#ifdef TENFERRO_INTERPRET`."
        )
    if kernel:
        try:
            run_compiler("-fsyntax-only", *options, source=kernel)
        except CompileError as error:
            failure = error
        else:
            if _IN_THE_LAUNCH.match(str(failure)):  # and not in a template that it instantiates
                return program.fault_of_name((), f"\n{failure}")
    return CompileError(
        f"{program.name}: the interpreter cannot build the source. It has a mistake, or uses a "
        f"part of CUDA that the interpreter lacks (see docs/extensions.md).\n{failure}"
    )
