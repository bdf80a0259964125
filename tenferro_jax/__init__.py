"""Tensor ops for JAX on shape-specialised CUDA kernels."""

from tenferro_jax import cuda, krylov, linalg, sparse, statevector
from tenferro_jax._accelerate.api import accelerate
from tenferro_jax._autoray import autoray_backend
from tenferro_jax._autoray import name_the_backend as _name_the_backend
from tenferro_jax._inspect.capabilities import capabilities
from tenferro_jax._inspect.explain import explain
from tenferro_jax._ops.contraction.functions import contract, dot_general, matmul, tensordot, vdot
from tenferro_jax._ops.elementwise.functions import (
    abs,
    add,
    clamp,
    compare,
    conj,
    cos,
    div,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    mul,
    neg,
    pow,
    rem,
    rsqrt,
    select,
    sign,
    sin,
    sqrt,
    sub,
    tanh,
)
from tenferro_jax._ops.elementwise.fuse import fuse
from tenferro_jax._ops.elementwise.reductions import (
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
    reduce_sum_squares,
)
from tenferro_jax._ops.grouped.functions import GemmJob, grouped_gemm, grouped_matmul
from tenferro_jax._ops.indexing.dynamic import dynamic_slice, dynamic_update_slice, gather, scatter
from tenferro_jax._ops.indexing.static import concatenate, pad, reverse, slice
from tenferro_jax._ops.indexing.structural import (
    broadcast_in_dim,
    broadcast_multiply,
    cast,
    copy_into,
    embed_diagonal,
    extract_diagonal,
    reshape,
    to_contiguous,
    tril,
    triu,
)
from tenferro_jax._ops.linalg.split import Split, split
from tenferro_jax._ops.network.einsum import einsum
from tenferro_jax._ops.transpose import transpose
from tenferro_jax._plan.indexing.views import View
from tenferro_jax._runtime.calls import register_targets as _register_targets

__version__ = "0.1.0"

__all__ = [
    "GemmJob",
    "Split",
    "View",
    "abs",
    "accelerate",
    "add",
    "autoray_backend",
    "broadcast_in_dim",
    "broadcast_multiply",
    "capabilities",
    "cast",
    "clamp",
    "compare",
    "concatenate",
    "conj",
    "contract",
    "copy_into",
    "cos",
    "cuda",
    "div",
    "dot_general",
    "dynamic_slice",
    "dynamic_update_slice",
    "einsum",
    "embed_diagonal",
    "exp",
    "explain",
    "expm1",
    "extract_diagonal",
    "fuse",
    "gather",
    "grouped_gemm",
    "grouped_matmul",
    "krylov",
    "linalg",
    "log",
    "log1p",
    "matmul",
    "maximum",
    "minimum",
    "mul",
    "neg",
    "pad",
    "pow",
    "reduce_max",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "reduce_sum_squares",
    "rem",
    "reshape",
    "reverse",
    "rsqrt",
    "scatter",
    "select",
    "sign",
    "sin",
    "slice",
    "sparse",
    "split",
    "sqrt",
    "statevector",
    "sub",
    "tanh",
    "tensordot",
    "to_contiguous",
    "transpose",
    "tril",
    "triu",
    "vdot",
]

# At import, so that a program compiled by another process finds its handlers.
_register_targets()
_name_the_backend()
