"""`explain`: the kernels that a function would launch on CUDA."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from tenferro_jax._ops.primitive import OPS
from tenferro_jax._ops.pytrees import trace_arrays
from tenferro_jax._ops.verdicts import Verdict, verdict_on
from tenferro_jax._plan.steps import short_type
from tenferro_jax._runtime.device import current_target

_XLAS_OWN = (primitives.dot_general_p, primitives.transpose_p)


@dataclass(frozen=True)
class KernelReport:
    op: str
    result: str  # the op's result type
    strategy: str
    bytes: int  # each operand read once, the result written once
    flops: int
    workspace: int  # bytes besides the op's operands and result


@dataclass(frozen=True)
class Decision:
    """What `accelerate` did with `count` equations that look alike."""

    op: str
    result: str
    rewritten: bool
    reason: str
    count: int


@dataclass(frozen=True)
class Explanation:
    arch: str
    kernels: tuple[KernelReport, ...]
    decisions: tuple[Decision, ...] = ()
    has_loops: bool = False  # some kernels run many times

    def __str__(self) -> str:
        return "\n".join([*self._decision_lines(), *self._kernel_lines()])

    def _decision_lines(self) -> list[str]:
        rows = [("accelerate", "op", "result", "count", "why")]
        rows += [
            ("rewritten" if d.rewritten else "left to XLA", d.op, d.result, str(d.count), d.reason)
            for d in self.decisions
        ]
        return [*_table(rows, "<<<><"), ""] if self.decisions else []

    def _kernel_lines(self) -> list[str]:
        rows = [("op", "result", "strategy", "bytes", "flops", "workspace")]
        rows += [
            (k.op, k.result, k.strategy, f"{k.bytes:,}", f"{k.flops:,}", f"{k.workspace:,}")
            for k in self.kernels
        ]
        count = len(self.kernels)
        summary = (
            f"{count} kernel{'s' * (count != 1)} for {self.arch}: "
            f"{sum(k.bytes for k in self.kernels):,} bytes, "
            f"{sum(k.flops for k in self.kernels):,} flops"
            f"{', counting the body of a loop once' * self.has_loops}"
        )
        return [*_table(rows, "<<<>>>"), summary] if count else [summary]


def _table(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{c:{side}{w}}" for c, side, w in zip(row, sides, widths, strict=True))
        yield "  ".join(cells).rstrip()


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the kernels of `fn(*args, **kwargs)` with their strategy, bytes, flops and workspace.

    It compiles nothing and needs no GPU; arrays may be `jax.ShapeDtypeStruct`s, and strings,
    integers and the like reach `fn` as they are. A kernel in a
    loop or a branch is listed once. If `fn` uses `accelerate`, it also lists what was rewritten,
    and what was left to XLA and why.
    """
    target = current_target()
    kernels = []
    args = jax.tree.map(lambda x: jnp.asarray(x) if type(x) in (float, complex) else x, args)
    jaxpr = trace_arrays(fn, args, kwargs)[0].jaxpr
    for equation in equations(jaxpr):
        if op := OPS.get(equation.primitive):
            plan = op.plan(target, *(x.aval for x in equation.invars), **equation.params)
            result = _result_types(equation)
            kernels += [
                KernelReport(
                    op.name,
                    s.produces or result,
                    s.kernel.strategy,
                    s.kernel.bytes,
                    s.kernel.flops,
                    plan.workspace(s),
                )
                for s in plan.steps
            ]
    decisions = (Decision(*alike, count) for alike, count in Counter(_decisions(jaxpr)).items())
    return Explanation(target.arch, tuple(kernels), tuple(decisions), _has_looped_kernels(jaxpr))


def _has_looped_kernels(jaxpr: Jaxpr) -> bool:
    return any(
        inner.primitive in OPS
        for loop in equations(jaxpr)
        if loop.primitive in (primitives.scan_p, primitives.while_p)
        for body in jaxprs_in_params(loop.params)
        for inner in equations(body)
    )


def _decisions(jaxpr: Jaxpr, outer: Verdict | None = None) -> Iterator[tuple[str, str, bool, str]]:
    for equation in jaxpr.eqns:
        verdict = verdict_on(equation) or outer
        if verdict and equation.primitive in (OPS if verdict.rewritten else _XLAS_OWN):
            yield (
                equation.primitive.name,
                _result_types(equation),
                verdict.rewritten,
                verdict.reason,
            )
        for inner in jaxprs_in_params(equation.params):
            yield from _decisions(inner, verdict)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _result_types(equation: JaxprEqn) -> str:
    avals: list[Any] = [variable.aval for variable in equation.outvars]
    types = [short_type(aval.dtype, aval.shape) for aval in avals]
    return " ".join(types) if len(types) <= 4 else f"{types[0]} and {len(types) - 1} more"
