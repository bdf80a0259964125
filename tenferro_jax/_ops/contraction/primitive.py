"""The primitive behind every contraction.

Its operands are `lhs, rhs`, optionally `alpha`, and after that optionally `beta, into`; the last
three have the result's dtype. Labels are small integers. Any label may repeat in a tensor (a
diagonal) or occur in one tensor only (a sum, or in the result a broadcast), so the derivative of
a contraction is again a contraction. A result that repeats a label takes no `beta` but 1.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from tenferro_jax._ops.contraction.portable import product, spread
from tenferro_jax._ops.core import portable
from tenferro_jax._ops.core.eager import called_eagerly
from tenferro_jax._ops.core.primitive import (
    Op,
    bind,
    define,
    define_batching,
    is_zero,
    result_like,
    zero_tangent,
)
from tenferro_jax._ops.core.sharding import Placement, any_sharded, sum_over_devices
from tenferro_jax._ops.elementwise.primitive import batch_at_front
from tenferro_jax._plan.contraction.choose import plan_contraction
from tenferro_jax._plan.problem import FULL, Arithmetic, ComputeType, Labels, contraction_of
from tenferro_jax._plan.steps import Plan
from tenferro_jax._plan.target import Target
from tenferro_jax._scalar import single_if_half


def bind_contract(
    lhs: Any,
    rhs: Any,
    *scaling: Any,
    labels: Sequence[Sequence[Hashable]],
    shape: Sequence[int],
    dtype: np.dtype,
    conj: Sequence[bool] = (False, False),
    compute: ComputeType = FULL,
) -> jax.Array:
    """`labels` holds those of lhs, rhs and the result; `shape` and `dtype` are the result's."""
    numbers: dict[Hashable, int] = {}
    operands = lhs, rhs, *scaling
    return (_bind_on_shards if any_sharded(operands) else partial(bind, contract_p))(
        *operands,
        labels=tuple(tuple(numbers.setdefault(x, len(numbers)) for x in term) for term in labels),
        shape=tuple(shape),
        dtype=dtype,
        conj=(conj[0] and lhs.dtype.kind == "c", conj[1] and rhs.dtype.kind == "c"),
        compute=compute.for_result(dtype),
    )


def _bind_on_shards(
    *operands: Any, labels: tuple[Labels, ...], shape: tuple[int, ...], **params: Any
) -> jax.Array:
    lhs, rhs, out = labels
    placement = Placement(operands, (lhs, rhs, (), (), out)[: len(operands)], out)
    contract = partial(
        bind, contract_p, labels=labels, shape=placement.shard_shape(shape), **params
    )

    def on_shards(*shards: jax.Array) -> jax.Array:
        if not placement.summed_axes:
            return contract(*shards)
        total = sum_over_devices(contract(*shards[:3]), placement.summed_axes)
        return portable.accumulate(total, *shards[3:]) if shards[3:] else total

    return placement.run(on_shards)


def _result_type(*operands: Any, shape: tuple[int, ...], dtype: np.dtype, **_: Any) -> Any:
    return result_like(operands, shape, dtype)


def _arithmetic(lhs: Any, rhs: Any, scaling: Sequence[Any], params: dict[str, Any]) -> Arithmetic:
    dtypes, count = (lhs.dtype, rhs.dtype, params["dtype"]), len(scaling)
    compute, is_eager = params["compute"], called_eagerly.value
    return Arithmetic(dtypes, params["conj"], count > 0, count > 1, compute, is_eager)


def _portable(lhs: jax.Array, rhs: jax.Array, *scaling: jax.Array, **params: Any) -> jax.Array:
    (*inputs, out), arithmetic = params["labels"], _arithmetic(lhs, rhs, scaling, params)
    kept = tuple(label for label in dict.fromkeys(out) if any(label in term for term in inputs))
    lhs, rhs = (x.conj() if flag else x for x, flag in zip((lhs, rhs), params["conj"], strict=True))
    result = product(lhs, rhs, (*inputs, kept), arithmetic.accumulator, arithmetic.compute)
    unrounded = single_if_half(params["dtype"])
    result, scaling = portable.cast(result, unrounded), tuple(x.astype(unrounded) for x in scaling)
    if scaling and lhs.size and rhs.size:
        result = portable.scale(scaling[0], result)
    result = spread(result, kept, out, params["shape"])
    result = portable.accumulate(result, *scaling[1:]) if scaling[1:] else result
    return result.astype(params["dtype"])


def _plan(target: Target, lhs: Any, rhs: Any, *scaling: Any, **params: Any) -> Plan:
    a, b, out = zip(params["labels"], (lhs.shape, rhs.shape, params["shape"]), strict=True)
    problem = contraction_of(a, b, out, _arithmetic(lhs, rhs, scaling, params))
    return plan_contraction(problem, target)


