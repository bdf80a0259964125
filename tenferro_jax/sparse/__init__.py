"""Block-sparse tensors, such as those of a tensor network with conserved charges."""

from tenferro_jax.sparse._allowed import structure
from tenferro_jax.sparse._contract import einsum, tensordot, transpose, vdot
from tenferro_jax.sparse._functions.legs import add_leg, concatenate, flip, resize, squeeze, twist
from tenferro_jax.sparse._functions.making import diag, eye, product_state
from tenferro_jax.sparse._functions.matrices import hermitian_function, inv, polar
from tenferro_jax.sparse._functions.saving import load, save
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
    "add_leg",
    "concatenate",
    "diag",
    "einsum",
    "eye",
    "flip",
    "fuse",
    "hermitian_function",
    "inv",
    "load",
    "polar",
    "product_state",
    "resize",
    "save",
    "scale",
    "split",
    "squeeze",
    "structure",
    "tensordot",
    "transpose",
    "twist",
    "unfuse",
    "vdot",
]
