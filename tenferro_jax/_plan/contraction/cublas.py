"""Planning a contraction as one cuBLAS GEMM, permuting the tensors that it cannot take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise, product
from math import prod

import numpy as np

from tenferro_jax._plan.contraction.roofline import roofline_of
from tenferro_jax._plan.elementwise.loop import LoopBuilder, load
from tenferro_jax._plan.elementwise.map import map_steps
from tenferro_jax._plan.permute import permute_kernel, permute_seconds, permute_step
from tenferro_jax._plan.problem import (
    LHS,
    OUT,
    RHS,
    ROLES_IN,
    TF32,
    Axis,
    Contraction,
    ContractionKernel,
    Permutation,
    Role,
    Sides,
    merge_axes,
)
from tenferro_jax._plan.shapes import round_up
from tenferro_jax._plan.steps import LAUNCH_SECONDS, Buffer, Constant, Plan, Step
from tenferro_jax._plan.target import KIB, Target
from tenferro_jax._plan.tiling.tiles import memory_order
from tenferro_jax._scalar import FLOAT32, is_half

_SHORTEST_SIDE = 8
# Before cuBLAS 13.8, a longer leading dimension can give wrong results (NVIDIA's CUB-9572).
MOST_LEADING_BYTES = 2**31 - 1
LARGEST_BATCH = 2**16 - 1  # not all of cuBLAS's kernels go beyond the limits of a CUDA grid

_UNALIGNED_SLOWDOWN = 1.3  # where rows do not start on 16 bytes
_UNALIGNED_HALF_SLOWDOWN = 3  # an estimate; the fast kernels need such rows
_COMPLEX_TF32_SLOWDOWN = 1.5  # against the target's rate, as on an H100 at 4096
_SHARE_OF_BANDWIDTH = 0.85
_PADDING, _SHORTEST_PADDED_SIDE = 16, 256
_MOST_PADDED_BYTES = 4 * KIB**3  # past this the memory is worth more than the time

Orders = Mapping[Role, Sequence[int]]  # the axes that make up each side, innermost first
Strides = dict[Role, int]


class Operation(IntEnum):
    """cuBLAS's cublasOperation_t."""

    NONE = 0
    TRANSPOSE = 1
    ADJOINT = 2


@dataclass(frozen=True)
class Gemm(ContractionKernel):
    """In cuBLAS's terms: column-major, C (m by n) = op(A) op(B). Triples are for A, B and C."""

    sizes: tuple[int, int, int, int]  # m, n, k, batch
    operations: tuple[Operation, ...]
    leading: tuple[int, ...]
    batch_strides: tuple[int, ...]
    uses_tf32: bool
    purpose: str = ""  # if it multiplies other matrices than the op's own

    @property
    def strategy(self) -> str:
        notes = ", ".join(filter(None, ("TF32" * self.uses_tf32, self.purpose)))
        return f"cuBLAS GEMM ({notes})" if notes else "cuBLAS GEMM"


@dataclass(frozen=True)
class GemmLayout:
    """A way to see the three tensors as matrices."""

    orders: Orders
    m_side: Role  # the side that is contiguous in the result
    in_place: tuple[Strides | None, ...]  # None for a tensor that must be permuted
    padding: int = 1  # a multiple to which the copies' sides are filled up; then all are copies

    def sides(self, problem: Contraction) -> Sides:
        batch, *others = problem.sides
        return Sides(batch, *(round_up(side, self.padding) for side in others))


def shortest_side(problem: Contraction) -> int:
    return min(problem.sides[1:])


def suits_cublas(problem: Contraction) -> bool:
    *operands, dtype = problem.arithmetic.dtypes
    return (
        (problem.arithmetic.multiplies_halves or (dtype.kind in "fc" and operands == [dtype] * 2))
        and shortest_side(problem) >= _SHORTEST_SIDE
        and max(problem.sides) * dtype.itemsize <= MOST_LEADING_BYTES
        and problem.sides.batch <= LARGEST_BATCH
        and all(
            problem.sizes[t] == problem.elements(t)
            and all(problem.axes[i].strides[t] for i in problem.axes_in(*roles))
            for t, roles in ROLES_IN.items()
        )
    )


def has_type(problem: Contraction, target: Target) -> bool:
    return problem.arithmetic.dtypes[LHS].name != "bfloat16" or target.capability >= 80


def matrix_strides(problem: Contraction, tensor: int, orders: Orders) -> Strides | None:
    """The stride of each side, if the tensor is a batch of matrices as it lies."""
    strides = {}
    for role in ROLES_IN[tensor]:
        axes = [problem.axes[i] for i in orders[role]]
        if any(b.strides[tensor] != a.strides[tensor] * a.extent for a, b in pairwise(axes)):
            return None
        strides[role] = axes[0].strides[tensor] if axes else 0
    leading = max(stride for role, stride in strides.items() if role is not Role.BATCH)
    fits = leading * problem.itemsize(tensor) <= MOST_LEADING_BYTES
    return strides if fits and strides[Role.BATCH] != 1 else None


