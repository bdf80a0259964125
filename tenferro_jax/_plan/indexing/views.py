"""Strided views of flat buffers, and the plans that copy through them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tenferro_jax._plan.elementwise.loop import INT32, INT64, LoopBuilder, load
from tenferro_jax._plan.elementwise.map import map_steps
from tenferro_jax._plan.grouped.moves import BlockCopy, Moves, plan_moves
from tenferro_jax._plan.shapes import check_ordered, dense_strides
from tenferro_jax._plan.steps import Buffer, Plan, Step
from tenferro_jax._plan.tables import starts_of
from tenferro_jax._scalar import Expr, table

Padding = tuple[tuple[int, int, int], ...]  # low, high and interior, for each axis

_OPERANDS_PER_KERNEL = 8  # of a concatenation, each of whose points tests them all
_MOST_KERNELS = 4  # past which one table-driven copy, which compiles nothing new, takes over


@dataclass(frozen=True, init=False)
class View:
    """The element at `index` is `buffer[offset + sum(index * strides)]`, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def __init__(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> None:
        check_ordered("View", "shape", shape)
        check_ordered("View", "strides", strides)
        try:
            object.__setattr__(self, "shape", tuple(map(operator.index, shape)))
            object.__setattr__(self, "strides", tuple(map(operator.index, strides)))
            object.__setattr__(self, "offset", operator.index(offset))
        except TypeError:
            raise TypeError(
                "View: shape and strides must be sequences of static integers, and offset an "
                f"integer; got {shape!r}, {strides!r} and {offset!r}"
            ) from None
        if len(self.shape) != len(self.strides) or min(self.shape, default=0) < 0:
            raise ValueError(
                "View: shape must hold a non-negative extent for each stride, "
                f"got shape {self.shape} and strides {self.strides}"
            )


def dense_view(shape: Sequence[int]) -> View:
    return View(shape, dense_strides(shape))


def reach(view: View) -> tuple[int, int]:
    """The first and last offsets that a view which is not empty touches."""
    moves = [(extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True)]
    back, forward = sum(min(m, 0) for m in moves), sum(max(m, 0) for m in moves)
    return view.offset + back, view.offset + forward


def may_overlap(view: View) -> bool:
    """Whether two indices meet. Exact, unless the strides interleave too intricately to tell."""
    if 0 in view.shape:
        return False
    axes = sorted(
        ((abs(s), e) for e, s in zip(view.shape, view.strides, strict=True) if e > 1), reverse=True
    )
    for position, (stride, extent) in enumerate(axes):
        inner = axes[position + 1 :]
        if stride > sum(s * (e - 1) for s, e in inner):
            continue
        # NumPy solves this from the addresses alone, so the arrays need no memory behind them.
        strides, shape = zip((stride, extent), *inner, strict=True)
        elements = as_strided(np.empty(1, np.uint8), shape, strides)
        try:
            if np.shares_memory(elements[:1], elements[1:], max_work=10**6):  # type: ignore[arg-type]
                return True
        except np.exceptions.TooHardError:
            return True
    return False


def _offset(builder: LoopBuilder, view: View) -> Expr:
    return builder.offset(view.strides, view.offset)


def plan_copy(
    source: Buffer, source_view: View, result: Buffer, result_view: View, into: str | None
) -> Plan:
    """Copies one view to another, in the memory of `into` if there is one."""
    builder = LoopBuilder(result_view.shape)
    builder.store(
        result, _offset(builder, result_view), load(source, _offset(builder, source_view))
    )
    order = sorted(range(len(result_view.shape)), key=lambda axis: -abs(result_view.strides[axis]))
    steps = map_steps(builder.build([source], order=order), into)
    return Plan(steps, results=(into if into and not steps else result.name,))


def plan_view(source: Buffer, view: View) -> Plan:
    dense = dense_view(view.shape)
    same = (
        e == 1 or s == d for e, s, d in zip(view.shape, view.strides, dense.strides, strict=True)
    )
    if all(same) and prod(view.shape) == source.size:
        return Plan(results=(source.name,))
    return plan_copy(source, view, Buffer("result", prod(view.shape), source.dtype), dense, None)


def _narrowest(*bounds: int) -> np.dtype:
    return INT32 if sum(map(abs, bounds)) < 1 << 31 else INT64


def plan_pad(
    source: Buffer, shape: Sequence[int], padding: Padding, result_shape: Sequence[int]
) -> Plan:
    builder = LoopBuilder(result_shape)
    fill = Buffer("fill", 1, source.dtype)
    value = load(fill, builder.offset([0] * len(shape)))
    if source.size:
        # Axes with no interior padding stay linear, so that they can merge.
        strides = dense_strides(shape)
        linear = [
            0 if interior else stride
            for stride, (_, _, interior) in zip(strides, padding, strict=True)
        ]
        offset = builder.offset(
            linear, -sum(s * low for s, (low, _, _) in zip(linear, padding, strict=True))
        )
        inside = []
        for axis, (low, high, interior) in enumerate(padding):
            step = interior + 1
            at = builder.coordinate(axis, _narrowest(low, high, step, result_shape[axis])) - low
            inside += [at >= 0] * (low > 0) + [at <= (shape[axis] - 1) * step] * (high > 0)
            if interior:
                inside.append(table.eq(at % step, 0))
                offset += (at / step).astype(INT64) * strides[axis]
        value = load(source, offset, reduce(operator.and_, inside) if inside else None, value)
    result = Buffer("result", prod(result_shape), source.dtype)
    builder.store(result, builder.offset(dense_strides(result_shape)), value)
    return Plan(map_steps(builder.build([source, fill])))


def _concatenate_by_table(rows: int, widths: np.ndarray, dtype: np.dtype) -> Plan:
    row, operands = int(widths.sum()), np.arange(len(widths))
    axes = (rows, widths, row), (widths, 1, 1)
    moves = Moves.of(axes, (0, starts_of(widths)), (operands, 0))
    return plan_moves(BlockCopy(moves, (tuple((rows * widths).tolist()), (rows * row,)), dtype))


def plan_concatenate(shapes: Sequence[Sequence[int]], dtype: np.dtype, axis: int) -> Plan:
    """Unless the operands are many, each kernel writes the stretch that a few of them fill."""
    outer, inner = prod(shapes[0][:axis]), prod(shapes[0][axis + 1 :])
    pieces = [(f"operand{i}", shape[axis] * inner) for i, shape in enumerate(shapes) if shape[axis]]
    row = sum(width for _, width in pieces)
    if len(pieces) == 1:
        return Plan(results=(pieces[0][0],))
    if len(pieces) > _MOST_KERNELS * _OPERANDS_PER_KERNEL:
        return _concatenate_by_table(outer, np.array([x[axis] * inner for x in shapes]), dtype)
    result, done = Buffer("result", outer * row, dtype), 0
    steps: list[Step] = []
    for first in range(0, len(pieces), _OPERANDS_PER_KERNEL):
        group = pieces[first : first + _OPERANDS_PER_KERNEL]
        builder = LoopBuilder((outer, sum(width for _, width in group)))
        column = builder.coordinate(1, _narrowest(row))
        operands, value, start = [], None, 0
        for name, width in group:
            operands.append(Buffer(name, outer * width, dtype))
            mine = (column >= start) & (column < start + width)
            value = load(operands[-1], builder.offset((width, 1), -start), mine, value)
            start += width
        assert value is not None
        builder.store(result, builder.offset((row, 1), done), value)
        steps += map_steps(builder.build(operands), "result" if first else None)
        done += start
    return Plan(tuple(steps))
