"""`apply_gates`: checks the gates, fuses the small ones, and applies them in stacks."""

from collections.abc import Sequence
from functools import partial
from itertools import count, groupby, repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import flag, numeric
from tenferro_jax._ops.core.primitive import whole
from tenferro_jax._ops.elementwise.ldexp import ldexp, times_power_of_two
from tenferro_jax._ops.statevector.states import as_batch, as_state, qubits_of, wire_list
from tenferro_jax._ops.statevector.unitary import apply_circuit, apply_unitary_circuit
from tenferro_jax._plan.shapes import check_ordered
from tenferro_jax._plan.statevector.fusing import FusedGate, GateWires, fuse_gates
from tenferro_jax._plan.tables import starts_of
from tenferro_jax._runtime.nested_slices import INLINE

_OP = "apply_gates"
# XLA copies the arithmetic behind each listed gate into the kernel that gathers them, and takes
# 40 ms to compile each copy. Past so many, a barrier makes it compute them beforehand.
_MOST_INLINED = 16
_LEVELS_IN_RANGE = 4  # products of 16 matrices with entries under 1 stay far from overflow

_Arrays = list[jax.Array] | jax.Array


def apply_gates(
    state: ArrayLike,
    gates: Sequence[ArrayLike] | ArrayLike,
    wires: Sequence[Sequence[int] | int],
    *,
    unitary: bool = False,
) -> jax.Array:
    """Applies `gates[0]` to `wires[0]`, then `gates[1]` to `wires[1]`, and so on.

    Args:
        state: of shape `(2,) * n` or `(2**n,)`. Wire 0 is the first axis, the most significant bit.
            The result is complex, with the state's shape and precision.
        gates: a list of arrays, or one array that stacks them. A gate on k wires has the shape
            `(2**k, 2**k)` or `(2,) * 2 * k`, outputs first, or `(2**k,)` if it is diagonal.
        unitary: lets a gradient undo the gates in place of storing states. If they are far from
            unitary the result is still right, but its derivatives by the gates are NaN.
    """
    state, qubits = as_state(_OP, state)
    arrays, lists = _arrays(gates), _listed("wires", wires)
    if not isinstance(arrays, list) and arrays.ndim == 2 and len(arrays) == arrays.shape[1]:
        raise ValueError(
            f"{_OP}: gates is one square array of shape {arrays.shape}, which could be a matrix or "
            "a stack of diagonal gates. To apply a matrix H to wires 0 and 1 in turn, write "
            "[H, H], [0, 1]; to both at once, [H], [(0, 1)]; for diagonal gates, list(gates)."
        )
    if len(arrays) != len(lists):
        raise ValueError(
            f"{_OP}: wires must have an entry for each of the {len(arrays)} gates, "
            f"got {len(lists)}. For a single gate, write [gate], [wires]."
        )
    shapes = [x.shape for x in arrays] if isinstance(arrays, list) else repeat(arrays.shape[1:])
    described = tuple(
        _described(i, shape, wire_list(_OP, f"wires[{i}]", own, qubits))
        for i, (shape, own) in enumerate(zip(shapes, lists, strict=False))
    )
    return _apply(state, arrays, described, flag(_OP, "unitary", unitary))


def _arrays(gates: Any) -> _Arrays:
    """A stack stays whole: XLA takes minutes to compile a thousand slices and their gradients."""
    if isinstance(gates, jax.Array | np.ndarray) and gates.ndim and gates.dtype != object:
        return whole(numeric(_OP, "gates", gates))
    given, arrays = _listed("gates", gates), {}
    for i, x in enumerate(given):
        if id(x) not in arrays:
            arrays[id(x)] = whole(numeric(_OP, f"gates[{i}]", x))
    traced = {key: x for key, x in arrays.items() if isinstance(x, jax.core.Tracer)}
    if len(traced) > _MOST_INLINED:
        arrays |= zip(traced, jax.lax.optimization_barrier(list(traced.values())), strict=True)
    return [arrays[id(x)] for x in given]


def _listed(name: str, values: Any) -> list[Any]:
    check_ordered(_OP, name, values)
    if not np.iterable(values):
        raise TypeError(f"{_OP}: {name} must be a list with an entry for each gate, got {values!r}")
    return list(values)


def _described(position: int, shape: tuple[int, ...], wires: tuple[int, ...]) -> GateWires:
    side = 1 << len(wires)
    if shape not in ((side,), (side, side), (2,) * 2 * len(wires)):
        raise ValueError(
            f"{_OP}: gates[{position}] acts on the wires {wires}, so it must have the shape "
            f"{side, side} or {(2,) * 2 * len(wires)}, or {(side,)} if it is diagonal; got {shape}"
        )
    return GateWires(wires, is_diagonal=shape == (side,))


