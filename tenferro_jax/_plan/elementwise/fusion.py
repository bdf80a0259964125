"""Planning a fused elementwise program with broadcast, permuted and reduced tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.elementwise.loop import LoopBuilder, load
from tenferro_jax._plan.elementwise.map import map_steps
from tenferro_jax._plan.elementwise.reduce import THREADS, Reduce, reduce_steps
from tenferro_jax._plan.steps import Buffer, Plan, Step
from tenferro_jax._plan.target import Target
from tenferro_jax._scalar import Leaf, Program
from tenferro_jax._scalar.halves import in_single_precision, widened

Axes = tuple[int, ...]  # for each axis of a tensor, the axis of the box that it follows


class Output(NamedTuple):
    axes: Axes
    combine: str | None = None  # how to reduce the axes of the box that it lacks


@dataclass(frozen=True)
class Fusion:
    """A scalar program over a box."""

    shape: tuple[int, ...]
    program: Program
    inputs: tuple[Axes | int, ...]  # an operand's axes; or a number, for that axis's coordinate
    outputs: tuple[Output, ...]

    def shape_of(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def reduced_by(self, output: Output) -> Axes:
        return tuple(axis for axis in range(len(self.shape)) if axis not in output.axes)

    @cached_property
    def executed(self) -> Program:
        """With halves computed in float32. An output is cast to its dtype after any reduction."""
        return in_single_precision(self.program)

    @property
    def dtypes(self) -> list[np.dtype]:
        """Of the outputs."""
        return [self.program.nodes[node].dtype for node in self.program.outputs]

    @property
    def operand_axes(self) -> list[Axes]:
        return [axes for axes in self.inputs if isinstance(axes, tuple)]

    def per_input(self, per_operand: Sequence[Any]) -> list[Any]:
        """Spreads a list over the program's inputs, with None for the coordinates."""
        remaining = iter(per_operand)
        return [None if isinstance(axes, int) else next(remaining) for axes in self.inputs]

    def __repr__(self) -> str:
        reductions = "".join(f" {o.combine}{self.reduced_by(o)}" for o in self.outputs if o.combine)
        return f"{self.program}{reductions}"


@planned.latest(4096)
def plan_fusion(fusion: Fusion, target: Target) -> Plan:
    """One kernel for each set of reduced axes. Outputs that reduce nothing join the first."""
    results = tuple(f"result{position}" for position in range(len(fusion.outputs)))
    groups: dict[Axes, list[int]] = {}
    for position, output in enumerate(fusion.outputs):
        groups.setdefault(fusion.reduced_by(output), []).append(position)
    if len(groups) > 1 and (unreduced := groups.pop((), None)):
        next(iter(groups.values())).extend(unreduced)
    steps: list[Step] = []
    for reduced, group in groups.items():
        steps += _steps_that_fit(fusion, reduced, group, target)
    return Plan(tuple(steps), results=results)


def _steps_that_fit(
    fusion: Fusion, reduced: Axes, group: Sequence[int], target: Target
) -> tuple[Step, ...]:
    """More than one kernel only for so many reductions that their totals overfill shared memory."""
    steps = _steps(fusion, reduced, group, target)
    if not steps or not isinstance(kernel := steps[0].kernel, Reduce):
        return steps
    if target.blocks_per_sm(THREADS, kernel.shared_bytes, registers=1):
        return steps
    half = sum(bool(fusion.reduced_by(fusion.outputs[i])) for i in group) // 2  # these come first
    return (
        *_steps_that_fit(fusion, reduced, group[:half], target),
        *_steps_that_fit(fusion, reduced, group[half:], target),
    )


def _steps(fusion: Fusion, reduced: Axes, group: Sequence[int], target: Target) -> tuple[Step, ...]:
    builder = LoopBuilder(fusion.shape)
    dtypes = {node.value: node.dtype for node in fusion.program.nodes if node.op is Leaf.INPUT}
    operands: list[Buffer] = []
    inputs = []
    for position, axes in enumerate(fusion.inputs):
        if isinstance(axes, int):
            inputs.append(builder.coordinate(axes, dtypes[position]))
        else:
            shape = fusion.shape_of(axes)
            operands.append(Buffer(f"operand{len(operands)}", prod(shape), dtypes[position]))
            inputs.append(load(operands[-1], builder.offset_in(shape, axes)))

    values, result_dtypes = fusion.executed(*inputs), fusion.dtypes
    for position in group:
        output, value = fusion.outputs[position], values[position]
        shape = fusion.shape_of(output.axes)
        result = Buffer(f"result{position}", prod(shape), result_dtypes[position])
        combine = output.combine if fusion.reduced_by(output) else None
        value = widened(value) if combine else value.astype(result.dtype)
        builder.store(result, builder.offset_in(shape, output.axes), value, combine=combine)

    if not reduced:  # writing out of order costs more than reading out of order
        return map_steps(builder.build(operands, order=fusion.outputs[group[0]].axes))
    largest = max(fusion.operand_axes, key=lambda axes: prod(fusion.shape_of(axes)), default=())
    order = [*(axis for axis in range(len(fusion.shape)) if axis not in largest), *largest]
    innermost = next((axis for axis in reversed(order) if fusion.shape[axis] != 1), None)
    return reduce_steps(builder.build(operands, reduced, order), target, innermost in reduced)
