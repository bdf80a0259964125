"""The primitives that give a decomposition's factors their derivatives.

At a tie, only the factors with their powers have a derivative, so the rule must cover both. It is
no `custom_jvp`, since JAX drops such a rule from a loop after the first derivative. Its linear map
is a primitive too, whose transpose sees which factors a loss reads.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, partial_eval

from tenferro_jax._ops.core.composite import define_composite, jvp_through
from tenferro_jax._ops.core.primitive import (
    bind,
    define_batching,
    is_zero,
    type_of,
    whole,
    zero_tangent,
)
from tenferro_jax._ops.elementwise.primitive import batch_at_front
from tenferro_jax._ops.linalg.conventions import (
    Leading,
    nonzero,
    norm,
    scale_of,
    squared_magnitude,
    standard_promotion,
)
from tenferro_jax._ops.linalg.derivatives import qr, ties
from tenferro_jax._ops.linalg.derivatives.spectrum import FACTORS, Point, Rule, Spectrum
from tenferro_jax._ops.linalg.derivatives.tangents import Tangents
from tenferro_jax._ops.linalg.powers import absorbed

_POINT = len(Point._fields)


class Factors(NamedTuple):
    left: jax.Array  # with the rule's powers of `s`
    s: jax.Array
    right: jax.Array
    # These two are smooth at ties, so reading them does not count as reading `s`.
    norm: jax.Array  # of `s / scale_of(s)`
    discarded: jax.Array


def differentiable(rule: Rule, a: jax.Array, factors: Sequence[jax.Array]) -> Factors:
    """For the whole u, s and vh of `a`. The results' tangents follow from that of `a`."""
    s = factors[1]
    return _bound(rule, a, *factors, *(jnp.full(s.shape[:-1], x, s.dtype) for x in (-1, 0)))


def differentiable_qr(a: jax.Array, q: jax.Array, r: jax.Array) -> tuple[jax.Array, jax.Array]:
    """r stands in the place of vh, and there are no values."""
    s = jnp.zeros(r.shape[:-1], r.real.dtype)
    return differentiable(Rule("qr"), a, (q, s, r))[:3:2]


@standard_promotion()
def differentiable_truncation(
    rule: Rule, a: jax.Array, found: Leading, bond: int, rank: jax.Array
) -> Factors:
    """The factors have `bond` vectors, and are zero from `rank` on.

    With broadening, `found` must be the whole decomposition.
    """
    u, s, vh = found[:3]
    if rule.broadening is not None:
        u, s, vh, *_ = differentiable(Rule(rule.kind, broadening=rule.broadening), a, found[:3])
    is_kept = jnp.arange(s.shape[-1]) < rank[..., None]
    scale, dropped = scale_of(s, -1), jnp.where(is_kept, 0, s)
    rest = jnp.sum((dropped / scale) ** 2, -1) + (found.rest / scale[..., 0]) ** 2
    if rule.may_truncate:
        u, vh = jnp.where(is_kept[..., None, :], u, 0), jnp.where(is_kept[..., None], vh, 0)
        s = jnp.where(is_kept, s, 0)
    share = rest / nonzero(rest + jnp.sum((s / scale) ** 2, -1))
    following = jnp.maximum(jnp.abs(dropped).max(-1), found.following)
    following = jnp.where(rank < min(a.shape[-2:]), following, -1)
    kept = u[..., :bond], s[..., :bond], vh[..., :bond, :]
    if rule.broadening is None:
        return _bound(rule, a, *kept, following, share)
    return _for_callers(_values(a, *kept, following, share, rule=rule))


def _bound(rule: Rule, *operands: jax.Array) -> Factors:
    """The operands are those of a `Point`, and the discarded share."""
    return _for_callers(bind(_factors_p, *operands, rule=rule))


def _for_callers(results: Sequence[jax.Array]) -> Factors:
    _, s, _, left, right, length, discarded = results
    return Factors(left, s, right, length, discarded)


@standard_promotion()
def _values(*operands: Any, rule: Rule) -> list[Any]:
    _, u, s, vh, _, discarded = operands
    length = norm(s / scale_of(s, -1), -1)[..., 0]
    return [u, s, vh, *absorbed(rule.powers, u, s, vh), length, discarded]


def _types(a: Any, u: Any, s: Any, vh: Any, _: Any, discarded: Any, *, rule: Rule) -> list[Any]:
    return [u, s, vh, u, vh, discarded, discarded]


def _jvp_rule(operands: Sequence[Any], dots: Sequence[Any], *, rule: Rule) -> tuple[Any, Any]:
    if is_zero(dots[0]) or not operands[2].size:
        results = bind(_factors_p, *operands, rule=rule)
        return results, list(map(zero_tangent, results))
    results = bind(_factors_p, *operands, rule=rule._replace(is_nested=True))
    point, da = Point._make([operands[0], *results[:3], operands[4]]), whole(dots[0])
    if rule.kind == "qr":
        dq, dr = bind(_tangents_p, *point, da, rule=rule, read=FACTORS[3:], is_transposed=False)
        return results, [dq, zero_tangent(point.s), dr, dq, dr, *map(zero_tangent, results[-2:])]
    if rule.broadening is None:
        tangents = bind(_tangents_p, *point, da, rule=rule, read=FACTORS, is_transposed=False)
    else:
        tangents = _broadened_tangents(rule, point, da)
    return results, [*tangents, *_norm_tangents(point, da, *results[-2:])]


