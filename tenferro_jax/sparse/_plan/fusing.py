"""The steps that join legs into one, and part them again."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.problem import Labels
from tenferro_jax._plan.tables import Table, distinct_rows, join, positions_among
from tenferro_jax.sparse._legs import (
    ChargeRule,
    Leg,
    LegParts,
    flows_of,
    fusion_of,
    leg_of,
    sectors_of,
    symmetry_of,
)
from tenferro_jax.sparse._plan.layouts import (
    Gathering,
    Keys,
    Layout,
    Side,
    copied,
    gathered,
    stored,
)
from tenferro_jax.sparse._plan.signs import (
    block_signs,
    closing,
    grading_of,
    permutation,
    relabelled,
)
from tenferro_jax.sparse._plan.steps import Recipe
from tenferro_jax.sparse._sectors import Sectors
from tenferro_jax.sparse._structure import Structure, check_block_count, check_size
from tenferro_jax.sparse._symmetry import Charge, Crossings, Flow, Symmetry, fused_charges

Groups = tuple[Labels, ...]

_MOST_COMBINATIONS = 1 << 24


class Combinations(NamedTuple):
    """Combinations of some legs' sectors, grouped by the charge that they give."""

    side: Side  # its labels count the legs
    charges: tuple[Charge, ...]
    combinations: Table  # the side's tuples

    def of(self, labels: Labels) -> Side:
        return self.side._replace(labels=labels)


@planned
def fusion_by_charge(
    op: str, symmetry: Symmetry, parts: tuple[Flow, ...], dual: bool, given: Table | None = None
) -> Combinations:
    """By default of every combination, whatever blocks a tensor holds, so that it fits its dual."""
    counts = [len(part.charges) for part in parts]
    if given is None and prod(counts) > _MOST_COMBINATIONS:
        raise ValueError(
            f"{op}: the legs to be fused have over {_MOST_COMBINATIONS:,} combinations of sectors. "
            "Fuse them in stages."
        )
    rows = _every_combination(counts) if given is None else given.values
    charges, groups = distinct_rows(fused_charges(symmetry, parts, rows, dual))
    side = Side.grouped(tuple(range(len(parts))), rows, groups)[0]
    return Combinations(side, symmetry.charges(charges), Table(side.indices))


def _every_combination(counts: Sequence[int]) -> np.ndarray:
    rows, numbers = np.empty((prod(counts), len(counts)), np.int64), np.arange(prod(counts))
    for axis in reversed(range(len(counts))):
        numbers, rows[:, axis] = np.divmod(numbers, max(counts[axis], 1))
    return rows


def _lone(axis: int, sectors: Sectors) -> Side:
    return Side.apart((axis,), np.arange(len(sectors))[:, None])


@planned
def _gathering(
    indices: Table, groups: Groups, combinations: tuple[tuple[Table, Table] | None, ...]
) -> tuple[Gathering, Table]:
    """Also the fused keys. A fused leg comes with its combinations, and the sector of each."""
    tuples, sectors = [], np.empty((len(indices), len(groups)), np.int64)
    for i, (group, known) in enumerate(zip(groups, combinations, strict=True)):
        own = indices.values[:, group]
        tuples.append(own[:, 0] if known is None else positions_among(own, known[0].values))
        sectors[:, i] = tuples[i] if known is None else known[1].values[tuples[i]]
    keys, owners = distinct_rows(sectors)
    return Gathering(owners, tuple(tuples), tuple(keys.T)), Table(keys)


def _fused_layout(
    parted: Structure, groups: Groups, fusions: Sequence[Combinations | None]
) -> tuple[Table, tuple[Layout, Layout]]:
    """The fused keys; and where the blocks of `parted` lie in it, and in the fused tensor."""
    known = tuple(x and (x.combinations, Table(x.side.groups)) for x in fusions)
    gathering, keys = _gathering(parted.indices, groups, known)
    sides = [
        (x.of(group) if x else _lone(group[0], parted.axes[group[0]])).sized(parted.axes)
        for group, x in zip(groups, fusions, strict=True)
    ]
    layout = stored(parted)[1]
    return keys, (layout, gathered(layout.extents, gathering, sides)[0])


