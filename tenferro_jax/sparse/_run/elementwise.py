"""The functions of `Entrywise` in NumPy and JAX. map_vector.cuh has them for the stream."""

import operator
from collections.abc import Callable
from typing import Any

from tenferro_jax._ops.linalg.conventions import namespace, nonzero
from tenferro_jax._plan.vectors import Function

FUNCTIONS: dict[Function, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "normalize": lambda x, norm: x / nonzero(norm),
    "power": lambda x, power: namespace(x).where(x == 0, power == 0, nonzero(x) ** power),
    "negative": operator.neg,
    "conjugate": lambda x: x.conj(),
    "cast": lambda x: x,
    "imag": lambda x: x.imag,
}
