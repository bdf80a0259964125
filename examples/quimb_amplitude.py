"""One amplitude of a quimb circuit, contracted on our kernels through `tj.autoray_backend`.

The gates are random rotations of one particle between neighbouring qubits. quimb treats them as
any gates, but they move free fermions, so the amplitude is also a determinant, at any size.
For a GPU: --qubits 48 --depth 24.
"""

import argparse
import sys
import warnings

import cotengra
import jax
import numpy as np
import quimb.tensor as qtn
from scipy.linalg import block_diag, expm
from tqdm import tqdm

import tenferro_jax as tj

LARGEST_TENSOR = 2**27  # elements; a larger network is sliced


def hopping_circuit(qubits: int, depth: int) -> tuple[qtn.Circuit, np.ndarray]:
    """A brickwork circuit on the state 1010..., and what it does to a single particle."""
    rng = np.random.default_rng(0)
    circuit, particle = qtn.Circuit(qubits), np.eye(qubits, dtype=complex)
    for qubit in range(0, qubits, 2):
        circuit.apply_gate("X", qubit)
    for layer in range(depth):
        for qubit in range(layer % 2, qubits - 1, 2):
            generator = 0.2 * rng.standard_normal((2, 4)).view(complex)
            rotation = expm(generator - generator.conj().T)
            gate = block_diag(1, rotation[::-1, ::-1], np.linalg.det(rotation))
            circuit.apply_gate_raw(gate, (qubit, qubit + 1))
            particle[qubit : qubit + 2] = rotation @ particle[qubit : qubit + 2]
    return circuit, particle


def amplitude(circuit: qtn.Circuit, bits: str) -> complex:
    network = circuit.amplitude_tn(bits, simplify_sequence="", simplify_equalize_norms=False)
    search = cotengra.RandomGreedyOptimizer(max_repeats=32, seed=0, parallel=False)
    tree = network.contraction_tree(search, output_inds=()).subtree_reconfigure(maxiter=64)
    if tree.max_size() > LARGEST_TENSOR:
        tree = tree.slice_and_reconfigure(LARGEST_TENSOR)
    arrays, contract = jax.device_put(network.arrays), jax.jit(tree.contract_core)
    with tj.autoray_backend():
        slices = tqdm(range(tree.nslices), unit="slice", delay=3)
        return sum(complex(contract(tree.slice_arrays(arrays, i))) for i in slices)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, default=16)
    parser.add_argument("--depth", type=int, default=6)
    options = parser.parse_args(argv)
    if options.qubits < 2 or options.depth < 1:
        parser.error("--qubits must be 2 or more, and --depth 1 or more")
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", module="cotengra")  # about its optional packages

    circuit, particle = hopping_circuit(options.qubits, options.depth)
    found = amplitude(circuit, ("10" * options.qubits)[: options.qubits])
    exact = np.linalg.det(particle[::2, ::2])
    print(f"quimb        {found:.10g}\ndeterminant  {exact:.10g}")
    if not np.isclose(found, exact, rtol=1e-8, atol=0):
        sys.exit("DISAGREES")
    print("agrees")


if __name__ == "__main__":
    main()
