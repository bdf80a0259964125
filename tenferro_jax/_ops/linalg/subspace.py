"""A few of the largest values, by subspace iteration with a Chebyshev filter.

A round multiplies a block of columns by the matrix several times, extracts Ritz pairs and checks
their residuals. Those and the Ritz values tell how many more products are needed. If that is more
than the budget, as on a flat spectrum, the dense method takes over.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tenferro_jax._ops.core.primitive import varying_alike
from tenferro_jax._ops.linalg.conventions import (
    Leading,
    adjoint,
    adjoint_times,
    by_magnitude,
    nonzero,
    norm,
    squared_magnitude,
    times,
)
from tenferro_jax._ops.linalg.primitive import decompose, leading
from tenferro_jax._plan.linalg.library import SubspaceIteration

_TOLERANCES = {True: 5e-14, False: 1e-7}  # of a residual over the largest value, if double or not
_GAP_SHARE = 0.01  # the residual of the first pair that is not kept, over the gap before it
_CHOLESKY_SHIFT = 1e-12
_ESTIMATE_MARGIN = 1.5  # early Ritz values underestimate the products that are still needed
_SAFETY = 30  # by which a round aims below the tolerance, since an extraction costs many products


class _RitzPairs(NamedTuple):
    u: jax.Array
    s: jax.Array
    v: jax.Array
    residuals: jax.Array

    @property
    def edge(self) -> jax.Array:
        """About the largest value outside the block.

        A mix of two signs has a small Ritz value but not a short image, so this takes the image.
        """
        return jnp.hypot(self.s, self.residuals).min()


def subspace_iteration(method: SubspaceIteration, a: jax.Array, guess: jax.Array | None) -> Leading:
    """Of one matrix in double precision, with entries near 1 at most. Signs are not yet fixed."""
    keep, kind = method.keep, method.stack.kind
    tolerance = _TOLERANCES[method.stack.is_double]

    def excess(pairs: _RitzPairs) -> jax.Array:
        """The factor by which the residuals must still fall."""
        s, goal = jnp.abs(pairs.s), nonzero(tolerance * jnp.abs(pairs.s[0]))
        # Were the next pair unsettled, it could yet grow past those that are kept.
        next_goal = jnp.maximum(goal, _GAP_SHARE * (s[keep - 1] - s[keep]))
        return jnp.maximum(pairs.residuals[:keep].max() / goal, pairs.residuals[keep] / next_goal)

    def products_needed(pairs: _RitzPairs) -> jax.Array:
        s = jnp.abs(pairs.s)
        rate = jnp.arccosh(jnp.maximum(s[keep] / jnp.maximum(pairs.edge, tolerance * s[0]), 1))
        needed = jnp.log(_SAFETY * excess(pairs)) / rate
        return 2 * jnp.ceil(jnp.clip(jnp.nan_to_num(needed), 1, method.budget) / 2).astype(int)

    def round_(state: Any) -> Any:
        pairs, products, spent, _ = state
        block = _filtered(kind, a, pairs.u, pairs.edge, products)
        pairs = _extract(kind, a, block)
        return (
            pairs,
            products_needed(pairs),
            spent + products + method.extraction_cost,
            excess(pairs),
        )

    def goes_on(state: Any) -> jax.Array:
        _, products, spent, factor = state
        expected = spent + _ESTIMATE_MARGIN * products + method.extraction_cost
        return (factor > 1) & ((spent == 0) | (expected <= method.budget))

    zeros = jnp.zeros((a.shape[1], method.width), a.dtype)
    start = _RitzPairs(_start(method, a, guess), zeros[0].real, zeros, zeros[0].real)
    state = _varying_as(a, (start, method.FIRST_PRODUCTS, 0, jnp.inf))
    pairs, *_, factor = lax.while_loop(goes_on, round_, state)

    def converged() -> Leading:
        u, s, vh = pairs.u[:, :keep], pairs.s[:keep], adjoint(pairs.v[:, :keep])
        rest = jnp.sqrt(squared_magnitude(a - times(u * s, vh)).sum())
        return Leading(u, s, vh, jnp.abs(pairs.s[keep]), rest)

    def dense() -> Leading:
        result = leading(kind, a.astype(method.stack.dtype), keep, iterate=False)
        return jax.tree.map(lambda x: x.astype(jnp.result_type(x, jnp.float64)), result)

    return lax.cond(factor <= 1, converged, dense)


def _varying_as(a: jax.Array, carry: Any) -> Any:
    """Inside a `shard_map`, a loop's carry must vary from the start as it will later."""
    return jax.tree.map(lambda x: varying_alike([a, jnp.asarray(x)])[1], carry)


