"""Labelled operands under an explicit mesh: every device works on its own shards.

A kernel is specialised to the shapes that it is lowered for, so the shards must be visible then.
That is why this goes through `shard_map`, and not through XLA's partitioner.
"""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any

import jax
from jax.sharding import PartitionSpec

from tenferro_jax._scalar import single_if_half

AnyLabels = Sequence[Hashable]
MeshAxes = tuple[Hashable, ...]


def is_sharded(aval: Any) -> bool:
    return any(aval.sharding.spec.partitions)


def may_be_sharded(aval: Any) -> bool:
    """Also along an axis that a `vmap` outside hides."""
    mesh = aval.sharding.mesh
    return is_sharded(aval) or any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)


def any_sharded(arrays: Sequence[Any]) -> bool:
    return any(is_sharded(jax.typeof(array)) for array in arrays)


def mesh_axes(aval: Any) -> list[MeshAxes]:
    """Those that split each axis of an array."""
    entries = [x if isinstance(x, tuple) else (x,) for x in aval.sharding.spec.partitions]
    return [() if x == (None,) else x for x in entries] + [()] * (aval.ndim - len(entries))


def split_labels(array: Any, term: AnyLabels) -> list[Any]:
    return [label for label, axes in zip(term, mesh_axes(jax.typeof(array)), strict=True) if axes]


class Placement:
    """Which mesh axes split each label.

    Where operands disagree the largest has its way, so that only smaller ones move. A label on a
    diagonal stays whole.
    """

    def __init__(self, operands: Sequence[Any], terms: Sequence[AnyLabels], out: AnyLabels) -> None:
        self._operands, self._terms, self._out = operands, terms, out
        avals = [jax.typeof(operand) for operand in operands]
        self._mesh = next(aval.sharding.mesh for aval in avals if is_sharded(aval))
        diagonal = {x for term in (*terms, out) for x in term if list(term).count(x) > 1}
        self._axes: dict[Hashable, MeshAxes] = {}
        for aval, term in sorted(zip(avals, terms, strict=True), key=lambda pair: -pair[0].size):
            for label, axes in zip(term, mesh_axes(aval), strict=False):
                is_free = all(axis not in taken for axis in axes for taken in self._axes.values())
                if axes and is_free and label not in diagonal:
                    self._axes.setdefault(label, axes)

    @property
    def summed_axes(self) -> MeshAxes:
        """The mesh axes along which devices hold parts of one sum."""
        return tuple(
            a for label, axes in self._axes.items() if label not in self._out for a in axes
        )

    def shard_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the result."""
        return self.shard_extents(self._out, shape)

    def shard_extents(self, labels: AnyLabels, extents: Sequence[int]) -> tuple[int, ...]:
        parts = (prod(self._mesh.shape[a] for a in self._axes.get(x, ())) for x in labels)
        return tuple(extent // count for extent, count in zip(extents, parts, strict=True))

    @property
    def moved_bytes(self) -> int:
        """What a device holds of the operands that were not already placed so."""
        return sum(
            prod(self.shard_extents(term, x.shape)) * x.dtype.itemsize
            for x, term in zip(self._operands, self._terms, strict=True)
            if mesh_axes(jax.typeof(x)) != [self._axes.get(label, ()) for label in term]
        )

    def run(self, on_shards: Callable[..., jax.Array]) -> jax.Array:
        specs = tuple(map(self._spec, self._terms))
        used = frozenset(axis for axes in self._axes.values() for axis in axes)
        if self._mesh.manual_axes:
            # JAX cannot lower a nested shard_map whose gradient keeps more than its operands.
            on_shards = jax.checkpoint(on_shards, prevent_cse=False)
        mapped = jax.shard_map(
            on_shards,
            mesh=self._mesh,
            in_specs=specs,
            out_specs=self._spec(self._out),
            axis_names=used if self._mesh.manual_axes else frozenset(),  # none means all
        )

        def placed(*operands: jax.Array) -> jax.Array:
            with jax.sharding.use_abstract_mesh(self._mesh):
                return mapped(*map(jax.reshard, operands, specs))

        return jax.jit(placed, inline=True)(*self._operands)

    def _spec(self, term: AnyLabels) -> PartitionSpec:
        return PartitionSpec(*(self._axes.get(label) for label in term))


def sum_over_devices(x: jax.Array, axes: MeshAxes) -> jax.Array:
    """psum alone would count booleans, and round halves after each addition."""
    return jax.lax.psum(x.astype(single_if_half(x.dtype)), axes).astype(x.dtype)
