"""Contracting and permuting block tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike

from tenferro_jax._ops.contraction.primitive import bind_contract
from tenferro_jax._ops.core.arguments import axis_list, check_dtype
from tenferro_jax._ops.core.padded import padded
from tenferro_jax._ops.core.precision import compute_type
from tenferro_jax._ops.core.primitive import whole
from tenferro_jax._ops.core.subscripts import Term, parse_call
from tenferro_jax._ops.elementwise.primitive import full
from tenferro_jax._ops.grouped.on_host import batched_product, grouped_product
from tenferro_jax._ops.grouped.padded import padded_product
from tenferro_jax._ops.grouped.primitive import bind_grouped
from tenferro_jax._plan.capacity import CALL_SECONDS
from tenferro_jax._plan.grouped.jobs import Jobs
from tenferro_jax._plan.problem import FULL, LHS, OUT, RHS
from tenferro_jax._plan.shapes import check_ordered
from tenferro_jax._plan.target import target_for
from tenferro_jax._runtime.device import target_capability
from tenferro_jax._scalar import real_dtype
from tenferro_jax.sparse._buffers import AnyArray, can_pad, for_jax, is_on_host, moved, promoted
from tenferro_jax.sparse._network import cached_network_plan, is_fixed_path, plan_network
from tenferro_jax.sparse._packing import Pairwise, as_jobs
from tenferro_jax.sparse._tensor import BlockTensor, block_tensor, operand_of, tensor_of

_MOST_BATCH_AS_JOBS = 1 << 14  # a dense product with more matrices is worth a kernel of its own


def einsum(
    subscripts: Any, *tensors: Any, optimize: Any = "auto", precision: PrecisionLike = None
) -> BlockTensor:
    """`tenferro_jax.einsum` for block tensors. Sectors match by their labels.

    The result has the blocks that some product reaches. An axis has the sectors of all the axes
    with its subscript; none broadcasts. Contracted legs must be each other's duals.
    """
    op = "sparse.einsum"
    terms, output, tensors = parse_call(op, subscripts, *tensors)
    _check_precision(op, precision)
    named = {f"operand {position}": tensor for position, tensor in enumerate(tensors)}
    return _contract(op, named, terms, output, optimize)


def tensordot(
    a: BlockTensor,
    b: BlockTensor,
    axes: int | Sequence[int] | Sequence[Sequence[int]] = 2,
    *,
    precision: PrecisionLike = None,
) -> BlockTensor:
    """Sums over the last `axes` axes of `a` and the first of `b`, or over a pair of axis lists."""
    op = "sparse.tensordot"
    ranks = block_tensor(op, "a", a).ndim, block_tensor(op, "b", b).ndim
    _check_precision(op, precision)
    check_ordered(op, "axes", axes)
    pair: Any = axes
    if not np.iterable(axes):
        if axes not in range(min(ranks) + 1):
            raise ValueError(f"{op}: axes must be from 0 to {min(ranks)} or a pair, got {axes!r}")
        pair = range(ranks[0] - int(pair), ranks[0]), range(int(pair))
    if not isinstance(pair, Sequence | np.ndarray | jax.Array) or len(pair) != 2:
        raise TypeError(f"{op}: axes must be an integer or a pair of axis lists, got {axes!r}")
    left, right = (axis_list(op, f"axes for {'ab'[i]}", pair[i], ranks[i]) for i in (LHS, RHS))
    if len(left) != len(right):
        raise ValueError(f"{op}: axes must name as many axes of a as of b, got {axes!r}")
    partner = dict(zip(right, left, strict=True))
    terms = [tuple(range(ranks[0])), tuple(partner.get(i, ranks[0] + i) for i in range(ranks[1]))]
    output = tuple(label for term in terms for label in term if label not in left)
    return _contract(op, {"a": a, "b": b}, terms, output, False)


def transpose(x: BlockTensor, axes: Sequence[int] | None = None) -> BlockTensor:
    """Permutes the axes of `x`, reversing them by default."""
    op = "sparse.transpose"
    rank = block_tensor(op, "x", x).ndim
    order = axis_list(op, "axes", range(rank)[::-1] if axes is None else axes, rank)
    if len(order) != rank:
        raise ValueError(f"{op}: axes must name all {rank} axes of x, got {axes}")
    return _contract(op, {"x": x}, [tuple(range(rank))], order, False, kinds="bifc")


def _check_precision(op: str, precision: Any) -> None:
    if precision is not None and compute_type(op, precision) != FULL:
        raise ValueError(
            f"{op}: block tensors are multiplied at full precision, so precision must be None or "
            f"'highest'; got {precision!r}"
        )


def _contract(
    op: str,
    tensors: dict[str, Any],
    terms: Sequence[Term],
    output: Term | None,
    optimize: Any,
    kinds: str = "fc",
) -> BlockTensor:
    for name, x in tensors.items():
        check_dtype(op, name, block_tensor(op, name, x).dtype, kinds)
    # Beside too old a GPU the CPU still works, so this asks for no valid target.
    model = target_for(target_capability()).tuning.sparse
    buffers = dict(enumerate(map(operand_of, tensors.values())))
    if can_pad(*buffers.values()):
        model = model._replace(negligible=CALL_SECONDS)
    structures = tuple((name, x.structure) for name, x in tensors.items())
    # An optimiser or a tree may change, so only plans for names and paths are cached.
    planner: Any = cached_network_plan if isinstance(optimize, str | bool) else plan_network
    if is_fixed_path(optimize):
        planner, optimize = cached_network_plan, tuple(optimize)
    plan = planner(op, structures, tuple(terms), output, optimize, model)

    for step in plan.steps:
        lhs = buffers.pop(step.lhs)
        rhs = _ones(step.ones, lhs) if step.rhs is None else buffers.pop(step.rhs)
        buffers[step.result] = _pair(step.plan, lhs, rhs)
    (buffer,) = buffers.values()
    if plan.moves is not None:
        buffer = moved(buffer, plan.moves, plan.result.size)
    return tensor_of(buffer, plan.result)


def _ones(size: int, beside: AnyArray) -> AnyArray:
    is_eager = is_on_host(beside) or can_pad(beside)
    return (np.full if is_eager else full)((size,), 1, real_dtype(beside.dtype))


def _pair(plan: Pairwise, *buffers: AnyArray) -> AnyArray:
    operands = [
        x if packing.moves is None else moved(x, packing.moves, packing.size)
        for x, packing in zip(buffers, plan.packings, strict=False)
    ]
    data = _multiplied(plan, operands)
    if (moves := plan.packings[OUT].moves) is not None:
        data = moved(data, moves, plan.result.size)
    return data


def _multiplied(plan: Pairwise, operands: Sequence[AnyArray]) -> AnyArray:
    work, size = plan.work, plan.packings[OUT].size
    lhs_flipped, rhs_flipped, is_swapped = (packing.transposed for packing in plan.packings)
    is_padded = can_pad(*operands, result_size=size) and (
        isinstance(work, Jobs) or work[0] <= _MOST_BATCH_AS_JOBS
    )
    if not (is_padded or isinstance(work, Jobs)):
        return _dense_product(plan, operands)

    jobs, (lhs, rhs), transposed = as_jobs(work, is_swapped), operands, (lhs_flipped, rhs_flipped)
    if is_swapped:
        lhs, rhs, transposed = rhs, lhs, (not rhs_flipped, not lhs_flipped)
    if is_padded:
        lhs, rhs = padded(lhs), padded(rhs)
        return padded_product(lhs, rhs, jobs, transposed, size, promoted(lhs.array, rhs.array))
    if is_on_host(lhs, rhs):
        dtype = promoted(lhs, rhs)
        return grouped_product(np.asarray(lhs), np.asarray(rhs), jobs, transposed, size, dtype)
    lhs, rhs = for_jax(lhs), for_jax(rhs)
    dtype = jnp.result_type(lhs, rhs)
    return bind_grouped(
        [lhs], [rhs], jobs=jobs, shapes=[(size,)], dtype=dtype, transposed=transposed
    )[0]


def _dense_product(plan: Pairwise, operands: Sequence[AnyArray]) -> AnyArray:
    assert not isinstance(plan.work, Jobs)
    extents = dict(zip("bmnk", plan.work, strict=True))
    transposed = [packing.transposed for packing in plan.packings]
    labels = [
        "b" + (sides[::-1] if flipped else sides)
        for sides, flipped in zip(("mk", "kn", "mn"), transposed, strict=True)
    ]
    *shapes, shape = (tuple(extents[label] for label in term) for term in labels)
    if is_on_host(*operands):
        left, right = map(np.reshape, map(np.asarray, operands), shapes)
        return batched_product(left, right, transposed, promoted(*operands))
    lhs, rhs = (whole(for_jax(x)).reshape(y) for x, y in zip(operands, shapes, strict=True))
    dtype = jnp.result_type(lhs, rhs)
    return bind_contract(lhs, rhs, labels=labels, shape=shape, dtype=dtype).reshape(-1)
