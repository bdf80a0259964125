"""The formulas for the factors' tangents. `ties.py` decides where they hold.

With `a = u s vh + discarded` and `p = uh da v`, the kept vectors turn among themselves by
`p_ij / (s_j - s_i)` and, in an SVD, by `p_ij / (s_j + s_i)`. For a pair that counts as tied, the
entry goes into `ds` instead, which is then a matrix, and from there into the powers of `s`. The two
forms differ by a rotation of the pair. The vectors also leave their span, which takes a Sylvester
equation in the discarded part.
"""

from functools import cached_property

import jax
import jax.numpy as jnp

from tenferro_jax._ops.linalg.conventions import (
    adjoint,
    adjoint_times,
    hermitian_part,
    nonzero,
    pivots,
    squared_magnitude,
    times,
)
from tenferro_jax._ops.linalg.derivatives.spectrum import LEFT, Spectrum
from tenferro_jax._ops.linalg.derivatives.sylvester import solve_sylvester
from tenferro_jax._ops.linalg.powers import Power


def divided_differences(x: jax.Array, values: jax.Array, slopes: jax.Array) -> jax.Array:
    """`(f(x_j) - f(x_i)) / (x_j - x_i)` for all pairs, from the values and slopes of f.

    The mean slope stands in wherever it is within the quotient's own rounding error.
    """

    def both(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return y[..., None], y[..., None, :]

    (x_i, x_j), (f_i, f_j), (slope_i, slope_j) = map(both, (x, values, slopes))
    gaps, slope = x_j - x_i, (slope_i + slope_j) / 2
    largest = jnp.abs(x).max(-1, initial=0)[..., None, None]
    rounding = abs(f_i) + abs(f_j) + largest * jnp.minimum(abs(slope_i), abs(slope_j))
    is_close = abs(f_j - f_i - slope * gaps) <= 2 * jnp.finfo(x.dtype).eps * rounding
    is_close |= gaps == 0
    return jnp.where(is_close, slope, (f_j - f_i) / jnp.where(is_close, 1, gaps))


class Tangents:
    """Of an SVD or an eigendecomposition, linear in `da`, which for "eigh" is Hermitian.

    Each part is computed only if a factor needs it.
    """

    def __init__(self, spectrum: Spectrum, is_tied: jax.Array, da: jax.Array) -> None:
        self._at, self._is_tied, self._da = spectrum, is_tied | spectrum.on_diagonal, da
        self._u, self._v = spectrum.point.u, adjoint(spectrum.point.vh)
        self._da_v = times(da, self._v) / spectrum.scale
        self.p = adjoint_times(self._u, self._da_v)

    def of(self, name: str) -> jax.Array:
        at = self._at
        if name == "s":
            return jnp.sum(jnp.where(at.on_diagonal, self.p.real * at.scale, 0), -1)
        power, side = at.rule.power(name), int(name not in LEFT)
        values, out = power(at.s)[..., None, :], self._outside[side]
        total = self._turned[side] * values
        total += out if power.exponent == 1 else out * (values * self._inverse_values)
        if power.exponent:
            basis, mixing = (self._v, adjoint(self._ds)) if side else (self._u, self._ds)
            total += times(basis, self._power_differences(power) * mixing)
        total *= at.scale**power.exponent
        return adjoint(total) if side else total

    def _inverse(self, x: jax.Array, is_zero: jax.Array) -> jax.Array:
        if (broadening := self._at.rule.broadening) is not None:
            floor = max(broadening, jnp.finfo(x.dtype).tiny ** 0.5)  # its square must not underflow
            return x / (x**2 + floor * nonzero(self._at.largest) ** 2)
        return jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, x))

    @cached_property
    def _inverse_values(self) -> jax.Array:
        return self._inverse(self._at.s[..., None, :], self._at.is_zero[..., None, :])

    @cached_property
    def _ds(self) -> jax.Array:
        return jnp.where(
            self._at.is_null, self.p, jnp.where(self._is_tied, hermitian_part(self.p), 0)
        )

    def _power_differences(self, power: Power) -> jax.Array | float:
        if power.exponent == 1:
            return 1
        s = jnp.where(self._at.is_zero, 0, self._at.s)
        return divided_differences(s, power(s), power.exponent * power(s) / nonzero(s))

    @cached_property
    def _turned(self) -> tuple[jax.Array, jax.Array]:
        """How u and v move within their spans."""
        at, u, v = self._at, self._u, self._v
        hermitian = hermitian_part(self.p)
        together = hermitian * self._inverse(at.gaps, self._is_tied | ~at.are_kept)
        if at.rule.kind == "eigh":
            du = dv = times(u, together)
        else:
            apart = (self.p - hermitian) * self._inverse(at.sums, at.is_null | ~at.are_kept)
            du, dv = times(u, together + apart), times(v, together - apart)
        if u.dtype.kind != "c":
            return du, dv
        # Each pivot keeps its phase.
        pivot, moved = jnp.where(pivots(u), u, 0), du + self._outside[0] * self._inverse_values
        drift = jnp.sum((pivot.conj() * moved).imag, -2, keepdims=True)
        angle = drift / nonzero(jnp.sum(squared_magnitude(pivot), -2, keepdims=True))
        return du - 1j * angle * u, dv - 1j * angle * v

    @cached_property
    def _outside(self) -> tuple[jax.Array, jax.Array]:
        """What leaves the spans of u and v, times s."""
        at, kind = self._at, self._at.rule.kind

        def outside(basis: jax.Array, moved: jax.Array, within: jax.Array) -> jax.Array:
            is_whole = not at.rule.may_truncate and basis.shape[-2] == basis.shape[-1]
            return jnp.zeros_like(basis) if is_whole else moved - times(basis, within)

        out_u = out_v = outside(self._u, self._da_v, self.p)
        if kind == "svd":
            out_v = outside(self._v, adjoint_times(self._da, self._u) / at.scale, adjoint(self.p))
        if not at.rule.may_truncate:
            return out_u, out_v
        is_skipped = (at.is_parted | (at.point.following < 0)[..., None])[..., None, :]
        inverse = jnp.where(is_skipped, 0, self._inverse_values)
        return solve_sylvester(kind, at.point.discarded / at.scale, inverse, out_u, out_v)
