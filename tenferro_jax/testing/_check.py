"""`check_op`: a function against its reference, in the contexts that have caught our own faults."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._ops.core.pytrees import split_arrays
from tenferro_jax.cuda._kernel.agreement import Tolerance, default_rtol, is_inexact
from tenferro_jax.cuda._kernel.interpreter.mode import is_interpreting, unaligned_operands
from tenferro_jax.testing._cases import cases
from tenferro_jax.testing._contexts import GRAPH_OPTIONS, Jax, NumPy
from tenferro_jax.testing._derivatives import Derivatives, Flat

Judge = Callable[[Sequence[np.ndarray]], str | None]  # what is wrong with the results

_TRANSFORMS = "vmap", "jvp", "grad"
_KINDS = "eager", "jit", "donated", "slice", "unaligned", "stack", "scan", "carry", *_TRANSFORMS
# How JAX and `Kernel` say that a transform has no rule, besides NotImplementedError.
_NO_RULE = re.compile(
    "has no derivative|cannot be differentiated|do not support JVP|to a custom_vjp function"
    "|Reverse-mode differentiation does not work|Linearization failed"
)
_REFUSED_SLICE = re.compile(r"needs \d+-byte alignment, but XLA passed a slice")
_RUNS = 3  # of a program with graphs: XLA runs it plainly, then captures it, then replays it


class SkippedContext(UserWarning):
    """`check_op` could not try a transform, since the op does not define it."""


@dataclass
class Checked:
    """The contexts that `check_op` passed, and the kinds that it skipped, with the reasons."""

    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        skips = (f"\nskipped {kind}: {reason}" for kind, reason in self.skipped.items())
        return f"{len(self.passed)} contexts passed{''.join(skips)}"


def check_op(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    skip: Collection[str] = (),
) -> Checked:
    """Raises an AssertionError that names the first context in which `fn` differs from `reference`.

    Both are called with `args`, whose arrays are the operands; the rest is passed as it is. The
    reference may be written in JAX or in NumPy. A transform that `fn` does not define is skipped
    with a warning. `skip` names kinds of context to leave out, such as "vmap".
    """
    __tracebackhide__ = True
    _check_arguments(fn, reference, skip)
    checker = _Checker(fn, reference, args, Tolerance(rtol, atol), skip)
    checker.check_all()
    for kind, reason in checker.report.skipped.items():
        if kind not in skip and kind != "graphs":
            message = f"check_op skipped {kind}: {reason} Pass skip=[{kind!r}] if that is meant."
            warnings.warn(message, SkippedContext, stacklevel=2)
    return checker.report


def _check_arguments(fn: Any, reference: Any, skip: Any) -> None:
    for name, value in (("fn", fn), ("reference", reference)):
        if not callable(value):
            raise TypeError(
                f"check_op: {name} must be a function, got {type(value).__name__}. Write "
                "check_op(f, g, x), not check_op(f(x), g(x))."
            )
    if isinstance(skip, str) or not set(skip) <= set(_KINDS):
        raise ValueError(f"check_op: skip must be a list of some of {_KINDS}, got {skip!r}")
    if is_under_transform():
        raise TypeError("check_op runs programs, so call it outside jit and other transforms")


class _Checker:
    def __init__(
        self, fn: Any, reference: Any, args: Any, tolerance: Tolerance, skip: Collection[str]
    ) -> None:
        arrays, arguments = split_arrays(args)
        self._xs = [np.asarray(jnp.asarray(x)) for x in arrays]
        self._fn: Flat = lambda *xs: jax.tree.leaves(fn(*arguments.filled(xs)))
        self._given: Flat = lambda *xs: jax.tree.leaves(reference(*arguments.filled(xs)))
        self._tolerance, self._rtol = tolerance, default_rtol(self._xs)
        self.report = Checked(skipped=dict.fromkeys(skip, "it was asked for"))

        self._is_in_jax = False
        with suppress(Exception):  # any that is not JAX's will be raised again by the first call
            jax.eval_shape(self._given, *self._xs)
            self._is_in_jax = True
        self._graphs = {f", with graphs {name}": x for name, x in GRAPH_OPTIONS.items()}
        if jax.default_backend() != "gpu" or is_interpreting():
            self._graphs, self.report.skipped["graphs"] = {"": {}}, "the op is not run on a GPU"

    def _reference(self, *xs: Any) -> list[np.ndarray]:
        """It gets copies, which it may write to."""
        with jax.default_matmul_precision("highest"):
            return list(
                map(np.asarray, self._given(*map(jnp.array if self._is_in_jax else np.array, xs)))
            )

    def _rounded_reference(self, results: Sequence[Any], *xs: Any) -> list[np.ndarray]:
        """Rounded as the op's results are, since a loop may feed them back."""
        ys = self._reference(*xs)
        for j, (y, like) in enumerate(zip(ys, results, strict=False)):
            if is_inexact(like) and (like.dtype.kind == "c" or y.dtype.kind != "c"):
                with np.errstate(over="ignore"):
                    ys[j] = y.astype(like.dtype)
        return ys

    def _against(self, expected: Sequence[Any]) -> Judge:
        return partial(self._tolerance.fault, expected=expected, rtol=self._rtol)

    def check_all(self) -> None:
        __tracebackhide__ = True
        with self._context("jit", ""):
            results = jax.eval_shape(self._fn, *self._xs)
        if not results:
            raise TypeError("check_op: fn returns no arrays, so there is nothing to check")
        reference = partial(self._rounded_reference, results)
        self._check("eager", "", self._fn, self._xs, self._against(reference(*self._xs)))
        for kind, (text, body), operands in cases(self._xs, results):
            if kind not in self.report.skipped:
                judge = self._against(body(reference, NumPy(), *operands))
                self._check_jitted(kind, text, partial(body, self._fn, Jax()), operands, judge)
        derivatives = Derivatives(self._xs, results)
        for kind, directions in derivatives.directions.items():
            if derivatives.exist and kind not in self.report.skipped:
                operands = [*self._xs, *directions]
                judge = partial(self._derivative_fault, derivatives, kind, results, operands)
                self._check_jitted(kind, "", derivatives.of(self._fn, kind), operands, judge)

    def _derivative_fault(
        self, derivatives: Derivatives, kind: str, results: Any, operands: Any, actual: Any
    ) -> str | None:
        def reference(*xs: Any) -> list[Any]:
            return [jnp.astype(y, x.dtype) for y, x in zip(self._given(*xs), results, strict=True)]

        if self._is_in_jax:
            with jax.default_matmul_precision("highest"):
                expected = derivatives.of(reference, kind)(*map(jnp.asarray, operands))
            return self._against(expected)(actual)
        return derivatives.fault_by_differences(
            self._reference, kind, self._tolerance, self._rtol, actual
        )

    def _check_jitted(self, kind: str, text: str, fn: Flat, operands: Any, judge: Judge) -> None:
        __tracebackhide__ = True
        donated = range(len(operands) * (kind == "donated"))
        for suffix, options in self._graphs.items():
            program = jax.jit(fn, donate_argnums=donated, compiler_options=options)
            runs = _RUNS if options == GRAPH_OPTIONS["on"] else 1
            self._check(kind, (text + suffix).removeprefix(", "), program, operands, judge, runs)

    def _check(
        self, kind: str, text: str, fn: Flat, operands: Any, judge: Judge, runs: int = 1
    ) -> None:
        __tracebackhide__ = True
        if kind in self.report.skipped:
            return
        for _ in range(runs):
            arrays, actual = list(map(jnp.array, operands)), None
            with self._context(kind, text):
                actual = list(map(np.array, fn(*arrays)))
            if actual is None:
                return
            if fault := judge(actual) or _overwritten(arrays, operands):
                raise AssertionError(f"check_op failed in {_title(kind, text)}: {fault}")
        self.report.passed.append(_title(kind, text))

    @contextmanager
    def _context(self, kind: str, text: str) -> Iterator[None]:
        """An error is a failure, unless it says that the op does not do this."""
        __tracebackhide__ = True
        try:
            with unaligned_operands(kind == "unaligned"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Some donated buffers were not usable")
                yield
        except Exception as error:
            has_no_rule = isinstance(error, NotImplementedError) or _NO_RULE.search(str(error))
            if not ((kind in _TRANSFORMS and has_no_rule) or _REFUSED_SLICE.search(str(error))):
                raise AssertionError(
                    f"check_op failed in {_title(kind, text)}: {type(error).__name__}: {error}"
                ) from error
            self.report.skipped[kind] = str(error).partition("\n")[0].rstrip(".") + "."


def _title(kind: str, text: str) -> str:
    return f"the context {kind!r}" + f" ({text})" * bool(text)


def _overwritten(arrays: Sequence[jax.Array], operands: Sequence[np.ndarray]) -> str | None:
    for i, (array, given) in enumerate(zip(arrays, operands, strict=True)):
        if not array.is_deleted() and np.asarray(array).tobytes() != given.tobytes():
            return f"the caller's operand {i} has been overwritten"
    return None
