"""Checking and converting what users pass. Every error names the op and the argument."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MOST_AXES = 64

NUMERIC_DTYPES = tuple(
    np.dtype(name)
    for name in ("bool", "int32", "int64", "float32", "float64", "complex64", "complex128")
)


def as_array(op: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        array = value
    elif isinstance(value, np.ndarray | np.generic | int | float | complex) or hasattr(
        value, "__jax_array__"
    ):
        try:
            array = jnp.asarray(value)
        except TypeError as error:
            raise TypeError(f"{op}: {name} is not of a type that JAX takes: {error}") from None
    else:
        raise TypeError(
            f"{op}: {name} must be an array or a scalar, got {type(value).__name__}. "
            "Convert it with jnp.asarray."
        )
    check_rank(op, name, array.ndim)
    if not all(isinstance(extent, int) for extent in array.shape):
        raise TypeError(
            f"{op}: {name} must have a fixed shape, since kernels are specialised to it; "
            f"got {array.shape}"
        )
    return array


def check_rank(op: str, name: str, rank: int) -> None:
    if rank > MOST_AXES:
        raise ValueError(f"{op}: {name} may have at most {MOST_AXES} axes, got {rank}")


def promote(op: str, values: Mapping[str, Any]) -> tuple[np.dtype, list[jax.Array]]:
    """The result's dtype, as in jax.numpy, and the operands.

    Only Python scalars and other weakly typed values are converted; the kernels convert the rest
    as they read them.
    """
    arrays = [as_array(op, name, value) for name, value in values.items()]
    for name, array in zip(values, arrays, strict=True):
        if array.dtype not in NUMERIC_DTYPES:
            raise TypeError(
                f"{op}: {name} must have one of the dtypes {', '.join(map(str, NUMERIC_DTYPES))}; "
                f"got {array.dtype}. Convert it with astype."
            )
    dtype = jnp.result_type(*arrays)
    return dtype, [
        array.astype(dtype if array.dtype.kind == "c" else real_dtype(dtype))
        if jax.typeof(array).weak_type
        else array
        for array in arrays
    ]


def real_dtype(dtype: np.dtype) -> np.dtype:
    return dtype.type().real.dtype


def axis_list(op: str, name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from 0. Takes one axis or many, and negative ones."""
    try:
        listed = axes if np.iterable(axes) else (axes,)
        given = tuple(map(operator.index, listed))
    except TypeError:
        raise TypeError(f"{op}: {name} must be static integers, got {axes!r}") from None
    if not all(-rank <= axis < rank for axis in given):
        raise ValueError(f"{op}: {name} must be axes of an array of rank {rank}, got {given}")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) < len(result):
        raise ValueError(f"{op}: {name} must not name an axis twice, got {given}")
    return result


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)
