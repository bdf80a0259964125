"""The path of `optimize="auto"`: of a few that path finders propose, the fastest on a GPU.

They count flops, but most steps wait for memory. So our own cost model judges.
"""

from collections.abc import Iterator
from typing import Any

import opt_einsum

from tenferro_jax._ops.core.arguments import MOST_AXES
from tenferro_jax._ops.core.precision import Numerics
from tenferro_jax._ops.core.subscripts import Equation
from tenferro_jax._ops.network.paths import Path, find_route
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.network import planned_seconds
from tenferro_jax._plan.network.stems import roofline_seconds
from tenferro_jax._plan.network.tree import Tree
from tenferro_jax._plan.steps import LAUNCH_SECONDS
from tenferro_jax._plan.target import Target

_MOST_FOR_DP, _MOST_FOR_OUTER_PRODUCTS = 10, 8  # tensors; the searches are exponential in them
_MARGIN = 1.03  # by which another path must beat opt_einsum's own choice
_ROOFLINE_SLACK = 3  # a path whose quick estimate is so many times the best is not planned
_FREE_ELEMENTS = 1 << 26  # up to which an intermediate may outgrow those of opt_einsum's choice
# cotengra takes some 7 ms for each subtree, so it searches for as long as ten runs would take.
_SUBTREES_PER_SECOND, _FEWEST_SUBTREES, _MOST_SUBTREES = 1500, 5, 200


@planned.latest(256)
def fastest_path(equation: Equation, numerics: Numerics, target: Target, is_eager: bool) -> Path:
    first = find_route("einsum", equation, "auto").path
    squeezed = equation.without_unit_axes()

    def tree_of(path: Path) -> Tree:
        tree = Tree(
            squeezed.inputs,
            numerics.operands,
            squeezed.output,
            squeezed.extents,
            numerics.result,
            numerics.compute,
            is_eager,
        )
        tree.along(path)
        return tree

    given = tree_of(first)
    work = roofline_seconds(given, target) - LAUNCH_SECONDS * len(given.children)
    if given.is_empty or work < LAUNCH_SECONDS / 10:
        return first

    trees = {first: given}
    for optimizer in _optimizers(len(equation.inputs), work):
        path = find_route("einsum", equation, optimizer).path
        tree = tree_of(path)
        if (
            max(tree.sizes) <= max(*given.sizes, _FREE_ELEMENTS)
            and max(map(len, tree.legs)) <= MOST_AXES
        ):
            trees.setdefault(path, tree)
    rough = {path: roofline_seconds(tree, target) for path, tree in trees.items()}
    close = [path for path in trees if rough[path] <= _ROOFLINE_SLACK * min(rough.values())]
    if len(close) == 1:
        return close[0]
    return min(
        close, key=lambda x: planned_seconds(trees[x], target) * (1 if x == first else _MARGIN)
    )


def _optimizers(tensors: int, seconds: float) -> Iterator[Any]:
    yield "greedy"
    if tensors <= _MOST_FOR_DP:
        yield "dp"
        outer = tensors <= _MOST_FOR_OUTER_PRODUCTS
        yield opt_einsum.DynamicProgramming(minimize="combo", search_outer=outer)
    elif (subtrees := min(int(seconds * _SUBTREES_PER_SECOND), _MOST_SUBTREES)) >= _FEWEST_SUBTREES:
        yield lambda *network: _reconfigured(subtrees, *network[:3])


def _reconfigured(subtrees: int, inputs: Any, output: Any, sizes: Any) -> Any:
    import cotengra  # slow to import

    path = opt_einsum.paths.auto(inputs, output, sizes)
    tree = cotengra.ContractionTree.from_path(
        list(map(sorted, inputs)), sorted(output), sizes, path=path
    )
    return tree.subtree_reconfigure(maxiter=subtrees, minimize="combo", seed=0)
