"""The steps of a split: from a tensor to a matrix for each sector, and from the factors back."""

from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.grouped.moves import Moves
from tenferro_jax._plan.linalg.problem import FACTOR_COUNTS, Kind
from tenferro_jax._plan.problem import Labels
from tenferro_jax._plan.tables import Table, expand, positions_among, row_codes, starts_of
from tenferro_jax.sparse._allowed import every_sector
from tenferro_jax.sparse._legs import ChargeRule, flows_of, leg_of
from tenferro_jax.sparse._plan.fusing import Combinations, fusion_by_charge
from tenferro_jax.sparse._plan.layouts import (
    Gathering,
    Keys,
    Layout,
    SizedSide,
    copied,
    end_to_end,
    gathered,
    stored,
)
from tenferro_jax.sparse._plan.signs import Grading, block_signs, grading_of, permutation
from tenferro_jax.sparse._plan.steps import Copy, Decompose, Entrywise, Norm, Recipe
from tenferro_jax.sparse._sectors import Sectors
from tenferro_jax.sparse._structure import Structure, check_block_count, check_size
from tenferro_jax.sparse._symmetry import NO_CROSSINGS, Charge, Crossings, Flow, Symmetry

_OP = "sparse.split"


class Cut(NamedTuple):
    """Labels are the axes of the tensor, and the new bond's comes after them."""

    rows: Labels
    columns: Labels
    left: Labels
    right: Labels
    owed: Crossings = NO_CROSSINGS  # by the tensor's values
    # Between the tensor and the matrices, if those are to be the map that its contraction is.
    closing: Crossings = NO_CROSSINGS


class _Pattern(NamedTuple):
    """What a cut makes of some legs, whatever their sizes."""

    symmetry: Symmetry
    flows: tuple[Flow, ...]
    charge: Charge
    cut: Cut


class _BondSectors(NamedTuple):
    """Every sector that the legs allow. One with no stored block is zero, and has factors too."""

    fusions: tuple[Combinations, Combinations]  # of the rows and of the columns
    groups: tuple[np.ndarray, np.ndarray]  # of each sector, in those
    charges: tuple[Charge, ...]


class BondMatrices(NamedTuple):
    """A matrix for each sector of the new bond. They lie end to end."""

    charges: tuple[Charge, ...]
    shapes: np.ndarray  # the rows of each, and the columns of each
    sides: tuple[SizedSide, SizedSide]


class Storage(NamedTuple):
    """How the factors of the matrices lie in their two buffers."""

    counts: tuple[int, ...]  # of the vectors that are kept, for each sector
    is_whole: bool  # whether the others follow those
    transposed: tuple[bool, bool]
    weighted: tuple[bool, bool] = (False, False)  # whether an operand scales a factor's vectors


def _pattern(structure: Structure, cut: Cut) -> _Pattern:
    rule = structure.rule
    assert rule
    return _Pattern(rule.symmetry, flows_of(rule.legs), rule.charge, cut)


@planned
def _bond_sectors(pattern: _Pattern) -> _BondSectors:
    symmetry, flows, charge, cut = pattern
    rows = fusion_by_charge(_OP, symmetry, tuple(flows[i] for i in cut.rows), False)
    columns = fusion_by_charge(_OP, symmetry, tuple(flows[i] for i in cut.columns), True)
    across = {symmetry.total(q, charge): i for i, q in enumerate(columns.charges)}
    pairs = [(i, across[q]) for i, q in enumerate(rows.charges) if q in across]
    down, right = np.array(pairs, np.int64).reshape(-1, 2).T
    return _BondSectors((rows, columns), (down, right), tuple(rows.charges[i] for i, _ in pairs))


@planned
def _into_matrices(pattern: _Pattern, indices: Table) -> Gathering:
    (rows, columns), groups, _ = _bond_sectors(pattern)
    down = positions_among(indices.values[:, pattern.cut.rows], rows.side.indices)
    across = positions_among(indices.values[:, pattern.cut.columns], columns.side.indices)
    return Gathering(groups[0].searchsorted(rows.side.groups[down]), (down, across), groups)


@planned
def bond_matrices(structure: Structure, cut: Cut) -> BondMatrices:
    fusions, groups, charges = _bond_sectors(_pattern(structure, cut))
    for fusion, labels in zip(fusions, cut[:2], strict=False):
        check_size([structure.axes[i] for i in labels], fusion.side.indices)
    rows, columns = (x.of(y).sized(structure.axes) for x, y in zip(fusions, cut[:2], strict=False))
    shapes = np.array([rows.sizes[groups[0]], columns.sizes[groups[1]]])
    return BondMatrices(charges, shapes, (rows, columns))


def _packed(recipe: Recipe, structure: Structure, cut: Cut, is_transposed: bool) -> int:
    order, sides = [1, 0] if is_transposed else [0, 1], bond_matrices(structure, cut).sides
    gathering = _into_matrices(_pattern(structure, cut), structure.indices).in_order(order)
    keys, layout = stored(structure)
    matrices = gathered(layout.extents, gathering, [sides[i] for i in order])[0]
    crossings = cut.owed ^ permutation(keys.labels, cut.rows + cut.columns) ^ cut.closing
    return copied(recipe, 0, layout, matrices, block_signs(grading_of(structure), keys, crossings))


