"""Launches of the grouped decompositions. No size is in their source, so none compiles anew."""

import struct
from functools import cache
from typing import Any, NamedTuple, get_args

import numpy as np

from tenferro_jax._codegen.source import MAY_SPILL, Launch, c_type, instantiate, launch_of
from tenferro_jax._plan.linalg import small, teams
from tenferro_jax._plan.linalg.grouped import (
    GroupKernel,
    Stage,
    householder_scratch_bytes,
    staged_bytes,
)
from tenferro_jax._plan.linalg.problem import Kind
from tenferro_jax._plan.linalg.workspace import PANEL, THREADS
from tenferro_jax._scalar import real_dtype

_DIVIDE_SCRATCH_BYTES = 128 * (PANEL + 4) * 8 + 32  # most of it for a chunk of weights
# How many leading bits of the cosine between two columns must be zero, by a real operand's bytes.
_TOLERANCE_BITS = {8: 48, 4: 30}

_WORKSPACE = {"workspace": "P::Working*"}
_BUFFERS = {"buffers": "const __grid_constant__ P::Buffers"}
_PARAMETERS = {
    Stage.MEASURE: _BUFFERS,
    Stage.LOAD: {"exponents": "const u32*", **_BUFFERS},
    Stage.FACTOR: {**_WORKSPACE, "counters": "u32*", "staged_rows": "u32"},
    Stage.REDUCE: {**_WORKSPACE, "mail": "Packet*", "settings": "TeamSettings"},
    Stage.JOIN: _WORKSPACE,
    Stage.DIVIDE: {**_WORKSPACE, "counters": "u32*", "tasks_in_all": "u32"},
    Stage.APPLY_Q: {**_WORKSPACE, "settings": "ApplySettings"},
    Stage.STORE: {**_WORKSPACE, **_BUFFERS},
}
_TABLES = {"matrices": "const Matrix*", "tasks": "const Task*"}


def _list_members(dtype: np.dtype, buffers: int) -> dict[str, Any]:
    types = {"Element": c_type(dtype), "Real": c_type(real_dtype(dtype))}
    return {**types, "kBuffers": buffers, "Buffers": "BufferList<kBuffers>"}


@launch_of.register
def small_launch(kernel: small.SmallKernel) -> Launch:
    wide = np.result_type(kernel.dtype, "f8")
    launch = _small(
        kernel.kind, kernel.dtype, kernel.buffers, kernel.keeps_signs, kernel.has_vectors
    )
    shared = small.shared_bytes(kernel.kind, kernel.longest_side, wide.itemsize)
    return launch.sized(kernel.matrices, more_shared=shared)


@cache
def _small(
    kind: Kind, dtype: np.dtype, buffers: int, keeps_signs: bool, has_vectors: bool
) -> Launch:
    wide = np.result_type(dtype, "f8")
    members: dict[str, Any] = {
        "kThreads": small.WARP,
        "Working": c_type(wide),
        "kKind": get_args(Kind).index(kind),
        "kScratchBytes": small.scratch_bytes(wide.itemsize),
        "kToleranceBits": _TOLERANCE_BITS[real_dtype(dtype).itemsize],
        "kKeepsSigns": keeps_signs,
        "kHasVectors": has_vectors,
        **_list_members(dtype, buffers),
    }
    return instantiate(
        "linalg/small.cuh", members, _TABLES | _BUFFERS, 0, function="small_matrices"
    )


class _Block(NamedTuple):
    threads: int
    per_sm: int  # as the registers allow
    cluster: int = 0
    options: tuple[str, ...] = ()


def _block_of(kernel: GroupKernel) -> _Block:
    if kernel.stage is Stage.REDUCE and (own := kernel.teams):
        return _Block(own.threads, teams.TEAM_THREADS // own.threads, own.cluster)
    if kernel.stage is Stage.DIVIDE and kernel.is_crowded:  # latency costs more than spills do
        return _Block(THREADS, 3, options=(MAY_SPILL,))
    is_alone = kernel.working_dtype == np.complex128 and kernel.stage is not Stage.DIVIDE
    return _Block(THREADS, 1 if is_alone else 2)


@launch_of.register
def group_launch(kernel: GroupKernel) -> Launch:
    stage, dtypes, tasks = kernel.stage, (kernel.dtype, kernel.working_dtype), kernel.tasks
    own = kernel.teams if stage is Stage.REDUCE else None
    block = _block_of(kernel)
    launch = _stage(stage, kernel.kind, dtypes, kernel.buffers, kernel.keeps_signs, block)
    if own:
        settings = struct.pack("QII", kernel.packets, tasks // kernel.batch, own.shared_bytes)
        launch = launch._replace(shared_bytes=own.shared_bytes, is_resident=own.is_resident)
        return launch.sized(tasks, 1, settings)
    if stage is Stage.DIVIDE:
        return launch.sized(tasks * kernel.rounds, 1, struct.pack("I", tasks))
    sides = 1 + (kernel.kind == "svd" and stage in (Stage.JOIN, Stage.APPLY_Q))
    if stage in (Stage.FACTOR, Stage.APPLY_Q):
        cut = (kernel.matrices, kernel.group_rank) if stage is Stage.APPLY_Q else ()
        settings = np.array([kernel.staged_rows, *cut], np.uint32).tobytes()
        staged = staged_bytes(kernel.staged_rows, kernel.working_dtype.itemsize)
        return launch.sized(tasks, sides, settings, more_shared=staged)
    return launch.sized(tasks, sides)


@cache
def _stage(
    stage: Stage,
    kind: Kind,
    dtypes: tuple[np.dtype, np.dtype],
    buffers: int,
    keeps_signs: bool,
    block: _Block,
) -> Launch:
    dtype, working = dtypes
    members: dict[str, Any] = {
        "kThreads": block.threads,
        "Working": c_type(working),
    }
    members["kKind"] = get_args(Kind).index(kind)
    if buffers:
        members |= _list_members(dtype, buffers)
    if stage is Stage.REDUCE:
        members["kIsCluster"] = bool(block.cluster)
    if stage is Stage.STORE:
        members["kKeepsSigns"] = keeps_signs
    householder = householder_scratch_bytes(working.itemsize)
    scratch = {
        **dict.fromkeys((Stage.FACTOR, Stage.JOIN, Stage.APPLY_Q), householder),
        Stage.REDUCE: teams.SCRATCH_BYTES,
        Stage.DIVIDE: _DIVIDE_SCRATCH_BYTES,
        Stage.STORE: 3 * PANEL * working.itemsize,
    }.get(stage, 0)
    return instantiate(
        f"linalg/{stage.header}.cuh",
        {**members, "kScratchBytes": scratch},
        _TABLES | _PARAMETERS[stage],
        0,
        block.per_sm,
        stage.function,
        shared_bytes=scratch,
        cluster=block.cluster,
        options=block.options,
    )
