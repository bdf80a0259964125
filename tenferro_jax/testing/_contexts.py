"""Where a function's operands come from and its results go, and the loops round it.

A context is written once, over a backend: `Jax` for the function, and `NumPy` for its reference.
`check_op` goes through a fixed list of them, and the fuzzer draws and nests them.
"""

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROWS = 3  # of a stack, a loop or a batch

GRAPH_OPTIONS: dict[str, dict[str, Any]] = {
    "on": {"xla_gpu_graph_min_graph_size": 1},
    "off": {"xla_gpu_enable_command_buffer": ""},
}

Shape = tuple[int, ...]


class Context(NamedTuple):
    text: str
    body: Callable[..., Sequence[Any]]  # (inner function, backend, *operands) -> results


class Jax:
    """The few array functions that contexts need. `NumPy` has the same."""

    xp: Any = jnp

    def row(self, stack: Any, row: Any) -> Any:
        return (
            stack[row] if isinstance(row, int) else lax.dynamic_index_in_dim(stack, row, 0, False)
        )

    def with_row(self, stack: Any, row: Any, values: Any) -> Any:
        """`values` may fill only the start of the row."""
        if values.size == stack[0].size and isinstance(row, int):
            return stack.at[row].set(values.reshape(stack.shape[1:]))
        corner = jnp.asarray(row, np.int32), np.int32(0)
        rows = lax.dynamic_update_slice(stack.reshape(ROWS, -1), values.reshape(1, -1), corner)
        return rows.reshape(stack.shape)

    def scan(self, step: Callable[..., Any], carry: Any, rows: Any) -> Any:
        return lax.scan(step, carry, rows, length=ROWS)

    def loop(self, step: Callable[..., Any], carry: Any) -> Any:
        return lax.fori_loop(0, ROWS, step, carry)

    def vmap(self, fn: Callable[..., Any], axes: Sequence[int | None], xs: Sequence[Any]) -> Any:
        return jax.vmap(fn, axes)(*xs)


class NumPy:
    """`xp` may be a module like NumPy whose arrays cannot be assigned to, such as autograd's."""

    def __init__(self, xp: Any = np) -> None:
        self.xp = xp

    def row(self, stack: Any, row: Any) -> Any:
        return stack[int(row)]

    def with_row(self, stack: Any, row: Any, values: Any) -> Any:
        flat, start = self.xp.ravel(stack), int(row) * stack.size // ROWS
        parts = flat[:start], self.xp.ravel(values), flat[start + self.xp.size(values) :]
        return self.xp.concatenate(parts).reshape(stack.shape)

    def scan(self, step: Callable[..., Any], carry: Any, rows: dict[int, Any]) -> Any:
        outputs = []
        for row in range(ROWS):
            carry, output = step(carry, {i: stack[row] for i, stack in rows.items()})
            outputs.append(output)
        return carry, tuple(map(self.xp.stack, zip(*outputs, strict=True)))

    def loop(self, step: Callable[..., Any], carry: Any) -> Any:
        for row in range(ROWS):
            carry = step(row, carry)
        return carry

    def vmap(self, fn: Callable[..., Any], axes: Sequence[int | None], xs: Sequence[Any]) -> Any:
        def step(_: None, rows: dict[int, Any]) -> Any:
            return None, fn(*(rows.get(i, x) for i, x in enumerate(xs)))

        stacks = {i: self.xp.moveaxis(xs[i], a, 0) for i, a in enumerate(axes) if a is not None}
        return self.scan(step, None, stacks)[1]


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def without(items: Sequence[Any], position: int) -> list[Any]:
    return [*items[:position], *items[position + 1 :]]


def start_of(backend: Any, x: Any, shape: Shape) -> Any:
    return backend.xp.ravel(x)[: prod(shape)].reshape(shape)


def _row_name(row: int | None) -> str:
    return "a traced row" if row is None else f"row {row}"


def from_a_stack(i: int, row: int | None) -> Context:
    """Operand `i` is a stack. Without a `row`, one more operand gives it."""

    def body(fn: Any, backend: Any, *xs: Any) -> Any:
        operands, index = (xs[:-1], xs[-1]) if row is None else (xs, row)
        return fn(*replaced(operands, i, backend.row(xs[i], index)))

    return Context(f"operand {i} is {_row_name(row)} of a stack", body)


def unaligned(i: int, offset: int, shape: Shape) -> Context:
    """Operand `i` is flat, and longer by `offset`."""
    return Context(
        f"operand {i} starts at element {offset} of a buffer",
        lambda fn, _, *xs: fn(*replaced(xs, i, xs[i][offset:].reshape(shape))),
    )


def into_a_stack(j: int, row: int | None) -> Context:
    """One more operand is a stack for result `j`. Without a `row`, yet another gives it."""

    def body(fn: Any, backend: Any, *xs: Any) -> Any:
        *operands, stack, index = xs if row is None else (*xs, row)
        ys = fn(*operands)
        return replaced(ys, j, backend.with_row(stack, index, ys[j]))

    return Context(f"result {j} goes to {_row_name(row)} of a stack", body)


def within_a_stack(i: int, j: int, shape: Shape, rows: tuple[int, int] | None) -> Context:
    """`s.at[written].set(f(s[read]))`, for the two `rows`, or else for each row in turn.

    Operand `i` is a stack, whose rows have room for the operand, of `shape`, and for result `j`.
    """

    def body(fn: Any, backend: Any, *xs: Any) -> Any:
        def update(stack: Any, read: Any, written: Any) -> Any:
            ys = fn(*replaced(xs, i, start_of(backend, backend.row(stack, read), shape)))
            return replaced(ys, j, backend.with_row(stack, written, ys[j]))

        if rows:
            return update(xs[i], *rows)
        return [backend.loop(lambda row, stack: update(stack, row, row)[j], xs[i])]

    where = f"rows {rows[0]} and {rows[1]}" if rows else "each row in a loop"
    return Context(f"operand {i} and result {j} are {where} of one stack", body)


def scanned(inputs: Collection[int], carried: tuple[int, int] | None) -> Context:
    """The `inputs` are stacks. `carried` names an operand, and the result that becomes it."""

    def body(fn: Any, backend: Any, *xs: Any) -> Any:
        def step(carry: dict[int, Any], rows: dict[int, Any]) -> Any:
            ys = fn(*((carry | rows).get(i, x) for i, x in enumerate(xs)))
            if carried is None:
                return {}, ys
            i, j = carried
            return {i: ys[j].reshape(xs[i].shape)}, tuple(without(ys, j))

        first = {} if carried is None else {carried[0]: xs[carried[0]]}
        last, stacks = backend.scan(step, first, {i: xs[i] for i in inputs})
        return [*last.values(), *stacks]

    carry = f", carrying result {carried[1]} to operand {carried[0]}" if carried else ""
    return Context(f"scan over operands {sorted(inputs)}{carry}", body)


def mapped(axes: Sequence[int | None]) -> Context:
    return Context(f"vmap with in_axes={axes}", lambda fn, backend, *xs: backend.vmap(fn, axes, xs))
