"""Runs the steps of `_plan/linalg/library.py`, which are JAX code round cuSOLVER and GEMMs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tenferro_jax._ops.linalg.conventions import (
    Leading,
    adjoint,
    in_safe_range,
    leading_of,
    standard_promotion,
    with_signs_fixed,
)
from tenferro_jax._ops.linalg.layered_gram import layered_svd
from tenferro_jax._ops.linalg.library import (
    has_determined_small_values,
    jax_factors,
    library_factors,
    with_our_signs,
)
from tenferro_jax._ops.linalg.subspace import subspace_iteration
from tenferro_jax._ops.linalg.tree import tree_of_qrs
from tenferro_jax._plan.linalg.library import (
    CuSolver,
    KeepLeading,
    LayeredGram,
    SmallValues,
    SubspaceIteration,
    TreeOfQrs,
)
from tenferro_jax._plan.linalg.problem import FACTOR_COUNTS, Stack
from tenferro_jax._plan.steps import Step
from tenferro_jax._runtime.calls import Buffers


def _cusolver(method: CuSolver, a: jax.Array) -> Sequence[jax.Array]:
    stack = method.stack
    factors = partial(
        jax_factors if stack.stands_in else partial(library_factors, jitter=True), stack.kind
    )
    a = a.reshape(stack.shape)
    return lax.map(factors, a) if method.is_looped else factors(a)


def _in_double(stack: Stack, find: Callable[[jax.Array], Leading], a: jax.Array) -> list[Any]:
    def with_signs(a: jax.Array) -> Leading:
        result = find(a)
        u, vh = with_signs_fixed(result.u, result.vh)
        return result._replace(u=u, vh=vh)

    scaled = [Leading._fields.index(name) for name in ("s", "following", "rest")]
    return in_safe_range(with_signs, a.reshape(stack.shape).astype(stack.wide_dtype), scaled)


def _layered_gram(method: LayeredGram, a: jax.Array) -> Sequence[jax.Array]:
    stack = method.stack
    find = partial(layered_svd, keep=method.keep or stack.shorter, is_double=stack.is_double)
    results = _in_double(stack, find, a)
    return results if method.keep else results[: FACTOR_COUNTS["svd"]]


def _subspace(method: SubspaceIteration, a: jax.Array, guess: Any = None) -> Sequence[jax.Array]:
    stack = method.stack
    if guess is not None:
        guess = guess.reshape(stack.batch, stack.rows, method.keep).astype(stack.wide_dtype)

    def find(a: jax.Array) -> Leading:
        return lax.map(lambda one: subspace_iteration(method, *one), (a, guess))

    return _in_double(stack, find, a)


def _keep_leading(method: KeepLeading, *flat: jax.Array) -> Sequence[jax.Array]:
    stack = method.stack
    shapes = [(stack.batch, *shape) for shape, _ in stack.factor_types()]
    factors = list(map(jnp.reshape, flat, shapes))
    if stack.kind == "eigh" and stack.vectors:  # they are in the order of an SVD already
        return leading_of("svd", (factors[1], factors[0], adjoint(factors[1])), method.keep)
    return leading_of(stack.kind, factors, method.keep)


def _small_values(method: SmallValues, a: jax.Array, *ours: jax.Array) -> Sequence[jax.Array]:
    stack = method.stack
    a = a.reshape(stack.shape)

    def by_the_library() -> list[jax.Array]:
        results = with_our_signs(stack.kind, jax_factors(stack.kind, a, stack.stands_in))
        results = leading_of("svd", results, method.keep) if stack.kind == "svd" else results
        return [x.reshape(-1) for x in results[: len(ours)]]

    values = ours[stack.kind == "svd"].reshape(stack.batch, -1)
    is_needed = has_determined_small_values(a, jnp.abs(values))
    return lax.cond(is_needed, by_the_library, lambda: list(ours))


_METHODS: Mapping[type, Callable[..., Sequence[jax.Array]]] = {
    CuSolver: _cusolver,
    LayeredGram: _layered_gram,
    TreeOfQrs: tree_of_qrs,
    SubspaceIteration: _subspace,
    KeepLeading: _keep_leading,
    SmallValues: _small_values,
}


@standard_promotion()
def call_library(step: Step, buffers: Buffers) -> Sequence[jax.Array]:
    operands = (jnp.asarray(buffers[name]) for name in step.reads if name)
    results = _METHODS[type(step.kernel)](step.kernel, *operands)
    return [x.reshape(-1).astype(y.dtype) for x, y in zip(results, step.writes, strict=True)]
