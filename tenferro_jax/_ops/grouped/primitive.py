"""The primitive behind every grouped GEMM.

Its operands are a list of buffers for lhs and one for rhs, each as long as the list of results. A
single result may add `alpha`, and after that `beta, into`. Buffers have any shape; jobs count
their elements in row-major order.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from tenferro_jax._ops.contraction.primitive import scaled, scaling_cotangents, scaling_tangents
from tenferro_jax._ops.core.primitive import (
    Op,
    bind,
    define,
    define_batching,
    is_zero,
    result_like,
    type_of,
    zero_tangent,
)
from tenferro_jax._ops.elementwise.primitive import batch_at_front
from tenferro_jax._ops.grouped.portable import grouped_products, scaled_sums
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.grouped.gemm import GroupedGemm, plan_grouped
from tenferro_jax._plan.grouped.jobs import Jobs
from tenferro_jax._plan.problem import LHS, OUT, RHS, Arithmetic
from tenferro_jax._plan.steps import Plan
from tenferro_jax._plan.target import Target
from tenferro_jax._scalar import real_dtype

Shapes = Sequence[tuple[int, ...]]


def bind_grouped(
    lhs: Sequence[Any],
    rhs: Sequence[Any],
    *scaling: Any,
    jobs: Jobs,
    shapes: Shapes,
    dtype: np.dtype,
    transposed: Sequence[bool] = (False, False),
    conj: Sequence[bool] = (False, False),
) -> list[jax.Array]:
    """`shapes` and `dtype` are the results'. Output blocks must be the same or apart."""
    return bind(
        grouped_p,
        *lhs,
        *rhs,
        *scaling,
        jobs=jobs,
        shapes=tuple(shapes),
        dtype=dtype,
        transposed=tuple(transposed),
        conj=(conj[0] and lhs[0].dtype.kind == "c", conj[1] and rhs[0].dtype.kind == "c"),
    )


def _grouped(operands: Sequence[Any], shapes: Shapes) -> tuple[Sequence[Any], ...]:
    """Those of lhs, those of rhs, and the rest."""
    count = len(shapes)
    return operands[:count], operands[count : 2 * count], operands[2 * count :]


def _problem(
    operands: Sequence[Any],
    jobs: Jobs,
    shapes: Shapes,
    dtype: np.dtype,
    transposed: tuple[bool, bool],
    conj: tuple[bool, bool],
) -> GroupedGemm:
    lhs, rhs, scaling = _grouped(operands, shapes)
    sizes = tuple(x.size for x in lhs), tuple(x.size for x in rhs), tuple(map(prod, shapes))
    dtypes = lhs[0].dtype, rhs[0].dtype, dtype
    arithmetic = Arithmetic(dtypes, conj, len(scaling) > 0, len(scaling) > 1)
    return GroupedGemm(jobs, sizes, transposed, arithmetic)


def result_types(*operands: Any, shapes: Shapes, dtype: np.dtype, **_: Any) -> list[Any]:
    like = [result_like(operands, (), dtype)]
    return [result_like(like, shape, dtype) for shape in shapes]


_plan_once = planned(plan_grouped)


def _plan(target: Target, *operands: Any, **params: Any) -> Plan:
    return _plan_once(_problem(operands, **params), target)


