"""Splitting a symmetric tensor through a new bond, and scaling a leg by its values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import axis_list, check_dtype, whole_number
from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._ops.core.padded import padded
from tenferro_jax._ops.linalg.conventions import standard_promotion
from tenferro_jax._ops.linalg.matricization import Matricization, parse_split
from tenferro_jax._ops.linalg.split import Options, parse_options
from tenferro_jax._ops.linalg.truncation import Tolerances
from tenferro_jax._plan.cache import planned
from tenferro_jax.sparse._buffers import block_list, can_pad, for_jax, is_on_host
from tenferro_jax.sparse._charges import structure, structure_under
from tenferro_jax.sparse._contract import einsum
from tenferro_jax.sparse._factoring import PackedFactors, factor_sectors
from tenferro_jax.sparse._fusing import fused, rule_of, unfused
from tenferro_jax.sparse._legs import ChargeRule, Leg, are_duals, as_charge, parse_charge
from tenferro_jax.sparse._padded_factoring import factor_padded
from tenferro_jax.sparse._structure import Structure
from tenferro_jax.sparse._tensor import BlockTensor, block_tensor, buffer_of, tensor_of


class BlockSplit(NamedTuple):
    """What `sparse.split` returns."""

    left: BlockTensor  # its charge is neutral, and its end of the new bond is dual
    s: Any  # a vector with a block for each sector, or None from "qr" and "lq"
    right: BlockTensor
    rank: jax.Array
    discarded: jax.Array


def split(
    subscripts: str,
    x: BlockTensor,
    *,
    method: str = "svd",
    max_rank: int | Leg | Mapping[Any, int] | None = None,
    cutoff: ArrayLike = 0.0,
    cutoff_mode: str = "rsum2",
    multiplet_tol: ArrayLike = 0.0,
    absorb: str | tuple[float, float] | None = None,
    normalize: bool = False,
    guess: BlockSplit | None = None,
    broadening: float | None = None,
) -> BlockSplit:
    """`tenferro_jax.split` for a tensor with legs. It truncates over all sectors together.

    Called eagerly, it waits for the values, and the bond has exactly those that are kept. Under a
    transform the bond is static, and what `cutoff` drops is zero.

    Args:
        max_rank: for all sectors together, or for each as a `Leg` or `{sector: size}`. Under a
            transform it must be for each.
        guess: has no effect, since every sector is decomposed whole.
    """
    op = "sparse.split"
    rule = rule_of(op, x)
    check_dtype(op, "x", x.dtype, "fc")
    layout = parse_split(op, subscripts, x.shape)
    _check_layout(op, layout, rule, method)
    if not isinstance(guess, BlockSplit | BlockTensor | None):
        raise TypeError(f"{op}: guess must be an earlier result, got {type(guess).__name__}")

    matrix = fused(op, x, (layout.rows, layout.columns), (False, True))
    matrix = matrix.project(_with_every_sector(matrix.structure))
    charges = [row for row, _ in matrix.structure.keys]
    sides = matrix.structure.block_shapes.min(axis=1).tolist()
    is_traced = is_under_transform()
    caps, bond = _limits(op, max_rank, rule, dict(zip(charges, sides, strict=True)), is_traced)
    options, tolerances = parse_options(
        op,
        layout,
        bond,
        sum(sides),
        method,
        cutoff,
        cutoff_mode,
        multiplet_tol,
        absorb,
        normalize,
        broadening,
    )

    factors = _factors(matrix, caps, options, tolerances, is_traced)
    sizes = {q: size for q, size in zip(charges, factors.sizes, strict=True) if size}
    structures = _factor_structures(matrix.structure, Leg(sizes, False, rule.symmetry))
    left, right = tensor_of(factors.left, structures[0]), tensor_of(factors.right, structures[2])
    s = None if factors.values is None else tensor_of(factors.values, structures[1])
    left = unfused(left, 0, tuple(map((*layout.rows, layout.bond).index, layout.left)))
    right = unfused(right, 1, tuple(map((layout.bond, *layout.columns).index, layout.right)))
    return BlockSplit(left, s, right, for_jax(factors.rank), for_jax(factors.discarded))


def _check_layout(op: str, layout: Matricization, rule: ChargeRule, method: Any) -> None:
    if layout.batch:
        raise ValueError(
            f"{op}: axis {layout.batch[0]} is in both results, which would not conserve its "
            "charge. Use jax.vmap for a batch."
        )
    if method == "eigh":
        rows, columns = ([rule.legs[i] for i in side] for side in (layout.rows, layout.columns))
        if (
            len(rows) != len(columns)
            or not all(map(are_duals, rows, columns))
            or np.any(rule.charge)
        ):
            raise ValueError(
                f"{op}: with method 'eigh' the charge must be neutral, and the two sides' legs "
                f"must be duals in the order written; got {rule.charge!r}, {rows} and {columns}"
            )


@planned
def _with_every_sector(matrix: Structure) -> Structure:
    """A block that is not stored is zero, and has values and vectors like any other."""
    whole = structure(matrix.legs or (), matrix.charge)
    is_filled = whole.block_shapes.all(axis=1)
    return Structure.of(whole.axes, whole.indices.values[is_filled]).under(whole.rule)


def _limits(
    op: str, max_rank: Any, rule: ChargeRule, sides: Mapping[Any, int], is_traced: bool
) -> tuple[list[int], int]:
    """The most values for each sector, and for all."""
    total = sum(sides.values())
    max_rank = max_rank.sectors if isinstance(max_rank, Leg) else max_rank
    if isinstance(max_rank, Mapping):
        given = {
            parse_charge(op, "a sector of max_rank", rule.symmetry, q): whole_number(
                f"{op}: max_rank[{q!r}]", size
            )
            for q, size in max_rank.items()
        }
        _check_signs(op, given, sides, rule.symmetry)
        caps = [min(side, given.get(q, 0)) for q, side in sides.items()]
        if total and not any(caps):
            raise ValueError(f"{op}: max_rank must keep some of the sectors {sides}, got {given}")
        return caps, sum(caps)
    bond = total if max_rank is None else min(total, whole_number(f"{op}: max_rank", max_rank, 1))
    if is_traced and bond < total:
        raise ValueError(
            f"{op}: under a transform the sectors' sizes are static, so max_rank must be a Leg or "
            f"a {{sector: size}}, such as the bond of an eager call; got {max_rank}"
        )
    return list(sides.values()), bond


def _check_signs(
    op: str, given: Mapping[Any, int], sides: Mapping[Any, int], symmetry: Any
) -> None:
    """The bond has the charges of a plain first leg, so those of a dual one are easily given."""
    negated = {as_charge(symmetry, -np.atleast_1d(q)): size for q, size in given.items()}

    def fit(limits: Mapping[Any, int]) -> tuple[int, bool]:
        sizes = [(size, sides.get(q, 0)) for q, size in limits.items() if size]
        return sum(side > 0 for _, side in sizes), all(size <= side for size, side in sizes)

    if fit(negated) > fit(given):
        raise ValueError(
            f"{op}: the charges in max_rank seem to have the wrong sign. The new bond has the "
            f"sectors {dict(sides)}, which suit {negated} better than {dict(given)}. Negate the "
            "charges, or name only sectors and sizes that the bond has."
        )


def _factors(
    matrix: BlockTensor, caps: list[int], options: Options, tolerances: Tolerances, is_traced: bool
) -> PackedFactors:
    buffer = buffer_of(matrix)
    if not caps:
        empty = np.zeros(0, buffer.dtype)
        values = None if options.method in ("qr", "lq") else empty.real
        return PackedFactors.untruncated(empty, empty, [])._replace(values=values)
    if can_pad(buffer):
        shapes = matrix.structure.block_shapes
        if factors := factor_padded(padded(buffer), shapes, caps, options, tolerances):
            return factors
    on_host = not is_traced and is_on_host(buffer)
    blocks = block_list(np.asarray(buffer) if on_host else matrix.data, matrix.structure)
    with standard_promotion():
        return factor_sectors(blocks, caps, options, tolerances, is_traced)


@planned
def _factor_structures(matrix: Structure, bond: Leg) -> tuple[Structure, Structure, Structure]:
    """Of the left matrix, the values and the right matrix, with blocks in the bond's order."""
    rule = matrix.rule
    assert rule
    kept = matrix.indices.values[[row in bond.sectors for row, _ in matrix.keys]]
    own = np.arange(len(kept))
    neutral = replace(rule, legs=(rule.legs[0], bond.conj()), charge=as_charge(rule.symmetry, 0))
    return (
        structure_under(neutral, np.column_stack([kept[:, 0], own])),
        Structure.of([tuple(bond.sectors.items())], own[:, None]),
        structure_under(
            replace(rule, legs=(bond, rule.legs[1])), np.column_stack([own, kept[:, 1]])
        ),
    )


def scale(x: BlockTensor, s: BlockTensor, axis: int, power: float = 1) -> BlockTensor:
    """Multiplies one leg of `x` by `s**power`. Zero stays zero under a negative power.

    `s` is a vector with a block for each of that leg's sectors, as `split` gives.
    """
    op = "sparse.scale"
    own = block_tensor(op, "x", x).structure
    axes = axis_list(op, "axis", axis, x.ndim)
    if len(axes) != 1 or block_tensor(op, "s", s).ndim != 1:
        raise ValueError(f"{op}: axis must be one axis and s a vector; got {axis} and {s.shape}")
    if not set(own.axes[axes[0]]) <= set(s.structure.axes[0]):
        raise ValueError(
            f"{op}: s must have the sectors of axis {axis}, {own.sectors[axes[0]]}; "
            f"got {s.structure.sectors[0]}"
        )
    labels = list(range(x.ndim))
    return einsum(x, labels, s if power == 1 else s**power, axes, labels).project(own)
