"""Joining legs into one, and parting them again."""

from collections.abc import Sequence
from itertools import chain

from tenferro_jax._ops.core.arguments import axis_list, integers
from tenferro_jax.sparse._buffers.owing import without_signs
from tenferro_jax.sparse._charges import required_rule
from tenferro_jax.sparse._operators import values_of
from tenferro_jax.sparse._plan.fusing import plan_fuse, plan_unfuse
from tenferro_jax.sparse._run import run
from tenferro_jax.sparse._tensor import BlockTensor, tensor_of


def fuse(x: BlockTensor, groups: Sequence[int | Sequence[int]]) -> BlockTensor:
    """A tensor with a leg for each group of axes, such as `[(0, 1), (2,), (3, 4)]`.

    A fused leg has the direction of its first part. A group of one axis keeps its leg.
    """
    op = "sparse.fuse"
    values, owed = without_signs(values_of(op, "x", x))
    required_rule(op, x.structure)
    if not isinstance(groups, Sequence):
        raise TypeError(f"{op}: groups must be a list of tuples of axes, got {groups!r}")
    given = [integers(op, "each group", group) for group in groups]
    if len(axis_list(op, "groups", list(chain(*given)), x.ndim)) < x.ndim or not all(given):
        raise ValueError(
            f"{op}: groups must name each of the {x.ndim} axes once, and none may be empty; "
            f"got {groups!r}"
        )
    axes = tuple(tuple(axis % x.ndim for axis in group) for group in given)
    structure, result = run(plan_fuse, (op, x.structure, axes, owed), values)
    return tensor_of(result, structure)


def unfuse(x: BlockTensor, axis: int) -> BlockTensor:
    """Puts the parts of a fused leg in its place."""
    op = "sparse.unfuse"
    values, owed = without_signs(values_of(op, "x", x))
    legs, axes = required_rule(op, x.structure).legs, axis_list(op, "axis", axis, x.ndim)
    if len(axes) != 1 or legs[axes[0]].parts is None:
        raise ValueError(f"{op}: axis must be one leg that sparse.fuse made, got axis {axis!r}")
    structure, result = run(plan_unfuse, (op, x.structure, axes[0], owed), values)
    return tensor_of(result, structure)
