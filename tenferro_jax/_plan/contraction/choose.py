"""Choosing how to run a contraction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.contraction import cublas, eager, tiled
from tenferro_jax._plan.contraction.direct import EmptySum, direct_kernel, is_small, takes_direct
from tenferro_jax._plan.contraction.real import complex_tf32, emulated, three_products
from tenferro_jax._plan.contraction.roofline import roofline, roofline_of
from tenferro_jax._plan.contraction.streamed import (
    StreamedConfig,
    streamed_configs,
    streamed_kernel,
    suits_streaming,
)
from tenferro_jax._plan.contraction.unstaged import (
    Unstaged,
    UnstagedConfig,
    suits_unstaged,
    unstaged_configs,
    unstaged_seconds,
)
from tenferro_jax._plan.contraction.warp_tile import tiled_atom
from tenferro_jax._plan.problem import (
    LHS,
    OUT,
    RHS,
    Axis,
    ComputeType,
    Contraction,
    Sides,
    merge_axes,
)
from tenferro_jax._plan.steps import LAUNCH_SECONDS, Buffer, Constant, Plan, Step, StepKernel
from tenferro_jax._plan.target import Target
from tenferro_jax._scalar import wide_dtype

MATRIX_SIDE = 64  # from here on a product is likely to go to cuBLAS
_LARGE_MATRIX_SIDE = 256  # a plain product this large is what cuBLAS is made for
_SHORTEST_STREAMED = 40e-6  # seconds; its blocks need several tiles each
_NEAR_ROOFLINE = 1.12


class Candidate(NamedTuple):
    seconds: float  # an estimate
    build: Callable[[], Plan | None]  # None if, once padded, it does not fit the GPU


@planned.latest(4096)
def plan_contraction(problem: Contraction, target: Target) -> Plan:
    if problem.sizes[OUT] == 0:
        return Plan()
    if 0 in problem.sizes:
        return Plan((_empty_sum(problem),))
    if (choice := _eager_choice(problem, target)) and choice.layout:
        return eager.eager_gemm_plan(problem, choice.layout, target)
    if choice or takes_direct(problem):
        return Plan(_final_steps(problem, direct_kernel(problem, target), ("lhs", "rhs")))
    if plan := _fastest_that_fits(candidates(problem, target)):
        return plan
    problem, names = _with_m_longer(problem)
    plan = _fastest_that_fits(_tiled(problem, tiled.small_configs(problem, target), target, names))
    assert plan is not None
    return plan


def _fastest_that_fits(options: Iterable[Candidate]) -> Plan | None:
    ranked = sorted(options, key=lambda candidate: candidate.seconds)
    return next(filter(None, (candidate.build() for candidate in ranked)), None)


@planned.latest(4096)
def estimated_seconds(problem: Contraction, target: Target) -> float:
    """For a contraction that is not empty. Networks ask often, so the search is short."""
    if is_small(problem):
        return LAUNCH_SECONDS
    if choice := _eager_choice(problem, target):
        return choice.seconds
    fastest = min(candidate.seconds for candidate in candidates(problem, target, is_thorough=False))
    return fastest + eager.COMPILE_PRICE * problem.arithmetic.is_eager


def candidates(problem: Contraction, target: Target, is_thorough: bool = True) -> list[Candidate]:
    """Every specialised way to run a contraction that is not empty."""
    problem, names = _with_m_longer(problem)
    found = _as_real_matrices(problem, target, names)
    if cublas.suits_cublas(problem) and cublas.has_type(problem, target):
        layout = cublas.best_layout(problem, target)
        needs_temporaries = not all(layout.in_place)
        if not (needs_temporaries and _is_memory_bound(problem, target)):
            found += [
                Candidate(
                    cublas.gemm_seconds(problem, x, target),
                    partial(cublas.gemm_plan, problem, x, target, names),
                )
                for x in (layout, *cublas.padded_layouts(problem, layout))
            ]
            if not needs_temporaries and cublas.shortest_side(problem) >= _LARGE_MATRIX_SIDE:
                return found

    found += _tiled(problem, tiled.tiled_configs(problem, target), target, names)
    if is_thorough and suits_unstaged(problem):
        found += _unstaged(problem, target, names)
    best = min(candidate.seconds for candidate in found)
    if is_thorough and suits_streaming(problem, target) and _leaves_room(problem, best, target):
        for config, seconds in streamed_configs(problem, target).items():
            found += [Candidate(seconds, partial(streamed_plan, problem, config, target, names))]
    return found


def _as_real_matrices(
    problem: Contraction, target: Target, names: Sequence[str]
) -> list[Candidate]:
    """The plans that copy operands into a form that the tensor cores are faster on."""
    dtype, compute = problem.arithmetic.dtypes[LHS], problem.arithmetic.compute
    return [
        Candidate(method.seconds(problem, target), partial(method.plan, problem, target, names))
        for method in (complex_tf32, emulated, three_products)
        if method.suits(problem.sides, dtype, compute, target)
        and cublas.suits_cublas(problem)
        and not _is_memory_bound(problem, target)
    ]


def temporary_bytes(sides: Sides, dtype: np.dtype, compute: ComputeType, target: Target) -> int:
    """The most that those plans take, without cuBLAS's workspace; 0 if there can be none."""
    batch, m, n, k = sides
    lhs, rhs, out = (batch * size * dtype.itemsize for size in (m * k, n * k, m * n))
    if complex_tf32.suits(sides, dtype, compute, target):
        return lhs + rhs + out + max(lhs, rhs)
    if emulated.suits(sides, dtype, compute, target):
        return emulated.workspace_bytes(sides, dtype, compute, target)
    if three_products.suits(sides, dtype, compute, target):
        return (lhs + rhs + out) * 3 // 2
    if cublas.gains_by_padding(sides, dtype):
        return (lhs + rhs + out) * 9 // 8
    # Small factors that a network fuses can become large enough to emulate.
    return (lhs + rhs) * 3 // 2 + out if compute.for_result(dtype).is_emulated else 0


