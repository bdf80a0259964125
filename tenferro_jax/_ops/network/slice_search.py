"""Choosing, with cotengra, how to cut a network into slices that fit a limit and fill a mesh.

cotengra removes an index whole. It is given each prime factor of an extent as an index of its
own, so that a long axis is cut into a few thick slabs and not into thousands of thin ones.
The choice is the same in every process, as all the hosts of a mesh must run one program.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from math import inf, isqrt, prod

from tenferro_jax._ops.core.precision import Numerics
from tenferro_jax._ops.core.subscripts import Equation
from tenferro_jax._ops.network.paths import Path, Route
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.contraction.choose import temporary_bytes
from tenferro_jax._plan.network.tree import OpenLabels, pairs_of
from tenferro_jax._plan.problem import Sides
from tenferro_jax._plan.shapes import ceil_div, round_up
from tenferro_jax._plan.target import Target
from tenferro_jax._scalar import is_half, single_if_half

_MOST_SLICES = 1 << 30  # the loop counts in 32 bits
_PADDING = 256  # bytes to which XLA rounds up a buffer
# cuBLAS's workspace, and what a launch of small steps keeps alive. No slicing shrinks it, so it
# is left out for networks that are smaller still.
_WORKSPACE_BYTES = 64 << 20
_SUBTREES_PER_CUT = 64  # that cotengra reorders; more take longer than they save
_NOTABLE_OVERHEAD = 100


@dataclass(frozen=True)
class Slices:
    whole: Equation
    counts: tuple[int, ...]  # for each label, the slabs that it is cut into
    path: Path

    @property
    def count(self) -> int:
        return prod(self.counts)

    @property
    def equation(self) -> Equation:
        """Of one slice."""
        extents = (extent // n for extent, n in zip(self.whole.extents, self.counts, strict=True))
        return replace(self.whole, extents=tuple(extents))


@dataclass(frozen=True)
class MemoryBudget:
    """A device's memory, and what takes it up besides the steps of a slice."""

    limit: float
    numerics: Numerics
    target: Target
    converts: bool  # the operands, or their slabs, are copied to another dtype
    moved_bytes: int = 0  # of operands that are gathered or resharded
    sums_devices: bool = False  # which takes a second copy of the result


def fits(equation: Equation, path: Path, budget: MemoryBudget) -> bool:
    if budget.limit == inf or 0 in equation.extents:
        return True
    return _SlicedTree(equation, Route(path), budget).needed_bytes() <= budget.limit


def cut(equation: Equation, route: Route, budget: MemoryBudget, devices: int = 1) -> Slices:
    """The route's own slices, cut further where the budget or the devices call for it."""
    if 0 in equation.extents:
        return Slices(equation, (1,) * len(equation.extents), route.path)
    counts = tuple(n if label in route.sliced else 1 for label, n in enumerate(equation.extents))
    if prod(counts) > _MOST_SLICES:
        raise ValueError(
            f"einsum: the tree in optimize may have at most {_MOST_SLICES:,} slices, "
            f"got {prod(counts):,}. Slice it to a larger target_size."
        )
    if budget.limit == inf and prod(counts) >= devices:
        return Slices(equation, counts, route.path)
    slices, overhead = _cut(equation, route, budget, devices)
    if overhead > _NOTABLE_OVERHEAD:
        warnings.warn(
            f"einsum: the {slices.count:,} slices that fit memory_limit take {overhead:,.0f} times "
            "the arithmetic of the whole. Raise the limit, or pass a cotengra optimizer.",
            stacklevel=5,
        )
    return slices


@planned.latest(256)
def _cut(
    equation: Equation, route: Route, budget: MemoryBudget, devices: int
) -> tuple[Slices, float]:
    tree, limit, least = _SlicedTree(equation, route, budget), budget.limit, inf
    while tree.count <= _MOST_SLICES:
        needed = tree.needed_bytes()
        least = min(least, needed)
        if needed <= limit and (tree.count >= devices or not tree.can_be_cut):
            return tree.slices(), tree.overhead
        if not tree.can_be_cut:
            break
        if needed > limit:
            tree.shrink_the_largest_tensor(route.may_reorder)
        else:
            tree.multiply_slices(ceil_div(devices, tree.count))
    raise ValueError(
        f"einsum: memory_limit must be at least {least:,} bytes for this network, of which its "
        f"result takes {tree.result_bytes:,}; got {limit:,.0f}. Raise the limit, keep fewer labels "
        "in the output, or pass a better path in optimize."
    )


def _prime_factors(number: int) -> Iterator[int]:
    while number > 1:
        factor = next((n for n in range(2, isqrt(number) + 1) if number % n == 0), number)
        number //= factor
        yield factor


