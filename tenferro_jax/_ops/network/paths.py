"""From einsum's `optimize` argument to a checked contraction path, and the labels to slice."""

import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import opt_einsum

from tenferro_jax._ops.core.arguments import MOST_AXES
from tenferro_jax._ops.core.subscripts import Equation
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.shapes import check_ordered

# Each step takes the tensors at these positions off the list, and appends their contraction.
Path = tuple[tuple[int, ...], ...]


class Route(NamedTuple):
    path: Path
    sliced: tuple[int, ...] = ()  # the labels that a tree takes one value at a time
    has_stray_slices: bool = False  # of indices that match no label
    may_reorder: bool = False  # the user left the choice of the path to us


def is_automatic(optimize: Any) -> bool:
    return (
        optimize is True or optimize is None or (isinstance(optimize, str) and optimize == "auto")
    )


def find_route(op: str, equation: Equation, optimize: Any) -> Route:
    if optimize is False:
        return Route((tuple(range(len(equation.inputs))),))
    if is_automatic(optimize):
        optimize = "auto"
    if isinstance(optimize, str):
        return _named_route(op, equation, optimize)
    if isinstance(optimize, type):
        raise TypeError(
            f"{op}: optimize must be an optimizer, not its class. Pass {optimize.__name__}()."
        )
    if callable(optimize) and not hasattr(optimize, "get_path"):
        return _search(op, equation, optimize)
    return _given_route(op, equation, optimize)


def check_intermediate_rank(rank: int) -> None:
    if rank > MOST_AXES:
        raise ValueError(
            f"einsum: an intermediate may have at most {MOST_AXES} axes, but the path in optimize "
            f"makes one of {rank}. Use a better optimizer, such as cotengra's."
        )


@planned.latest(256)
def _named_route(op: str, equation: Equation, name: str) -> Route:
    try:
        optimizer = opt_einsum.paths.get_path_fn(name)
    except KeyError:
        raise ValueError(
            f"{op}: optimize must name one of opt_einsum's optimizers, such as 'auto', 'greedy', "
            f"'dp' or 'optimal'; got {name!r}"
        ) from None
    return _search(op, equation, optimizer)._replace(may_reorder=True)


def _search(op: str, equation: Equation, optimizer: Callable[..., Any]) -> Route:
    if len(equation.inputs) <= 2:
        return find_route(op, equation, False)
    first_steps, rest = _without_unit_tensors(equation)
    route = _run(op, rest, optimizer) if len(rest.inputs) > 2 else find_route(op, rest, False)
    return route._replace(path=first_steps + route.path)


def _without_unit_tensors(equation: Equation) -> tuple[Path, Equation]:
    """Joins the tensors whose axes all have extent 1, and gives what is left to search.

    A search would try them in every order, or scale a large result by them at the end.
    """
    squeezed = equation.without_unit_axes()
    terms = dict(enumerate(squeezed.inputs))
    step = [i for i, term in enumerate(equation.inputs) if term and not terms[i]]
    if not step:
        return (), squeezed
    sizes = {i: prod(equation.shape(term)) for i, term in terms.items() if i not in step}
    if sizes and min(sizes.values()) <= prod(equation.shape(equation.output)):
        step.append(min(sizes, key=sizes.__getitem__))
    joined = tuple(label for i in step for label in terms.pop(i))
    return (tuple(step),), replace(squeezed, inputs=(*terms.values(), joined))


def _run(op: str, equation: Equation, optimizer: Any) -> Route:
    *inputs, output = (
        tuple(map(opt_einsum.get_symbol, dict.fromkeys(term)))
        for term in (*equation.inputs, equation.output)
    )
    # Optimizers take logarithms of sizes, and any path is right for an empty network.
    sizes = {opt_einsum.get_symbol(x): max(1, n) for x, n in enumerate(equation.extents) if n != 1}
    if _may_slice(optimizer):
        found = optimizer.search(inputs, output, sizes)
    else:
        arguments = list(map(frozenset, inputs)), frozenset(output), sizes, None
        found = optimizer(*arguments[: _argument_count(op, optimizer)])
    return _given_route(op, equation, found)


