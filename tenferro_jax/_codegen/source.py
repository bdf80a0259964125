"""The pieces that every generated translation unit is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TypeAlias

import numpy as np

from tenferro_jax._plan.problem import Arithmetic

# A number or truth value becomes a constant, a string a type alias and a mapping a nested struct.
# A list holds the lines of a definition in braces, whose head is the member's name.
Members: TypeAlias = Mapping[str, "int | str | list[str] | Members"]

_C_TYPES = {
    "bool": "bool",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


@dataclass(frozen=True)
class Launch:
    """A kernel whose parameters are a step's reads, its writes and then `constants`."""

    name: str
    source: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    constants: tuple[bytes, ...] = ()
    options: tuple[str, ...] = ()  # for NVRTC
    carve_out: int = 0  # percent of the most shared memory to set aside; 0 leaves it to the driver


@cache
def headers() -> dict[str, str]:
    folder = files("tenferro_jax") / "_kernels"
    return {f.name: f.read_text("utf-8") for f in folder.iterdir() if f.name.endswith(".cuh")}


def c_type(dtype: np.dtype) -> str:
    """A dtype that we only move, such as float16, is carried as its bits."""
    return _C_TYPES.get(dtype.name, f"u{8 * dtype.itemsize}")


def _struct(name: str, members: Members) -> list[str]:
    lines = []
    for member, value in members.items():
        if isinstance(value, bool):
            lines.append(f"static constexpr bool {member} = {str(value).lower()};")
        elif isinstance(value, int):
            lines.append(f"static constexpr u{32 if value < 1 << 32 else 64} {member} = {value};")
        elif isinstance(value, str):
            lines.append(f"using {member} = {value};")
        elif isinstance(value, list):
            lines += [f"{member} {{", *(f"  {line}" for line in value), "};"]
        else:
            lines += _struct(member, value)
    return [f"struct {name} {{", *(f"  {line}" for line in lines), "};"]


def kernel_source(
    template: str,
    members: Members,
    parameters: Mapping[str, str],
    blocks_per_sm: int = 1,
    header: str | None = None,
    bundled: int | None = None,
) -> tuple[str, str]:
    """The name and source of a kernel that calls `template<P>`, by default from `template.cuh`.

    The first `bundled` parameters are passed on together, in braces.
    """
    name = f"tenferro_{template}"
    declared = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
    arguments = list(parameters)
    if bundled is not None:
        arguments[:bundled] = ["{" + ", ".join(arguments[:bundled]) + "}"]
    lines = [
        f'#include "{header or template}.cuh"',
        "using namespace tenferro;",
        *_struct("P", members),
        f"TF_KERNEL(P::kThreads, {blocks_per_sm}) {name}({declared}) {{",
        f"  {template}<P>({', '.join(arguments)});",
        "}\n",
    ]
    return name, "\n".join(lines)


CONTRACTION_PARAMETERS = {
    "lhs": "const P::Lhs*",
    "rhs": "const P::Rhs*",
    "alpha": "const P::Out*",
    "beta": "const P::Out*",
    "out": "P::Out*",
}


def epilogue_members(arithmetic: Arithmetic) -> Members:
    return {
        "Out": c_type(arithmetic.dtypes[-1]),
        "kScales": arithmetic.scales,
        "kAccumulates": arithmetic.accumulates,
    }


def arithmetic_members(arithmetic: Arithmetic, real: np.dtype) -> Members:
    return {
        "Lhs": c_type(arithmetic.dtypes[0]),
        "Rhs": c_type(arithmetic.dtypes[1]),
        "Real": c_type(real),
        "Sum": "Complex<Real>" if max(arithmetic.parts) == 2 else "Real",
        "kConjugateLhs": arithmetic.conjugate[0],
        "kConjugateRhs": arithmetic.conjugate[1],
        **epilogue_members(arithmetic),
    }


def engine_members(arithmetic: Arithmetic, tensor_cores: bool) -> Members:
    real = np.dtype("float64") if tensor_cores else arithmetic.real_dtype
    engine = "TensorCoreEngine" if tensor_cores else "ScalarEngine"
    return {"Engine": engine, **arithmetic_members(arithmetic, real)}
