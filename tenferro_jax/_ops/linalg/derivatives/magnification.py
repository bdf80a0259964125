"""By how much a derivative may magnify rounding errors before it must be NaN."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from tenferro_jax._ops.linalg.conventions import nan_where


def is_too_large(magnification: jax.Array) -> jax.Array:
    """Whether it could cost over half of the digits. The bounds overstate by about 16."""
    return magnification > 16 * float(jnp.finfo(magnification.dtype).eps) ** -0.5


@partial(jax.custom_jvp, nondiff_argnums=[2])
def with_higher_orders(magnification: jax.Array, x: jax.Array, order: int = 2) -> jax.Array:
    """Marks a first derivative `x`. Each further one magnifies rounding once more."""
    return x


@with_higher_orders.defjvp
def _(order: int, primals: Any, tangents: Any) -> Any:
    (magnification, x), dx = primals, tangents[1]
    zeros = with_higher_orders(magnification, x, order + 1) - x  # which hold the next order's mark
    tangent = nan_where(is_too_large(magnification**order), dx + dx * zeros)
    return with_higher_orders(magnification, x, order), tangent
