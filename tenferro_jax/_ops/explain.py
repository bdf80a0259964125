"""`explain`: the kernels that a function would launch on CUDA."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from tenferro_jax._ops.primitive import OPS
from tenferro_jax._plan.steps import short_type
from tenferro_jax._runtime.device import current_target


@dataclass(frozen=True)
class KernelReport:
    op: str
    result: str  # the op's result type
    strategy: str
    bytes: int  # each operand read once, the result written once
    flops: int
    workspace: int  # bytes besides the op's operands and result


@dataclass(frozen=True)
class Explanation:
    arch: str
    kernels: tuple[KernelReport, ...]

    def __str__(self) -> str:
        rows = [("op", "result", "strategy", "bytes", "flops", "workspace")]
        rows += [
            (k.op, k.result, k.strategy, f"{k.bytes:,}", f"{k.flops:,}", f"{k.workspace:,}")
            for k in self.kernels
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{c:{side}{w}}" for c, side, w in zip(row, "<<<>>>", widths, strict=True))
            for row in rows
        ]
        count = len(self.kernels)
        summary = (
            f"{count} kernel{'s' * (count != 1)} for {self.arch}: "
            f"{sum(k.bytes for k in self.kernels):,} bytes, "
            f"{sum(k.flops for k in self.kernels):,} flops"
        )
        return "\n".join([*lines, summary] if count else [summary])


def explain(fn: Callable[..., Any], *args: Any) -> Explanation:
    """Lists the kernels of `fn(*args)` with their strategy, bytes, flops and workspace.

    It compiles nothing and needs no GPU; `args` may be `jax.ShapeDtypeStruct`s. A kernel in a
    loop or a branch is listed once.
    """
    target = current_target()
    kernels = []
    for equation in equations(jax.make_jaxpr(fn)(*args).jaxpr):
        if op := OPS.get(equation.primitive):
            plan = op.plan(target, *(x.aval for x in equation.invars), **equation.params)
            types: list[Any] = [variable.aval for variable in equation.outvars]
            result = " ".join(short_type(aval.dtype, aval.shape) for aval in types)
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
    return Explanation(target.arch, tuple(kernels))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)