def _may_slice(optimizer: Any) -> bool:
    """Calling such an optimizer would give only the path of the tree that it finds."""
    cotengra = sys.modules.get("cotengra")  # slow to import, and loaded if this is one of its own
    if cotengra is None:
        return False
    if isinstance(optimizer, cotengra.AutoOptimizer):
        return any(name.startswith(("slicing", "simulated_annealing")) for name in optimizer.kwargs)
    return isinstance(optimizer, cotengra.HyperOptimizer | cotengra.ReusableHyperOptimizer)


def _argument_count(op: str, optimizer: Callable[..., Any]) -> int:
    """opt_einsum's convention has a memory limit as the fourth, which some of cotengra's lack."""
    try:
        signature = inspect.signature(optimizer)
    except (TypeError, ValueError):  # a native function need not declare its arguments
        return 4
    for count in (4, 3):
        with suppress(TypeError):
            signature.bind(*range(count))
            return count
    raise TypeError(
        f"{op}: a function in optimize must take (inputs, output, size_dict), got {signature}"
    )


def _given_route(op: str, equation: Equation, given: Any) -> Route:
    """From a path or a cotengra tree."""
    count = len(equation.inputs)
    if not hasattr(given, "get_path"):
        return Route(_checked(op, given, count))
    if (leaves := getattr(given, "N", count)) != count:
        raise ValueError(
            f"{op}: the tree in optimize was made for {leaves} tensors, got {count}. "
            "Make one for this network, as with cotengra.einsum_tree."
        )
    if hasattr(given, "is_complete") and not given.is_complete():
        raise ValueError(
            f"{op}: the tree in optimize must join all its tensors. Call its autocomplete()."
        )
    path = _checked(op, given.get_path(), count)
    if not getattr(given, "sliced_inds", None):
        return Route(path)
    if projected := [x for x, cut in given.sliced_inds.items() if cut.project is not None]:
        raise ValueError(
            f"{op}: the tree in optimize fixes the value of the indices {projected}, which would "
            "change the result. Index the operands, or undo it with the tree's restore_ind."
        )
    labels = _sliced_labels(equation, given)
    return Route(path, tuple(sorted(x for x in labels if x is not None)), None in labels)


def _sliced_labels(equation: Equation, tree: Any) -> list[int | None]:
    """A tree has names of its own, so an index is known by the tensors that have it."""
    ours = _places((*equation.inputs, equation.output))
    theirs = _places((*tree.inputs, tree.output))

    def take_label(index: Hashable) -> int | None:
        wanted, size = theirs[index], tree.size_dict[index]
        ranked = [
            (place.keys() != wanted.keys(), equation.extents[x] != size, place != wanted, x)
            for x, place in ours.items()
            # Ours lacks the operands that broadcast along it.
            if place.keys() == wanted.keys()
            or (place.keys() < wanted.keys() and equation.extents[x] == size)
        ]
        label = min(ranked)[-1] if ranked else None
        ours.pop(label, None)
        return label

    return [take_label(index) for index in tree.sliced_inds if tree.size_dict[index] > 1]


def _places(terms: Iterable[Iterable[Hashable]]) -> dict[Any, dict[int, int]]:
    """For each label, its axis in each tensor that has it."""
    places: dict[Any, dict[int, int]] = {}
    for tensor, term in enumerate(terms):
        for axis, label in enumerate(term):
            places.setdefault(label, {})[tensor] = axis
    return places


def _checked(op: str, steps: Any, count: int) -> Path:
    check_ordered(op, "the path in optimize", steps)
    is_numpys = isinstance(steps, list | tuple) and steps and isinstance(steps[0], str)
    pairs = steps[1:] if is_numpys and steps[0] == "einsum_path" else steps
    try:
        path = tuple(tuple(map(operator.index, step)) for step in pairs)
    except TypeError:
        raise TypeError(
            f"{op}: optimize must be an optimizer, its name, or a path such as [(0, 1), (0, 1)]; "
            f"got {steps!r}"
        ) from None
    for number, step in enumerate(path):
        if not step or len(set(step)) < len(step) or not all(0 <= i < count for i in step):
            raise ValueError(
                f"{op}: step {number} of the path in optimize must name distinct positions "
                f"below {count}, got {step}"
            )
        count -= len(step) - 1
    if count != 1:
        raise ValueError(f"{op}: the path in optimize must leave one tensor, but leaves {count}")
    return path


def path_in_order(count: int) -> list[tuple[int, ...]]:
    """The path on which the first of `count` tensors absorbs the others one by one."""
    return [(0, 1), *((0, last) for last in range(count - 2, 0, -1))]
