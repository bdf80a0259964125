"""The steps of the ops that only move blocks."""

from math import prod

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.grouped.moves import Moves
from tenferro_jax._plan.problem import Labels
from tenferro_jax._plan.shapes import dense_strides
from tenferro_jax._plan.tables import LARGEST_OFFSET, Table, positions_among, row_codes, starts_of
from tenferro_jax.sparse._charges import common_axes
from tenferro_jax.sparse._legs import ChargeRule
from tenferro_jax.sparse._plan.layouts import (
    Keys,
    Layout,
    copied,
    end_to_end,
    moves_between,
    stored,
)
from tenferro_jax.sparse._plan.signs import block_signs, grading_of, permutation
from tenferro_jax.sparse._plan.steps import Copy, Recipe
from tenferro_jax.sparse._structure import Structure
from tenferro_jax.sparse._symmetry import Crossings


@planned
def in_order(keys: Keys, labels: Labels) -> tuple[Keys, np.ndarray]:
    """With its labels in the given order, and its blocks sorted. Also where each block was."""
    indices = keys.columns(labels)
    order = row_codes(indices).argsort(kind="stable")
    return Keys(labels, Table(indices[order])), order


def plan_transpose(structure: Structure, axes: Labels, owed: Crossings) -> Recipe:
    given, layout = stored(structure)
    keys, order = in_order(given, axes)
    signs = block_signs(grading_of(structure), keys, owed ^ permutation(given.labels, axes))
    recipe, rule = Recipe(structure.size), structure.rule
    buffer = copied(recipe, 0, layout.of(order), end_to_end(keys, structure.axes), signs)
    rule = rule and ChargeRule(rule.symmetry, tuple(rule.legs[i] for i in axes), rule.charge)
    own = tuple(structure.axes[i] for i in axes)
    result = Structure(own, keys.indices, rule, structure.size, structure.bond_symmetry)
    return recipe.giving(result, buffer)


def projected(recipe: Recipe, buffer: int, op: str, source: Structure, result: Structure) -> int:
    """The blocks that both have."""
    axes = common_axes(op, source, result)
    had, wanted = source.indices_in(axes), result.indices_in(axes)
    if had == wanted:
        return buffer
    old, new = _shared_blocks(had, wanted)
    sizes = source.block_sizes()
    offsets = starts_of(sizes)[old], starts_of(result.block_sizes())[new]
    return recipe.add(Copy(buffer, Moves.of([(sizes[old], 1, 1)], offsets), result.size))


@planned
def _shared_blocks(had: Table, wanted: Table) -> tuple[np.ndarray, np.ndarray]:
    new = positions_among(had.values, wanted.values)
    return np.flatnonzero(new >= 0), new[new >= 0]


def _densifying(structure: Structure) -> tuple[Moves, int]:
    shape, (keys, layout) = structure.shape, stored(structure)
    if (size := prod(shape)) > LARGEST_OFFSET:
        raise ValueError(
            f"BlockTensor: a dense array must have under 2^48 elements, got the shape {shape}"
        )
    strides, offsets = dense_strides(shape), np.zeros_like(layout.offsets)
    for sectors, column, stride in zip(structure.axes, keys.indices.values.T, strides, strict=True):
        offsets += starts_of(sectors.sizes)[column] * stride
    return moves_between(layout, Layout(layout.extents, dict(enumerate(strides)), offsets, 0)), size


def plan_to_dense(structure: Structure) -> Recipe:
    recipe = Recipe(structure.size)
    return recipe.giving(None, recipe.add(Copy(0, *_densifying(structure))))


def plan_from_dense(structure: Structure) -> Recipe:
    moves, size = _densifying(structure)
    recipe = Recipe(size)
    return recipe.giving(None, recipe.add(Copy(0, moves.reversed(), structure.size)))
