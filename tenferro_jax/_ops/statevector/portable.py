"""The state-vector kernels in plain JAX. Each is a loop, so depth does not lengthen compiling."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tenferro_jax._ops.statevector.states import qubits_of
from tenferro_jax._plan.statevector.records import Gate, Gates, Kind, control_masks, term_masks


def _indices(size: int) -> jax.Array:
    return lax.iota(np.int64, size)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[:, indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


class _GateRow(NamedTuple):
    """A gate as numbers, for the body of a loop."""

    branch: Any
    start: Any
    cost: Any
    controls: Any
    required: Any
    flips: Any
    signs: Any
    bits: Any  # of its wires, from the last

    def acts(self, index: jax.Array) -> jax.Array:
        return (index & self.controls == self.required)[None]

    def is_odd(self, index: jax.Array) -> jax.Array:
        return lax.population_count(index & self.signs) & 1

    def picked(self, index: jax.Array, like: Gate) -> jax.Array:
        """The number that the bits on the gate's wires spell."""
        return sum(((index >> self.bits[i] & 1) << i for i in range(len(like.wires))), 0 * index)

    def spread(self, number: Any, like: Gate) -> jax.Array:
        """The inverse of `picked`."""
        return sum(((number >> i & 1) << self.bits[i] for i in range(len(like.wires))), 0 * number)


def _steps(gates: Gates, qubits: int) -> tuple[list[Gate], _GateRow]:
    """One gate for each branch that the loop needs, and all the steps."""
    branches: dict[Any, tuple[int, Gate]] = {}
    rows, most = [], max(len(gate.wires) for gate in gates)
    for gate in gates:
        kind = Kind.DENSE if gate.kind == Kind.DIAGONAL_PAIR else gate.kind
        key = kind, 0 if gate.letters else len(gate.wires), bool(gate.controls)
        branch, _ = branches.setdefault(key, (len(branches), gate))
        bits = [qubits - 1 - wire for wire in gate.wires[::-1]] + [0] * (most - len(gate.wires))
        masks = *control_masks(gate, qubits), *term_masks(gate, qubits)
        rows.append((branch, gate.start, gate.cost, *masks, bits))
    columns = (np.array(column, np.int64) for column in zip(*rows, strict=True))
    return [gate for _, gate in branches.values()], _GateRow(*columns)


def _cost(like: Gate, step: _GateRow, costs: jax.Array, states: jax.Array) -> jax.Array:
    places = step.cost + step.picked(_indices(states.shape[1]), like)
    return _take(costs, places).astype(states.dtype)


def _apply(
    like: Gate, step: _GateRow, states: Any, values: Any, costs: Any, transposed: bool = False
) -> jax.Array:
    index = _indices(states.shape[1])
    own = lax.dynamic_slice_in_dim(values, step.start, like.size, 1)
    if like.is_matrix and transposed:
        own = own.reshape(len(own), *[1 << like.width] * 2).mT.reshape(own.shape)
    if like.kind == Kind.ROTATION:
        flipped = _take(states, index ^ step.flips)
        result = (
            own[:, :1] * states
            + _take(own[:, 1:2] * np.array([[1, -1]], own.dtype), step.is_odd(index)) * flipped
        )
    elif like.kind == Kind.PARITY:
        result = _take(own, step.is_odd(index)) * states
    elif like.kind == Kind.PHASE:
        result = jnp.exp(-1j * own * _cost(like, step, costs, states)) * states
    elif like.kind == Kind.DIAGONAL:
        result = _take(own, step.picked(index, like)) * states
    else:
        side, row = 1 << like.width, step.picked(index, like)
        group = index & ~step.spread(side - 1, like)
        terms = [
            _take(own[:, column::side], row) * _take(states, group | step.spread(column, like))
            for column in range(side)
        ]
        result = sum(terms[1:], terms[0])
    return jnp.where(step.acts(index), result, states) if like.controls else result


def _by_member(like: Gate, step: _GateRow, states: jax.Array) -> jax.Array:
    """With the axes (batch, the number on the gate's wires, the rest)."""
    group = _indices(states.shape[1] >> like.width)
    for bit in jnp.sort(step.bits[: like.width]):
        group = group >> bit << bit + 1 | group & (1 << bit) - 1
    return _take(states, step.spread(_indices(1 << like.width), like)[:, None] | group[None])


