"""The host's C++ compiler, and loading what it builds."""

import ctypes
import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tenferro_jax._runtime.compiler import CompileError

RUNTIME = Path(__file__).parent / "runtime"
_FLAGS = "-std=c++17", "-fno-strict-aliasing", "-fsigned-char", "-fPIC", "-pipe", "-fmax-errors=3"
# A kernel's symbols are hidden, or the loader would take others of the same name for them. The
# runtime has loaded the C library already, and linking to it takes a third of the time.
KERNEL_FLAGS = (
    "-fvisibility=hidden",
    *(["-nostdlib"] if sys.platform == "linux" else ["-undefined", "dynamic_lookup"]),
)


def _command() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


@cache
def _version(command: tuple[str, ...]) -> str:
    try:
        return subprocess.check_output([*command, "--version"], text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            f"tj.cuda.interpret needs a C++ compiler, and cannot run {shlex.join(command)!r} "
            f"({error}). Install g++, or set CXX to a compiler."
        ) from None


def is_clang() -> bool:
    return "clang" in _version(_command())


def run_compiler(*arguments: str | Path, source: str = "") -> str:
    """Its output. `source` follows the files among the arguments, through a pipe."""
    _version(_command())
    done = subprocess.run(
        [*_command(), *_FLAGS, f"-I{RUNTIME}", *arguments, *["-x", "c++", "-"] * bool(source)],
        input=source.encode(errors="surrogateescape"),
        capture_output=True,
        env=os.environ | {"LC_ALL": "C"},
    )
    if done.returncode:
        raise CompileError(done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="surrogateescape")


def build_library(source: str, *flags: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tenferro-") as folder:
        run_compiler(*flags, "-shared", "-o", path := Path(folder, "library.so"), source=source)
        return path.read_bytes()


def load_library(content: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    # The loader would take a name that it has seen for the same library.
    with tempfile.NamedTemporaryFile(suffix=f"{hashlib.sha256(content).hexdigest()}.so") as file:
        file.write(content)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@cache
def _runtime_digest() -> str:
    texts = (path.read_bytes() for path in sorted(RUNTIME.iterdir()))
    return hashlib.sha256(b"".join(texts)).hexdigest()


def host_key(source: str, flags: Sequence[str]) -> str:
    """For the kernel cache, which machines of several kinds may share."""
    machine = sys.platform, platform.machine(), platform.libc_ver()
    toolchain = _command(), _version(_command()), _FLAGS, _runtime_digest()
    described = json.dumps(["host", machine, toolchain, flags, source])
    return hashlib.sha256(described.encode()).hexdigest()
