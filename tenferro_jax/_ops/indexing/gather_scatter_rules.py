"""The derivatives of gather and scatter, written in gathers, scatters and fused programs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from tenferro_jax._ops.core.primitive import bind, is_zero, type_of, zero_tangent
from tenferro_jax._ops.elementwise.linear import define_transpose, instantiated
from tenferro_jax._ops.elementwise.primitive import Box, full
from tenferro_jax._ops.indexing.gather_scatter import bind_gather, bind_scatter, gather_p, scatter_p
from tenferro_jax._plan.indexing.gather import Addressing
from tenferro_jax._plan.indexing.scatter import may_collide
from tenferro_jax._scalar import Expr, single_if_half, table
from tenferro_jax._scalar.expr import OPS
from tenferro_jax._scalar.table import eq, ne, select

_abs, _pow = OPS["abs"], OPS["pow"]


@dataclass(frozen=True)
class _Windows:
    """One set of windows, to gather from and scatter into any number of arrays."""

    indices: Sequence[Any]
    addressing: Addressing
    shape: tuple[int, ...]
    unique: bool = False

    def gather(self, operand: Any, fill: int = 0) -> jax.Array:
        return bind_gather(operand, self.indices, self.addressing, self.shape, fill)

    def scatter(self, operand: Any, updates: Any, combine: str) -> jax.Array:
        return bind_scatter(operand, updates, self.indices, self.addressing, combine, self.unique)


def _apply(function: Callable[..., Expr], *arrays: Any) -> jax.Array:
    box = Box(arrays[0].shape)
    return box.run(function(*map(box.read, arrays)))


def _gather_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    result = bind(gather_p, *primals, **params)
    if is_zero(tangents[0]):
        return result, zero_tangent(result)
    return result, _Windows(primals[1:], params["addressing"], result.shape).gather(tangents[0])


def _gather_transpose(
    cotangent: Any, operand: Any, *indices: Any, addressing: Addressing, **_: Any
) -> list[Callable[[], Any]]:
    zeros = full(type_of(operand).shape, 0, cotangent.dtype)
    return [lambda: bind_scatter(zeros, cotangent, indices, addressing, "add")]


def _scatter_jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    addressing: Addressing,
    combine: str,
    unique: bool,
) -> tuple[Any, Any]:
    operand, updates, *indices = primals
    windows = _Windows(indices, addressing, updates.shape, unique)
    result = windows.scatter(operand, updates, combine)
    if is_zero(tangents[0]) and is_zero(tangents[1]):
        return result, zero_tangent(result)
    if combine == "add" and is_zero(tangents[1]):
        return result, tangents[0]
    dot, update_dots = map(instantiated, tangents[:2], primals)

    if combine == "mul":
        dot = windows.scatter(dot, updates, "mul")
        if not is_zero(tangents[1]):
            terms = _apply(table.mul, update_dots, _other_factors(windows, operand, updates))
            dot = windows.scatter(dot, terms, "add")
        return result, dot
    if combine in ("max", "min"):  # ties share equally

        def wins(x: Expr, best: Expr) -> Expr:
            return (eq(x, best) | ne(x, x)).astype(x.dtype)  # NaN wins, but equals nothing

        weight, weights = (
            _apply(wins, operand, result),
            _apply(wins, updates, windows.gather(result)),
        )
        total = windows.scatter(
            _apply(table.mul, dot, weight), _apply(table.mul, update_dots, weights), "add"
        )
        return result, _apply(table.div, total, windows.scatter(weight, weights, "add"))
    return result, windows.scatter(dot, update_dots, combine)


def _other_factors(windows: _Windows, operand: Any, updates: Any) -> jax.Array:
    """For each update, the product of the operand and the other updates that meet it.

    Zero factors are counted rather than divided by. A lone one is kept as the sum of the zeros,
    so that second derivatives are right as well. With more zeros the third is not finite.
    """
    if windows.unique or not may_collide(windows.addressing, windows.shape):
        return windows.gather(operand)

    def over_meeting(start: Any, term: Callable[[Expr], Expr], combine: str) -> jax.Array:
        return windows.gather(windows.scatter(start, _apply(term, updates), combine))

    nothing = full(operand.shape, 0, operand.dtype)
    nonzeros = over_meeting(operand, lambda u: select(eq(u, 0), 1, u), "mul")
    zero_count = over_meeting(nothing, lambda u: eq(u, 0).astype(u.dtype), "add")
    zero_sum = over_meeting(nothing, lambda u: select(eq(u, 0), u, 0), "add")

    def others(u: Expr, start: Expr, nonzeros: Expr, zero_count: Expr, zero_sum: Expr) -> Expr:
        zero = eq(u, 0)
        count, rest = zero_count - zero.astype(u.dtype), zero_sum - select(zero, u, 0)
        are_few = eq(count, 0) | eq(count, 1)
        kink = _pow(_abs(select(are_few, 1, rest)), 1.5).astype(u.dtype)
        zeros = select(are_few, select(eq(count, 0), 1, rest), kink)
        dropped_nan = ne(u, u) & eq(nonzeros, 0)  # a dropped window gathers zeros
        quotient = nonzeros / select(zero | dropped_nan, 1, u)
        # Dividing by a tiny factor cannot bring back a product that has underflowed.
        is_lost = (_abs(nonzeros) < tiny) & ne(start, 0) & ne(u, 0) & (_abs(u) < tiny**0.125)
        return quotient * select(is_lost, float("nan"), zeros)

    tiny = float(jnp.finfo(single_if_half(operand.dtype)).tiny)
    return _apply(others, updates, windows.gather(operand), nonzeros, zero_count, zero_sum)


def _scatter_transpose(
    cotangent: Any,
    operand: Any,
    updates: Any,
    *indices: Any,
    addressing: Addressing,
    combine: str,
    unique: bool,
) -> list[Callable[[], Any]]:
    windows = _Windows(indices, addressing, type_of(updates).shape, unique)

    def of_surviving_updates() -> jax.Array:
        if unique or not may_collide(addressing, windows.shape):
            return windows.gather(cotangent)
        line = Box([prod(windows.shape)])
        numbers = line.run(line.coordinate(0).astype(jnp.result_type(int))).reshape(windows.shape)
        last = windows.gather(
            windows.scatter(full(cotangent.shape, -1, numbers.dtype), numbers, "set"), -1
        )
        return _apply(
            lambda ct, a, b: select(eq(a, b), ct, 0), windows.gather(cotangent), numbers, last
        )

    if combine == "add":
        return [lambda: cotangent, lambda: windows.gather(cotangent)]
    if combine == "set":
        return [
            lambda: windows.scatter(cotangent, full(windows.shape, 0, cotangent.dtype), "set"),
            of_surviving_updates,
        ]
    if combine == "mul" and not ad.is_undefined_primal(updates):
        return [lambda: windows.scatter(cotangent, updates, "mul")]
    raise TypeError(f"a scatter by {combine} cannot be transposed: it is not linear")


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[scatter_p] = _scatter_jvp
define_transpose(gather_p, _gather_transpose)
define_transpose(scatter_p, _scatter_transpose)
