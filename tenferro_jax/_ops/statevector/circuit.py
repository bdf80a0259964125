"""`apply_gates` and `apply_layers`: they cut a circuit into segments, and fuse each one's gates."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import flag
from tenferro_jax._ops.core.primitive import whole
from tenferro_jax._ops.elementwise.ldexp import ldexp
from tenferro_jax._ops.statevector.listing import Listed, Listing
from tenferro_jax._ops.statevector.shards import Shards
from tenferro_jax._ops.statevector.states import amplitude_dtype, as_batch, as_state, qubits_of
from tenferro_jax._ops.statevector.unitary import Segment, apply_circuit, apply_unitary_circuit
from tenferro_jax._ops.statevector.values.fused import fused
from tenferro_jax._ops.statevector.values.joining import joined
from tenferro_jax._plan.statevector.exchanges import (
    LocalStage,
    Router,
    has_split_cost,
    local_wires,
    on_each_device,
)
from tenferro_jax._plan.tables import starts_of
from tenferro_jax._runtime.nested_slices import INLINE
from tenferro_jax._scalar import real_dtype

_LEAST_SHARED = 16  # gates in a row, for them to be worth a launch apart from the mapped ones

Run = tuple[Listed, ...]
Step = tuple[Segment, jax.Array, jax.Array]  # with its values and costs


def apply_gates(
    state: ArrayLike,
    gates: Sequence[Any] | ArrayLike,
    wires: Sequence[Sequence[int] | int | None],
    *,
    unitary: bool = False,
) -> jax.Array:
    """Applies `gates[0]` to `wires[0]`, then `gates[1]` to `wires[1]`, and so on.

    Args:
        state: of shape `(2,) * n` or `(2**n,)`. Wire 0 is the first axis, the most significant bit.
            The result is complex, with the state's shape and precision.
        gates: a list of arrays, or one array that stacks them. A gate on k wires has the shape
            `(2**k, 2**k)` or `(2,) * 2 * k`, outputs first, or `(2**k,)` if it is diagonal.
            A list may also hold `Controlled`, `Rotations` and `Phase`.
        unitary: lets a gradient undo the gates in place of storing states. If they are far from
            unitary the result is still right, but its derivatives by the gates are NaN.
    """
    op = "apply_gates"
    state, qubits = as_state(op, state)
    listing = Listing(op, gates, wires, qubits, amplitude_dtype(state))
    return _run(state, listing.arrays, listing.gates, flag(op, "unitary", unitary))


def apply_layers(
    state: ArrayLike, layer: Callable[[Any], tuple[Any, Any]], parameters: Any
) -> jax.Array:
    """Applies the `(gates, wires)` of `layer(p)`, for each p along the first axis of `parameters`.

    `parameters` is an array or a pytree of them. `layer` is traced once. Its gates must be unitary,
    as with `apply_gates(..., unitary=True)`, and a gradient stores no states.
    """
    op = "apply_layers"
    state, qubits = as_state(op, state)
    if not callable(layer):
        raise TypeError(f"{op}: layer must be a function that gives (gates, wires), got {layer!r}")
    shapes = [np.shape(x) for x in jax.tree.leaves(parameters)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"{op}: parameters must be arrays whose first axes all count the layers, "
            f"got the shapes {shapes}"
        )
    one_layer: list[Listed] = []

    def arrays_of(own: Any) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        """Those that differ between the layers, and the others, which must not be stacked."""
        result = layer(own)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{op}: layer must return (gates, wires), got {type(result).__name__}")
        listing = Listing(op, result[0], result[1], qubits, amplitude_dtype(state))
        one_layer.extend(listing.gates)
        varies = _mapped_by_each_vmap([*listing.arrays, jax.tree.leaves(own)[0]])[0]
        varying = {i: x for i, x in enumerate(listing.arrays) if varies[i]}
        return varying, {i: x for i, x in enumerate(listing.arrays) if not varies[i]}

    parameters = jax.tree.map(_with_every_layer, parameters)
    stacked, fixed = jax.vmap(arrays_of, out_axes=(0, None))(parameters)
    layers = shapes[0][0]
    steps: dict[int | None, int] = {i: x.size // max(layers, 1) for i, x in stacked.items()}

    def in_layer(number: int, listed: Listed) -> Listed:
        start = listed.gate.start + number * steps.get(listed.array, 0)
        cost = number * steps.get(listed.cost_array, 0)
        return listed._replace(gate=listed.gate._replace(start=start, cost=cost))

    gates = [in_layer(number, listed) for number in range(layers) for listed in one_layer]
    return _run(state, [x for _, x in sorted((stacked | fixed).items())], gates, True)


def _with_every_layer(parameter: Any) -> Any:
    """Gathers the first axis alone. The others may be those of a cost as large as the state."""
    sharding = jax.typeof(parameter).sharding
    if not any(sharding.spec[:1]):
        return parameter
    return jax.reshard(parameter, sharding.update(spec=PartitionSpec(None, *sharding.spec[1:])))


def _mapped_by_each_vmap(arrays: list[jax.Array]) -> list[list[bool]]:
    """Which arrays it maps, innermost first, for each that maps any and is not outside a `jit`."""
    found: list[list[bool]] = []
    probe = custom_vmap(lambda _: jnp.zeros(()))

    @probe.def_vmap
    def note(_: int, is_mapped: list[list[bool]], operands: list[jax.Array]) -> tuple[Any, bool]:
        found.append(is_mapped[0])
        return probe(jax.lax.stop_gradient(operands)), False

    probe(jax.lax.stop_gradient(arrays))
    return found


def _run(state: jax.Array, arrays: list[jax.Array], gates: list[Listed], unitary: bool) -> Any:
    mapped: set[int] = set()
    if len(gates) > _LEAST_SHARED and len(arrays) > 1:
        traced = [i for i, x in enumerate(arrays) if isinstance(x, jax.core.Tracer)]
        for flags in _mapped_by_each_vmap([arrays[i] for i in traced]) if traced else ():
            mapped.update(i for i, is_mapped in zip(traced, flags, strict=True) if is_mapped)
    return _apply(state, arrays, tuple(_runs(gates, mapped)), unitary)


def _runs(gates: list[Listed], mapped: set[int]) -> Iterator[Run]:
    """Wide gates go apart. So do many shared gates in a row, or `vmap` would map them too."""
    is_shared: list[bool] = []
    for shares, alike in groupby(gates, lambda x: x.array not in mapped):
        length = len(list(alike))
        is_shared += [shares and length >= _LEAST_SHARED] * length
    flagged = zip(gates, is_shared, strict=True)
    for _, run in groupby(flagged, lambda x: (x[0].gate.is_wide, x[1] and not x[0].gate.is_wide)):
        yield tuple(listed for listed, _ in run)


@partial(jax.jit, static_argnums=(2, 3), inline=INLINE)
def _apply(
    state: jax.Array, arrays: list[jax.Array], runs: tuple[Run, ...], unitary: bool
) -> jax.Array:
    shards, qubits = Shards.of(state), state.size.bit_length() - 1
    arrays = _on_one_mesh(arrays)
    if not shards or not _fits_in_shards(runs, shards.qubits, qubits):
        return _apply_here(whole(state), list(map(whole, arrays)), runs, unitary, None)
    costs, split = {}, PartitionSpec(None, shards.axes)

    def on_shard(listed: Listed) -> Listed:
        gate, _, cost = listed
        if cost is None or not has_split_cost(gate, shards.qubits):
            return listed
        if cost not in costs:
            shape, sharding = (-1, 1 << len(gate.wires)), NamedSharding(shards.mesh, split)
            costs[cost] = jnp.reshape(arrays[cost], shape, out_sharding=sharding)
        number = len(arrays) + list(costs).index(cost)
        return listed._replace(
            gate=gate._replace(cost=gate.cost >> shards.qubits), cost_array=number
        )

    runs = tuple(tuple(map(on_shard, run)) for run in runs)
    used = {i for run in runs for _, *own in run for i in own}
    operands = [whole(x) if i in used else None for i, x in enumerate(arrays)] + [*costs.values()]
    specs = [PartitionSpec()] * len(arrays) + [split] * len(costs)
    here = partial(_apply_here, runs=runs, unitary=unitary, shards=shards)
    return shards.run(here, [state, operands], [shards.spec, specs], shards.spec)


def _on_one_mesh(arrays: list[jax.Array]) -> list[jax.Array]:
    """Under `vmap`, JAX cannot join a sharded batch with a constant that has no mesh."""
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    mesh = next((x for x in meshes if x.explicit_axes), None)
    if mesh is None:
        return arrays
    everywhere = NamedSharding(mesh, PartitionSpec())
    return [
        jax.reshard(x, everywhere) if own.empty else x
        for x, own in zip(arrays, meshes, strict=True)
    ]


def _fits_in_shards(runs: tuple[Run, ...], sharded: int, qubits: int) -> bool:
    """A gate that does not has about as many entries as the state, unless it is a rotation."""
    most = qubits - 2 * sharded
    too_wide = [x.gate for run in runs for x in run if len(local_wires(x.gate, sharded)) > most]
    for gate in too_wide:
        if gate.letters:
            raise ValueError(
                f"apply_gates: on {qubits} qubits in {1 << sharded} shards, a rotation may have at "
                f"most {most} Xs and Ys, got {len(gate.mixed)}. Use fewer shards, or turn some of "
                "them into Zs with one-wire gates."
            )
    return not too_wide


def _apply_here(
    state: jax.Array,
    arrays: list[jax.Array],
    runs: tuple[Run, ...],
    unitary: bool,
    shards: Shards | None,
) -> jax.Array:
    """On the whole state, or on this device's shard."""
    states = as_batch(state)
    sharded = shards.qubits if shards else 0
    qubits = qubits_of(states) + sharded
    steps, exponents = [], []
    for run in runs:
        step, exponent = _prepared(run, arrays, qubits, sharded, states.dtype)
        steps.append(step)
        exponents += exponent
    steps = list(_with_exchanges(steps, shards, qubits)) if shards and steps else steps
    states = ldexp(states, sum(exponents, jnp.int32(0))) if exponents else states
    operands = [x.reshape(1, x.size) for _, *own in steps for x in own]
    apply = apply_unitary_circuit if unitary else apply_circuit
    return apply(tuple(step[0] for step in steps), states, *operands).reshape(state.shape)


