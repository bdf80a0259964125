"""Choosing the axis order of each intermediate, which nothing outside the network sees.

What one step writes well, the next may read badly. So each large intermediate has a few possible
orders, and a beam search keeps those with the least estimated time for all the steps so far.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tenferro_jax._plan.contraction.choose import MATRIX_SIDE, estimated_seconds
from tenferro_jax._plan.network.divisions import threads_on_a_sum
from tenferro_jax._plan.network.tree import Tree
from tenferro_jax._plan.problem import Labels, contraction_of
from tenferro_jax._plan.target import Target

_BEAM = 2
_LEAST_SEARCHED = 1 << 20  # elements; the order of a smaller tensor makes little difference
_MANY_LANES = 8  # threads that share a sum; from here on they are the adjacent ones


class _Choice(NamedTuple):
    seconds: float  # for the large steps of the whole subtree
    order: Labels
    operands: "tuple[_Choice, ...]" = ()


def axis_orders(tree: Tree, target: Target) -> dict[int, Labels]:
    """Every node's labels, outermost first."""
    search = _BeamSearch(tree, target)
    beams = {leaf: [_Choice(0, labels)] for leaf, labels in enumerate(tree.inputs)}
    for node, (large, small) in tree.children.items():
        beams[node] = search.beam(node, beams.pop(large), beams.pop(small))

    orders, stack = {}, [(tree.root, beams[tree.root][0])]
    while stack:
        node, choice = stack.pop()
        orders[node] = choice.order
        if node in tree.children:
            operands = choice.operands if search.is_large(node) else search.for_small(node, choice)
            stack += zip(tree.children[node], operands, strict=True)
    return orders


class _BeamSearch:
    def __init__(self, tree: Tree, target: Target) -> None:
        self._tree, self._target = tree, target
        self._siblings = {a: b for pair in tree.children.values() for a, b in (pair, pair[::-1])}
        self._parents = {child: node for node, pair in tree.children.items() for child in pair}
        # The node at which each label is summed; the result's own are later than any, in order.
        self._last_use = {
            x: node for node, pair in tree.children.items() for x in tree.legs[pair[0]]
        }
        self._last_use |= {x: len(tree.legs) + i for i, x in enumerate(tree.output)}

    def is_large(self, step: int) -> bool:
        tree = self._tree
        largest = max(tree.sizes[node] for node in (step, *tree.children[step]))
        return largest >= _LEAST_SEARCHED and not tree.is_empty

    def for_small(self, step: int, choice: _Choice) -> tuple[_Choice, ...]:
        """A small step's operands, reordered so that adjacent threads read adjacent elements."""
        tree, children = self._tree, self._tree.children[step]
        k = tree.sides(*(tree.legs[child] for child in children)).k
        lanes = threads_on_a_sum(max(1, tree.sizes[step]), k, self._target)
        free = [x in tree.children and not self.is_large(x) for x in children]
        model = choice.operands[free[0]].order  # one that cannot change, if there is one
        summed = tuple(label for label in model if label not in choice.order)
        wanted = choice.order + summed if lanes >= _MANY_LANES else summed + choice.order
        return tuple(
            operand._replace(order=tuple(x for x in dict.fromkeys(wanted) if x in operand.order))
            if is_free
            else operand
            for operand, is_free in zip(choice.operands, free, strict=True)
        )

    def beam(self, node: int, larges: list[_Choice], smalls: list[_Choice]) -> list[_Choice]:
        tree = self._tree
        if not self.is_large(node):
            order = next(self._orders(node, larges[0].order, smalls[0].order))
            return [_Choice(larges[0].seconds + smalls[0].seconds, order, (larges[0], smalls[0]))]

        best: dict[Labels, _Choice] = {}
        for large, small in ((large, small) for large in larges for small in smalls):
            for order in dict.fromkeys(self._orders(node, large.order, small.order)):
                first = self._suited(tree.children[node][0], large, small.order, order)
                operands = first, self._suited(tree.children[node][1], small, first.order, order)
                seconds = large.seconds + small.seconds + self._seconds(node, operands, order)
                if order not in best or seconds < best[order].seconds:
                    best[order] = _Choice(seconds, order, operands)
        return sorted(best.values(), key=lambda choice: choice.seconds)[:_BEAM]

    def _orders(self, node: int, large: Labels, small: Labels) -> Iterator[Labels]:
        tree = self._tree
        if node == tree.root:
            yield tree.output
            return
        # A tile that is contiguous in the larger operand is contiguous in the result too.
        kept = [label for label in dict.fromkeys(large + small) if label in tree.legs[node]]
        sides = tree.sides(*(tree.legs[child] for child in tree.children[node]))
        is_matrix_product = min(sides.n, sides.k) >= MATRIX_SIDE
        if is_matrix_product:
            kept.sort(key=lambda label: not (label in large and label in small))
        yield tuple(kept)
        if tree.sizes[node] < _LEAST_SEARCHED:
            return
        if is_matrix_product:  # cuBLAS writes the transposed product just as well
            yield tuple(sorted(kept, key=lambda x: (x not in small, x not in large)))
        yield self._for_reader(node)

    def _for_reader(self, node: int) -> Labels:
        """A batch of matrices for the next step. The labels summed last are innermost."""
        legs = self._tree.legs
        other, next_result = legs[self._siblings[node]], legs[self._parents[node]]

        def place(label: int) -> tuple[bool, bool, int, int]:
            return label not in other, label not in next_result, self._last_use[label], label

        return tuple(sorted(legs[node], key=place))

    def _suited(self, node: int, choice: _Choice, other: Labels, result: Labels) -> _Choice:
        """A small intermediate takes the order of the tensors that it meets."""
        tree = self._tree
        if node not in tree.children or tree.sizes[node] >= _LEAST_SEARCHED:
            return choice
        order = [label for label in dict.fromkeys(result + other) if label in choice.order]
        order.sort(key=lambda label: not (label in other and label in result))
        return choice._replace(order=tuple(order))

    def _seconds(self, node: int, operands: tuple[_Choice, ...], order: Labels) -> float:
        tree = self._tree
        lhs, rhs, out = (
            (labels, [tree.extents[label] for label in labels])
            for labels in (operands[0].order, operands[1].order, order)
        )
        arithmetic = tree.arithmetic(*(tree.dtypes[child] for child in tree.children[node]))
        return estimated_seconds(contraction_of(lhs, rhs, out, arithmetic), self._target)
