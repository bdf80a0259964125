"""`explain`: the kernels that a function would launch on CUDA."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from tenferro_jax._accelerate.graph import DECOMPOSITIONS
from tenferro_jax._accelerate.verdicts import Verdict, verdict_on
from tenferro_jax._inspect.memory import LOOPS, VIEWS, peak_bytes
from tenferro_jax._ops.core import jaxprs
from tenferro_jax._ops.core.composite import expanded_equations
from tenferro_jax._ops.core.primitive import OPS
from tenferro_jax._ops.core.pytrees import trace_arrays
from tenferro_jax._plan.steps import short_type
from tenferro_jax._runtime.device import current_target

_XLAS_OWN = (primitives.dot_general_p, primitives.transpose_p, *DECOMPOSITIONS)
# For counting XLA's bytes, by the start of a primitive's name.
_SLICING = ("slice", "dynamic_slice", "gather", "get")
_COMBINING = ("scatter", "reduce", "select_and_scatter")  # their bodies take scalars
_NOT_XLAS = ("tenferro_", "ffi_call", "pallas_call", "platform_index")
_USERS = ("tenferro_kernel", "ffi_call")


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
    xla_ops: tuple[tuple[str, int], ...] = ()  # each primitive's part of `xla_bytes`, largest first
    peak_bytes: int = 0  # an estimate of the device memory in use at once, with the arguments

    @property
    def xla_bytes(self) -> int:
        """What the ops that stay XLA's read and write, one by one: its fusion will save some."""
        return sum(size for _, size in self.xla_ops)

    def __str__(self) -> str:
        *tables, summary = [*self._decision_lines(), *self._kernel_lines()]
        peak = f"; peak memory about {self.peak_bytes:,} bytes"
        return "\n".join([*tables, summary + self._xla_clause() + peak])

    def _xla_clause(self) -> str:
        if not self.xla_ops:
            return ""
        most = ", ".join(name for name, _ in self.xla_ops[:3])
        return f"; {self.xla_bytes:,} bytes stay in XLA's ops, before its fusion (most in {most})"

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

    It needs no GPU, and compiles only users' kernels. Arrays may be `jax.ShapeDtypeStruct`s, and
    strings, integers and the like reach `fn` as they are. It also counts the bytes that stay in
    XLA's ops, and estimates the peak memory. What is in a loop or a branch counts once. If `fn`
    uses `accelerate`, it also lists what was rewritten, and what was left to XLA and why.
    """
    if not callable(fn):
        raise TypeError(
            f"explain: fn must be a function, got {type(fn).__name__}. "
            "Write explain(f, x), not explain(f(x))."
        )
    target = current_target()
    kernels = []
    args = jax.tree.map(lambda x: jnp.asarray(x) if type(x) in (float, complex) else x, args)
    closed, arrays, _ = trace_arrays(fn, args, kwargs)
    if any(
        jaxprs.hijax_call(x) and not any(jaxprs.bodies(x)) for x in jaxprs.equations(closed.jaxpr)
    ):
        # Only its expansion shows what such a primitive does.
        closed = jax.jit(jaxpr_as_fun(closed)).trace(*arrays).lojax.jaxpr
    jaxpr = closed.jaxpr
    for equation in expanded_equations(jaxpr):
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
        elif equation.primitive.name in _USERS:
            kernels.append(_users_kernel(equation))
    decisions = (Decision(*alike, count) for alike, count in Counter(_decisions(jaxpr)).items())
    xla_ops = tuple(_xla_bytes(jaxpr).most_common())
    has_loops, peak = _has_looped_kernels(jaxpr), peak_bytes(jaxpr, target)
    return Explanation(target.arch, tuple(kernels), tuple(decisions), has_loops, xla_ops, peak)


def _users_kernel(equation: JaxprEqn) -> KernelReport:
    """Its flops are unknown."""
    result, traffic = _result_types(equation), jaxprs.traffic(equation)
    if (launch := equation.params.get("launch")) is None:
        return KernelReport(equation.params["target_name"], result, "FFI call", traffic, 0, 0)
    strategy = f"user's kernel (grid {_extents(launch.blocks)}, block {_extents(launch.block)})"
    return KernelReport(launch.program.name, result, strategy, traffic, 0, sum(launch.scratch))


def _extents(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents)).removesuffix("x1").removesuffix("x1")


def _xla_bytes(jaxpr: Jaxpr) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jaxprs.bodies_on_cuda(equation))
        if name.startswith((*VIEWS, *_NOT_XLAS)):
            continue
        if name.startswith(_SLICING):
            sizes[name] += 2 * sum(jaxprs.byte_count(x.aval) for x in equation.outvars)
        elif name.startswith(_COMBINING) or not inner:
            sizes[name] += jaxprs.traffic(equation)
        else:
            for body in inner:
                sizes.update(_xla_bytes(body))
    return +sizes


def _has_looped_kernels(jaxpr: Jaxpr) -> bool:
    return any(
        inner.primitive in OPS or inner.primitive.name in _USERS
        for loop in jaxprs.equations(jaxpr)
        if jaxprs.name_of(loop) in LOOPS
        for body in jaxprs.bodies(loop)
        for inner in expanded_equations(body)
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
        for inner in jaxprs.bodies_on_cuda(equation):
            yield from _decisions(inner, verdict)


def _result_types(equation: JaxprEqn) -> str:
    avals: list[Any] = [variable.aval for variable in equation.outvars]
    types = [short_type(aval.dtype, aval.shape) for aval in avals]
    return " ".join(types) if len(types) <= 4 else f"{types[0]} and {len(types) - 1} more"
