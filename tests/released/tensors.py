"""How each pickled object is made, and what public names say of it.

No two recipes share a structure, so that what one caches does not reach another's pickle.
"""

import math

import numpy as np
import symmray

from tenferro_jax import sparse


def values(*shape, dtype="float64"):
    """Exact in every dtype, and on every machine."""
    numbers = np.arange(1, math.prod(shape) + 1).reshape(shape)
    real, imaginary = numbers**2 % 17 - 8.5, numbers**3 % 13 - 6.5
    return (real + 1j * imaginary if dtype.startswith("complex") else real).astype(dtype)


def bare(first, second, third, dtype="float64"):
    """The third label is a sector that holds no block."""
    shapes = {(first, first): (2, 1), (second, first): (3, 1), (second, second): (3, 2)}
    blocks = {key: values(*shape, dtype=dtype) for key, shape in shapes.items()}
    sectors = [{first: 2, second: 3, third: 1}, {first: 1, second: 2}]
    return sparse.BlockTensor.from_blocks(blocks, sectors=sectors)


def site(bond, physical, symmetry="U1", charge=0):
    bond, physical = (sparse.Leg(x, symmetry=symmetry) for x in (bond, physical))
    return sparse.structure([bond, physical, bond.conj()], charge)


def filled(structure, dtype="float64"):
    return sparse.BlockTensor(values(structure.size, dtype=dtype), structure)


def used(x):
    """With all that its structure and legs work out when they are first asked."""
    axes = "abc"[: x.ndim]
    sparse.einsum(f"{axes},{axes}", x.conj().conj(), x.conj())
    x.blocks()
    x.todense()
    if getattr(x, "legs", None):  # release 8c91585 has none
        x[x.structure.keys[0]]
        sparse.split("abc->abk,kc", x)
    return x


def fused(bond):
    return sparse.fuse(filled(site(bond, {-1: 1, 1: 1})), [(0, 1), (2,)])


def in_symmray(size):
    """It lacks the block (1, 0, 0), and so does a fusion of its legs."""
    sectors = [{0: size, 1: 2}, {0: 1, 1: 1}, {0: 2, 1: 1}]
    indices = list(map(symmray.BlockIndex, sectors, [False, False, True]))
    blocks = {(0, 1, 0): values(size, 1, 2), (1, 1, 1): values(2, 1, 1)}
    return symmray.U1Array(indices, 1, blocks)


BARE = {
    "int_labels": lambda: bare(-1, 4, 2),
    "str_labels": lambda: bare("up", "down", "empty", "float32"),
    "tuple_labels": lambda: bare((0, 1), (1, -1), (2, 0), "complex128"),
    "used_labels": lambda: used(bare(0, 1, 2)),
}
WITH_LEGS = {
    "u1": lambda: filled(site({-1: 2, 0: 3, 1: 1}, {-1: 1, 0: 1, 1: 1})),
    "z2": lambda: filled(site({0: 2, 1: 3}, {0: 1, 1: 1}, "Z2"), "float32"),
    "product_group": lambda: filled(
        site({(0, 0): 2, (1, 1): 1, (1, 2): 2}, {(0, 1): 1, (1, 1): 1}, ("U1", "Z3"), (0, 1))
    ),
    "charged": lambda: filled(site({0: 2, 1: 2, 2: 1}, {0: 1, 1: 2}, charge=-1)),
    "complex": lambda: filled(site({0: 3, 1: 2}, {0: 1, 1: 1}, charge=1), "complex128"),
    "fused": lambda: fused({-1: 1, 0: 2, 1: 2}),
    "used": lambda: used(filled(site({0: 1, 1: 3}, {0: 2, 1: 1}, charge=1), "complex64")),
    "symmray": lambda: sparse.BlockTensor.from_symmray(in_symmray(3)),
    "symmray_fused": lambda: sparse.BlockTensor.from_symmray(in_symmray(2).fuse((0, 1), (2,))),
}


def before_split():
    return filled(site({0: 2, 1: 3}, {0: 1, 1: 1}))


RECIPES = {
    **BARE,
    **WITH_LEGS,
    "split": lambda: sparse.split("abc->abk,kc", before_split()),
    "leg": lambda: sparse.Leg({(0, 1): 2, (-1, 0): 1}, dual=True, symmetry=("U1", "Z2")),
    "fused_leg": lambda: fused({0: 1, 2: 2}).legs[0],
    "structure": lambda: site({0: 1, 1: 2, 2: 1}, {0: 1, 2: 1}, "Z3", charge=2),
}


def describe(x):
    """In plain Python, which no later version of ours can change."""
    if isinstance(x, sparse.BlockTensor):
        return describe(x.structure) | {
            "dtype": str(x.dtype),
            "data": x.data.tolist(),
            "dense": x.todense().tolist(),
            "legs": getattr(x, "legs", None) and list(map(describe, x.legs)),
            "charge": getattr(x, "charge", None),
        }
    if hasattr(x, "discarded"):
        factors = {name: describe(getattr(x, name)) for name in ("left", "right")}
        s = {key: block.tolist() for key, block in x.s.blocks().items()}
        return factors | {"s": s, "rank": int(x.rank), "discarded": float(x.discarded)}
    if hasattr(x, "dual"):
        parts = x.parts and list(map(describe, x.parts))
        return {"sectors": dict(x.sectors), "dual": x.dual, "symmetry": x.symmetry, "parts": parts}
    return {"sectors": list(map(dict, x.sectors)), "keys": list(x.keys), "size": x.size}
