"""Where copies meet the stream on which XLA runs a device's programs.

XLA frees, reuses and donates memory in that stream's order. A copy that the stream waits for is
therefore safe from all three, with no hold on the array that would make JAX refuse to donate it.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from tenferro_jax._runtime.libraries import driver

_TARGET = "tenferro_stream"


@lru_cache(maxsize=256)
def _allocator(device: Any, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], jax.Array]:
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct(shape, dtype))
    return jax.jit(call, out_shardings=make_single_device_sharding(device)).lower().compile()


@lru_cache(maxsize=256)
def _redefiner(device: Any, shape: tuple[int, ...], dtype: np.dtype) -> Callable[..., jax.Array]:
    array = jax.ShapeDtypeStruct(shape, dtype, sharding=make_single_device_sharding(device))
    call = jax.ffi.ffi_call(_TARGET, array, input_output_aliases={0: 0})
    return jax.jit(call, donate_argnums=0).lower(array).compile()


def address_after_producer(x: Any, stream: Any) -> int:
    """The address of `x`, which holds its values for whatever `stream` is given next."""
    from tenferro_jax._runtime import _ffi

    return _ffi.dlpack_address(x.__dlpack__(stream=int(stream)))


class XlaStream:
    def __init__(self, device: Any) -> None:
        self._device = device

    @cached_property
    def handle(self) -> int:
        from tenferro_jax._runtime import _ffi

        last_stream = partial(_ffi.last_stream, self._device.local_hardware_id)
        marker = self.allocate((1,), np.dtype("uint8"))
        if not last_stream():  # JAX is dispatching from another thread
            marker.block_until_ready()
        return last_stream()

    def is_idle(self) -> bool:
        return driver().cuStreamQuery(self.handle)[0] == driver().CUresult.CUDA_SUCCESS

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        """An array that nothing has written."""
        return _allocator(self._device, shape, dtype)()

    def redefine(self, x: jax.Array) -> jax.Array:
        """Takes over `x`'s memory, as an array that is ready when the stream's present work is."""
        return _redefiner(self._device, x.shape, x.dtype)(x)

    def synchronize(self) -> None:
        self.allocate((1,), np.dtype("uint8")).block_until_ready()
