"""Steps as launches on the session's stream. No size is in a kernel's source, so none compiles."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from tenferro_jax._codegen import launch_of
from tenferro_jax._plan.grouped.gemm import GroupedGemm, plan_grouped
from tenferro_jax._plan.grouped.jobs import LONGEST_SIDE
from tenferro_jax._plan.grouped.moves import BlockCopy, Moves, plan_moves
from tenferro_jax._plan.linalg.choose import plan_packed
from tenferro_jax._plan.linalg.problem import Stack
from tenferro_jax._plan.problem import Arithmetic
from tenferro_jax._plan.steps import Plan, StepKernel
from tenferro_jax._plan.vectors import Combine, Dots, MapVector, plan_dot, plan_map
from tenferro_jax._scalar import real_dtype
from tenferro_jax.cuda._direct.arrays import StreamArray
from tenferro_jax.cuda._direct.stream import DirectStream, ProgramBuilder, Slot, StreamProgram
from tenferro_jax.sparse._plan.steps import (
    BlockStep,
    Copy,
    Decompose,
    Entrywise,
    InnerProduct,
    Multiply,
    Norm,
    Ones,
    Recipe,
    reads_of,
)
from tenferro_jax.sparse._run.values import OnStream, Values

_NEGLIGIBLE_SECONDS = 3e-5  # weighing another plan would take the host longer
_MOST_JOBS = 1 << 22  # a dense product of more matrices is worth a kernel of its own


class SessionRunner:
    def __init__(self, stream: DirectStream) -> None:
        self.stream, self.wrap = stream, partial(OnStream, stream)
        tuned = stream.target.tuning.sparse
        self.model = tuned._replace(negligible=_NEGLIGIBLE_SECONDS, is_eager=True)
        self._dtypes_in_use: set[tuple[np.dtype, bool, bool]] = set()

    def take(self, values: Values) -> StreamArray:
        return values.for_stream(self.stream)

    def compile(self, recipe: Recipe, dtypes: Sequence[np.dtype]) -> StreamProgram | None:
        if (
            kind := (np.result_type(*dtypes), recipe.is_signed, recipe.adds)
        ) not in self._dtypes_in_use:
            self._dtypes_in_use.add(kind)
            self.stream.expect(map(launch_of, self._usual_kernels(*kind)))

        builder = ProgramBuilder(self.stream, len(dtypes))
        buffers = list(map(Slot, range(len(dtypes)), recipe.sizes, dtypes))
        for step in recipe.steps:
            operands = [buffers[i] for i in reads_of(step)]
            if isinstance(step, Ones):
                ones = np.ones(step.size, real_dtype(operands[0].dtype))
                buffers.append(Slot(builder.constant(ones.tobytes()), step.size, ones.dtype))
                continue
            a, b = operands[0], operands[-1]
            if (plan := self._plan(step, a, b)) is None:
                return None
            if plan.steps:
                buffers += builder.add(plan, [a, b])
            else:
                buffers.append(Slot(builder.new_slot(), 0, np.promote_types(a.dtype, b.dtype)))
        # A result has memory of its own, since its tensor may outlive a donated operand.
        results = [buffers[i] for i in recipe.results]
        for position, x in enumerate(results):
            if x.number < len(dtypes):
                copy = plan_map(MapVector("cast", (x.dtype,) * 3, x.size, 0))
                (results[position],) = builder.add(copy, [x, x])
        return builder.build(results)

    def _plan(self, step: BlockStep, a: Slot, b: Slot) -> Plan | None:
        """A step with one operand has it twice."""
        dtypes = a.dtype, b.dtype, np.promote_types(a.dtype, b.dtype)
        match step:
            case Copy(_, moves, size):
                return plan_moves(BlockCopy(moves, ((a.size,), (size,)), a.dtype))
            case Multiply():
                return self._product(step, a, b, Arithmetic(dtypes))
            case Entrywise(_, other, function, dtype):
                stride = int(other is not None and b.size == a.size)
                types = *dtypes[:2], dtypes[2] if dtype is None else dtype
                return plan_map(MapVector(function, types, a.size, stride))
            case InnerProduct():
                return plan_dot(Dots(dtypes, a.size))
            case Norm():
                return plan_dot(Dots((*dtypes[:2], real_dtype(a.dtype)), a.size, is_norm=True))
        assert isinstance(step, Decompose)
        stacks = [
            Stack(step.kind, 1, m, n, a.dtype, group_rank=step.rank, is_packed=True)
            for m, n in step.shapes
        ]
        return plan_packed(stacks, self.stream.target)

    def _product(self, step: Multiply, lhs: Slot, rhs: Slot, arithmetic: Arithmetic) -> Plan | None:
        is_vast = step.matrices > _MOST_JOBS or max(lhs.size, rhs.size) > LONGEST_SIDE
        if is_vast and step.dense_sides(lhs.size, rhs.size):
            return None
        sizes = (lhs.size,), (rhs.size,), (step.size,)
        problem = GroupedGemm(step.jobs(), sizes, step.transposed, arithmetic, is_hurried=True)
        return plan_grouped(problem, self.stream.target)

    def _usual_kernels(self, dtype: np.dtype, is_signed: bool, adds: bool) -> Iterator[StepKernel]:
        """They compile side by side at the first op, rather than one by one later."""
        if adds:
            for each in False, True:
                yield from self._usual_kernels(dtype, each, False)
        one, wide = Slot(0, 1, dtype), np.result_type(dtype, np.float64)
        sides, origin = np.ones((3, 1), int), np.zeros((3, 1), int)
        signs = np.ones(1, bool) if is_signed else None
        steps: list[BlockStep] = [
            Copy(0, Moves.of([], origin[:2], coefficients=signs, adds=adds), 1),
            *(
                Multiply(0, 0, sides, origin, None, (a, b), 1, signs)
                for a, b in product(*[[False, True]] * 2)
            ),
            *(Decompose(0, "svd", [(side, side)]) for side in (1, 64)),
            Decompose(0, "svd", [(4096, 64)]),
        ]
        for plan in filter(None, (self._plan(step, one, one) for step in steps)):
            yield from (step.kernel for step in plan.steps)
        yield MapVector("multiply", (dtype, real_dtype(dtype), dtype), 1, 1)
        yield from (Dots((dtype, dtype, wide), 1), Combine(dtype, 1, 1))
        yield from (Dots((dtype, dtype, real_dtype(x)), 1, is_norm=True) for x in (dtype, wide))
