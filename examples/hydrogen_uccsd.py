"""The energy of a chain of hydrogen atoms by UCCSD, checked against exact diagonalisation.

It computes the integrals in a minimal basis, maps the electrons to qubits by Jordan and Wigner's
transformation, and runs each excitation as Pauli rotations. It works in bohr and hartree.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, product

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.special import hyp1f1

from tenferro_jax.statevector import Rotations, apply_gates, expectation

SLATER_EXPONENT = 1.24  # the usual one for hydrogen in a molecule
TOLERANCE = 1.6e-3  # chemical accuracy

Ladders = tuple[Sequence[int], Sequence[int]]  # the spin orbitals created, and then those emptied


def basis_function() -> tuple[np.ndarray, np.ndarray]:
    """STO-3G: the exponents and weights of the three Gaussians that best fit a Slater orbital."""
    r = np.linspace(0, 15, 3000)
    slater = r * np.exp(-SLATER_EXPONENT * r)

    def fit(logarithms: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.linalg.lstsq(r[:, None] * np.exp(-np.outer(r**2, np.exp(logarithms))), slater)[:2]

    best = minimize(lambda x: fit(x)[1].sum(), [-2, 0, 1], method="Nelder-Mead").x
    return np.exp(best), fit(best)[0]


def integrals(places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The overlaps, the one-electron terms and the repulsions (ij|kl), for atoms on a line."""
    exponents, weights = basis_function()
    a, x = np.tile(exponents, len(places)), np.repeat(places, len(exponents))
    p, squares = np.add.outer(a, a), np.subtract.outer(x, x) ** 2
    reduced, centres = np.outer(a, a) / p, np.add.outer(a * x, a * x) / p
    overlap = (np.pi / p) ** 1.5 * np.exp(-reduced * squares)

    def coulomb(exponent: np.ndarray, distance: np.ndarray) -> np.ndarray:
        return 2 * np.sqrt(exponent / np.pi) * hyp1f1(0.5, 1.5, -exponent * distance**2)

    core = reduced * (3 - 2 * reduced * squares) - sum(coulomb(p, centres - z) for z in places)
    between = coulomb(1 / np.add.outer(1 / p, 1 / p), np.subtract.outer(centres, centres))
    contraction = np.kron(np.eye(len(places)), weights[:, None])
    tensors = overlap, overlap * core, np.multiply.outer(overlap, overlap) * between
    overlap, core, repulsion = (in_basis(tensor, contraction) for tensor in tensors)
    return overlap, core, repulsion


