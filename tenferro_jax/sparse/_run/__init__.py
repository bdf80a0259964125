"""Running a recipe: traced into primitives, in NumPy, or on the session's stream.

XLA would compile for each new structure, so concrete tensors of floats take one of the last two.
`runner_for` is the one place that chooses.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._plan.cache import planned
from tenferro_jax._runtime.device import local_capability
from tenferro_jax.cuda._direct.stream import direct_stream
from tenferro_jax.sparse._plan.steps import Recipe
from tenferro_jax.sparse._run.host import HostRunner
from tenferro_jax.sparse._run.runner import Compiled, Runner
from tenferro_jax.sparse._run.session import SessionRunner
from tenferro_jax.sparse._run.traced import TracedRunner
from tenferro_jax.sparse._run.values import Values

HOST, TRACED = HostRunner(), TracedRunner()

Planner = Callable[..., Recipe]


@cache
def eager_runner() -> Runner | None:
    if jax.default_backend() == "cpu":
        return HOST
    return SessionRunner(direct_stream()) if local_capability() else None


def runner_for(*operands: Values) -> Runner:
    # The eager runners' results go to the first device, and not where these two would send them.
    if jax.default_device.value is not None or not jax.sharding.get_abstract_mesh().empty:
        return TRACED
    dtypes = "fdFD" if jax.enable_x64.value else "fF"
    for x in operands:
        if not x.is_plain(dtypes):
            return TRACED
    runner = eager_runner() or TRACED
    # On a GPU, work on a tensor that a traced function closes over belongs to its program.
    return TRACED if runner is not HOST and is_under_transform() else runner


class _Prepared(NamedTuple):
    outcome: Any
    runner: Runner
    compiled: Compiled


@planned
def _prepared(
    runner: Runner, planner: Planner, arguments: tuple[Any, ...], *dtypes: np.dtype
) -> _Prepared:
    recipe = planner(*arguments)
    if (compiled := runner.compile(recipe, dtypes)) is None:
        runner, compiled = TRACED, TRACED.compile(recipe, dtypes)
    return _Prepared(recipe.outcome, runner, compiled)


def run_on(
    runner: Runner, planner: Planner, arguments: tuple[Any, ...], operands: Sequence[Values]
) -> tuple[Any, list[Values]]:
    """The outcome of the recipe that `planner(*arguments)` gives, and its results."""
    outcome, runner, compiled = _prepared(runner, planner, arguments, *[x.dtype for x in operands])
    return outcome, list(map(runner.wrap, compiled(list(map(runner.take, operands)))))


def run(planner: Planner, arguments: tuple[Any, ...], *operands: Values) -> tuple[Any, Values]:
    """For a recipe with one result."""
    outcome, (result,) = run_on(runner_for(*operands), planner, arguments, operands)
    return outcome, result
