"""Adding up a network's slices in a loop inside the program, on one device or over a mesh."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from tenferro_jax._ops.core.precision import Numerics
from tenferro_jax._ops.core.primitive import varying_alike, whole
from tenferro_jax._ops.core.sharding import sum_over_devices
from tenferro_jax._ops.network.slice_search import Slices
from tenferro_jax._ops.network.whole import contract_network
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._scalar import single_if_half


def device_count(mesh: Any) -> int:
    if mesh is not None and not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(
            f"einsum: mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}. "
            'Make one with jax.make_mesh((jax.device_count(),), ("slices",)).'
        )
    return 1 if mesh is None else prod(mesh.axis_sizes)


@partial(jax.jit, static_argnums=(1, 2, 3))
def contract_in_slices(
    arrays: list[jax.Array], slices: Slices, numerics: Numerics, mesh: Mesh | AbstractMesh | None
) -> jax.Array:
    if getattr(jax.config, "jax_scan3", False):
        raise ValueError(
            "einsum: a network cannot be sliced under JAX's experimental flag jax_scan3, which "
            "drops loops that only update a carry. Turn the flag off, or raise memory_limit."
        )
    shapes = map(slices.whole.shape, slices.whole.inputs)
    arrays = [whole(array).reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]
    add_up = partial(_add_up, slices, numerics)
    if mesh is None or mesh.empty:
        return add_up(arrays, np.int32(0), 1).astype(numerics.result)

    def on_each_device(arrays: list[jax.Array]) -> jax.Array:
        part = add_up(arrays, lax.axis_index(mesh.axis_names), device_count(mesh))
        return sum_over_devices(part, mesh.axis_names).astype(numerics.result)

    everywhere = PartitionSpec()
    return jax.shard_map(on_each_device, mesh=mesh, in_specs=everywhere, out_specs=everywhere)(
        arrays
    )


def _add_up(
    slices: Slices, numerics: Numerics, arrays: list[jax.Array], first: Any, stride: int
) -> jax.Array:
    """The sum of the slices `first`, `first + stride` and so on; of halves, in float32."""
    equation, output, dtype = slices.equation, slices.whole.output, numerics.result
    # Varying from the start, so that a gradient is summed over devices once, not for each slice.
    zeros = jnp.zeros(slices.whole.shape(output), single_if_half(dtype))
    zeros, first, *arrays = varying_alike([zeros, first, *arrays])

    # A gradient computes each slice again, where it would otherwise keep all their intermediates.
    @partial(jax.checkpoint, prevent_cse=False)
    def one_slice(arrays: list[jax.Array], number: jax.Array) -> jax.Array:
        corner = _corner(slices, number)
        slabs = [_slab(x, t, slices, corner) for x, t in zip(arrays, equation.inputs, strict=True)]
        slabs = numerics.converted(slabs)
        return contract_network(slabs, equation, slices.path, dtype, numerics.compute)

    def add_one(turn: jax.Array, total: jax.Array) -> jax.Array:
        wanted = first + turn * stride
        number = jnp.minimum(wanted, slices.count - 1)
        part = one_slice(arrays, number).astype(total.dtype)
        if slices.count % stride:  # some devices have no slice in the last turn
            part = jnp.where(wanted == number, part, jnp.zeros((), total.dtype))
        if part.shape == total.shape:
            return total + part
        corner = _corner(slices, number)
        part += _slab(total, output, slices, corner)
        return lax.dynamic_update_slice(total, part, [corner[label] for label in output])

    return lax.fori_loop(np.int32(0), np.int32(ceil_div(slices.count, stride)), add_one, zeros)


def _corner(slices: Slices, number: jax.Array) -> list[Any]:
    """Where a slice starts along each label."""
    starts: list[Any] = []
    for count, extent in zip(slices.counts, slices.equation.extents, strict=True):
        starts.append(number % count * extent if count > 1 else np.int32(0))
        number = number // count if count > 1 else number
    return starts


def _slab(array: jax.Array, labels: Sequence[int], slices: Slices, corner: list[Any]) -> jax.Array:
    shape = tuple(array.shape[axis] // slices.counts[label] for axis, label in enumerate(labels))
    if shape == array.shape:
        return array
    starts = [corner[label] for label in labels]
    return lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)
