"""A network that stays in range wherever the order that its caller wrote does.

The planner multiplies neighbouring small factors together, and their product could overflow or
underflow. So a factor that is far from 1 first hands its power of two to the large tensor. That
choice reads the factor, which a transpose cannot do; hence the primitive.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from tenferro_jax._ops.core.composite import define_composite, jvp_through
from tenferro_jax._ops.core.primitive import bind, define_batching, is_zero, result_like
from tenferro_jax._ops.elementwise.ldexp import ldexp, times_power_of_two
from tenferro_jax._ops.network.primitive import compute_values
from tenferro_jax._plan.network.program import Builder

_RANGE_SHARE = 0.56  # of the largest exponent, that a product of factors may reach


class _MappedNetwork(NamedTuple):
    builder: Builder
    in_axes: tuple[tuple[int | None, ...], ...] = ()  # of each `vmap`, the innermost first
    sizes: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"<{len(self.builder.values)} values>"


def contract_balanced(builder: Builder, arrays: Sequence[jax.Array]) -> jax.Array:
    """The builder's last value, from its operands."""
    return bind(_balanced_p, *arrays, program=_MappedNetwork(builder))


def _contracted(
    *arrays: jax.Array, program: _MappedNetwork, scales: Literal["start", "first", None] = "first"
) -> jax.Array:
    """It `scales` a stem in place, so XLA copies its start if that is the caller's array.

    Only a derivative needs that: a cotangent would else be scaled before it meets the start.
    """
    builder = program.builder

    def one(*arrays: jax.Array) -> jax.Array:
        known = dict(enumerate(arrays))
        for start, first, runs in builder.stems if scales else ():
            numbers = list(chain(*runs))
            factors, exponent = _balanced(
                compute_values(builder, numbers, known), max(map(len, runs))
            )
            known |= zip(numbers, factors, strict=True)
            stem = start if scales == "start" else first
            known[stem] = ldexp(compute_values(builder, [stem], known)[0], exponent)
        return compute_values(builder, [len(builder.values) - 1], known)[0]

    for in_axes in program.in_axes:
        one = jax.vmap(one, in_axes)
    return one(*arrays)


def _balanced(factors: Sequence[jax.Array], longest_run: int) -> tuple[list[jax.Array], jax.Array]:
    """Also the power of two that their product has lost."""
    alike = defaultdict(list)  # a stack costs XLA no more kernels than one factor
    for position, factor in enumerate(factors):
        alike[factor.shape, factor.dtype].append(position)
    results, total = list(factors), jnp.int32(0)
    for (_, dtype), positions in alike.items():
        if dtype.kind not in "fc":
            continue
        stack = jnp.stack([factors[i].ravel() for i in positions])
        # By how many bits each scales a typical vector, if it is a square matrix.
        sizes = jnp.abs(jax.lax.stop_gradient(stack))
        largest = sizes.max(1, keepdims=True)
        squares = jnp.sum((sizes / largest) ** 2, 1, keepdims=True)
        gains = jnp.log2(largest) + jnp.log2(squares / stack.shape[1] ** 0.5) / 2
        limit = _RANGE_SHARE * jnp.finfo(dtype).maxexp / longest_run
        gains = jnp.where(jnp.isfinite(gains) & (jnp.abs(gains) > limit), gains, 0)
        sums = jnp.round(jnp.cumsum(gains, 0)).astype(jnp.int32)  # so that no rounding adds up
        scaled = times_power_of_two(stack, jnp.pad(sums[:-1], [(1, 0), (0, 0)]) - sums)
        for position, factor in zip(positions, jnp.unstack(scaled), strict=True):
            results[position] = factor.reshape(factors[position].shape)
        total += sums[-1, 0]
    return results, total


def _result_type(*operands: Any, program: _MappedNetwork) -> Any:
    value = program.builder.values[-1]
    return result_like(operands, (*program.sizes[::-1], *program.builder.shape(value)), value.dtype)


def _jvp_rule(operands: Sequence[Any], tangents: Sequence[Any], *, program: _MappedNetwork) -> Any:
    return jvp_through(partial(_contracted, program=program, scales="start"), operands, tangents)


def _transpose_rule(cotangent: Any, *operands: Any, program: _MappedNetwork) -> list[Any]:
    is_linear = list(map(ad.is_undefined_primal, operands))
    if is_zero(cotangent):
        return [None] * len(operands)

    def of_linear(linear: Any) -> jax.Array:
        arrays = (linear if flag else x for x, flag in zip(operands, is_linear, strict=True))
        return _contracted(*arrays, program=program, scales=None)

    (operand,) = compress(operands, is_linear)
    (result,) = jax.linear_transpose(of_linear, operand.aval)(cotangent)
    return [result if flag else None for flag in is_linear]


def _batching_rule(
    size: int, operands: Sequence[Any], dims: Any, *, program: _MappedNetwork
) -> Any:
    mapped = _MappedNetwork(
        program.builder, (*program.in_axes, tuple(dims)), (*program.sizes, size)
    )
    return bind(_balanced_p, *operands, program=mapped)


_balanced_p = define_composite("tenferro_balanced", _contracted, _result_type)
ad.primitive_jvps[_balanced_p] = _jvp_rule
ad.primitive_transposes[_balanced_p] = _transpose_rule
define_batching(_balanced_p, _batching_rule)