def _portable(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    lhs, rhs, scaling = _grouped(operands, params["shapes"])
    results = grouped_products(_problem(operands, **params), lhs, rhs)
    results = [x.reshape(shape) for x, shape in zip(results, params["shapes"], strict=True)]
    if not scaling:
        return results
    return [scaled_sums(results[0], params["jobs"], results[0].shape, *scaling)]


def _narrowed(
    positions: Sequence[int], lists: Sequence[Sequence[Any]], params: dict[str, Any]
) -> tuple[list[list[Any]], dict[str, Any]]:
    """Derivatives skip the products that have none: a zero times an infinity would be NaN."""
    *lists, shapes = ([each[i] for i in positions] for each in (*lists, params["shapes"]))
    return lists, {**params, "jobs": params["jobs"].in_buffers(positions), "shapes": shapes}


def _jvp_rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    lhs, rhs, scaling = _grouped(primals, params["shapes"])
    lhs_dots, rhs_dots, scaling_dots = _grouped(tangents, params["shapes"])
    results = bind_grouped(lhs, rhs, *scaling, **params)
    terms: list[list[Any]] = [[] for _ in results]
    for dots, factors in ((lhs_dots, (lhs_dots, rhs)), (rhs_dots, (lhs, rhs_dots))):
        if moving := [i for i, dot in enumerate(dots) if not is_zero(dot)]:
            (left, right), own = _narrowed(moving, factors, params)
            for i, term in zip(moving, bind_grouped(left, right, *scaling[:1], **own), strict=True):
                terms[i].append(term)
    terms[0] += scaling_tangents(lambda: bind_grouped(lhs, rhs, **params)[0], scaling, scaling_dots)
    return results, [
        reduce(ad.add_tangents, each) if each else zero_tangent(result)
        for each, result in zip(terms, results, strict=True)
    ]


def _cotangents(
    side: int, tensors: Sequence[Sequence[Any]], params: dict[str, Any]
) -> list[jax.Array]:
    """For one operand. `tensors` holds lhs, rhs and the results' cotangents."""
    jobs, factors, transposed = params["jobs"].towards(side, params["transposed"])
    # The transpose of a conjugation is a conjugation, here of the whole product.
    conj = [params["conj"][side] != (*params["conj"], False)[factor] for factor in factors]
    types = list(map(type_of, tensors[side]))
    shapes, dtype = [aval.shape for aval in types], types[0].dtype
    operands = [tensors[factor] for factor in factors]
    how = {"dtype": dtype, "transposed": transposed, "conj": conj}
    if jobs.overlap() is None:
        return bind_grouped(*operands, jobs=jobs, shapes=shapes, **how)
    jobs, size, adding = jobs.separated()
    apart = bind_grouped(*operands, jobs=jobs, shapes=[(size,)], **how)
    one = np.ones(1, real_dtype(dtype))
    return bind_grouped(apart, [one], jobs=adding, shapes=shapes, dtype=dtype)


def _transpose_rule(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    if all(map(is_zero, cotangents)):
        return [None] * len(operands)
    lhs, rhs, scaling = _grouped(operands, params["shapes"])
    results: list[Any] = []
    for side, buffers in ((LHS, lhs), (RHS, rhs)):
        found = {}
        linear = [i for i, x in enumerate(buffers) if ad.is_undefined_primal(x)]
        if reached := [i for i in linear if not is_zero(cotangents[i])]:
            weighted = [scaled(scaling[0], cotangents[0])] if scaling else cotangents
            bars = _cotangents(side, *_narrowed(reached, (lhs, rhs, weighted), params))
            found = dict(zip(reached, bars, strict=True))
        results += map(found.get, range(len(buffers)))
    unscaled = partial(bind_grouped, lhs, rhs, **params)
    return results + scaling_cotangents(lambda: unscaled()[0], scaling, cotangents[0])


def _batching_rule(
    size: int, operands: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> list[jax.Array]:
    shapes = params["shapes"]
    fronted = [
        x if d is None else batch_at_front(x, d, size) for x, d in zip(operands, dims, strict=True)
    ]
    strides = [0 if d is None else prod(x.shape[1:]) for x, d in zip(fronted, dims, strict=True)]
    unmapped = params["jobs"]
    jobs = unmapped.repeated(size, [*_grouped(strides, shapes)[:OUT], list(map(prod, shapes))])
    params = {**params, "jobs": jobs, "shapes": [(size, *shape) for shape in shapes]}

    (lhs, rhs, scaling), scaling_dims = _grouped(fronted, shapes), _grouped(dims, shapes)[2]
    if len(scaling) == 3 and scaling_dims[2] is None:
        scaling = [*scaling[:2], batch_at_front(scaling[2], None, size)]
    if all(dim is None for dim in scaling_dims[:2]):
        return bind_grouped(lhs, rhs, *scaling, **params)

    # The kernel takes one alpha and one beta, so mapped ones are applied afterwards.
    factors = [jnp.reshape(x, (-1,) + (1,) * len(shapes[0])) for x in scaling[:2]]
    (products,) = bind_grouped(lhs, rhs, **params)
    return [scaled_sums(products, unmapped, shapes[0], *factors, *scaling[2:])]


grouped_p = define(
    Op(
        "tenferro_grouped_gemm",
        ("operand{}",),
        result_types,
        _portable,
        _plan,
        multiple_results=True,
        has_wide_indices=True,
    )
)
ad.primitive_jvps[grouped_p] = _jvp_rule
ad.primitive_transposes[grouped_p] = _transpose_rule
define_batching(grouped_p, _batching_rule)
