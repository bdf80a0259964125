"""What the fuzzer draws: a function, written once for JAX and once for NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

T = TypeVar("T")
Shape = tuple[int, ...]
FLOATS = "float32", "float64", "complex64", "complex128"
HALVES = "float16", "bfloat16"
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    # Of its values, if the call needs them in a range, or needs them free of rounding errors.
    bounds: tuple[float, float] | None = None
    is_index: bool = False
    # Whether it must be random, since another op's result may have ties or be singular.
    is_generic: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        return self.dtype in FLOATS + HALVES


def index(shape: Shape, low: int, high: int) -> Operand:
    """From `low` to `high`, inclusive."""
    return Operand(shape, "int32", (low, high), is_index=True)


@dataclass(frozen=True)
class Call:
    """`run` and `reference` return tuples. The reference gets float64, complex128 or indices."""

    text: str
    operands: tuple[Operand, ...]
    run: Callable[..., tuple[Any, ...]]
    reference: Callable[..., tuple[Any, ...]]
    differentiable: bool = True

    @cached_property
    def results(self) -> tuple[Operand, ...]:
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.operands)
        return tuple(Operand(y.shape, y.dtype.name) for y in jax.eval_shape(self.run, *types))


def single(
    text: str,
    operands: Sequence[Operand],
    run: Callable[..., Any],
    reference: Callable[..., Any],
    **traits: bool,
) -> Call:
    """A call with one result."""
    return Call(
        text, tuple(operands), lambda *xs: (run(*xs),), lambda *xs: (reference(*xs),), **traits
    )


class Draw:
    """Random choices. `scale` is about the most elements that an ordinary operand should have."""

    def __init__(self, seed: int, scale: int) -> None:
        self.rng, self.scale = np.random.default_rng(seed), scale

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def integer(self, low: int, high: int) -> int:
        """Both ends included."""
        return int(self.rng.integers(low, high + 1))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return [items[i] for i in self.rng.permutation(len(items))]

    def size(self, low: float, high: float) -> int:
        """Evenly spread in its logarithm."""
        return round(low * (max(low, high) / low) ** self.rng.random())

    def factors(self, size: int, rank: int) -> Shape:
        """Extents whose product is near `size`.

        Often they are round, since XLA folds only slices of a multiple of 256 bytes.
        """
        is_round, extents = self.chance(0.6), []
        for left in range(rank, 0, -1):
            extent = size if left == 1 else min(size, self.size(2, size ** (1.5 / left)))
            if is_round and extent > 1:
                step = 1 << max(1, extent.bit_length() - 2)
                extent -= extent % step
            extents.append(max(1, extent))
            size = max(1, size // extents[-1])
        return tuple(self.shuffled(extents))

    def shape(self, least_rank: int = 1, most_rank: int = 4) -> Shape:
        size = self.size(self.scale / 64 if self.chance(0.7) else 8, self.scale)
        return self.factors(size, self.integer(least_rank, most_rank))
