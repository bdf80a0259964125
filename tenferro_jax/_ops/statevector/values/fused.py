"""The values of fused and merged gates."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.elementwise.ldexp import times_power_of_two
from tenferro_jax._ops.statevector.terms import Y_PHASES
from tenferro_jax._ops.statevector.values.taking import take
from tenferro_jax._plan.statevector.fusing import FusedGate, embedding, fuse_gates
from tenferro_jax._plan.statevector.records import Gate, Gates, Kind, laid_out

_LEVELS_IN_RANGE = 4  # products of 16 matrices with entries under 1 stay far from overflow

_embedding = lru_cache(maxsize=1024)(embedding)


def fused(
    gates: Sequence[Gate], entries: jax.Array, qubits: int, sharded: int
) -> tuple[Gates, jax.Array, list[jax.Array]]:
    """Fewer gates, their values, and the powers of two that are left for the state to take."""
    gates, entries = _with_rotations(gates, entries)
    groups = fuse_gates(gates, qubits, sharded)
    pairs = [group for group in groups if group.wires]
    singles, places = laid_out(
        [gates[x.members[0]] for x in groups if not x.wires], 16 * len(pairs)
    )
    values = [take(entries, places)] if singles else []
    exponents: list[jax.Array] = []
    if pairs:
        matrices, exponents = _products(pairs, gates, entries, as_matrices=True)
        values.insert(0, matrices.ravel())
    starts, rest = iter((16 * rows_of(pairs)).tolist()), iter(singles)

    def record(group: FusedGate) -> Gate:
        if not group.wires:
            return next(rest)
        is_diagonal = all(gates[i].is_diagonal for i in group.members)
        kind = Kind.DIAGONAL_PAIR if is_diagonal else Kind.DENSE
        return Gate(kind, group.wires, start=next(starts), is_unitary=_are_unitary([group], gates))

    return tuple(map(record, groups)), jnp.concatenate(values), exponents


def merged_tables(
    tables: Sequence[FusedGate], gates: Gates, values: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """The diagonals, each repeated up to the longest, and any power of two left for the state."""
    products, exponents = _products(tables, gates, values, as_matrices=False)
    return products[:, 0], exponents


def rows_of(groups: Sequence[FusedGate]) -> np.ndarray:
    """Where each group's product lies: the longest come first."""
    return np.argsort(_longest_first(groups))


def small_product(later: jax.Array, earlier: jax.Array) -> jax.Array:
    """Of matrices, in ops that XLA fuses."""
    return (later[..., None] * earlier[..., None, :, :]).sum(-2)


def _are_unitary(groups: Sequence[FusedGate], gates: Sequence[Gate]) -> bool:
    return all(gates[i].is_unitary for group in groups for i in group.members)


def _levels(group: FusedGate) -> int:
    """Of the tree that multiplies its members, once identities pad them to a power of two."""
    return (len(group.members) - 1).bit_length()


def _longest_first(groups: Sequence[FusedGate]) -> list[int]:
    return sorted(range(len(groups)), key=lambda i: -_levels(groups[i]))


def _with_rotations(gates: Sequence[Gate], entries: jax.Array) -> tuple[list[Gate], jax.Array]:
    """Appends each rotation's values, and points it at them in place of its angle."""
    gates = list(gates)
    rotations = [i for i, gate in enumerate(gates) if gate.kind in (Kind.ROTATION, Kind.PARITY)]
    if not rotations:
        return gates, entries
    halves = take(entries, np.array([[gates[i].start] for i in rotations])) / 2
    if all(gates[i].is_unitary for i in rotations):
        halves = halves.real
    by_cos, by_sin = [], []
    for row, i in enumerate(rotations):
        ys, flips = gates[i].letters.count("Y"), gates[i].kind == Kind.ROTATION
        by_cos.append([1, 0, 0, 1] if flips else [1, 1, 0, 0])
        signs = np.array([0, 1, (-1) ** ys, 0] if flips else [1, -1, 0, 0])
        by_sin.append(-1j * Y_PHASES[ys % 4] * signs)
        gates[i] = gates[i]._replace(start=len(entries) + 4 * row)
    cos, sin = (np.array(x, entries.dtype) for x in (by_cos, by_sin))
    values = jnp.cos(halves).astype(cos.dtype) * cos + jnp.sin(halves).astype(sin.dtype) * sin
    if halves.dtype.kind == "c":  # cosh and sinh would cancel in a parity's smaller factor
        is_parity = np.array([[gates[i].kind == Kind.PARITY] for i in rotations])
        values = jnp.where(is_parity, jnp.exp(halves * (is_parity * sin)), values)
    return gates, jnp.concatenate([entries, values.ravel()])


