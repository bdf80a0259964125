"""Launches of the grouped decompositions. No size is in their source, so none compiles anew."""

import struct
from functools import cache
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
    launch = _small(kernel.kind, kernel.dtype, kernel.buffers, kernel.keeps_signs)
    shared = small.shared_bytes(kernel.kind, kernel.longest_side, wide.itemsize)
    return launch.sized(kernel.matrices, more_shared=shared)


@cache
def _small(kind: Kind, dtype: np.dtype, buffers: int, keeps_signs: bool) -> Launch:
    wide = np.result_type(dtype, "f8")
    members: dict[str, Any] = {
        "kThreads": small.WARP,
        "Wide": c_type(wide),
        "kKind": get_args(Kind).index(kind),
        "kScratchBytes": small.scratch_bytes(wide.itemsize),
        "kToleranceBits": _TOLERANCE_BITS[real_dtype(dtype).itemsize],
        "kKeepsSigns": keeps_signs,
        **_list_members(dtype, buffers),
    }
    return instantiate(
        "linalg/small.cuh", members, _TABLES | _BUFFERS, 0, function="small_matrices"
    )


@launch_of.register
def group_launch(kernel: GroupKernel) -> Launch:
    stage, dtype = kernel.stage, kernel.dtype
    launch = _stage(stage, kernel.kind, dtype, kernel.buffers, kernel.keeps_signs)
    grid, staged, constants = (kernel.tasks, 1), 0, []
    if stage in (Stage.FACTOR, Stage.APPLY_Q):
        staged = staged_bytes(kernel.staged_rows, np.result_type(dtype, "f8").itemsize)
        constants.append(struct.pack("I", kernel.staged_rows))
    if stage is Stage.FACTOR:
        constants.append(struct.pack("I", kernel.is_second_pass))
    elif stage is Stage.APPLY_Q:
        grid = kernel.tasks, 2 if kernel.kind == "svd" else 1
    elif stage is Stage.ROTATE:
        # Two blocks for each pair are enough: one rotates, and one already waits for the next step.
        grid = min(2 * kernel.tasks, _BLOCKS_PER_SM[dtype.kind] * kernel.multiprocessors), 1
        tolerance = 2.0 ** -_TOLERANCE_BITS[real_dtype(dtype).itemsize]
        constants.append(struct.pack("dI4x", tolerance, kernel.is_second_pass))
    return launch.sized(*grid, *constants, more_shared=staged)


@cache
def _stage(stage: Stage, kind: Kind, dtype: np.dtype, buffers: int, keeps_signs: bool) -> Launch:
    wide = np.result_type(dtype, "f8")
    members: dict[str, Any] = {"kThreads": THREADS, "Wide": c_type(wide)}
    if buffers or stage is Stage.APPLY_Q:
        members["kKind"] = get_args(Kind).index(kind)
    if buffers:
        members |= _list_members(dtype, buffers)
    if stage is Stage.STORE:
        members["kKeepsSigns"] = keeps_signs
    scratch = {
        Stage.FACTOR: householder_scratch_bytes(wide.itemsize),
        Stage.APPLY_Q: householder_scratch_bytes(wide.itemsize),
        Stage.ROTATE: 13 * THREADS * wide.itemsize,
        Stage.STORE: 3 * PANEL * wide.itemsize,
    }.get(stage, 0)
    return instantiate(
        f"linalg/{stage.header}.cuh",
        {**members, "kScratchBytes": scratch},
        _TABLES | _PARAMETERS[stage],
        0,
        _BLOCKS_PER_SM[wide.kind],
        stage.function,
        shared_bytes=scratch,
    )
