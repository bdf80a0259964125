"""Tensor contractions and permutations for JAX on shape-specialised CUDA kernels."""

from tenferro_jax._ops.contract import contract, dot_general, matmul, tensordot, vdot
from tenferro_jax._ops.einsum import einsum
from tenferro_jax._ops.explain import explain
from tenferro_jax._ops.transpose import transpose
from tenferro_jax._runtime.calls import register_targets as _register_targets

__version__ = "0.1.0"

__all__ = [
    "contract",
    "dot_general",
    "einsum",
    "explain",
    "matmul",
    "tensordot",
    "transpose",
    "vdot",
]

# At import, so that a program compiled by another process finds its handlers.
_register_targets()
