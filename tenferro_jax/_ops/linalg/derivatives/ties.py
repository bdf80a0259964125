"""Tangents and cotangents that are exact, or else NaN.

At a tie the values and the subspace are smooth, but single vectors are not, and `ds` cannot say how
the values mix. That is harmless to a loss that reads only values, or only vectors in a way that no
rotation of the pair changes. A loss that reads both needs the mixing, even if its cotangents there
are zero. Reverse mode sees which factors are read. Forward mode cannot, so it gives NaN for either
the tied vectors or the tied values.

Near a tie, dividing by the gap magnifies rounding. So each mode also bounds that error.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp

from tenferro_jax._ops.linalg.conventions import (
    adjoint,
    nan_where,
    nonzero,
    norm,
    scale_of,
    times,
)
from tenferro_jax._ops.linalg.derivatives.magnification import is_too_large, with_higher_orders
from tenferro_jax._ops.linalg.derivatives.spectrum import LEFT, Spectrum, noise_level
from tenferro_jax._ops.linalg.derivatives.tangents import Tangents
from tenferro_jax._ops.linalg.powers import NO_POWERS

_MATRIX = -2, -1


def _scatter(at: Spectrum) -> float:
    """By how many times the noise a decomposition may part equal values."""
    return max(1, min(at.point.a.shape[-2:]) ** 0.5 / 2)


def _anywhere(*masks: jax.Array) -> jax.Array:
    """For each matrix, from masks over its values or its pairs."""
    return reduce(or_, (mask.any(_MATRIX, keepdims=True) for mask in masks))


def _no_derivative(at: Spectrum, names: Sequence[str]) -> jax.Array:
    """A row that marks the vectors that have none, even as part of a subspace."""
    return reduce(or_, map(at.bad_zeros, names), at.is_parted)[..., None, :]


def forward(at: Spectrum, read: Sequence[str], da: jax.Array) -> list[jax.Array]:
    """The tangents of the factors in `read`."""
    absorbs = at.rule.powers != NO_POWERS
    gives_up_values = at.rule.is_nested or (absorbs and read != ("s",))
    ties = at.ties(_scatter(at) if gives_up_values else 1)
    tangents = Tangents(at, ties, da)

    # The turn of a pair is p over the gap. In a smooth loss it cancels, but its rounding does not.
    p = jnp.abs(jax.lax.stop_gradient(tangents.p))
    turns = (p + p.mT) / nonzero(norm(p, _MATRIX)) / nonzero(jnp.abs(at.gaps))
    turns *= at.sums if at.rule.kind == "svd" else at.largest
    turns = jnp.where(at.are_kept & ~ties & ~at.on_diagonal, turns, 0)
    is_rough = _anywhere(ties, _no_derivative(at, ("u", "vh", *read)))
    magnification = jnp.where(is_rough, jnp.inf, at.largest / _least_divisor(at))

    def marked(name: str) -> jax.Array:
        tangent = tangents.of(name)
        if name == "s":
            is_lost = (ties | _no_derivative(at, ("u", "vh"))).any(-2)
            return nan_where(is_lost & gives_up_values, tangent)
        is_lost = is_too_large(turns)
        if name in ("left", "right"):
            is_lost = is_lost | _no_derivative(at, [name]) | (ties & (not absorbs))
        is_lost = is_lost.any(-2, keepdims=True)
        tangent = nan_where(is_lost if name in LEFT else is_lost.mT, tangent)
        return with_higher_orders(magnification, tangent)

    return list(map(marked, read))


def _has_roots(at: Spectrum) -> bool:
    return any(power.exponent % 1 for power in at.rule.powers)


def _least_divisor(at: Spectrum) -> jax.Array:
    """Each further derivative may divide by it, whatever the direction of this one."""
    own = jnp.abs(at.sums) if at.rule.kind == "svd" or _has_roots(at) else jnp.inf
    divisors = jnp.where(at.on_diagonal, own, jnp.abs(at.gaps))
    return jnp.where(at.are_kept & ~at.is_null, divisors, jnp.inf).min(_MATRIX, keepdims=True)


def backward(at: Spectrum, cotangents: Mapping[str, jax.Array]) -> jax.Array:
    """The matrix's cotangent, from those of the factors that a loss reads."""

    def transposed(is_tied: jax.Array) -> jax.Array:
        def tangents(da: jax.Array) -> list[jax.Array]:
            return list(map(Tangents(at, is_tied, da).of, cotangents))

        return jax.linear_transpose(tangents, at.point.a)(list(cotangents.values()))[0]

    ties, vectors = at.ties(), {x: y for x, y in cotangents.items() if x != "s"}
    if not vectors:
        magnification = jnp.where(_has_a_kink(at, cotangents["s"]), jnp.inf, at.largest * 0)
        return with_higher_orders(magnification, transposed(ties))

    loss = _VectorLoss(at, jax.lax.stop_gradient(vectors))
    if "s" in cotangents:
        is_tied, is_lost = ties, _anywhere(ties)
    else:
        is_invariant = loss.is_invariant()
        is_tied = ties | (is_invariant & (at.ties(_scatter(at)) | loss.is_near()))
        is_lost = _anywhere(ties & ~is_invariant)
    if any(name == "s" or at.rule.power(name).exponent for name in cotangents):
        is_lost |= _anywhere(*(at.bad_zeros(name)[..., None] for name in vectors))
    for name, lengths in loss.lengths.items():
        is_lost |= _anywhere(_no_derivative(at, [name]) & (lengths > 0))

    result = transposed(is_tied)
    size = norm(jax.lax.stop_gradient(result), _MATRIX) * at.scale / loss.unit + loss.total
    magnification = loss.terms(is_tied) / nonzero(size)
    result = nan_where(is_lost | is_too_large(magnification), result)
    if _has_roots(at):  # their second derivatives cancel to the order of the least value
        least = jnp.where(at.is_kept, jnp.abs(at.s), jnp.inf).min(-1)[..., None, None]
        magnification = jnp.maximum(magnification, jnp.sqrt(at.largest / least))
    is_rough = _anywhere(is_tied, _no_derivative(at, ("u", "vh", *vectors)))
    return with_higher_orders(jnp.where(is_rough, jnp.inf, magnification), result)


