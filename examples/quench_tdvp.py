"""A Neel state decays in the XXZ chain, by two-site TDVP that conserves the spin.

Each site's spin is checked against the exact evolution of the whole state. A charge is twice the
spin along z. For a larger run: --sites 20 --time 3 --bond 256.
"""

import argparse
import sys
from functools import partial, reduce

import jax
import numpy as np
import scipy
from tqdm import trange

from tenferro_jax import krylov, sparse
from tenferro_jax.sparse import BlockTensor, Leg

TIME_STEP, ANISOTROPY, MOST_SITES = 0.05, 0.5, 24
UP, Z = np.array([[0.0, 0], [1, 0]]), np.diag([-0.5, 0.5])
BOND_TERMS = [(UP.T / 2, UP), (ANISOTROPY * Z, Z), (UP / 2, UP.T)]

SPIN = Leg({-1: 1, 1: 1})
# The operator's bond: a lowered spin; nothing yet, an S^z, a finished term; and a raised spin.
WAITING = Leg({-2: 1, 0: 3, 2: 1})
NOTHING, FINISHED = 1, 3

in_turn = partial(sparse.einsum, optimize=False)


def site_operator() -> BlockTensor:
    """Its axes are left, right, bra and ket."""
    dense = np.zeros((5, 5, 2, 2), complex)
    dense[NOTHING, NOTHING] = dense[FINISHED, FINISHED] = np.eye(2)
    dense[NOTHING, ::2], dense[::2, FINISHED] = zip(*BOND_TERMS, strict=True)
    legs = [WAITING, WAITING.conj(), SPIN, SPIN.conj()]
    return BlockTensor.from_dense(dense, sparse.structure(legs))


def edge(bond: Leg, waiting: Leg, state: int) -> BlockTensor:
    """The environment of no sites, with axes bra, operator and ket."""
    structure = sparse.structure([bond, waiting, bond.conj()])
    return BlockTensor.from_dense(np.eye(5, dtype=complex)[None, state, :, None], structure)


class Chain:
    """Every sweep goes to the right, and the chain is then turned round."""

    def __init__(self, sites: int) -> None:
        bonds = [Leg({i % 2: 1}) for i in range(sites + 1)]
        legs = [[bonds[i], SPIN, bonds[i + 1].conj()] for i in range(sites)]
        self.state = [BlockTensor(np.ones(1, complex), sparse.structure(x)) for x in legs]
        self.operator = site_operator()
        # environments[i] holds all that is on one side of bond i: the left, once it is passed.
        self.environments = [edge(bonds[0], WAITING.conj(), NOTHING)] * sites
        self.environments.append(edge(bonds[-1].conj(), WAITING, FINISHED))
        for i in range(sites - 1):
            self._pass(i)
        self._turn()

    def _pass(self, i: int) -> None:
        tensors = self.environments[i], self.state[i], self.operator, self.state[i].conj()
        self.environments[i + 1] = in_turn("Axa,asb,xySs,ASB->Byb", *tensors)

    def _turn(self) -> None:
        self.state = [site.T for site in reversed(self.state)]
        self.environments.reverse()
        self.operator = self.operator.transpose(1, 0, 2, 3)

    def sweep(self, time: float, bond: int) -> None:
        """Each pair of sites goes forward in time, and the site that the next pair shares back."""
        state, environments, w = self.state, self.environments, self.operator
        for i in range(len(state) - 1):

            def on_two(x: BlockTensor, i: int = i) -> BlockTensor:
                tensors = environments[i], x, w, w, environments[i + 2]
                return in_turn("Axa,astb,xySs,yzTt,Bzb->ASTB", *tensors)

            def on_one(x: BlockTensor, i: int = i + 1) -> BlockTensor:
                return in_turn("Axa,asb,xySs,Byb->ASB", environments[i], x, w, environments[i + 1])

            pair = sparse.tensordot(state[i], state[i + 1], 1)
            pair, _ = krylov.expm_multiply(on_two, pair, -1j * time, tol=1e-10)
            state[i], _, state[i + 1], *_ = sparse.split(
                "astb->ask,ktb", pair, max_rank=bond, cutoff=1e-20, absorb="right", normalize=True
            )
            self._pass(i)
            if i + 2 < len(state):
                state[i + 1], _ = krylov.expm_multiply(on_one, state[i + 1], 1j * time, tol=1e-10)
        self._turn()

    def spins(self) -> list[float]:
        """From the end that holds the state's weights."""
        spin_z = BlockTensor.from_dense(Z, sparse.structure([SPIN, SPIN.conj()]))
        found, centre = [], self.state[0]
        for following in [*self.state[1:], None]:
            found.append(float(in_turn("asb,Ss,aSb", centre, spin_z, centre.conj()).real))
            if following is not None:
                rest = sparse.split("asb->ask,kb", centre, method="qr").right
                centre = sparse.tensordot(rest, following, 1)
        return found


def exact_spins(sites: int, time: float) -> list[float]:
    kron, eye = partial(scipy.sparse.kron, format="csr"), scipy.sparse.eye
    term = sum(np.kron(*pair) for pair in BOND_TERMS)
    hamiltonian = sum(
        kron(kron(eye(2**i), term), eye(2 ** (sites - i - 2))) for i in range(sites - 1)
    )
    neel = reduce(np.kron, [np.eye(2)[1 - i % 2] for i in range(sites)])
    weights = abs(scipy.sparse.linalg.expm_multiply(-1j * time * hamiltonian, neel)) ** 2
    return [weights.reshape(2**i, 2, -1).sum(axis=(0, 2)) @ Z.diagonal() for i in range(sites)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=12, help=f"up to {MOST_SITES}")
    parser.add_argument("--time", type=float, default=1, help=f"in steps of {TIME_STEP}")
    parser.add_argument("--bond", type=int, default=64, help="the largest bond dimension")
    options = parser.parse_args(argv)
    if not (2 <= options.sites <= MOST_SITES and options.bond > 0):
        parser.error(f"--sites must be from 2 to {MOST_SITES}, and --bond 1 or more")
    if not TIME_STEP <= options.time < np.inf:
        parser.error(f"--time must be {TIME_STEP} or more")
    jax.config.update("jax_enable_x64", True)

    chain, steps = Chain(options.sites), round(options.time / TIME_STEP)
    for _ in trange(2 * steps, unit="sweep", delay=1):
        chain.sweep(TIME_STEP / 2, options.bond)
    found, exact = chain.spins()[::-1], exact_spins(options.sites, steps * TIME_STEP)
    for name, row in ("TDVP ", found), ("exact", exact):
        print(name, *(f"{spin:+.6f}" for spin in row))
    if not np.allclose(found, exact, rtol=0, atol=1e-5):
        sys.exit("DISAGREES: raise --bond")
    print("agrees")


if __name__ == "__main__":
    main()
