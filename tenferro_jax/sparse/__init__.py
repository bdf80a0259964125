"""Block-sparse tensors, such as those of a tensor network with conserved charges."""

from tenferro_jax.sparse._contract import einsum, tensordot, transpose
from tenferro_jax.sparse._tensor import BlockTensor, vdot

__all__ = ["BlockTensor", "einsum", "tensordot", "transpose", "vdot"]