def _with_exchanges(steps: list[Step], shards: Shards, qubits: int) -> Iterator[Step]:
    router, dtype = Router(qubits, shards.qubits), steps[0][1].dtype
    nothing = jnp.zeros(0, dtype), jnp.zeros(1, real_dtype(dtype))

    def on_shard(stage: LocalStage, values: jax.Array, costs: jax.Array) -> Iterator[Step]:
        if any(gate.is_wide for gate in stage.gates):
            for gate in stage.gates:
                local = gate.moved(range(-shards.qubits, qubits))._replace(start=0)
                yield Segment((local,)), values[gate.start : gate.start + gate.size], costs
            stage, (values, costs) = stage._replace(gates=()), nothing
        gates, places = on_each_device(stage, shards.qubits, len(values))
        options = jnp.concatenate([values, -values, jnp.arange(2).astype(dtype)])
        own = options[jnp.asarray(places)[shards.number()]]
        yield Segment(gates, shards.axes if stage.exchanges else ()), own, costs

    for segment, values, costs in steps:
        for stage in router.stages(segment.gates):
            yield from on_shard(stage, values, costs)
    for stage in router.way_home():
        yield from on_shard(stage, *nothing)


def _prepared(
    run: Run, arrays: list[jax.Array], qubits: int, sharded: int, dtype: np.dtype
) -> tuple[Step, list[jax.Array]]:
    """With the powers of two that are left for the state."""
    phases = {x.cost_array for x in run if x.cost_array is not None}
    costs, cost_starts = joined(arrays, phases, real_dtype(dtype))
    if run[0].gate.is_wide:  # taking a wide gate's entries by their places would need a huge table
        firsts = starts_of([x.gate.size for x in run]).tolist()
        wide = tuple(x.gate._replace(start=start) for x, start in zip(run, firsts, strict=True))
        parts = [arrays[i].ravel()[x.start : x.start + x.size].astype(dtype) for x, i, _ in run]
        return (Segment(wide), jnp.concatenate(parts), costs), []
    entries, starts = joined(arrays, {x.array for x in run}, dtype)
    gates = [
        gate._replace(
            start=gate.start + starts[array],
            cost=0 if cost is None else gate.cost + cost_starts[cost],
        )
        for gate, array, cost in run
    ]
    fewer, values, exponents = fused(gates, entries, qubits, sharded)
    return (Segment(fewer), values, costs), exponents
