"""The indexing ops whose indices are traced. No index, however wild, reaches outside an array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import (
    as_array,
    check_count,
    check_dtype,
    check_rank,
    check_same_dtype,
    extents,
    flag,
    in_any_order,
    integers,
    is_weak,
    movable,
)
from tenferro_jax._ops.core.eager import jit_eager_calls
from tenferro_jax._ops.indexing.gather_scatter import SCATTERS, bind_gather, bind_scatter
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.indexing.gather import Addressing
from tenferro_jax._scalar import table

BoundsMode = str | GatherScatterMode | None


@jit_eager_calls("operand", "start_indices")
def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: BoundsMode = None,
    fill_value: Any = None,
) -> jax.Array:
    """Reads windows of `operand`, as `jax.lax.gather`.

    A window that is out of bounds is moved inside, or with `mode="fill"` becomes `fill_value`.
    The two hints about the indices are accepted and not needed.
    """
    op = "gather"
    x, indices = movable(op, "operand", operand), _index_array(op, "start_indices", start_indices)
    numbers = _numbers(op, dimension_numbers, GatherDimensionNumbers)
    sizes = extents(op, "slice_sizes", slice_sizes)
    shape = _checked_by_lax(op, lax.gather, (x.shape, indices.shape), numbers, sizes)
    check_rank(op, "the result", len(shape))
    clips = mode is None or _mode(op, mode) != GatherScatterMode.FILL_OR_DROP
    addressing = _addressing(numbers, x.ndim, len(shape), clips)
    return bind_gather(x, [indices], addressing, shape, 0 if clips else _fill(x.dtype, fill_value))


@jit_eager_calls("operand", "indices", "updates")
def scatter(
    operand: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    dimension_numbers: ScatterDimensionNumbers,
    *,
    combine: str = "add",
    mode: BoundsMode = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
) -> jax.Array:
    """Combines windows of `updates` into `operand`, as `jax.lax.scatter_add` and its siblings.

    Args:
        combine: "add", "mul", "max", "min" or "set", with which the last duplicate wins.
        mode: a window that is out of bounds is dropped, or with "clip" moved inside.
        unique_indices: a promise that no two windows meet, which saves sorting them.
        indices_are_sorted: accepted and not needed.
    """
    op = "scatter"
    if not isinstance(combine, str) or combine not in SCATTERS:
        raise ValueError(f"{op}: combine must be one of {', '.join(SCATTERS)}; got {combine!r}")
    x, values = movable(op, "operand", operand), movable(op, "updates", updates)
    if combine != "set":
        check_dtype(
            op, f"operand, with combine={combine!r},", x.dtype, table.COMBINERS[combine].kinds
        )
    check_same_dtype(op, "updates", values, "operand", x)
    starts = _index_array(op, "indices", indices)
    numbers = _numbers(op, dimension_numbers, ScatterDimensionNumbers)
    _checked_by_lax(op, lax.scatter, (x.shape, starts.shape, values.shape), numbers)
    clips = _mode(op, mode) == GatherScatterMode.CLIP
    unique = flag(op, "unique_indices", unique_indices) and not clips  # clipping makes duplicates
    return bind_scatter(
        x, values, [starts], _addressing(numbers, x.ndim, values.ndim, clips), combine, unique
    )


@jit_eager_calls("operand", "start_indices")
def dynamic_slice(
    operand: ArrayLike,
    start_indices: Any,
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool = True,
) -> jax.Array:
    """A slice at a traced position, as `jax.lax.dynamic_slice`: moved inside if it sticks out."""
    op = "dynamic_slice"
    x, sizes = movable(op, "operand", operand), extents(op, "slice_sizes", slice_sizes)
    _check_window(op, "slice_sizes", sizes, x.shape)
    return bind_gather(x, *_one_window(op, start_indices, x.ndim, allow_negative_indices), sizes)


@jit_eager_calls("operand", "update", "start_indices")
def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: Any,
    *,
    allow_negative_indices: bool = True,
) -> jax.Array:
    """Writes `update` at a traced position, as `jax.lax.dynamic_update_slice`.

    It works in place on a donated operand and on a loop's carry.
    """
    op = "dynamic_update_slice"
    x, values = movable(op, "operand", operand), movable(op, "update", update)
    check_same_dtype(op, "update", values, "operand", x)
    _check_window(op, "the shape of update", values.shape, x.shape)
    if is_weak(x):  # unlike a scatter's, the twin's result is never weak
        x = x.astype(x.dtype)
    return bind_scatter(
        x, values, *_one_window(op, start_indices, x.ndim, allow_negative_indices), "set"
    )


def _index_array(op: str, name: str, value: Any) -> jax.Array:
    array = as_array(op, name, value)
    if not jnp.issubdtype(array.dtype, np.integer):
        raise TypeError(
            f"{op}: {name} must hold integers, got {array.dtype}. Convert it with astype."
        )
    return movable(op, name, array)


def _check_window(op: str, name: str, sizes: tuple[int, ...], shape: tuple[int, ...]) -> None:
    check_count(op, name, sizes, len(shape))
    if any(size > extent for size, extent in zip(sizes, shape, strict=True)):
        raise ValueError(f"{op}: {name} must fit in the operand's shape {shape}, got {sizes}")


def _one_window(
    op: str, start_indices: Any, rank: int, wraps: bool
) -> tuple[list[Any], Addressing]:
    name = "start_indices"
    listed = isinstance(start_indices, list | tuple)
    starts = [_index_array(op, name, x) for x in (start_indices if listed else [start_indices])]
    shapes = [start.shape for start in starts]
    if shapes != ([()] * rank if listed else [(rank,)]):
        raise ValueError(
            f"{op}: {name} must be {rank} scalars, one for each axis; got shapes {shapes}"
        )
    axes = tuple(range(rank))
    addressing = Addressing(
        (None,) * rank, axes, axes, True, flag(op, "allow_negative_indices", wraps)
    )
    return [start.reshape(start.size) for start in starts] or [np.zeros(0, np.int32)], addressing


def _numbers(op: str, numbers: Any, kind: Any) -> Any:
    if not isinstance(numbers, kind):
        raise TypeError(
            f"{op}: dimension_numbers must be a jax.lax.{kind.__name__}, "
            f"got {type(numbers).__name__}"
        )
    # The first two fields only say which axes; the others pair axes by position.
    fields = (*map(in_any_order, numbers[:2]), *numbers[2:])
    return kind(*(integers(op, "dimension_numbers", field) for field in fields))


@planned.latest(1024)
def _checked_by_lax(
    op: str, twin: Callable[..., Any], shapes: tuple[tuple[int, ...], ...], *static: Any
) -> tuple[int, ...]:
    """The result's shape. The twin knows the many rules of dimension numbers best."""
    arrays = [jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes]
    try:
        return jax.eval_shape(lambda *xs: twin(*xs, *static), *arrays).shape
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"{op}: dimension_numbers must suit the shapes {shapes}: {error}"
        ) from None


