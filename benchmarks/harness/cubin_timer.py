"""Times cubins through the CUDA driver: thousands in seconds, where XLA would take an hour."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver

from tenferro_jax._codegen import Launch
from tenferro_jax.cuda._device.driver import cu

_PATTERN_BYTES = 1 << 24
_COUNTER_BYTES = 256
_LAUNCHES = 16


class CubinTimer:
    def __init__(self) -> None:
        cu("cuInit", 0)
        context = cu("cuDevicePrimaryCtxRetain", cu("cuDeviceGet", 0))
        cu("cuCtxSetCurrent", context)
        self._stream = cu("cuStreamCreate", 0)
        self._counters = int(cu("cuMemAlloc", _COUNTER_BYTES))
        self._start, self._end = (cu("cuEventCreate", 0) for _ in range(2))

    def random_buffer(self, size: int, real: np.dtype) -> int:
        """The address of `size` bytes or more."""
        count = _PATTERN_BYTES // real.itemsize
        pattern = (np.random.default_rng(0).random(count) - 0.5).astype(real)
        address = int(cu("cuMemAlloc", size + _PATTERN_BYTES))
        cu("cuMemcpyHtoD", address, pattern, _PATTERN_BYTES)
        for offset in range(_PATTERN_BYTES, size, _PATTERN_BYTES):
            cu("cuMemcpyDtoD", address + offset, address, _PATTERN_BYTES)
        return address

    def copy_bandwidth(self, destination: int, source: int, size: int) -> float:
        """Not in a graph, whose copies are slower."""
        copy = partial(cu, "cuMemcpyDtoDAsync", destination, source, size, self._stream)
        return 2 * size / self._timed(copy)

    def seconds(
        self, launch: Launch, image: bytes, addresses: Sequence[int], counted: bool
    ) -> float:
        """A `counted` kernel takes zeroed counters as its last parameter."""
        module = cu("cuModuleLoadData", image)
        function = cu("cuModuleGetFunction", module, launch.name.encode())
        for name, value in (
            ("MAX_DYNAMIC_SHARED_SIZE_BYTES", launch.shared_bytes),
            ("PREFERRED_SHARED_MEMORY_CARVEOUT", launch.carve_out or -1),
        ):
            attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            cu("cuFuncSetAttribute", function, attribute, value)
        shape = (*launch.grid, launch.threads, 1, 1, launch.shared_bytes)
        pointers = (*addresses, *[self._counters] * counted)
        parameters = pointers, (ctypes.c_void_p,) * len(pointers)

        def enqueue() -> None:
            if counted:
                cu("cuMemsetD8Async", self._counters, 0, _COUNTER_BYTES, self._stream)
            cu("cuLaunchKernel", function, *shape, self._stream, parameters, 0)

        seconds = self._replayed(enqueue)
        cu("cuModuleUnload", module)
        return seconds

    def _replayed(self, enqueue: Callable[[], Any]) -> float:
        """Seconds in a graph, since launches from Python would starve a short kernel."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        cu("cuStreamBeginCapture", self._stream, mode)
        for _ in range(_LAUNCHES):
            enqueue()
        graph = cu("cuStreamEndCapture", self._stream)
        runnable = cu("cuGraphInstantiate", graph, 0)
        seconds = self._timed(partial(cu, "cuGraphLaunch", runnable, self._stream))
        cu("cuGraphExecDestroy", runnable)
        cu("cuGraphDestroy", graph)
        return seconds / _LAUNCHES

    def _timed(self, enqueue: Callable[[], Any]) -> float:
        for event in (self._start, self._end):  # the first time only warms up
            enqueue()
            cu("cuEventRecord", event, self._stream)
        cu("cuEventSynchronize", self._end)
        return cu("cuEventElapsedTime", self._start, self._end) / 1e3
