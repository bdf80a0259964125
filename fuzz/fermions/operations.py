"""The other ops on fermionic tensors. Those that symmray lacks must keep a contraction as it is."""

import io
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from fuzz.fermions.networks import by_symmray
from fuzz.fermions.tensors import Checks, Maker, Twins, compared, dense, exported, laid_out_as
from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg


def _tensor(maker: Maker, *legs: Leg, rank: int = 4) -> Twins:
    """With the given legs first. It may owe signs."""
    own = [*legs, *(maker.leg(None if i < 2 else 2) for i in range(len(legs), rank))]
    if maker.draw.chance(0.5):
        return maker.tensor(own)
    ours, theirs = maker.tensor([leg.conj() for leg in own])
    return Twins(ours.conj(), theirs.conj())


def _bond(maker: Maker, leg: Leg) -> tuple[BlockTensor, BlockTensor, Any]:
    """Two tensors whose second axes are joined, and their product by symmray."""
    (a, first), (b, second) = (_tensor(maker, maker.leg(2), x, rank=3) for x in (leg, leg.conj()))
    return a, b, by_symmray(["akb", "ckd"], "abcd", [first, second])


def _joined(a: BlockTensor, b: BlockTensor) -> BlockTensor:
    return sparse.tensordot(a, b, (1, 1))


def _fuse(maker: Maker) -> Checks:
    (x, theirs), order, cut = (
        _tensor(maker),
        maker.draw.shuffled(range(4)),
        maker.draw.integer(2, 3),
    )
    groups = [tuple(order[:cut]), tuple(order[cut:])]
    fused, transposed = sparse.fuse(x, groups), theirs.transpose(order)
    yield compared(f"transpose {order}", x.transpose(order), transposed)

    def parted(y: BlockTensor) -> BlockTensor:
        return sparse.unfuse(sparse.unfuse(y, 1) if cut == 2 else y, 0)

    yield compared(f"fuse {groups}", parted(fused), transposed)
    if theirs.blocks:
        matrix = theirs.fuse(*groups)
        yield compared("conj", parted(fused.conj()), matrix.conj().unfuse_all())
        back = BlockTensor.from_symmray(matrix)
        yield compared("from_symmray", parted(back), transposed)
        array = exported(fused).unfuse_all()
        yield "to_symmray", laid_out_as(parted(fused), array), dense(parted(fused))


def _split(maker: Maker) -> Checks:
    draw, (x, theirs) = maker.draw, _tensor(maker)
    labels, cut, method = (
        draw.shuffled("abcd"),
        draw.integer(1, 3),
        draw.choice(["svd", "qr", "lq"]),
    )
    left, right = ("".join(draw.shuffled([*side, "k"])) for side in (labels[:cut], labels[cut:]))
    u, s, vh, *_ = sparse.split(f"abcd->{left},{right}", x, method=method)
    u = u if s is None else sparse.scale(u, s, left.index("k"))
    yield compared(
        f"{method} {left},{right}", sparse.einsum(f"{left},{right}->abcd", u, vh), theirs
    )
    if s is not None:
        order = tuple(map("abcd".index, labels))
        rows = int(np.prod([x.shape[i] for i in order[:cut]]))
        matrix = laid_out_as(x.transpose(order), theirs.transpose(order)).reshape(rows, -1)
        yield "values", np.sort(dense(s))[::-1], scipy.linalg.svdvals(matrix)[: s.shape[0]]


def _diagonalise(maker: Maker) -> Checks:
    """The map is Hermitian as a contraction, and each eigenvector must be one under contraction."""
    a, b = maker.leg(3), maker.leg(2)
    x, _ = maker.tensor([a, b, a.conj(), b.conj()], 0)
    u, w, vh, *_ = sparse.split("abAB->abk,kAB", x, method="eigh")
    hermitian = sparse.einsum("abk,k,kAB->abAB", u, w, vh)
    product = by_symmray(["abAB", "ABk"], "abk", [exported(hermitian), exported(u)])
    if u.structure.size:
        yield compared("eigh", sparse.scale(u, w, 2), product)
    again = sparse.split("abAB->abk,kAB", hermitian, method="eigh").s
    yield "again", np.sort(dense(again)), np.sort(dense(w))


def _change_a_bond(maker: Maker) -> Checks:
    leg = maker.leg()
    a, b, expected = _bond(maker, leg)
    yield compared("flip", _joined(sparse.flip(a, 1), sparse.flip(b, 1)), expected)
    identity = sparse.eye(leg, maker.dtype)
    yield compared("eye", sparse.einsum("akb,kl,cld->abcd", a, identity.T, b), expected)

    sizes = {q: leg.sectors.get(q, 0) + maker.draw.integer(0, 2) for q in maker.charges}
    wider = Leg(sizes, leg.dual, leg.symmetry, fermionic=True)
    grown = sparse.resize(a, 1, wider)
    yield compared("resize", _joined(grown, sparse.resize(b, 1, wider.conj())), expected)
    yield "cut", dense(sparse.resize(grown, 1, leg)), dense(a)
    sums = (
        sparse.concatenate([a, grown, a], 1),
        sparse.concatenate([b, -sparse.resize(b, 1, wider.conj()), b], 1),
    )
    yield compared("concatenate", _joined(*sums), expected)


def _add_a_leg(maker: Maker) -> Checks:
    """symmray moves the new leg to its place."""
    (x, _), axis, charge = (
        _tensor(maker, rank=3),
        maker.draw.integer(0, 3),
        maker.draw.choice(maker.charges),
    )
    dual = maker.draw.chance(0.5)
    longer = sparse.add_leg(x, axis, charge, dual=dual)
    yield f"squeeze {axis} {charge}", dense(sparse.squeeze(longer, axis)), dense(x)
    in_front = exported(sparse.add_leg(sparse.add_leg(x, 0, charge, dual=dual), 0, charge))
    order = [0, *range(2, axis + 2), 1, *range(axis + 2, 5)]
    yield compared("add_leg", sparse.add_leg(longer, 0, charge), in_front.transpose(order))


def _matrix_functions(maker: Maker) -> Checks:
    leg = maker.leg()
    identity = sparse.eye(leg, maker.dtype)
    x = maker.tensor([leg, leg.conj()], 0)[0] / (4 * leg.size**0.5) + identity

    def product(a: BlockTensor, b: BlockTensor) -> Any:
        return exported(a) @ exported(b)

    yield compared("inv", identity, product(sparse.inv(x), x))
    u, p = sparse.polar(x)
    yield compared("polar", x, product(u, p))
    root = sparse.hermitian_function(p, jnp.sqrt)
    yield compared("hermitian_function", p, product(root, root))


def _save(maker: Maker) -> Checks:
    (x, theirs), file = _tensor(maker), io.BytesIO()
    sparse.save(file, {"x": [x, sparse.fuse(x, [(0, 1), 2, 3])]})
    file.seek(0)
    plain, fused = sparse.load(file)["x"]
    yield compared("save", plain, theirs)
    yield compared("fused", sparse.unfuse(fused, 0), theirs)


OPERATIONS: tuple[Callable[[Maker], Checks], ...] = (
    *[_fuse, _split] * 2,
    *(_diagonalise, _change_a_bond, _add_a_leg, _matrix_functions, _save),
)
