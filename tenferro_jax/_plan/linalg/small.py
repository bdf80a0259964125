"""Many small matrices in one launch, each decomposed by one warp in shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tenferro_jax._plan.linalg.problem import Kind, Stack
from tenferro_jax._plan.linalg.workspace import Padded, task_table
from tenferro_jax._plan.steps import Buffer, Plan, Step
from tenferro_jax._plan.tables import padded_list, table_constant
from tenferro_jax._plan.target import Target

WARP = 32  # a lane for each column, so it is also the longest side


@dataclass(frozen=True)
class SmallKernel:
    kind: Kind
    dtype: np.dtype  # of the operands
    matrices: int
    longest_side: int
    buffers: int
    bytes: int
    flops: int
    keeps_signs: bool  # of a QR's diagonal, which are LAPACK's
    has_vectors: bool

    @property
    def strategy(self) -> str:
        return f"grouped warp per matrix ({self.matrices:,} matrices)"


def scratch_bytes(itemsize: int) -> int:
    """For a reflector in each lane."""
    return 3 * WARP * itemsize


def shared_bytes(kind: Kind, longest_side: int, itemsize: int) -> int:
    squares = 2 if kind == "qr" else 3
    return scratch_bytes(itemsize) + squares * (longest_side | 1) ** 2 * itemsize


def plan_small(
    stacks: Sequence[Stack], operands: Sequence[str], factors: Sequence[Buffer], target: Target
) -> Plan:
    """The stacks have one kind, dtype and batch, and none is empty."""
    kind, batch, _, _, dtype, stands_in, vectors, _, is_packed = stacks[0]
    group, sources = Padded(stacks, target), padded_list(operands, len(factors))
    tables = {
        "matrices": group.matrix_table(batch, len(sources), is_packed),
        "tasks": task_table(np.ones(len(stacks), int)),
    }
    constants = tuple(table_constant(f"{name} of {operands[0]}", x) for name, x in tables.items())
    kernel = SmallKernel(
        kind,
        dtype,
        matrices=batch * len(stacks),
        longest_side=int(np.max(group.sides)),
        buffers=len(sources) + len(factors),
        bytes=batch * group.elements * dtype.itemsize + sum(factor.bytes for factor in factors),
        flops=batch * group.product_flops(dtype),
        keeps_signs=bool(stands_in),
        has_vectors=vectors != 0,
    )
    reads = *(constant.name for constant in constants), *sources
    return Plan((Step(kernel, reads, tuple(factors)),), constants)