def _has_a_kink(at: Spectrum, cotangent: jax.Array) -> jax.Array:
    """Whether a loss of the values tells tied ones apart, or slopes where a value is not smooth."""
    ties, row = at.ties(), cotangent[..., None, :]
    least = _invariance_tolerance(row.dtype) * jnp.abs(row).max(-1, keepdims=True)
    is_rough = _no_derivative(at, ("u", "vh")) | (ties & at.is_null)
    return _anywhere(ties & (jnp.abs(row - row.mT) > least), is_rough & (jnp.abs(row) > least))


def _invariance_tolerance(dtype: Any) -> float:
    """It allows for the rounding of a long computation between the factors and the loss."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


class _VectorLoss:
    """How a loss depends on the vectors. Sizes are over `unit`, and vectors are columns."""

    def __init__(self, at: Spectrum, cotangents: Mapping[str, jax.Array]) -> None:
        self._at = at
        columns = {
            name: jnp.where(at.is_kept[..., None, :], x if name in LEFT else adjoint(x), 0)
            * at.scale ** at.rule.power(name).exponent
            for name, x in cotangents.items()
        }
        largest = (jnp.abs(x).max(_MATRIX, keepdims=True) for x in columns.values())
        self.unit = scale_of(reduce(jnp.maximum, largest), _MATRIX)
        self._columns = {name: x / self.unit for name, x in columns.items()}
        self._values = {name: at.rule.power(name)(at.s)[..., None, :] for name in columns}
        self.lengths = {name: norm(x, -2) for name, x in self._columns.items()}
        # The size of the terms that a vector's turn adds to the loss.
        weights: Any = sum(jnp.abs(self._values[name]) * x for name, x in self.lengths.items())
        self._weights, self.total = weights + weights.mT, norm(weights, _MATRIX)

    def is_invariant(self) -> jax.Array:
        """Whether turning each pair, and changing its phases, leaves the loss as it is."""
        at, torques = self._at, []
        sizes: Any = 0
        for name, x in self._columns.items():
            basis = at.point.u if name in LEFT else adjoint(at.point.vh)
            overlaps = self._values[name].mT * times(basis.mT, x)
            torques.append(overlaps - adjoint(overlaps))
            sizes += jnp.abs(self._values[name]).mT * self.lengths[name]
        torque = jnp.abs(sum(torques))
        if at.rule.powers == NO_POWERS:
            torque = jnp.where(at.is_null, sum(map(jnp.abs, torques)), torque)
        rounding = _invariance_tolerance(torque.dtype) * (sizes + sizes.mT)
        is_still = torque <= rounding + noise_level(torque.dtype) * self.total
        has_no_phase = (is_still & at.on_diagonal).any(-1, keepdims=True)
        return is_still & has_no_phase & has_no_phase.mT

    def is_near(self) -> jax.Array:
        """The pairs that would lose half their digits by a division."""
        at = self._at
        limit = jnp.finfo(at.s.dtype).eps ** 0.5 * self._weights
        return (jnp.abs(at.gaps) * self.total < limit) & at.are_kept & ~at.on_diagonal

    def terms(self, is_tied: jax.Array) -> jax.Array:
        """The size of what adds up to the cotangent, times the spectrum's scale."""
        at = self._at
        inverses = jnp.where(is_tied | at.on_diagonal, 0, 1 / nonzero(jnp.abs(at.gaps)))
        if at.rule.kind == "svd":
            inverses += jnp.where(at.is_null, 0, 1 / nonzero(at.sums))
        return norm(jnp.where(at.are_kept, self._weights * inverses, 0), _MATRIX)
