"""`expectation` and `apply_paulis`."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from tenferro_jax._ops.statevector.pauli_primitives import overlaps, weighted_sum
from tenferro_jax._ops.statevector.shards import Shards
from tenferro_jax._ops.statevector.states import amplitude_dtype, as_batch, as_state
from tenferro_jax._ops.statevector.terms import Y_PHASES, number_for_each, read_term, term_list
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.statevector.paulis import TermTables, term_tables
from tenferro_jax._plan.statevector.records import term_masks
from tenferro_jax._runtime.nested_slices import INLINE
from tenferro_jax._scalar import real_dtype


class _TermGroup(NamedTuple):
    """Terms that flip the same sharded qubits."""

    tables: TermTables  # of their action within a shard
    numbers: Any  # among all the terms
    phases: Any  # on each shard


Groups = dict[int, _TermGroup]  # by those flips


def expectation(
    state: ArrayLike, paulis: Sequence[str], coefficients: Sequence[Any] | ArrayLike | None = None
) -> jax.Array:
    """The weighted sum of `<state|P|state>` over terms such as "X0 Z3", or each term's value.

    "" is the identity. The state is not normalised. The result has the state's precision, and is
    real unless the coefficients are complex.
    """
    state, groups, terms = _state_and_terms("expectation", state, paulis)
    if coefficients is not None:
        coefficients = number_for_each("expectation", "coefficients", coefficients, terms)
    return _expectation(state, groups, coefficients)


def apply_paulis(
    state: ArrayLike, paulis: Sequence[str], coefficients: Sequence[Any] | ArrayLike
) -> jax.Array:
    """The weighted sum of `P|state>` over terms such as "X0 Z3", in the state's shape."""
    state, groups, terms = _state_and_terms("apply_paulis", state, paulis)
    weights = number_for_each("apply_paulis", "coefficients", coefficients, terms)
    return _apply_paulis(state, groups, weights)


@partial(jax.jit, inline=INLINE)
def _expectation(state: jax.Array, groups: Groups, weights: jax.Array | None) -> jax.Array:
    shards, dtype = Shards.of(state), amplitude_dtype(state)
    if not groups:
        values = jnp.zeros(0, real_dtype(dtype))
    elif shards:
        on_shard = partial(_values_over_shards, shards)
        values = shards.run(
            on_shard, [state, groups], [shards.spec, PartitionSpec()], PartitionSpec()
        )
    else:
        found = overlaps(groups[0].tables, as_batch(state), conjugate=True)
        values = (groups[0].phases * found)[0].real
    if weights is None:
        return values
    dtype = dtype if weights.dtype.kind == "c" else values.dtype
    return (weights.astype(dtype) * values.astype(dtype)).sum()


def _real_overlaps(
    shards: Shards, groups: Groups, kets: jax.Array, bras: jax.Array | None
) -> jax.Array:
    def of_group(
        flips: int, group: _TermGroup, kets: jax.Array, bras: jax.Array | None
    ) -> jax.Array:
        own = kets if bras is None and flips else bras
        found = overlaps(group.tables, shards.partner(kets, flips), own, conjugate=True)[0]
        return (group.phases[shards.number()] * found).real

    # A gradient fetches each partner again, in place of keeping them all.
    parts = [jax.checkpoint(partial(of_group, *item))(kets, bras) for item in groups.items()]
    order = jnp.argsort(jnp.concatenate([group.numbers for group in groups.values()]))
    return jax.lax.psum(jnp.concatenate(parts), shards.axes)[order]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _values_over_shards(shards: Shards, shard: jax.Array, groups: Groups) -> jax.Array:
    return _real_overlaps(shards, groups, as_batch(shard), None)


@_values_over_shards.defjvp
def _values_jvp(shards: Shards, operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The terms are Hermitian, so the bra gives half of the tangent, and no tangent is sent."""
    shard, groups = operands
    by_bra = _real_overlaps(shards, groups, as_batch(shard), as_batch(tangents[0]))
    return _values_over_shards(shards, *operands), 2 * by_bra


@partial(jax.jit, inline=INLINE)
def _apply_paulis(state: jax.Array, groups: Groups, weights: jax.Array) -> jax.Array:
    shards = Shards.of(state)

    def here(state: jax.Array, groups: Groups, weights: jax.Array) -> jax.Array:
        states, sums = as_batch(state), []
        for flips, (tables, numbers, phases) in groups.items():
            own = weights[numbers] if shards else weights
            coefficients = phases[shards.number() if shards else 0] * own.astype(states.dtype)
            partner = shards.partner(states, flips) if shards else states
            sums.append(weighted_sum(tables, coefficients[None], partner))
        return (reduce(jnp.add, sums) if sums else jnp.zeros_like(states)).reshape(state.shape)

    if not shards:
        return here(state, groups, weights)
    specs = shards.spec, PartitionSpec(), PartitionSpec()
    return shards.run(here, [state, groups, weights], specs, shards.spec)


def _state_and_terms(op: str, value: Any, paulis: Any) -> tuple[jax.Array, Groups, int]:
    (state, qubits), terms = as_state(op, value), term_list(op, paulis)
    sharded = shards.qubits if (shards := Shards.of(state)) else 0
    return state, _groups(op, terms, qubits, sharded, amplitude_dtype(state)), len(terms)


@planned.latest(32)
def _groups(op: str, terms: tuple[str, ...], qubits: int, sharded: int, dtype: np.dtype) -> Groups:
    read = (read_term(op, f"paulis[{i}]", term, qubits) for i, term in enumerate(terms))
    flips, signs = np.array([term_masks(x, qubits) for x in read], np.int64).reshape(-1, 2).T
    local, groups = qubits - sharded, {}
    firsts = np.arange(1 << sharded)[:, None] << local  # each shard's first index
    turns = np.bitwise_count(flips & signs) + 2 * np.bitwise_count(firsts & signs)
    for between in np.unique(flips >> local).tolist():
        numbers = np.flatnonzero(flips >> local == between).astype(np.int32)
        own_flips, own_signs = ((x[numbers] % (1 << local)).tolist() for x in (flips, signs))
        tables = term_tables(own_flips, own_signs, local, dtype)
        groups[between] = _TermGroup(
            tables, numbers, np.array(Y_PHASES, dtype)[turns[:, numbers] % 4]
        )
    return groups
