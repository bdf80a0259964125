"""The discarded part's contribution to the tangents of a truncation, from products alone.

Francuz, Schuch and Vanhecke (arXiv:2311.11894) show that leaving it out is the main error in the
gradients of tensor networks. For each kept value it is a positive definite system, so conjugate
gradients solve all the columns side by side.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tenferro_jax._ops.linalg.conventions import (
    adjoint,
    adjoint_times,
    nan_where,
    nonzero,
    scale_of,
    squared_magnitude,
    times,
)
from tenferro_jax._ops.linalg.derivatives.spectrum import noise_level
from tenferro_jax._plan.linalg.problem import Kind

Operator = Callable[[jax.Array], jax.Array]

_GRAM_COLUMNS = 24  # up to so many for each kept one, forming the Gram matrix saves products
_STEPS_PER_ROW = 20  # exact arithmetic would need one at most


def solve_sylvester(
    kind: Kind, discarded: jax.Array, inverse: jax.Array, b: jax.Array, c: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """x and y with `x - discarded y / s = b` and `y - discarded^H x / s = c`.

    `inverse` is the row `1 / s`. For "eigh", b is c, and so x is y.
    """
    if kind == "eigh":
        x = _solve(lambda x: x - times(discarded, x) * inverse, b)
        return x, x
    if discarded.shape[-2] < discarded.shape[-1]:
        y, x = solve_sylvester(kind, adjoint(discarded), inverse, c, b)
        return x, y

    is_narrow = discarded.shape[-1] <= _GRAM_COLUMNS * b.shape[-1]
    gram = adjoint_times(discarded, discarded) if is_narrow else None

    def operator(y: jax.Array) -> jax.Array:
        image = adjoint_times(discarded, times(discarded, y)) if gram is None else times(gram, y)
        return y - image * inverse**2

    y = _solve(operator, c + adjoint_times(discarded, b) * inverse)
    return b + times(discarded, y) * inverse, y


def _solve(operator: Operator, b: jax.Array) -> jax.Array:
    return lax.custom_linear_solve(operator, b, _conjugate_gradients, _conjugate_gradients)


def _conjugate_gradients(operator: Operator, b: jax.Array) -> jax.Array:
    """Each column on its own, which a library's solver would couple. One that fails is NaN."""

    def squares(x: jax.Array) -> jax.Array:
        return jnp.sum(squared_magnitude(x), -2, keepdims=True)

    scale = scale_of(b, -2)
    b = b / scale
    goal = noise_level(b.dtype) ** 2 * squares(b)

    def is_unfinished(state: Any) -> jax.Array:
        step, *_, error = state
        return (step < _STEPS_PER_ROW * b.shape[-2]) & (error > goal).any()

    def advance(state: Any) -> Any:
        step, x, residual, direction, error = state
        image = operator(direction)
        curvature = jnp.sum((direction.conj() * image).real, -2, keepdims=True)
        moves = error > goal
        length = jnp.where(moves, error / jnp.where(curvature > 0, curvature, jnp.nan), 0)
        x, residual = x + length * direction, residual - length * image
        new_error = jnp.where(moves, squares(residual), 0)
        return step + 1, x, residual, residual + new_error / nonzero(error) * direction, new_error

    start = 0, 0 * b, b, b, squares(b)  # the product keeps a NaN, which stops the loop
    _, x, *_, error = lax.while_loop(is_unfinished, advance, start)
    return nan_where(error > goal, x) * scale
