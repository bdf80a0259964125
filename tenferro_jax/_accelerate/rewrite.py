"""Tracing a jaxpr again, with our products, permutations and decompositions where they pay."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, primitives

from tenferro_jax._accelerate import higher_order
from tenferro_jax._accelerate.chains import Chain
from tenferro_jax._accelerate.decompositions import decomposed, left_to_jax, may_mix, ranks_read
from tenferro_jax._accelerate.dots import Dot
from tenferro_jax._accelerate.graph import Graph, GraphNode, Variable, holds_work, names_shardings
from tenferro_jax._accelerate.judge import Rules
from tenferro_jax._accelerate.layouts import in_memory_order
from tenferro_jax._accelerate.schedule import Schedule
from tenferro_jax._accelerate.verdicts import Verdict
from tenferro_jax._ops.contraction.primitive import bind_contract
from tenferro_jax._ops.core.jaxprs import name_of
from tenferro_jax._ops.core.pytrees import trace_arrays
from tenferro_jax._ops.core.sharding import is_sharded
from tenferro_jax._ops.network.whole import contract_network
from tenferro_jax._ops.transpose import transpose
from tenferro_jax._scalar import real_dtype

_SMALL_FACTOR = 1 << 14  # elements


@dataclass(frozen=True)
class Rewriter:
    rules: Rules
    joins: bool = True  # products may be joined into chains
    names: bool = False  # products get a name that a checkpoint's policy can save them by

    def call(self, fn: Callable[..., Any], *args: Any, is_program: bool = False) -> Any:
        """`fn(*args)`, rewritten. Whatever is not an array passes through untraced."""
        closed, arrays, results = trace_arrays(fn, args, {})
        rules = self.rules._replace(ranks=ranks_read(closed.jaxpr) if is_program else {})
        if is_program and may_mix(closed.jaxpr):
            # A trial that rewrites nothing else shows which decompositions would be left.
            trial = replace(self, rules=rules._replace(min_bytes=sys.maxsize))
            body = partial(trial.evaluate, closed.jaxpr, closed.consts)
            rules = rules._replace(left=left_to_jax(jax.make_jaxpr(body)(*arrays).jaxpr))
        # A rule may be transposed, which a name cannot.
        unnamed = replace(self, rules=rules, names=False)
        return results.filled(unnamed.evaluate(closed.jaxpr, closed.consts, *arrays))

    def evaluate(self, jaxpr: Jaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
        graph = Graph(jaxpr, consts, self.rules.min_bytes)
        rules = self.rules._replace(auto_sharded=self.rules.auto_sharded or _is_auto_sharded(graph))
        return _Evaluation(graph, replace(self, rules=rules), args).results()

    def for_shards(self) -> "Rewriter":
        return replace(self, rules=self.rules._replace(auto_sharded=False))

    def under_policy(self, names: bool) -> "Rewriter":
        """A checkpoint's policy may save any product, so none may vanish into a chain."""
        return replace(self, joins=False, names=names)


def _is_auto_sharded(graph: Graph) -> bool:
    values = (*graph.inputs, *graph.constants, *(x for node in graph.nodes for x in node.outputs))
    meshes = {x.aval.sharding.mesh for x in values if hasattr(x.aval, "sharding")}
    meshes.add(jax.sharding.get_abstract_mesh())
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes) or any(
        names_shardings(node.equation) for node in graph.nodes
    )


@contextmanager
def _in_place_of(node: GraphNode, verdict: Verdict | None) -> Iterator[None]:
    """What is traced here keeps the node's source line, names and mesh."""
    names = source_info_util.current_name_stack() + node.names
    names = names.extend(verdict.scope) if verdict else names
    traceback = node.equation.source_info.traceback
    with source_info_util.user_context(traceback, name_stack=names), node.equation.ctx.manager:
        yield


