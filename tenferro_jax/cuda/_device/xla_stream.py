"""Where copies meet the stream on which XLA runs a device's programs.

XLA frees, reuses and donates memory in that stream's order. A copy that the stream waits for is
therefore safe from all three, with no hold on the array that would make JAX refuse to donate it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import make_single_device_sharding

from tenferro_jax._runtime.libraries import driver

_TARGET = "tenferro_stream"

# A new array's shape and dtype, or the position of the operand that it is a copy of.
Like = tuple[tuple[int, ...], np.dtype] | int


@contextmanager
def _plain_settings() -> Iterator[None]:
    """The caller's settings would narrow a copy's destination, or look for NaNs in it."""
    with jax.enable_x64(True), jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        yield


@contextmanager
def without_mesh() -> Iterator[None]:
    """A mesh that is set would claim a one-device program, and cannot be unset in a trace."""
    with jax.core.eval_context(), jax.set_mesh(None):
        yield


def row_by_row(x: Any) -> jax.Array:
    """`x`, or a copy of it if XLA has been asked to store it otherwise."""
    row_major = tuple(range(x.ndim))
    if x.ndim < 2 or x.format.layout.major_to_minor == row_major:
        return x
    with _plain_settings(), without_mesh():
        return jax.device_put(x, Format(Layout(row_major), x.sharding))


@lru_cache(maxsize=256)
@without_mesh()
def _allocator(device: Any, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], jax.Array]:
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct(shape, dtype))
    return jax.jit(call, out_shardings=make_single_device_sharding(device)).lower().compile()


@lru_cache(maxsize=256)
@without_mesh()
def _redefiner(device: Any, shape: tuple[int, ...], dtype: np.dtype) -> Callable[..., jax.Array]:
    array = jax.ShapeDtypeStruct(shape, dtype, sharding=make_single_device_sharding(device))
    call = jax.ffi.ffi_call(_TARGET, array, input_output_aliases={0: 0})
    return jax.jit(call, donate_argnums=0).lower(array).compile()


@partial(jax.jit, static_argnums=1)
def _begin_writing(operands: Sequence[jax.Array], likes: Sequence[Like]) -> Any:
    """The results, unwritten or copied, and a marker. The stream then has the operands too."""
    copied = {like: i for i, like in enumerate(likes) if isinstance(like, int)}
    types = [(operands[x].shape, operands[x].dtype) if isinstance(x, int) else x for x in likes]
    results = [jax.ShapeDtypeStruct(*x) for x in (*types, ((1,), np.dtype("uint8")))]
    return jax.ffi.ffi_call(_TARGET, results, input_output_aliases=copied)(*operands)


@partial(jax.jit, donate_argnums=0)
def _end_writing(results: Sequence[jax.Array], operands: Sequence[jax.Array]) -> Any:
    """Its results are ready when the stream's present work is. It holds the operands till then."""
    same = {i: i for i in range(len(results))}
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    return jax.ffi.ffi_call(_TARGET, types, input_output_aliases=same)(*results, *operands)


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
        with _plain_settings():
            return _allocator(self._device, shape, dtype)()

    def redefine(self, x: jax.Array) -> jax.Array:
        """Takes over `x`'s memory, as an array that is ready when the stream's present work is."""
        with _plain_settings():
            return _redefiner(self._device, x.shape, x.dtype)(x)

    def written_by(
        self,
        enqueue: Callable[[Sequence[jax.Array]], None],
        operands: Sequence[jax.Array],
        likes: tuple[Like, ...],
    ) -> list[jax.Array]:
        """New arrays, which `enqueue` fills by work on this stream that may read `operands`."""
        with _plain_settings():
            *results, marker = _begin_writing(operands, likes)
            address_after_producer(marker, self.handle)  # JAX may enqueue from another thread
            enqueue(results)
            return list(_end_writing(results, operands))

    def synchronize(self) -> None:
        self.allocate((1,), np.dtype("uint8")).block_until_ready()
