"""Rounding a table-driven plan up to a few capacities, so that one executable serves many."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, Self, cast

import numpy as np

from tenferro_jax._plan.shapes import round_up
from tenferro_jax._plan.steps import Plan, Step, StepKernel
from tenferro_jax._plan.target import Target

# The host takes longer than this over a padded call, so a faster plan would gain nothing.
CALL_SECONDS = 1e-4

_LEAST_ELEMENTS = 1 << 14
_LEAST_TABLE_WORDS = 1 << 9
_COARSE_BITS = 20  # up to here padding costs less than one more executable would


class TableDriven(StepKernel, Protocol):
    def padded(self, table_bytes: int, target: Target) -> Self:
        """The kernel with nothing left of this plan's sizes, for tables that end in zeros."""

    @property
    def siblings(self) -> Sequence[StepKernel]:
        """Kernels that a program with this one soon needs too, so they compile beside it."""


def capacity(size: int, least: int = _LEAST_ELEMENTS) -> int:
    """The next power of 4, and past 2^20 the next power of 2."""
    bits = (max(size, 1) - 1).bit_length()
    return max(1 << (round_up(bits, 2) if bits < _COARSE_BITS else bits), least)


def padded_plan(plan: Plan, target: Target) -> tuple[Plan, list[np.ndarray]]:
    """A plan without constants, and the tables that it takes as `table0`, `table1` and so on.

    The given plan's operands and results must have whole capacities already.
    """
    arrays = [constant.array for constant in plan.constants]
    words = capacity(max(map(len, arrays)), _LEAST_TABLE_WORDS)
    tables = np.zeros((len(arrays), words), np.uint64)
    for table, array in zip(tables, arrays, strict=True):
        table[: len(array)] = array
    names = {constant.name: table_name(i) for i, constant in enumerate(plan.constants)}

    def padded(step: Step) -> Step:
        return replace(
            step,
            kernel=cast(TableDriven, step.kernel).padded(tables[0].nbytes, target),
            reads=tuple(name and names.get(name, name) for name in step.reads),
            writes=tuple(buffer._replace(size=capacity(buffer.size)) for buffer in step.writes),
        )

    return Plan(tuple(map(padded, plan.steps)), results=plan.results), list(tables)


def table_name(position: int) -> str:
    return f"table{position}"
