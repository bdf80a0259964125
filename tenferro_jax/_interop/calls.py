"""Rewriting the functions inside an equation: loops, branches, checkpoints and custom rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from tenferro_jax._ops.contract_primitive import contract_p


class Rewriting(Protocol):
    def call(self, fn: Callable[..., Any], *args: Any) -> Any: ...

    def evaluate(self, jaxpr: Jaxpr, consts: Sequence[Any], *args: Any) -> list[Any]: ...

    def for_shards(self) -> "Rewriting": ...

    def without_joins(self) -> "Rewriting": ...


def bind_unchanged(equation: JaxprEqn, *operands: Any, **changed: Any) -> Any:
    primitive = equation.primitive
    return primitive.bind(*operands, **primitive.get_bind_params(equation.params | changed))


def _rewritten(rewriter: Rewriting, param: Any) -> Any:
    """A parameter with every jaxpr in it rewritten."""
    if isinstance(param, ClosedJaxpr):
        body = partial(rewriter.evaluate, param.jaxpr, param.consts)
        closed = jax.make_jaxpr(body)(*param.in_avals)
        if len(closed.consts) > len(param.consts):  # from an inlined jit; not every call takes any
            return jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*param.in_avals)
        return closed
    if isinstance(param, Jaxpr):
        return _rewritten(rewriter, ClosedJaxpr(param, ())).jaxpr
    if isinstance(param, tuple) and any(isinstance(item, ClosedJaxpr) for item in param):
        return getattr(param, "_make", tuple)(_rewritten(rewriter, item) for item in param)
    return param


def _bind_call(rewriter: Rewriting, equation: JaxprEqn, *operands: Any, **changed: Any) -> Any:
    params = {name: _rewritten(rewriter, param) for name, param in equation.params.items()}
    return bind_unchanged(equation, *operands, **params | changed)


@dataclass(frozen=True)
class _PolicyOnDots:
    """A checkpoint's policy, which is asked about our contraction as if it were a dot."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> Any:
        if primitive is not contract_p:
            return self.policy(primitive, *avals, **params)
        lhs, rhs, out = params["labels"]

        def axes(kept: bool) -> tuple[tuple[int, ...], ...]:
            shared = [label for label in lhs if label in rhs and (label in out) == kept]
            return tuple(map(lhs.index, shared)), tuple(map(rhs.index, shared))

        return self.policy(
            primitives.dot_general_p,
            *avals[:2],
            dimension_numbers=(axes(kept=False), axes(kept=True)),
            precision=None,
            preferred_element_type=params["dtype"],
            out_sharding=None,
        )


def _bind_checkpoint(rewriter: Rewriting, equation: JaxprEqn, *operands: Any) -> Any:
    policy = equation.params["policy"]
    if policy is None:
        return _bind_call(rewriter, equation, *operands)
    # A policy may save any product, so none may vanish into a network.
    return _bind_call(rewriter.without_joins(), equation, *operands, policy=_PolicyOnDots(policy))


def _bind_shard_map(rewriter: Rewriting, equation: JaxprEqn, *operands: Any) -> Any:
    params = equation.params
    return jax.shard_map(
        lambda *shards: tuple(rewriter.for_shards().evaluate(params["jaxpr"], (), *shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)


def bind_custom_derivative(rewriter: Rewriting, equation: JaxprEqn, *operands: Any) -> Any:
    """The rules are rewritten too, whenever a derivative asks for them."""
    params = equation.primitive.get_bind_params(equation.params)
    params["subfuns"] = tuple(
        linear_util.wrap_init(partial(rewriter.call, fn.call_wrapped), debug_info=fn.debug_info)
        for fn in params["subfuns"]
    )
    return equation.primitive.bind(*operands, **params)


# Others, such as a Pallas kernel, hold jaxprs that are not XLA's to compile.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("jit", "closed_call", "scan", "while", "cond", "custom_linear_solve"), _bind_call
    ),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), bind_custom_derivative),
    primitives.remat_p.name: _bind_checkpoint,
    "shard_map": _bind_shard_map,
}
