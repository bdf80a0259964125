"""Launches of the grouped decompositions. No size is in their source, so none compiles anew."""

import struct
from typing import Any, get_args

import numpy as np

from tenferro_jax._codegen.source import Launch, c_type, instantiate, launch_of
from tenferro_jax._plan.linalg import small
from tenferro_jax._plan.linalg.grouped import (
    GroupKernel,
    Stage,
    householder_scratch_bytes,
    staged_bytes,
)
from tenferro_jax._plan.linalg.problem import Kind
from tenferro_jax._plan.linalg.workspace import PANEL, THREADS
from tenferro_jax._scalar import real_dtype

_BLOCKS_PER_SM = {"f": 2, "c": 1}  # as the registers allow
# How many leading bits of the cosine between two columns must be zero, by a real operand's bytes.
_TOLERANCE_BITS = {8: 48, 4: 30}

_WORKSPACE = {"workspace": "P::Wide*"}
_BUFFERS = {"buffers": "const __grid_constant__ P::Buffers"}
_PARAMETERS = {
    Stage.MEASURE: _BUFFERS,
    Stage.LOAD: {"exponents": "const u32*", **_BUFFERS},
    Stage.FACTOR: {**_WORKSPACE, "counters": "u32*", "staged_rows": "u32", "pass": "u32"},
    Stage.ROTATE: {**_WORKSPACE, "progress": "GroupProgress*", "settings": "JacobiSettings"},
    Stage.SORT: _WORKSPACE,
    Stage.APPLY_Q: {**_WORKSPACE, "staged_rows": "u32"},
    Stage.SHIFT: _WORKSPACE,
    Stage.STORE: {**_WORKSPACE, **_BUFFERS},
}
_TABLES = {"matrices": "const Matrix*", "tasks": "const Task*"}


def _list_members(dtype: np.dtype, buffers: int) -> dict[str, Any]:
    types = {"Element": c_type(dtype), "Real": c_type(real_dtype(dtype))}
    return {**types, "kBuffers": buffers, "Buffers": "BufferList<kBuffers>"}


@launch_of.register
def small_launch(kernel: small.SmallKernel) -> Launch:
    wide = np.result_type(kernel.dtype, "f8")
    members: dict[str, Any] = {
        "kThreads": small.WARP,
        "Wide": c_type(wide),
        "kKind": get_args(Kind).index(kernel.kind),
        "kScratchBytes": small.scratch_bytes(wide.itemsize),
        "kToleranceBits": _TOLERANCE_BITS[real_dtype(kernel.dtype).itemsize],
        "kKeepsSigns": kernel.keeps_signs,
    }
    return instantiate(
        "linalg/small.cuh",
        members | _list_members(kernel.dtype, kernel.buffers),
        _TABLES | _BUFFERS,
        kernel.matrices,
        function="small_matrices",
        shared_bytes=small.shared_bytes(kernel.kind, kernel.longest_side, wide.itemsize),
    )


@launch_of.register
def group_launch(kernel: GroupKernel) -> Launch:
    stage, real, wide = kernel.stage, real_dtype(kernel.dtype), np.result_type(kernel.dtype, "f8")
    members: dict[str, Any] = {"kThreads": THREADS, "Wide": c_type(wide)}
    if kernel.buffers or stage is Stage.APPLY_Q:
        members["kKind"] = get_args(Kind).index(kernel.kind)
    if kernel.buffers:
        members |= _list_members(kernel.dtype, kernel.buffers)

    grid, scratch, staged, constants = (kernel.tasks, 1), 0, 0, []
    if stage in (Stage.FACTOR, Stage.APPLY_Q):
        scratch = householder_scratch_bytes(wide.itemsize)
        staged = staged_bytes(kernel.staged_rows, wide.itemsize)
        constants.append(struct.pack("I", kernel.staged_rows))
    if stage is Stage.FACTOR:
        constants.append(struct.pack("I", kernel.is_second_pass))
    elif stage is Stage.APPLY_Q:
        grid = kernel.tasks, 2 if kernel.kind == "svd" else 1
    elif stage is Stage.ROTATE:
        grid = min(2 * kernel.tasks, _BLOCKS_PER_SM[wide.kind] * kernel.multiprocessors), 1
        scratch = 13 * THREADS * wide.itemsize
        tolerance = 2.0 ** -_TOLERANCE_BITS[real.itemsize]
        constants.append(struct.pack("dI4x", tolerance, kernel.is_second_pass))
    elif stage is Stage.STORE:
        scratch = 3 * PANEL * wide.itemsize
        members["kKeepsSigns"] = kernel.keeps_signs

    return instantiate(
        f"linalg/{stage.header}.cuh",
        {**members, "kScratchBytes": scratch},
        _TABLES | _PARAMETERS[stage],
        grid,
        _BLOCKS_PER_SM[wide.kind],
        stage.function,
        shared_bytes=scratch + staged,
        constants=tuple(constants),
    )
