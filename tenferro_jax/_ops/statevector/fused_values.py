"""The values of fused and merged gates. A few ops compute all at once, so programs stay short."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.elementwise.ldexp import times_power_of_two
from tenferro_jax._ops.statevector.terms import Y_PHASES
from tenferro_jax._plan.statevector.fusing import FusedGate, embedding, fuse_gates
from tenferro_jax._plan.statevector.records import Gate, Gates, Kind, laid_out

_LEVELS_IN_RANGE = 4  # products of 16 matrices with entries under 1 stay far from overflow

_embedding = lru_cache(maxsize=1024)(embedding)


def fused(
    gates: Sequence[Gate], entries: jax.Array, qubits: int
) -> tuple[Gates, jax.Array, list[jax.Array]]:
    """Fewer gates, their values, and the powers of two that are left for the state to take."""
    gates, entries = _with_rotations(gates, entries)
    groups = fuse_gates(gates, qubits)
    pairs = [group for group in groups if group.wires]
    singles, places = laid_out(
        [gates[x.members[0]] for x in groups if not x.wires], 16 * len(pairs)
    )
    values = [entries[places]] if singles else []
    exponents: list[jax.Array] = []
    if pairs:
        factors = _embedded(pairs, gates, entries, as_matrices=True)
        matrices, exponents = _products(factors, pairs, _matrix_product)
        values.insert(0, matrices.ravel())
    starts, rest = count(0, 16), iter(singles)

    def record(group: FusedGate) -> Gate:
        if not group.wires:
            return next(rest)
        is_diagonal = all(gates[i].is_diagonal for i in group.members)
        kind = Kind.DIAGONAL_PAIR if is_diagonal else Kind.DENSE
        return Gate(kind, group.wires, start=next(starts))

    return tuple(map(record, groups)), jnp.concatenate(values), exponents


def merged_tables(
    tables: Sequence[FusedGate], gates: Gates, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The diagonals, each repeated up to the longest, and the power of two left for the state."""
    factors = _embedded(tables, gates, values, as_matrices=False)
    products, (exponent,) = _products(factors, tables, jnp.multiply)
    return products[:, 0], exponent


def _with_rotations(gates: Sequence[Gate], entries: jax.Array) -> tuple[list[Gate], jax.Array]:
    """Appends each rotation's values, and points it at them in place of its angle."""
    gates = list(gates)
    rotations = [i for i, gate in enumerate(gates) if gate.kind in (Kind.ROTATION, Kind.PARITY)]
    if not rotations:
        return gates, entries
    halves = entries[np.array([gates[i].start for i in rotations])][:, None] / 2
    by_cos, by_sin = [], []
    for row, i in enumerate(rotations):
        ys, flips = gates[i].letters.count("Y"), gates[i].kind == Kind.ROTATION
        by_cos.append([1, 0, 0, 1] if flips else [1, 1, 0, 0])
        signs = np.array([0, 1, (-1) ** ys, 0] if flips else [1, -1, 0, 0])
        by_sin.append(-1j * Y_PHASES[ys % 4] * signs)
        gates[i] = gates[i]._replace(start=len(entries) + 4 * row)
    cos, sin = (np.array(x, entries.dtype) for x in (by_cos, by_sin))
    values = jnp.cos(halves) * cos + jnp.sin(halves) * sin
    return gates, jnp.concatenate([entries, values.ravel()])


def _embedded(
    groups: Sequence[FusedGate], gates: Sequence[Gate], entries: jax.Array, as_matrices: bool
) -> jax.Array:
    """Each member's matrix on its group's wires, or its diagonal as a matrix of one row."""
    members = [(gates[i], group.wires) for group in groups for i in group.members]
    side = 1 << max(len(group.wires) for group in groups)
    found = [
        _embedding(gate._replace(start=0), wires, side, as_matrices) for gate, wires in members
    ]
    places, signs = (np.array(x) for x in zip(*found, strict=True))
    starts = np.array([gate.start for gate, _ in members])[:, None, None]
    taken = entries[starts + np.maximum(places, 0)]
    taken = jnp.where(signs < 0, -taken, taken) if (signs < 0).any() else taken
    return jnp.where(places < 0, jnp.asarray(signs).astype(entries.dtype), taken)


def _matrix_product(later: jax.Array, earlier: jax.Array) -> jax.Array:
    return (later[:, :, :, None] * earlier[:, None, :, :]).sum(2)


def _products(
    factors: jax.Array,
    groups: Sequence[FusedGate],
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, list[jax.Array]]:
    """Of each group's factors, and the powers of two that those are too large or small to hold."""
    owners = np.repeat(np.arange(len(groups)), [len(group.members) for group in groups])
    if len(owners) == len(groups):
        return factors, []
    exponents, levels = jnp.zeros((len(owners), 1, 1), jnp.int32), count()
    while len(owners) > len(groups):
        if next(levels) % _LEVELS_IN_RANGE == 0:
            own = jnp.frexp(jnp.abs(jax.lax.stop_gradient(factors)).max((1, 2), keepdims=True))[1]
            factors, exponents = times_power_of_two(factors, -own), exponents + own
        firsts = np.flatnonzero((np.arange(len(owners)) - np.searchsorted(owners, owners)) % 2 == 0)
        is_paired = np.diff(firsts, append=len(owners)) == 2
        earlier, later = factors[firsts], factors[firsts + is_paired]
        factors = jnp.where(is_paired[:, None, None], multiply(later, earlier), earlier)
        added = jnp.where(is_paired[:, None, None], exponents[firsts + is_paired], 0)
        exponents, owners = exponents[firsts] + added, owners[firsts]
    excess = jnp.where(jnp.abs(exponents) > jnp.finfo(factors.dtype).maxexp // 2, exponents, 0)
    return times_power_of_two(factors, exponents - excess), [excess.sum(dtype=jnp.int32)]