class _Evaluation:
    def __init__(self, graph: Graph, rewriter: Rewriter, args: Sequence[Any]) -> None:
        self._graph, self._rewriter = graph, rewriter
        self._schedule = Schedule(graph, rewriter.rules, rewriter.joins)
        self._arrays = graph.constants | dict(zip(graph.inputs, args, strict=True))
        self._stored: dict[Variable, Any] = {}  # our products, each in the order of its schedule

    def results(self) -> list[Any]:
        for node in self._graph.nodes:
            if chain := self._schedule.chains.get(node):
                self._stored[node.outputs[0]] = self._contract(node, chain)
            elif not node.is_view and not self._schedule.is_ours(node):
                self._bind(node, self._schedule.verdicts.get(node))
        return [self._array(value) for value in self._graph.outputs]

    def _bind(self, node: GraphNode, verdict: Verdict | None) -> None:
        equation, operands = node.equation, [self._array(value) for value in node.inputs]
        bind = partial(higher_order.bind_unchanged, equation)
        if equation.primitive is primitives.transpose_p:
            verdict = verdict or Verdict.UNUSUAL
        elif node in self._schedule.decompositions:
            verdict = self._schedule.decompositions[node]
            if verdict.rewritten:
                bind = partial(decomposed, node, self._rewriter.rules, self._rewriter.call)
        elif rule := higher_order.RULES.get(name_of(equation)):
            if holds_work(equation, self._rewriter.rules.min_bytes):
                bind = partial(rule, self._rewriter, equation)
            else:
                verdict = Verdict.SMALL
        elif holds_work(equation, 0):
            verdict = Verdict.CLOSED
        with _in_place_of(node, verdict):
            results = bind(*operands)
        results = results if equation.primitive.multiple_results else [results]
        self._arrays.update(zip(node.outputs, results, strict=True))

    def _array(self, value: Variable) -> Any:
        """A view becomes an array only here, when something other than our products reads it."""
        if value not in self._arrays:
            assert value.producer is not None
            verdict = self._schedule.judge_view(value)
            if verdict.rewritten or value.source in self._stored:
                with _in_place_of(value.producer, verdict):
                    self._arrays[value] = self._copy(value, verdict.rewritten)
            else:
                self._replay(value, verdict)
        return self._arrays[value]

    def _replay(self, value: Variable, verdict: Verdict) -> None:
        """Leaves XLA the very equations that it would have had."""
        chain = []
        while value not in self._arrays:
            assert value.producer is not None
            chain.append(value.producer)
            value = value.producer.inputs[0]
        for node in reversed(chain):
            self._bind(node, verdict)

    def _source_array(self, source: Variable) -> Any:
        return self._stored[source] if source in self._stored else self._arrays[source]

    def _copy(self, value: Variable, on_our_kernel: bool) -> Any:
        view, array = self._schedule.view_in_memory(value), self._source_array(value.source)
        modes = view.modes if is_sharded(value.aval) else view.order
        memory = in_memory_order(modes)
        axes, conj = [memory.index(mode) for mode in modes], view.conj
        if modes != memory:
            array = jnp.reshape(array, [mode.extent for mode in memory])
            if on_our_kernel:
                array, conj = transpose(array, axes, conj=conj), False
            else:
                array = jax.lax.transpose(array, axes)
        return _as_type(jnp.conj(array) if conj else array, value.aval)

    def _contract(self, node: GraphNode, chain: Chain) -> Any:
        product, equation, leaves = Dot(node), chain.equation(), chain.leaves
        dtype, compute = product.result.aval.dtype, self._rewriter.rules.compute(product)
        arrays = [(self._source_array if x.as_stored else self._array)(x.value) for x in leaves]
        with _in_place_of(node, self._schedule.verdicts[node] if chain.is_pair else Verdict.RUN):
            arrays = list(map(jnp.reshape, arrays, map(equation.shape, equation.inputs)))
            if chain.is_pair:
                result = bind_contract(
                    *arrays,
                    labels=(*equation.inputs, equation.output),
                    shape=equation.shape(equation.output),
                    dtype=dtype,
                    conj=[leaf.conj for leaf in leaves],
                    compute=compute,
                )
            else:
                arrays = [x.conj() if f.conj else x for x, f in zip(arrays, leaves, strict=True)]
                arrays = [_widened_if_small(x, dtype) for x in arrays]
                result = contract_network(arrays, equation, chain.path(), dtype, compute, True)
            if self._rewriter.names:
                result = higher_order.named_as_dot(result, node.equation)
            return result.reshape(self._schedule.stored_view(product.result).shape)


def _widened_if_small(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Small steps share a launch only if their tensors have one precision."""
    wide = dtype if array.dtype.kind == "c" else real_dtype(dtype)
    return array.astype(wide) if array.dtype != wide and array.size <= _SMALL_FACTOR else array


def _as_type(array: jax.Array, aval: Any) -> jax.Array:
    array = jnp.reshape(array, aval.shape)
    same = jax.typeof(array).sharding.spec == aval.sharding.spec
    return array if same else jax.reshard(array, aval.sharding)