def _fusion_signs(parted: Structure, groups: Groups, owed: Crossings) -> np.ndarray | None:
    """A dual group takes the signs of its contraction, so that fusing both ends changes none."""
    grading, legs = grading_of(parted), parted.legs
    if not (grading and legs):
        return None
    axes = tuple(range(len(legs)))
    crossings = owed ^ permutation(axes, tuple(chain(*groups)))
    for group in groups:
        if legs[group[0]].dual:
            crossings ^= closing(legs, group)
    return block_signs(grading, Keys(axes, parted.indices), crossings)


def plan_fuse(op: str, structure: Structure, groups: Groups, owed: Crossings) -> Recipe:
    """The outcome is the result's structure."""
    rule = structure.rule
    assert rule
    legs, fusions = [], list[Combinations | None]()
    for group in groups:
        parts = tuple(rule.legs[i] for i in group)
        leg, fusion = (parts[0], None) if len(parts) == 1 else fused_leg(op, parts)
        legs.append(leg)
        fusions.append(fusion)
    keys, layouts = _fused_layout(structure, groups, fusions)
    result = Structure.with_rule(ChargeRule(rule.symmetry, tuple(legs), rule.charge), keys)
    recipe = Recipe(structure.size)
    return recipe.giving(
        result, copied(recipe, 0, *layouts, _fusion_signs(structure, groups, owed))
    )


def fused_leg(
    op: str, parts: tuple[Leg, ...], given: Table | None = None
) -> tuple[Leg, Combinations]:
    """Of the `given` combinations of the parts' sectors, or of all."""
    symmetry, dual, axes = symmetry_of(parts[0]), parts[0].dual, list(map(sectors_of, parts))
    fusion = fusion_by_charge(op, symmetry, flows_of(parts), dual, given)
    check_size(axes, fusion.side.indices)
    sectors = Sectors(zip(fusion.charges, fusion.side.sized(axes).sizes.tolist(), strict=True))
    return leg_of(sectors, dual, symmetry, LegParts(parts, fusion.combinations)), fusion


def plan_unfuse(op: str, structure: Structure, axis: int, owed: Crossings) -> Recipe:
    """The outcome is the result's structure."""
    rule = structure.rule
    assert rule
    made = fusion_of(rule.legs[axis])
    assert made
    dual, count = rule.legs[axis].dual, len(made.parts)
    fusion = fusion_by_charge(op, rule.symmetry, flows_of(made.parts), dual, made.combinations)
    keys = _parted_keys(op, structure.indices, axis, fusion.combinations, Table(fusion.side.groups))
    legs = *rule.legs[:axis], *made.parts, *rule.legs[axis + 1 :]
    parted = Structure.with_rule(ChargeRule(rule.symmetry, legs, rule.charge), keys)

    lone = [(i,) for i in range(len(legs))]
    groups = *lone[:axis], tuple(range(axis, axis + count)), *lone[axis + count :]
    fusions = [fusion if i == axis else None for i in range(len(groups))]
    result, source = _fused_layout(parted, groups, fusions)[1]
    recipe = Recipe(structure.size)
    signs = _fusion_signs(parted, groups, relabelled(owed, groups))
    return recipe.giving(parted, copied(recipe, 0, source, result, signs))


@planned
def _parted_keys(op: str, indices: Table, axis: int, combinations: Table, sectors: Table) -> Table:
    rows = indices.values
    check_block_count(np.bincount(sectors.values)[rows[:, axis]].sum(), f"{op}: it would give")
    block, row = join(rows[:, axis], sectors.values)
    keys = np.hstack([rows[block, :axis], combinations.values[row], rows[block, axis + 1 :]])
    return Table(distinct_rows(keys)[0])
