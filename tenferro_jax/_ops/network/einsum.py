"""`einsum`: a network of any size, contracted along a path."""

import warnings
from typing import Any

import jax
import numpy as np
from jax.lax import PrecisionLike
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from tenferro_jax._ops.core.arguments import (
    CONTRACTED_KINDS,
    as_array,
    as_dtype,
    check_dtype,
    numeric,
    placing,
    promote,
    weak_if_promoted_so,
)
from tenferro_jax._ops.core.eager import called_eagerly, eager_call, is_under_transform
from tenferro_jax._ops.core.precision import Numerics, compute_type
from tenferro_jax._ops.core.subscripts import parse_call, resolve
from tenferro_jax._ops.network.default_path import fastest_path
from tenferro_jax._ops.network.paths import find_route, is_automatic
from tenferro_jax._ops.network.sliced import Work, contract_within
from tenferro_jax._ops.network.whole import contract_whole
from tenferro_jax._plan.contraction.eager import MOST_EAGER_STEPS
from tenferro_jax._runtime.device import current_target
from tenferro_jax._scalar import real_dtype, single_if_half


def einsum(
    subscripts: Any,
    *operands: Any,
    optimize: Any = "auto",
    precision: PrecisionLike = None,
    memory_limit: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    out: None = None,
) -> jax.Array:
    """Contracts any number of tensors, as `jax.numpy.einsum` does.

    Call it as `einsum("ij,jk->ik", a, b)` or as `einsum(a, [0, 1], b, [1, 2], [0, 2])`, where
    labels are any hashables.

    Args:
        optimize: the name of an opt_einsum optimizer, an opt_einsum or cotengra optimizer, a
            cotengra tree, or a path such as `[(0, 1), (0, 1)]`. None and True are "auto"; False
            goes from left to right. The slices that a tree holds are followed.
        precision: None is full precision unless `jax.default_matmul_precision` says otherwise.
            "emulated" lets large single-precision products run on the float16 tensor cores, and
            "3m" lets large complex128 ones run as three real products.
        memory_limit: the bytes that the result and the intermediates may take on each device. A
            network that needs more is cut into slices, which a loop in the program adds up.
        mesh: the devices that share the slices. Each gets all the operands and the whole result.
        preferred_element_type: the dtype of the result and of the sums, which for a half type
            are in float32.
        out_sharding: where the result goes under an explicit mesh.
    """
    op = "einsum"
    terms, output, operands = parse_call(op, subscripts, *operands)
    if not operands:
        raise ValueError(f"{op}: the subscripts describe {len(terms)} operands, got 0")
    if out is not None:
        raise TypeError(f"{op}: out must be None, since JAX arrays cannot be written to")
    names = [f"operand {position}" for position in range(len(operands))]
    named = {name: as_array(op, name, x) for name, x in zip(names, operands, strict=True)}
    if preferred_element_type is None:
        dtype, arrays = promote(op, named)
        dtypes = tuple(array.dtype for array in arrays)
    else:  # a Python scalar must not shrink to the others' dtype
        arrays = [numeric(op, name, x, CONTRACTED_KINDS) for name, x in named.items()]
        dtype, dtypes = _preferred(op, preferred_element_type, arrays)
    equation = resolve(op, terms, output, {name: array.shape for name, array in named.items()})
    numerics = Numerics(dtypes, dtype, compute_type(op, precision))
    route = find_route(op, equation, optimize)
    if route.has_stray_slices:
        warnings.warn(
            f"{op}: the tree in optimize slices indices that this network lacks, and those slices "
            "are left out. Make the tree for these operands, in this order.",
            stacklevel=2,
        )
    if memory_limit is None and mesh is None and not route.sliced:
        with eager_call(len(arrays) - 1 <= MOST_EAGER_STEPS and not is_under_transform()):
            path = route.path
            if is_automatic(optimize) and len(arrays) > 2:
                path = fastest_path(equation, numerics, current_target(), called_eagerly.value)
            result = contract_whole(arrays, equation, path, numerics)
    else:
        result = contract_within(arrays, Work(equation, route, numerics), memory_limit, mesh)
    if preferred_element_type is None:
        result = weak_if_promoted_so(result, named.values())
    if out_sharding is None:
        return result
    with placing(op, out_sharding):
        return jax.reshard(result, out_sharding)


def _preferred(
    op: str, preferred: DTypeLike, arrays: list[jax.Array]
) -> tuple[np.dtype, tuple[np.dtype, ...]]:
    """The result's dtype and the operands'. The kernels widen as they read; narrowing is a copy."""
    dtype, dtypes = as_dtype(op, "preferred_element_type", preferred), [x.dtype for x in arrays]
    promoted = jax.dtypes.result_type(*arrays)
    check_dtype(
        op, "preferred_element_type", dtype, "c" if promoted.kind == "c" else CONTRACTED_KINDS
    )
    sums = single_if_half(dtype)
    return dtype, tuple(
        x if np.can_cast(x, sums) else sums if x.kind == "c" else real_dtype(sums) for x in dtypes
    )