def _gradient(like: Gate, step: _GateRow, before: Any, after: Any, outputs: Any, costs: Any) -> Any:
    index = _indices(before.shape[1])
    outputs = jnp.where(step.acts(index), outputs, 0) if like.controls else outputs
    is_odd = step.is_odd(index)[None] == 1
    if like.kind == Kind.PHASE:
        return -1j * (outputs * after * _cost(like, step, costs, after)).sum(1, keepdims=True)
    if like.kind == Kind.PARITY:
        return jnp.stack([jnp.where(x, outputs * before, 0).sum(1) for x in (~is_odd, is_odd)], 1)
    if like.kind == Kind.ROTATION:  # the first row gets all, since the second only repeats it
        flipped = _take(before, index ^ step.flips)
        sums = [(outputs * x).sum(1) for x in (before, jnp.where(is_odd, -flipped, flipped))]
        return jnp.pad(jnp.stack(sums, 1), ((0, 0), (0, 2)))
    if like.kind == Kind.DIAGONAL:
        return _by_member(like, step, outputs * before).sum(2)
    rows, columns = _by_member(like, step, outputs), _by_member(like, step, before)
    return lax.collapse(jnp.matmul(rows, columns.mT, precision="highest"), 1)


def apply_gates(states: jax.Array, values: jax.Array, costs: jax.Array, *, gates: Gates) -> Any:
    likes, steps = _steps(gates, qubits_of(states))
    branches = [partial(_apply, like, values=values, costs=costs) for like in likes]
    return lax.scan(
        lambda x, step: (lax.switch(step.branch, branches, step, x), None), states, steps
    )[0]


def undo_gates(
    states: Any, cotangents: Any, values: Any, costs: Any, inverses: Any, *, gates: Gates
) -> list[jax.Array]:
    likes, steps = _steps(gates, qubits_of(states))
    most = max(like.size for like in likes)

    def undo(like: Gate, step: _GateRow, after: jax.Array, outputs: jax.Array) -> Any:
        before = _apply(like, step, after, inverses, costs)
        # The angle's inverse is NaN if the gates are too far from unitary, and then so is this.
        after = after + 0 * before if like.kind == Kind.PHASE else after
        gradient = _gradient(like, step, before, after, outputs, costs)
        inputs = _apply(like, step, outputs, values, costs, transposed=True)
        return (before, inputs), jnp.pad(gradient, ((0, 0), (0, most - like.size)))

    branches = [partial(undo, like) for like in likes]
    first, padded = lax.scan(
        lambda both, step: lax.switch(step.branch, branches, step, *both),
        (states, cotangents),
        steps,
        reverse=True,
    )
    places = np.full(values.shape[1], len(gates) * most)  # a zero, for the values of no gate
    for i, gate in enumerate(gates):
        places[gate.start : gate.start + gate.size] = i * most + np.arange(gate.size)
    gradients = jnp.pad(lax.collapse(padded.swapaxes(0, 1), 1), ((0, 0), (0, 1)))
    return [*first, gradients[:, places]]


def _term_times(states: jax.Array, entry: jax.Array) -> jax.Array:
    words, index = entry.astype(np.int64), _indices(states.shape[1])
    flips, signs = words[0] | words[1] << 32, words[2] | words[3] << 32
    flipped = _take(states, index ^ flips)
    return jnp.where(lax.population_count(index & signs)[None] & 1 == 1, -flipped, flipped)


def pauli_overlaps(_: Any, entries: jax.Array, *states: jax.Array, conjugate: bool) -> jax.Array:
    kets, bras = states[0], states[-1]

    def overlap(entry: jax.Array) -> jax.Array:
        return ((bras.conj() if conjugate else bras) * _term_times(kets, entry)).sum(1)

    return lax.map(overlap, entries).T


def pauli_sum(
    _: Any, entries: jax.Array, coefficients: jax.Array, states: jax.Array, *, conjugate: bool
) -> jax.Array:
    def add(total: jax.Array, term: Any) -> Any:
        entry, coefficient = term
        moved = _term_times(states, entry)
        return total + coefficient[:, None] * (moved.conj() if conjugate else moved), None

    return lax.scan(add, jnp.zeros_like(states), (entries, coefficients.T))[0]