def side_of(tensor: int) -> Role:
    return Role.M if tensor == LHS else Role.N


def _untransposed_inner(tensor: int, m_side: Role) -> Role:
    return m_side if side_of(tensor) == m_side else Role.K


def _layout(problem: Contraction, orders: Orders, m_side: Role) -> GemmLayout:
    in_place = [matrix_strides(problem, tensor, orders) for tensor in (LHS, RHS, OUT)]
    for tensor, strides in enumerate(in_place):
        if strides is None:
            continue
        if tensor == OUT:
            usable = strides[m_side] == 1
        else:  # cuBLAS conjugates only what it also transposes
            untransposed = strides[_untransposed_inner(tensor, m_side)] == 1
            usable = not (untransposed and problem.arithmetic.conjugate[tensor])
        in_place[tensor] = strides if usable else None
    return GemmLayout(orders, m_side, tuple(in_place))


def _permuting_seconds(problem: Contraction, layout: GemmLayout, target: Target) -> float:
    passes = (1, 1, 1 + problem.arithmetic.accumulates)
    return sum(
        passes[tensor] * permute_seconds(problem.tensor_bytes[tensor], target)
        for tensor, strides in enumerate(layout.in_place)
        if strides is None
    )


def side_orders(problem: Contraction) -> Iterator[Orders]:
    """Each side follows the order of a tensor that has it."""
    choices = [
        {
            tuple(memory_order(problem.axes, tensor, problem.axes_in(role))): None
            for tensor, roles in ROLES_IN.items()
            if role in roles
        }
        for role in Role
    ]
    return (dict(zip(Role, orders, strict=True)) for orders in product(*choices))


def best_layout(problem: Contraction, target: Target) -> GemmLayout:
    """The least data is permuted."""
    layouts = (
        _layout(problem, orders, m_side)
        for orders in side_orders(problem)
        for m_side in (Role.M, Role.N)
    )
    return min(layouts, key=lambda layout: _permuting_seconds(problem, layout, target))


def gains_by_padding(sides: Sides, dtype: np.dtype) -> bool:
    """cuBLAS's fast float64 kernels need even sides. The other types hardly mind."""
    batch, m, n, k = sides
    return (
        dtype == np.float64
        and any(side % 2 for side in (m, n, k))
        and min(m, n, k) >= _SHORTEST_PADDED_SIDE
        and batch * (m * k + k * n + m * n) * dtype.itemsize <= _MOST_PADDED_BYTES
    )


def padded_layouts(problem: Contraction, layout: GemmLayout) -> Iterator[GemmLayout]:
    if gains_by_padding(problem.sides, problem.arithmetic.dtypes[OUT]):
        yield replace(layout, in_place=(None,) * 3, padding=_PADDING)


def gemm_seconds(problem: Contraction, layout: GemmLayout, target: Target) -> float:
    is_padded = layout.padding > 1
    zeroing = is_padded * sum(problem.tensor_bytes[:OUT]) / target.bandwidth
    copying = zeroing + _permuting_seconds(problem, layout, target)
    return product_seconds(problem, target, is_padded) + copying


def product_seconds(problem: Contraction, target: Target, is_padded: bool = False) -> float:
    """Of the GEMM alone."""
    _, m, n, k = problem.sides
    # cuBLAS works on large tiles, and each takes a while to start and to write.
    start_up = 48 if problem.arithmetic.dtypes[OUT] == np.float64 else 24  # as a length of K
    padding = round_up(m, 64) / m * round_up(n, 32) / n * (round_up(k, 16) + start_up) / k
    if not is_padded and any(side * problem.itemsize(LHS) % 16 for side in (m, n, k)):
        if problem.arithmetic.multiplies_halves:
            padding *= _UNALIGNED_HALF_SLOWDOWN
        elif problem.arithmetic.dtypes[OUT].kind == "f":
            padding *= _UNALIGNED_SLOWDOWN
    is_complex = problem.arithmetic.dtypes[OUT].kind == "c"
    if is_complex and problem.arithmetic.compute == TF32 and target.has_fast_tf32:
        padding *= _COMPLEX_TF32_SLOWDOWN
    memory, compute = roofline_of(problem, target)
    return 2 * LAUNCH_SECONDS + max(compute * padding, memory / _SHARE_OF_BANDWIDTH)


def scratch(target: Target) -> Buffer:
    """Of the size that cuBLAS's manual recommends."""
    return Buffer("scratch", (32 if target.capability >= 90 else 4) * KIB * KIB, np.dtype("uint8"))


