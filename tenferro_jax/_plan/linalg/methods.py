"""The methods of a whole decomposition: what each takes, how long, and with which steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.linalg.grouped import fits_group, most_staged_rows, plan_group
from tenferro_jax._plan.linalg.library import (
    CuSolver,
    LayeredGram,
    TreeOfQrs,
    flop_seconds,
)
from tenferro_jax._plan.linalg.problem import Stack
from tenferro_jax._plan.linalg.small import WARP, plan_small
from tenferro_jax._plan.linalg.times import NEVER, Time, grouped_time, small_time
from tenferro_jax._plan.linalg.workspace import PANEL
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.steps import Buffer, Plan, Step, StepKernel
from tenferro_jax._plan.target import Target

_TREE_PASSES = 8  # over the matrix, in XLA's steps round the decompositions


class Method(NamedTuple):
    fits: Callable[[Stack, Target], bool]
    time: Callable[[Stack, Target], Time]
    plan: Callable[[Sequence[Stack], Sequence[str], Sequence[Buffer], Target], Plan]


def _one_step(
    fits: Callable[[Stack, Target], bool],
    step: Callable[[Stack, Target], StepKernel],
    seconds: Callable[[Stack, Target], float],
) -> Method:
    def plan(
        stacks: Sequence[Stack], operands: Sequence[str], factors: Sequence[Buffer], target: Target
    ) -> Plan:
        return Plan((Step(step(stacks[0], target), tuple(operands), tuple(factors)),))

    return Method(fits, lambda stack, target: Time(seconds(stack, target), 0), plan)


def _library(step: type[CuSolver | LayeredGram], *kinds: str) -> Method:
    return _one_step(
        lambda stack, _: stack.kind in kinds,
        lambda stack, _: step(stack),
        lambda stack, target: step(stack).seconds(target),
    )


def _tree(stack: Stack, target: Target) -> TreeOfQrs:
    """Each level costs its latency, so the leaves are as tall as shared memory allows."""
    rows = most_staged_rows(stack.wide_dtype.itemsize, target) // PANEL * PANEL
    return TreeOfQrs(stack, ceil_div(stack.longer, rows))


def _fits_tree(stack: Stack, target: Target) -> bool:
    """A tree does not give LAPACK's signs, and the QR of a wide matrix has no use for one."""
    if stack.kind == "qr" and (stack.stands_in or stack.rows < stack.columns):
        return False
    tree = _tree(stack, target)
    return tree.count > 1 and tree.leaf_rows >= 2 * stack.shorter


def _tree_seconds(stack: Stack, target: Target) -> float:
    tree = _tree(stack, target)
    product = stack.product_flops(stack.shorter) * flop_seconds(target)
    joining = product + _TREE_PASSES * stack.bytes / target.bandwidth
    return joining + sum(map(partial(least_seconds, target=target), (tree.leaves, tree.root)))


# These take any number of stacks in the same launches.
WARPS = Method(lambda stack, _: stack.longer <= WARP, small_time, plan_small)
BLOCKS = Method(fits_group, grouped_time, plan_group)
# These are XLA programs, for one stack.
CUSOLVER, LAYERED_GRAM = _library(CuSolver, "qr", "eigh"), _library(LayeredGram, "svd")
TREE = _one_step(_fits_tree, _tree, _tree_seconds)

TOGETHER, ALONE = (WARPS, BLOCKS), (CUSOLVER, LAYERED_GRAM, TREE)


@planned.latest(4096)
def time_together(stack: Stack, target: Target) -> Time:
    """On the first of our kernels that takes it."""
    fitting = (method.time(stack, target) for method in TOGETHER if method.fits(stack, target))
    return next(fitting, NEVER)


@planned.latest(4096)
def best_alone(stack: Stack, target: Target) -> tuple[Method, float]:
    timed = [(x, x.time(stack, target).seconds) for x in ALONE if x.fits(stack, target)]
    return min(timed, key=lambda each: each[1])


def least_seconds(stack: Stack, target: Target) -> float:
    return min(time_together(stack, target).seconds, best_alone(stack, target)[1])
