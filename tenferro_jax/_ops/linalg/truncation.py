"""How many of the largest values to keep."""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from tenferro_jax._ops.linalg.conventions import namespace, scale_of

CUTOFF_MODES = "abs", "rel", "sum2", "rsum2"


class Tolerances(NamedTuple):
    """They may be traced."""

    cutoff: ArrayLike
    multiplet: ArrayLike


def truncate(
    magnitudes: jax.Array, following: jax.Array, rest: jax.Array, mode: str, tolerances: Tolerances
) -> jax.Array:
    """The rank. With NaN, all is kept.

    `magnitudes` descend. Beyond them lie values whose largest is `following` and whose norm is
    `rest`, which are discarded in any case.
    """
    xp = namespace(magnitudes)
    cutoff, multiplet = (xp.asarray(x, magnitudes.dtype) for x in tolerances)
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
    return xp.max(xp.where(is_dropped | parts_multiplet, 1, ranks), -1)