def laid_out(problem: Contraction, tensor: int, order: Sequence[int], stride: int) -> list[Axis]:
    """From the tensor to a copy that has these axes densely in `order`, from `stride` up."""
    axes = []
    for extent, strides in (problem.axes[i] for i in order):
        axes.append(Axis(extent, (strides[tensor], stride)))
        stride *= extent
    return axes


def _packed(
    problem: Contraction, tensor: int, layout: GemmLayout
) -> tuple[Strides, tuple[Axis, ...]]:
    """A temporary that cuBLAS can take: its strides, and the axes from the tensor to it."""
    if tensor == OUT:
        inner = layout.m_side
    else:  # keeping the innermost axis innermost makes for the longest runs
        innermost = memory_order(problem.axes, tensor, range(len(problem.axes)))[0]
        inner = Role.K if problem.roles[innermost] == Role.K else side_of(tensor)
    (outer,) = set(ROLES_IN[tensor]) - {inner, Role.BATCH}
    strides, axes, stride = {}, [], 1
    for role in (inner, outer, Role.BATCH):
        strides[role] = stride
        axes += laid_out(problem, tensor, layout.orders[role], stride)
        stride *= layout.sides(problem)[role]
    return strides, merge_axes(axes)


def _packing(
    problem: Contraction, tensor: int, layout: GemmLayout, moved: Permutation, source: str
) -> Step:
    """An operand's padding is zero, since it takes part in the sums."""
    sides = layout.sides(problem)
    size, is_zeroed = prod(sides[x] for x in ROLES_IN[tensor]), tensor != OUT and layout.padding > 1
    return Step(
        permute_kernel(moved),
        (source,),
        (Buffer(f"packed {source}", size, moved.dtype, is_zeroed),),
    )


def _widening(scalars: Sequence[Buffer]) -> tuple[Step, ...]:
    """cuBLAS takes alpha and beta in the type of its sums."""
    builder = LoopBuilder(())
    for scalar in scalars:
        wide, start = Buffer(f"wide_{scalar.name}", 1, FLOAT32), builder.offset(())
        builder.store(wide, start, load(scalar, start).astype(FLOAT32))
    return map_steps(builder.build(scalars))


def gemm_plan(
    problem: Contraction, layout: GemmLayout, target: Target, names: Sequence[str]
) -> Plan:
    arithmetic = problem.arithmetic
    dtype = arithmetic.dtypes[OUT]
    steps, reads, operations, leading, batch_strides = [], [], [], [], []
    a, b = (LHS, RHS) if layout.m_side == Role.M else (RHS, LHS)
    for tensor in (a, b):
        name, strides, conjugate = (
            names[tensor],
            layout.in_place[tensor],
            arithmetic.conjugate[tensor],
        )
        if strides is None:
            strides, axes = _packed(problem, tensor, layout)
            packing = Permutation(axes, arithmetic.dtypes[tensor], conjugate)
            steps.append(_packing(problem, tensor, layout, packing, name))
            name, conjugate = steps[-1].writes[0].name, False
        transposed = strides[_untransposed_inner(tensor, layout.m_side)] != 1
        reads.append(name)
        operations.append(Operation(transposed + conjugate))
        leading.append(max(strides[side_of(tensor)], strides[Role.K]))
        batch_strides.append(strides[Role.BATCH])

    into = "into" if arithmetic.accumulates else None
    strides, unpack = layout.in_place[OUT], []
    if strides is None:
        strides, axes = _packed(problem, OUT, layout)
        if into:
            steps.append(_packing(problem, OUT, layout, Permutation(axes, dtype), into))
            into = "packed into"
        backwards = merge_axes(Axis(extent, pair[::-1]) for extent, pair in axes)
        unpack = [permute_step(Permutation(backwards, dtype), "product", "result")]
    leading.append(strides[side_of(b)])
    batch_strides.append(strides[Role.BATCH])

    sides = layout.sides(problem)
    sizes = sides[side_of(a)], sides[side_of(b)], sides.k, sides.batch
    tf32 = arithmetic.compute == TF32 and target.tf32_rate > 0 and not arithmetic.multiplies_halves
    kernel = Gemm(problem, sizes, tuple(operations), tuple(leading), tuple(batch_strides), tf32)
    constants: tuple[Constant, ...] = ()
    if arithmetic.scales:
        scalars = tuple(Buffer(name, 1, dtype) for name in ("alpha", "beta"))
        if is_half(dtype):
            steps += _widening(scalars)
            scalars = steps[-1].writes
        reads += [scalar.name for scalar in scalars]
        constants = () if arithmetic.accumulates else (Constant("beta", 0, dtype),)
    out = Buffer("product" if unpack else "result", sides.batch * sides.m * sides.n, dtype)
    gemm = Step(kernel, tuple(reads), (out, scratch(target)), into)
    return Plan((*steps, gemm, *unpack), constants)
