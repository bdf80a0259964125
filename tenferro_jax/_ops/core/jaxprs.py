"""Looking inside traced programs."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in bodies(equation):
            yield from equations(inner)


def hijax_call(equation: JaxprEqn) -> Any:
    """The `jax.experimental.hijax` primitive that an equation applies, or None."""
    return equation.params.get("_prim") if equation.primitive.name == "call_hi_primitive" else None


def name_of(equation: JaxprEqn) -> str:
    call = hijax_call(equation)
    return type(call).__name__ if call else equation.primitive.name


def bodies(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """The jaxprs among an equation's parameters, in whatever container."""
    return _jaxprs_in((hijax_call(equation) or equation).params)


def bodies_on_cuda(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """Of the branches of `platform_dependent`, only CUDA's."""
    if not (platforms := equation.params.get("branches_platforms")):
        return bodies(equation)
    branches = zip(equation.params["branches"], platforms, strict=True)
    return _jaxprs_in([body for body, own in branches if own is None or "cuda" in own][:1])


def _jaxprs_in(param: Any) -> Iterator[Jaxpr]:
    if isinstance(param, Jaxpr):
        yield param
    elif isinstance(param, ClosedJaxpr | jax.stages.Traced):
        yield from _jaxprs_in(param.jaxpr)
    elif isinstance(param, tuple | list | dict):
        for item in param.values() if isinstance(param, dict) else param:
            yield from _jaxprs_in(item)


def byte_count(aval: Any) -> int:
    """0 for what is no array of numbers, or has no fixed shape."""
    if not isinstance(aval, jax.core.ShapedArray) or not isinstance(aval.dtype, np.dtype):
        return 0
    return aval.size * aval.dtype.itemsize if isinstance(aval.size, int) else 0


def traffic(equation: JaxprEqn) -> int:
    return sum(byte_count(atom.aval) for atom in (*equation.invars, *equation.outvars))
