"""Expressions as a flat, hashable list, in which equal subexpressions occur once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tenferro_jax._scalar.expr import Expr, Leaf, ScalarOp

T = TypeVar("T")


class Node(NamedTuple):
    op: ScalarOp | Leaf
    dtype: np.dtype
    arguments: tuple[int, ...]  # positions of earlier nodes
    value: Any

    @property
    def number(self) -> Any:
        """A constant's value."""
        return np.frombuffer(self.value, self.dtype)[0]


@dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def of(outputs: Sequence[Expr]) -> "Program":
        nodes: dict[Node, int] = {}
        placed: dict[Expr, int] = {}
        pending = list(reversed(outputs))  # a long chain would overflow a recursion
        while pending:
            expr = pending[-1]
            if missing := [argument for argument in expr.arguments if argument not in placed]:
                pending += reversed(missing)
                continue
            node = Node(expr.op, expr.dtype, tuple(placed[x] for x in expr.arguments), expr.value)
            placed[pending.pop()] = nodes.setdefault(node, len(nodes))
        return Program(tuple(nodes), tuple(placed[output] for output in outputs))

    def leaves(self, kind: Leaf) -> list[Any]:
        """The distinct values of the leaves of one kind, in order of use."""
        return list(dict.fromkeys(node.value for node in self.nodes if node.op is kind))

    def renumbered(self, kind: Leaf) -> tuple["Program", list[Any]]:
        """Numbers the leaves of one kind from 0, so that equal programs compare equal."""
        old = self.leaves(kind)
        new: dict[Hashable, int] = {value: position for position, value in enumerate(old)}
        nodes = (n._replace(value=new[n.value]) if n.op is kind else n for n in self.nodes)
        return Program(tuple(nodes), self.outputs), old

    def evaluate(self, compute: Callable[..., T]) -> list[T]:
        """Every node's value, by compute(node, *the values of its arguments)."""
        values: list[T] = []
        for node in self.nodes:
            values.append(compute(node, *(values[i] for i in node.arguments)))
        return values

    def expressions(self, inputs: Sequence[Expr]) -> list[Expr]:
        """Every node as an expression of `inputs`."""

        def rebuild(node: Node, *arguments: Expr) -> Expr:
            if node.op is Leaf.INPUT:
                return inputs[node.value]
            return Expr(node.op, node.dtype, arguments, node.value)

        return self.evaluate(rebuild)

    def __call__(self, *inputs: Expr) -> list[Expr]:
        values = self.expressions(inputs)
        return [values[output] for output in self.outputs]

    def needed_for(self, wanted: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The nodes to compute, in order, to have those wanted."""
        needed, known = set(wanted), set(known)
        for position in reversed(range(len(self.nodes))):
            if position in needed and position not in known:
                needed.update(self.nodes[position].arguments)
        return sorted(needed - known)

    def __repr__(self) -> str:
        names = [node.op.name for node in self.nodes if isinstance(node.op, ScalarOp)]
        return f"<{' '.join(names[:12])}{' ...' * (len(names) > 12)}>"