def _addressing(
    numbers: Sequence[Sequence[int]], operand_rank: int, window_rank: int, clips: bool
) -> Addressing:
    """Both kinds of dimension numbers have the same five fields."""
    offset_dims, collapsed, indexed, operand_batching, index_batching = numbers
    offsets = (axis for axis in range(operand_rank) if axis not in (*collapsed, *operand_batching))
    batches, batched_with = (
        iter(range(window_rank)),
        dict(zip(index_batching, operand_batching, strict=True)),
    )
    index_axes = tuple(
        None if axis in offset_dims else next(batches) for axis in range(window_rank)
    )
    operand_axes = tuple(
        next(offsets) if axis is None else batched_with.get(axis) for axis in index_axes
    )
    return Addressing(index_axes, operand_axes, tuple(indexed), clips)


def _mode(op: str, mode: BoundsMode) -> GatherScatterMode:
    try:
        parsed = GatherScatterMode.from_any(mode)
    except ValueError:
        parsed = None
    if parsed is None or parsed == GatherScatterMode.ONE_HOT:
        raise ValueError(
            f"{op}: mode must be 'clip', 'fill', 'drop' or 'promise_in_bounds', got {mode!r}"
        )
    return parsed


def _fill(dtype: np.dtype, value: Any) -> Any:
    if value is None:
        if dtype.kind in "iu":
            return np.iinfo(dtype).min or np.iinfo(dtype).max
        return True if dtype.kind == "b" else np.nan
    try:
        return np.asarray(value, dtype).reshape(())
    except (TypeError, ValueError, OverflowError):
        raise TypeError(
            f"gather: fill_value must be a static {dtype} scalar, got {value!r}"
        ) from None
