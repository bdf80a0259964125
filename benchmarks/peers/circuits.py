"""Common algorithms on state vectors, each as we found it fastest in plain JAX."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.peers.statevector import pauli_table, term_times

_MIXED_TOGETHER = 5  # wires


def weights_of(state: jax.Array) -> jax.Array:
    return state.real**2 + state.imag**2


def _first_z(state: jax.Array) -> jax.Array:
    up, down = weights_of(state).reshape(2, -1).sum(1)
    return up - down


def rotations_gradient(angles: jax.Array, state: jax.Array, terms: Sequence[str]) -> Any:
    """Z0 after Pauli rotations, and its gradient by the adjoint method, written by hand."""

    def rotated(state: jax.Array, angle: jax.Array, term: Any) -> jax.Array:
        return jnp.cos(angle / 2) * state - 1j * jnp.sin(angle / 2) * term_times(state, *term)

    def undo(both: Any, step: Any) -> Any:
        (ket, bra), (angle, term) = both, step
        slope = (bra.conj() * term_times(ket, *term)).sum().imag
        return (rotated(ket, -angle, term), rotated(bra, -angle, term)), slope

    steps = angles, pauli_table(terms, state)
    final = lax.scan(lambda x, step: (rotated(x, *step), None), state, steps)[0]
    observed = jnp.where(lax.iota(np.uint32, state.size) < state.size // 2, final, -final)
    return _first_z(final), lax.scan(undo, (final, observed), steps, reverse=True)[1]


def toffoli_chain(matrices: jax.Array, state: jax.Array) -> jax.Array:
    """A matrix on wire a and a Toffoli gate on a, a + 1 and a + 2, in one pass for each a."""

    def both(state: jax.Array, step: Any) -> Any:
        (matrix, bit), index = step, lax.iota(np.int32, state.size)
        index ^= (index >> bit & index >> bit - 1 & 1) << bit - 2
        is_set, mask = index >> bit & 1 == 1, 1 << bit
        zero, one = (
            jnp.where(is_set, matrix[1, column], matrix[0, column])
            * state.at[source].get(mode="promise_in_bounds")
            for column, source in enumerate((index & ~mask, index | mask))
        )
        return zero + one, None

    bits = np.arange(len(matrices) + 1, 1, -1, dtype=np.int32)
    return lax.scan(both, state, (matrices, bits))[0]


def qaoa_energy(angles: jax.Array, cost: jax.Array) -> jax.Array:
    qubits = cost.size.bit_length() - 1

    def layer(state: jax.Array, own: jax.Array) -> Any:
        cos, sin = jnp.cos(own[1] / 2) + 0j, -1j * jnp.sin(own[1] / 2)
        mixer, state = jnp.array([[cos, sin], [sin, cos]]), state * jnp.exp(-1j * own[0] * cost)
        for first in range(0, qubits, _MIXED_TOGETHER):  # each product moves its wires to the end
            block = reduce(jnp.kron, [mixer] * min(_MIXED_TOGETHER, qubits - first))
            state = jnp.matmul(state.reshape(len(block), -1).T, block, precision="highest").ravel()
        return state, None

    uniform = jnp.full(cost.size, cost.size**-0.5, np.complex64)
    return (weights_of(lax.scan(jax.checkpoint(layer), uniform, angles)[0]) * cost).sum()


def ry(angles: jax.Array) -> jax.Array:
    cos, sin = jnp.cos(angles / 2), jnp.sin(angles / 2)
    return jnp.stack([cos, -sin, sin, cos], -1).reshape(*angles.shape, 2, 2)


def classifier(weights: jax.Array, features: jax.Array) -> jax.Array:
    """RY of the features, then layers of RY and a ring of CNOT gates, and last Z0."""
    qubits = len(features)
    sources = np.arange(2**qubits, dtype=np.int32)
    for control in reversed(range(qubits)):
        sources ^= (sources >> qubits - 1 - control & 1) << (qubits - 2 - control) % qubits

    def layer(state: jax.Array, angles: jax.Array) -> Any:
        left, right = (reduce(jnp.kron, x) for x in jnp.split(ry(angles), [qubits // 2]))
        state = jnp.matmul(left, state.reshape(len(left), -1), precision="highest")
        state = jnp.matmul(state, right.T, precision="highest").ravel()
        return state.at[sources].get(unique_indices=True, mode="promise_in_bounds"), None

    encoded = reduce(jnp.kron, ry(features)[:, :, 0]).astype(np.complex64)
    return _first_z(lax.scan(layer, encoded, weights)[0])
