"""Splitting a symmetric tensor through a new bond, and scaling a leg by its values.

Pickles of earlier releases name `BlockSplit` here, so it must stay in this module.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import axis_list, check_dtype, whole_number
from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._ops.linalg.matricization import Matricization, parse_split
from tenferro_jax._ops.linalg.split import parse_options
from tenferro_jax._ops.linalg.truncation import Tolerances
from tenferro_jax._plan.cache import planned
from tenferro_jax.sparse._allowed import every_sector
from tenferro_jax.sparse._buffers.factoring import with_kept_bond, with_static_bond
from tenferro_jax.sparse._buffers.guessing import guesses_from
from tenferro_jax.sparse._buffers.owing import without_signs
from tenferro_jax.sparse._buffers.truncation import SplitRequest, states_in
from tenferro_jax.sparse._charges import required_rule
from tenferro_jax.sparse._contract import einsum
from tenferro_jax.sparse._legs import ChargeRule, Leg, are_duals
from tenferro_jax.sparse._operators import values_of
from tenferro_jax.sparse._pickling import public
from tenferro_jax.sparse._plan.signs import closing
from tenferro_jax.sparse._plan.splitting import Cut, bond_matrices
from tenferro_jax.sparse._run import runner_for
from tenferro_jax.sparse._run.values import Values, is_concrete
from tenferro_jax.sparse._symmetry import Charge, Symmetry
from tenferro_jax.sparse._tensor import BlockTensor, tensor_of

_parsed = planned.latest(256)(parse_split)


@public
class BlockSplit(NamedTuple):
    """What `sparse.split` returns."""

    left: BlockTensor  # its charge is neutral, and its end of the new bond is dual
    s: Any  # a vector with a block for each sector, or None from "qr" and "lq"
    right: BlockTensor
    rank: jax.Array
    discarded: jax.Array

    def __reduce__(self) -> tuple[Any, ...]:
        """A JAX array is stored as NumPy's, since its own pickle names a private function."""
        return BlockSplit, tuple(np.asarray(x) if is_concrete(x) else x for x in self)


def split(
    subscripts: str,
    x: BlockTensor,
    *,
    method: str = "svd",
    max_rank: int | Leg | Mapping[Any, int] | None = None,
    min_rank: int = 1,
    cutoff: ArrayLike = 0.0,
    cutoff_mode: str = "rsum2",
    multiplet_tol: ArrayLike = 0.0,
    absorb: str | tuple[float, float] | None = None,
    normalize: bool = False,
    guess: BlockSplit | BlockTensor | None = None,
    broadening: float | None = None,
) -> BlockSplit:
    """`tenferro_jax.split` for a tensor with legs. It truncates over all sectors together.

    Called eagerly, it waits for the values, and the bond has exactly those that are kept. Under a
    transform the bond is static, and what `cutoff` drops is zero.

    Args:
        max_rank: for all sectors together, or for each as a `Leg` or `{sector: size}`. Where
            the values are not known, as under `jit`, it must be for each. With SU(2), a number
            counts states, and a multiplet is kept whole or not at all.
        min_rank: so many are kept whatever `cutoff` and `multiplet_tol` say, if `max_rank` allows.
        guess: an earlier result with this bond, or its `left`. It changes only the time taken, and
            only under a transform, in large sectors of which little is kept.
    """
    op = "sparse.split"
    (values, owed), rule = without_signs(values_of(op, "x", x)), required_rule(op, x.structure)
    rule.check_even(op, "x")
    if values.dtype.char not in "fdFD":
        check_dtype(op, "x", values.dtype, "fc")
    # The legs are checked sector by sector, so here every axis stands in with the same extent.
    layout = (_parsed if isinstance(subscripts, str) else parse_split)(
        op, subscripts, (2,) * x.ndim
    )
    _check_layout(op, layout, rule, method)
    if not isinstance(guess, BlockSplit | BlockTensor | None):
        raise TypeError(f"{op}: guess must be an earlier result, got {type(guess).__name__}")

    cut = Cut(layout.rows, layout.columns, layout.left, layout.right, owed)
    if method == "eigh" and rule.symmetry.fermionic:
        cut = cut._replace(closing=closing(rule.legs, cut.columns))
    charges, shapes, _, dimensions = bond_matrices(x.structure, cut)
    sides, is_traced = shapes.min(axis=0).tolist(), is_under_transform()
    caps, bond = _limits(op, max_rank, rule, dict(zip(charges, sides, strict=True)), dimensions)
    options, tolerances = parse_options(
        op,
        layout,
        bond,
        states_in(sides, dimensions),
        method,
        cutoff,
        cutoff_mode,
        multiplet_tol,
        absorb,
        normalize,
        broadening,
    )

    least = min(bond, whole_number(f"{op}: min_rank", min_rank))
    tolerances = tolerances._replace(min_rank=least if least > 1 else None)

    request = SplitRequest(x.structure, cut, sides, caps, dimensions, options, tolerances)
    if is_traced and bond < request.states(caps):
        request = _with_known_bond(op, request, values, charges)
    if is_traced and bond:
        earlier = guess.left if isinstance(guess, BlockSplit) else guess
        guesses = None
        if earlier is not None:
            given = earlier.structure, values_of(op, "guess", earlier)
            guesses = guesses_from(request, values.dtype, *given)
        found = with_static_bond(request, values, guesses)
    else:
        found = with_kept_bond(request, values, runner_for(values))
    (left, s, right), (first, second, third) = found.buffers, found.structures
    vector = None if s is None else tensor_of(s, second)
    return BlockSplit(
        tensor_of(left, first), vector, tensor_of(right, third), found.rank, found.discarded
    )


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