class _SlicedTree:
    """A cotengra tree over the prime factors of the labels."""

    def __init__(self, equation: Equation, route: Route, budget: MemoryBudget) -> None:
        try:
            import cotengra
        except ImportError as error:
            raise ImportError(
                "einsum: memory_limit and mesh need cotengra. Run: pip install cotengra"
            ) from error
        self._equation, self._budget = equation, budget
        # An index is a position in this list. Sets of integers have one order in every process.
        self._factors = [(x, n) for x, e in enumerate(equation.extents) for n in _prime_factors(e)]
        by_label: dict[int, list[int]] = {}
        for index, (label, _) in enumerate(self._factors):
            by_label.setdefault(label, []).append(index)
        *self._inputs, output = (
            [index for label in dict.fromkeys(term) for index in by_label.get(label, ())]
            for term in (*equation.inputs, equation.output)
        )
        users = Counter(index for term in (*self._inputs, output) for index in term)
        # Summed inside one operand, and so in none of the steps that cotengra's search looks at.
        self._private = {index for index, count in users.items() if count == 1}
        pairs = list(pairs_of(route.path, len(self._inputs)))
        self._is_lone = not pairs
        inputs = self._inputs + [[]] * self._is_lone  # a tree needs two leaves
        sizes = {index: factor for index, (_, factor) in enumerate(self._factors)}
        self._tree = cotengra.ContractionTree.from_path(
            inputs, output, sizes, ssa_path=pairs or [(0, 1)]
        )
        for index, (label, _) in enumerate(self._factors):
            if label in route.sliced:
                self._tree.remove_ind_(index)
        self._path, self._given_flops = route.path, self._tree.total_flops()

    @property
    def count(self) -> int:
        return self._tree.nslices

    @property
    def can_be_cut(self) -> bool:
        return len(self._tree.sliced_inds) < len(self._factors)

    @property
    def overhead(self) -> float:
        return self._tree.total_flops() / self._given_flops

    @property
    def result_bytes(self) -> int:
        return self._bytes(prod(self._equation.shape(self._equation.output)))

    def slices(self) -> Slices:
        counts = [1] * len(self._equation.extents)
        for label, factor in map(self._factors.__getitem__, self._tree.sliced_inds):
            counts[label] *= factor
        unchanged = self.count == 1 or self._is_lone
        path = self._path if unchanged else tuple(map(tuple, self._tree.get_path()))
        return Slices(self._equation, tuple(counts), path)

    def _bytes(self, elements: int) -> int:
        return round_up(elements * single_if_half(self._budget.numerics.result).itemsize, _PADDING)

    def _operand_bytes(self, slices: Slices) -> list[int]:
        equation = slices.equation
        return [self._bytes(prod(equation.shape(term))) for term in equation.inputs]

    def needed_bytes(self) -> int:
        """An upper estimate, for which every step permutes its three tensors into copies."""
        slices, budget = self.slices(), self._budget
        equation, sizes = slices.equation, self._operand_bytes(slices)
        was_cut = (any(slices.counts[label] > 1 for label in term) for term in equation.inputs)
        held = sum(sizes if budget.converts else compress(sizes, was_cut))
        operands, peak = len(sizes), held + sizes[0]
        tensors, (_, dtype, compute) = OpenLabels(equation.inputs, equation.output), budget.numerics
        for _, (lhs, rhs), labels in tensors.along(slices.path):
            sizes.append(self._bytes(prod(equation.shape(labels))))
            held += sizes[-1]
            copies = sizes[lhs] + sizes[rhs] + sizes[-1]
            if compute.operands:
                groups = tensors.by_role(tensors.legs[lhs], tensors.legs[rhs])
                sides = Sides(*(prod(equation.shape(group)) for group in groups))
                copies = max(copies, temporary_bytes(sides, dtype, compute, budget.target))
            peak = max(peak, held + copies)
            held -= sum(sizes[tensor] for tensor in (lhs, rhs) if tensor >= operands)
        workspace = _WORKSPACE_BYTES if peak >= _WORKSPACE_BYTES else 0
        # The sum of the slices is copied to a half type, or added to the other devices'.
        results = 1 + (budget.sums_devices or is_half(budget.numerics.result))
        return budget.moved_bytes + results * self.result_bytes + peak + workspace

    def shrink_the_largest_tensor(self, reorders: bool) -> None:
        tree = self._tree
        uncut = [[x for x in term if x not in tree.sliced_inds] for term in self._inputs]
        operand = max(uncut, key=self._elements)
        reorders = reorders and len(self._inputs) > 2
        if tree.max_size() > self._elements(operand):
            # With reordering one index at a time is best, since each may move the next.
            goal = {"target_slices": 2} if reorders else {"target_size": tree.max_size() - 1}
            self._search_and_cut(**goal)
        else:  # cotengra looks at intermediates only. The factors of a label cost alike.
            choices = {self._factors[index]: index for index in operand}.values()
            tree.remove_ind_(min(choices, key=lambda index: tree.remove_ind(index).total_flops()))
        if reorders:
            better = tree.subtree_reconfigure(maxiter=_SUBTREES_PER_CUT, seed=0)
            self._tree = better if better.max_size() <= tree.max_size() else tree

    def multiply_slices(self, factor: int) -> None:
        uncut = [x for x in range(len(self._factors)) if x not in self._tree.sliced_inds]
        if shared := [x for x in uncut if x not in self._private]:
            self._search_and_cut(target_slices=min(factor, self._elements(shared)))
        else:
            self._tree.remove_ind_(uncut[0])

    def _search_and_cut(self, **goal: int) -> None:
        from cotengra import SliceFinder

        finder = SliceFinder(self._tree, **goal, seed=0)
        finder.forbidden = self._private
        for index in finder.search()[0]:
            self._tree.remove_ind_(index)

    def _elements(self, indices: list[int]) -> int:
        return prod(self._factors[index][1] for index in indices)
