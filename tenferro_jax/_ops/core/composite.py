"""Primitives that stand for a function of other ops, so as to have transform rules of their own."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir

from tenferro_jax._ops.core.jaxprs import bodies_on_cuda
from tenferro_jax._ops.core.primitive import is_zero

_EXPANSIONS: dict[Primitive, Callable[..., Any]] = {}


def define_composite(
    name: str,
    expand: Callable[..., Any],
    result_type: Callable[..., Any],
    needs_x64: bool = False,
    multiple_results: bool = False,
) -> Primitive:
    """With `needs_x64`, `expand` has 64-bit types whatever jax_enable_x64 says."""

    def expansion(*operands: Any, **params: Any) -> Any:
        with jax.enable_x64(needs_x64 or jax.enable_x64.value):
            return expand(*operands, **params)

    def lowering(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        with jax.enable_x64(needs_x64 or jax.enable_x64.value):
            return mlir.lower_fun(expand, multiple_results)(context, *operands, **params)

    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(expansion)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, lowering)
    _EXPANSIONS[primitive] = expansion
    return primitive


def expanded_bodies(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """What a composite stands for, or any other equation's bodies on CUDA."""
    if expansion := _EXPANSIONS.get(equation.primitive):
        avals: list[Any] = [x.aval for x in equation.invars]
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        meshes = [aval.sharding.mesh for aval in avals]  # a `shard_map` may be round it
        axes = [*{axis: mesh.shape[axis] for mesh in meshes for axis in mesh.manual_axes}.items()]
        yield jax.make_jaxpr(partial(expansion, **equation.params), axis_env=axes)(*types).jaxpr
    else:
        yield from bodies_on_cuda(equation)


def expanded_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for body in expanded_bodies(equation):
            yield from expanded_equations(body)


def jvp_through(
    fn: Callable[..., Any], operands: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp`, for a rule whose tangents may be symbolic zeros."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not is_zero(tangent)}

    def of_moving(values: dict[int, Any]) -> Any:
        return fn(*(values.get(i, operand) for i, operand in enumerate(operands)))

    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))