def _limits(
    op: str, max_rank: Any, rule: ChargeRule, sides: Mapping[Any, int], dimensions: Sequence[int]
) -> tuple[list[int], int]:
    """The most values for each sector, and the most states for all."""
    total = states_in(list(sides.values()), dimensions)
    max_rank = max_rank.sectors if isinstance(max_rank, Leg) else max_rank
    if isinstance(max_rank, Mapping):
        given = {
            rule.symmetry.parse_charge(op, "a sector of max_rank", q): whole_number(
                f"{op}: max_rank[{q!r}]", size
            )
            for q, size in max_rank.items()
        }
        _check_signs(op, given, sides, rule.symmetry)
        caps = [min(side, given.get(q, 0)) for q, side in sides.items()]
        if total and not any(caps):
            raise ValueError(f"{op}: max_rank must keep some of the sectors {sides}, got {given}")
        return caps, states_in(caps, dimensions)
    bond = total if max_rank is None else min(total, whole_number(f"{op}: max_rank", max_rank, 1))
    return list(sides.values()), bond


def _with_known_bond(
    op: str, request: SplitRequest, values: Values, charges: Sequence[Charge]
) -> SplitRequest:
    """Under `grad` outside `jit` the values are known, so an eager split can size the sectors."""
    given = values.for_jax(), *request.tolerances[:2]
    known: list[Any] = [
        x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in given
    ]
    if any(x is None for x in known):
        raise ValueError(
            f"{op}: under jit, vmap or a loop the sectors' sizes are static, so max_rank must be a "
            "Leg or a {sector: size}, such as the bond of an eager call; got "
            f"{request.options.bond}"
        )
    with jax.core.eval_context():
        tolerances = request.tolerances._replace(cutoff=known[1], multiplet=known[2])
        eager, concrete = request._replace(tolerances=tolerances), Values(known[0])
        (kept,) = with_kept_bond(eager, concrete, runner_for(concrete)).structures[1].sectors
    caps = [kept.get(q, 0) for q in charges]
    options = request.options._replace(bond=request.states(caps))
    return request._replace(caps=caps, options=options, tolerances=Tolerances(0.0, 0.0))


def _check_signs(
    op: str, given: Mapping[Any, int], sides: Mapping[Any, int], symmetry: Symmetry
) -> None:
    """The bond has the charges of a plain first leg, so those of a dual one are easily given."""
    negated = {symmetry.opposite(q): size for q, size in given.items()}

    def fit(limits: Mapping[Any, int]) -> tuple[int, bool]:
        sizes = [(size, sides.get(q, 0)) for q, size in limits.items() if size]
        return sum(side > 0 for _, side in sizes), all(size <= side for size, side in sizes)

    if fit(negated) > fit(given):
        raise ValueError(
            f"{op}: the charges in max_rank seem to have the wrong sign. The new bond has the "
            f"sectors {dict(sides)}, which suit {negated} better than {dict(given)}. Negate the "
            "charges, or name only sectors and sizes that the bond has."
        )


def scale(x: BlockTensor, s: BlockTensor, axis: int, power: float = 1) -> BlockTensor:
    """Multiplies one leg of `x` by `s**power`. Zero stays zero under a negative power.

    `s` is a vector with a block for each of that leg's sectors, as `split` gives.
    """
    op = "sparse.scale"
    values_of(op, "x", x), values_of(op, "s", s)
    own, axes = x.structure, axis_list(op, "axis", axis, x.ndim)
    if len(axes) != 1 or s.ndim != 1:
        raise ValueError(f"{op}: axis must be one axis and s a vector; got {axis} and {s.shape}")
    if not set(own.axes[axes[0]]) <= set(s.structure.axes[0]):
        raise ValueError(
            f"{op}: s must have the sectors of axis {axis}, {own.sectors[axes[0]]}; "
            f"got {s.structure.sectors[0]}"
        )
    sectors = own.axes[axes[0]]
    if len(s.structure.axes[0]) > len(sectors):  # or the product would lose its legs
        s = s.project(every_sector(sectors, s.structure.bond_symmetry))
    labels = list(range(x.ndim))
    return einsum(x, labels, s if power == 1 else s**power, axes, labels).project(own)
