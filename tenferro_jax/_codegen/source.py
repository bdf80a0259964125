"""The pieces that every generated translation unit is made of."""

from collections.abc import Mapping
from functools import cache, singledispatch
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from tenferro_jax._plan.steps import StepKernel
from tenferro_jax._scalar import is_half

# A number or truth value becomes a constant, a string a type alias and a mapping a nested struct.
# A list holds the lines of a definition in braces, whose head is the member's name.
Members: TypeAlias = Mapping[str, "int | str | list[str] | Members"]

_KERNELS = Path(__file__).parents[1] / "_kernels"

MAY_SPILL = "-DTF_MAY_SPILL"  # an option that keeps a kernel's occupancy, whatever that spills

_C_TYPES = {
    "bool": "bool",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


class Launch(NamedTuple):
    """A kernel whose parameters are a step's reads, its writes and then `constants`."""

    name: str
    source: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    constants: tuple[bytes, ...] = ()
    options: tuple[str, ...] = ()  # for NVRTC
    carve_out: int = 0  # percent of the most shared memory to set aside; 0 leaves it to the driver
    # Its blocks wait for each other, so the grid is cut to one on each multiprocessor.
    is_resident: bool = False
    cluster: int = 0  # the blocks in each, which the source declares

    def sized(self, x: int, y: int = 1, *constants: bytes, more_shared: int = 0) -> "Launch":
        """For a kernel whose source has no size in it, and is generated once."""
        name, source, _, threads, shared, _, *rest = self
        return Launch._make(
            (name, source, (x, y, 1), threads, shared + more_shared, constants, *rest)
        )


@singledispatch
def launch_of(kernel: StepKernel) -> Launch:
    raise TypeError(f"{kernel.strategy} is not a generated kernel")


def is_generated(kernel: StepKernel) -> bool:
    return launch_of.dispatch(type(kernel)) is not launch_of.dispatch(object)


@cache
def headers() -> dict[str, str]:
    """The text of each header in `_kernels`, by the name that includes it."""
    paths = sorted(_KERNELS.rglob("*.cuh"))
    return {path.relative_to(_KERNELS).as_posix(): path.read_text("utf-8") for path in paths}


def c_type(dtype: np.dtype) -> str:
    """For arithmetic."""
    if dtype.name not in _C_TYPES:
        raise TypeError(f"the kernels only move {dtype}, and have no arithmetic on it")
    return _C_TYPES[dtype.name]


def storage_type(dtype: np.dtype) -> str:
    """The floats that are narrower than float32 are carried as their bits."""
    bits = f"u{8 * dtype.itemsize}"
    return bits if is_half(dtype) else _C_TYPES.get(dtype.name, bits)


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


def instantiate(
    header: str,
    members: Members,
    parameters: Mapping[str, str],
    grid: int | tuple[int, int],
    blocks_per_sm: int = 1,
    function: str | None = None,
    bundled: int | None = None,
    **settings: Any,
) -> Launch:
    """A kernel that calls `function<P>` of a header in `_kernels`, by default named as it is.

    P has the `members`, with kThreads among them. The first `bundled` parameters are passed on
    together, in braces. `settings` are more fields of the launch.
    """
    function = function or Path(header).stem
    name = f"tenferro_{function}"
    declared = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
    arguments = list(parameters)
    if bundled is not None:
        arguments[:bundled] = ["{" + ", ".join(arguments[:bundled]) + "}"]
    cluster = f"TF_CLUSTER({blocks}) " if (blocks := settings.get("cluster")) else ""
    lines = [
        f'#include "{header}"',
        "using namespace tenferro;",
        *_struct("P", members),
        f"TF_KERNEL(P::kThreads, {blocks_per_sm}) {cluster}{name}({declared}) {{",
        f"  {function}<P>({', '.join(arguments)});",
        "}\n",
    ]
    x, y = grid if isinstance(grid, tuple) else (grid, 1)
    return Launch(name, "\n".join(lines), (x, y, 1), cast(int, members["kThreads"]), **settings)