def gains_by_emulation(problem: Contraction, target: Target) -> bool:
    """For a problem that allows emulation, against the least that a native product could take."""
    problem, names = _with_m_longer(problem)
    options = _as_real_matrices(problem, target, names)
    return any(option.seconds < max(roofline_of(problem, target)) for option in options)


def _eager_choice(problem: Contraction, target: Target) -> eager.EagerChoice | None:
    """None also where real matrices would save more than their compile is worth."""
    choice = eager.eager_choice(problem, target)
    if choice and problem.arithmetic.compute.operands:
        problem, names = _with_m_longer(problem)
        options = _as_real_matrices(problem, target, names)
        if any(option.seconds + eager.COMPILE_PRICE < choice.seconds for option in options):
            return None
    return choice


def _is_memory_bound(problem: Contraction, target: Target) -> bool:
    """On our kernels, which multiply halves far more slowly than cuBLAS does."""
    if not problem.arithmetic.multiplies_halves:
        return roofline_of(problem, target).is_memory_bound
    rate = tiled_atom(problem.arithmetic, target).rate or target.fp32_rate
    return roofline(problem.bytes, problem.flops, rate, target).is_memory_bound


def _with_m_longer(problem: Contraction) -> tuple[Contraction, tuple[str, str]]:
    """The problem with M at least N, and the names of the operands in its order."""
    m = problem.sides.m, problem.tensor_bytes[LHS]
    n = problem.sides.n, problem.tensor_bytes[RHS]
    return (problem.swapped(), ("rhs", "lhs")) if n > m else (problem, ("lhs", "rhs"))


def _tiled(
    problem: Contraction, options: Iterable[tiled.TiledConfig], target: Target, names: Sequence[str]
) -> list[Candidate]:
    return [
        Candidate(
            tiled.tiled_seconds(problem, x, target), partial(tiled_plan, problem, x, target, names)
        )
        for x in options
    ]


def _unstaged(problem: Contraction, target: Target, names: Sequence[str]) -> list[Candidate]:
    return [
        Candidate(unstaged_seconds(problem, x, target), partial(unstaged_plan, problem, x, names))
        for x in unstaged_configs(problem, target)
    ]


def _leaves_room(problem: Contraction, seconds: float, target: Target) -> bool:
    """Whether a plan that takes so long is worth a search for a streamed one."""
    return seconds > max(_SHORTEST_STREAMED, _NEAR_ROOFLINE * max(roofline_of(problem, target)))


