"""Many small contractions in one launch, and the tables that describe them to small_steps.cuh."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.contraction.direct import PACKED_AXIS, packed_axis
from tenferro_jax._plan.network.divisions import MOST_AXES, StepDivision, larger_factor
from tenferro_jax._plan.network.occupancy import Occupancy
from tenferro_jax._plan.problem import LHS, RHS, Axis, Contraction, Role
from tenferro_jax._plan.tables import address

BUFFERS = 480  # their addresses fit 4 KiB of kernel parameters
ARENA = BUFFERS - 2  # a position among them; the counters come last

_STEP = struct.Struct("<4Q20I")  # SmallStep


class Place(NamedTuple):
    buffer: int  # a position in the launch's list
    offset: int = 0  # bytes
    writer: int | None = None  # the step of the same launch that must finish first


class SmallStep(NamedTuple):
    """out = lhs . rhs + addend"""

    division: StepDivision
    lhs: Place
    rhs: Place
    addend: Place | None
    out: Place


@dataclass(frozen=True)
class SmallSteps:
    steps: tuple[SmallStep, ...]  # each after those that it waits for
    depth: int  # steps in the longest chain
    occupancy: Occupancy

    @property
    def divisions(self) -> list[StepDivision]:
        return [step.division for step in self.steps]

    @property
    def strategy(self) -> str:
        tiled = sum(division.in_warp_tiles for division in self.divisions)
        on_tensor_cores = f", {tiled} on tensor cores" * (tiled > 0)
        return f"{len(self.steps)} small contractions, {self.depth} deep{on_tensor_cores}"

    @property
    def bytes(self) -> int:
        return sum(division.problem.bytes for division in self.divisions)

    @property
    def flops(self) -> int:
        return sum(division.problem.flops for division in self.divisions)

    def tables(self) -> dict[str, np.ndarray]:
        rows, entries, first_block = [], [], 0
        axes: list[Axis] = []
        for number, step in enumerate(self.steps):
            rows.append(_row(self.steps, step, first_block))
            entries.append((number, len(axes)))
            axes += step.division.axes
            first_block += step.division.blocks
        padding = bytes(MOST_AXES * PACKED_AXIS.size)  # a block loads axes before it knows how many
        blocks = np.repeat(np.array(entries, np.uint16), [x.blocks for x in self.divisions], 0)
        return {
            "steps": np.frombuffer(b"".join(rows), np.uint64),
            "axes": np.frombuffer(b"".join(map(packed_axis, axes)) + padding, np.uint64),
            "blocks": blocks.view(np.uint32),
        }


def _row(steps: Sequence[SmallStep], step: SmallStep, first_block: int) -> bytes:
    division, problem = step.division, step.division.problem
    factors = (step.rhs, step.lhs) if division.is_swapped else (step.lhs, step.rhs)
    inputs = *factors, step.addend or Place(0)
    flags = (  # SmallStep::Flag
        *(dtype.kind == "c" for dtype in problem.arithmetic.dtypes),
        step.addend is not None,
        _sums_along_memory(problem),
        division.in_warp_tiles,
    )
    return _STEP.pack(
        *(int(address(place.buffer, place.offset)) for place in (*inputs, step.out)),
        *(problem.tensor_bytes[t] * (inputs[t].writer is None) for t in (LHS, RHS)),
        *(place.writer or 0 for place in inputs),
        *(0 if place.writer is None else steps[place.writer].division.blocks for place in inputs),
        first_block,
        division.outputs,
        division.split_k,
        division.rounds,
        *problem.sides[Role.M :],
        *(len(problem.axes_in(role)) for role in (Role.M, Role.N)),
        len(problem.axes) - len(problem.axes_in(Role.K)),
        len(problem.axes),
        sum(flag << bit for bit, flag in enumerate(flags)),
    )


def _sums_along_memory(problem: Contraction) -> bool:
    """Whether threads that share a sum read closer together than those that do not."""
    summed = [problem.axes[i] for i in problem.axes_in(Role.K)]
    return any(axis.strides[larger_factor(problem)] == 1 for axis in summed)
