"""Making the planner choose one method of decomposition, whatever the sizes."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

from tenferro_jax._plan.linalg import choose, methods
from tenferro_jax._plan.linalg.library import SubspaceIteration
from tenferro_jax._plan.linalg.times import NEVER, Time
from tests.support.backends import on_kernels, portably


def _forget_plans():
    for planner in choose.plan_decompositions, choose.plan_leading, choose.plan_values:
        planner.cache_clear()


@contextmanager
def forcing(method, budget=60):
    """The method is "kernels", "library", "subspace", or "tree" where that fits."""

    def together(stack, target):
        is_ours = not methods.TREE.fits(stack, target) if method == "tree" else method == "kernels"
        return Time(0, 0) if is_ours else NEVER

    def alone(stack, target):
        among = [methods.TREE] * (method == "tree") + [methods.CUSOLVER, methods.LAYERED_GRAM]
        return next(x for x in among if x.fits(stack, target)), 1

    def iteration(stack, keep, *_):
        return SubspaceIteration(stack, keep, 4, budget) if method == "subspace" else None

    stand_ins = {"time_together": together, "best_alone": alone, "_iteration": iteration}
    stand_ins["least_seconds"] = lambda *_: 0 if method in ("kernels", "tree") else 1e9
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(choose, **stand_ins))
        stack.callback(_forget_plans)
        _forget_plans()
        yield


def by(method, fn, *args):
    """The method is "portable", or one that `forcing` takes."""
    with nullcontext() if method == "portable" else forcing(method):
        return (portably if method == "portable" else on_kernels)(lambda *xs: fn(*xs), *args)
