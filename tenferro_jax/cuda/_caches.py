"""One view of all the caches."""

from tenferro_jax._plan.cache import PlanUsage, planned
from tenferro_jax._runtime import compiler, extensions
from tenferro_jax.cuda._device.session import release_idle_memory
from tenferro_jax.cuda._direct.stream import pooled_bytes, release_direct_memory
from tenferro_jax.cuda._kernel.api import forget_launches


class CacheInfo(compiler.Counts):
    """A tuple of three counts, with further attributes in the manner of `os.stat_result`."""

    # Of the compiled kernels in host memory.
    entries: int = 0
    bytes: int = 0
    evictions: int = 0
    plans: PlanUsage = planned.usage()  # with their tables, on the host or on a device
    pooled_bytes: int = 0  # of block tensors and their tables, on the device and outside JAX's pool
    # What is on the devices: loaded kernels, library handles and extensions' resources.
    resources: tuple[extensions.ResourceCacheInfo, ...] = ()

    def __repr__(self) -> str:
        fields = self._asdict() | vars(self)
        return f"CacheInfo({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


def cache_info() -> CacheInfo:
    """How many kernels have been compiled or found in a cache, and what the caches hold."""
    info = CacheInfo(*compiler.counts())
    info.entries, info.bytes, info.evictions = compiler.memory_usage()
    info.plans, info.pooled_bytes = planned.usage(), pooled_bytes()
    info.resources = extensions.resource_caches()
    return info


def clear_cache(*, disk: bool = False) -> None:
    """Empties the caches in host and device memory, and with `disk` the folder too.

    What a compiled program uses stays until the program is gone. The counts go on.
    """
    forget_launches()
    planned.clear()
    release_direct_memory()
    compiler.forget_compiled(disk)
    extensions.clear_resource_caches()
    release_idle_memory()
