"""Where an op on block tensors runs, and how their buffers pass between those places.

XLA would compile for each new structure. So concrete buffers go through NumPy on the CPU, and are
padded on a GPU. Anything else is bound to the primitives, with its tables as constants.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.contraction import functions as contract
from tenferro_jax._ops.core.arguments import numeric
from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._ops.core.padded import (
    MOST_ELEMENTS,
    SMALL_ELEMENTS,
    PaddedBuffer,
    fetched,
    padded,
    padded_map,
    padded_norm,
    padded_vdot,
    trimmed,
)
from tenferro_jax._ops.grouped import on_host
from tenferro_jax._ops.grouped.moves import move_blocks
from tenferro_jax._ops.grouped.padded import padded_move
from tenferro_jax._ops.linalg.conventions import constant, namespace, nan_where
from tenferro_jax._plan.grouped.moves import Moves
from tenferro_jax._runtime.device import local_capability
from tenferro_jax.sparse import _layouts
from tenferro_jax.sparse._structure import Structure

AnyArray = Any  # a JAX array, or a NumPy array or `PaddedBuffer` that an eager op made


class Deferred(NamedTuple):
    """An eager op's result, which becomes a JAX array only when someone asks for `data`."""

    array: np.ndarray | PaddedBuffer


def as_leaf(buffer: AnyArray) -> Any:
    return Deferred(buffer) if isinstance(buffer, np.ndarray | PaddedBuffer) else buffer


def held_by(leaf: Any) -> AnyArray:
    return leaf.array if isinstance(leaf, Deferred) else leaf


def _default_platform() -> str | None:
    backend = jax.default_backend()
    return backend if backend == "cpu" or local_capability() else None


def is_on_host(*buffers: AnyArray) -> bool:
    """Whether an op on them runs in NumPy."""
    return _runs_on("cpu") and all(map(_is_plain, buffers))


def can_pad(*buffers: AnyArray, result_size: int = 0) -> bool:
    """Whether an op on them runs on padded buffers."""
    return (
        _runs_on("gpu")
        and not is_under_transform()
        and all(_is_plain(x) and x.dtype.char in _float_types() for x in buffers)
        and max(result_size, *(x.size for x in buffers)) <= MOST_ELEMENTS
    )


def _runs_on(platform: str) -> bool:
    """Whether results go to that platform's first device, as our own buffers do."""
    return (
        _default_platform() == platform
        and jax.default_device.value is None
        and jax.sharding.get_abstract_mesh().empty
    )


def _is_plain(x: AnyArray) -> bool:
    return _is_concrete(x) and x.dtype.kind in "fc" and not getattr(x, "weak_type", False)


def _is_concrete(x: Any) -> bool:
    """Whether it is no tracer, and is in host memory or on the first device."""
    if isinstance(x, PaddedBuffer | np.ndarray | np.generic | float | complex):
        return True
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
        return False
    return x.sharding == jax.sharding.make_single_device_sharding(jax.local_devices()[0])


def is_in_host_memory(x: Any) -> bool:
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and [device.platform for device in x.devices()] == ["cpu"]


def joined_on_the_host(blocks: Sequence[Any]) -> Any:
    """It takes one transfer, and leaves XLA nothing to compile."""
    flat = np.concatenate(blocks, axis=None, dtype=jnp.result_type(bool, *blocks))
    committed = next((x for x in blocks if getattr(x, "committed", False)), None)
    return flat if committed is None else jax.device_put(flat, *committed.devices())


def from_user(op: str, name: str, value: Any) -> AnyArray:
    """`jnp.asarray` would compile a program for each size of NumPy array."""
    if type(value) is np.ndarray and value.dtype.isnative and value.dtype.char in "fdFD":
        value = canonical_copy(value)
        if is_on_host(value) or can_pad(value):
            return value
        with jax.ensure_compile_time_eval():
            value = jax.device_put(value)
    return numeric(op, name, value)


def canonical_copy(array: np.ndarray) -> np.ndarray:
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")


def padded_if_small(buffer: AnyArray) -> AnyArray:
    if isinstance(buffer, PaddedBuffer) or not can_pad(buffer) or buffer.size > SMALL_ELEMENTS:
        return buffer
    return padded(buffer)


def in_numpy(buffer: AnyArray) -> np.ndarray | None:
    """None if the buffer is traced, or is better left on its device."""
    if is_on_host(buffer):
        return np.asarray(buffer)
    if can_pad(buffer) and buffer.size <= SMALL_ELEMENTS:
        return fetched(buffer) if isinstance(buffer, PaddedBuffer) else jax.device_get(buffer)
    return None


def for_jax(buffer: AnyArray, shape: tuple[int, ...] | None = None) -> Any:
    """The buffer as a JAX array. `shape` applies only to a NumPy or padded one."""
    if not isinstance(buffer, np.ndarray | PaddedBuffer):
        return buffer
    shape = buffer.shape if shape is None else shape
    # A tensor keeps the result, so it must be no tracer, with the dtype and device it was made for.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), jax.default_device(None):
        if isinstance(buffer, np.ndarray):
            return jax.device_put(buffer.reshape(shape))
        return trimmed(buffer, shape) if buffer.source is None else buffer.source


