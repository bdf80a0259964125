"""Values whose fermionic signs are yet to be applied, so that `conj` and `twist` launch nothing.

An op that copies or multiplies the blocks anyway takes the signs along. Any other applies them.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from tenferro_jax.cuda._direct.arrays import StreamArray
from tenferro_jax.cuda._direct.stream import DirectStream
from tenferro_jax.sparse._plan.signs import plan_signs
from tenferro_jax.sparse._run import run
from tenferro_jax.sparse._run.values import Shape, Values
from tenferro_jax.sparse._structure import Structure
from tenferro_jax.sparse._symmetry import NO_CROSSINGS, Crossings


def _is_traced(values: Values) -> bool:
    return type(values) is Values and isinstance(values.for_jax(), jax.core.Tracer)


class Owing(Values):
    __slots__ = ("_state", "_structure")

    def __init__(self, values: Values, structure: Structure, crossings: Crossings) -> None:
        self._state, self._structure = (values, crossings), structure

    @property
    def dtype(self) -> np.dtype:
        return self._state[0].dtype

    @property
    def shape(self) -> Shape:
        return self._state[0].shape

    def is_plain(self, dtypes: str) -> bool:
        return self._state[0].is_plain(dtypes)

    def settled(self) -> Values:
        """A tracer is not kept, since it may belong to an inner trace that ends sooner."""
        values, crossings = self._state
        if crossings:
            with nullcontext() if _is_traced(values) else jax.core.eval_context():
                values = run(plan_signs, (self._structure, crossings), values)[1]
            if type(values) is not Values:  # nor is a JAX array, which its taker may donate
                self._state = values, NO_CROSSINGS
        return values

    def as_leaf(self) -> Values:
        return self if _is_traced(self._state[0]) else self.settled().as_leaf()

    def for_jax(self, shape: Shape | None = None) -> Any:
        return self.settled().for_jax(shape)

    def for_numpy(self) -> np.ndarray:
        return self.settled().for_numpy()

    def for_stream(self, stream: DirectStream) -> StreamArray:
        return self.settled().for_stream(stream)

    def pieces(self, shapes: Sequence[Shape], start: int = 0) -> list[jax.Array]:
        return self.settled().pieces(shapes, start)


def without_signs(values: Values) -> tuple[Values, Crossings]:
    """Also the crossings, of the tensor's axes, that they owe."""
    return values._state if type(values) is Owing else (values, NO_CROSSINGS)


def settled(values: Values) -> Values:
    return values.settled() if type(values) is Owing else values


def with_signs(values: Values, structure: Structure, crossings: Crossings) -> Values:
    if len(values.shape) > 1:  # a stack of tensors, as `vmap` returns one
        each = jax.vmap(lambda row: with_signs(Values(row), structure, crossings).for_jax())
        return Values(each(values.for_jax()))
    values, owed = without_signs(values)
    if type(values) is Values and not _is_traced(values):  # a leaf may yet be donated
        return run(plan_signs, (structure, crossings ^ owed), values)[1]
    return Owing(values, structure, crossings ^ owed) if crossings != owed else values
