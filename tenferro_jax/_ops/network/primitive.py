"""The primitive behind `einsum` of three or more tensors: a whole program of contractions.

Its tangent and its transpose are such programs too, so derivatives of any order keep their steps
in view of one scheduler. The intermediates that they need are further results of the primal one.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad, batching, partial_eval

from tenferro_jax._ops.contraction.primitive import bind_contract
from tenferro_jax._ops.core.eager import called_eagerly
from tenferro_jax._ops.core.primitive import Op, bind, define, is_zero, result_like, zero_tangent
from tenferro_jax._ops.core.sharding import any_sharded
from tenferro_jax._plan.network.program import VALUE_NAME, Builder, Network, Value
from tenferro_jax._plan.network.schedule import plan_network


def compute_values(builder: Builder, results: Sequence[int], known: dict[int, Any]) -> list[Any]:
    """Some of a builder's values, from those that are known."""
    if builder.one is not None:
        known = {**known, builder.one: np.ones((), builder.values[builder.one].dtype)}
    unknown = [number for number in dict.fromkeys(results) if number not in known]
    if unknown:
        network, operands = builder.extract(unknown, given=known)
        computed = bind(network_p, *(known[number] for number in operands), network=network)
        known = {**known, **dict(zip(unknown, computed, strict=True))}
    return [known[number] for number in results]


def _result_types(*operands: Any, network: Network) -> list[Any]:
    model = [aval for aval in operands if not aval.sharding.mesh.empty][:1] or operands[:1]
    results = (network.values[number] for number in network.results)
    return [result_like(model, network.shape(value), value.dtype) for value in results]


def _pair_by_pair(*operands: jax.Array, network: Network) -> list[jax.Array]:
    arrays = list(operands)

    def product(value: Value, a: int, b: int) -> jax.Array:
        return bind_contract(
            arrays[a],
            arrays[b],
            labels=(network.values[a].labels, network.values[b].labels, value.labels),
            shape=network.shape(value),
            dtype=value.dtype,
            compute=network.compute,
        )

    for value in network.values[len(operands) :]:
        arrays.append(reduce(jax.lax.add, (product(value, *pair) for pair in value.products)))
    return [arrays[number] for number in network.results]


def _jvp_rule(
    primals: Sequence[Any], tangents: Sequence[Any], *, network: Network
) -> tuple[list[Any], list[Any]]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if not is_zero(tangent)}
    builder = Builder(network)
    dots = builder.add_tangents(moving)
    wanted = [dots[number] for number in network.results if number in dots]
    _, needed = builder.extract(wanted, given=range(len(network.values)))

    kept = [*network.results, *(number for number in needed if number < len(network.values))]
    known = dict(zip(kept, compute_values(builder, kept, dict(enumerate(primals))), strict=True))
    known |= {dots[i]: tangent for i, tangent in moving.items()}
    found = iter(compute_values(builder, wanted, known))
    return [known[number] for number in network.results], [
        next(found) if number in dots else zero_tangent(known[number]) for number in network.results
    ]


def _transpose_rule(cotangents: Sequence[Any], *operands: Any, network: Network) -> list[Any]:
    builder = Builder(network)
    known = {
        i: operand for i, operand in enumerate(operands) if not ad.is_undefined_primal(operand)
    }
    linear = [i for i in range(len(operands)) if i not in known]
    seeds = {}
    for number, cotangent in zip(network.results, cotangents, strict=True):
        if not is_zero(cotangent):
            seeds[number] = builder.like(number)
            known[seeds[number]] = cotangent
    bars = builder.add_cotangents(linear, seeds)
    reached = [i for i in linear if i in bars]
    found = dict(
        zip(reached, compute_values(builder, [bars[i] for i in reached], known), strict=True)
    )
    return [found.get(i) for i in range(len(operands))]


def _partial_eval_rule(trace: Any, *tracers: Any, network: Network) -> list[Any]:
    """Computes at once what only known operands make.

    This is how a `scan` finds what is the same in all its iterations. It would otherwise keep a
    copy of such an intermediate from each of them for the gradient.
    """
    operands = {i: x.pval.get_known() for i, x in enumerate(tracers) if x.pval.is_known()}
    unknown = network.depending_on(i for i in range(len(tracers)) if i not in operands)
    builder = Builder(network)
    late = [number for number in network.results if number in unknown]
    rest, needed = builder.extract(late, given=set(range(len(network.values))) - unknown)

    early = [number for number in (*network.results, *needed) if number not in unknown]
    found = dict(enumerate(tracers)) | dict(
        zip(early, compute_values(builder, early, operands), strict=True)
    )
    if late:
        inputs = [found[number] for number in needed]
        staged = trace.default_process_primitive(network_p, inputs, {"network": rest})
        found |= dict(zip(late, staged, strict=True))
    return [found[number] for number in network.results]


def _batching_rule(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, network: Network
) -> tuple[list[Any], list[int | None]]:
    batched = network.batched(axis.size, dims)
    # A mapped axis that a mesh splits shows only here. Pairs keep it split.
    contract = _pair_by_pair if any_sharded(operands) else partial(bind, network_p)
    return contract(*operands, network=batched), [
        None if batched.values[number] == network.values[number] else 0
        for number in network.results
    ]


network_p = define(
    Op(
        "tenferro_network",
        (VALUE_NAME,),
        _result_types,
        _pair_by_pair,
        lambda target, *_, network: plan_network(network, target, called_eagerly.value),
        multiple_results=True,
    )
)
ad.primitive_jvps[network_p] = _jvp_rule
ad.primitive_transposes[network_p] = _transpose_rule
batching.fancy_primitive_batchers[network_p] = _batching_rule
partial_eval.custom_partial_eval_rules[network_p] = _partial_eval_rule
