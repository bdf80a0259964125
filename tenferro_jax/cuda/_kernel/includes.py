"""The headers that a kernel's source reaches, so that editing one compiles the kernel again."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

from tenferro_jax._runtime.libraries import cuda_header_folders

_INCLUDE = re.compile(
    r'(?:^|\*/)[ \t]*#[ \t]*include\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)?', re.MULTILINE
)
_DEFINED_PATH = re.compile(r'(?:define[ \t]+\w+[ \t]*|(?:-D|define-macro=)\w+=)["<]([^">\n]+)[">]')
_VERSION_FILES = "cuda/std/__cccl/version.h", "cuda_runtime_api.h"


@cache
def bundled_headers() -> dict[str, str]:
    folder = files("tenferro_jax.cuda._kernel") / "headers"
    integers = (folder / "stdint.h").read_text("utf-8")
    return {
        "tenferro_signature.cuh": (folder / "signature.cuh").read_text("utf-8"),
        "stdint.h": integers,
        "cstdint": integers,
        "thrust/complex.h": (folder / "thrust_complex.h").read_text("utf-8"),
    }


@cache
def installed_headers_digest() -> str:
    paths = [Path(folder, name) for folder in cuda_header_folders() for name in _VERSION_FILES]
    return hashlib.sha256(b"".join(p.read_bytes() for p in paths if p.is_file())).hexdigest()


def included_files(
    source: str, folders: Sequence[str], options: Sequence[str]
) -> dict[Path, tuple[str, str]]:
    """The name and text of each of the user's files that `source` may include."""
    found: dict[Path, tuple[str, str]] = {}
    unread = [(Path(), source)]
    while unread:
        here, text = unread.pop()
        for quoted, bracketed in _INCLUDE.findall(text):
            if name := quoted or bracketed:
                paths = [Path(folder, name) for folder in [here] * bool(quoted) + [*folders]]
            else:  # a macro, which could name any file in the folders, or one that it spells out
                paths = sorted(path for folder in folders for path in Path(folder).rglob("*"))
                texts = "\n".join([source, *options, *(text for _, text in found.values())])
                paths += [here / spelled for spelled in _DEFINED_PATH.findall(texts)]
            for path in paths:
                with suppress(OSError):  # the compiler reports a file that it needs and cannot read
                    if path.is_file() and path.resolve() not in found:
                        content = path.read_bytes().decode("utf-8", "surrogateescape")
                        found[path.resolve()] = name or path.name, content
                        unread.append((path.parent, content))
    return found


def edit_times(paths: Iterable[Path]) -> dict[Path, int]:
    """Of those that still exist."""
    times = {}
    for path in paths:
        with suppress(OSError):
            times[path] = path.stat().st_ctime_ns
    return times
