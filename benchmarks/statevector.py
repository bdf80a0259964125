"""State vectors: gradients that undo their gates, gates, Pauli sums, samples and algorithms."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import chisquare

import tenferro_jax as tj
from benchmarks.cases import circuits
from benchmarks.cases.circuits import compiled, random_state, timed
from benchmarks.harness import timing
from benchmarks.harness.bars import Bar, Row, first_run, print_rows, relative_error, typical_seconds
from benchmarks.peers.statevector import gate_by_gate, xor_loop
from examples.contract_network import first_line
from tenferro_jax._ops.network.paths import path_in_order
from tenferro_jax.statevector import apply_gates, expectation, probabilities, sample

Generator = np.random.Generator

_MOST_UNROLLED_TERMS = 100  # TensorCircuit-NG compiles each term apart


def _by_tensorcircuit(name: str, *operands: Any, **static: Any) -> dict[str, float]:
    """Its time for one of its functions, if it is installed and the card has the memory."""
    if not find_spec("tensorcircuit"):
        return {}
    function = getattr(import_module("benchmarks.peers.tensorcircuit_ng"), name)
    try:
        return {"TensorCircuit-NG": timed(partial(function, **static), *operands)[0]}
    except jax.errors.JaxRuntimeError as error:
        print(f"TensorCircuit-NG fails: {first_line(error):.200}", file=sys.stderr)
        return {}


def _heisenberg(qubits: int) -> list[str]:
    return [f"{pauli}{i} {pauli}{i + 1}" for i in range(qubits - 1) for pauli in "XYZ"]


def _energy(angles: jax.Array, unitary: bool = True) -> jax.Array:
    """Each layer has RY and RZ on every qubit, and then CZ on every pair of neighbours."""
    layers, qubits, _ = angles.shape
    cos, sin = jnp.cos(angles[..., 0] / 2), jnp.sin(angles[..., 0] / 2)
    ry = jnp.stack([cos, -sin, sin, cos], -1).reshape(layers, qubits, 2, 2)
    rz = jnp.exp(0.5j * jnp.stack([-angles[..., 1], angles[..., 1]], -1))
    pairs = [(i, i + 1) for first in (0, 1) for i in range(first, qubits - 1, 2)]
    cz = [np.array([1, 1, 1, -1])] * len(pairs)
    gates = [gate for y, z in zip(ry, rz, strict=True) for gate in (*y, *z, *cz)]
    wires: list[Any] = [*range(qubits), *range(qubits), *pairs] * layers
    zeros = jnp.zeros(2**qubits, rz.dtype).at[0].set(1)
    return expectation(apply_gates(zeros, gates, wires, unitary=unitary), _heisenberg(qubits)).sum()


def gradient(rng: Generator, fewer: int) -> Iterator[Row]:
    qubits = 30 - fewer
    for layers in 20, 40:
        angles = jnp.asarray(rng.uniform(-3, 3, (layers, qubits, 2)), np.float32)
        forward, value = timed(_energy, angles)
        both = compiled(jax.value_and_grad(_energy), angles)
        error = relative_error(both(angles)[0], value)
        seconds = typical_seconds(partial(both, angles))
        states = both.memory_analysis().temp_size_in_bytes / (8 << qubits)
        bars = [Bar("states", states, 4, False), Bar("x forward", seconds / forward, 4, False)]
        case = f"{layers} layers, {qubits} qubits"
        yield Row(case, "gradient", seconds, {"forward": forward}, [error], error < 1e-4, (), bars)


def agreement(rng: Generator, fewer: int) -> Iterator[Row]:
    for dtype, bound in ("float32", 1e-4), ("float64", 1e-11):
        angles = jnp.asarray(rng.uniform(-3, 3, (4, 10, 2)), dtype)
        seconds, undone = timed(jax.grad(_energy), angles)
        peer, stored = timed(jax.grad(partial(_energy, unitary=False)), angles)
        bar = Bar("difference", relative_error(undone, stored), bound, False)
        case = f"4 layers, 10 qubits, {dtype}"
        yield Row(case, "gradient", seconds, {"stored": peer}, [bar.value], bar.is_met, (), [bar])


def _random_gates(rng: Generator, qubits: int, count: int) -> tuple[np.ndarray, list[Any]]:
    """Layers of random unitaries, each on a fresh pairing of the qubits."""
    layers = [rng.permutation(qubits)[: qubits // 2 * 2] for _ in range(count // (qubits // 2) + 1)]
    gates = np.linalg.qr(rng.standard_normal((count, 4, 8)).view(complex)).Q
    return gates, np.reshape(layers, (-1, 2))[:count].tolist()


def rounding(rng: Generator, fewer: int) -> Iterator[Row]:
    """The errors of complex64's final state and of its gradient, against complex128's."""

    def both(wires: Any, state: jax.Array, gates: jax.Array, cotangent: jax.Array) -> Any:
        final, pull_back = jax.vjp(lambda x: apply_gates(state, x, wires, unitary=True), gates)
        return final, *pull_back(cotangent)

    for count in 10, 100, 1000, 10_000:
        gates, wires = _random_gates(rng, 12, count)
        single = random_state(rng, 12), jnp.asarray(gates, np.complex64), random_state(rng, 12)
        seconds, results = timed(partial(both, wires), *single)
        exact = jax.jit(partial(both, wires))(*(x.astype(complex) for x in single))
        errors = list(map(relative_error, results, exact))
        yield Row(f"{count} gates, 12 qubits", "gradient", seconds, {}, errors, max(errors) < 1e-4)


def forward(rng: Generator, fewer: int) -> Iterator[Row]:
    qubits = 28 - fewer
    gates, wires = _random_gates(rng, qubits, 135)

    def by_einsum(state: jax.Array, gates: jax.Array) -> jax.Array:
        labels = list(range(qubits))
        operands: list[Any] = [state.reshape((2,) * qubits), list(labels)]
        for i, (gate, (a, b)) in enumerate(zip(gates, wires, strict=True)):
            outputs = qubits + 2 * i, qubits + 2 * i + 1
            operands += [gate.reshape(2, 2, 2, 2), [*outputs, labels[a], labels[b]]]
            labels[a], labels[b] = outputs
        in_order = path_in_order(1 + len(wires))
        return tj.einsum(*operands, labels, optimize=in_order).ravel()

    operands = random_state(rng, qubits), jnp.asarray(gates, np.complex64)
    seconds, result = timed(partial(apply_gates, wires=wires), *operands)
    plain, expected = timed(partial(gate_by_gate, wires=wires), *operands)
    peers = {"einsum": timed(by_einsum, *operands)[0], "plain JAX": plain}
    peers |= _by_tensorcircuit("apply_gates", *operands, wires=wires)
    error = relative_error(result, expected)
    bars = [Bar("x einsum", peers["einsum"] / seconds, 1.3)]
    yield Row(
        f"135 gates, {qubits} qubits", "gates", seconds, peers, [error], error < 1e-5, (), bars
    )


def _random_terms(rng: Generator, qubits: int, count: int) -> list[str]:
    letters = rng.choice(list("IXYZ"), (count, qubits))
    return [" ".join(f"{x}{wire}" for wire, x in enumerate(row) if x != "I") for row in letters]


def _pauli_row(rng: Generator, name: str, qubits: int, terms: Sequence[str]) -> Row:
    state, weights = random_state(rng, qubits), jnp.asarray(rng.normal(size=len(terms)), np.float32)

    def ours(state: jax.Array, weights: jax.Array) -> jax.Array:
        return expectation(state, terms, weights)

    tj.cuda.clear_cache(disk=True)
    compiling, _ = first_run(lambda: compiled(ours, state, weights))
    seconds, value = timed(ours, state, weights)
    loop, expected = timed(lambda x, c: xor_loop(x, terms, c), state, weights)
    # A random state's terms nearly vanish, so this is relative to their typical size.
    error = float(abs(value - expected) / jnp.linalg.norm(weights)) * 2 ** (qubits / 2)
    bars = [Bar("x loop", loop / seconds, 5), Bar("compile s", compiling, 2, False)]
    case, peers = f"{name}, {qubits} qubits", {"XOR loop": loop}
    if len(terms) <= _MOST_UNROLLED_TERMS:
        peers |= _by_tensorcircuit("expectation", state, weights, terms=terms)
    return Row(case, "expectation", seconds, peers, [error], error < 1e-4, (), bars)


def paulis(rng: Generator, fewer: int) -> Iterator[Row]:
    yield _pauli_row(rng, "Heisenberg chain", 28 - fewer, _heisenberg(28 - fewer))
    yield _pauli_row(rng, "1,000 random terms", 24 - fewer, _random_terms(rng, 24 - fewer, 1000))


def samples(rng: Generator, fewer: int) -> Iterator[Row]:
    qubits, shots = 30 - fewer, 10**6
    state = random_state(rng, qubits)
    skewed = apply_gates(state, [rng.random(4), rng.random(2)], [(0, -1), 1])
    seconds, bits = timed(partial(sample, shots=shots), jax.random.key(0), skewed)
    copy = timed(jnp.copy, state)[0]
    seen = np.bincount(np.asarray(bits)[:, [0, 1, -1]] @ [4, 2, 1], minlength=8)
    expected = shots * np.asarray(probabilities(skewed, [0, 1, -1]), float)
    fit = Bar("chi-squared p", chisquare(seen, expected, sum_check=False).pvalue, 1e-3)
    bars = [Bar("x copy", seconds / copy, 5, False), fit]
    case = f"{shots:,} shots, {qubits} qubits"
    yield Row(case, "sample", seconds, {"copy": copy}, [], fit.is_met, (), bars)


GROUPS = {
    fn.__name__: fn
    for fn in (gradient, agreement, rounding, forward, paulis, samples, *circuits.GROUPS)
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.statevector", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fewer", type=int, default=0, help="qubits to take off each large case")
    parser.add_argument("--cpu", action="store_true", help="run without a GPU")
    arguments = parser.parse_args(argv)
    device = jax.devices("cpu")[0] if arguments.cpu else timing.gpu()
    rng = np.random.default_rng(arguments.seed)
    print_rows((row for x in arguments.only for row in GROUPS[x](rng, arguments.fewer)), device)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # which is emptied to time a cold compile
        os.environ["TENFERRO_CACHE_DIR"] = cache
        main()
