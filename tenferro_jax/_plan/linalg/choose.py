"""Which method decomposes which matrices."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.linalg.grouped import MOST_STACKS, GroupedTime, grouped_seconds, plan_group
from tenferro_jax._plan.linalg.library import (
    CuSolver,
    KeepLeading,
    LayeredGram,
    SmallValues,
    SubspaceIteration,
)
from tenferro_jax._plan.linalg.problem import FACTOR_COUNTS, Stack, factor_sizes
from tenferro_jax._plan.linalg.small import WARP, plan_small, small_seconds
from tenferro_jax._plan.steps import Buffer, Constant, Plan, Step
from tenferro_jax._plan.tables import result_name
from tenferro_jax._plan.target import Target

# Shares of the dense method's time. A flat spectrum wastes the first, and none more than the other.
_FIRST_ROUND_SHARE = 0.25
_ITERATION_SHARE = 0.5

_COMPILE_SECONDS = 2  # of the XLA program round a library's method, for each shape
_ALWAYS_OURS = 1024  # a side up to which nothing takes that long


def _library_method(stack: Stack) -> LayeredGram | CuSolver:
    return LayeredGram(stack) if stack.kind == "svd" else CuSolver(stack)


def _kernel_seconds(stack: Stack, target: Target) -> GroupedTime:
    return (small_seconds if stack.longer <= WARP else grouped_seconds)(stack, target)


def _for_warps(stacks: tuple[Stack, ...], ours: list[int], target: Target) -> list[int]:
    """A few small matrices beside large ones cost less in the same launches than in their own."""
    small = [i for i in ours if stacks[i].longer <= WARP]
    are_many = sum(stacks[i].batch for i in small) > 2 * target.multiprocessors
    return small if are_many or len(small) == len(ours) else []


def _divide(stacks: tuple[Stack, ...], target: Target) -> tuple[list[int], list[int], float]:
    """The positions of the stacks for the library, those for our kernels, and the time.

    Our kernels take all their matrices at once, so the largest bounds their time. The library
    takes one stack after another, and is the faster on a large matrix. So it gets the largest few.
    """
    filled = [i for i, stack in enumerate(stacks) if prod(stack.shape)]
    ours = {i: _kernel_seconds(stacks[i], target) for i in filled}
    order = sorted(filled, key=lambda i: -ours[i].latency)
    library = np.cumsum([0, *(_library_method(stacks[i]).seconds(target) for i in order)])
    latency = np.array([*(ours[i].latency for i in order), 0])
    work = np.cumsum([0, *(ours[i].work for i in reversed(order))])[::-1]
    seconds = library + np.hypot(latency, work)
    count = int(seconds.argmin())
    return order[:count], order[count:], float(seconds[count])


def decomposition_seconds(stack: Stack, target: Target) -> float:
    return _divide((stack,), target)[2]


@planned.latest(256)
def plan_decompositions(stacks: tuple[Stack, ...], target: Target) -> Plan:
    """The results are the first stack's factors, then the second's, and so on."""
    if stacks[0].stands_in and stacks[0].kind == "svd":
        (stack,) = stacks
        return _checked(plan_decompositions((stack._replace(stands_in=""),), target), stack)
    count = FACTOR_COUNTS[stacks[0].kind]
    factors = [stack.buffers(stack.factor_types(), count * i) for i, stack in enumerate(stacks)]
    library, ours, _ = _divide(stacks, target)
    steps = [Step(_library_method(stacks[i]), (f"operand{i}",), factors[i]) for i in library]
    constants: list[Constant] = []
    small = _for_warps(stacks, ours, target)
    large = [i for i in ours if stacks[i].longer > WARP] if small else ours
    for planner, members in (plan_group, large), (plan_small, small):
        for first in range(0, len(members), MOST_STACKS):
            group = members[first : first + MOST_STACKS]
            plan = planner(
                [stacks[i] for i in group],
                [f"operand{i}" for i in group],
                [buffer for i in group for buffer in factors[i]],
                target,
            )
            steps += plan.steps
            constants += plan.constants
    results = tuple(map(result_name, range(count * len(stacks))))
    return Plan(tuple(steps), tuple(constants), results)


def plan_packed(stacks: Sequence[Stack], target: Target) -> Plan | None:
    """For matrices that lie end to end in one buffer, as each of their factors is to.

    The plan has only our kernels, which serve every size. There is none if the library saves so
    much on the largest matrix that compiling for it pays at once.
    """
    largest = max(stacks, key=lambda stack: stack.rows * stack.columns * stack.shorter)
    if largest.longer > _ALWAYS_OURS:
        ours = np.hypot(*_kernel_seconds(largest, target))
        if ours > _library_method(largest).seconds(target) + _COMPILE_SECONDS:
            return None
    sides = np.array([(stack.rows, stack.columns) for stack in stacks]).T
    sizes = [int(x.sum()) for x in factor_sizes(largest.kind, *sides)]
    dtypes = [dtype for _, dtype in largest.factor_types()]
    factors = list(map(Buffer, map(result_name, range(len(sizes))), sizes, dtypes))
    planner = plan_small if max(stack.longer for stack in stacks) <= WARP else plan_group
    plan = planner(stacks, ["operand0"], factors, target)
    return Plan(plan.steps, plan.constants, tuple(factor.name for factor in factors))


@planned.latest(256)
def plan_leading(stack: Stack, keep: int, iterate: bool, has_guess: bool, target: Target) -> Plan:
    """The `keep` largest values, fewer than all, and their vectors."""
    if stack.stands_in:
        plan = plan_leading(stack._replace(stands_in=""), keep, iterate, has_guess, target)
        return _checked(plan, stack, keep)
    writes = stack.buffers(stack.leading_types(keep))
    results = tuple(buffer.name for buffer in writes)
    if not stack.batch:
        return Plan(results=results)

    layered, whole = LayeredGram(stack, keep), decomposition_seconds(stack, target)
    dense = min(whole, layered.seconds(target)) if stack.kind == "svd" else whole
    if iterate and (method := _iteration(stack, keep, dense / stack.batch, target)):
        reads = ("operand0", "operand1")[: 1 + has_guess]
        return Plan((Step(method, reads, writes),), results=results)
    if stack.kind == "svd" and layered.seconds(target) <= whole:
        return Plan((Step(layered, ("operand0",), writes),), results=results)

    # The whole factors take the names of the results until the last step replaces them.
    plan = plan_decompositions((stack,), target)
    last = Step(KeepLeading(stack, keep), plan.results, writes)
    return Plan((*plan.steps, last), plan.constants, results)


def _checked(plan: Plan, stack: Stack, keep: int | None = None) -> Plan:
    writes = stack.buffers(stack.leading_types(keep) if keep else stack.factor_types())
    step = Step(SmallValues(stack, keep or stack.shorter), ("operand0", *plan.results), writes)
    return replace(plan, steps=(*plan.steps, step)) if plan.steps else plan


def _iteration(stack: Stack, keep: int, dense: float, target: Target) -> SubspaceIteration | None:
    """If trying it pays, where the dense method takes `dense` seconds for each matrix."""
    method = SubspaceIteration(stack, keep)
    if 2 * method.width > stack.shorter:
        return None
    block = Stack("qr", 1, stack.longer, method.width, stack.wide_dtype)
    small = block._replace(kind=stack.kind, rows=method.width)
    parts = [block, small] if stack.kind == "eigh" else [block, block, small]
    product = method.product_seconds(target)
    extraction = 2 * product + sum(decomposition_seconds(part, target) for part in parts)
    if method.FIRST_PRODUCTS * product + extraction > _FIRST_ROUND_SHARE * dense:
        return None
    budget = int(_ITERATION_SHARE * dense / product)
    return replace(method, extraction_cost=ceil(extraction / product), budget=budget)