@partial(jax.jit, static_argnums=(2, 3), inline=INLINE)
def _apply(
    state: jax.Array, arrays: _Arrays, gates: tuple[GateWires, ...], unitary: bool
) -> jax.Array:
    states = as_batch(state)
    arrays = jax.tree.map(lambda x: x.astype(states.dtype), arrays)

    def wires_of(fused: FusedGate) -> GateWires:
        return GateWires(fused.wires, all(gates[i].is_diagonal for i in fused.members))

    def kind(fused: FusedGate) -> tuple[int, bool]:
        """Its number of wires, and whether it is stacked as a vector."""
        return len(fused.wires), len(fused.wires) != 2 and wires_of(fused).is_diagonal

    circuit, stacks, exponents = [], [], []
    for (width, is_vector), alike in groupby(fuse_gates(gates, qubits_of(states)), kind):
        run = list(alike)
        if width == 2:
            stack, exponent = _fused_matrices(run, arrays, gates)
            exponents += exponent
        else:
            shape = (1 << width,) * (1 if is_vector else 2)
            stack = _entries(arrays, [fused.members[0] for fused in run]).reshape(-1, *shape)
        circuit.append(tuple(map(wires_of, run)))
        stacks.append(stack[None])
    states = ldexp(states, sum(exponents, jnp.int32(0))) if exponents else states
    apply = apply_unitary_circuit if unitary else apply_circuit
    return apply(tuple(circuit), states, *stacks).reshape(state.shape)


def _entries(arrays: _Arrays, positions: list[int]) -> jax.Array:
    """Of the gates at these positions, one gate after another."""
    if isinstance(arrays, list):
        return jnp.concatenate([arrays[i].ravel() for i in positions])
    return arrays[np.array(positions)].ravel()


def _fused_matrices(
    run: Sequence[FusedGate], arrays: _Arrays, gates: Sequence[GateWires]
) -> tuple[jax.Array, list[jax.Array]]:
    """Multiplies neighbouring factors of all the gates at once, so the program stays short.

    It also returns the powers of two that the products would be too large or small to hold.
    """
    members = [(i, fused.wires) for fused in run for i in fused.members]
    entries = _entries(arrays, [i for i, _ in members])
    starts = starts_of([gates[i].size for i, _ in members])
    places = np.array([_embedding(gates[i], pair) for i, pair in members])
    factors = jnp.where(places < 0, 0, entries[starts[:, None, None] + np.maximum(places, 0)])

    owners = np.repeat(np.arange(len(run)), [len(fused.members) for fused in run])
    if len(owners) == len(run):
        return factors, []
    exponents, levels = jnp.zeros((len(owners), 1, 1), jnp.int32), count()
    while len(owners) > len(run):
        if next(levels) % _LEVELS_IN_RANGE == 0:
            own = jnp.frexp(jnp.abs(jax.lax.stop_gradient(factors)).max((1, 2), keepdims=True))[1]
            factors, exponents = times_power_of_two(factors, -own), exponents + own
        firsts = np.flatnonzero((np.arange(len(owners)) - np.searchsorted(owners, owners)) % 2 == 0)
        is_paired = np.diff(firsts, append=len(owners)) == 2
        earlier, later = factors[firsts], factors[firsts + is_paired]
        products = (later[:, :, :, None] * earlier[:, None, :, :]).sum(2)
        factors = jnp.where(is_paired[:, None, None], products, earlier)
        added = jnp.where(is_paired[:, None, None], exponents[firsts + is_paired], 0)
        exponents, owners = exponents[firsts] + added, owners[firsts]
    excess = jnp.where(jnp.abs(exponents) > jnp.finfo(factors.dtype).maxexp // 2, exponents, 0)
    return times_power_of_two(factors, exponents - excess), [excess.sum(dtype=jnp.int32)]


def _embedding(gate: GateWires, pair: tuple[int, ...]) -> np.ndarray:
    """For each entry of the gate's matrix on `pair`, its place in the flat gate, or -1 for zero."""
    bits = {wire: np.arange(4) >> 1 - place & 1 for place, wire in enumerate(pair)}
    own = np.zeros(4, int)
    for wire in gate.wires:
        own = 2 * own + bits.pop(wire)
    if gate.is_diagonal:
        return np.where(np.eye(4), own, -1)
    idle = next(iter(bits.values()), np.zeros(4))
    return np.where(idle[:, None] == idle, (own[:, None] << len(gate.wires)) + own, -1)
