"""Canonical descriptions of the work: axes with strides, free of labels.

Unit axes are dropped and axes that are adjacent in every tensor are merged, so equal problems
compare equal and share a kernel.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from tenferro_jax._scalar import is_half, real_dtype, wide_dtype

SOURCE, RESULT = 0, 1  # the tensors of a permutation
LHS, RHS, OUT = 0, 1, 2  # the tensors of a contraction

_LONGEST_UNSPLIT_SUM = 128  # a shorter one gains little from being divided among threads

Labels = tuple[int, ...]
Labelled = tuple[Sequence[Hashable], Sequence[int]]  # a row-major tensor's labels and shape


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # in elements, one for each tensor; 0 where the axis is absent


def merge_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The fewest axes that visit the same elements, the last tensor's innermost first."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides[::-1]):
        if axis.extent == 1:
            continue
        for position, inner in enumerate(merged):
            if axis.strides == tuple(stride * inner.extent for stride in inner.strides):
                merged[position] = Axis(inner.extent * axis.extent, inner.strides)
                break
        else:
            merged.append(axis)
    return tuple(merged)


def axes_of(*tensors: Labelled) -> tuple[Axis, ...]:
    """One axis for each label. A label that repeats in a tensor walks its diagonal."""
    extents: dict[Hashable, int] = {}
    strides: dict[Hashable, list[int]] = {}
    for tensor, (labels, shape) in enumerate(tensors):
        stride = 1
        for label, extent in zip(reversed(labels), reversed(shape), strict=True):
            extents[label] = extent
            strides.setdefault(label, [0] * len(tensors))[tensor] += stride
            stride *= extent
    return merge_axes(Axis(extents[label], tuple(strides[label])) for label in extents)


@dataclass(frozen=True)
class Permutation:
    axes: tuple[Axis, ...]
    dtype: np.dtype
    conjugate: bool = False

    @property
    def size(self) -> int:
        return prod(axis.extent for axis in self.axes)


class Role(IntEnum):
    """The part that an axis plays when a contraction is seen as a batch of matrix products."""

    BATCH = 0
    M = 1
    N = 2
    K = 3


class Sides(NamedTuple):
    """The product of the extents in each role."""

    batch: int
    m: int
    n: int
    k: int


ROLES_IN = {
    LHS: (Role.BATCH, Role.M, Role.K),
    RHS: (Role.BATCH, Role.N, Role.K),
    OUT: (Role.BATCH, Role.M, Role.N),
}


def _role(axis: Axis) -> Role:
    lhs, rhs, out = axis.strides
    if not out:
        return Role.K
    if not rhs:
        return Role.M
    return Role.BATCH if lhs else Role.N


class ComputeType(NamedTuple):
    """How a contraction may multiply and add. The default is the tensors' own precision."""

    operands: str | None = None  # a narrower format to which the factors may be rounded
    accumulator: str = "bool"  # sums are kept in this real dtype, or in the tensors' if wider
    is_emulated: bool = False  # each product may be built from several narrow ones
    error: int = 1  # the most that emulation may multiply a native product's error by

    def for_result(self, dtype: np.dtype) -> "ComputeType":
        """Results of another precision than the accumulator's get their own, in full."""
        return self if real_dtype(dtype) == self.accumulator else FULL


FULL, TF32 = ComputeType(), ComputeType("tf32", "float32")
EMULATED = ComputeType("float16", "float32", is_emulated=True, error=2)
CLOSELY_EMULATED = EMULATED._replace(error=1)
THREE_PRODUCTS = ComputeType("float64", "float64")  # for complex128, with no bound on the error


