"""Planning two-wire gates: few passes, each over tiles that hold all its gates' wires."""

from collections.abc import Iterator, Sequence

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.statevector.fusing import GateWires
from tenferro_jax._plan.statevector.passes import (
    Pass,
    PassKernel,
    TiledStates,
    largest_tiles,
    line_bits,
    pass_table,
    tiled,
)
from tenferro_jax._plan.steps import Buffer, Constant, Plan, Step
from tenferro_jax._plan.tables import table_constant
from tenferro_jax._plan.target import KIB, Target

_TILES_BYTES = 64 * KIB  # of the one tile going forward, or of the two going backward
_MOST_APPLIED, _MOST_UNDONE = 32, 18  # in one pass; the second must fit sm_75's shared memory
_LOOKAHEAD = 256  # gates

# Mirrors gates.cuh.
_ENTRY = np.dtype([("matrix", "u4"), ("is_diagonal", "u1"), ("bits", "u1", 19)])


@planned.latest(256)
def plan_gates(
    gates: tuple[GateWires, ...], count: int, qubits: int, dtype: np.dtype, target: Target
) -> Plan:
    def shared_bytes(states: TiledStates) -> int:
        return states.tile_bytes + _staged_bytes(_MOST_APPLIED, 1, dtype)

    states = largest_tiles(tiled(count, qubits, dtype, _TILES_BYTES), shared_bytes, target)
    passes = list(schedule(gates, states, _MOST_APPLIED))
    kernel = PassKernel(
        "apply_gates",
        states,
        len(gates),
        _MOST_APPLIED,
        shared_bytes(states),
        target=target,
        strategy=_strategy("gates", gates, passes),
        bytes=2 * states.bytes * len(passes),
        flops=_flops(gates, states),
    )
    writes = states.buffer("result"), states.counters()
    step = Step(kernel, ("passes", "entries", "matrices"), writes, overwrites="states")
    return Plan((step,), _tables(gates, passes, states, range(len(gates))))


@planned.latest(256)
def plan_undoing(
    gates: tuple[GateWires, ...], count: int, qubits: int, dtype: np.dtype, target: Target
) -> Plan:
    sums = 32 * _MOST_UNDONE

    def shared_bytes(states: TiledStates) -> int:
        staged = _staged_bytes(_MOST_UNDONE, 2, dtype)
        return 2 * states.tile_bytes + staged + states.sums_bytes(sums)

    states = tiled(count, qubits, dtype, _TILES_BYTES // 2).for_sums()
    states = largest_tiles(states, shared_bytes, target)
    passes = list(schedule(gates[::-1], states, _MOST_UNDONE))
    kernel = PassKernel(
        "undo_gates",
        states,
        len(gates),
        _MOST_UNDONE,
        shared_bytes(states),
        target=target,
        strategy=_strategy("gates undone, with their gradients,", gates, passes),
        bytes=4 * states.bytes * len(passes),
        flops=3 * _flops(gates, states),
    )
    results = (
        states.buffer("first states"),
        states.buffer("first cotangents"),
        Buffer("gradients", count * len(gates) * 16, dtype),
    )
    partials = Buffer("partials", count * kernel.parts * sums, np.dtype("float64"))
    reads = "passes", "entries", "matrices", "inverses", "cotangents"
    step = Step(kernel, reads, (*results, partials, states.counters(len(passes))), "states")
    tables = _tables(gates[::-1], passes, states, range(len(gates))[::-1])
    return Plan((step,), tables, tuple(buffer.name for buffer in results))


def schedule(gates: Sequence[GateWires], states: TiledStates, most: int) -> Iterator[Pass]:
    """Each pass's tile grows greedily, by the bits that admit the most gates for their number."""
    in_line = (1 << min(line_bits(states.dtype), states.qubits)) - 1
    waiting: list[int] = []
    following = 0
    while waiting or following < len(gates):
        added = range(following, min(following + _LOOKAHEAD - len(waiting), len(gates)))
        waiting, following = [*waiting, *added], added.stop
        needs, tile = _needed_bits([gates[i] for i in waiting], states.qubits), in_line
        while True:
            new_bits = np.bitwise_count(needs & ~tile)
            fits = (new_bits > 0) & (new_bits <= states.used_bits - tile.bit_count())
            if not fits.any() or (new_bits == 0).sum() >= most:
                break
            options = needs[fits] | tile
            gained = (needs[new_bits > 0] & ~options[:, None] == 0).sum(1)
            tile = int(options[np.argmax(gained / new_bits[fits])])
        while tile.bit_count() < states.used_bits:
            tile |= tile + 1  # its lowest free bit
        members = [waiting[i] for i in np.flatnonzero(needs & ~tile == 0)[:most]]
        waiting = [i for i in waiting if i not in members]
        yield Pass([1 << bit for bit in range(states.qubits) if tile >> bit & 1], members)


def _needed_bits(gates: Sequence[GateWires], qubits: int) -> np.ndarray:
    """The bits of each gate and of those that must come before it. Diagonal gates commute."""
    after_any, after_dense, needs = [0] * qubits, [0] * qubits, []
    for wires, is_diagonal in gates:
        need = 0
        for wire in wires:
            need |= 1 << qubits - 1 - wire | (after_dense if is_diagonal else after_any)[wire]
        for wire in wires:
            after_any[wire] |= need
            after_dense[wire] |= 0 if is_diagonal else need
        needs.append(need)
    return np.array(needs, np.int64)


def _staged_bytes(gates: int, matrices: int, dtype: np.dtype) -> int:
    """With the ticket."""
    return gates * (16 * matrices * dtype.itemsize + 64) + 16


def _strategy(what: str, gates: Sequence[GateWires], passes: Sequence[Pass]) -> str:
    return f"{len(gates)} fused {what} in {len(passes)} pass{'es' * (len(passes) != 1)}"


def _flops(gates: Sequence[GateWires], states: TiledStates) -> int:
    return 8 * states.size * sum(1 if gate.is_diagonal else 4 for gate in gates)


def _tables(
    gates: Sequence[GateWires], passes: Sequence[Pass], states: TiledStates, matrices: Sequence[int]
) -> tuple[Constant, ...]:
    entries = []
    for basis, members in passes:
        for member in members:
            wires, is_diagonal = gates[member]
            own = [basis.index(1 << states.qubits - 1 - wire) for wire in reversed(wires)]
            bits = own + _across_banks([x for x in range(states.tile_bits) if x not in own], states)
            entries.append((matrices[member], is_diagonal, bits + [0] * (19 - len(bits))))
    return (
        table_constant("passes", pass_table(passes)),
        table_constant("entries", np.array(entries, _ENTRY)),
    )


def _across_banks(bits: Sequence[int], states: TiledStates) -> list[int]:
    """An order whose first bits, which number a warp's lanes, swizzle to different banks."""
    period = line_bits(states.dtype)
    return sorted(bits, key=lambda bit: sum(x < bit and (bit - x) % period == 0 for x in bits))