def in_basis(tensor: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return reduce(lambda x, _: np.tensordot(x, columns, (0, 0)), range(tensor.ndim), tensor)


def hamiltonian(places: np.ndarray) -> Iterator[tuple[float, Ladders]]:
    """Its terms in Hartree-Fock orbitals. Spin orbital `2 * i + spin` is that wire."""
    overlap, core, repulsion = integrals(places)
    fock = core
    for _ in range(50):
        orbitals = eigh(fock, overlap)[1]
        density = orbitals[:, : len(places) // 2] @ orbitals[:, : len(places) // 2].T
        fock = core + np.tensordot(2 * repulsion - repulsion.swapaxes(1, 2), density)
    yield sum(1 / (b - a) for a, b in combinations(places, 2)), ((), ())
    for (i, j), value in np.ndenumerate(in_basis(core, orbitals)):
        yield from ((value, ([2 * i + s], [2 * j + s])) for s in (0, 1))
    for (i, j, k, m), value in np.ndenumerate(in_basis(repulsion, orbitals)):
        for s, t in product((0, 1), repeat=2):
            yield value / 2, ([2 * i + s, 2 * k + t], [2 * m + t, 2 * j + s])


def as_paulis(terms: Sequence[tuple[complex, Ladders]], qubits: int) -> dict[str, float]:
    """Of a Hermitian sum. A pair of masks stands for the product of those Xs and then those Zs."""
    total: dict[tuple[int, int], complex] = defaultdict(complex)
    for value, (created, emptied) in terms:
        parts = [(0, 0, value)]
        for wire, sign in [*((x, 1) for x in created), *((x, -1) for x in emptied)]:
            bit = 1 << wire
            parts = [
                (xs ^ bit, zs ^ own, c * half * (-1 if zs & bit else 1))
                for xs, zs, c in parts
                for own, half in ((bit - 1, 0.5), (2 * bit - 1, sign / 2))
            ]
        for xs, zs, c in parts:
            total[xs, zs] += c * (-1j) ** (xs & zs).bit_count()

    def text(xs: int, zs: int) -> str:
        return " ".join(f"{'IXZY'[(xs >> x & 1) + 2 * (zs >> x & 1)]}{x}" for x in range(qubits))

    return {text(*masks): c.real for masks, c in total.items() if abs(c) > 1e-10}


def excitations(electrons: int, qubits: int) -> Iterator[Ladders]:
    """The singles and doubles that keep the spin."""
    for rank in 1, 2:
        full, empty = (
            combinations(range(electrons), rank),
            combinations(range(electrons, qubits), rank),
        )
        for emptied, created in product(full, empty):
            if sum(x % 2 for x in emptied) == sum(x % 2 for x in created):
                yield created, emptied


def uccsd_energy(terms: Sequence[tuple[float, Ladders]], electrons: int) -> float:
    qubits = 2 * electrons
    observable = as_paulis(terms, qubits)
    # exp(t (T - T^H)) is exp(-i t G), and the terms of G = i (T - T^H) commute.
    generators = [
        as_paulis([(1j, (a, b)), (-1j, (b[::-1], a[::-1]))], qubits)
        for a, b in excitations(electrons, qubits)
    ]
    paulis = [term for generator in generators for term in generator]
    weights = np.array([c for generator in generators for c in generator.values()])
    owners = np.repeat(np.arange(len(generators)), list(map(len, generators)))

    def energy(amplitudes: jax.Array) -> jax.Array:
        hartree_fock = jnp.zeros(2**qubits, complex).at[2**qubits - 2**electrons].set(1)
        rotations = Rotations(paulis, 2 * weights * amplitudes[owners])
        state = apply_gates(hartree_fock, [rotations], [None], unitary=True)
        return expectation(state, list(observable), list(observable.values()))

    with jax.enable_x64(True):
        objective = jax.jit(jax.value_and_grad(energy))
        return float(minimize(objective, np.zeros(len(generators)), jac=True, method="BFGS").fun)


def exact_energy(terms: Sequence[tuple[float, Ladders]], electrons: int) -> float:
    """With sparse matrices for the ladder operators, and no Pauli terms."""
    qubits = 2 * electrons
    index = np.arange(2**qubits)
    lowering = [
        sparse.diags_array(
            (-1.0) ** np.bitwise_count(index % 2**x) * (index >> x & 1), format="csr"
        )[index ^ 2**x]
        for x in range(qubits)
    ]
    sector = sparse.eye_array(2**qubits, format="csr")[np.bitwise_count(index) == electrons].T

    def emptying(wires: Sequence[int]) -> sparse.csr_array:
        return reduce(lambda kets, wire: lowering[wire] @ kets, wires, sector)

    matrix = sum(value * (emptying(a).T @ emptying(b[::-1])).toarray() for value, (a, b) in terms)
    return float(np.linalg.eigvalsh(matrix)[0])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atoms", type=int, default=4, choices=(2, 4, 6))
    parser.add_argument("--spacing", type=float, default=1.4)
    options = parser.parse_args(argv)
    if not 0.5 <= options.spacing <= 5:
        parser.error("--spacing must be from 0.5 to 5")
    terms = list(hamiltonian(options.spacing * np.arange(options.atoms)))
    found, exact = uccsd_energy(terms, options.atoms), exact_energy(terms, options.atoms)
    print(f"energy  {found:.6f}   exact {exact:.6f}")
    if not exact - 1e-9 <= found <= exact + TOLERANCE:
        sys.exit("DISAGREES: singles and doubles are too few for bonds this long")
    print("agrees")


if __name__ == "__main__":
    main()
