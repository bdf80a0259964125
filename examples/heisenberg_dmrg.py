"""The ground state of the open spin-1/2 Heisenberg chain, by two-site DMRG.

The energy is checked against exact diagonalisation up to 16 sites, and beyond that against the
Bethe ansatz. For a GPU: --sites 100 --bond 1024.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from tqdm import tqdm

import tenferro_jax as tj

LANCZOS_STEPS = 10
RAISE, SPIN_Z = np.array([[0.0, 1], [0, 0]]), np.diag([0.5, -0.5])
BOND_TERMS = [(RAISE / 2, RAISE.T), (RAISE.T / 2, RAISE), (SPIN_Z, SPIN_Z)]


def heisenberg_mpo() -> np.ndarray:
    """Its axes are left, right, bra and ket. A chain begins in state 0 and ends in state 4."""
    mpo = np.zeros((5, 5, 2, 2))
    mpo[0, 0] = mpo[4, 4] = np.eye(2)
    for state, (first, second) in enumerate(BOND_TERMS, 1):
        mpo[0, state], mpo[state, 4] = first, second
    return mpo


def lowest_state(
    left: jax.Array, mpo: jax.Array, right: jax.Array, guess: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Lanczos on the effective Hamiltonian of two sites."""

    def hamiltonian(pair: jax.Array) -> jax.Array:
        return tj.einsum("Axa,astb,xySs,yzTt,Bzb->ASTB", left, pair, mpo, mpo, right)

    return tj.krylov.eigsh(hamiltonian, guess, steps=LANCZOS_STEPS)[:2]


def grown(left: jax.Array, site: jax.Array, mpo: jax.Array) -> jax.Array:
    return tj.einsum("Axa,asb,xySs,ASB->Byb", left, site, mpo, site)


@jax.jit
def update(
    left: jax.Array, first: jax.Array, second: jax.Array, right: jax.Array, mpo: jax.Array
) -> tuple[jax.Array, ...]:
    """Optimises two sites, and moves the centre from the first to the second."""
    energy, pair = lowest_state(left, mpo, right, tj.tensordot(first, second, 1))
    first, _, second, *_ = tj.split("astb->ask,ktb", pair, max_rank=len(second), absorb="right")
    return energy, first, second, grown(left, first, mpo)


def dmrg(sites: int, bond: int, sweeps: int) -> float:
    """Every sweep goes to the right, and the chain is then turned round."""
    rng, mpo = np.random.default_rng(0), heisenberg_mpo()
    bonds = [min(bond, 2**i, 2 ** (sites - i)) for i in range(sites + 1)]
    # environments[i] holds all that is on one side of bond i: the left, once the sweep has passed.
    environments = [jnp.eye(5)[0].reshape(1, 5, 1)] * sites + [jnp.eye(5)[4].reshape(1, 5, 1)]
    state = []
    for i in range(sites):
        isometry = np.linalg.qr(rng.standard_normal((2 * bonds[i], bonds[i + 1])))[0]
        state.append(jnp.asarray(isometry.reshape(bonds[i], 2, bonds[i + 1])))
    grow = jax.jit(grown)
    for i in range(sites - 2):
        environments[i + 1] = grow(environments[i], state[i], mpo)

    with tqdm(total=sweeps * (sites - 1), unit="site", delay=3) as progress:
        for _ in range(sweeps):
            state = [tj.transpose(site) for site in reversed(state)]
            environments, mpo = environments[::-1], mpo.swapaxes(0, 1)
            for i in range(sites - 1):
                energy, state[i], state[i + 1], environments[i + 1] = update(
                    environments[i], state[i], state[i + 1], environments[i + 2], mpo
                )
                progress.set_postfix(energy=f"{energy:.10f}", refresh=False)
                progress.update()
    return float(energy)


def diagonalised_energy(sites: int) -> float:
    sparse, bond = scipy.sparse, sum(np.kron(*term) for term in BOND_TERMS)
    hamiltonian = sum(
        sparse.kron(
            sparse.kron(sparse.eye(2**i), bond, "csr"), sparse.eye(2 ** (sites - i - 2)), "csr"
        )
        for i in range(sites - 1)
    )
    return sparse.linalg.eigsh(hamiltonian, k=1, which="SA")[0][0]


def bethe_energy(sites: int) -> float:
    numbers, roots = np.arange(1, sites // 2 + 1), np.zeros(sites // 2)
    for _ in range(2000):
        phases = np.arctan(roots[:, None] - roots) + np.arctan(roots[:, None] + roots)
        roots = np.tan((np.pi * numbers + phases.sum(1)) / (2 * sites + 1)) / 2
    return (sites - 1) / 4 - np.sum(2 / (4 * roots**2 + 1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--bond", type=int, default=16, help="the largest bond dimension")
    parser.add_argument("--sweeps", type=int, default=6)
    options = parser.parse_args(argv)
    if options.sites < 2 or options.bond < 1 or options.sweeps < 1:
        parser.error("--sites must be 2 or more, and --bond and --sweeps 1 or more")
    jax.config.update("jax_enable_x64", True)

    energy = dmrg(options.sites, options.bond, options.sweeps)
    exact = (diagonalised_energy if options.sites <= 16 else bethe_energy)(options.sites)
    print(f"DMRG   {energy:.10f}\nexact  {exact:.10f}")
    if not np.isclose(energy, exact, rtol=1e-6, atol=0):
        sys.exit("DISAGREES: raise --bond or --sweeps")
    print("agrees")


if __name__ == "__main__":
    main()
