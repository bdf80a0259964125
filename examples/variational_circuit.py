"""QAOA for the largest cut of a ring: a plain jax.numpy simulator, and one `tj.accelerate`.

The gradient is checked against the closed form for one layer, and the optimum of p layers against
(2p + 1) / (2p + 2). For a GPU: --qubits 28 --layers 2.
"""

import argparse
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from tqdm import tqdm

import tenferro_jax as tj

IS_CUT = np.array([[0, 1], [1, 0]], np.float32)  # by the bits of an edge; also Pauli's X


def apply(gate: jax.Array, state: jax.Array, *qubits: int) -> jax.Array:
    count = len(qubits)
    gate, inputs = gate.reshape((2,) * 2 * count), range(count, 2 * count)
    moved = jnp.tensordot(gate, state, (tuple(inputs), qubits), precision="highest")
    return jnp.moveaxis(moved, tuple(range(count)), qubits)


def share_of_edges_cut(qubits: int, angles: jax.Array) -> jax.Array:
    state = jnp.full((2,) * qubits, 2 ** (-qubits / 2), jnp.complex64)
    for gamma, beta in angles:
        phase = jnp.diag(jnp.exp(-1j * gamma * IS_CUT.ravel()))
        mixer = jnp.cos(beta) * jnp.eye(2, dtype=beta.dtype) - 1j * jnp.sin(beta) * IS_CUT
        for qubit in range(qubits):
            state = apply(phase, state, qubit, (qubit + 1) % qubits)
        for qubit in range(qubits):
            state = apply(mixer, state, qubit)
    # All the edges of a ring are alike, so the first will do.
    return jnp.sum(jnp.sum(jnp.abs(state.reshape(2, 2, -1)) ** 2, -1) * IS_CUT)


def exact_gradient(gamma: float, beta: float) -> list[float]:
    """One layer cuts 1/2 + sin(2 gamma) sin(4 beta) / 4 of the edges."""
    return [np.cos(2 * gamma) * np.sin(4 * beta) / 2, np.sin(2 * gamma) * np.cos(4 * beta)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, default=16)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--explain", action="store_true", help="list what was rewritten")
    options = parser.parse_args(argv)
    layers = options.layers
    if layers < 1 or not 2 * layers + 2 <= options.qubits <= 40:
        parser.error("--layers must be 1 or more, and --qubits from 2 * layers + 2 to 40")

    circuit = tj.accelerate(partial(share_of_edges_cut, options.qubits))
    value_and_gradient = jax.jit(jax.value_and_grad(circuit))
    angles = np.zeros((layers, 2), np.float32)  # a layer with no angles does nothing
    angles[0] = 0.5, 0.2
    if options.explain:
        print(tj.explain(value_and_gradient, angles))
    gradient, expected = np.asarray(value_and_gradient(angles)[1][0]), exact_gradient(*angles[0])
    print(
        f"gradient  {gradient[0]:.5f} {gradient[1]:.5f}   exact {expected[0]:.5f} {expected[1]:.5f}"
    )

    with tqdm(unit="gradient", delay=3) as progress:

        def negated(flat: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = value_and_gradient(flat.reshape(layers, 2).astype(np.float32))
            progress.update()
            return -float(value), -np.asarray(slope, float).ravel()

        ramp = (np.arange(layers) + 0.5) / layers
        start = np.stack([ramp, 0.6 * (1 - ramp)], 1).ravel()
        best = -minimize(negated, start, jac=True, method="BFGS", options={"gtol": 1e-3}).fun
    optimum = (2 * layers + 1) / (2 * layers + 2)
    print(f"optimum   {best:.5f}           exact {optimum:.5f}")
    if not np.allclose([*gradient, best], [*expected, optimum], rtol=0, atol=2e-4):
        sys.exit("DISAGREES")
    print("agrees")


if __name__ == "__main__":
    main()
