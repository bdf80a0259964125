"""A linear map whose transpose is given, for one that JAX cannot transpose, such as a loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tenferro_jax._ops.core.primitive import is_zero
from tenferro_jax._ops.elementwise.primitive import batch_at_front

Map = Callable[[Sequence[Any], Sequence[Any]], list[jax.Array]]  # of fixed and of linear operands


def linear_map(
    op: str, forward: Map, backward: Map, fixed: Sequence[Any], linear: Sequence[Any]
) -> list[jax.Array]:
    """`forward(fixed, linear)`. Neither map may close over a tracer.

    It has no derivative by the fixed operands; `op` names it in that error.
    """
    return _linear_map_p.bind(*fixed, *linear, op=op, maps=(forward, backward), count=len(fixed))


def _run(*operands: Any, op: str, maps: tuple[Map, Map], count: int) -> list[jax.Array]:
    return maps[0](operands[:count], operands[count:])


def _result_types(*types: Any, **params: Any) -> list[Any]:
    return jax.make_jaxpr(partial(_run, **params))(*types).out_avals


def _jvp_rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    count = params["count"]
    if not all(map(is_zero, tangents[:count])):
        raise NotImplementedError(f"{params['op']} has first derivatives only")
    dots = map(ad.instantiate_zeros, tangents[count:])
    bind = partial(_linear_map_p.bind, *primals[:count], **params)
    return bind(*primals[count:]), bind(*dots)


def _transpose_rule(
    cotangents: Sequence[Any], *operands: Any, op: str, maps: tuple[Map, Map], count: int
) -> list[Any]:
    given = list(map(ad.instantiate_zeros, cotangents))
    results = linear_map(op, maps[1], maps[0], operands[:count], given)
    wanted = map(ad.is_undefined_primal, operands[count:])
    return [None] * count + [x if y else None for x, y in zip(results, wanted, strict=True)]


def _batching_rule(
    mapped: Any, operands: Sequence[Any], dims: Sequence[Any], *, op: str, maps: Any, count: int
) -> tuple[list[jax.Array], list[Any]]:
    if all(dim is None for dim in dims):
        results = linear_map(op, maps[0], maps[1], operands[:count], operands[count:])
        return results, [None] * len(results)
    linear = [
        batch_at_front(x, dim, mapped.size)
        for x, dim in zip(operands[count:], dims[count:], strict=True)
    ]

    def batched(function: Map) -> Map:
        each = jax.vmap(function, (list(dims[:count]), 0))
        return lambda fixed, linear: each(list(fixed), linear)

    results = linear_map(op, batched(maps[0]), batched(maps[1]), operands[:count], linear)
    return results, [0] * len(results)


_linear_map_p = Primitive("tenferro_linear_map")
_linear_map_p.multiple_results = True
_linear_map_p.def_impl(_run)
_linear_map_p.def_abstract_eval(_result_types)
mlir.register_lowering(_linear_map_p, mlir.lower_fun(_run))
ad.primitive_jvps[_linear_map_p] = _jvp_rule
ad.primitive_transposes[_linear_map_p] = _transpose_rule
batching.fancy_primitive_batchers[_linear_map_p] = _batching_rule
