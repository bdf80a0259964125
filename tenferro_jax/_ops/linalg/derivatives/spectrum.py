"""A decomposition as its derivatives see it: which values tie, are zero, or border the cut."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tenferro_jax._ops.linalg.conventions import scale_of, times
from tenferro_jax._ops.linalg.powers import NO_POWERS, Power, Powers
from tenferro_jax._plan.linalg.problem import Kind

# Callers get s, left and right. Only a higher derivative reads u and vh, through the lower one.
FACTORS = "u", "s", "vh", "left", "right"
LEFT = "u", "left"


def noise_level(dtype: Any) -> float:
    """Values under this share of the largest are rounding errors."""
    return 4 * float(jnp.finfo(dtype).eps)


class Rule(NamedTuple):
    """How a decomposition is differentiated."""

    kind: Kind
    powers: Powers = NO_POWERS
    may_truncate: bool = False
    broadening: float | None = None
    is_nested: bool = False  # a lower derivative reads the factors

    def power(self, name: str) -> Power:
        return dict(zip(("left", "right"), self.powers, strict=True)).get(name, Power())


class Point(NamedTuple):
    """Where a derivative is taken. Past the rank, the factors are zero."""

    a: jax.Array
    u: jax.Array
    s: jax.Array
    vh: jax.Array
    following: jax.Array  # the largest magnitude that is discarded, or -1 if there is none

    @property
    def kept(self) -> jax.Array:
        return times(self.u * self.s[..., None, :], self.vh)

    @property
    def discarded(self) -> jax.Array:
        return self.a - self.kept


class Spectrum:
    """Its values are over `scale`. A name in the plural holds a matrix over all pairs of them."""

    def __init__(self, rule: Rule, point: Point) -> None:
        self.rule, self.point = rule, point
        self.scale = scale_of(point.s, -1)[..., None]
        self.s = s = point.s / self.scale[..., 0]
        self.largest = lax.stop_gradient(jnp.abs(s).max(-1))[..., None, None]
        self.noise = noise_level(s.dtype) * self.largest
        self.gaps, self.sums = s[..., None, :] - s[..., None], s[..., None, :] + s[..., None]
        self.on_diagonal = jnp.eye(s.shape[-1], dtype=bool)

        self.is_kept = (point.u != 0).any(-2)
        self.are_kept = self.is_kept[..., None] & self.is_kept[..., None, :]
        self.is_zero = jnp.abs(s) <= self.noise[..., 0]
        # The two vectors of a zero singular value turn independently.
        self.is_null = (self.sums <= 2 * self.noise) & self.are_kept & (rule.kind == "svd")
        margin = jnp.abs(s) - point.following[..., None] / self.scale[..., 0]
        self.is_parted = (margin <= 2 * self.noise[..., 0]) & (point.following >= 0)[..., None]
        self.is_parted &= self.is_kept

    def ties(self, width: float = 1) -> jax.Array:
        """The pairs within `width` times the noise. A complex zero ties with its own phases."""
        is_close = self.are_kept & (jnp.abs(self.gaps) <= 2 * width * self.noise)
        is_complex = self.point.u.dtype.kind == "c"
        return jnp.where(self.on_diagonal, self.is_null & is_complex, is_close)

    def bad_zeros(self, name: str) -> jax.Array:
        """The zeros at which a factor's vectors have no derivative, in whatever basis."""
        exponent = self.rule.power(name).exponent
        *_, rows, bond = self.point.u.shape
        own, other = rows > bond, self.point.vh.shape[-1] > bond  # have room outside their spans
        own, other = (own, other) if name in LEFT else (other, own)
        if self.rule.kind == "eigh":
            is_bad = exponent < 0 or exponent % 1 != 0
        elif exponent:  # with a unitary factor beside it, this one is their product with a
            is_bad = other or sorted(x.exponent for x in self.rule.powers) != [0, 1]
        else:
            is_bad = own
        return self.is_zero & self.is_kept & is_bad
