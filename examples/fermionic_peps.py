"""The norm of a fermionic PEPS and its gradient, jitted, with both spins' numbers conserved.

The tensors are Gaussian: each scatters the fermions of its dual legs into its plain ones. So the
norm is a determinant, which checks it and its slope. Rows and columns run in alternate directions,
which makes loops. Electrons and holes sit on alternate sites.
"""

import argparse
import sys
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from tqdm import trange

from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg

# A charge counts the fermions of each spin.
LEG = Leg(dict.fromkeys(product((0, 1), repeat=2), 1), symmetry=("U1", "U1"), fermionic=True)
STEP = 1e-5


class Site(NamedTuple):
    """The labels of its legs. The physical leg's is the site's own number."""

    plain: list[int]
    dual: list[int]


def lattice(rows: int, columns: int) -> list[Site]:
    sites, label = [Site([], []) for _ in range(rows * columns)], rows * columns
    for i, (row, column) in enumerate(product(range(rows), range(columns))):
        sites[i][(row + column) % 2].append(i)
        right, below = (i + 1, row, column + 1 < columns), (i + columns, column + 1, row + 1 < rows)
        for j, direction, exists in right, below:
            if exists:
                sites[i][direction % 2].append(label)
                sites[j][1 - direction % 2].append(label)
                label += 1
    return sites


def gaussian_tensor(spins: np.ndarray) -> BlockTensor:
    """Its entries are the minors of each spin's matrix. The dual legs come last, in reverse."""
    _, outs, ins = spins.shape
    structure = sparse.structure([LEG] * outs + [LEG.conj()] * ins)
    matrix = np.einsum("sij,st->isjt", spins, np.eye(2)).reshape(2 * outs, 2 * ins)
    keys = np.array(structure.keys, bool)
    minors = [matrix[key[:outs].ravel()][:, key[outs:][::-1].ravel()] for key in keys]
    return BlockTensor(np.array(list(map(np.linalg.det, minors))), structure)


def log_norm(peps: list[BlockTensor], sites: list[Site]) -> jax.Array:
    """Of the squared norm. The boundary takes in a ket and a bra at a time, untruncated."""
    layers: list[tuple[BlockTensor, list[Any]]] = []
    for i, (ket, site) in enumerate(zip(peps, sites, strict=True)):
        labels = site.plain + site.dual[::-1]
        # A positive norm needs a twist on each open leg that is dual.
        bra = sparse.twist(ket.conj(), [labels.index(i)] * (i in site.dual))
        layers += [(ket, labels), (bra, [x if x == i else -x for x in labels])]

    def absorbed(a: tuple[BlockTensor, list[int]], b: tuple[BlockTensor, list[int]]) -> Any:
        shared = [x for x in a[1] if x in b[1]]
        axes = [list(map(own.index, shared)) for own in (a[1], b[1])]
        return sparse.tensordot(a[0], b[0], axes), [x for x in a[1] + b[1] if x not in shared]

    return jnp.log(reduce(absorbed, layers)[0].todense())


def exact_log_norm(matrices: list[np.ndarray], sites: list[Site]) -> float:
    outs, ins = ([x for site in sites for x in site[side]] for side in (0, 1))
    electrons, holes = (sum(x < len(sites) for x in labels) for labels in (outs, ins))
    total = 0.0
    for spin in 0, 1:
        whole = scipy.linalg.block_diag(*(x[spin] for x in matrices))
        whole = whole[np.ix_(np.argsort(outs), np.argsort(ins))]
        loops = np.eye(len(outs) - electrons) - whole[electrons:, holes:]
        pairing = whole[:electrons, holes:] @ np.linalg.solve(loops, whole[electrons:, :holes])
        pairing += whole[:electrons, :holes]
        total += np.log(
            np.linalg.det(loops) ** 2 * np.linalg.det(np.eye(holes) + pairing.T @ pairing)
        )
    return total


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3)
    parser.add_argument("--columns", type=int, default=3, choices=(2, 3))
    parser.add_argument("--states", type=int, default=10, help="how many random ones to check")
    options = parser.parse_args(argv)
    if options.rows < 2 or options.states < 1:
        parser.error("--rows must be 2 or more, and --states 1 or more")
    jax.config.update("jax_enable_x64", True)

    sites, rng, errors = lattice(options.rows, options.columns), np.random.default_rng(0), []
    with_gradient = jax.jit(jax.value_and_grad(lambda peps: log_norm(peps, sites)))
    for _ in trange(options.states, delay=1):
        drawn = [rng.normal(0, 0.7, (2, 2, len(x.plain), len(x.dual))) for x in sites]
        behind, here, ahead = ([a + step * b for a, b in drawn] for step in (-STEP, 0, STEP))
        value, gradient = with_gradient(list(map(gaussian_tensor, here)))
        changes = (
            gaussian_tensor(a) - gaussian_tensor(b) for a, b in zip(ahead, behind, strict=True)
        )
        slope = sum(map(float, map(sparse.vdot, gradient, changes))) / (2 * STEP)
        exact = [exact_log_norm(x, sites) for x in (behind, here, ahead)]
        found, expected = (float(value), slope), (exact[1], (exact[2] - exact[0]) / (2 * STEP))
        errors.append(abs(np.subtract(found, expected)) / (1 + np.abs(expected)))
    row = "{:<6}{:>16.10f}{:>16.7f}".format
    print(f"{'log <psi|psi>':>22}{'slope':>16}\n{row('PEPS', *found)}\n{row('exact', *expected)}")
    if not (np.array(errors) < [1e-10, 1e-5]).all():
        sys.exit("DISAGREES")
    print("agrees")


if __name__ == "__main__":
    main()
