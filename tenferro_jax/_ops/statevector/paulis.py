"""`expectation` and `apply_paulis`, and reading their terms."""

import re
import reprlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import numeric
from tenferro_jax._ops.core.primitive import whole
from tenferro_jax._ops.statevector.pauli_primitives import overlaps, weighted_sum, y_counts
from tenferro_jax._ops.statevector.states import amplitude_dtype, as_batch, as_state, wire_list
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.shapes import check_ordered
from tenferro_jax._plan.statevector.paulis import TermTables, term_tables
from tenferro_jax._runtime.nested_slices import INLINE

_FACTOR = re.compile(r"\s*([IXYZixyz])\s*([0-9]{1,9})")
_PHASES = 1, -1j, -1, 1j  # by the number of Ys, since Y is -i Z X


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
    return jnp.array(_PHASES, dtype)[y_counts(tables) % 4]


def _weights(op: str, coefficients: Any, tables: TermTables) -> jax.Array:
    if isinstance(coefficients, list | tuple):
        try:
            coefficients = jnp.asarray(coefficients)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"{op}: coefficients must be numbers: {error}") from None
    weights = whole(numeric(op, "coefficients", coefficients))
    if weights.shape != (len(tables.entries),):
        raise ValueError(
            f"{op}: coefficients must have an entry for each of the {len(tables.entries)} terms, "
            f"got the shape {weights.shape}"
        )
    return weights


def _state_and_tables(op: str, value: Any, paulis: Any) -> tuple[jax.Array, TermTables]:
    state, qubits = as_state(op, value)
    check_ordered(op, "paulis", paulis)
    terms = tuple(paulis) if np.iterable(paulis) else None
    if terms is None or not all(isinstance(term, str) for term in terms):
        raise TypeError(
            f'{op}: paulis must be a list of strings such as "X0 Z3", got {reprlib.repr(paulis)}'
        )
    return state, _tables(op, terms, qubits, amplitude_dtype(state))


@planned.latest(32)
def _tables(op: str, terms: tuple[str, ...], qubits: int, dtype: np.dtype) -> TermTables:
    flips, signs = [], []
    for position, term in enumerate(terms):
        name = f"paulis[{position}] = {str(term)!r}"
        if rest := _FACTOR.sub(" ", term).strip():
            raise ValueError(
                f"{op}: {name} is not a product of I, X, Y and Z on numbered wires, "
                f'such as "X0 Z3"; cannot read {rest!r}'
            )
        factors = _FACTOR.findall(term.upper())
        wires = wire_list(op, name, [int(wire) for _, wire in factors], qubits)
        bits = [(x, 1 << qubits - 1 - wire) for (x, _), wire in zip(factors, wires, strict=True)]
        flips.append(sum(bit for letter, bit in bits if letter in "XY"))
        signs.append(sum(bit for letter, bit in bits if letter in "YZ"))
    return term_tables(flips, signs, qubits, dtype)