def _result(problem: Contraction) -> tuple[Buffer]:
    return (Buffer("result", problem.sizes[OUT], problem.arithmetic.dtypes[OUT]),)


def _empty_sum(problem: Contraction) -> Step:
    # Not even an infinite alpha changes an empty sum.
    kernel = EmptySum(replace(problem, arithmetic=replace(problem.arithmetic, scales=False)))
    beta, into = ("beta", "into") if problem.arithmetic.accumulates else (None, None)
    return Step(kernel, (beta,), _result(problem), into)


def _final_steps(
    problem: Contraction, kernel: StepKernel, names: Sequence[str], *scratch: Buffer
) -> tuple[Step, ...]:
    """The steps by which a kernel of ours writes the result."""
    arithmetic = problem.arithmetic
    beta, into = ("beta", "into") if arithmetic.accumulates else (None, None)
    before: tuple[Step, ...] = ()
    if problem.elements(OUT) < problem.sizes[OUT]:  # it writes a diagonal only
        before, into = (_empty_sum(problem),), "result"
    reads = (*names, "alpha" if arithmetic.scales else None, beta)
    return (*before, Step(kernel, reads, (*_result(problem), *scratch), into))


def tiled_plan(
    problem: Contraction, config: tiled.TiledConfig, target: Target, names: Sequence[str]
) -> Plan | None:
    if config.split_k == 1:
        kernel = tiled.tiled_kernel(problem, config, target)
        return Plan(_final_steps(problem, kernel, names)) if kernel.blocks_per_sm else None

    share, total = _split_along_k(problem, config.split_k)
    kernel = tiled.tiled_kernel(share, config, target)
    if not kernel.blocks_per_sm:
        return None
    partials = Buffer("partials", total.sizes[LHS], total.arithmetic.dtypes[LHS])
    reads, adding = ("partials", "one"), None
    if suits_unstaged(problem) and suits_unstaged(total) and not problem.arithmetic.is_eager:
        # In so small a contraction, adding the partial results takes much of the time.
        adding = _fastest_that_fits(_unstaged(total, target, reads))
    last = adding.steps if adding else _final_steps(total, direct_kernel(total, target), reads)
    return Plan(
        (Step(kernel, (*names, None, None), (partials,)), *last),
        (Constant("one", 1, total.arithmetic.dtypes[RHS]),),
    )


def _split_along_k(problem: Contraction, split_k: int) -> tuple[Contraction, Contraction]:
    """One block's share of K, with a dense partial result, and the sum of those results."""
    part_axes, total_axes, size = [], [], 1
    for extent, (lhs, rhs, out) in problem.axes:
        part_axes.append(Axis(extent, (lhs, rhs, size if out else 0)))
        if out:
            total_axes.append(Axis(extent, (size, 0, out)))
            size *= extent
    total_axes.append(Axis(split_k, (size, 0, 0)))

    arithmetic = problem.arithmetic
    (lhs_dtype, rhs_dtype, result), real = arithmetic.dtypes, arithmetic.accumulator
    unrounded = np.result_type(real, wide_dtype(result))
    adding = replace(arithmetic, dtypes=(unrounded, real, result), conjugate=(False, False))
    dtypes = lhs_dtype, rhs_dtype, unrounded
    one_split = replace(arithmetic, dtypes=dtypes, scales=False, accumulates=False)
    return (
        Contraction(tuple(part_axes), (problem.sizes[LHS], problem.sizes[RHS], size), one_split),
        Contraction(merge_axes(total_axes), (split_k * size, 1, problem.sizes[OUT]), adding),
    )


def unstaged_plan(problem: Contraction, config: UnstagedConfig, names: Sequence[str]) -> Plan:
    return Plan(_final_steps(problem, Unstaged(problem, config), names))


def streamed_plan(
    problem: Contraction, config: StreamedConfig, target: Target, names: Sequence[str]
) -> Plan | None:
    kernel = streamed_kernel(problem, config, target)
    counters = Buffer("counters", config.group_size, np.dtype("uint32"), zeroed=True)
    return Plan(_final_steps(problem, kernel, names, counters)) if kernel else None
