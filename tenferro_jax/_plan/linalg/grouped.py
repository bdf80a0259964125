"""Many matrices on our own kernels, in a few launches that read their sizes from tables.

A QR is Householder's. An SVD rotates the columns of that QR's R^H until they are orthogonal, which
takes far fewer sweeps than on the matrix itself, and a second QR makes them orthonormal. eigh goes
the same way, but ends with more rotations where the SVD has its second QR.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.linalg.library import flop_seconds
from tenferro_jax._plan.linalg.problem import Kind, Stack
from tenferro_jax._plan.linalg.workspace import PANEL, Padded, task_table
from tenferro_jax._plan.steps import Buffer, Plan, Step
from tenferro_jax._plan.tables import padded_list, table_constant
from tenferro_jax._plan.target import KIB, RESERVED_SHARED_BYTES, Target

MOST_STACKS = 1020  # so that they and their factors fit one list of buffers

_MOST_ELEMENTS = 2**31  # for one matrix, whose regions have 32-bit offsets
# Padding makes tiny matrices much larger. Past both of these the library takes them.
_FREE_WORKSPACE_BYTES = 256 * KIB * KIB
_MOST_GROWTH = 16


class Stage(Enum):
    """A kernel's function in `_kernels/linalg`, its header, and what `explain` calls it."""

    MEASURE = "measure_matrices", "load", "scale"
    LOAD = "load_matrices", "load", "load"
    FACTOR = "householder_qr", "householder", "Householder QR"
    ROTATE = "block_jacobi", "jacobi", "block Jacobi"
    SORT = "sort_columns", "between_passes", "sort"
    APPLY_Q = "apply_q", "householder", "apply Q"
    SHIFT = "shift_columns", "between_passes", "shift"
    STORE = "store_factors", "store", "store"

    def __init__(self, function: str, header: str, label: str) -> None:
        self.function, self.header, self.label = function, header, label


_MIDDLE_STAGES = {
    "qr": (Stage.FACTOR, Stage.APPLY_Q),
    "svd": (Stage.FACTOR, Stage.ROTATE, Stage.SORT, Stage.FACTOR, Stage.APPLY_Q),
    "eigh": (Stage.FACTOR, Stage.ROTATE, Stage.SORT, Stage.APPLY_Q, Stage.SHIFT, Stage.ROTATE),
}
# In products of a matrix with a square one. For the rotations it is one sweep's.
_PRODUCTS = {Stage.FACTOR: 1, Stage.APPLY_Q: 1, Stage.ROTATE: 5}


@dataclass(frozen=True)
class GroupKernel:
    stage: Stage
    kind: Kind
    dtype: np.dtype  # of the operands
    matrices: int
    tasks: int  # with the batch
    bytes: int
    flops: int
    is_second_pass: bool
    buffers: int  # the length of its list, if it has one
    staged_rows: int  # of the tallest panel that shared memory holds
    multiprocessors: int
    keeps_signs: bool  # of a QR's diagonal, which are LAPACK's

    @property
    def strategy(self) -> str:
        return f"grouped {self.stage.label} ({self.matrices:,} matrices)"


class GroupedTime(NamedTuple):
    latency: float  # if the matrix had the card to itself
    work: float  # its share of the time when the card is full


def householder_scratch_bytes(itemsize: int) -> int:
    return (11 * PANEL + 10) * PANEL * itemsize


def staged_bytes(rows: int, itemsize: int) -> int:
    return PANEL * (rows * itemsize + 64)


def _most_staged_rows(wide: np.dtype, target: Target) -> int:
    """Of a panel that fits in shared memory."""
    taken = RESERVED_SHARED_BYTES + householder_scratch_bytes(wide.itemsize)
    free = target.shared_per_sm - taken - staged_bytes(0, wide.itemsize)
    return free // (PANEL * wide.itemsize)


