"""What the methods share: products, and the scaling, signs and order that our kernels use too.

The helpers that ask for a `namespace` also serve NumPy arrays, for block tensors on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tenferro_jax._ops.contraction.functions import contract
from tenferro_jax._plan.linalg.problem import Kind

# A vector's phase is fixed at the first entry that has this share of the largest magnitude. With
# the largest itself, rounding would decide between the equal entries of a symmetric vector.
_PIVOT_SHARE = 0.9

# On our contractions, because XLA would spend seconds tuning each product.
times = partial(contract, "...ik,...kj->...ij", precision="highest")
adjoint_times = partial(contract, "...ki,...kj->...ij", conj=(True, False), precision="highest")


class Leading(NamedTuple):
    """The largest values of a matrix, and their vectors. Eigenvalues keep their signs."""

    u: jax.Array
    s: jax.Array
    vh: jax.Array
    following: jax.Array  # the magnitude of the next value
    rest: jax.Array  # the norm of all the values not in `s`


@contextmanager
def standard_promotion() -> Iterator[None]:
    """Real values multiply complex vectors here, whatever promotion the user's own code allows."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def namespace(x: Any) -> Any:
    return jnp if isinstance(x, jax.Array) else np


def constant(x: jax.Array) -> jax.Array:
    return lax.stop_gradient(x) if isinstance(x, jax.Array) else x


def adjoint(a: jax.Array) -> jax.Array:
    return a.mT.conj()


def hermitian_part(a: jax.Array) -> jax.Array:
    return a / 2 + adjoint(a) / 2


def squared_magnitude(x: jax.Array) -> jax.Array:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2


def nonzero(x: jax.Array) -> jax.Array:
    """A divisor for where the dividend is zero too."""
    return namespace(x).where(x == 0, 1, x)


def nan_where(condition: jax.Array, x: jax.Array) -> jax.Array:
    """It is linear in x, so it also spoils a cotangent."""
    return x * jnp.where(condition, jnp.nan, 1).astype(x.real.dtype)


def scale_of(x: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    """A divisor near the largest magnitude, so that squares stay in range. It is 1 for zeros."""
    largest = abs(constant(x)).max(axis, keepdims=True, initial=0)
    return _power_of_two(nonzero(largest))


def _power_of_two(x: jax.Array) -> jax.Array:
    """The one at or below x. Dividing by it rounds nothing, so differences stay exact."""
    info = jnp.finfo(x.dtype)
    # XLA divides by multiplying with the reciprocal, which must not underflow or overflow.
    bits = x.clip(info.tiny, 1 / info.tiny).view(f"int{info.bits}")
    return (bits >> info.nmant << info.nmant).view(x.dtype)


def norm(x: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    """It keeps the axes, does not overflow, and has the derivative 0 at 0."""
    scale = scale_of(x, axis)
    squares = jnp.sum(squared_magnitude(x / scale), axis, keepdims=True)
    return jnp.where(squares == 0, 0, scale * jnp.sqrt(nonzero(squares)))


def norm_in_steps(x: jax.Array, axis: int | tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Two divisors that normalise x. The square of the norm, in a derivative, could overflow."""
    scale = scale_of(x, axis)
    return scale, nonzero(norm(x / scale, axis))


def pivots(u: jax.Array) -> jax.Array:
    """True at the entry of each column that the sign rule makes real and positive."""
    squares = squared_magnitude(u)
    is_large = squares >= _PIVOT_SHARE**2 * squares.max(-2, keepdims=True)
    return namespace(u).arange(u.shape[-2])[:, None] == is_large.argmax(-2, keepdims=True)


def phase_of(x: jax.Array) -> jax.Array:
    """1 at zero, and of magnitude 1 however small x is."""
    xp = namespace(x)
    return (
        xp.exp(1j * xp.angle(x)) if x.dtype.kind == "c" else xp.where(x < 0, -1, 1).astype(x.dtype)
    )


def with_signs_fixed(u: jax.Array, vh: jax.Array) -> tuple[jax.Array, jax.Array]:
    xp = namespace(u)
    at = pivots(u)
    phases = phase_of(xp.sum(xp.where(at, u, 0), -2, keepdims=True))
    u = u * phases.conj()
    return xp.where(at, u.real.astype(u.dtype), u), phases.mT * vh


def with_positive_diagonal(q: jax.Array, r: jax.Array) -> tuple[jax.Array, jax.Array]:
    xp = namespace(r)
    phases = phase_of(xp.diagonal(r, 0, -2, -1))
    on_diagonal = xp.eye(r.shape[-2], r.shape[-1], dtype=bool)
    turned = xp.triu(phases.conj()[..., None] * r)
    return q * phases[..., None, :], xp.where(on_diagonal, xp.abs(r).astype(r.dtype), turned)


def in_safe_range(
    method: Callable[[jax.Array], Sequence[jax.Array]],
    a: jax.Array,
    scaled: Sequence[int],
    by_column: bool = False,
) -> list[jax.Array]:
    """Runs `method` on matrices whose largest entry is near 1. Its results at `scaled` are linear.

    A matrix that is not finite reaches it as zeros, on which no solver loops, and gets NaN.
    """
    is_finite = jnp.isfinite(a).all((-2, -1))
    sizes = jnp.maximum(jnp.abs(a.real), jnp.abs(a.imag))
    scale = _power_of_two(sizes.max(-2, keepdims=True) if by_column else sizes.max((-2, -1)))

    def for_each(x: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.expand_dims(x, range(x.ndim, like.ndim))

    results = method(jnp.where(for_each(is_finite, a), a * for_each(1 / scale, a), 0))
    return [
        jnp.where(for_each(is_finite, x), x * for_each(scale, x) if i in scaled else x, jnp.nan)
        for i, x in enumerate(results)
    ]


def by_magnitude(w: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From ascending eigenvalues to the largest magnitudes first; of two equal, the positive."""
    xp = namespace(w)
    w, v = w[..., ::-1], v[..., ::-1]
    order = xp.argsort(-xp.abs(w), stable=True)
    return xp.take_along_axis(w, order, -1), xp.take_along_axis(v, order[..., None, :], -1)


def leading_of(kind: Kind, factors: Sequence[jax.Array], keep: int) -> Leading:
    """From a whole SVD or eigendecomposition."""
    if kind == "eigh":
        s, u = by_magnitude(*factors)
        vh = adjoint(u)
    else:
        u, s, vh = factors
    dropped = jnp.abs(s[..., keep:])
    following, rest = dropped.max(-1, initial=0), norm(dropped, -1)[..., 0]
    return Leading(u[..., :keep], s[..., :keep], vh[..., :keep, :], following, rest)
