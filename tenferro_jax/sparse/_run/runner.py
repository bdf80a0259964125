"""What the three runners have in common."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tenferro_jax._plan.cache import bytes_of
from tenferro_jax._plan.tuning import SparseModel
from tenferro_jax.sparse._plan.steps import BlockStep, Recipe, reads_of
from tenferro_jax.sparse._run.values import Values

Compiled = Callable[[list[Any]], list[Any]]  # from the operands to the results


class Runner(Protocol):
    @property
    def model(self) -> SparseModel:
        """What its steps cost."""

    def take(self, values: Values) -> Any:
        """As the kind of array that it works on."""

    def wrap(self, array: Any) -> Values: ...

    def compile(self, recipe: Recipe, dtypes: Sequence[np.dtype]) -> Compiled | None:
        """None if the recipe is worth a program of XLA's."""


class StepByStep:
    """A recipe for a runner whose steps are functions from some arrays to a list of more."""

    def __init__(
        self, recipe: Recipe, function_for: Callable[[BlockStep], Callable[..., list[Any]]]
    ) -> None:
        self._results, needed = recipe.results, set(recipe.results)
        self._stages: list[tuple[Callable[..., list[Any]], tuple[int, ...], set[int]]] = []
        for step in reversed(recipe.steps):
            reads = reads_of(step)
            self._stages.insert(0, (function_for(step), reads, set(reads) - needed))
            needed.update(reads)
        self.nbytes = bytes_of([getattr(function, "args", ()) for function, *_ in self._stages])

    def __call__(self, buffers: list[Any]) -> list[Any]:
        for function, reads, released in self._stages:
            buffers += function(*[buffers[i] for i in reads])
            for i in released:
                buffers[i] = None
        return [buffers[i] for i in self._results]
