"""Estimating a program's peak memory, from the lifetimes of its buffers in program order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from tenferro_jax._ops.core import jaxprs
from tenferro_jax._ops.core.composite import expanded_bodies
from tenferro_jax._ops.core.primitive import OPS
from tenferro_jax._ops.core.sharding import mesh_axes
from tenferro_jax._plan.target import Target

# By the start of a primitive's name: each result is the operand in the same place.
VIEWS = ("reshape", "squeeze", "stop_gradient", "optimization_barrier", "name", "pvary", "pcast")
LOOPS = ("scan", "while", "Scan3")
_NEVER_IN_PLACE = (
    "dot_general",
    "transpose",
    "gather",
    "rev",
    "fft",
    "conv",
    "ffi_call",
    "all_to_all",
    "ppermute",
)


@dataclass(eq=False)
class _Array:
    bytes: int


class _Instruction(NamedTuple):
    reads: Sequence[_Array]
    # Each new array, and those whose memory it may take over if nothing reads them later.
    writes: Sequence[tuple[_Array, Sequence[_Array]]]
    scratch: int = 0


def peak_bytes(jaxpr: Jaxpr, target: Target) -> int:
    """On each device of an explicit mesh, and with the arguments, none of which is donated."""
    inputs = _arrays_for([*jaxpr.constvars, *jaxpr.invars])
    return sum(x.bytes for x in inputs) + _peak_beyond(inputs, jaxpr, target, keeps_inputs=True)


def _peak_beyond(inputs: list[_Array], jaxpr: Jaxpr, target: Target, keeps_inputs: bool) -> int:
    instructions: list[_Instruction] = []
    needed = {*_trace(jaxpr, inputs, target, instructions), *(inputs if keeps_inputs else ())}
    live = []  # those that are not dead code, last first, and what each is the last to use
    for instruction in reversed(instructions):
        written = {array for array, _ in instruction.writes}
        if written & needed:
            live.append((instruction, {*instruction.reads, *written} - needed))
            needed.update(instruction.reads)

    owned: dict[_Array, int] = {}
    used = peak = 0
    for instruction, dying in reversed(live):
        for array, donors in instruction.writes:
            donor = next((x for x in donors if x in dying and x.bytes == array.bytes), None)
            if donor:
                dying.remove(donor)
            owned[array] = owned.pop(donor, 0) if donor else array.bytes
            used += 0 if donor else array.bytes
        peak = max(peak, used + instruction.scratch)
        used -= sum(owned.pop(array, 0) for array in dying)
    return peak


def _arrays_for(variables: Iterable[Any]) -> list[_Array]:
    return [_Array(jaxprs.byte_count(x.aval) // _shard_count(x.aval)) for x in variables]


def _shard_count(aval: Any) -> int:
    if not jaxprs.byte_count(aval):
        return 1
    return prod(aval.sharding.mesh.shape[axis] for axes in mesh_axes(aval) for axis in axes)


def _trace(
    jaxpr: Jaxpr, inputs: list[_Array], target: Target, instructions: list[_Instruction]
) -> list[_Array]:
    """Appends the jaxpr's instructions, and returns its results."""
    known = dict(zip(jaxpr.constvars, _arrays_for(jaxpr.constvars), strict=True))
    known |= zip(reversed([*jaxpr.constvars, *jaxpr.invars]), reversed(inputs), strict=False)

    def arrays(atoms: Iterable[Any]) -> list[_Array]:
        return [_Array(0) if isinstance(x, Literal) else known[x] for x in atoms]

    for equation in jaxpr.eqns:
        operands, bodies = arrays(equation.invars), list(expanded_bodies(equation))
        if equation.primitive.name.startswith(VIEWS):
            results = operands
        elif equation.primitive in OPS:
            results = _trace_plan(equation, operands, target, instructions)
        elif _is_a_call(equation, bodies):
            results = _trace(bodies[0], operands, target, instructions)
        else:
            results = _arrays_for(equation.outvars)
            donors = [] if equation.primitive.name in _NEVER_IN_PLACE else operands
            scratch = max(_scratch_of(bodies, target), default=0)
            instructions.append(
                _Instruction(operands, [(array, donors) for array in results], scratch)
            )
        known.update(zip(equation.outvars, results, strict=False))
    return arrays(jaxpr.outvars)


def _scratch_of(bodies: Iterable[Jaxpr], target: Target) -> Iterator[int]:
    for body in bodies:
        yield _peak_beyond(_arrays_for(body.invars), body, target, keeps_inputs=False)


def _is_a_call(equation: JaxprEqn, bodies: Sequence[Jaxpr]) -> bool:
    """Whether it runs one body once, on its own operands."""
    if len(bodies) != 1 or jaxprs.name_of(equation) in LOOPS:
        return False
    pairs = (equation.invars, bodies[0].invars), (equation.outvars, bodies[0].outvars)
    return all(
        [x.bytes for x in _arrays_for(a)] == [x.bytes for x in _arrays_for(b)] for a, b in pairs
    )


def _trace_plan(
    equation: JaxprEqn, operands: list[_Array], target: Target, instructions: list[_Instruction]
) -> list[_Array]:
    op = OPS[equation.primitive]
    plan = op.plan(target, *(x.aval for x in equation.invars), **equation.params)
    *fixed, numbered = op.operand_names
    names = [*fixed, *map(numbered.format, range(len(operands)))]
    known = dict(zip(names, operands, strict=False))
    for step in plan.steps:
        reads = [known[name] for name in (*step.reads, step.overwrites) if name in known]
        donors = [known[step.overwrites]] if step.overwrites else []
        written = [_Array(buffer.bytes) for buffer in step.writes]
        instructions.append(
            _Instruction(reads, [(x, donors if x is written[0] else []) for x in written])
        )
        known.update(zip((buffer.name for buffer in step.writes), written, strict=True))
    return [known.get(name, _Array(0)) for name in plan.results]
