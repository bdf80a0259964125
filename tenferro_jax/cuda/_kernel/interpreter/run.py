"""One interpreted launch: on NumPy's arrays, and as a call from a program."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._runtime.calls import ParameterSource
from tenferro_jax._runtime.device import current_target
from tenferro_jax.cuda._kernel.arguments import Out, Scratch
from tenferro_jax.cuda._kernel.interpreter.build import HostKernel, checked_launcher, host_kernel
from tenferro_jax.cuda._kernel.interpreter.launcher import (
    POISON,
    HostBuffer,
    run_grid,
)
from tenferro_jax.cuda._kernel.launch import UserLaunch

_ALIGNMENT = 256  # of XLA's buffers
_GAP_BYTES = 1 << 20  # at least, on each side of a buffer; never touched, so they cost no memory
# An H100 holds a few more threads than this, and these many blocks.
_MOST_RESIDENT_THREADS, _MOST_RESIDENT_BLOCKS = 1 << 18, 4224


class KernelError(RuntimeError):
    """A fault that the interpreter has found in a kernel."""


def is_kernel_error(error: Exception) -> bool:
    """Under `jit`, JAX raises an error of its own, which quotes ours."""
    return isinstance(error, KernelError) or f"{KernelError.__name__}: " in str(error)


class _Memory:
    """An argument's buffer, far enough from the others that an overrun hits none."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0) -> None:
        self.name = name
        self.written: np.ndarray | None = None
        nbytes = prod(shape) * dtype.itemsize
        gap = max(_GAP_BYTES, min(nbytes, 64 * _GAP_BYTES))
        whole = np.empty(nbytes + 2 * gap, np.uint8)
        start = gap - (whole.ctypes.data + gap) % _ALIGNMENT + offset
        self.address, self.bytes = whole.ctypes.data + start, whole[start : start + nbytes]
        self.array = self.bytes.view(dtype).reshape(shape)

    def start_blank(self, zero: bool) -> None:
        self.bytes[:] = 0 if zero else POISON
        self.written = None if zero else np.zeros(self.bytes.size, bool)

    def described(self) -> HostBuffer:
        written = None if self.written is None else self.written.ctypes.data
        return HostBuffer(
            self.address, self.bytes.size, self.array.itemsize, written, self.name.encode()
        )

    def unwritten(self) -> np.ndarray:
        """The positions of the elements that the kernel has not wholly written."""
        if self.written is None or self.written.all():
            return np.empty(0, int)
        blank = ~self.written & (self.bytes == POISON)  # the C library writes unobserved
        return np.flatnonzero(blank.reshape(-1, self.array.itemsize).any(1))


def checked_for_host(launch: UserLaunch) -> HostKernel:
    """Raises if anything about the launch is wrong."""
    target, name = current_target(), launch.program.name
    launch.check_shape(target)
    blocks = prod(launch.blocks)
    is_large = (
        blocks > _MOST_RESIDENT_BLOCKS or blocks * prod(launch.block) > _MOST_RESIDENT_THREADS
    )
    if launch.cooperative and is_large:
        raise ValueError(
            f"{name}: a cooperative grid must fit the device at once: grid has {blocks} blocks of "
            f"{prod(launch.block)} threads, and the interpreter holds {_MOST_RESIDENT_BLOCKS} "
            f"blocks or {_MOST_RESIDENT_THREADS} threads"
        )
    kernel = host_kernel(launch.program, target.capability)
    launch.bound(kernel.parameters)
    return kernel


def run_on_host(launch: UserLaunch, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    kernel, unread = checked_for_host(launch), iter(operands)
    values: list[bytes] = []
    inputs: list[tuple[_Memory, np.ndarray]] = []
    results: list[_Memory] = []
    scratch: list[_Memory] = []
    rows = zip(launch.arguments, kernel.parameters, launch.bound(kernel.parameters), strict=True)
    for number, (argument, parameter, bound) in enumerate(rows, 1):
        name = parameter.label(number)
        if isinstance(bound, bytes):
            values.append(bound)
            continue
        if isinstance(argument, Scratch):
            scratch.append(memory := _Memory(name, (argument.nbytes,), np.dtype("uint8")))
            memory.start_blank(argument.zero)
        elif isinstance(argument, Out):
            results.append(memory := _Memory(name, argument.shape, argument.dtype))
            memory.start_blank(argument.zero)
        else:
            x, is_input = next(unread), bound[0] == ParameterSource.OPERAND
            is_shifted = launch.unaligned and is_input and parameter.alignment <= x.itemsize
            memory = _Memory(name, x.shape, x.dtype, x.itemsize * is_shifted)
            memory.array[...] = x
            inputs.append((memory, x)) if is_input else results.append(memory)
        values.append(np.uintp(memory.address).tobytes())

    failure = run_grid(
        checked_launcher(),
        kernel.library,
        (ctypes.c_char_p * len(values))(*values),
        [memory.described() for memory in (*(x for x, _ in inputs), *results, *scratch)],
        launch.blocks,
        launch.block,
        launch.shared_bytes,
        launch.cooperative,
    )
    if failure := failure or _fault_afterwards(inputs, results):
        raise KernelError(f"{launch.program.name}: {failure}")
    return [memory.array for memory in results]


def _fault_afterwards(
    inputs: Sequence[tuple[_Memory, np.ndarray]], results: Sequence[_Memory]
) -> str | None:
    for memory, given in inputs:
        if memory.bytes.tobytes() != given.tobytes():
            return f"it writes to {memory.name}, which is an input. Pass InOut(x)"
    for memory in results:
        if (unwritten := memory.unwritten()).size:
            return (
                f"it leaves {unwritten.size} of the {memory.array.size} elements of {memory.name} "
                f"unwritten, the first being element {unwritten[0]}. If that is meant, pass "
                "Out(..., zero=True)"
            )
    return None


def call_back(launch: UserLaunch, types: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
    """Traces the launch. 64-bit numbers travel as pairs of words, since the thread that runs the
    callback may have another `jax_enable_x64`, and would narrow them."""
    given = [(x.shape, x.dtype) for x in operands]

    def run(*words: Any) -> list[np.ndarray]:
        flat = (np.asarray(x).reshape(-1) for x in words)
        arrays = [
            x.view(dtype).reshape(shape) for x, (shape, dtype) in zip(flat, given, strict=True)
        ]
        results = zip(run_on_host(launch, arrays), carriers, strict=True)
        return [x.reshape(-1).view(like.dtype).reshape(like.shape) for x, like in results]

    carriers = [jax.eval_shape(_as_words, like) for like in types]
    results = jax.pure_callback(run, carriers, *map(_as_words, operands))
    return [_from_words(x, like.dtype) for x, like in zip(results, types, strict=True)]


def _as_words(x: jax.Array) -> jax.Array:
    if x.dtype == np.complex128:
        x = jnp.stack([x.real, x.imag], -1)
    is_wide = x.dtype in (np.float64, np.int64, np.uint64)
    return jax.lax.bitcast_convert_type(x, np.uint32) if is_wide else x


def _from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == np.complex128:
        parts = jax.lax.bitcast_convert_type(words, np.float64)
        return jax.lax.complex(parts[..., 0], parts[..., 1])
    return words if words.dtype == dtype else jax.lax.bitcast_convert_type(words, dtype)
