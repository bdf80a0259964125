"""A tensor's buffer as a vector, with JAX's promotion."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tenferro_jax._ops.core.arguments import numeric
from tenferro_jax._plan.vectors import Function
from tenferro_jax._scalar import real_dtype
from tenferro_jax.sparse._plan.vectors import plan_map, plan_with_scalar
from tenferro_jax.sparse._run import TRACED, Runner, run_on, runner_for
from tenferro_jax.sparse._run.elementwise import FUNCTIONS
from tenferro_jax.sparse._run.values import InNumPy, Values, source_of


def check_promotion(*operands: Values) -> None:
    """No plan is made again when `jax.numpy_dtype_promotion` changes, so each call asks."""
    for x in operands:
        if x.dtype is not operands[0].dtype:
            jax.dtypes.result_type(*[y.dtype for y in operands])
            return


def _runner_for(x: Values, *others: Values) -> Runner:
    """A stack of tensors, as `vmap` returns one, has elementwise arithmetic too."""
    return runner_for(x, *others) if len(x.shape) == 1 else TRACED


def mapped(function: Function, x: Values, dtype: np.dtype | None = None) -> Values:
    return run_on(_runner_for(x), plan_map, (function, x.shape[-1], dtype), [x])[1][0]


def conjugated(x: Values) -> Values:
    is_unchanged = x.dtype.kind != "c" and type(x) is not Values  # a leaf may yet be donated
    return x if is_unchanged else mapped("conjugate", x)


def part_of(function: Function, x: Values) -> Values:
    return mapped(function, x, real_dtype(x.dtype) if x.dtype.kind == "c" else None)


@np.errstate(all="ignore")
def of_few(function: Callable[[Any], Any], x: Values) -> Values:
    """Eagerly in NumPy, where a split's values are anyway: XLA would compile for each size."""
    if runner_for(x) is TRACED:
        return Values(function(TRACED.take(x)))
    return InNumPy(np.atleast_1d(function(x.for_numpy())))


def with_scalar(op: str, function: Function, x: Values, scalar: Any) -> Values:
    """`scalar` is a number, an array, or the `Values` of a tensor of rank 0."""
    if isinstance(scalar, int | float | complex | np.number):
        is_weak_real = type(scalar) in (int, float) and x.dtype.kind in "fc"
        dtype = x.dtype if is_weak_real else jax.dtypes.result_type(x.dtype, scalar)
        if (runner := _runner_for(x)) is TRACED:
            return Values(FUNCTIONS[function](TRACED.take(x), scalar))
        own = dtype if isinstance(scalar, complex | np.complexfloating) else real_dtype(dtype)
        other: Values = InNumPy(np.array([scalar], own))
    else:
        scalar = source_of(scalar) or scalar
        other = scalar if isinstance(scalar, Values) else Values(_scalar_array(op, scalar))
        like = other.dtype if other is scalar else other.for_jax()
        dtype = x.dtype if other.dtype is x.dtype else jax.dtypes.result_type(x.dtype, like)
        if other.dtype.kind not in "fc" and dtype.kind in "fc":
            other = Values(other.for_jax().astype(real_dtype(dtype)))
        if (runner := _runner_for(x, other)) is TRACED:
            return Values(FUNCTIONS[function](TRACED.take(x), other.for_jax(())))
    return run_on(runner, plan_with_scalar, (function, x.shape[0], dtype), (x, other))[1][0]


def _scalar_array(op: str, value: Any) -> jax.Array:
    if getattr(value, "ndim", 0):
        raise TypeError(
            f"{op}: the other operand must be a scalar, got shape {np.shape(value)}. "
            "Multiply tensors with sparse.einsum."
        )
    return numeric(op, "the scalar", value)
