"""Gates as contractions and Pauli sums: for wide gates, and for derivatives that store states."""

from itertools import count, groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.network.einsum import einsum
from tenferro_jax._ops.network.paths import path_in_order
from tenferro_jax._ops.statevector.pauli_primitives import weighted_sum
from tenferro_jax._ops.statevector.states import qubits_of
from tenferro_jax._plan.statevector.paulis import term_tables
from tenferro_jax._plan.statevector.records import Gate, Gates, Kind, term_masks


def as_network(states: jax.Array, values: jax.Array, costs: jax.Array, gates: Gates) -> jax.Array:
    # One split has a far shorter gradient than a slice for each gate.
    cuts = sorted({x for gate in gates for x in (gate.start, gate.start + gate.size)})
    parts = dict(zip(cuts, jnp.split(values, cuts, 1)[1:], strict=True))
    for (controls, is_rotation), run in groupby(gates, lambda x: (x.controls, bool(x.letters))):
        before = states
        if is_rotation:
            for gate in run:
                states = _rotated(states, parts[gate.start], gate)
        else:
            states = _contracted(states, [(x, _tensor(parts[x.start], costs, x)) for x in run])
        for wire, value in controls:
            shape = len(states), 1 << wire, 2, 1 << qubits_of(states) - 1 - wire
            acts = np.arange(2).reshape(1, 1, 2, 1) == value
            states = jnp.where(acts, states.reshape(shape), before.reshape(shape))
            states = states.reshape(before.shape)
    return states


def _rotated(states: jax.Array, values: jax.Array, gate: Gate) -> jax.Array:
    flips, signs = term_masks(gate, qubits_of(states))
    tables = term_tables([0, flips], [0, signs], qubits_of(states), states.dtype)

    def summed(coefficients: Any) -> jax.Array:
        """Of the identity and the term."""
        return weighted_sum(tables, jnp.broadcast_to(coefficients, (len(states), 2)), states)

    if gate.kind == Kind.ROTATION:
        return summed(values[:, :2])
    even, odd = values[:, :1], values[:, 1:]
    if gate.is_unitary:
        return summed(jnp.concatenate([even + odd, even - odd], 1) / 2)
    # One factor may be lost in the other's rounding, so each scales its own amplitudes.
    halves = np.array([[0.5, 0.5], [0.5, -0.5]], states.dtype)
    return even * summed(halves[0]) + odd * summed(halves[1])


def _tensor(values: jax.Array, costs: jax.Array, gate: Gate) -> jax.Array:
    """The entries of its matrix, or of its diagonal."""
    if gate.kind == Kind.PHASE:
        cost = costs[:, gate.cost : gate.cost + (1 << len(gate.wires))]
        return jnp.exp(-1j * values * cost.astype(values.dtype))
    if gate.kind == Kind.PARITY:  # about the identity
        return values[:, :1]
    return values[:, ::5] if gate.kind == Kind.DIAGONAL_PAIR else values


def _contracted(states: jax.Array, gates: list[tuple[Gate, jax.Array]]) -> jax.Array:
    batch, qubits = len(states), qubits_of(states)
    labels, fresh = list(range(qubits)), count(qubits)
    operands: list[Any] = [states.reshape(batch, *[2] * qubits), ["batch", *labels]]
    for gate, tensor in gates:
        own = [labels[wire] for wire in gate.wires]
        if not gate.is_diagonal:
            for wire in gate.wires:
                labels[wire] = next(fresh)
            own = [*(labels[wire] for wire in gate.wires), *own]
        if len(tensor) == batch:
            operands += [tensor.reshape(batch, *[2] * len(own)), ["batch", *own]]
        else:
            operands += [tensor.reshape((2,) * len(own)), own]
    in_order = path_in_order(1 + len(gates))
    result = einsum(*operands, ["batch", *labels], optimize=in_order, precision="highest")
    return result.reshape(states.shape)
