"""A user's kernel as source, PTX or a cubin, and the image and signature that each gives."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tenferro_jax._runtime.compiler import CompileError, cached, key_of, run_nvrtc
from tenferro_jax._runtime.libraries import cuda_header_folders
from tenferro_jax.cuda._kernel.cubin import CubinFile
from tenferro_jax.cuda._kernel.includes import (
    bundled_headers,
    edit_times,
    included_files,
    installed_headers_digest,
)
from tenferro_jax.cuda._kernel.signature import (
    TABLE,
    Parameter,
    declared_kernels,
    ptx_kernels,
    reflected,
)

_IDENTIFIER = r"[A-Za-z_]\w*"
# Template arguments may hold types and numbers, but nothing that ends an expression or a line.
_NAME = re.compile(rf"(?:::)?(?:{_IDENTIFIER}::)*({_IDENTIFIER}) *(<[\w:<>,*+\- ]*>)?", re.ASCII)
_ARCH_OPTION = re.compile(r"(?:--gpu-architecture|-arch)=(sm_[0-9]+)([af]?)")
_INCLUDE_OPTION = re.compile(r"(?:-I|--include-path=)(.+)")
# Not those that read or write files, or that make something other than a cubin.
_OPTION = re.compile(
    rf"""(-[DU]|--(un)?define-macro=){_IDENTIFIER}(\([\w,. ]*\))?(=[^\0\r\n]*)?
    | --?(std|ftz|prec-div|prec-sqrt|fmad|maxrregcount|dopt|Ofast-compile|Ofc
         |diag-(suppress|warn|error))=[\w+,]+
    | --?(use_fast_math|extra-device-vectorization|restrict|lineinfo|generate-line-info|G
         |device-debug|default-device|device-as-default-execution-space|device-int128
         |device-float128|w|disable-warnings)
    | (-Xptxas|--ptxas-options)=(-O[0-3]|-dlcm=\w+)""",
    re.VERBOSE | re.ASCII,
)


@dataclass(frozen=True)
class Image:
    """A kernel that is ready to load."""

    name: str  # as the user calls it
    symbol: str
    arch: str
    content: bytes = field(repr=False)
    parameters: tuple[Parameter, ...] = field(repr=False)

    def for_arch(self, arch: str) -> "Image":
        return self

    def up_to_date(self) -> "Image":
        return self

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.symbol.encode() + b"\0" + self.content).hexdigest()


def image_of_cubin(cubin: bytes, name: str) -> Image:
    file = CubinFile(cubin)
    symbol = _find_symbol(name, file.kernels, "cubin")
    return Image(name, symbol, file.arch, cubin, tuple(map(Parameter, file.kernels[symbol])))


def image_of_ptx(ptx: str, name: str) -> Image:
    target = re.search(r"\.target\s+(\w+)", ptx)
    if target is None or "\0" in ptx:
        raise ValueError("the text is not PTX. Make some with `nvcc -ptx`.")
    kernels = ptx_kernels(ptx)
    symbol = _find_symbol(name, kernels, "PTX")
    return Image(name, symbol, target[1], ptx.encode(), kernels[symbol])


def _plain_name(symbol: str) -> str:
    """A mangled name's function and namespaces, without its types."""
    start = re.match(r"_Z(N?)L?(?=\d)", symbol)
    if start is None:
        return symbol
    parts: list[str] = []
    rest = symbol[start.end() :]
    while (digits := re.match(r"\d+", rest)) and (start[1] or not parts):
        end = digits.end() + int(digits[0])
        parts.append(rest[digits.end() : end])
        rest = rest[end:]
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N"))


def _missing(name: str, place: str, found: Iterable[str]) -> ValueError:
    listed = ", ".join(sorted(set(found))) or "none"
    return ValueError(f"the {place} has no kernel named {name!r}; its kernels are: {listed}")


def _find_symbol(name: str, kernels: Mapping[str, Any], place: str) -> str:
    if name in kernels:
        return name
    matches = sorted(symbol for symbol in kernels if _plain_name(symbol) == name)
    if len(matches) > 1:
        raise ValueError(f"the {place} has several kernels named {name!r}; pick one of {matches}")
    if not matches:
        raise _missing(name, place, map(_plain_name, kernels))
    return matches[0]


def _balanced(arguments: str) -> bool:
    """Whether the first bracket is the one that the last closes."""
    depth = 0
    for position, character in enumerate(arguments, 1):
        depth += (character == "<") - (character == ">")
        if (depth == 0) != (position == len(arguments)):
            return False
    return True


def _sequence(what: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"{what} must be a list, such as [{values!r}]")
    return list(values)


