"""Eager calls on a GPU that compile nothing for new sizes.

Buffers and tables are padded with zeros to a few capacities, and the tables are operands. So a
call needs a new executable only if it combines capacities in a new way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from math import prod
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._plan.cache import PlanCache
from tenferro_jax._plan.capacity import TableDriven, capacity, padded_plan, table_name
from tenferro_jax._plan.steps import Plan, Step
from tenferro_jax._plan.target import Target
from tenferro_jax._runtime.calls import call_step, run_plan
from tenferro_jax._runtime.precompile import precompile

MOST_ELEMENTS = 1 << 27  # past which padding would take gigabytes
SMALL_ELEMENTS = 1 << 22  # up to which a copy through the host is faster than compiling one
_COPIES_BEFORE_COMPILING = 64

kept_on_device = PlanCache(1 << 29)


@dataclass(frozen=True, eq=False)
class PaddedBuffer:
    array: jax.Array  # flat, of a whole capacity, and zero from `size` on
    size: int
    source: jax.Array | None = None  # the array that it was made from

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


def padded(x: Any) -> PaddedBuffer:
    if isinstance(x, PaddedBuffer):
        return x
    if isinstance(x, jax.Array) and _copy_on_device(x.size):
        return PaddedBuffer(_pad(x), x.size, x)
    array = np.zeros(capacity(x.size), x.dtype)
    array[: x.size] = np.ravel(jax.device_get(x))
    return PaddedBuffer(jax.device_put(array), x.size, x if isinstance(x, jax.Array) else None)


def trimmed(x: PaddedBuffer, shape: tuple[int, ...]) -> jax.Array:
    if _copy_on_device(x.size):
        return _trim(x.array, shape)
    return jax.device_put(fetched(x).reshape(shape))


def fetched(x: PaddedBuffer) -> np.ndarray:
    return jax.device_get(x.array)[: x.size]


def _copy_on_device(size: int) -> bool:
    """Counts a copy of this size, and says whether to compile it or to go through the host."""
    is_frequent = size == 1 or next(_copy_counter(size)) >= _COPIES_BEFORE_COMPILING
    return is_frequent or size > SMALL_ELEMENTS


@lru_cache(maxsize=256)
def _copy_counter(size: int) -> Iterator[int]:
    return count()


@jax.jit
def _pad(x: jax.Array) -> jax.Array:
    return jnp.pad(x.reshape(-1), (0, capacity(x.size) - x.size))


@partial(jax.jit, static_argnums=1)
def _trim(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x[: prod(shape)].reshape(shape)


def padded_map(function: Callable[..., Any], x: PaddedBuffer, *others: Any) -> PaddedBuffer:
    """`function` keys the executable. `others` are scalars, or buffers of the same size."""
    arrays = (y.array if isinstance(y, PaddedBuffer) else y for y in others)
    return PaddedBuffer(_map(function, _on_device(x.size), x.array, *arrays), x.size)


@partial(jax.jit, static_argnums=0)
def _map(function: Callable[..., Any], size: jax.Array, x: jax.Array, *others: Any) -> jax.Array:
    return jnp.where(jnp.arange(len(x), dtype=size.dtype) < size, function(x, *others), 0)


@lru_cache(maxsize=4096)
def _on_device(size: int) -> jax.Array:
    return jax.device_put(np.int32(size))


@jax.jit
def padded_vdot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a.conj() * b)


@jax.jit
def padded_norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(padded_vdot(x, x).real)


class PaddedCall(NamedTuple):
    """A plan that is ready to run, with its tables on the device."""

    executable: Callable[..., list[jax.Array]]
    tables: list[jax.Array]
    sizes: tuple[int, ...]  # of the results

    @classmethod
    def of(cls, op: str, plan: Plan, target: Target, sizes: tuple[int, ...]) -> "PaddedCall":
        """The plan must write its results' padding too."""
        plan, tables = padded_plan(plan, target)
        with jax.enable_x64(True):
            return cls(executable_of(op, plan, target), jax.device_put(tables), sizes)

    def __call__(self, *operands: PaddedBuffer) -> list[PaddedBuffer]:
        with jax.enable_x64(True):  # for the tables, and a plan's own buffers
            results = self.executable(self.tables, *(x.array for x in operands))
        return list(map(PaddedBuffer, results, self.sizes))


@lru_cache(maxsize=1024)
def executable_of(op: str, plan: Plan, target: Target) -> Callable[..., list[jax.Array]]:
    @jax.jit
    def padded_call(tables: list[jax.Array], *operands: jax.Array) -> list[jax.Array]:
        siblings = (x for step in plan.steps for x in cast(TableDriven, step.kernel).siblings)
        precompile(Plan((*plan.steps, *(Step(x, (), ()) for x in siblings))), target)
        return run_padded_plan(plan, tables, operands, partial(call_step, op, target))

    return padded_call


def run_padded_plan(
    plan: Plan, tables: Sequence[Any], operands: Sequence[Any], run_step: Callable[..., Any]
) -> list[Any]:
    buffers = {table_name(i): x for i, x in enumerate(tables)}
    buffers |= {f"operand{i}": x for i, x in enumerate(operands)}
    written = run_plan(plan, buffers, run_step)
    return [written[name] for name in plan.results]
