"""Times cubins through the CUDA driver: thousands in seconds, where XLA would take an hour."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from tenferro_jax._codegen import Launch

_PATTERN_BYTES = 1 << 24
_LAUNCHES = 3


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {status.name}")
    return values[0] if values else None


class CubinTimer:
    def __init__(self) -> None:
        _checked(driver.cuInit(0))
        context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(0))))
        _checked(driver.cuCtxSetCurrent(context))
        self._stream = _checked(driver.cuStreamCreate(0))
        self._start, self._end = (_checked(driver.cuEventCreate(0)) for _ in range(2))

    def random_buffer(self, size: int, real: np.dtype) -> int:
        """The address of `size` bytes or more."""
        count = _PATTERN_BYTES // real.itemsize
        pattern = (np.random.default_rng(0).random(count) - 0.5).astype(real)
        address = int(_checked(driver.cuMemAlloc(size + _PATTERN_BYTES)))
        _checked(driver.cuMemcpyHtoD(address, pattern, _PATTERN_BYTES))
        for offset in range(_PATTERN_BYTES, size, _PATTERN_BYTES):
            _checked(driver.cuMemcpyDtoD(address + offset, address, _PATTERN_BYTES))
        return address

    def seconds(self, launch: Launch, image: bytes, addresses: Sequence[int]) -> float:
        """Replays a graph, since launches from Python would starve a short kernel."""
        module = _checked(driver.cuModuleLoadData(image))
        function = _checked(driver.cuModuleGetFunction(module, launch.name.encode()))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, attribute, launch.shared_bytes))
        shape = (*launch.grid, launch.threads, 1, 1, launch.shared_bytes)
        parameters = tuple(addresses), (ctypes.c_void_p,) * len(addresses)

        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        _checked(driver.cuStreamBeginCapture(self._stream, mode))
        for _ in range(_LAUNCHES):
            _checked(driver.cuLaunchKernel(function, *shape, self._stream, parameters, 0))
        graph = _checked(driver.cuStreamEndCapture(self._stream))
        runnable = _checked(driver.cuGraphInstantiate(graph, 0))
        for event in (self._start, self._end):  # the first replay only warms up
            _checked(driver.cuGraphLaunch(runnable, self._stream))
            _checked(driver.cuEventRecord(event, self._stream))
        _checked(driver.cuEventSynchronize(self._end))
        milliseconds = _checked(driver.cuEventElapsedTime(self._start, self._end))

        _checked(driver.cuGraphExecDestroy(runnable))
        _checked(driver.cuGraphDestroy(graph))
        _checked(driver.cuModuleUnload(module))
        return milliseconds / 1e3 / _LAUNCHES
