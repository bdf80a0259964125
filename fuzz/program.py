"""A whole program, and how it is compiled. Its number alone decides everything about it."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fuzz.call import FLOATS, HALVES, Call, Draw, Operand
from fuzz.contexts import CONTEXTS, chained
from fuzz.families import FAMILIES
from tenferro_jax.testing import _contexts

SCALE = 1 << 20  # elements; the planner gives operands of this size its specialised kernels

GRAPH_OPTIONS: dict[str, dict[str, Any]] = {**_contexts.GRAPH_OPTIONS, "default": {}}
_MOST_SCALES = 48  # in all the operands together


@dataclass(frozen=True)
class Program:
    number: int
    call: Call
    donated: tuple[int, ...]
    graphs: str

    def __str__(self) -> str:
        types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.call.operands)
        return f"{self.call.text}\nof {types}\ndonating {self.donated}, graphs {self.graphs}"

    def traced(self) -> jax.stages.Traced:
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.call.operands)
        return jax.jit(self.call.run, donate_argnums=self.donated).trace(*types)

    def inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(self.number)
        return [_values(rng, operand) for operand in self.call.operands]


def draw_program(number: int, scale: int = SCALE) -> Program:
    draw = Draw(number, scale)
    dtype = draw.choice(FLOATS)
    call = draw.choice(FAMILIES)(draw, dtype)
    for _ in range(draw.choice([1, 2, 2, 3, 3, 4])):
        if draw.chance(0.12):
            larger = chained(draw, call, draw.choice(FAMILIES)(draw, dtype))
        else:
            larger = draw.choice(CONTEXTS)(draw, call)
        if larger and sum(x.size for x in larger.operands + larger.results) < _MOST_SCALES * scale:
            call = larger
    types = {(y.size, y.dtype) for y in call.results}
    reusable = [i for i, x in enumerate(call.operands) if (x.size, x.dtype) in types]
    donated = tuple(i for i in reusable if draw.chance(0.6))
    return Program(number, call, donated, draw.choice(list(GRAPH_OPTIONS)))


def _values(rng: np.random.Generator, operand: Operand) -> np.ndarray:
    dtype, (low, high) = np.dtype(operand.dtype), operand.bounds or (-2, 2)
    if dtype.kind == "b":
        return np.asarray(rng.random(operand.shape) < 0.3)
    if dtype.kind in "iu":
        low = max(low, np.iinfo(dtype).min)
        return np.asarray(rng.integers(int(low), int(high) + 1, operand.shape, dtype))
    if operand.dtype in HALVES:
        return _values(rng, operand._replace(dtype="float32")).astype(dtype)
    real = np.finfo(dtype).dtype
    values = rng.random(operand.size * dtype.itemsize // real.itemsize, real) * (high - low) + low
    return values.view(dtype).reshape(operand.shape)
