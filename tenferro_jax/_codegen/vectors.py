"""Launches of the kernels on flat vectors."""

import struct
from functools import cache

import numpy as np

from tenferro_jax._codegen.source import Launch, Members, c_type, instantiate, launch_of
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.vectors import (
    PARTIAL_BYTES,
    THREADS,
    UNROLL,
    Combine,
    Dots,
    Dtypes,
    Function,
    MapVector,
)
from tenferro_jax._scalar import real_dtype


@launch_of.register
def map_vector_launch(kernel: MapVector) -> Launch:
    blocks, arguments = (
        ceil_div(kernel.size, THREADS * UNROLL),
        struct.pack("QQ", kernel.size, kernel.stride),
    )
    return _map_vector(kernel.function, kernel.dtypes).sized(blocks, 1, arguments)


@cache
def _map_vector(function: Function, dtypes: Dtypes) -> Launch:
    value = np.result_type(*dtypes)
    members: Members = {
        "kThreads": THREADS,
        "kUnroll": UNROLL,
        **dict(zip(("A", "B", "Out"), map(c_type, dtypes), strict=True)),
        "Value": c_type(value),
        "Real": c_type(real_dtype(value)),
        "template <class U> static TF_INLINE Value apply(Value a, U b)": [
            f"return functions::{function}(a, b);"
        ],
    }
    parameters = {
        "a": "const P::A*",
        "b": "const P::B*",
        "out": "P::Out*",
        "arguments": "MapArguments",
    }
    return instantiate("vectors/map_vector.cuh", members, parameters, 0)


@launch_of.register
def dots_launch(kernel: Dots) -> Launch:
    launch = _dots(kernel.dtypes, kernel.is_norm)
    return launch.sized(kernel.partials, kernel.vectors, struct.pack("Q", kernel.size))


@cache
def _dots(dtypes: Dtypes, is_norm: bool) -> Launch:
    members: Members = {
        "kThreads": THREADS,
        **dict(zip(("A", "B", "Out"), map(c_type, dtypes), strict=True)),
        "Sum": "Squares" if is_norm else c_type(np.result_type(*dtypes, "f8")),
    }
    parameters = {
        "vectors": "const P::A*",
        "other": "const P::B*",
        "partials": "P::Sum*",
        "arrivals": "u32*",
        "out": "P::Out*",
        "size": "u64",
    }
    shared = THREADS * PARTIAL_BYTES
    return instantiate("vectors/dots.cuh", members, parameters, 0, shared_bytes=shared)


@launch_of.register
def combine_launch(kernel: Combine) -> Launch:
    arguments = struct.pack("QQ", kernel.size, kernel.vectors)
    return _combine(kernel.dtype).sized(
        ceil_div(kernel.size, THREADS * UNROLL), kernel.results, arguments
    )


@cache
def _combine(dtype: np.dtype) -> Launch:
    members: Members = {
        "kThreads": THREADS,
        "kUnroll": UNROLL,
        "Element": c_type(dtype),
        "Real": c_type(real_dtype(dtype)),
        "Sum": c_type(np.result_type(dtype, "f8")),
    }
    parameters = {
        "vectors": "const P::Element*",
        "weights": "const P::Sum*",
        "minuend": "const P::Element*",
        "unit": "const double*",
        "out": "P::Element*",
        "arguments": "CombineArguments",
    }
    return instantiate("vectors/combine.cuh", members, parameters, 0)
