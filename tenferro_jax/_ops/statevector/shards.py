"""A state that an explicit mesh shards over its leading qubits."""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from tenferro_jax._ops.core.sharding import mesh_axes

Axes = tuple[Hashable, ...]

_SPARE_QUBITS = 4  # a shard must hold a gate's wires beside those that an exchange sends away


class Shards(NamedTuple):
    mesh: Any
    spec: PartitionSpec  # of the state
    axes: Axes  # of the mesh; together they number the shards
    qubits: int  # how many are sharded

    @classmethod
    def of(cls, state: jax.Array) -> "Shards | None":
        """None if it is whole, or must be gathered: it is small, or is sharded in another way."""
        aval = jax.typeof(state)
        mesh, own = aval.sharding.mesh, mesh_axes(aval)
        axes = tuple(axis for group in own for axis in group)
        counts = [prod(mesh.shape[axis] for axis in group) for group in own]
        sharded, qubits = prod(counts).bit_length() - 1, state.size.bit_length() - 1
        is_leading = state.ndim == 1 or all(count == 2 for count in counts[:sharded])
        if not sharded or not is_leading or qubits < 2 * sharded + max(sharded, _SPARE_QUBITS):
            return None
        return cls(mesh, aval.sharding.spec, axes, sharded)

    @property
    def devices(self) -> int:
        return 1 << self.qubits

    def run(
        self, fn: Callable[..., Any], operands: Sequence[Any], specs: Sequence[Any], result: Any
    ) -> Any:
        """`fn` on each device, given the specs of its operands and of its result."""
        names = frozenset(self.axes if self.mesh.manual_axes else ())  # none means all
        if names:  # as in Placement.run
            fn = jax.checkpoint(fn, prevent_cse=False)
        mapped = jax.shard_map(
            fn, mesh=self.mesh, in_specs=tuple(specs), out_specs=result, axis_names=names
        )
        with jax.sharding.use_abstract_mesh(self.mesh):
            return jax.jit(mapped)(*operands)  # or an eager gradient would compile at every call

    def number(self) -> jax.Array:
        """Of this device's shard."""
        return jax.lax.axis_index(self.axes)

    def partner(self, states: jax.Array, flips: int) -> jax.Array:
        """The shard whose number differs from this device's by `flips`."""
        pairs = [(number, number ^ flips) for number in range(self.devices)]
        return jax.lax.ppermute(states, self.axes, pairs) if flips else states


def exchanged(states: jax.Array, axes: Axes) -> jax.Array:
    """Swaps the sharded places with a shard's first ones. It is its own inverse and transpose."""
    return jax.lax.all_to_all(states, axes, 1, 1, tiled=True) if axes else states
