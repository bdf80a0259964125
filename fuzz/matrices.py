"""Whole matrices for the decompositions: hard spectra, extreme scales and entries not finite."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import tenferro_jax as tj
from fuzz.call import FLOATS, Draw, Shape
from fuzz.program import GRAPH_OPTIONS
from tenferro_jax._plan.linalg import choose
from tenferro_jax._plan.linalg.times import NEVER

LONGEST_SIDE = 1500
_MOST_MATRICES = 80  # for one compiled program
_WORK = 0.3  # of one program, where a real square matrix with the longest side is 1
_SCALES = {32: (1e-27, 1e36), 64: (1e-285, 1e300)}  # tiny and huge, by the bits of a real number

_SPECTRA: dict[str, Callable[[Draw, int], np.ndarray]] = {
    "graded": lambda draw, n: np.logspace(0, -draw.integer(2, 18), n),
    "steep": lambda draw, n: 10.0 ** -np.minimum(np.arange(n) / draw.size(2, 16), 40),
    "tied": lambda draw, n: 10.0 ** -(np.arange(n) // draw.size(2, n) * 3 * draw.rng.random() % 20),
    "rank-deficient": lambda draw, n: np.logspace(0, -2, n) * (np.arange(n) < draw.size(1, n - 1)),
    "flat": lambda draw, n: np.linspace(1, draw.choice([0.5, 1 - 1e-9, 1]), n),
    "clustered": lambda draw, n: 1 + np.arange(n) % draw.size(1, n) * 0.1 ** draw.integer(8, 16),
    "zero": lambda _, n: np.zeros(n),
}
_KINDS = *_SPECTRA, "graded", "tied", "scaled columns", "sparse", "constant", "glued"


class Matrix(NamedTuple):
    entries: np.ndarray
    traits: tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    """One program, and the matrices for several runs of it. Its number decides them all."""

    number: int
    kind: str  # "svd", "qr" or "eigh"
    dtype: str
    shapes: tuple[Shape, ...]  # one stack, or a group's matrices
    keep: int | None  # makes it a split
    runs: int
    graphs: str

    def __str__(self) -> str:
        op = f"split by {self.kind} to {self.keep}" if self.keep else self.kind
        shapes = ", ".join(str(list(shape)) for shape in self.shapes)
        return f"{op} of {self.dtype} {shapes}\n{self.runs} runs, graphs {self.graphs}"

    @property
    def types(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]

    def planning(self) -> AbstractContextManager[Any]:
        """The library's methods win only on sizes too large to check, so some are forced."""
        if self.number % 8 or len(self.shapes) > 1:
            return nullcontext()
        return mock.patch.object(choose, "time_together", lambda *_: NEVER)

    def decompose(self, *blocks: jax.Array) -> list[tuple[Any, ...]]:
        if self.keep:
            result = tj.split("...ab->...ak,...kb", *blocks, method=self.kind, max_rank=self.keep)
            return [(*result[:3], result.discarded)]
        if len(blocks) == 1:
            return [getattr(tj.linalg, self.kind)(*blocks)]
        return getattr(tj.linalg, f"grouped_{self.kind}")(blocks)

    def inputs(self) -> Iterator[list[list[Matrix]]]:
        """For each run, each operand's matrices."""
        draw = Draw(self.number + (1 << 61), scale=0)

        @cache
        def bases(*sides: int) -> list[np.ndarray]:
            return [np.linalg.qr(_noise(draw, (n, min(sides)), self.dtype))[0] for n in sides]

        for _ in range(self.runs):
            yield [
                [_matrix(draw, self, *bases(*shape[-2:])) for _ in range(prod(shape[:-2]))]
                for shape in self.shapes
            ]