def _unrounded(lhs: Any, rhs: Any, params: dict[str, Any]) -> jax.Array:
    """The product, for a rule that scales it afterwards."""
    return bind_contract(lhs, rhs, **{**params, "dtype": single_if_half(params["dtype"])})


def scaled(factor: Any, x: Any) -> jax.Array:
    axes = range(x.ndim)
    return bind_contract(x, factor, labels=(axes, (), axes), shape=x.shape, dtype=factor.dtype)


def _inner(a: Any, b: Any) -> jax.Array:
    axes = range(a.ndim)
    return bind_contract(a, b, labels=(axes, axes, ()), shape=(), dtype=a.dtype)


def scaling_tangents(
    product: Callable[[], Any], scaling: Sequence[Any], dots: Sequence[Any]
) -> list[Any]:
    """What alpha, beta and into add to the tangent of `alpha * product() + beta * into`."""
    terms = (
        lambda dot: scaled(dot, product()),
        lambda dot: scaled(dot, scaling[2]),
        lambda dot: scaled(scaling[1], dot),
    )
    return [term(dot) for term, dot in zip(terms, dots, strict=False) if not is_zero(dot)]


def scaling_cotangents(
    product: Callable[[], Any], scaling: Sequence[Any], cotangent: Any
) -> list[Any]:
    """Those of alpha, beta and into."""
    rules = (
        lambda: _inner(cotangent, product()),
        lambda: _inner(cotangent, scaling[2]),
        lambda: scaled(scaling[1], cotangent),
    )
    return [
        f() if ad.is_undefined_primal(x) else None for f, x in zip(rules, scaling, strict=False)
    ]


def _jvp_rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (lhs, rhs, *scaling), (lhs_dot, rhs_dot, *dots) = primals, tangents
    contract: Callable[..., Any] = partial(bind_contract, **params)
    result, factors = contract(*primals), ((lhs_dot, (lhs_dot, rhs)), (rhs_dot, (lhs, rhs_dot)))
    terms = [contract(*pair, *scaling[:1]) for dot, pair in factors if not is_zero(dot)]
    terms += scaling_tangents(partial(_unrounded, lhs, rhs, params), scaling, dots)
    return result, reduce(ad.add_tangents, terms) if terms else zero_tangent(result)


def _transpose_rule(cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    lhs, rhs, *scaling = operands
    unscaled = partial(_unrounded, lhs, rhs, params)
    results = [None, None, *scaling_cotangents(unscaled, scaling, cotangent)]
    labels, conj = params["labels"], params["conj"]
    for side, other in ((0, 1), (1, 0)):
        if ad.is_undefined_primal(operands[side]):
            aval = operands[side].aval
            # The transpose of a conjugation is a conjugation, here of the whole product.
            results[side] = bind_contract(
                scaled(scaling[0], cotangent) if scaling else cotangent,
                operands[other],
                labels=(labels[2], labels[other], labels[side]),
                shape=aval.shape,
                dtype=aval.dtype,
                conj=(conj[side], conj[side] != conj[other]),
                compute=params["compute"],
            )
    return results


def _batching_rule(
    size: int, operands: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> jax.Array:
    labels = [list(term) for term in params["labels"]]
    for term, dim in zip(labels, (*dims[:2], 0), strict=True):
        if dim is not None:
            term.insert(dim, "mapped")
    shape = (size, *params["shape"])
    params = {**params, "labels": labels, "shape": shape}

    lhs, rhs, *scaling = operands
    if len(scaling) == 3:
        scaling[2] = batch_at_front(scaling[2], dims[4], size)
    if all(dim is None for dim in dims[2:4]):
        return bind_contract(lhs, rhs, *scaling, **params)

    # The kernels take one alpha and one beta, so mapped ones are applied afterwards.
    result = _unrounded(lhs, rhs, params)
    scaling = [x.astype(result.dtype) for x in scaling]
    alpha, *beta = (jnp.reshape(x, (-1,) + (1,) * (len(shape) - 1)) for x in scaling[:2])
    if lhs.size and rhs.size:
        result = portable.scale(alpha, result)
    result = portable.accumulate(result, beta[0], scaling[2]) if beta else result
    return result.astype(params["dtype"])


contract_p = define(
    Op("tenferro_contract", ("lhs", "rhs", "alpha", "beta", "into"), _result_type, _portable, _plan)
)
ad.primitive_jvps[contract_p] = _jvp_rule
ad.primitive_transposes[contract_p] = _transpose_rule
define_batching(contract_p, _batching_rule)
