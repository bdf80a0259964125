"""Drawing the contexts of `check_op` round a call, and some that only the fuzzer has.

Each function makes a larger call from a smaller one, or returns None if it does not apply.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tenferro_jax as tj
from fuzz.call import Call, Draw, Operand, index
from tenferro_jax.testing import _contexts as contexts
from tenferro_jax.testing._contexts import ROWS, Context, Jax, NumPy, replaced, start_of, without

_JAX, _NUMPY = Jax(), NumPy(anp)


def _around(call: Call, context: Context, operands: Sequence[Operand]) -> Call:
    return replace(
        call,
        text=f"{call.text}\n{context.text}",
        operands=tuple(operands),
        run=lambda *xs: tuple(context.body(call.run, _JAX, *xs)),
        reference=lambda *xs: tuple(context.body(call.reference, _NUMPY, *xs)),
    )


def _stacked(operand: Operand) -> Operand:
    return operand._replace(shape=(ROWS, *operand.shape))


def _any_operand(draw: Draw, call: Call) -> int:
    """Mostly one of the larger ones."""
    weights = np.array([x.size + 1 for x in call.operands]) ** 0.3
    return int(draw.rng.choice(len(weights), p=weights / weights.sum()))


def _feedback(draw: Draw, call: Call, exact_fit: bool = False) -> tuple[int, int] | None:
    """An operand that can be any value, and a result of its dtype."""
    pairs = [
        (i, j)
        for i, x in enumerate(call.operands)
        for j, y in enumerate(call.results)
        if x.bounds is None and x.dtype == y.dtype and min(x.size, y.size) > 1
        if not exact_fit or (x.size == y.size and not x.is_generic)
    ]
    return draw.choice(pairs) if pairs else None


def from_a_stack(draw: Draw, call: Call) -> Call:
    i, row = _any_operand(draw, call), draw.integer(0, ROWS - 1)
    operands = replaced(call.operands, i, _stacked(call.operands[i]))
    traced = [index((), 0, ROWS - 1)] * draw.chance(0.3)
    return _around(call, contexts.from_a_stack(i, None if traced else row), operands + traced)


def unaligned(draw: Draw, call: Call) -> Call:
    i, offset = _any_operand(draw, call), draw.choice([1, 1, 3, 8])
    x = call.operands[i]
    operands = replaced(call.operands, i, x._replace(shape=(x.size + offset,)))
    return _around(call, contexts.unaligned(i, offset, x.shape), operands)


def temporary(draw: Draw, call: Call) -> Call | None:
    """XLA may update in place what nothing else reads."""
    i = _any_operand(draw, call)
    if call.operands[i].bounds or not call.operands[i].is_inexact:
        return None
    text = f"operand {i} is doubled first"
    return _around(
        call, Context(text, lambda fn, _, *xs: fn(*replaced(xs, i, 2 * xs[i]))), call.operands
    )


def in_two_roles(draw: Draw, call: Call) -> Call | None:
    i = _any_operand(draw, call)
    x = call.operands[i]
    others = [
        j for j, y in enumerate(call.operands) if j != i and y[1:] == x[1:] and y.size <= x.size
    ]
    if not others:
        return None
    j = max(others, key=lambda j: (call.operands[j].size, draw.rng.random()))

    def body(fn: Any, backend: Any, *xs: Any) -> Any:
        return fn(*xs[:j], start_of(backend, xs[i - (i > j)], call.operands[j].shape), *xs[j:])

    return _around(
        call, Context(f"operand {j} is the start of operand {i}", body), without(call.operands, j)
    )


def into_a_stack(draw: Draw, call: Call) -> Call:
    j, row = draw.integer(0, len(call.results) - 1), draw.integer(0, ROWS - 1)
    traced = [index((), 0, ROWS - 1)] * draw.chance(0.2)
    operands = [*call.operands, _stacked(call.results[j]), *traced]
    return _around(call, contexts.into_a_stack(j, None if traced else row), operands)


def within_a_stack(draw: Draw, call: Call) -> Call | None:
    """`s.at[r].set(f(s[r]))`, once or for each row in turn."""
    if not (pair := _feedback(draw, call)):
        return None
    i, j = pair
    x, y = call.operands[i], call.results[j]
    read = draw.integer(0, ROWS - 1)
    written, sweeps = draw.choice([read, read, (read + 1) % ROWS]), draw.chance(0.4)
    context = contexts.within_a_stack(i, j, x.shape, None if sweeps else (read, written))
    stack = _stacked(x if x.size >= y.size else x._replace(shape=y.shape))
    return _around(call, context, replaced(call.operands, i, stack))


def scanned(draw: Draw, call: Call) -> Call:
    carried = _feedback(draw, call, exact_fit=True) if draw.chance(0.6) else None
    inputs = {_any_operand(draw, call), _any_operand(draw, call)} - {carried and carried[0]}
    operands = [_stacked(x) if i in inputs else x for i, x in enumerate(call.operands)]
    return _around(call, contexts.scanned(inputs, carried), operands)


def mapped(draw: Draw, call: Call) -> Call:
    chosen = {_any_operand(draw, call), _any_operand(draw, call)}
    axes = [
        draw.choice([0, 0, len(x.shape)]) if i in chosen else None
        for i, x in enumerate(call.operands)
    ]
    operands = [
        x if axis is None else x._replace(shape=(*x.shape[:axis], ROWS, *x.shape[axis:]))
        for x, axis in zip(call.operands, axes, strict=True)
    ]
    return _around(call, contexts.mapped(axes), operands)


def gradient(draw: Draw, call: Call) -> Call | None:
    """A result and its cotangent's pullback to one operand."""
    i, j = _any_operand(draw, call), draw.integer(0, len(call.results) - 1)
    if not (call.differentiable and call.operands[i].is_inexact and call.results[j].is_inexact):
        return None
    checkpointed = draw.chance(0.2)

    def body(fn: Any, backend: Any, *xs: Any) -> Any:
        def of_one(x: Any) -> Any:
            return fn(*replaced(xs[:-1], i, x))[j]

        if backend is _NUMPY:
            pullback, value = autograd.make_vjp(of_one)(xs[i])
            pulled = pullback(xs[-1])
            return pulled if np.iscomplexobj(xs[i]) else pulled.real, value
        value, pullback = jax.vjp(jax.checkpoint(of_one) if checkpointed else of_one, xs[i])
        return *pullback(xs[-1]), value

    text = f"vjp of result {j} for operand {i} {checkpointed=}"
    return replace(
        _around(call, Context(text, body), [*call.operands, call.results[j]]), differentiable=False
    )


