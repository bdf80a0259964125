"""Grouped products and block-sparse tensors."""

from functools import partial
from itertools import product
from typing import Any

import autograd.numpy as anp
import numpy as np

import tenferro_jax as tj
from fuzz import reference, spectral
from fuzz.call import Call, Draw, Operand, single


def _sides(draw: Draw, most_products: int) -> list[tuple[int, int, int]]:
    count = draw.size(1, most_products)
    longest = (draw.scale / count) ** 0.5
    sides = [(draw.size(1, longest), draw.size(1, longest), draw.size(1, longest))] * count
    sides[1:] = [
        (draw.size(1, longest), draw.size(1, 40), draw.size(1, longest)) for _ in sides[1:]
    ]
    if draw.chance(0.3):  # a sum long enough to be split
        sides[0] = draw.size(1, 16), draw.size(1, 16), draw.size(8, draw.scale / 16)
    return sides


def _whole_lines(size: int) -> int:
    return -(-size // 64) * 64


def flat(draw: Draw, dtype: str) -> Call:
    jobs, ends = [], (0, 0, 0)
    for m, n, k in _sides(draw, 40):
        for _ in range(draw.choice([1, 1, 1, 2])):  # jobs with one output add up
            jobs.append(tj.GemmJob(m, n, k, *ends))
            ends = ends[0] + m * k, ends[1] + k * n, ends[2]
        ends = *ends[:2], ends[2] + m * n + draw.choice([0, 0, 5])
    lhs_size, rhs_size, size = map(_whole_lines, ends)
    conj = draw.chance(0.3), draw.chance(0.3)
    scaling = [Operand((), dtype), Operand((), dtype), Operand((size,), dtype)]

    def run(lhs: Any, rhs: Any, *rest: Any) -> Any:
        keywords = dict(zip(("alpha", "beta", "into"), rest, strict=False))
        return tj.grouped_gemm(lhs, rhs, jobs, out_size=size, conj=conj, **keywords)

    def expected(lhs: Any, rhs: Any, alpha: Any = 1, beta: Any = 0, into: Any = 0) -> Any:
        lhs, rhs = (anp.conj(x) if flag else x for x, flag in zip((lhs, rhs), conj, strict=True))
        places = np.concatenate([job.out_offset + np.arange(job.m * job.n) for job in jobs])
        products = [
            anp.ravel(lhs[a : a + m * k].reshape(m, k) @ rhs[b : b + k * n].reshape(k, n))
            for m, n, k, a, b, _ in jobs
        ]
        sums = reference.add_at(np.zeros(size), places, anp.concatenate(products))
        return alpha * sums + beta * into

    operands = [Operand((lhs_size,), dtype), Operand((rhs_size,), dtype)]
    operands += scaling[: draw.choice([0, 1, 3, 3])]
    return single(f"grouped_gemm {len(jobs)} jobs {conj=}", operands, run, expected)


def lists(draw: Draw, dtype: str) -> Call:
    sides = _sides(draw, 8)
    count = len(sides)
    shapes = [(m, k) for m, _, k in sides] + [(k, n) for _, n, k in sides]
    return Call(
        "grouped_matmul",
        tuple(Operand(shape, dtype) for shape in shapes),
        lambda *xs: tuple(tj.grouped_matmul(xs[:count], xs[count:])),
        lambda *xs: tuple(a @ b for a, b in zip(xs[:count], xs[count:], strict=True)),
    )


def block_sparse(draw: Draw, dtype: str) -> Call:
    spec = draw.choice(["abk,kc->abc", "akb,ck->cab", "kab,kbc->ca"])
    terms = spec.partition("->")[0].split(",")
    longest = draw.scale ** (1 / 3) / 3
    sectors = {x: {q: draw.size(1, longest) for q in range(draw.integer(1, 4))} for x in "abck"}

    def structure(term: str) -> Any:
        """The blocks whose sectors have an even sum."""
        axes = [sectors[label] for label in term]
        keys = [key for key in product(*axes) if sum(key) % 2 == 0]
        blocks = {k: np.ones([axis[q] for axis, q in zip(axes, k, strict=True)]) for k in keys}
        return tj.sparse.BlockTensor.from_blocks(blocks, sectors=axes).structure

    def mask(term: str) -> Any:
        axes = (np.repeat(list(sectors[x]), list(sectors[x].values())) for x in term)
        return sum(np.ix_(*axes)) % 2 == 0

    structures, masks = list(map(structure, terms)), list(map(mask, terms))

    def run(*dense: Any) -> Any:
        tensors = map(partial(tj.sparse.BlockTensor.from_dense, project=True), dense, structures)
        return tj.sparse.einsum(spec, *tensors).todense()

    def expected(*dense: Any) -> Any:
        return reference.einsum(spec, *map(anp.multiply, dense, masks))

    return single(f"sparse.einsum {spec}", [Operand(x.shape, dtype) for x in masks], run, expected)


def _weighted_sectors(matrix: Any, mask: np.ndarray, widths: list[int]) -> Any:
    """With `spectral.weights` in place of the singular values of each sector's block."""
    rows, blocks = [], []
    for columns in np.split(np.eye(sum(widths)), np.cumsum(widths)[:-1]):
        rows.append(np.flatnonzero(mask[:, columns[0].argmax()]))
        block = anp.dot(matrix[rows[-1]], columns.T)
        weighted = spectral.with_values(block, spectral.weights(min(block.shape)), "svd")
        blocks.append(anp.dot(weighted, columns))
    return anp.concatenate(blocks)[np.argsort(np.concatenate(rows))]


def symmetric(draw: Draw, dtype: str) -> Call:
    """A leg is scaled, and then fusing and splitting are undone again.

    An SVD's values are replaced. Otherwise the reference would be blind to close values, which
    magnify the rounding of a gradient through the factors.
    """
    sparse, longest = tj.sparse, draw.scale**0.25
    sizes = [[draw.size(1, longest) for _ in range(3)] for _ in range(3)]
    legs = [sparse.Leg(dict(enumerate(x)), draw.chance(0.5), "Z3") for x in sizes]
    charge, axis, method = draw.integer(0, 2), draw.integer(0, 2), draw.choice(["svd", "qr", "lq"])
    flows = (np.repeat([0, 1, 2], x) * (-1) ** leg.dual for x, leg in zip(sizes, legs, strict=True))
    mask = np.equal(sum(np.ix_(*flows)) % 3, charge)
    vector = sparse.BlockTensor.from_blocks({(q,): np.ones(n) for q, n in enumerate(sizes[axis])})

    def run(dense: Any, s: Any) -> Any:
        x = sparse.BlockTensor.from_dense(dense, sparse.structure(legs, charge), project=True)
        x = sparse.fuse(sparse.scale(x, sparse.BlockTensor(s, vector.structure), axis), [(2, 0), 1])
        if method == "lq":  # on a tall matrix, its derivative inverts an ill-conditioned square
            right, _, left, *_ = sparse.split("ab->kb,ka", x, method=method, absorb="left")
        elif method == "qr":
            left, _, right, *_ = sparse.split("ab->ka,kb", x, method=method, absorb="right")
        else:
            left, values, right, *_ = sparse.split("ab->ka,kb", x, absorb=None)
            weights = {q: spectral.weights(y.size, y.dtype) for q, y in values.blocks().items()}
            left = sparse.scale(left, sparse.BlockTensor.from_blocks(weights), 0)
        return sparse.einsum("kca,kb->abc", sparse.unfuse(left, 1), right).todense()

    def expected(dense: Any, s: Any) -> Any:
        scaled = dense * mask * anp.reshape(s, [-1 if i == axis else 1 for i in range(3)])
        if method != "svd":
            return scaled
        a, b, c = mask.shape
        matrix, allowed = (anp.swapaxes(x, 1, 2).reshape(a * c, b) for x in (scaled, mask))
        return anp.swapaxes(_weighted_sectors(matrix, allowed, sizes[1]).reshape(a, c, b), 1, 2)

    operands = Operand(mask.shape, dtype, is_generic=True), Operand(vector.shape, dtype, (1, 2))
    return single(f"sparse.split {method} {sizes} {charge=} {axis=}", operands, run, expected)
