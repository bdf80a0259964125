"""A square network of U(1)xU(1) fermionic tensors, contracted by a truncated boundary MPS."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from benchmarks.cases.symmetric import random_tensor
from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg

Tensordot = Callable[[Any, Any, Any], Any]
Truncate = Callable[[Any], tuple[Any, Any]]  # between the first two legs and the last two


def _bond(sizes: Sequence[int]) -> Leg:
    """With a size for each number of particles that it carries."""
    charges = product((-1, 0, 1), repeat=2)
    sectors = {q: sizes[n] for q in charges if (n := abs(q[0]) + abs(q[1])) < len(sizes)}
    return Leg(sectors, symmetry=("U1", "U1"), fermionic=True)


def network(side: int, sizes: Sequence[int]) -> list[list[BlockTensor]]:
    """The axes are left, up, down and right. Those on the edges have size 1."""
    rng, legs = np.random.default_rng(0), [_bond([1]), *[_bond(sizes)] * (side - 1), _bond([1])]
    rows = [
        [
            random_tensor(rng, legs[j], legs[i], legs[i + 1].conj(), legs[j + 1].conj())
            for j in range(side)
        ]
        for i in range(side)
    ]
    return [[x / sum(sizes) for x in row] for row in rows]


def contracted(
    rows: Sequence[Sequence[Any]], start: Any, tensordot: Tensordot, truncate: Truncate
) -> Any:
    """For either library. `start` has three neutral legs of size 1: plain, dual and dual.

    Each row is zipped into the boundary from the left, and its last bond is left whole.
    """
    boundary = [start] * len(rows[0])
    for row in rows:
        carry = start  # the new bond, the old one, and the row's
        for j, x in enumerate(row):
            carry = tensordot(tensordot(carry, boundary[j], ((1,), (0,))), x, ((1, 2), (0, 1)))
            carry = carry.transpose((0, 2, 1, 3))
            if j + 1 < len(row):
                boundary[j], carry = truncate(carry)
        boundary[-1] = tensordot(carry, start.conj(), ((2, 3), (1, 2)))
    result = boundary[0]
    for x in boundary[1:]:
        result = tensordot(result, x, ((result.ndim - 1,), (0,)))
    return result


def unit() -> BlockTensor:
    edge = _bond([1])
    return BlockTensor(np.ones(1), sparse.structure([edge, edge.conj(), edge.conj()]))


def ours(
    rows: Sequence[Sequence[BlockTensor]], start: BlockTensor, bonds: Sequence[Any]
) -> tuple[Any, list[Leg]]:
    """The value, and the new bonds. `bonds` holds each split's `max_rank`."""
    found: list[Leg] = []

    def truncate(x: BlockTensor) -> tuple[BlockTensor, BlockTensor]:
        left, _, right, *_ = sparse.split(
            "adbh->adk,kbh", x, max_rank=bonds[len(found)], absorb="right"
        )
        found.append((right.legs or ())[0])
        return left, right

    return contracted(rows, start, sparse.tensordot, truncate).todense().reshape(()), found