def plan_matrices(structure: Structure, cut: Cut) -> Recipe:
    recipe = Recipe(structure.size)
    return recipe.giving(None, _packed(recipe, structure, cut, False))


def plan_decomposition(
    structure: Structure, cut: Cut, method: str, normalizes: bool, rank: int = 0
) -> Recipe:
    """Its results are the factors. "lq" gives the QR of the transposes, whose R `normalizes`."""
    recipe, shapes = Recipe(structure.size), bond_matrices(structure, cut).shapes
    kind: Kind = "qr" if method == "lq" else method  # type: ignore[assignment]
    filled = [(m, n) for m, n in (shapes[::-1] if method == "lq" else shapes).T.tolist() if m * n]
    first = recipe.add(
        Decompose(_packed(recipe, structure, cut, method == "lq"), kind, filled, rank)
    )
    factors = list(range(first, first + FACTOR_COUNTS[kind]))
    if normalizes:
        factors[1] = recipe.add(Entrywise(factors[1], recipe.add(Norm(factors[1])), "normalize"))
    return recipe.giving(None, *factors)


def plan_eigenvectors(sides: tuple[int, ...], chosen: Table, is_complex: bool) -> Recipe:
    """Some eigenvectors as rows, and if complex their conjugates. Each is a sector's column."""
    sector, column = chosen.values
    lengths = np.array(sides)[sector]
    offsets = starts_of(np.square(sides))[sector] + column, starts_of(lengths)
    recipe = Recipe(sum(side * side for side in sides))
    rows = recipe.add(Copy(0, Moves.of([(lengths, lengths, 1)], offsets), int(lengths.sum())))
    return recipe.giving(
        None, rows, *[recipe.add(Entrywise(rows, None, "conjugate"))] if is_complex else []
    )


@planned
def _factor_blocks(pattern: _Pattern, factor: int, kept: bytes) -> tuple[Keys, Gathering]:
    """A factor has every combination of its own legs, in each of the sectors that are `kept`."""
    fusions, groups, _ = _bond_sectors(pattern)
    side, own, out = fusions[factor].side, pattern.cut[:2][factor], pattern.cut[2:4][factor]
    (sectors,) = np.frombuffer(kept, bool).nonzero()
    counts = np.bincount(side.groups)[groups[factor][sectors]]
    check_block_count(counts.sum(), f"{_OP}: a factor would have")
    bond, place = expand(counts)
    tuples = side.firsts[groups[factor][sectors]][bond] + place
    labels = *own, len(pattern.flows)
    indices = np.column_stack([side.indices[tuples], bond])[:, list(map(labels.index, out))]
    order = row_codes(indices).argsort(kind="stable")
    owners, every = sectors[bond[order]], np.arange(len(kept))
    gathering = Gathering(owners, (tuples[order], owners), (groups[factor], every))
    return Keys(out, Table(indices[order])), gathering


def plan_factors(structure: Structure, cut: Cut, storage: Storage) -> Recipe:
    """The operands are the two factors, and then any weights, one for each vector that is kept.

    The outcome holds the structures of the left factor, the values and the right factor.
    """
    rule, matrices = structure.rule, bond_matrices(structure, cut)
    assert rule
    pattern, counts, label = (
        _pattern(structure, cut),
        np.array(storage.counts, np.int64),
        len(rule.legs),
    )
    bond = Sectors([pair for pair in zip(matrices.charges, storage.counts, strict=True) if pair[1]])
    leg, axes = leg_of(bond, False, rule.symmetry), (*structure.axes, bond)
    widths = matrices.shapes.min(axis=0) if storage.is_whole else counts
    recipe = Recipe(*(matrices.shapes @ widths).tolist(), *[bond.total] * sum(storage.weighted))

    grading = Grading.of(rule.symmetry, axes) if rule.symmetry.fermionic else None
    crossings = (
        permutation((*cut.rows, label), cut.left),
        permutation((label, *cut.columns), cut.right) ^ cut.closing,
    )
    results, structures = [], []
    for factor, own in enumerate([leg.conj(), leg]):
        keys, gathering = _factor_blocks(pattern, factor, (counts > 0).tobytes())
        result = end_to_end(keys, axes)
        order = [0, 1] if storage.transposed[factor] == bool(factor) else [1, 0]
        sides = matrices.sides[factor], SizedSide((label,), widths)
        source = gathered(result.extents, gathering.in_order(order), [sides[i] for i in order])[0]
        buffer = copied(
            recipe, factor, source, result, block_signs(grading, keys, crossings[factor])
        )
        if storage.weighted[factor]:
            weights = Layout({}, {label: 1}, starts_of(counts)[gathering.owners], bond.total)
            spread = copied(recipe, 2 + sum(storage.weighted[:factor]), weights, result)
            buffer = recipe.add(Entrywise(buffer, spread, "multiply"))
        legs = tuple([own if i == label else rule.legs[i] for i in keys.labels])
        charge = rule.charge if factor else rule.symmetry.neutral
        own_rule = ChargeRule(rule.symmetry, legs, charge)
        results.append(buffer)
        structures.append(Structure.with_rule(own_rule, keys.indices, result.size))
    values = every_sector(bond, rule.symmetry if rule.symmetry.fermionic else None)
    return recipe.giving((structures[0], values, structures[1]), *results)
