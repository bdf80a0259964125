"""Contracting and permuting block tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.lax import PrecisionLike

from tenferro_jax._ops.core.arguments import axis_list, check_dtype
from tenferro_jax._ops.core.precision import compute_type
from tenferro_jax._ops.core.subscripts import parse_call
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.problem import FULL, LHS, RHS
from tenferro_jax._plan.shapes import check_ordered
from tenferro_jax.sparse._buffers.arithmetic import check_promotion
from tenferro_jax.sparse._buffers.owing import Owing, without_signs
from tenferro_jax.sparse._operators import values_of
from tenferro_jax.sparse._plan.network import (
    Subscripts,
    operand_names,
    parsed,
    path_by,
    plan_einsum,
)
from tenferro_jax.sparse._plan.vectors import plan_vdot
from tenferro_jax.sparse._run import run, run_on, runner_for
from tenferro_jax.sparse._run.values import scalar_for_jax
from tenferro_jax.sparse._tensor import BlockTensor, tensor_of


def einsum(
    subscripts: Any, *tensors: Any, optimize: Any = "auto", precision: PrecisionLike = None
) -> BlockTensor:
    """`tenferro_jax.einsum` for block tensors. Sectors match by their labels.

    The result has the blocks that some product reaches. An axis has the sectors of all the axes
    with its subscript; none broadcasts. Contracted legs must be each other's duals.
    """
    op = "sparse.einsum"
    if isinstance(subscripts, str):
        labels = parsed(op, subscripts, len(tensors))
    else:
        terms, output, tensors = parse_call(op, subscripts, *tensors)
        labels = Subscripts(op, operand_names(len(tensors)), tuple(terms), output)
    return _contract(labels, tensors, optimize, precision)


def tensordot(
    a: BlockTensor,
    b: BlockTensor,
    axes: int | Sequence[int] | Sequence[Sequence[int]] = 2,
    *,
    precision: PrecisionLike = None,
) -> BlockTensor:
    """Sums over the last `axes` axes of `a` and the first of `b`, or over a pair of axis lists."""
    op = "sparse.tensordot"
    if not (isinstance(a, BlockTensor) and isinstance(b, BlockTensor)):
        values_of(op, "a", a), values_of(op, "b", b)  # one of which raises
    if type(axes) is int:
        labels = _known_tensordot(axes, a.ndim, b.ndim)
    elif _are_integer_lists(axes):
        labels = _known_tensordot(tuple(map(tuple, axes)), a.ndim, b.ndim)  # type: ignore[arg-type]
    else:
        labels = _tensordot_labels(axes, a.ndim, b.ndim)
    return _contract(labels, (a, b), False, precision)


def _tensordot_labels(axes: Any, *ranks: int) -> Subscripts:
    op, pair = "sparse.tensordot", axes
    check_ordered(op, "axes", axes)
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
    terms = tuple(range(ranks[0])), tuple(partner.get(i, ranks[0] + i) for i in range(ranks[1]))
    output = tuple(label for term in terms for label in term if label not in left)
    return Subscripts(op, ("a", "b"), terms, output)


_known_tensordot = planned.latest(1024)(_tensordot_labels)


def transpose(x: BlockTensor, axes: Sequence[int] | None = None) -> BlockTensor:
    """Permutes the axes of `x`, reversing them by default."""
    values_of("sparse.transpose", "x", x)
    return x.transpose(axes)


def vdot(a: BlockTensor, b: BlockTensor) -> jax.Array:
    """The sum of `conj(a) * b` over the entries, with no fermionic sign, as a scalar array."""
    op = "sparse.vdot"
    operands = values_of(op, "a", a), values_of(op, "b", b)
    check_promotion(*operands)
    return scalar_for_jax(run(plan_vdot, (op, a.structure, b.structure), *operands)[1])


def _are_integer_lists(lists: Any) -> bool:
    if type(lists) not in (list, tuple):
        return False
    for each in lists:
        if type(each) not in (list, tuple) or not {int}.issuperset(map(type, each)):
            return False
    return True


def _contract(
    subscripts: Subscripts, tensors: Sequence[Any], optimize: Any, precision: Any
) -> BlockTensor:
    op, names = subscripts[:2]
    if precision is not None and compute_type(op, precision) != FULL:
        raise ValueError(
            f"{op}: block tensors are multiplied at full precision, so precision must be None or "
            f"'highest'; got {precision!r}"
        )
    operands: Any = [values_of(op, name, x) for name, x in zip(names, tensors, strict=True)]
    for name, x in zip(names, operands, strict=True):
        if x.dtype.char not in "fdFD":
            check_dtype(op, name, x.dtype, "fc")
    check_promotion(*operands)

    structures = [x.structure for x in tensors]
    if _are_integer_lists(optimize):
        optimize = tuple(map(tuple, optimize))
    elif not isinstance(optimize, str | bool):
        optimize = path_by(optimize, subscripts, structures)
    owed = None
    if Owing in map(type, operands):
        operands, owed = zip(*map(without_signs, operands), strict=True)
    runner = runner_for(*operands)
    arguments = runner.model, subscripts, optimize, owed, *structures
    structure, (values,) = run_on(runner, plan_einsum, arguments, operands)
    return tensor_of(values, structure)
