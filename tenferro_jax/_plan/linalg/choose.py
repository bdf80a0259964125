"""Which method decomposes which matrices."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.linalg.grouped import MOST_STACKS
from tenferro_jax._plan.linalg.library import (
    KeepLeading,
    LayeredGram,
    SmallValues,
    SubspaceIteration,
)
from tenferro_jax._plan.linalg.methods import (
    BLOCKS,
    WARPS,
    best_alone,
    least_seconds,
    time_together,
)
from tenferro_jax._plan.linalg.problem import FACTOR_COUNTS, Stack, factor_sizes
from tenferro_jax._plan.linalg.times import combined
from tenferro_jax._plan.steps import Buffer, Constant, Plan, Step
from tenferro_jax._plan.tables import result_name
from tenferro_jax._plan.target import Target

# Shares of the dense method's time. A flat spectrum wastes the first, and none more than the other.
_FIRST_ROUND_SHARE = 0.25
_ITERATION_SHARE = 0.5

_COMPILE_SECONDS = 2  # of the XLA program round a library's method, for each shape
_ALWAYS_OURS = 640  # a side that every card's kernels take, in far less time


def _for_warps(stacks: tuple[Stack, ...], ours: list[int], target: Target) -> list[int]:
    """A few small matrices beside large ones cost less in the same launches than in their own."""
    small = [i for i in ours if WARPS.fits(stacks[i], target)]
    are_many = sum(stacks[i].batch for i in small) > 2 * target.multiprocessors
    return small if are_many or len(small) == len(ours) else []


def _divide(stacks: tuple[Stack, ...], target: Target) -> tuple[list[int], list[int]]:
    """The positions of the stacks that go alone, and of those that go together.

    Our kernels take all their matrices at once, so the largest bounds their time. The other methods
    take one stack after another, and are the faster on a huge matrix. So they get the largest few.
    """
    filled = [i for i, stack in enumerate(stacks) if prod(stack.shape)]
    ours = {i: time_together(stacks[i], target) for i in filled}
    order = sorted(filled, key=lambda i: -ours[i].latency)
    alone = np.cumsum([0, *(best_alone(stacks[i], target)[1] for i in order)])
    latency = np.array([*(ours[i].latency for i in order), 0])
    work = np.cumsum([0, *(ours[i].work for i in reversed(order))])[::-1]
    count = int((alone + combined(latency, work)).argmin())
    return order[:count], order[count:]


@planned.latest(256)
def plan_decompositions(stacks: tuple[Stack, ...], target: Target) -> Plan:
    """The results are the first stack's factors, then the second's, and so on."""
    if stacks[0].stands_in and stacks[0].kind != "qr":
        (stack,) = stacks
        return _checked(plan_decompositions((stack._replace(stands_in=""),), target), stack)
    count = FACTOR_COUNTS[stacks[0].kind]
    factors = [stack.buffers(stack.factor_types(), count * i) for i, stack in enumerate(stacks)]
    alone, together = _divide(stacks, target)
    small = _for_warps(stacks, together, target)
    groups = [(best_alone(stacks[i], target)[0], [i]) for i in alone]
    for method, members in (BLOCKS, sorted({*together} - {*small})), (WARPS, small):
        firsts = range(0, len(members), MOST_STACKS)
        groups += [(method, members[first : first + MOST_STACKS]) for first in firsts]
    steps: list[Step] = []
    constants: list[Constant] = []
    for method, group in groups:
        plan = method.plan(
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
    """For packed matrices. Each of their factors lies end to end too.

    The plan has only our kernels. There is none if they cannot take a matrix, or if another method
    saves so much on it that compiling pays at once.
    """
    for stack in stacks:
        if stack.longer > _ALWAYS_OURS and (
            time_together(stack, target).seconds > best_alone(stack, target)[1] + _COMPILE_SECONDS
        ):
            return None
    sides = np.array([(stack.rows, stack.columns) for stack in stacks]).T
    sizes = [int(x.sum()) for x in factor_sizes(stacks[0].kind, *sides)]
    dtypes = [dtype for _, dtype in stacks[0].factor_types()]
    factors = list(map(Buffer, map(result_name, range(len(sizes))), sizes, dtypes))
    method = WARPS if all(WARPS.fits(stack, target) for stack in stacks) else BLOCKS
    plan = method.plan(stacks, ["operand0"], factors, target)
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

    layered, whole = LayeredGram(stack, keep), least_seconds(stack, target)
    dense = min(whole, layered.seconds(target)) if stack.kind == "svd" else whole
    if iterate and (method := _iteration(stack, keep, dense / stack.batch, target)):
        reads = ("operand0", "operand1")[: 1 + has_guess]
        return Plan((Step(method, reads, writes),), results=results)
    if stack.kind == "svd" and layered.seconds(target) <= whole:
        return Plan((Step(layered, ("operand0",), writes),), results=results)

    # The whole factors take the names of the results until the last step replaces them.
    stack, plan = _with_few_vectors(stack, keep, target)
    last = Step(KeepLeading(stack, keep), plan.results, writes)
    return Plan((*plan.steps, last), plan.constants, results)


@planned.latest(256)
def plan_values(stack: Stack, target: Target) -> Plan:
    _, plan = _with_few_vectors(stack, 0, target)
    return replace(plan, results=(plan.results[stack.kind == "svd"],))


def _with_few_vectors(stack: Stack, count: int, target: Target) -> tuple[Stack, Plan]:
    """The stack says how many it has: all, unless the method can leave some out."""
    method = WARPS if WARPS.fits(stack, target) else BLOCKS
    if not prod(stack.shape) or (method is WARPS and count) or _divide((stack,), target)[0]:
        return stack, plan_decompositions((stack,), target)
    stack = stack._replace(vectors=count)
    factors = [x._replace(size=max(x.size, 1)) for x in stack.buffers(stack.factor_types())]
    plan = method.plan([stack], ["operand0"], factors, target)
    return stack, replace(plan, results=tuple(factor.name for factor in factors))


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
    extraction = 2 * product + sum(least_seconds(part, target) for part in parts)
    if method.FIRST_PRODUCTS * product + extraction > _FIRST_ROUND_SHARE * dense:
        return None
    budget = int(_ITERATION_SHARE * dense / product)
    return replace(method, extraction_cost=ceil(extraction / product), budget=budget)