@partial(jax.jit, static_argnums=0)
@standard_promotion()
def _broadened_tangents(rule: Rule, point: Point, da: jax.Array) -> list[jax.Array]:
    spectrum = Spectrum(rule, point)
    du, ds, dvh = map(Tangents(spectrum, spectrum.on_diagonal, da).of, FACTORS[:3])
    return [du, ds, dvh, du, dvh]


@jax.jit
@standard_promotion()
def _norm_tangents(point: Point, da: jax.Array, length: jax.Array, share: jax.Array) -> Any:
    """Of the kept values' norm, and of the discarded share of the squared norm."""
    scale = scale_of(point.s, -1)[..., None]

    def overlap(x: jax.Array) -> jax.Array:
        return jnp.sum(((x / scale).conj() * (da / scale)).real, (-2, -1))

    total = nonzero(jnp.sum(squared_magnitude(point.a / scale), (-2, -1)))
    d_share = 2 * overlap(point.discarded - share[..., None, None] * point.a) / total
    return overlap(point.kept) / nonzero(length), jnp.where(point.following < 0, 0, d_share)


@partial(jax.jit, static_argnames=("rule", "read", "is_transposed"))
@standard_promotion()
def _linear_map(*operands: Any, rule: Rule, read: tuple[str, ...], is_transposed: bool) -> Any:
    """From the matrix's tangent to those of the factors in `read`, or its transpose."""
    point, linear = Point(*operands[:_POINT]), operands[_POINT:]
    cotangents = dict(zip(read, linear, strict=False))
    if rule.kind == "qr":
        if is_transposed:
            return [qr.backward(point, cotangents)]
        return qr.forward(point, read, *linear)
    if is_transposed:
        return [ties.backward(Spectrum(rule, point), cotangents)]
    return ties.forward(Spectrum(rule, point), read, *linear)


def _linear_types(
    a: Any, u: Any, s: Any, vh: Any, *_: Any, rule: Rule, read: tuple[str, ...], is_transposed: bool
) -> list[Any]:
    types = dict(zip(FACTORS, (u, s, vh, u, vh), strict=True))
    return [a.update(weak_type=False)] if is_transposed else [types[name] for name in read]


def _linear_jvp(operands: Sequence[Any], dots: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    results = bind(_tangents_p, *operands, **params)
    if all(map(is_zero, dots[:_POINT])):
        linear = map(ad.instantiate_zeros, dots[_POINT:])
        return results, bind(_tangents_p, *operands[:_POINT], *linear, **params)
    return results, jvp_through(partial(_linear_map, **params), operands, dots)[1]


def _transpose_rule(
    cotangents: Sequence[Any],
    *operands: Any,
    rule: Rule,
    read: tuple[str, ...],
    is_transposed: bool,
) -> list[Any]:
    point, linear = operands[:_POINT], operands[_POINT:]
    is_given = [not is_zero(x) for x in cotangents]
    if not any(is_given):
        return [None] * _POINT + [ad.Zero(type_of(x)) for x in linear]
    read = read if is_transposed else tuple(compress(read, is_given))
    params = {"rule": rule, "read": read, "is_transposed": not is_transposed}
    results = bind(_tangents_p, *point, *compress(cotangents, is_given), **params)
    found = zip(linear, results, strict=True)
    return [None] * _POINT + [y if ad.is_undefined_primal(x) else None for x, y in found]


def _without_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """So that no kernel is compiled for a tangent that nothing reads."""
    equation: JaxprEqn = rest[-1]  # newer versions of JAX pass more before it
    if not all(used):
        params = equation.params | {"read": tuple(compress(equation.params["read"], used))}
        equation = equation.replace(outvars=list(compress(equation.outvars, used)), params=params)
    return [any(used)] * len(equation.invars), equation if any(used) else None


def _define(name: str, expand: Any, result_types: Any, jvp_rule: Any) -> Primitive:
    def batching_rule(size: int, operands: Sequence[Any], dims: Any, **params: Any) -> Any:
        return bind(primitive, *map(partial(batch_at_front, size=size), operands, dims), **params)

    primitive = define_composite(name, expand, result_types, multiple_results=True)
    ad.primitive_jvps[primitive] = jvp_rule
    define_batching(primitive, batching_rule)
    return primitive


_factors_p = _define("tenferro_factors", _values, _types, _jvp_rule)
_tangents_p = _define("tenferro_factor_tangents", _linear_map, _linear_types, _linear_jvp)
ad.primitive_transposes[_tangents_p] = _transpose_rule
partial_eval.dce_rules[_tangents_p] = _without_unused
