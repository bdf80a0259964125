"""Applying a stack of gates of one size, and undoing it while summing its gradient.

Gates on two wires have kernels of their own, and are 4 x 4 matrices even if they are diagonal.
Other gates are contracted as a network, as are all gates where a derivative stores states.
"""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from tenferro_jax._ops.core.composite import jvp_through
from tenferro_jax._ops.core.primitive import Op, bind, define, define_batching, is_zero, result_like
from tenferro_jax._ops.network.einsum import einsum
from tenferro_jax._ops.network.paths import path_in_order
from tenferro_jax._ops.statevector import portable
from tenferro_jax._ops.statevector.states import over_joined_batches, qubits_of
from tenferro_jax._plan.statevector.fusing import GateWires
from tenferro_jax._plan.statevector.gates import plan_gates, plan_undoing
from tenferro_jax._plan.steps import Plan
from tenferro_jax._plan.target import Target

Gates = tuple[GateWires, ...]


def has_kernel(gates: Gates) -> bool:
    return len(gates[0].wires) == 2


def apply_stack(states: jax.Array, stack: jax.Array, gates: Gates) -> jax.Array:
    """`stack` has the axes (batch, gate, output, input), or (batch, gate, entry) for diagonals."""
    if has_kernel(gates):
        return bind(_apply_p, states, stack, gates=gates)
    return _as_network(states, stack, gates)


def undo_stack(
    states: jax.Array, cotangents: jax.Array, stack: jax.Array, inverses: jax.Array, gates: Gates
) -> Sequence[jax.Array]:
    """The states and cotangents from before the gates, and the gates' gradient."""
    if has_kernel(gates):
        return bind(_undo_p, states, cotangents, stack, inverses, gates=gates)
    gradients = []
    for i in reversed(range(len(gates))):
        one = slice(i, i + 1)
        undone = _undo_by_vjp(states, cotangents, stack[:, one], inverses[:, one], gates[one])
        # Otherwise XLA may undo all the gates first, and keep every state.
        states, cotangents = jax.lax.optimization_barrier(undone[:2])
        gradients.append(undone[2])
    return states, cotangents, jnp.concatenate(gradients[::-1], 1)


def _undo_by_vjp(
    states: jax.Array, cotangents: jax.Array, stack: jax.Array, inverses: jax.Array, gates: Gates
) -> list[jax.Array]:
    earlier = apply_stack(states, inverses[:, ::-1], gates[::-1])
    _, pull_back = jax.vjp(partial(_as_network, gates=gates), earlier, stack)
    return [earlier, *pull_back(cotangents)]


def _as_network(states: jax.Array, stack: jax.Array, gates: Gates) -> jax.Array:
    batch, qubits = len(states), qubits_of(states)
    labels, fresh = list(range(qubits)), count(qubits)
    operands: list[Any] = [states.reshape(batch, *[2] * qubits), ["batch", *labels]]
    for gate, (wires, is_diagonal) in zip(jnp.unstack(stack, axis=1), gates, strict=True):
        own = [labels[wire] for wire in wires]
        if not is_diagonal:
            for wire in wires:
                labels[wire] = next(fresh)
            own = [*(labels[wire] for wire in wires), *own]
        elif gate.ndim == 3:
            gate = jnp.diagonal(gate, axis1=1, axis2=2)
        operands += [gate.reshape(batch, *[2] * len(own)), ["batch", *own]]
    in_order = path_in_order(1 + len(gates))
    result = einsum(*operands, ["batch", *labels], optimize=in_order, precision="highest")
    return result.reshape(states.shape)


def _types_of(*operands: Any) -> list[Any]:
    return [result_like(operands, x.shape, x.dtype) for x in operands]


def _planned(planner: Any, empty: Plan, target: Target, states: Any, *_: Any, gates: Gates) -> Plan:
    if not states.size:
        return empty
    return planner(gates, states.shape[0], qubits_of(states), states.dtype, target)


def _apply_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, gates: Gates) -> Any:
    (states, stack), (states_dot, stack_dot) = operands, tangents
    if is_zero(stack_dot):
        return apply_stack(states, stack, gates), apply_stack(states_dot, stack, gates)
    return jvp_through(partial(_as_network, gates=gates), operands, tangents)


def _apply_transpose(cotangent: Any, _: Any, stack: jax.Array, *, gates: Gates) -> list[Any]:
    if is_zero(cotangent):
        return [None, None]
    return [apply_stack(cotangent, stack[:, ::-1].mT, gates[::-1]), None]


def _undo_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, gates: Gates) -> Any:
    return jvp_through(partial(_undo_by_vjp, gates=gates), operands, tangents)


def _batching_rule(primitive: Any, size: int, operands: Any, dims: Any, *, gates: Gates) -> Any:
    return over_joined_batches(partial(bind, primitive, gates=gates), size, operands, dims)


_apply_p = define(
    Op(
        "tenferro_apply_gates",
        ("states", "matrices"),
        lambda states, stack, gates: _types_of(states, stack)[0],
        portable.apply_gates,
        partial(_planned, plan_gates, Plan()),
        has_wide_indices=True,
    )
)
ad.primitive_jvps[_apply_p] = _apply_jvp
ad.primitive_transposes[_apply_p] = _apply_transpose
define_batching(_apply_p, partial(_batching_rule, _apply_p))

_undo_p = define(
    Op(
        "tenferro_undo_gates",
        ("states", "cotangents", "matrices", "inverses"),
        lambda *operands, gates: _types_of(*operands)[:3],
        portable.undo_gates,
        partial(_planned, plan_undoing, Plan(results=("states", "cotangents", "matrices"))),
        multiple_results=True,
        has_wide_indices=True,
    )
)
ad.primitive_jvps[_undo_p] = _undo_jvp
define_batching(_undo_p, partial(_batching_rule, _undo_p))
