"""Fusing gates on one and two wires into pairs, and merging diagonal gates into tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.statevector.records import Gate, Kind

_MOST_TABLE_WIRES = 10  # so that a table stays in the L1 cache
# Each diagonal is spread over its table's wires, and all together must stay small beside the state.
_MOST_SPREAD, _LEAST_STATE_PER_SPREAD = 1 << 21, 8
_LEAST_MERGED = 3
_MOST_WAITING = 512


class FusedGate(NamedTuple):
    wires: tuple[int, ...]  # none for a gate that stays as it is
    members: list[int]  # positions in the circuit, in the order in which they apply


def fuse_gates(gates: Sequence[Gate], qubits: int, sharded: int = 0) -> list[FusedGate]:
    """A phase stays as it is. So does a gate on no wire, on more than two, or on the only one.

    A diagonal pair can be merged with others, so a one-wire matrix joins it only as a last resort.
    A dense pair changes both its wires, so a gate that only reads a sharded wire joins none.
    """
    fused: list[FusedGate] = []
    latest: dict[int, FusedGate] = {}  # on each wire, if it can take more members
    waiting: dict[int, list[int]] = {}  # one-wire gates that have no pair yet

    def with_waiting(pair: FusedGate) -> FusedGate:
        pair.members.extend(x for wire in pair.wires for x in waiting.pop(wire, []))
        return pair

    def start_pair(*wires: int) -> FusedGate:
        fused.append(FusedGate(wires, []))
        latest.update(dict.fromkeys(wires, fused[-1]))
        return fused[-1]

    def flush(wires: Iterable[int]) -> None:
        """Pairs up the waiting gates. An odd one is paired with the identity on a neighbour."""
        for wire in waiting.keys() & latest.keys() & set(wires):
            latest[wire].members.extend(waiting.pop(wire))
        lone = sorted(waiting.keys() & wires)
        for a, b in zip(lone[::2], lone[1::2], strict=False):
            with_waiting(start_pair(a, b))
        if len(lone) % 2:
            with_waiting(start_pair(lone[-1], max((lone[-1] + 1) % qubits, sharded)))

    def takes(pair: FusedGate, gate: Gate) -> bool:
        return gate.is_diagonal or not all(gates[i].is_diagonal for i in reversed(pair.members))

    for position, gate in enumerate(gates):
        wires = gate.all_wires
        only_reads = any(wire < sharded and wire not in gate.mixed for wire in wires)
        may_fuse = gate.kind != Kind.PHASE and not only_reads
        if may_fuse and len(wires) == 2:
            first, second = map(latest.get, wires)
            pair = first if first and first is second else start_pair(*wires)
            with_waiting(pair).members.append(position)
        elif may_fuse and len(wires) == 1 < qubits:
            last = None if wires[0] in waiting else latest.get(wires[0])
            if last and takes(last, gate):
                last.members.append(position)
            else:
                waiting.setdefault(wires[0], []).append(position)
        else:
            flush(wires)
            fused.append(FusedGate((), [position]))
            for wire in wires:
                latest.pop(wire, None)
    flush(range(qubits))
    return fused


def merge_diagonals(gates: Sequence[Gate], qubits: int) -> list[FusedGate]:
    """Diagonal gates commute, so each waits until a gate changes one of its wires."""
    room = min(_MOST_SPREAD, (1 << qubits) // _LEAST_STATE_PER_SPREAD)
    for_each = room // max(sum(gate.is_diagonal for gate in gates), 1)
    most = min(_MOST_TABLE_WIRES, for_each.bit_length() - 1)
    merged: list[FusedGate] = []
    waiting: dict[int, frozenset[int]] = {}

    def flush(first: int) -> None:
        wires = _table_wires(waiting[first], list(waiting.values()), most)
        members = [i for i, own in waiting.items() if own <= wires]
        if len(members) < _LEAST_MERGED:
            wires, members = frozenset(), [first]
        merged.append(FusedGate(tuple(sorted(wires)), members))
        for i in members:
            del waiting[i]

    for position, gate in enumerate(gates):
        if gate.is_diagonal and gate.kind != Kind.PHASE and 0 < len(gate.all_wires) < most:
            waiting[position] = frozenset(gate.all_wires)
            if len(waiting) > _MOST_WAITING:
                flush(next(iter(waiting)))
            continue
        mixed = gate.mixed
        for i in [i for i, own in waiting.items() if not own.isdisjoint(mixed)]:
            if i in waiting:
                flush(i)
        merged.append(FusedGate((), [position]))
    while waiting:
        flush(next(iter(waiting)))
    return merged


def _table_wires(
    wires: frozenset[int], waiting: Sequence[frozenset[int]], most: int
) -> frozenset[int]:
    """Grows by the wires that admit the most gates for their number."""
    while gains := Counter(x for own in waiting if 0 < len(x := own - wires) <= most - len(wires)):
        wires |= max(gains, key=lambda added: gains[added] / len(added))
    return wires


def embedding(
    gate: Gate, wires: tuple[int, ...], side: int, as_matrix: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The gate's matrix on `wires`, or its diagonal as one row, repeated up to `side`.

    Each entry is a sign times the gate's value at a place, or just the sign where the place is -1.
    """
    columns = np.arange(side)[None]
    rows = columns.T if as_matrix else columns

    def picked(index: np.ndarray, chosen: Iterable[int]) -> np.ndarray:
        number = 0 * index
        for wire in chosen:
            number = 2 * number + (index >> len(wires) - 1 - wires.index(wire) & 1)
        return number

    row, column, changed = picked(rows, gate.wires), picked(columns, gate.wires), rows ^ columns
    is_odd = np.bitwise_count(picked(rows, gate.wires_with("YZ"))).astype(int) % 2
    signs = 1 * (picked(changed, (x for x in wires if x not in gate.mixed)) == 0)
    if gate.kind == Kind.ROTATION:
        flipped = picked(changed, gate.mixed)
        places = 1 * (flipped == (1 << len(gate.mixed)) - 1)
        signs = signs * np.where(places, 1 - 2 * is_odd, flipped == 0)
    elif gate.kind == Kind.PARITY:
        places = is_odd
    else:
        places = (row << gate.width) + column if gate.is_matrix else row
    places = np.where(signs, places, -1)
    for wire, value in gate.controls:
        acts = picked(rows, [wire]) == value
        places, signs = np.where(acts, places, -1), np.where(acts, signs, changed == 0)
    return places.astype(np.int8 if gate.size <= 128 else np.int16), signs.astype(np.int8)
