"""A pair, its gradient or its `vmap`, many times in one program, so that the host is left out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import tenferro_jax as tj

IN_A_GRAPH, GRAPHS = 16, 32
MAPPED = 4  # pairs under vmap
MODES = "value", "gradient", "vmap"

_EINSUMS: dict[str, Callable[..., jax.Array]] = {"ours": tj.einsum, "XLA": jnp.einsum}


def once(who: str, spec: str, mode: str, *operands: jax.Array) -> Any:
    """For the gradient, a cotangent follows the two tensors."""

    def pair(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return _EINSUMS[who](spec, lhs, rhs, precision="highest")

    if mode == "gradient":
        return jax.vjp(pair, *operands[:2])[1](operands[2])
    return (jax.vmap(pair) if mode == "vmap" else pair)(*operands)


def repeated(who: str, spec: str, mode: str, *operands: jax.Array) -> list[Any]:
    """Each run waits for the last, and all results of a graph are kept."""

    def graph(count: jax.Array, _: Any) -> list[Any]:
        results, own = [count], operands
        for _ in range(IN_A_GRAPH):
            results[-1], own = jax.lax.optimization_barrier((results[-1], own))
            results.append(once(who, spec, mode, *own))
        return results[1:]

    types = jax.eval_shape(graph, 0, None)
    empty = jax.tree.map(lambda x: jax.lax.empty(x.shape, x.dtype), types)
    return jax.lax.fori_loop(0, GRAPHS, graph, empty)
