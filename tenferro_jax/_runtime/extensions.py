"""The native modules whose handlers are built on our headers, ours included."""

import sys
import threading
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jax

_modules: list[ModuleType] = []
_registering = threading.Lock()


class ResourceCacheInfo(NamedTuple):
    """One native module's cache of one kind of resource on one device."""

    module: str
    name: str
    ordinal: int
    entries: int
    bytes: int
    hits: int
    misses: int
    evictions: int
    retained: int  # evicted or cleared, but still held by a compiled program
    max_entries: int
    max_bytes: int


def import_handlers() -> ModuleType:
    """Ours. In a clone the sources hide the installed package, which alone has them built."""
    package = "tenferro_jax._runtime"
    name = f"{package}._ffi"
    if find_spec(name) is None:
        folders = (Path(folder, *package.split(".")) for folder in sys.path)
        import_module(package).__path__.extend(str(x) for x in folders if any(x.glob("_ffi.*so")))
    if find_spec(name) is None:
        raise ImportError(
            f"tenferro_jax was imported from {Path(__file__).parents[1]}, but its extension "
            "module has not been built for this Python. In the clone, run: pip install ."
        )
    return import_module(name)


def register_extension(module: ModuleType) -> None:
    """Registers the handlers that `module` gave to `tenferro::Export`, for `jax.ffi.ffi_call`.

    It touches neither a backend nor the driver, so call it when your package is imported.
    """
    if not hasattr(module, "tenferro_targets"):
        raise TypeError(
            f"register_extension needs a nanobind module that calls tenferro::Export, got "
            f"{module}. If its source does, install it again to rebuild it."
        )
    with _registering:
        if module in _modules:
            return
        for other in _modules:  # JAX would find the clash only later, and fail to start CUDA
            if taken := sorted(module.tenferro_targets.keys() & other.tenferro_targets.keys()):
                raise ValueError(
                    f"{module.__name__} exports the target {taken[0]!r}, which {other.__name__} "
                    "has registered. Rename it."
                )
        name = f"{module.__name__}.CallSite"
        jax.ffi.register_ffi_type(name, module.tenferro_call_site, platform="CUDA")
        for name, stages in module.tenferro_targets.items():
            jax.ffi.register_ffi_target(name, stages, platform="CUDA")
        _modules.append(module)


def resource_caches() -> tuple[ResourceCacheInfo, ...]:
    return tuple(
        ResourceCacheInfo(module.__name__, *stats)
        for module in _modules
        for stats in module.tenferro_caches()
    )


def clear_resource_caches() -> None:
    for module in _modules:
        module.tenferro_clear_caches()