def _start(method: SubspaceIteration, a: jax.Array, guess: jax.Array | None) -> jax.Array:
    """Random columns, after those of the guess that are of use.

    They are seeded by the matrix's bits. Fixed ones would miss a vector that is orthogonal to them.
    """
    bits = lax.bitcast_convert_type(a.real + a.imag, jnp.uint64)
    odd = 2 * jnp.arange(a.size, dtype=jnp.uint64).reshape(a.shape) + 1
    key = jax.random.key(jnp.sum((bits ^ bits >> 32) * odd), impl="threefry2x32")
    block = jax.random.uniform(key, (a.shape[0], method.width), jnp.float32, -1, 1).astype(a.dtype)
    if guess is None:
        return block
    unit = guess / norm(guess, 0)
    guessed = jnp.where(jnp.isfinite(unit).all(0), unit, block[:, : method.keep])
    return jnp.concatenate([guessed, block[:, method.keep :]], 1)


def _filtered(
    kind: str, a: jax.Array, block: jax.Array, edge: jax.Array, products: Any
) -> jax.Array:
    """Left vectors after an even number of products, which damp the values up to `edge`."""

    def step(multiply: Any, current: jax.Array, previous: jax.Array) -> Any:
        following = multiply(a, current) - edge**2 / 4 * previous
        # The recurrence still holds if both its terms are recombined alike.
        mix = _orthonormalising(following)
        return times(following, mix), times(current, mix)

    def there_and_back(_: Any, blocks: Any) -> Any:
        return step(times, *step(times if kind == "eigh" else adjoint_times, *blocks))

    previous = _varying_as(a, jnp.zeros((a.shape[1], block.shape[1]), a.dtype))
    return lax.fori_loop(0, products // 2, there_and_back, (block, previous))[0]


def _orthonormalising(block: jax.Array) -> jax.Array:
    """The inverse R of a shifted Cholesky QR. It only keeps the columns independent."""
    gram = adjoint_times(block, block)
    lengths = nonzero(jnp.sqrt(jnp.diagonal(gram).real))
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    gram = gram / lengths / lengths[:, None] + _CHOLESKY_SHIFT * identity
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    return adjoint(lax.linalg.triangular_solve(lower, identity, lower=True)) / lengths[:, None]


def _extract(kind: str, a: jax.Array, block: jax.Array) -> _RitzPairs:
    basis, _ = decompose("qr", [adjoint_times(a, block)])[0]
    image = times(a, basis)
    if kind == "eigh":
        s, turn = by_magnitude(*decompose("eigh", [adjoint_times(basis, image)])[0])
        u = v = times(basis, turn)
        error = times(image, turn) - u * s
    else:
        q, r = decompose("qr", [image])[0]
        turn, s, turn_h = decompose("svd", [r])[0]
        u, v = times(q, turn), times(basis, adjoint(turn_h))
        # What stays within the basis is the small SVD's rounding, which no product would lessen.
        back = adjoint_times(a, u)
        error = back - times(basis, adjoint_times(basis, back))
    return _RitzPairs(u, s, v, jnp.sqrt(squared_magnitude(error).sum(0)))
