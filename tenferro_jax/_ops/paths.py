"""From einsum's `optimize` argument to a checked contraction path."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import opt_einsum

from tenferro_jax._ops.arguments import MOST_AXES
from tenferro_jax._ops.subscripts import Equation

# Each step takes the tensors at these positions off the list, and appends their contraction.
Path = tuple[tuple[int, ...], ...]


def find_path(equation: Equation, optimize: Any) -> Path:
    count = len(equation.inputs)
    if isinstance(optimize, bool):
        return _named_path(equation, "auto") if optimize else (tuple(range(count)),)
    if isinstance(optimize, str):
        return _named_path(equation, optimize)
    if hasattr(optimize, "get_path"):  # a cotengra ContractionTree
        return _checked(optimize.get_path(), count)
    if callable(optimize):
        return _search(equation, optimize)
    if isinstance(optimize, list | tuple) and optimize and isinstance(optimize[0], str):
        return _checked(optimize[1:] if optimize[0] == "einsum_path" else optimize, count)
    return _checked(optimize, count)


def check_intermediate_rank(rank: int) -> None:
    if rank > MOST_AXES:
        raise ValueError(
            f"einsum: an intermediate may have at most {MOST_AXES} axes, but the path in optimize "
            f"makes one of {rank}. Use a better optimizer, such as cotengra's."
        )


@lru_cache(maxsize=256)
def _named_path(equation: Equation, name: str) -> Path:
    try:
        optimizer = opt_einsum.paths.get_path_fn(name)
    except KeyError:
        raise ValueError(
            "einsum: optimize must name one of opt_einsum's optimizers, such as 'auto', 'greedy', "
            f"'dp' or 'optimal'; got {name!r}"
        ) from None
    return _search(equation, optimizer)


def _search(equation: Equation, optimizer: Callable[..., Any]) -> Path:
    count = len(equation.inputs)
    if count <= 2:
        return (tuple(range(count)),)
    symbols = [opt_einsum.get_symbol(label) for label in range(len(equation.extents))]
    inputs = [frozenset(symbols[label] for label in term) for term in equation.inputs]
    output = frozenset(symbols[label] for label in equation.output)
    # Optimizers take logarithms of sizes, and any path is right for an empty network.
    sizes = {
        symbol: max(1, extent) for symbol, extent in zip(symbols, equation.extents, strict=True)
    }
    no_memory_limit = [None] * _takes_a_memory_limit(optimizer)
    return _checked(optimizer(inputs, output, sizes, *no_memory_limit), count)


def _takes_a_memory_limit(optimizer: Callable[..., Any]) -> bool:
    """opt_einsum's convention has it as a fourth argument, which some of cotengra's lack."""
    try:
        inspect.signature(optimizer).bind(*range(4))
    except TypeError:
        return False
    except ValueError:  # a native function need not declare its arguments
        pass
    return True


def _checked(steps: Sequence[Sequence[int]], count: int) -> Path:
    try:
        path = tuple(tuple(map(operator.index, step)) for step in steps)
    except TypeError:
        raise TypeError(
            "einsum: optimize must be an optimizer, its name, or a path such as [(0, 1), (0, 1)]; "
            f"got {steps!r}"
        ) from None
    for number, step in enumerate(path):
        if not step or len(set(step)) < len(step) or not all(0 <= i < count for i in step):
            raise ValueError(
                f"einsum: step {number} of the path in optimize must name distinct positions "
                f"below {count}, got {step}"
            )
        count -= len(step) - 1
    if count != 1:
        raise ValueError(f"einsum: the path in optimize must leave one tensor, but leaves {count}")
    return path