def mapped(function: Callable[..., Any], buffer: AnyArray, *others: Any) -> AnyArray:
    """An elementwise function that suits both NumPy and JAX, with JAX's promotion.

    `others` may be scalars. On a GPU `function` is a static argument, so a new lambda compiles.
    """
    operands = buffer, *others
    if all(map(_is_concrete, others)):
        if is_on_host(buffer):
            dtype = promoted(*operands)
            with np.errstate(all="ignore"):
                return np.asarray(function(*(np.asarray(x, dtype) for x in operands)), order="C")
        if _is_vector(buffer) and can_pad(*filter(_is_vector, operands)):
            return padded_map(function, *(padded(x) if _is_vector(x) else x for x in operands))
    return function(*map(for_jax, operands))


def _is_vector(x: Any) -> bool:
    return len(getattr(x, "shape", ())) == 1


def promoted(*operands: Any) -> np.dtype:
    """`jnp.result_type` takes longer than NumPy's work on a small tensor, and is seldom needed."""
    dtype = operands[0].dtype
    are_alike = dtype.char in _float_types() and all(
        type(x) is float or getattr(x, "dtype", None) is dtype for x in operands
    )
    return dtype if are_alike else jax.dtypes.result_type(*operands)


def _float_types() -> str:
    return "fdFD" if jax.enable_x64.value else "fF"


def conjugate(x: AnyArray) -> AnyArray:
    return x.conj()


def moved(buffer: AnyArray, moves: Moves, size: int) -> AnyArray:
    """`move_blocks` from one flat buffer to another."""
    if is_on_host(buffer):
        return on_host.moved(buffer, moves, size)
    if can_pad(buffer, result_size=size):
        return padded_move(padded(buffer), moves, size)
    return move_blocks([for_jax(buffer)], moves, [(size,)])[0]


def vdot(a: AnyArray, b: AnyArray) -> AnyArray:
    if is_on_host(a, b):
        return mapped(np.vdot, a, b)
    if can_pad(a, b):
        return padded_vdot(padded(a).array, padded(b).array)
    return contract.vdot(for_jax(a), for_jax(b))


def norm(x: AnyArray) -> AnyArray:
    if can_pad(x):
        return padded_norm(padded(x).array)
    return mapped(lambda square: namespace(square).sqrt(square.real), vdot(x, x))


def block_list(buffer: AnyArray, structure: Structure) -> list[AnyArray]:
    """NumPy's blocks from a NumPy buffer, and JAX's from JAX's."""
    shapes = list(map(tuple, structure.block_shapes.tolist()))
    if isinstance(buffer, np.ndarray):
        return list(map(np.reshape, np.split(buffer, structure.offsets[1:]), shapes))
    return move_blocks([buffer], _layouts.listing(structure), shapes) if shapes else []


_ROUNDINGS = 128  # of the largest entry, that a gate made by a dense decomposition may have outside


def nothing_dropped(op: str, array: Any, structure: Structure, data: Any) -> Any:
    """`data`, which holds the array's blocks."""
    moves = _layouts.densifying(structure)
    if not isinstance(array, jax.core.Tracer):
        array, ones = np.asarray(array), np.ones(structure.size, bool)
        stray = _stray(array, on_host.moved(ones, moves, array.size).reshape(array.shape))
        if stray.any():
            raise ValueError(_message(op, array, structure, np.argwhere(stray)[0].tolist()))
        return data
    if array.dtype.kind not in "fc":
        raise TypeError(
            f"{op}: a traced array of {array.dtype} cannot be checked for entries outside the "
            "blocks. Pass project=True to drop any."
        )
    is_inside = move_blocks([jnp.ones(structure.size, bool)], moves, [array.shape])[0]
    return nan_where(_stray(constant(array), is_inside).any(), data)


def _stray(array: Any, is_inside: Any) -> Any:
    xp, sizes = namespace(array), abs(array)
    noise = _ROUNDINGS * np.finfo(array.dtype).eps if array.dtype.kind in "fc" else 0
    return ~is_inside & ~(sizes <= noise * xp.where(xp.isfinite(sizes), sizes, 0).max())


def _message(op: str, array: np.ndarray, structure: Structure, index: list[int]) -> str:
    key = tuple(
        list(sectors)[np.searchsorted(np.cumsum(list(sectors.values())), i, "right")]
        for sectors, i in zip(structure.sectors, index, strict=True)
    )
    return (
        f"{op}: the entry {index} is {array[*index]}, but lies in the block {key}, which "
        f"{structure} lacks. Each axis must have its sectors in ascending order, here "
        f"{[list(sectors) for sectors in structure.sectors]}. Check that order and the charge, or "
        "pass project=True to drop such entries."
    )
