"""What all our primitives share: one declaration gives both lowerings and `explain`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla
from jax.sharding import PartitionSpec

from tenferro_jax._plan.steps import Plan
from tenferro_jax._plan.target import Target
from tenferro_jax._runtime.calls import Buffers, call_step, run_plan
from tenferro_jax._runtime.device import current_target


@dataclass(frozen=True)
class Op:
    name: str
    operand_names: tuple[str, ...]  # as the op's plans call them
    result_type: Callable[..., Any]  # (*operand types, **params)
    portable: Callable[..., jax.Array]  # (*operands, **params), in plain JAX
    plan: Callable[..., Plan]  # (target, *operand types, **params)

    def on_kernels(
        self, target: Target, run_step: Callable[..., Any], *operands: Any, **params: Any
    ) -> jax.Array:
        types = [jax.typeof(operand) for operand in operands]
        result = self.result_type(*types, **params)
        plan = self.plan(target, *types, **params)
        if prod(result.shape) == 0:
            return jnp.zeros(result.shape, result.dtype)
        if not plan.steps:
            return operands[0].reshape(result.shape)
        buffers: Buffers = dict(zip(self.operand_names, operands, strict=False))
        return run_plan(plan, buffers, run_step).reshape(result.shape)


OPS: dict[Primitive, Op] = {}


def define(op: Op) -> Primitive:
    def on_cuda(*operands: jax.Array, **params: Any) -> jax.Array:
        target = current_target()
        return op.on_kernels(target, partial(call_step, op.name, target), *operands, **params)

    primitive = Primitive(op.name)
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(op.result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(op.portable, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cuda, multiple_results=False), "cuda")
    OPS[primitive] = op
    return primitive


def retyped(aval: Any, shape: Sequence[int], **changes: Any) -> Any:
    """A result's type. Deriving it from an operand's keeps its mesh and varying axes."""
    sharding = aval.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return aval.update(shape=tuple(shape), sharding=sharding, **changes)


def bind(primitive: Primitive, *operands: Any, **params: Any) -> jax.Array:
    """Binds operands that are whole, and that vary over the same axes of a `shard_map`."""
    types = [jax.typeof(operand) for operand in operands]
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in types))
    prepared = []
    for operand, aval in zip(operands, types, strict=True):
        if any(aval.sharding.spec):  # kernels are specialised to the global shape
            operand = jax.reshard(operand, aval.sharding.update(spec=PartitionSpec()))
        if missing := varying - aval.manual_axis_type.varying:
            operand = jax.lax.pcast(operand, tuple(sorted(missing, key=str)), to="varying")
        prepared.append(operand)
    return primitive.bind(*prepared, **params)