@planned.latest(4096)
def grouped_seconds(stack: Stack, target: Target) -> GroupedTime:
    matrix = Padded(stack.kind, stack.rows, stack.columns)
    wide = stack._replace(dtype=stack.wide_dtype)
    workspace = stack.batch * int(matrix.size) * wide.dtype.itemsize
    too_padded = workspace > max(_FREE_WORKSPACE_BYTES, _MOST_GROWTH * wide.bytes)
    if too_padded or matrix.size > _MOST_ELEMENTS:
        return GroupedTime(inf, inf)

    model, (rows, columns) = target.tuning.linalg, matrix.padded_sides.tolist()
    panels = columns // PANEL
    # A block's time to pass a row of a panel through one product. A complex block takes twice as
    # long and twice the registers, so half as many share a multiprocessor.
    words = wide.dtype.itemsize // 8
    row = words * 2 * PANEL**2 * flop_seconds(target) * target.multiprocessors
    slowdown = 1 if rows <= _most_staged_rows(wide.dtype, target) else model.unstaged_slowdown
    stages = _MIDDLE_STAGES[stack.kind]
    factor = model.panel_latency + model.panel_products * rows * row * slowdown
    reflect = model.reflect_latency + model.reflect_products * rows * row
    visit = model.visit_latency + model.visit_products * columns * row
    sweeps = model.sweeps * (Stage.ROTATE in stages) * (1 if stack.is_double else 0.8)
    reflected = min(rows, columns) // PANEL

    latency = reflected * (stages.count(Stage.FACTOR) * factor + reflect) + sweeps * panels * visit
    work = panels * (reflected * reflect + stages.count(Stage.FACTOR) * factor)
    work += sweeps * panels * (panels // 2) * visit
    blocks = target.multiprocessors * model.overlapping_blocks / words
    return GroupedTime(model.launches + latency, stack.batch * work / blocks)


def plan_group(
    stacks: Sequence[Stack], operands: Sequence[str], factors: Sequence[Buffer], target: Target
) -> Plan:
    """The stacks have one kind, dtype and batch, and none is empty.

    Each has an operand and factors of its own, or all lie end to end in the same ones.
    """
    kind, batch, *_, dtype, stands_in = stacks[0]
    group, wide = Padded.of(stacks), stacks[0].wide_dtype
    sources, results = padded_list(operands, 1), padded_list([], len(factors))
    tables = {
        "matrices": group.matrix_table(batch, len(results), len(operands) < len(stacks)),
        "panels": task_table(group.panels),
        "pairs": task_table(group.panels // 2),
    }
    constants = [table_constant(f"{name} of {operands[0]}", x) for name, x in tables.items()]
    matrices, panels, pairs = (constant.name for constant in constants)

    count = batch * len(stacks)
    workspace = Buffer("workspace", batch * int(group.size.sum()), wide)
    exponents = Buffer("exponents", count, np.dtype("uint32"), zeroed=True)
    counters = Buffer("counters", 2 + count, np.dtype("uint64"), zeroed=True)
    heights = group.padded_sides[: 1 + (kind == "svd")]
    staged = int(heights[heights <= _most_staged_rows(wide, target)].max(initial=0))
    moved, product = 2 * batch * group.elements * dtype.itemsize, batch * group.product_flops(dtype)

    def kernel(stage: Stage, buffers: int = 0, is_second_pass: bool = False) -> GroupKernel:
        return GroupKernel(
            stage,
            kind,
            dtype,
            matrices=count,
            tasks=batch * len(tables["pairs" if stage is Stage.ROTATE else "panels"]),
            bytes=moved,
            flops=_PRODUCTS.get(stage, 0) * product,
            is_second_pass=is_second_pass,
            buffers=buffers,
            staged_rows=staged,
            multiprocessors=target.multiprocessors,
            keeps_signs=bool(stands_in),
        )

    listed = len(sources) + 1
    steps = [
        Step(kernel(Stage.MEASURE, listed), (matrices, panels, *sources), (exponents,)),
        Step(
            kernel(Stage.LOAD, listed), (matrices, panels, exponents.name, *sources), (workspace,)
        ),
    ]
    stages = _MIDDLE_STAGES[kind]
    for i, stage in enumerate(stages):
        reads = matrices, pairs if stage is Stage.ROTATE else panels
        writes = (workspace, counters) if stage in (Stage.FACTOR, Stage.ROTATE) else (workspace,)
        own = kernel(stage, is_second_pass=stage in stages[:i])
        steps.append(Step(own, reads, writes, overwrites=workspace.name))
    store = kernel(Stage.STORE, len(results) + len(factors))
    steps.append(Step(store, (matrices, panels, workspace.name, *results), tuple(factors)))
    return Plan(tuple(steps), tuple(constants))