def in_a_branch(draw: Draw, call: Call) -> Call:
    def body(fn: Any, backend: Any, *xs: Any) -> Any:
        *operands, zero = xs
        if backend is _NUMPY:
            return fn(*operands)
        zeros = tuple(jnp.zeros(y.shape, y.dtype) for y in call.results)
        return lax.cond(zero == 0, fn, lambda *_: zeros, *operands)

    return _around(call, Context("cond", body), [*call.operands, index((), 0, 0)])


def accelerated(draw: Draw, call: Call) -> Call:
    return replace(call, text=f"{call.text}\naccelerate", run=tj.accelerate(call.run))


def chained(draw: Draw, first: Call, second: Call) -> Call | None:
    """An operand of `second` is the start of a result of `first`, or that result repeated."""
    pairs = [
        (i, j)
        for i, x in enumerate(second.operands)
        for j, y in enumerate(first.results)
        if x.bounds is None and x.dtype == y.dtype and min(x.size, y.size) > 1 and not x.is_generic
    ]
    if not pairs:
        return None
    (i, j), count = draw.choice(pairs), len(first.operands)
    x, y = second.operands[i], first.results[j]

    def join(f: Any, g: Any, backend: Any) -> Callable[..., tuple[Any, ...]]:
        def both(*xs: Any) -> tuple[Any, ...]:
            ys, rest = f(*xs[:count]), xs[count:]
            repeated = backend.xp.tile(backend.xp.ravel(ys[j]), -(-x.size // y.size))
            return *g(*rest[:i], start_of(backend, repeated, x.shape), *rest[i:]), *without(ys, j)

        return both

    return Call(
        f"{first.text}\nresult {j} feeds operand {i} of ({second.text})",
        (*first.operands, *without(second.operands, i)),
        join(first.run, second.run, _JAX),
        join(first.reference, second.reference, _NUMPY),
        first.differentiable and second.differentiable,
    )


# One that is listed twice is drawn twice as often.
CONTEXTS: tuple[Callable[[Draw, Call], Call | None], ...] = (
    *[from_a_stack, within_a_stack, scanned, gradient] * 3,
    *[into_a_stack, unaligned, in_two_roles, mapped] * 2,
    temporary,
    in_a_branch,
    accelerated,
)