def draw_problem(number: int, longest: int = LONGEST_SIDE) -> Problem:
    draw = Draw(number, scale=0)
    dtype, kind = draw.choice(FLOATS), draw.choice(["svd", "svd", "svd", "qr", "eigh", "eigh"])
    small, medium, large = pairwise([1, longest // 24, longest // 4, longest])
    low, high = draw.choice([small, medium, medium, large, large])
    is_large = high == longest

    def sides(low: int) -> Shape:
        long = draw.size(max(1, low), max(1, high))
        short = long if kind == "eigh" or draw.chance(0.5) else -(-long // draw.size(1, 16))
        return tuple(draw.shuffled([long, short]))

    def work(shape: Shape) -> float:
        return prod(shape) * min(shape[-2:]) * (4 if "complex" in dtype else 1) / longest**3

    first, keep = sides(low), None
    if kind != "eigh" and is_large and draw.chance(0.2):  # for a tree of QRs
        first = tuple(draw.shuffled([longest * draw.size(2, 40), draw.size(1, longest // 24)]))
    if kind != "qr" and draw.chance(0.6 if is_large else 0.25):
        few = draw.chance(0.7 if is_large else 0.3)  # for subspace iteration
        keep = draw.size(1, min(first) / 32) if few else draw.integer(1, min(first))
    if not keep and draw.chance(0.5):
        shapes = tuple(draw.shuffled([first, *(sides(1) for _ in range(draw.size(1, 20)))]))
    else:
        batch = draw.size(1, min(_MOST_MATRICES, _WORK / work(first)))
        shapes = ((batch, *first) if batch > 1 else first,)
    count = sum(prod(shape[:-2]) for shape in shapes)
    runs = max(1, min(_MOST_MATRICES // count, round(_WORK / sum(map(work, shapes)))))
    return Problem(number, kind, dtype, shapes, keep, runs, draw.choice(list(GRAPH_OPTIONS)))


def _noise(draw: Draw, shape: Shape, dtype: str) -> np.ndarray:
    real = draw.rng.normal(size=shape)
    return real + 1j * draw.rng.normal(size=shape) if "complex" in dtype else real


def glued_wilkinson(side: int, period: int, glue: float) -> np.ndarray:
    """A tridiagonal matrix whose values come in very tight clusters."""
    places = np.arange(side) % period
    beside = np.diag(np.where(places[1:] == 0, glue, 1), 1)
    return np.diag(abs(places - period // 2)) + beside + beside.T


def _matrix(draw: Draw, problem: Problem, u: np.ndarray, v: np.ndarray) -> Matrix:
    shape, side, dtype = (len(u), len(v)), u.shape[1], problem.dtype
    traits = [kind := draw.choice(_KINDS)]
    if kind in _SPECTRA:
        u = u[:, draw.rng.permutation(side)]
        if problem.kind == "eigh":
            v = u * draw.rng.choice(draw.choice([[1], [-1], [-1, 1]]), side)
        a = u * _SPECTRA[kind](draw, side) @ v.conj().T
    elif kind == "scaled columns":
        scales = draw.rng.permutation(np.logspace(0, -draw.size(2, 330), shape[1]))
        scales = np.sort(scales)[::-1] if draw.chance(0.5) else scales
        a = _noise(draw, shape, dtype) * scales * (scales[:, None] if problem.kind == "eigh" else 1)
    elif kind == "sparse":  # with exact ties, and rows and columns of zeros
        a = np.round(_noise(draw, shape, dtype)) * (draw.rng.random(shape) < 1 / max(shape))
    elif kind == "glued":
        a = glued_wilkinson(side, 1 + 2 * draw.size(1, 15), 0.1 ** draw.integer(0, 16))
        a = np.pad(a, [(0, length - side) for length in shape])
    else:
        a = np.full(shape, _noise(draw, (), dtype))

    if draw.chance(0.25):
        is_huge = draw.chance(0.5)
        traits.append("huge" if is_huge else "tiny")
        a = a / (np.linalg.norm(a) or 1) * _SCALES[np.finfo(dtype).bits][is_huge]
    a = a.astype(dtype)
    if draw.chance(0.05):
        traits.append("not finite")
        a.flat[draw.integer(0, a.size - 1)] = draw.choice([np.nan, np.inf, -np.inf])
    return Matrix(a, tuple(traits))
