"""How many of the largest values to keep. The values are JAX's arrays, or NumPy's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from tenferro_jax._ops.linalg.conventions import namespace, scale_of
from tenferro_jax._ops.linalg.derivatives.spectrum import Rule
from tenferro_jax._ops.linalg.powers import Powers
from tenferro_jax._plan.tables import starts_of

CUTOFF_MODES = "abs", "rel", "sum2", "rsum2"


class Options(NamedTuple):
    method: Any
    bond: int
    may_truncate: bool
    cutoff_mode: str
    powers: Powers
    normalize: bool
    broadening: float | None

    @property
    def rule(self) -> Rule:
        return Rule(self.method, self.powers, self.may_truncate, self.broadening)


class Tolerances(NamedTuple):
    """They may be traced."""

    cutoff: ArrayLike
    multiplet: ArrayLike
    min_rank: int | None = None


def truncate(
    magnitudes: jax.Array, following: jax.Array, rest: jax.Array, mode: str, tolerances: Tolerances
) -> jax.Array:
    """The rank. With NaN, all is kept.

    `magnitudes` descend. Beyond them lie values whose largest is `following` and whose norm is
    `rest`, which are discarded in any case.
    """
    xp = namespace(magnitudes)
    cutoff, multiplet = (xp.asarray(x, magnitudes.dtype) for x in tolerances[:2])
    top = scale_of(magnitudes, -1)
    values = magnitudes / top
    squares = xp.concatenate([values, rest[..., None] / top], -1) ** 2
    tails = xp.cumsum(squares[..., ::-1], -1)[..., ::-1]  # what each rank would discard
    measure, threshold = {
        "abs": (magnitudes, cutoff),
        "rel": (values, cutoff * values[..., :1]),
        "sum2": (xp.sqrt(tails[..., :-1]) * top, xp.sqrt(cutoff)),
        "rsum2": (tails[..., :-1], cutoff * tails[..., :1]),
    }[mode]
    is_dropped = (measure <= threshold) & (cutoff > 0)

    after = xp.concatenate([values[..., 1:], following[..., None] / top], -1)
    parts_multiplet = xp.abs(values - after) < multiplet * values
    # The largest rank whose last value is not dropped and ends a multiplet, or else 1.
    ranks = xp.arange(1, values.shape[-1] + 1, dtype=xp.int32)
    rank = xp.max(xp.where(is_dropped | parts_multiplet, 1, ranks), -1)
    return rank if tolerances.min_rank is None else xp.maximum(rank, tolerances.min_rank)


def kept_counts(
    values: Any, sides: Sequence[int], caps: Sequence[int], options: Options, tolerances: Tolerances
) -> Any:
    """How many values each of some sectors keeps, up to its cap.

    The sectors' values lie end to end, each with the largest magnitudes first.
    """
    if not options.may_truncate:
        return np.array(caps)
    xp, starts, bond = namespace(values), starts_of(sides), options.bond
    positions, magnitudes = np.arange(len(values)), abs(values)
    # NaN goes first, so that it is kept and shows.
    order = xp.argsort(xp.where(xp.isnan(magnitudes), -xp.inf, -magnitudes), stable=True)
    magnitudes = candidates = magnitudes[order]
    dropped, is_out = magnitudes[bond:], np.False_
    if list(caps) != list(sides):
        is_out = xp.asarray(positions >= (starts + caps).repeat(sides))[order]
        is_parted = _from_a_parted_multiplet(is_out, magnitudes, tolerances.multiplet)
        may_go = xp.cumsum(~is_out) > (0 if tolerances.min_rank is None else tolerances.min_rank)
        is_out = is_out | (is_parted & may_go)
        last = xp.argsort(is_out, stable=True)
        order, magnitudes, is_out = order[last], magnitudes[last], is_out[last]
        candidates = xp.where(is_out, 0, magnitudes)
        dropped = xp.where(is_out | (positions >= bond), magnitudes, 0)

    scale = scale_of(dropped, 0)
    following, rest = candidates[bond:].max(initial=0), scale[0] * xp.linalg.norm(dropped / scale)
    rank = truncate(candidates[:bond], following, rest, options.cutoff_mode, tolerances)
    sectors = xp.asarray(np.arange(len(sides)).repeat(sides))[order]
    is_kept = (positions < rank) & ~is_out
    if xp is np:
        return np.bincount(sectors[is_kept], minlength=len(sides))
    return xp.zeros(len(sides), rank.dtype).at[sectors].add(is_kept.astype(rank.dtype))


def _from_a_parted_multiplet(is_out: Any, magnitudes: Any, tolerance: Any) -> Any:
    """Marks all values from the first multiplet that is only partly out, except the largest."""
    xp, positions = namespace(magnitudes), np.arange(len(magnitudes))
    is_close = -xp.diff(magnitudes) < tolerance * magnitudes[:-1]
    multiplets = xp.concatenate([xp.zeros(1, int), xp.cumsum(~is_close)])
    is_parted = is_close & (is_out[:-1] != is_out[1:])
    first = xp.where(is_parted, multiplets[1:], len(positions)).min(initial=len(positions))
    return (multiplets >= first) & (positions > 0)