@dataclass(frozen=True)
class Arithmetic:
    """out = alpha * op(lhs) . op(rhs) + beta * out, apart from the shapes."""

    dtypes: tuple[np.dtype, np.dtype, np.dtype]
    conjugate: tuple[bool, bool] = (False, False)
    scales: bool = False  # there is an alpha
    accumulates: bool = False  # there are a beta and an `into`
    compute: ComputeType = FULL
    is_eager: bool = False  # the call is outside `jit`, so its plan should compile little

    @cached_property
    def accumulator(self) -> np.dtype:
        """The real type in which products are summed: integers adopt a float's precision."""
        wide = list(map(wide_dtype, self.dtypes))
        floats = [real_dtype(dtype) for dtype in wide if dtype.kind in "fc"]
        return np.result_type(*(floats or wide), self.compute.accumulator)

    @cached_property
    def multiplies_halves(self) -> bool:
        """Whether it is what the half-precision tensor cores do."""
        lhs, rhs, out = self.dtypes
        return is_half(lhs) and lhs == rhs and out in (lhs, wide_dtype(lhs))

    @cached_property
    def components(self) -> tuple[int, int]:
        """The real numbers in an element of each operand."""
        lhs, rhs, _ = (2 if dtype.kind == "c" else 1 for dtype in self.dtypes)
        return lhs, rhs


@dataclass(frozen=True)
class Contraction:
    axes: tuple[Axis, ...]
    sizes: tuple[int, int, int]  # elements in each buffer, off-diagonal ones included
    arithmetic: Arithmetic

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        return tuple(map(_role, self.axes))

    @cached_property
    def sides(self) -> Sides:
        return Sides(*(prod(self.axes[i].extent for i in self.axes_in(role)) for role in Role))

    def axes_in(self, *roles: Role) -> list[int]:
        return [i for i, role in enumerate(self.roles) if role in roles]

    def elements(self, tensor: int) -> int:
        """The distinct elements of a tensor that the contraction touches."""
        return prod(axis.extent for axis in self.axes if axis.strides[tensor])

    def itemsize(self, tensor: int) -> int:
        return self.arithmetic.dtypes[tensor].itemsize

    def wide_itemsize(self, tensor: int) -> int:
        """Of an element while it is computed with."""
        return wide_dtype(self.arithmetic.dtypes[tensor]).itemsize

    def is_narrow(self, tensor: int) -> bool:
        return self.itemsize(tensor) < self.wide_itemsize(tensor)

    @property
    def rounds_in_registers(self) -> bool:
        """Whether a narrow result is rounded before it is staged, which saves shared memory.

        Nothing may be added to it afterwards, which rules out sliced-K and split-K too.
        """
        is_final = not (self.arithmetic.scales or self.arithmetic.accumulates)
        return self.is_narrow(OUT) and is_final and self.sides.k <= _LONGEST_UNSPLIT_SUM

    def shared_itemsize(self, tensor: int) -> int:
        is_wide = tensor == OUT and not self.rounds_in_registers
        return self.wide_itemsize(OUT) if is_wide else self.itemsize(tensor)

    @cached_property
    def tensor_bytes(self) -> tuple[int, ...]:
        return tuple(self.elements(t) * self.itemsize(t) for t in (LHS, RHS, OUT))

    @property
    def bytes(self) -> int:
        return sum(self.tensor_bytes) + self.arithmetic.accumulates * self.tensor_bytes[OUT]

    @property
    def flops(self) -> int:
        return 2 * prod(self.arithmetic.components) * prod(self.sides)

    def swapped(self) -> "Contraction":
        """With lhs and rhs changing places."""

        def swap(values: Sequence) -> tuple:
            return (values[RHS], values[LHS], *values[OUT:])

        dtypes, conjugate = swap(self.arithmetic.dtypes), swap(self.arithmetic.conjugate)
        return Contraction(
            merge_axes(Axis(extent, swap(strides)) for extent, strides in self.axes),
            swap(self.sizes),
            replace(self.arithmetic, dtypes=dtypes, conjugate=conjugate),
        )


@dataclass(frozen=True)
class ContractionKernel:
    """A kernel that does a whole contraction."""

    problem: Contraction

    @property
    def bytes(self) -> int:
        return self.problem.bytes

    @property
    def flops(self) -> int:
        return self.problem.flops


def contraction_of(
    lhs: Labelled, rhs: Labelled, out: Labelled, arithmetic: Arithmetic
) -> Contraction:
    sizes = prod(lhs[1]), prod(rhs[1]), prod(out[1])
    return Contraction(axes_of(lhs, rhs, out) if all(sizes) else (), sizes, arithmetic)
