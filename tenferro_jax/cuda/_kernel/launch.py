"""One launch of a user's kernel: checking it, and the payload of its custom call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from math import prod
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from tenferro_jax._ops.core.arguments import whole_number
from tenferro_jax._plan.target import KIB, Target
from tenferro_jax._runtime.calls import ParameterSource, integers
from tenferro_jax.cuda._device.devices import devices
from tenferro_jax.cuda._kernel.arguments import Out, PerBatch, Scratch
from tenferro_jax.cuda._kernel.programs import Image, Source
from tenferro_jax.cuda._kernel.scalars import Mismatch, Scalar, pack
from tenferro_jax.cuda._kernel.signature import Parameter

PAYLOAD_VERSION = 2

# The same on every architecture that we support.
_MAX_THREADS = 1024
_MAX_EXTENTS = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}
_MAX_CLUSTER_BLOCKS = 16


class Operand(NamedTuple):
    dtype: np.dtype
    updated: bool


# None is a null pointer.
Argument: TypeAlias = Operand | Out | Scratch | Scalar | PerBatch | None
# A value's bytes, or where its buffer is among the operands or among the results and scratch.
Bound: TypeAlias = bytes | tuple[ParameterSource, int]


def dimensions(what: str, value: Any) -> tuple[Any, ...]:
    """Three extents from one to three. A grid may be empty, and may grow with the batch."""
    extents = list(value) if isinstance(value, tuple | list) else [value]
    if not 1 <= len(extents) <= 3:
        raise ValueError(f"{what} must be an integer or up to three of them, got {value!r}")
    is_grid = what == "grid"
    return tuple(
        x if is_grid and isinstance(x, PerBatch) else whole_number(what, x, 0 if is_grid else 1)
        for x in [*extents, 1, 1][:3]
    )


@dataclass(frozen=True)
class UserLaunch:
    program: Source | Image
    arguments: tuple[Argument, ...]
    grid: tuple[int | PerBatch, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...] | None
    shared_bytes: int
    cooperative: bool
    interpreted: bool = False
    unaligned: bool = False  # the interpreter puts its inputs one element off alignment

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(x.count if isinstance(x, PerBatch) else x for x in self.grid)

    @property
    def scratch(self) -> list[int]:
        """The bytes of each."""
        return [argument.nbytes for argument in self.arguments if isinstance(argument, Scratch)]

    @property
    def operands(self) -> list[Operand]:
        return [argument for argument in self.arguments if isinstance(argument, Operand)]

    @property
    def results(self) -> list[int | Out]:
        """An integer is the index of the operand that is updated."""
        indices = count()
        results: list[int | Out] = []
        for argument in self.arguments:
            if isinstance(argument, Out):
                results.append(argument)
            elif isinstance(argument, Operand):
                results += [next(indices)] * argument.updated
        return results

    def batched(self, size: int) -> "UserLaunch":
        def grown(value: Any) -> Any:
            match value:
                case Out(shape, dtype, zero):
                    return Out((size, *shape), dtype, zero)
                case Scratch(nbytes, zero):
                    return Scratch(size * nbytes, zero)
                case PerBatch(each):
                    return PerBatch(size * each)
            return value

        arguments, grid = tuple(map(grown, self.arguments)), tuple(map(grown, self.grid))
        return replace(self, arguments=arguments, grid=grid)

    def image(self, target: Target) -> Image:
        return image_for(self.program, target.arch)

    def payload(self, target: Target) -> dict[str, Any]:
        """Raises if anything about the launch is wrong."""
        self.check_shape(target)
        image = self.image(target)
        sources, positions, constants = [], [], b""
        for bound in self.bound(image.parameters):
            if isinstance(bound, bytes):
                source, position = ParameterSource.CONSTANT, len(constants)
                constants += bound
            else:
                source, position = bound
            sources.append(source)
            positions.append(position)
        return {
            "version": np.int64(PAYLOAD_VERSION),
            "op": image.name,
            "kernel": image.symbol,
            "arch": image.arch,
            "key": f"{image.digest}:{self.shared_bytes}",
            "image": image.content,
            "grid": integers(self.blocks),
            "block": integers(self.block),
            "cluster": integers(self.cluster or (0, 0, 0)),
            "cooperative": self.cooperative,
            "shared_bytes": np.int64(self.shared_bytes),
            "sources": integers(sources),
            "positions": integers(positions),
            "alignments": integers([p.alignment for p in image.parameters]),
            "constants": constants,
        }

    def check_shape(self, target: Target) -> None:
        """The handler checks what also depends on the loaded kernel."""

        def require(condition: bool, message: str) -> None:
            if not condition:
                raise ValueError(f"{self.program.name}: {message}")

        threads = prod(self.block)
        require(
            threads <= _MAX_THREADS, f"block has {threads} threads; the limit is {_MAX_THREADS}"
        )
        for what, extents in (("grid", self.blocks), ("block", self.block)):
            limits = _MAX_EXTENTS[what]
            fits = all(extent <= limit for extent, limit in zip(extents, limits, strict=True))
            require(fits, f"{what} is {extents}; the limits are {limits}")
        limit = max(
            (device.shared_memory_limit for device in devices()),
            default=target.shared_per_sm - KIB * (target.capability >= 80),
        )
        require(
            self.shared_bytes <= limit,
            f"shared_bytes is {self.shared_bytes}; the limit on {target.arch} is {limit}",
        )
        if self.cluster is not None:
            require(target.capability >= 90, f"cluster needs sm_90 or newer, not {target.arch}")
            require(
                prod(self.cluster) <= _MAX_CLUSTER_BLOCKS,
                f"cluster has {prod(self.cluster)} blocks; the limit is {_MAX_CLUSTER_BLOCKS}",
            )
            require(
                not any(np.mod(self.blocks, self.cluster)),
                f"grid {self.blocks} must be a multiple of cluster {self.cluster}",
            )

    def bound(self, parameters: Sequence[Parameter]) -> list[Bound]:
        """What each parameter gets. It raises if an argument does not suit its parameter."""
        name = self.program.name
        if len(self.arguments) != len(parameters):
            listed = ", ".join(p.declaration or f"{p.size} bytes" for p in parameters)
            raise TypeError(
                f"{name} takes {len(parameters)} arguments ({listed}), got {len(self.arguments)}"
            )
        bound: list[Bound] = []
        operands, results, scratch = 0, count(), count(len(self.results))  # scratch comes last
        for number, (argument, parameter) in enumerate(
            zip(self.arguments, parameters, strict=True), 1
        ):
            try:
                constant = _constant_for(argument, parameter)
            except Mismatch as mismatch:
                raise mismatch.kind(
                    f"{name}: {parameter.label(number)} {mismatch}; got {_describe(argument)}"
                ) from None
            if constant is not None:
                bound.append(constant)
            elif isinstance(argument, Operand) and not argument.updated:
                bound.append((ParameterSource.OPERAND, operands))
            else:
                is_zeroed = isinstance(argument, Out | Scratch) and argument.zero
                source = ParameterSource.ZEROED_RESULT if is_zeroed else ParameterSource.RESULT
                bound.append((source, next(scratch if isinstance(argument, Scratch) else results)))
            operands += isinstance(argument, Operand)
        if not self.results:
            raise ValueError(
                f"{name}: no argument is an Out or an InOut, so XLA would drop the launch"
            )
        return bound


@lru_cache(maxsize=256)
def image_for(program: Source | Image, arch: str) -> Image:
    return program.for_arch(arch)


def _constant_for(argument: Argument, parameter: Parameter) -> bytes | None:
    """The bytes of an argument that goes by value; None for a buffer."""
    if isinstance(argument, Scalar | PerBatch):
        if parameter.pointer:
            raise Mismatch(TypeError, "is a pointer, which takes an array, Out, InOut or Scratch")
        return pack(argument.value if isinstance(argument, Scalar) else argument.count, parameter)
    is_ptx_float = parameter.pointer is None and parameter.dtype == np.float64
    if parameter.pointer is False or parameter.size != 8 or is_ptx_float:
        raise Mismatch(
            TypeError,
            f"takes {parameter.size} bytes by value: a Python or NumPy scalar that is known when "
            "the call is traced. To pass a traced value, declare a const pointer",
        )
    if argument is None:
        return bytes(8)
    if parameter.pointer:
        _check_pointer(argument, parameter)
    return None


def _check_pointer(argument: Operand | Out | Scratch, parameter: Parameter) -> None:
    written = not isinstance(argument, Operand) or argument.updated
    if not written and not parameter.const:
        raise Mismatch(
            TypeError,
            "is not const, so the kernel may write to it. Pass InOut(x) or Out.like(x), or "
            "declare a const pointer",
        )
    if written and parameter.const and not isinstance(argument, Scratch):
        raise Mismatch(TypeError, "is const, so the kernel cannot write to it. Pass a plain array")
    if isinstance(argument, Scratch) or parameter.dtype is None:
        return
    accepted = [parameter.dtype.name]
    if parameter.lanes in (2, 4) and accepted[0] in ("float32", "float64"):
        accepted.append(f"complex{16 * parameter.dtype.itemsize}")
    if accepted[0] == "uint8":
        accepted.append("bool")
    if argument.dtype.name not in accepted:
        narrowed = jax.dtypes.canonicalize_dtype(parameter.dtype) != parameter.dtype
        hint = ", which needs jax_enable_x64" * narrowed
        raise Mismatch(TypeError, f"points to {' or '.join(accepted)}{hint}")


def _describe(argument: Argument) -> str:
    match argument:
        case Operand(dtype, updated):
            return f"{'an InOut' if updated else 'a plain array'} of {dtype}"
        case Out(_, dtype):
            return f"an Out of {dtype}"
        case Scalar(value):
            return repr(value)
    return repr(argument)