def _embedded(
    groups: Sequence[FusedGate], gates: Sequence[Gate], entries: jax.Array, as_matrices: bool
) -> jax.Array:
    """Each member's matrix on its group's wires, or its diagonal as a matrix of one row."""
    side = 1 << max(len(group.wires) for group in groups)
    ones = np.eye(side, dtype=np.int8) if as_matrices else np.ones((1, side), np.int8)
    found = []
    for group in (groups[i] for i in _longest_first(groups)):
        for gate in (gates[i] for i in group.members):
            own = _embedding(gate._replace(start=0), group.wires, side, as_matrices)
            found.append((gate.start, *own))
        found += [(0, np.full_like(ones, -1), ones)] * ((1 << _levels(group)) - len(group.members))
    starts, places, signs = (np.array(x) for x in zip(*found, strict=True))
    taken = take(entries, np.where(places < 0, -1, starts[:, None, None] + places))
    factors = taken + jnp.asarray(places < 0).astype(entries.dtype)
    return factors * jnp.asarray(signs).astype(entries.dtype)


def _near_one(factors: jax.Array, are_unitary: bool) -> tuple[jax.Array, jax.Array]:
    """With the powers of two that were taken out."""
    if are_unitary:
        return factors, jnp.zeros(len(factors), jnp.int32)
    exponents = jnp.frexp(jnp.abs(jax.lax.stop_gradient(factors)).max((1, 2)))[1]
    return times_power_of_two(factors, -exponents[:, None, None]), exponents


def _products(
    groups: Sequence[FusedGate], gates: Sequence[Gate], entries: jax.Array, as_matrices: bool
) -> tuple[jax.Array, list[jax.Array]]:
    """Of each group's members, and any power of two that those are too large or small to hold.

    Each level halves the longest groups, which then join those of their new length.
    """
    factors = _embedded(groups, gates, entries, as_matrices)
    counts, are_unitary = np.bincount(list(map(_levels, groups))), _are_unitary(groups, gates)
    if len(counts) == 1:
        return factors, []
    sizes = [int(count) << levels for levels, count in enumerate(counts)][::-1]
    blocks = zip(*(jax.lax.split(x, sizes) for x in _near_one(factors, are_unitary)), strict=True)
    products, exponents = next(blocks)
    for level, (shorter, their_exponents) in enumerate(blocks):
        if level and level % _LEVELS_IN_RANGE == 0:
            products, own = _near_one(products, are_unitary)
            exponents += own
        earlier, later = jnp.unstack(products.reshape(-1, 2, *products.shape[1:]), axis=1)
        products = small_product(later, earlier) if as_matrices else later * earlier
        products = jnp.concatenate([products, shorter])
        exponents = jnp.concatenate([exponents[::2] + exponents[1::2], their_exponents])
    if are_unitary:
        return products, []
    excess = jnp.where(jnp.abs(exponents) > jnp.finfo(factors.dtype).maxexp // 2, exponents, 0)
    kept = (exponents - excess)[:, None, None]
    # Knowing the exponent of constant gates, XLA would join the steps that scale the state.
    left = jax.lax.optimization_barrier(excess.sum(dtype=jnp.int32))
    return times_power_of_two(products, kept), [left]
