"""Checking a user's gates and wires, and listing them as records that point into arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.core.arguments import NUMERIC_DTYPES, numeric
from tenferro_jax._ops.core.primitive import whole
from tenferro_jax._ops.statevector.gate_types import Controlled, Phase, Rotations
from tenferro_jax._ops.statevector.states import wire_list
from tenferro_jax._ops.statevector.terms import number_for_each, read_term
from tenferro_jax._plan.shapes import check_ordered
from tenferro_jax._plan.statevector.records import MOST_WIRES, Gate, Kind

_HOSTED = -1  # stands for the array of the NumPy gates until it is made


class Listed(NamedTuple):
    """A gate whose `start` and `cost` count within two of the arrays. A rotation has its angle."""

    gate: Gate
    array: int
    cost_array: int | None = None


def _is_small_numpy(gate: Any) -> bool:
    return type(gate) is np.ndarray and gate.dtype in NUMERIC_DTYPES and gate.size <= 4**MOST_WIRES


@np.errstate(all="ignore")
def _is_unitary(gate: np.ndarray, record: Gate) -> bool:
    rows = gate.astype(complex).reshape(1 << record.width, -1)
    excess = rows @ rows.conj().T - np.eye(len(rows)) if record.is_matrix else abs(rows) - 1
    return bool(abs(excess).max() < 1e-5)


class Listing:
    """An array that several gates share is listed once. Small NumPy gates are joined into one."""

    def __init__(self, op: str, gates: Any, wires: Any, qubits: int, dtype: np.dtype) -> None:
        self._op, self._qubits, self._dtype = op, qubits, dtype
        self._numbers: dict[int, tuple[Any, int]] = {}  # holding an object keeps its id unique
        self._hosted: dict[int, tuple[np.ndarray, int, bool]] = {}  # likewise
        self._hosted_size = 0
        self.arrays: list[jax.Array] = []
        # A stack stays whole: XLA takes minutes to compile a thousand slices and their gradients.
        is_stack = (
            isinstance(gates, jax.Array | np.ndarray) and gates.ndim and gates.dtype != object
        )
        given = gates if is_stack else self._as_list("gates", gates)
        lists = self._as_list("wires", wires)
        if is_stack and gates.ndim == 2 and len(gates) == gates.shape[1]:
            raise ValueError(
                f"{op}: gates is one square array of shape {gates.shape}, which could be a matrix "
                "or a stack of diagonal gates. To apply a matrix H to wires 0 and 1 in turn, write "
                "[H, H], [0, 1]; to both at once, [H], [(0, 1)]; for diagonal gates, list(gates)."
            )
        if len(given) != len(lists):
            raise ValueError(
                f"{op}: wires must have an entry for each of the {len(given)} gates, "
                f"got {len(lists)}. For a single gate, write [gate], [wires]."
            )
        self.gates: list[Listed] = []
        if is_stack:
            self.arrays.append(whole(numeric(op, "gates", gates)))
        for i, own in enumerate(lists):
            if is_stack:
                gate = self._matrix(f"gates[{i}]", gates.shape[1:], self._wires(i, own))
                self.gates.append(Listed(gate._replace(start=i * gate.size), 0))
            else:
                chosen = (
                    () if own is None and isinstance(given[i], Rotations) else self._wires(i, own)
                )
                self.gates += self._records(f"gates[{i}]", given[i], chosen)
        if self._hosted:
            number = len(self.arrays)
            entries = np.concatenate([x.ravel() for x, *_ in self._hosted.values()], dtype=dtype)
            self.arrays.append(jnp.asarray(entries))
            self.gates = [x._replace(array=number) if x.array == _HOSTED else x for x in self.gates]

    def _as_list(self, name: str, values: Any) -> list[Any]:
        check_ordered(self._op, name, values)
        if not np.iterable(values):
            raise TypeError(
                f"{self._op}: {name} must be a list with an entry for each gate, got {values!r}"
            )
        return list(values)

    def _wires(self, position: int, wires: Any) -> tuple[int, ...]:
        if wires is None:
            raise TypeError(
                f"{self._op}: wires[{position}] is None, which only a bare Rotations takes. List "
                "the gate's wires; for a controlled Rotations, its controls."
            )
        return wire_list(self._op, f"wires[{position}]", wires, self._qubits)

    def _number(self, name: str, value: Any) -> int:
        _, number = self._numbers.setdefault(id(value), (value, len(self.arrays)))
        if number == len(self.arrays):
            if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
                value = value.astype(float)  # JAX would wrap 64-bit integers round
            self.arrays.append(numeric(self._op, name, value))
        return number

    def _records(self, name: str, gate: Any, wires: tuple[int, ...]) -> Iterator[Listed]:
        if isinstance(gate, Controlled):
            yield from self._controlled(name, gate, wires)
        elif isinstance(gate, Rotations):
            yield from self._rotations(name, gate, wires)
        elif isinstance(gate, Phase):
            yield self._phase(name, gate, wires)
        elif _is_small_numpy(gate):
            yield Listed(self._host(gate, self._matrix(name, gate.shape, wires)), _HOSTED)
        else:
            number = self._number(name, gate)
            yield Listed(self._matrix(name, self.arrays[number].shape, wires), number)

    def _host(self, gate: np.ndarray, record: Gate) -> Gate:
        if id(gate) not in self._hosted:
            self._hosted[id(gate)] = gate, self._hosted_size, _is_unitary(gate, record)
            self._hosted_size += gate.size
        _, start, is_unitary = self._hosted[id(gate)]
        return record._replace(start=start, is_unitary=is_unitary)

    def _matrix(self, name: str, shape: tuple[int, ...], wires: tuple[int, ...]) -> Gate:
        side = 1 << len(wires)
        if shape not in ((side,), (side, side), (2,) * 2 * len(wires)):
            raise ValueError(
                f"{self._op}: {name} acts on the wires {wires}, so it must have the shape "
                f"{side, side} or {(2,) * 2 * len(wires)}, or {(side,)} if it is diagonal; "
                f"got {shape}"
            )
        return Gate(Kind.DIAGONAL if shape == (side,) or not wires else Kind.DENSE, wires)

    def _controlled(self, name: str, gate: Controlled, wires: tuple[int, ...]) -> Iterator[Listed]:
        if len(wires) < len(gate.values):
            raise ValueError(
                f"{self._op}: {name} has {len(gate.values)} controls, so its wires must start with "
                f"as many; got {wires}"
            )
        controls = tuple(zip(wires, gate.values, strict=False))
        for inner in self._records(f"{name}.gate", gate.gate, wires[len(controls) :]):
            if shared := set(inner.gate.wires) & set(wires[: len(controls)]):
                raise ValueError(f"{self._op}: {name} acts on its own control, wire {min(shared)}")
            yield inner._replace(gate=inner.gate._replace(controls=controls + inner.gate.controls))

    def _rotations(self, name: str, gate: Rotations, wires: tuple[int, ...]) -> Iterator[Listed]:
        if wires:
            raise ValueError(
                f"{self._op}: {name} is a Rotations, whose terms name their wires. Its own wires "
                f"must be None, or only its controls; got {wires}"
            )
        angles = number_for_each(self._op, f"{name}.angles", gate.angles, len(gate.paulis))
        number = self._number(name, angles)
        for i, term in enumerate(gate.paulis):
            record = read_term(self._op, f"{name}.paulis[{i}]", term, self._qubits)
            yield Listed(record._replace(start=i, is_unitary=angles.dtype.kind != "c"), number)

    def _phase(self, name: str, gate: Phase, wires: tuple[int, ...]) -> Listed:
        numbers = self._number(f"{name}.angle", gate.angle), self._number(f"{name}.cost", gate.cost)
        angle, cost = (self.arrays[number] for number in numbers)
        if cost.dtype.kind == "c":
            raise TypeError(f"{self._op}: {name}.cost must be real, got {cost.dtype}")
        if angle.shape:
            raise ValueError(f"{self._op}: {name}.angle must be a scalar, got shape {angle.shape}")
        if cost.shape not in ((1 << len(wires),), (2,) * len(wires)):
            raise ValueError(
                f"{self._op}: {name} acts on {len(wires)} wires, so its cost must have the shape "
                f"{(1 << len(wires),)} or (2,) * {len(wires)}; got {cost.shape}"
            )
        if len(wires) > MOST_WIRES:
            return Listed(Gate(Kind.PHASE, wires), *numbers)
        # As a diagonal it can be fused or merged.
        if id(gate) not in self._numbers:
            self._numbers[id(gate)] = gate, len(self.arrays)
            exponent = angle.astype(self._dtype) * cost.astype(self._dtype)
            self.arrays.append(jnp.exp(-1j * exponent))
        record = Gate(Kind.DIAGONAL, wires, is_unitary=angle.dtype.kind != "c")
        return Listed(record, self._numbers[id(gate)][1])
