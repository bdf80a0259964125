"""Runs a plan's steps on the host: our kernels on the interpreter's runtime, without its checks.

Those would double the time of a build. Poisoned and guarded buffers stand in for them.
"""

import ctypes
import shutil
import tempfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from tenferro_jax._codegen import headers, is_generated, launch_of
from tenferro_jax._ops.linalg.steps import call_library
from tenferro_jax._plan.contraction.cublas import Gemm, Operation
from tenferro_jax._plan.indexing.scatter import Sort
from tenferro_jax._plan.linalg.library import LibraryMethod
from tenferro_jax._runtime.device import current_target
from tenferro_jax._scalar import single_if_half
from tenferro_jax.cuda._kernel.interpreter.launcher import (
    POISON,
    HostBuffer,
    entry_source,
    one_at_a_time,
    run_grid,
    runtime_library,
)
from tenferro_jax.cuda._kernel.interpreter.toolchain import (
    KERNEL_FLAGS,
    RUNTIME,
    build_library,
    load_library,
    run_compiler,
)

HERE = Path(__file__).parent
GUARD_BYTES = 4096
MULTIPROCESSORS = 4  # the fewest that a resident grid may find

multiply_matrices = np.matmul  # rounding.py has a stand-in that adds as tensor cores do


@cache
def _workshop():
    folder = tempfile.TemporaryDirectory(prefix="tenferro-shim-")
    for name, text in headers().items():
        Path(folder.name, name).parent.mkdir(exist_ok=True)
        Path(folder.name, name).write_text(text)
    header = shutil.copy(HERE / "hardware.cuh", Path(folder.name, "core"))
    run_compiler("-c", "-x", "c++-header", header, "-o", f"{header}.gch")
    return folder


@cache
def launcher():
    with one_at_a_time:
        runtime_library(RUNTIME / "runtime.cc")
        return runtime_library(HERE / "instructions.cc").shim_launch_ours


@cache
def _kernel(source, name):
    source = f'#include "core/hardware.cuh"\n{source}{entry_source(name)}'
    return load_library(build_library(source, f"-I{_workshop().name}", *KERNEL_FLAGS))


class Guarded:
    """A poisoned buffer between guard bytes."""

    skipped = 0  # elements before it, which leave it aligned to one element only

    def __init__(self, size, dtype, content=None):
        self._start = GUARD_BYTES + self.skipped * dtype.itemsize
        self.memory = np.full(self._start + size * dtype.itemsize + GUARD_BYTES, POISON, np.uint8)
        self.array = self.memory[self._start : -GUARD_BYTES].view(dtype)
        self.address = self.memory.ctypes.data + self._start
        if content is not None:
            self.array[:] = np.asarray(content)

    def intact(self):
        guards = self.memory[: self._start], self.memory[-GUARD_BYTES:]
        return all((guard == POISON).all() for guard in guards)


class Operand(Guarded):
    """One that a kernel only reads."""


@contextmanager
def misaligned():
    """Operands lie as slices do that XLA passes without a copy."""
    with mock.patch.object(Operand, "skipped", 1):
        yield


def run_step(step, buffers):
    if isinstance(step.kernel, LibraryMethod):
        with jax.enable_x64(True), jax.disable_jit(False):
            return jax.device_get(_on_lapack(step, {name: buffers[name] for name in step.reads}))
    reads = [
        None if name is None else Operand(buffers[name].size, buffers[name].dtype, buffers[name])
        for name in step.reads
    ]
    writes = [
        Guarded(buffer.size, buffer.dtype, 0 if buffer.zeroed else None) for buffer in step.writes
    ]
    if step.overwrites:
        writes[0].array[:] = np.asarray(buffers[step.overwrites])
    if is_generated(step.kernel):
        run_launch(launch_of(step.kernel), reads + writes)
    else:
        _LIBRARIES[type(step.kernel)](
            step.kernel, *([x.array for x in xs] for xs in (reads, writes))
        )
    assert all(buffer.intact() for buffer in writes), "a kernel wrote outside its results"
    return [buffer.array for buffer in writes]


@partial(jax.jit, static_argnums=0)
def _on_lapack(step, buffers):
    """These steps are JAX code, which runs here as it does round cuSOLVER."""
    return call_library(step, buffers)


def launch_raw(launch, parameters, buffers):
    """`parameters` are as cuLaunchKernel takes them. `buffers` has each one's address and size."""
    assert current_target().blocks_per_sm(launch.threads, launch.shared_bytes, registers=1)
    x, y, _ = launch.grid
    grid = min(x, MULTIPROCESSORS) if launch.is_resident else x, y, 1
    failure = run_grid(
        launcher(),
        _kernel(launch.source, launch.name),
        parameters,
        [HostBuffer(*buffer) for buffer in buffers],
        grid,
        (launch.threads, 1, 1),
        launch.shared_bytes,
        launch.is_resident,
        launch.cluster,
    )
    assert failure is None, failure


def run_launch(launch, buffers):
    # As in the handler, the addresses lie side by side, so the last parameter may be an array.
    addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.uintp)
    constants = [ctypes.create_string_buffer(constant) for constant in launch.constants]
    values = [addresses[i:].ctypes.data for i in range(len(buffers))]
    values += map(ctypes.addressof, constants)
    extents = [(buffer.address, buffer.array.nbytes) for buffer in buffers if buffer]
    launch_raw(launch, (ctypes.c_void_p * len(values))(*values), extents)


def _sort(_, reads, writes):
    for read, write in zip(reads, writes, strict=True):
        write[:] = read[np.argsort(reads[0], kind="stable")]


@np.errstate(invalid="ignore")
def _gemm(gemm, reads, writes):
    """cublasGemmStridedBatchedEx as its manual defines it."""
    (a, b, alpha, beta), c = (*reads, [1], [0])[:4], writes[0]
    a, b, c = map(np.ndarray.view, (a, b, c), gemm.problem.arithmetic.dtypes)
    m, n, k, batch = gemm.sizes

    def matrices(index, flat, rows, columns, operation=Operation.NONE):
        if operation != Operation.NONE:
            stored = matrices(index, flat, columns, rows).mT
            return stored.conj() if operation == Operation.ADJOINT else stored
        strides = np.array([gemm.batch_strides[index], 1, gemm.leading[index]])
        shape = np.array([batch, rows, columns])
        assert gemm.leading[index] >= rows and strides @ (shape - 1) < flat.size
        return np.ndarray(shape, flat.dtype, flat, strides=strides * flat.itemsize)

    sums = single_if_half(c.dtype)
    assert all(scalar.dtype == sums for scalar in reads[2:])
    a, b = a.astype(sums), b.astype(sums)
    a, b = matrices(0, a, m, k, gemm.operations[0]), matrices(1, b, k, n, gemm.operations[1])
    product = multiply_matrices(a, b)
    out = matrices(2, c, m, n)
    out[...] = alpha[0] * product + (beta[0] * out.astype(sums) if beta[0] else 0)


_LIBRARIES = {Gemm: _gemm, Sort: _sort}
