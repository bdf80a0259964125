"""Many small contractions in one launch, and the tables that describe them to small_steps.cuh."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.direct import THREADS, is_small, packed_axis
from tenferro_jax._plan.problem import LHS, OUT, RHS, Axis, Contraction, Role
from tenferro_jax._plan.target import Target
from tenferro_jax._plan.tiles import ceil_div, memory_order

BUFFERS = 480  # their addresses fit 4 KiB of kernel parameters
ARENA = BUFFERS - 2  # a position among them; the counters come last

_MOST_TERMS = 4096  # their offsets are kept in shared memory
_FEW_TERMS = 4

_STEP = struct.Struct("<4Q16I")  # SmallStep
_LHS_COMPLEX, _RHS_COMPLEX, _OUT_COMPLEX, _ADDS = 1, 2, 4, 8


class Place(NamedTuple):
    buffer: int  # a position in the launch's list
    offset: int = 0  # bytes
    writer: int | None = None  # the step of the same launch that must finish first


class SmallStep(NamedTuple):
    """out = lhs . rhs + addend"""

    problem: Contraction
    lanes: int  # threads that share the sum of one element
    lhs: Place
    rhs: Place
    addend: Place | None
    out: Place

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.elements(OUT) * self.lanes, THREADS)


@dataclass(frozen=True)
class SmallSteps:
    steps: tuple[SmallStep, ...]  # each after those that it waits for
    depth: int  # steps in the longest chain

    @property
    def strategy(self) -> str:
        return f"{len(self.steps)} small contractions, {self.depth} deep"

    @property
    def bytes(self) -> int:
        return sum(step.problem.bytes for step in self.steps)

    @property
    def flops(self) -> int:
        return sum(step.problem.flops for step in self.steps)

    def tables(self) -> dict[str, np.ndarray]:
        rows, first_block = [], 0
        axes: list[bytes] = []
        for step in self.steps:
            step = _complex_side_first(step)
            rows.append(_row(self.steps, step, first_block, first_axis=len(axes)))
            axes += map(packed_axis, _walked_axes(step.problem))
            first_block += step.blocks
        numbers = np.arange(len(self.steps), dtype=np.uint16)
        return {
            "steps": np.frombuffer(b"".join(rows), np.uint64),
            "axes": np.frombuffer(b"".join(axes) or bytes(8), np.uint64),
            "step of block": np.repeat(numbers, [step.blocks for step in self.steps]),
        }


def _row(steps: Sequence[SmallStep], step: SmallStep, first_block: int, first_axis: int) -> bytes:
    problem = step.problem
    inputs = step.lhs, step.rhs, step.addend or Place(0)
    flags = zip((_LHS_COMPLEX, _RHS_COMPLEX, _OUT_COMPLEX), problem.arithmetic.dtypes, strict=True)
    return _STEP.pack(
        *(place.buffer << 48 | place.offset for place in (*inputs, step.out)),
        *(problem.tensor_bytes[t] * (inputs[t].writer is None) for t in (LHS, RHS)),
        *(place.writer or 0 for place in inputs),
        *(0 if place.writer is None else steps[place.writer].blocks for place in inputs),
        first_block,
        problem.elements(OUT),
        problem.extents[Role.DEPTH],
        step.lanes,
        first_axis,
        len(problem.axes) - len(problem.axes_in(Role.DEPTH)),
        len(problem.axes),
        sum(flag for flag, dtype in flags if dtype.kind == "c") + _ADDS * bool(step.addend),
    )


def shared_real_dtype(problem: Contraction) -> np.dtype | None:
    """The real type of all three tensors; None if the step needs a launch of its own."""
    real, *others = (dtype.type().real.dtype for dtype in problem.arithmetic.dtypes)
    fits = (
        is_small(problem)
        and problem.extents[Role.DEPTH] <= _MOST_TERMS
        and problem.elements(OUT) == problem.sizes[OUT]
        and max(problem.tensor_bytes) < 1 << 31
    )
    return real if fits and others == [real, real] else None


def lanes_for(problem: Contraction, target: Target) -> int:
    """At most a block for each multiprocessor, so that the next steps are resident and waiting."""
    outputs, terms = problem.elements(OUT), problem.extents[Role.DEPTH]
    most = min(THREADS, target.multiprocessors * THREADS // outputs)
    lanes = 1
    while 2 * lanes <= most and _FEW_TERMS * lanes < terms:
        lanes *= 2
    return lanes


def _complex_side_first(step: SmallStep) -> SmallStep:
    lhs, rhs = step.problem.arithmetic.parts
    if lhs >= rhs:
        return step
    return step._replace(problem=step.problem.swapped(), lhs=step.rhs, rhs=step.lhs)


def _walked_axes(problem: Contraction) -> list[Axis]:
    """The result's axes, then the summed ones; neighbouring threads read neighbouring elements."""
    larger = LHS if problem.tensor_bytes[LHS] >= problem.tensor_bytes[RHS] else RHS
    kept = problem.axes_in(Role.BATCH, Role.ROW, Role.COLUMN)
    summed = memory_order(problem.axes, larger, problem.axes_in(Role.DEPTH))
    return [problem.axes[i] for i in (*kept, *summed)]
