"""Gates on a state whose leading places number the devices: when to exchange, and what each does.

A wire lies at a place, which is its position in an index. An exchange is one all-to-all, and swaps
the sharded places with as many that follow them. Swap gates first bring the right wires there.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.statevector.records import MOST_QUBITS, Gate, Gates, Kind, laid_out

_LOOKAHEAD = 1024  # gates
_SWAP = np.eye(4, dtype=int)[[0, 2, 1, 3]].ravel()


class LocalStage(NamedTuple):
    gates: Gates  # with places for wires
    swaps: Sequence[tuple[int, int]]  # of places, after the gates
    exchanges: bool  # after the swaps


def local_wires(gate: Gate, sharded: int) -> tuple[int, ...]:
    """Those that must lie within a shard."""
    if gate.is_wide:
        return gate.all_wires
    is_whole_phase = gate.kind == Kind.PHASE and not has_split_cost(gate, sharded)
    return gate.wires if is_whole_phase else gate.mixed


def has_split_cost(gate: Gate, sharded: int) -> bool:
    """Each device then holds only its own part of the cost."""
    return gate.kind == Kind.PHASE and gate.wires[:sharded] == tuple(range(sharded))


class Router:
    """Follows the wires through a circuit. A shard must have `sharded` places to spare."""

    def __init__(self, qubits: int, sharded: int) -> None:
        self._sharded, self._wires = sharded, list(range(qubits))  # at each place

    def stages(self, gates: Gates) -> Iterator[LocalStage]:
        """Each runs all the gates that it can, and then sends away the wires needed last."""
        waiting = deque(gates)
        while waiting:
            places, ready = np.argsort(self._wires).tolist(), []
            skipped: list[Gate] = []
            blocked: set[int] = set()
            while waiting and len(skipped) < _LOOKAHEAD and len(blocked) < len(places):
                gate = waiting.popleft()
                if blocked.isdisjoint(gate.all_wires) and self._can_run(gate):
                    ready.append(gate.moved(places))
                else:
                    skipped.append(gate)
                    blocked.update(gate.all_wires)
            waiting.extendleft(reversed(skipped))
            swaps = self._send_away(self._least_needed(waiting)) if waiting else []
            yield LocalStage(tuple(ready), swaps, exchanges=bool(waiting))

    def way_home(self) -> Iterator[LocalStage]:
        """Returns every wire to its own place."""
        while not self._is_home:
            yield LocalStage((), self._send_away(self._towards_home()), exchanges=True)
        if swaps := self._gather(range(self._sharded, len(self._wires))):
            yield LocalStage((), swaps, exchanges=False)

    @property
    def _is_home(self) -> bool:
        return self._wires[: self._sharded] == list(range(self._sharded))

    def _can_run(self, gate: Gate) -> bool:
        if has_split_cost(gate, self._sharded):
            return self._is_home
        return set(local_wires(gate, self._sharded)).isdisjoint(self._wires[: self._sharded])

    def _towards_home(self) -> list[int]:
        home, local = list(range(self._sharded)), self._wires[self._sharded :]
        return home if set(home) <= set(local) else [x for x in local if x not in home][: len(home)]

    def _least_needed(self, waiting: deque[Gate]) -> list[int]:
        if has_split_cost(waiting[0], self._sharded):
            return self._towards_home()
        needed: dict[int, int] = {}
        for position, gate in enumerate(islice(waiting, _LOOKAHEAD)):
            needed = dict.fromkeys(local_wires(gate, self._sharded), position) | needed
        by_need = sorted(
            self._wires[self._sharded :],
            key=lambda wire: (-needed.get(wire, _LOOKAHEAD), wire),
        )
        return sorted(by_need[: self._sharded])

    def _gather(self, wires: Sequence[int]) -> list[tuple[int, int]]:
        """The swaps that put these wires at a shard's first places."""
        swaps = []
        for place, wire in enumerate(wires, self._sharded):
            if (other := self._wires.index(wire)) != place:
                swaps.append((place, other))
                self._wires[place], self._wires[other] = wire, self._wires[place]
        return swaps

    def _send_away(self, wires: Sequence[int]) -> list[tuple[int, int]]:
        swaps, count = self._gather(wires), self._sharded
        self._wires[: 2 * count] = [*wires, *self._wires[:count]]
        return swaps


def on_each_device(stage: LocalStage, sharded: int, size: int) -> tuple[Gates, np.ndarray]:
    """The stage's gates on a shard, and for each device where their values lie.

    They lie among the `size` values of the whole gates, then those negated, then 0 and 1.
    """
    devices, zero = 1 << sharded, 2 * size
    found = [_on_each_device(gate, sharded, size) for gate in stage.gates]
    found += [(Gate(Kind.DENSE, x), np.tile(zero + _SWAP, (devices, 1))) for x in stage.swaps]
    gates, start = [], 0
    for gate, _ in found:
        gates.append(gate.moved(range(-sharded, MOST_QUBITS))._replace(start=start))
        start += gate.size
    gates, order = laid_out(gates)
    places = np.concatenate([np.zeros((devices, 0), int), *(x for _, x in found)], 1)
    return tuple(gates), places[:, order]


def _on_each_device(gate: Gate, sharded: int, size: int) -> tuple[Gate, np.ndarray]:
    """Without its sharded places, whose bits each device knows."""
    devices = np.arange(1 << sharded)
    bits = [devices[:, None] >> sharded - 1 - place & 1 for place in range(sharded)]
    places = np.tile(gate.start + np.arange(gate.size), (len(devices), 1))
    known = [wire for wire in gate.wires if wire < sharded]
    if gate.kind == Kind.DIAGONAL_PAIR and known:
        gate, places = gate._replace(kind=Kind.DIAGONAL), places[:, ::5]
    if gate.kind == Kind.DIAGONAL:
        chosen = [bits[x][:, 0] if x < sharded else slice(None) for x in gate.wires]
        places = places.reshape(-1, *[2] * gate.width)[devices, *chosen].reshape(len(devices), -1)
    elif gate.letters:
        is_odd = sum(bits[wire] for wire in known) % 2
        if gate.kind == Kind.ROTATION:
            places = places + is_odd * np.array([0, size, size, 0])
        else:
            places = np.where(is_odd, places[:, ::-1], places)
    local = gate._replace(
        wires=tuple(wire for wire in gate.wires if wire >= sharded),
        letters="".join(
            x for x, wire in zip(gate.letters, gate.wires, strict=False) if wire >= sharded
        ),
        controls=tuple(control for control in gate.controls if control[0] >= sharded),
    )
    identity = (
        np.eye(1 << local.width, dtype=int).ravel() if gate.is_matrix else gate.kind != Kind.PHASE
    )
    for wire, value in gate.controls:
        if wire < sharded:
            places = np.where(bits[wire] == value, places, 2 * size + identity)
    return local, places
