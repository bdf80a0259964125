"""`einsum`: a network of any size, contracted along a path."""

from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.sharding import AbstractMesh, Mesh

from tenferro_jax._ops.arguments import promote
from tenferro_jax._ops.memory_limit import cut
from tenferro_jax._ops.network import contract_network
from tenferro_jax._ops.pair_by_pair import contract_pair_by_pair
from tenferro_jax._ops.paths import find_path
from tenferro_jax._ops.precision import allows_tf32
from tenferro_jax._ops.sharding import any_sharded
from tenferro_jax._ops.slice_loop import contract_in_slices, device_count
from tenferro_jax._ops.subscripts import parse_interleaved, parse_string, resolve


def einsum(
    subscripts: Any,
    *operands: Any,
    optimize: Any = "auto",
    precision: PrecisionLike = None,
    memory_limit: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
) -> jax.Array:
    """Contracts any number of tensors, as `jax.numpy.einsum` does.

    Call it as `einsum("ij,jk->ik", a, b)` or as `einsum(a, [0, 1], b, [1, 2], [0, 2])`, where
    labels are any hashables.

    Args:
        optimize: the name of an opt_einsum optimizer, an opt_einsum or cotengra optimizer, a
            cotengra tree, or a path such as `[(0, 1), (0, 1)]`. False goes from left to right.
        precision: None is full precision unless `jax.default_matmul_precision` says otherwise.
        memory_limit: the bytes that the result and the intermediates may take on each device. A
            network that needs more is cut into slices, which a loop in the program adds up.
        mesh: the devices that share the slices. Each gets all the operands and the whole result.
    """
    op = "einsum"
    if isinstance(subscripts, str):
        terms, output = parse_string(op, subscripts)
    else:
        arguments = (subscripts, *operands)
        terms, output = parse_interleaved(op, arguments)
        operands = arguments[: 2 * len(terms) : 2]
    if not operands:
        raise ValueError(f"{op}: the subscripts describe {len(terms)} operands, got 0")
    named = {f"operand {position}": operand for position, operand in enumerate(operands)}
    dtype, arrays = promote(op, named)
    shapes = {name: array.shape for name, array in zip(named, arrays, strict=True)}
    equation = resolve(op, terms, output, shapes)
    path = find_path(equation, optimize)
    allow_tf32 = allows_tf32(op, precision)
    if memory_limit is not None or mesh is not None:
        slices = cut(equation, path, optimize, dtype.itemsize, memory_limit, device_count(mesh))
        if slices.count > 1:
            return contract_in_slices(arrays, slices, dtype, allow_tf32, mesh)
    contract = contract_pair_by_pair if any_sharded(arrays) else contract_network
    return contract(arrays, equation, path, dtype, allow_tf32)
