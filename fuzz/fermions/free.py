"""A circuit of free fermions as one network. Its amplitudes are determinants."""

from typing import Any

import numpy as np
import scipy.linalg

from fuzz.fermions.tensors import Checks, Maker
from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg

_MODE = Leg({0: 1, 1: 1}, fermionic=True)


def _gate(u: np.ndarray) -> BlockTensor:
    """Its legs are two modes after, and then those before in reverse."""
    entries = np.diag([1, 0, 0, np.linalg.det(u)]).astype(u.dtype)
    entries[1:3, 1:3] = u[::-1, ::-1]
    structure = sparse.structure([_MODE, _MODE, _MODE.conj(), _MODE.conj()])
    return BlockTensor.from_dense(entries.reshape(2, 2, 2, 2).swapaxes(2, 3), structure)


def free_circuit(maker: Maker) -> Checks:
    """The gates join any two modes, and the tensors come in any order."""
    draw, modes = maker.draw, maker.draw.integer(3, 6)
    count, wires, labels = draw.integer(1, modes - 1), list(range(modes)), iter(range(modes, 999))
    before, after = (np.sort(draw.shuffled(range(modes))[:count]) for _ in range(2))
    operands: list[tuple[BlockTensor, list[int]]] = []

    def add_state(occupied: np.ndarray, is_bra: bool) -> list[int]:
        indices, bonds = (
            np.isin(range(modes), occupied) * 1,
            [next(labels) for _ in range(modes + 1)],
        )
        for i, x in enumerate(sparse.product_state([_MODE] * modes, indices, count, maker.dtype)):
            operands.append((x.conj() if is_bra else x, [bonds[i], wires[i], bonds[i + 1]]))
        return [bonds[0], bonds[-1]]

    ket_ends, one_particle = add_state(before, False), np.eye(modes, dtype=complex)
    for _ in range(draw.integer(2, 10)):
        i, j = draw.shuffled(range(modes))[:2]
        real, imaginary = draw.rng.standard_normal((2, 2, 2))
        u: Any = scipy.linalg.qr(real + 1j * imaginary if "c" in maker.dtype else real)[0]
        new = [next(labels), next(labels)]
        operands.append((_gate(u.astype(maker.dtype)), [*new, wires[j], wires[i]]))
        wires[i], wires[j] = new
        one_particle[[i, j]] = u @ one_particle[[i, j]]
    output = add_state(after, True)[::-1] + ket_ends
    arguments = [x for pair in draw.shuffled(operands) for x in pair]
    found = sparse.einsum(*arguments, output, optimize="greedy").todense().reshape(())
    yield (
        f"{count} free fermions in {modes} modes",
        found,
        np.linalg.det(one_particle[np.ix_(after, before)]),
    )
