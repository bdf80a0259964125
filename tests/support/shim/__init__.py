"""Runs a plan's steps on the host: the real kernel source, built by the host's C++ compiler."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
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

HERE = Path(__file__).parent
RUNTIME = HERE.parents[2] / "tenferro_jax/cuda/_kernel/interpreter/runtime/runtime.cc"
GUARD_BYTES = 4096
POISON = 0xFF

multiply_matrices = np.matmul  # rounding.py has a stand-in that adds as tensor cores do


@cache
def _workshop():
    folder = tempfile.TemporaryDirectory(prefix="tenferro-shim-")
    for name, text in headers().items():
        Path(folder.name, name).parent.mkdir(exist_ok=True)
        Path(folder.name, name).write_text(text)
    header = shutil.copy(HERE / "hardware.cuh", Path(folder.name, "core"))
    _compile("-x", "c++-header", header, "-o", f"{header}.gch")  # <math.h> is slow to read
    return folder


def _compile(*arguments):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-fno-strict-aliasing", "-fPIC", "-pipe"]
    subprocess.run([*compiler, *flags, *arguments], check=True)


@cache
def _build(source, *flags):
    folder = Path(_workshop().name)
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.cc"
    path.write_text(source)
    _compile(*flags, f"-I{folder}", "-shared", path, "-o", path.with_suffix(".so"))
    return path.with_suffix(".so")


@cache
def _launcher():
    library = ctypes.CDLL(_build(RUNTIME.read_text(), "-O1"), ctypes.RTLD_GLOBAL)
    library.shim_launch.restype = ctypes.c_char_p
    return library.shim_launch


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


def launch_raw(launch, parameters, ends):
    """`parameters` are as cuLaunchKernel takes them. `ends` has those of each buffer in turn."""
    launcher = _launcher()
    entry = f'extern "C" void entry(void** parameters) {{ shim_call({launch.name}, parameters); }}'
    assert current_target().blocks_per_sm(launch.threads, launch.shared_bytes, registers=1)
    # The launcher has loaded the C library already, and linking to it takes a third of the time.
    bare = ["-nostdlib"] if sys.platform == "linux" else []
    kernel = _loaded(_build(f'#include "core/hardware.cuh"\n{launch.source}{entry}', *bare)).entry
    ranges = (ctypes.c_void_p * len(ends))(*ends), len(ends) // 2
    shape = *launch.grid[:2], launch.threads, launch.shared_bytes, launch.is_resident
    with _launching:
        failure = launcher(kernel, parameters, *ranges, *shape)
    assert failure is None, failure.decode()


_loaded, _launching = cache(ctypes.CDLL), threading.Lock()


def run_launch(launch, buffers):
    # As in the handler, the addresses lie side by side, so the last parameter may be an array.
    addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.uintp)
    constants = [ctypes.create_string_buffer(constant) for constant in launch.constants]
    values = [addresses[i:].ctypes.data for i in range(len(buffers))]
    values += map(ctypes.addressof, constants)
    ends = [end for b in buffers if b for end in (b.address, b.address + b.array.nbytes)]
    launch_raw(launch, (ctypes.c_void_p * len(values))(*values), ends)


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
