"""The primitives behind every decomposition. Their operands may have leading batch axes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from tenferro_jax._ops.core.primitive import (
    Op,
    bind,
    define,
    define_batching,
    result_like,
    zero_tangent,
)
from tenferro_jax._ops.elementwise.primitive import batch_at_front
from tenferro_jax._ops.linalg.conventions import Leading, leading_of, standard_promotion
from tenferro_jax._ops.linalg.library import jax_factors, library_factors, library_values
from tenferro_jax._plan.linalg.choose import plan_decompositions, plan_leading, plan_values
from tenferro_jax._plan.linalg.library import LibraryMethod
from tenferro_jax._plan.linalg.problem import FACTOR_COUNTS, FactorType, Kind, Stack, StandIn
from tenferro_jax._plan.steps import Plan, Step
from tenferro_jax._plan.target import Target
from tenferro_jax._runtime.calls import Buffers, call_step


def decompose(
    kind: Kind, blocks: Sequence[jax.Array], stands_in: StandIn = ""
) -> list[Sequence[jax.Array]]:
    """Each block's factors. The blocks have one dtype and the same batch axes.

    They are constants, to which `derivatives/primitives.py` adds tangents.
    `stands_in` is as in `Stack`.
    """
    factors = bind(decompose_p, *blocks, kind=kind, stands_in=stands_in)
    count = FACTOR_COUNTS[kind]
    return [factors[first : first + count] for first in range(0, len(factors), count)]


def leading(
    kind: Kind,
    a: jax.Array,
    keep: int,
    guess: jax.Array | None = None,
    iterate: bool = True,
    stands_in: StandIn = "",
) -> Leading:
    """The `keep` largest values and their vectors, as constants.

    `guess` has columns near the left vectors. Without `iterate`, only dense methods run.
    """
    if keep == min(a.shape[-2:]):
        return leading_of(kind, decompose(kind, [a], stands_in)[0], keep)
    operands = [a] if guess is None else [a, guess]
    params = {"kind": kind, "stands_in": stands_in, "keep": keep, "iterate": iterate}
    return Leading(*bind(leading_p, *operands, **params))


def _stack(a: Any, kind: Kind, stands_in: StandIn = "") -> Stack:
    return Stack(kind, prod(a.shape[:-2]), a.shape[-2], a.shape[-1], a.dtype, stands_in)


def _batched(a: Any, types: Sequence[FactorType]) -> list[Any]:
    return [result_like([a], (*a.shape[:-2], *shape), dtype) for shape, dtype in types]


def _factor_types(*blocks: Any, **params: Any) -> list[Any]:
    return [aval for a in blocks for aval in _batched(a, _stack(a, **params).factor_types())]


@standard_promotion()
def _portable_factors(*blocks: jax.Array, kind: Kind, stands_in: StandIn) -> list[jax.Array]:
    def factors(a: jax.Array) -> Sequence[jax.Array]:
        if a.size:
            return jax_factors(kind, a, stands_in) if stands_in else library_factors(kind, a)
        types = _factor_types(jax.typeof(a), kind=kind, stands_in=stands_in)
        return [jnp.zeros(x.shape, x.dtype) for x in types]

    return [factor for a in blocks for factor in factors(a)]


def _plan_factors(target: Target, *blocks: Any, **params: Any) -> Plan:
    return plan_decompositions(tuple(_stack(a, **params) for a in blocks), target)


def _leading_types(a: Any, *_: Any, keep: int, iterate: bool, **params: Any) -> list[Any]:
    return _batched(a, _stack(a, **params).leading_types(keep))


@standard_promotion()
def _portable_leading(a: jax.Array, *_: Any, keep: int, iterate: bool, **params: Any) -> list[Any]:
    return list(leading_of(params["kind"], _portable_factors(a, **params), keep))


def _plan_leading(
    target: Target, a: Any, *guess: Any, keep: int, iterate: bool, **params: Any
) -> Plan:
    return plan_leading(_stack(a, **params), keep, iterate, bool(guess), target)


def _value_types(a: Any, kind: Kind) -> list[Any]:
    return [_factor_types(a, kind=kind)[kind == "svd"]]


@standard_promotion()
def _portable_values(a: jax.Array, kind: Kind) -> list[jax.Array]:
    if a.size and kind == "svd":
        return [library_values(a)]
    return [_portable_factors(a, kind=kind, stands_in="")[kind == "svd"]]


def _plan_values(target: Target, a: Any, kind: Kind) -> Plan:
    return plan_values(_stack(a, kind), target)


def _call_step(op: str, target: Target, step: Step, buffers: Buffers) -> Sequence[jax.Array]:
    # Imported late, since these methods use our primitives on smaller matrices.
    from tenferro_jax._ops.linalg.steps import call_library

    if isinstance(step.kernel, LibraryMethod):
        return call_library(step, buffers)
    return call_step(op, target, step, buffers)


def _define(name: str, result_types: Any, portable: Any, plan: Any) -> Primitive:
    def batching_rule(size: int, operands: Sequence[Any], dims: Any, **params: Any) -> Any:
        stacks = [batch_at_front(x, dim, size) for x, dim in zip(operands, dims, strict=True)]
        return bind(primitive, *stacks, **params)

    def jvp_rule(operands: Sequence[Any], dots: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        results = bind(primitive, *operands, **params)
        return results, list(map(zero_tangent, results))

    primitive = define(
        Op(
            name,
            ("operand{}",),
            result_types,
            portable,
            plan,
            multiple_results=True,
            call_step=_call_step,
        )
    )
    define_batching(primitive, batching_rule)
    ad.primitive_jvps[primitive] = jvp_rule
    return primitive


decompose_p = _define("tenferro_decompose", _factor_types, _portable_factors, _plan_factors)
leading_p = _define("tenferro_leading", _leading_types, _portable_leading, _plan_leading)
values_p = _define("tenferro_values", _value_types, _portable_values, _plan_values)
