"""State vectors in plain JAX: one fused pass for each gate or Pauli term."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


def gate_by_gate(state: jax.Array, gates: jax.Array, wires: Sequence[Sequence[int]]) -> jax.Array:
    """For gates on two wires. Sums of slices spare XLA the permutations round a product."""
    for gate, (a, b) in zip(gates.reshape(-1, 2, 2, 2, 2), wires, strict=True):
        gate = gate if a < b else gate.transpose(1, 0, 3, 2)
        x = state.reshape(2 ** min(a, b), 2, 2 ** (abs(a - b) - 1), 2, -1)
        terms = [
            gate[None, :, None, :, i, j, None] * x[:, i, None, :, j, None]
            for i, j in np.ndindex(2, 2)
        ]
        # Fused with the next gate, each amplitude would be computed four times.
        state = lax.optimization_barrier(sum(terms[1:], terms[0]).ravel())
    return state


def pauli_table(terms: Sequence[str], state: jax.Array) -> tuple[np.ndarray, ...]:
    """The flips, signs and phase of each term, on up to 32 qubits."""
    last = state.size.bit_length() - 2

    def masks(letters: str) -> np.ndarray:
        bits = ([1 << last - int(x[1:]) for x in term.split() if x[0] in letters] for term in terms)
        return np.array(list(map(sum, bits)), np.uint32)

    return masks("XY"), masks("YZ"), np.array([(-1j) ** x.count("Y") for x in terms], state.dtype)


def term_times(state: jax.Array, flips: jax.Array, signs: jax.Array, phase: ArrayLike) -> jax.Array:
    index = lax.iota(np.uint32, state.size)
    flipped = state.at[index ^ flips].get(mode="promise_in_bounds")
    return jnp.where(lax.population_count(index & signs) % 2 == 1, -flipped, flipped) * phase


def xor_loop(state: jax.Array, terms: Sequence[str], coefficients: jax.Array) -> jax.Array:
    """The weighted sum of expectation values."""

    def value(term: tuple[jax.Array, ...]) -> jax.Array:
        flips, signs, phase = term
        return (phase * (state.conj() * term_times(state, flips, signs, 1)).sum()).real

    return (coefficients * lax.map(value, pauli_table(terms, state))).sum()
