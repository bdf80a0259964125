"""Calls to the CUDA driver from Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tenferro_jax._runtime.libraries import driver


def cu(function: str, *arguments: Any) -> Any:
    """What a driver function returns besides its status, bare if it is one value."""
    status, *values = getattr(driver(), function)(*arguments)
    if status == driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{function} ran out of memory")
    if status != driver().CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def attribute(ordinal: int, name: str) -> int:
    which = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return cu("cuDeviceGetAttribute", which, cu("cuDeviceGet", ordinal))


@contextmanager
def entered(context: Any) -> Iterator[None]:
    cu("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        cu("cuCtxPopCurrent")


def memory_pool(ordinal: int, idle_bytes: int) -> Any:
    """For allocating in a stream's order, or None if the device cannot."""
    if not attribute(ordinal, "MEMORY_POOLS_SUPPORTED"):
        return None
    api = driver()
    properties = api.CUmemPoolProps()
    properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    pool, setting = cu("cuMemPoolCreate", properties), api.CUmemPool_attribute
    kept = api.cuuint64_t(idle_bytes)
    cu("cuMemPoolSetAttribute", pool, setting.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept)
    # Reusing a buffer that another stream has yet to free would make this one wait for it.
    cu("cuMemPoolSetAttribute", pool, setting.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0)
    return pool


class Event:
    """The work that `stream` holds now. Make it with the stream's context current."""

    _handle = None

    def __init__(self, stream: Any) -> None:
        self._destroy = driver().cuEventDestroy
        self._handle = cu("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        cu("cuEventRecord", self._handle, stream)

    def __del__(self) -> None:
        if self._handle is not None:
            self._destroy(self._handle)  # the driver defers this until the work is done

    def is_done(self) -> bool:
        if driver().cuEventQuery(self._handle)[0] == driver().CUresult.CUDA_ERROR_NOT_READY:
            return False
        self.wait()  # raises if the work has failed
        return True

    def wait(self) -> None:
        cu("cuEventSynchronize", self._handle)

    def precede(self, stream: Any) -> None:
        """Has `stream` wait for the event."""
        cu("cuStreamWaitEvent", stream, self._handle, 0)
