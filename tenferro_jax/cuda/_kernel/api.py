"""Any CUDA kernel as a JAX function."""

import os
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.core.arguments import whole_number
from tenferro_jax._ops.core.primitive import bind
from tenferro_jax._plan.target import Target
from tenferro_jax._runtime.device import current_target, local_capability
from tenferro_jax._runtime.libraries import nvrtc
from tenferro_jax.cuda._kernel.arguments import InOut, Out, PerBatch, Scratch
from tenferro_jax.cuda._kernel.eager import forget_direct_launches
from tenferro_jax.cuda._kernel.interpreter.build import host_kernel
from tenferro_jax.cuda._kernel.interpreter.mode import is_interpreting, unaligned_operands
from tenferro_jax.cuda._kernel.interpreter.run import checked_for_host
from tenferro_jax.cuda._kernel.launch import Argument, Operand, UserLaunch, dimensions, image_for
from tenferro_jax.cuda._kernel.primitive import VMAP_METHODS, eager_program, kernel_p
from tenferro_jax.cuda._kernel.programs import Image, Source, image_of_cubin, image_of_ptx
from tenferro_jax.cuda._kernel.scalars import Scalar

Dimensions: TypeAlias = int | PerBatch | Sequence[int | PerBatch]


class Kernel:
    """The `__global__` function `name` of CUDA C++ `source`, such as "axpy" or "scale<double>".

    It is compiled by NVRTC with `options` when it is first called, and cached like our own.
    """

    _program: Source | Image

    def __init__(
        self,
        source: str,
        name: str,
        *,
        options: Sequence[str] = (),
        include_dirs: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        source, name = _text("source", source), _text("name", name)
        self._program = Source.checked(source, name, options, include_dirs)

    @classmethod
    def from_ptx(cls, ptx: str | bytes, name: str) -> "Kernel":
        """The driver compiles it on loading, so it must know that version of PTX."""
        text = ptx.decode(errors="replace") if isinstance(ptx, bytes | bytearray) else ptx
        return cls._of(image_of_ptx(_text("ptx", text).rstrip("\0"), _text("name", name)))

    @classmethod
    def from_cubin(cls, cubin: bytes, name: str) -> "Kernel":
        if not isinstance(cubin, bytes | bytearray | memoryview):
            raise TypeError(f"cubin must be the file's bytes, got {type(cubin).__name__}")
        return cls._of(image_of_cubin(bytes(cubin), _text("name", name)))

    @classmethod
    def _of(cls, image: Image) -> "Kernel":
        kernel = cls.__new__(cls)
        kernel._program = image
        return kernel

    @property
    def name(self) -> str:
        return self._program.name

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def __call__(
        self,
        *arguments: Any,
        grid: Dimensions,
        block: int | Sequence[int],
        shared_bytes: int = 0,
        cooperative: bool = False,
        cluster: int | Sequence[int] | None = None,
        vmap_method: str | None = None,
    ) -> Any:
        """Launches the kernel, and returns its `Out` and `InOut` arrays, bare if there is one.

        Arguments go in the kernel's own order. Arrays become pointers and None a null pointer.
        Python and NumPy scalars go by value, and under `jit` are constants of the program.
        """
        if vmap_method is not None and vmap_method not in VMAP_METHODS:
            raise ValueError(
                f"{self.name}: vmap_method must be one of {VMAP_METHODS}, got {vmap_method!r}"
            )
        self._program = self._program.up_to_date()
        operands: list[jax.Array] = []
        classify = partial(_classify, operands, isinstance(self._program, Source))
        try:
            launch = UserLaunch(
                self._program,
                tuple(classify(n, argument) for n, argument in enumerate(arguments, 1)),
                dimensions("grid", grid),
                dimensions("block", block),
                None if cluster is None else dimensions("cluster", cluster),
                whole_number("shared_bytes", shared_bytes),
                bool(cooperative),
                interpreted := is_interpreting(),
                interpreted and unaligned_operands.value,
            )
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.name}: {error}") from None
        _check(launch, current_target())
        results = bind(kernel_p, *operands, launch=launch, vmap_method=vmap_method)
        return results[0] if len(results) == 1 else tuple(results)


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, got {type(value).__name__}")
    return value


def _classify(operands: list[jax.Array], has_types: bool, number: int, argument: Any) -> Argument:
    """Appends an array to `operands`. Only source says what a kernel's pointers point to."""
    if argument is None or isinstance(argument, Out | Scratch | PerBatch):
        return argument
    if isinstance(argument, np.ndarray) and argument.dtype.names and argument.ndim == 0:
        argument = argument[()]
    if isinstance(argument, int | float | complex | np.generic):
        return Scalar.of(argument)
    updated = isinstance(argument, InOut)
    array = argument.array if updated else argument
    if isinstance(array, np.ndarray) and array.dtype.names is None:
        given, array = array.dtype, jnp.asarray(array)
        if array.dtype != given and not has_types:
            raise TypeError(
                f"argument {number} is of {given}, which JAX would narrow to {array.dtype}. Turn "
                "on jax_enable_x64, or convert it with astype"
            )
    if not isinstance(array, jax.Array) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(
            f"argument {number} must be a numeric array, a scalar, Out, InOut of an array, Scratch "
            f"or None, got {getattr(array, 'dtype', type(array).__name__)}"
        )
    operands.append(array)
    return Operand(array.dtype, updated)


@lru_cache(maxsize=256)
def _check(launch: UserLaunch, target: Target) -> None:
    """Raises at trace time what lowering would raise later."""
    # A machine without CUDA may still trace the call, to interpret it or to take a fallback.
    if local_capability() is not None or isinstance(launch.program, Image) or _has_nvrtc():
        launch.payload(target)
    if launch.interpreted:
        checked_for_host(launch)


@cache
def _has_nvrtc() -> bool:
    try:
        nvrtc()
    except RuntimeError:
        return False
    return True


def forget_launches() -> None:
    forget_direct_launches()
    for cached in (_check, eager_program, host_kernel, image_for):
        cached.cache_clear()
