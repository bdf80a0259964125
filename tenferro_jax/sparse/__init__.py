"""Block-sparse tensors, such as those of a tensor network with conserved charges."""

from tenferro_jax.sparse._allowed import structure
from tenferro_jax.sparse._contract import einsum, tensordot, transpose, vdot
from tenferro_jax.sparse._fusing import fuse, unfuse
from tenferro_jax.sparse._legs import Leg
from tenferro_jax.sparse._split import BlockSplit, scale, split
from tenferro_jax.sparse._structure import Structure
from tenferro_jax.sparse._tensor import BlockTensor

__all__ = [
    "BlockSplit",
    "BlockTensor",
    "Leg",
    "Structure",
    "einsum",
    "fuse",
    "scale",
    "split",
    "structure",
    "tensordot",
    "transpose",
    "unfuse",
    "vdot",
]
