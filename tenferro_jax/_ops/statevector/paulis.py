"""`expectation` and `apply_paulis`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tenferro_jax._ops.statevector.pauli_primitives import overlaps, weighted_sum, y_counts
from tenferro_jax._ops.statevector.states import amplitude_dtype, as_batch, as_state
from tenferro_jax._ops.statevector.terms import Y_PHASES, number_for_each, read_term, term_list
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.statevector.paulis import TermTables, term_tables
from tenferro_jax._plan.statevector.records import term_masks
from tenferro_jax._runtime.nested_slices import INLINE


def expectation(
    state: ArrayLike, paulis: Sequence[str], coefficients: Sequence[Any] | ArrayLike | None = None
) -> jax.Array:
    """The weighted sum of `<state|P|state>` over terms such as "X0 Z3", or each term's value.

    "" is the identity. The state is not normalised. The result has the state's precision, and is
    real unless the coefficients are complex.
    """
    state, tables = _state_and_tables("expectation", state, paulis)
    weights = None if coefficients is None else _weights("expectation", coefficients, tables)
    return _expectation(state, tables, weights)


def apply_paulis(
    state: ArrayLike, paulis: Sequence[str], coefficients: Sequence[Any] | ArrayLike
) -> jax.Array:
    """The weighted sum of `P|state>` over terms such as "X0 Z3", in the state's shape."""
    state, tables = _state_and_tables("apply_paulis", state, paulis)
    return _apply_paulis(state, tables, _weights("apply_paulis", coefficients, tables))


@partial(jax.jit, inline=INLINE)
def _expectation(state: jax.Array, tables: TermTables, weights: jax.Array | None) -> jax.Array:
    states = as_batch(state)
    found = overlaps(tables, states, conjugate=True)[0] if len(tables.entries) else states[0, :0]
    values = (_phases(tables, states.dtype) * found).real
    if weights is None:
        return values
    dtype = states.dtype if weights.dtype.kind == "c" else values.dtype
    return (weights.astype(dtype) * values.astype(dtype)).sum()


@partial(jax.jit, inline=INLINE)
def _apply_paulis(state: jax.Array, tables: TermTables, weights: jax.Array) -> jax.Array:
    states = as_batch(state)
    if not len(weights):
        return jnp.zeros_like(states).reshape(state.shape)
    coefficients = _phases(tables, states.dtype) * weights.astype(states.dtype)
    return weighted_sum(tables, coefficients[None], states).reshape(state.shape)


def _phases(tables: TermTables, dtype: np.dtype) -> jax.Array:
    return jnp.array(Y_PHASES, dtype)[y_counts(tables) % 4]


def _weights(op: str, coefficients: Any, tables: TermTables) -> jax.Array:
    return number_for_each(op, "coefficients", coefficients, len(tables.entries))


def _state_and_tables(op: str, value: Any, paulis: Any) -> tuple[jax.Array, TermTables]:
    state, qubits = as_state(op, value)
    return state, _tables(op, term_list(op, paulis), qubits, amplitude_dtype(state))


@planned.latest(32)
def _tables(op: str, terms: tuple[str, ...], qubits: int, dtype: np.dtype) -> TermTables:
    masks = [
        term_masks(read_term(op, f"paulis[{i}]", term, qubits), qubits)
        for i, term in enumerate(terms)
    ]
    return term_tables([flips for flips, _ in masks], [signs for _, signs in masks], qubits, dtype)
