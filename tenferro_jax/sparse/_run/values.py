"""A tensor's flat buffer, and how it passes between JAX, NumPy and the session's stream."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from math import prod
from typing import Any

import jax
import numpy as np

from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._ops.grouped.moves import move_blocks
from tenferro_jax._plan.grouped.moves import Moves
from tenferro_jax._plan.tables import starts_of
from tenferro_jax.cuda._direct.arrays import BorrowedArray, StreamArray
from tenferro_jax.cuda._direct.stream import DirectStream

Shape = tuple[int, ...]


class Values:
    """This one holds a pytree's leaf, which may be anything. The others hold an eager op's result.

    Those become JAX arrays only when someone asks.
    """

    __slots__ = ("_borrowed", "_leaf")

    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        self._borrowed: BorrowedArray | None = None

    @property
    def dtype(self) -> np.dtype:
        dtype = self._leaf.dtype
        return jax.dtypes.canonicalize_dtype(dtype) if type(self._leaf) is np.ndarray else dtype

    @property
    def shape(self) -> Shape:
        return np.shape(self._leaf)

    def is_plain(self, dtypes: str) -> bool:
        """Whether it is concrete, has one of the types, and is on the host or the first device."""
        x = self._leaf
        if self._borrowed is None and not isinstance(x, np.ndarray):
            if not is_concrete(x):
                return False
            # A weak scalar only scales, and the caller has worked out the result's type.
            if (x.weak_type and x.ndim) or x.sharding != _first_device():
                return False
        return self.dtype.char in dtypes

    def as_leaf(self) -> "Values":
        """What a tensor is to hold once its `data` has been asked for."""
        return self

    def for_jax(self, shape: Shape | None = None) -> Any:
        return self._leaf if shape is None else self._leaf.reshape(shape)

    def for_numpy(self) -> np.ndarray:
        """The caller must not change it. The user may change a NumPy leaf, so that is copied."""
        x = self._leaf
        return (canonical_copy(x) if isinstance(x, np.ndarray) else np.asarray(x)).reshape(-1)

    def for_stream(self, stream: DirectStream) -> StreamArray:
        if self._borrowed is None:
            if isinstance(self._leaf, np.ndarray):
                return stream.upload(self.for_numpy())
            self._borrowed = stream.borrow(self._leaf)
        self._borrowed.check()
        return self._borrowed

    def pieces(self, shapes: Sequence[Shape], start: int = 0) -> list[jax.Array]:
        """Consecutive ones."""
        x, sizes = self._leaf, np.array(list(map(prod, shapes)), np.int64)
        if isinstance(x, np.ndarray):
            return InNumPy(canonical_copy(x[start : start + sizes.sum()])).pieces(shapes)
        if is_in_host_memory(x):  # there XLA would compile a kernel for each
            arrays = _sliced(np.asarray(x), shapes, start)
            return _put(arrays, next(iter(x.devices())) if x.committed else None)
        if len(shapes) == 1:
            return [x[start : start + prod(shapes[0])].reshape(shapes[0])]
        return move_blocks([x], into_pieces(sizes, start), shapes)


class _Result(Values):
    """Nothing else refers to its memory, so it never changes."""

    __slots__ = ("dtype", "shape")
    dtype: np.dtype
    shape: Shape

    def is_plain(self, dtypes: str) -> bool:
        return self.dtype.char in dtypes

    def as_leaf(self) -> Values:
        return Values(self.for_jax())

    def for_jax(self, shape: Shape | None = None) -> Any:
        return self.pieces([self.shape if shape is None else shape])[0]


class InNumPy(_Result):
    __slots__ = ("_array", "_uploaded")

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.dtype, self.shape = array.reshape(-1), array.dtype, array.shape
        self._uploaded: StreamArray | None = None

    def for_numpy(self) -> np.ndarray:
        return self._array

    def for_stream(self, stream: DirectStream) -> StreamArray:
        if self._uploaded is None:
            self._uploaded = stream.upload(self._array)
        return self._uploaded

    def pieces(self, shapes: Sequence[Shape], start: int = 0) -> list[jax.Array]:
        return _put(_sliced(self._array, shapes, start), None)


class OnStream(_Result):
    __slots__ = ("_array", "_stream")

    def __init__(self, stream: DirectStream, array: StreamArray) -> None:
        self._stream, self._array, self.dtype, self.shape = (
            stream,
            array,
            array.dtype,
            (array.size,),
        )

    def for_numpy(self) -> np.ndarray:
        return self._stream.fetch(self._array)

    def for_stream(self, stream: DirectStream) -> StreamArray:
        return self._array

    def pieces(self, shapes: Sequence[Shape], start: int = 0) -> list[jax.Array]:
        if not is_under_transform():
            return self._stream.export(self._array, tuple(shapes), start)
        # Only a new thread is free of the trace's mesh and named axes.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._stream.export, self._array, tuple(shapes), start).result()


# Of the scalars that went to JAX, by their ids. A solver multiplies by them next.
_sources: dict[int, tuple[Any, Values]] = {}


def scalar_for_jax(values: Values) -> jax.Array:
    array = values.for_jax(())
    if isinstance(values, _Result):
        _sources[id(array)] = weakref.ref(array, partial(_sources.pop, id(array))), values
    return array


def source_of(scalar: Any) -> Values | None:
    """What `scalar_for_jax` made it from. That is cheaper to read than JAX's array."""
    found = _sources.get(id(scalar))
    return found[1] if found and not scalar.is_deleted() else None


@cache
def _first_device() -> Any:
    return jax.sharding.make_single_device_sharding(jax.local_devices()[0])


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def is_in_host_memory(x: Any) -> bool:
    return is_concrete(x) and [device.platform for device in x.devices()] == ["cpu"]


def canonical_copy(array: np.ndarray) -> np.ndarray:
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")


def into_pieces(sizes: np.ndarray, start: int = 0) -> Moves:
    """From one buffer to a list of consecutive pieces of it."""
    return Moves.of([(sizes, 1, 1)], (start + starts_of(sizes), 0), (0, np.arange(len(sizes))))


def _sliced(array: np.ndarray, shapes: Sequence[Shape], start: int) -> list[np.ndarray]:
    starts = accumulate(map(prod, shapes), initial=start)
    return [array[i : i + prod(x)].reshape(x) for i, x in zip(starts, shapes, strict=False)]


def _put(arrays: list[np.ndarray], device: Any) -> list[jax.Array]:
    # A tensor keeps the result, so it must be no tracer, with the dtype and device it was made for.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), jax.default_device(None):
        return jax.device_put(arrays, device)
