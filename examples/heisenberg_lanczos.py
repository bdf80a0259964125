"""The ground state of a Heisenberg chain, by Lanczos on block-sparse tensors.

This is the inner step of two-site DMRG with conserved spin. The environments of the two middle
sites are not truncated, so the energy is that of the whole chain. A sector counts up spins.

    python examples/heisenberg_lanczos.py --sites 12
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from math import comb

import jax
import jax.numpy as jnp
import numpy as np

import tenferro_jax as tj
from tenferro_jax.sparse import BlockTensor

# The MPO's bond: no term begun, a finished one, and one that awaits its second spin.
BOND = dict.fromkeys(["begin", "end", "minus", "plus", "z"], 1)

# Left environment, the two sites' operators, right environment and state.
EFFECTIVE_HAMILTONIAN = "awb,wvsx,vuty,cud,bxyd->astc"
PATH = [(0, 4), (0, 3), (0, 2), (0, 1)]


def site_operator() -> BlockTensor:
    """With axes left bond, right bond, spin out and spin in."""
    one, z, plus = np.eye(2), np.diag([-0.5, 0.5]), np.array([[0.0, 0.0], [1.0, 0.0]])
    entries = {
        ("begin", "begin"): one,
        ("begin", "z"): z,
        ("begin", "plus"): plus,
        ("begin", "minus"): plus.T,
        ("z", "end"): z,
        ("plus", "end"): plus.T / 2,
        ("minus", "end"): plus / 2,
        ("end", "end"): one,
    }
    return BlockTensor.from_blocks(
        {
            (*bonds, s, t): np.full((1, 1, 1, 1), matrix[s, t])
            for bonds, matrix in entries.items()
            for s, t in np.argwhere(matrix).tolist()
        }
    )


def adding_a_spin(spins: int) -> BlockTensor:
    """The isometry from the states of some spins, and one more spin, to the states of all."""
    blocks = {}
    for up in range(spins + 1):
        size = comb(spins, up)
        blocks[up, 0, up] = np.eye(size, comb(spins + 1, up))[:, None]
        blocks[up, 1, up + 1] = np.eye(size, comb(spins + 1, up + 1), comb(spins, up + 1))[:, None]
    return BlockTensor.from_blocks(blocks)


def environment(operator: BlockTensor, edge: str, spins: int) -> BlockTensor:
    """With axes bra, MPO bond and ket."""
    result = BlockTensor.from_blocks(
        {(0, edge, 0): np.ones((1, 1, 1))}, sectors=[{0: 1}, BOND, {0: 1}]
    )
    for count in range(spins):
        site = adding_a_spin(count)
        result = tj.sparse.einsum("awb,asc,wvst,btd->cvd", result, site, operator, site)
    return result


def random_state(spins: int) -> BlockTensor:
    """Of total spin zero, with `spins` on each side of the two sites."""
    rng, blocks = np.random.default_rng(0), {}
    for left, s, t in np.ndindex(spins + 1, 2, 2):
        if 0 <= (right := spins + 1 - left - s - t) <= spins:
            shape = comb(spins, left), 1, 1, comb(spins, right)
            blocks[left, s, t, right] = rng.standard_normal(shape)
    return BlockTensor.from_blocks(blocks)


@jax.jit
def sparse_energy(tensors: Sequence[BlockTensor], start: BlockTensor) -> jax.Array:
    apply = partial(tj.sparse.einsum, EFFECTIVE_HAMILTONIAN, *tensors, optimize=PATH)
    return tj.krylov.eigsh(apply, start).value


@jax.jit
def dense_energy(tensors: Sequence[BlockTensor], start: BlockTensor) -> jax.Array:
    dense = [tensor.todense() for tensor in tensors]
    apply = partial(jnp.einsum, EFFECTIVE_HAMILTONIAN, *dense, optimize=PATH)
    return tj.krylov.eigsh(apply, start.todense()).value


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=12, choices=range(4, 25, 2))
    sites = parser.parse_args(arguments).sites
    jax.config.update("jax_enable_x64", True)

    spins, operator = sites // 2 - 1, site_operator()
    mirrored = tj.sparse.transpose(operator, (1, 0, 2, 3))
    left = jax.jit(environment, static_argnums=(1, 2))(operator, "begin", spins)
    right = jax.jit(environment, static_argnums=(1, 2))(mirrored, "end", spins)
    start = random_state(spins)
    print(f"state         {start}")

    tensors = left, operator, operator, right
    energy, expected = (float(f(tensors, start)) for f in (sparse_energy, dense_energy))
    agrees = abs(energy - expected) < 1e-9
    print(f"block-sparse  {energy:.10f}")
    print(f"dense         {expected:.10f}  {'agrees' if agrees else 'DIFFERS'}")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
