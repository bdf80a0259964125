"""The gates that are more than a matrix or a diagonal. They are pytrees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import integers
from tenferro_jax._ops.statevector.terms import term_list


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Controlled:
    """`gate`, applied where the control wires hold `values`.

    Its wires are the controls, and then the gate's. `gate` is any entry of `gates`.
    """

    gate: Any
    values: Sequence[int] = field(default=(1,), metadata={"static": True})

    def __post_init__(self) -> None:
        values = tuple(integers("Controlled", "values", self.values))
        if not set(values) <= {0, 1}:
            raise ValueError(f"Controlled: values must be 0 or 1 for each control, got {values}")
        object.__setattr__(self, "values", values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rotations:
    """`exp(-i angle P / 2)` for each term P, such as "X0 Z3", in turn. Its wires are None."""

    paulis: Sequence[str] = field(metadata={"static": True})
    angles: Sequence[Any] | ArrayLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "paulis", term_list("Rotations", self.paulis))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Phase:
    """`exp(-i angle cost)`, for a real diagonal `cost` of shape `(2**k,)` or `(2,) * k` on k wires.

    That exponential is never stored, so many phases on one cost take no more memory than one.
    """

    cost: ArrayLike
    angle: ArrayLike