@dataclass(frozen=True)
class Source:
    name: str
    text: str = field(repr=False)
    options: tuple[str, ...]
    folders: tuple[str, ...]
    included: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    edited: Mapping[Path, int] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def checked(cls, text: str, name: str, options: Any, include_dirs: Any) -> "Source":
        match = _NAME.fullmatch(name)
        if match is None or not _balanced(match[2] or ""):
            raise ValueError(
                f"name must be a C++ name, such as 'axpy' or 'ns::scale<double, 4>', got {name!r}"
            )
        if "\0" in text:
            raise ValueError("source holds a NUL character, at which the compiler would stop")
        folders, kept = _sequence("include_dirs", include_dirs), []
        for option in _sequence("options", options):
            if not isinstance(option, str):
                raise TypeError(f"options must hold strings, got {option!r}")
            if include := _INCLUDE_OPTION.fullmatch(option):
                folders.append(include[1])
            elif _OPTION.fullmatch(option) or _ARCH_OPTION.fullmatch(option):
                kept.append(option)
            else:
                raise ValueError(
                    f"options: {option!r} is not accepted. Give each option as one string, such "
                    "as '-DN=4', '--std=c++20', '--use_fast_math' or '--maxrregcount=64'; "
                    "docs/extensions.md lists them."
                )
        folders = [os.path.abspath(os.fsdecode(folder)) for folder in folders]
        for folder in folders:
            if not os.path.isdir(folder):
                raise ValueError(f"include_dirs: {folder!r} is not a folder")
        return cls(name, text, tuple(kept), tuple(folders))._reread()

    def up_to_date(self) -> "Source":
        """Unequal to this one if a header has changed, so that no cache of launches finds it."""
        unchanged = edit_times(self.edited).items() <= self.edited.items()
        return self if unchanged else self._reread()

    def _reread(self) -> "Source":
        files = included_files(self.text, self.folders, self.options)
        return replace(self, included=tuple(files.values()), edited=edit_times(files))

    def for_arch(self, arch: str) -> Image:
        options = self._options_for(arch)
        # Read again, so that what is stored under a key is what the compiler saw.
        included = self._reread().included
        toolkit = bundled_headers(), installed_headers_digest()
        key = key_of("user", self.name, self.text, options, included, toolkit)
        entry = cached(key, lambda: self._compile([*options, f"--frandom-seed={key}"]))
        symbol, _, cubin = entry.partition(b"\0")
        parameters = self.parameters_from(CubinFile(cubin).variable(TABLE))
        return Image(self.name, symbol.decode(), arch, cubin, parameters)

    @property
    def table_source(self) -> str:
        """A definition of the table of the kernel's parameters."""
        return f"__device__ decltype(tenferro_reflection::tenferro_describe({self.name})) {TABLE};"

    def parameters_from(self, table: bytes) -> tuple[Parameter, ...]:
        declared = [found for name, found in self._declared() if name == self._function]
        agree = declared and declared.count(declared[0]) == len(declared)
        return reflected(table, declared[0] if agree else [])

    @property
    def _function(self) -> str:
        return self.name.partition("<")[0].rpartition(":")[2].strip()

    def _declared(self) -> list[tuple[str, list[str]]]:
        texts = [self.text, *(text for _, text in self.included)]
        return [kernel for text in texts for kernel in declared_kernels(text)]

    def _options_for(self, arch: str) -> list[str]:
        options, suffix = ["--no-cache"], ""
        for option in self.options:
            if not (asked := _ARCH_OPTION.fullmatch(option)):
                options.append(option)
            elif asked[1] != arch:
                raise ValueError(f"{self.name}: options ask for {option}, but the GPU is {arch}")
            else:
                suffix = asked[2]
        if not any(option.lstrip("-").startswith("std=") for option in options):
            options.append("--std=c++17")
        return [*options, f"--gpu-architecture={arch}{suffix}"]

    def _compile(self, options: list[str]) -> bytes:
        """The kernel's symbol, a zero and the cubin."""
        options += [f"--include-path={folder}" for folder in self.folders + cuda_header_folders()]
        try:
            compiled = run_nvrtc(
                f"{self.text}\n\n{self.table_source}\n",
                [*options, "--pre-include=tenferro_signature.cuh"],
                bundled_headers(),
                self.name,
            )
        except CompileError as error:
            raise self._diagnosis(options, error) from None
        return compiled.symbol.encode() + b"\0" + compiled.image

    def _diagnosis(self, options: list[str], failure: CompileError) -> Exception:
        """Tells a fault of the source from a fault of the name."""
        try:
            symbols = CubinFile(run_nvrtc(self.text, options, bundled_headers()).image).kernels
        except CompileError as error:
            hint = ""
            if re.search(
                r'cannot open source file "(cub/|thrust/|crt/|cuda|cooperative_g)', str(error)
            ):
                hint = "\nFor CUDA's own headers, run: pip install 'tenferro-jax[cuda13]'"
            return CompileError(f"{self.name}: {error}{hint}")
        return self.fault_of_name(symbols, str(failure))

    def fault_of_name(self, symbols: Iterable[str], log: str) -> Exception:
        """For source that compiles until the kernel is named. `symbols` are of its kernels."""
        found = set(map(_plain_name, symbols))
        unqualified = {name.rpartition(":")[2] for name in found}
        found |= {name for name, _ in self._declared()} - unqualified
        if self.name.partition("<")[0].lstrip(":") in found or self._function in found:
            return CompileError(
                f"{self.name}: the name does not pick out one kernel that compiles. A template "
                f"needs its arguments, as in '{self._function}<float>'. {log}"
            )
        return _missing(self.name, "source", found)
