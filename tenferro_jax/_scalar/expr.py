"""Scalar expressions, built with Python's operators and the ops of table.py."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

Rule = Callable[..., "Expr"] | None


class Leaf(Enum):
    """The nodes that are not arithmetic. What `value` holds is given beside each."""

    INPUT = "input"  # its position
    CONSTANT = "constant"  # its bytes
    INDEX = "index"  # a column of the loop's strides
    LOAD = "load"  # a buffer's name; arguments: offset, or offset, whether to read, and otherwise


@dataclass(frozen=True, eq=False)
class ScalarOp:
    name: str  # of the same op in jax.lax
    kinds: str  # the NumPy kinds that it takes: b, i, f, c
    cuda: str  # {0}, {1}, ... are the arguments, and {type} is the result's type
    # For each argument: (its tangent, the result, *arguments) -> its part of the result's tangent.
    derivatives: tuple[Rule, ...]
    # For each argument in which the op is linear: (the cotangent, *arguments) -> its cotangent.
    transposes: tuple[Rule, ...] = ()
    result: Callable[[np.dtype], np.dtype] = lambda dtype: dtype

    @property
    def arity(self) -> int:
        return len(self.derivatives)

    def __call__(self, *arguments: Any) -> Expr:
        """Python numbers take the type of the last expression among the arguments."""
        dtype = next(x.dtype for x in reversed(arguments) if isinstance(x, Expr))
        typed = tuple(x if isinstance(x, Expr) else constant(x, dtype) for x in arguments)
        return Expr(self, self.result(dtype), typed)

    def __repr__(self) -> str:
        return self.name


OPS: dict[str, ScalarOp] = {}


def _operator(name: str, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    return lambda self, other: OPS[name](other, self) if reflected else OPS[name](self, other)


@dataclass(frozen=True, eq=False)
class Expr:
    op: ScalarOp | Leaf
    dtype: np.dtype
    arguments: tuple[Expr, ...] = ()
    value: Hashable = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__ = _operator("rem")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")

    def __neg__(self) -> Expr:
        return OPS["neg"](self)

    def astype(self, dtype: Any) -> Expr:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else Expr(OPS["convert_element_type"], dtype, (self,))


def constant(value: Any, dtype: Any) -> Expr:
    return Expr(Leaf.CONSTANT, np.dtype(dtype), value=np.asarray(value, dtype).tobytes())
