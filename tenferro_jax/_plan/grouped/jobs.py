"""The jobs of a grouped GEMM, and what derivatives and vmap make of them."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from tenferro_jax._plan.problem import LHS, OUT, RHS
from tenferro_jax._plan.tables import Table, address, expand, starts_of

LONGEST_SIDE = 2**31 - 1

Sizes = tuple[tuple[int, ...], ...]  # the elements in each buffer of lhs, of rhs and of the result


class Jobs(Table):
    """A column for each job: m, n, k, the offsets of three packed blocks, a buffer, and 1 if the
    product is negated.

    The operands and the result are lists of buffers of one length. A job's three blocks lie in the
    buffers at one position.
    """

    @classmethod
    def of(
        cls, sides: Iterable[Any], offsets: Iterable[Any], buffer: Any = 0, negated: Any = 0
    ) -> Self:
        rows = *sides, *offsets, buffer, negated
        values = np.empty((len(rows), np.broadcast(*rows).size), np.int64)
        for position, row in enumerate(rows):
            values[position] = row
        return cls(values)

    def __len__(self) -> int:
        return self.values.shape[1]

    @property
    def sides(self) -> np.ndarray:
        return self.values[:3]

    @property
    def offsets(self) -> np.ndarray:
        return self.values[3:6]

    @property
    def buffers(self) -> np.ndarray:
        return self.values[6]

    @property
    def negated(self) -> np.ndarray:
        return self.values[7]

    @property
    def block_sizes(self) -> np.ndarray:
        m, n, k = self.sides
        return np.stack([m * k, k * n, m * n])

    def by_output(self) -> tuple[np.ndarray, np.ndarray]:
        """The jobs that write something, in order of address and then in their own.

        Also whether each is the first with its output block.
        """
        (m, n, _), places = self.sides, address(self.buffers, self.offsets[OUT])
        order = np.lexsort((n, m, places))
        order = order[(m * n)[order] > 0]
        blocks = np.stack([places, m, n])[:, order]
        return order, np.count_nonzero(np.diff(blocks, prepend=-1), axis=0) > 0

    def overlap(self) -> tuple[int, int] | None:
        """Two jobs whose output blocks meet but are not the same, if there are any."""
        order, is_first = self.by_output()
        firsts = order[is_first]
        starts = address(self.buffers, self.offsets[OUT])[firsts]
        (found,) = np.nonzero(starts[1:] < (starts + self.block_sizes[OUT, firsts])[:-1])
        return (int(firsts[found[0]]), int(firsts[found[0] + 1])) if len(found) else None

    def in_buffers(self, positions: Any) -> Self:
        """The jobs at some ascending positions of the lists, for lists of those buffers alone."""
        values = self.values[:, np.isin(self.buffers, positions)]
        return self.of(values[:3], values[3:6], np.searchsorted(positions, values[6]), values[7])

    def with_offsets(self, tensor: int, offsets: np.ndarray) -> Self:
        values = self.values.copy()
        values[3 + tensor] = offsets
        return type(self)(values)

    def swapped(self) -> Self:
        """The jobs of the transposed products."""
        return type(self)(self.values[[1, 0, 2, 4, 3, 5, 6, 7]])

    def repeated(self, times: int, strides: Sequence[Sequence[int]]) -> Self:
        """Each repeat moves each block on by the stride of its tensor and buffer."""
        steps = np.zeros_like(self.values)
        steps[3:6] = np.array(strides, np.int64)[:, self.buffers]
        repeats = self.values[:, None] + np.arange(times)[:, None] * steps[:, None]
        return type(self)(repeats.reshape(len(steps), -1))

    def towards(
        self, side: int, transposed: Sequence[bool]
    ) -> tuple[Self, tuple[int, int], tuple[bool, bool]]:
        """The jobs that compute one operand's cotangent, as that operand is stored.

        Also the two tensors that they multiply, and whether each is read transposed.
        """
        m, n, k = self.sides
        if side == LHS:
            sides, factors, flags = (m, k, n), (OUT, RHS), (False, not transposed[RHS])
        else:
            sides, factors, flags = (k, n, m), (LHS, OUT), (not transposed[LHS], False)
        jobs = self.of(sides, self.offsets[[*factors, side]], self.buffers, self.negated)
        if transposed[side]:
            return jobs.swapped(), factors[::-1], (not flags[1], not flags[0])
        return jobs, factors, flags

    def separated(self) -> tuple[Self, int, Self]:
        """For outputs that partly overlap in one buffer: jobs that give each a place of its own.

        Also the size of those places, and the jobs that add them up where they belong. These
        multiply by a 1, a piece at a time between the ends of blocks.
        """
        order, is_first = self.by_output()
        starts, sizes = self.offsets[OUT, order[is_first]], self.block_sizes[OUT, order[is_first]]
        places = starts_of(sizes)
        offsets = np.zeros(len(self), np.int64)
        offsets[order] = places[np.cumsum(is_first) - 1]

        ends = np.union1d(starts, starts + sizes)
        first = np.searchsorted(ends, starts)
        block, step = expand(np.searchsorted(ends, starts + sizes) - first)
        piece = first[block] + step
        sources = places[block] + ends[piece] - starts[block]
        adding = self.of((np.diff(ends)[piece], 1, 1), (sources, 0, ends[piece]))
        return self.with_offsets(OUT, offsets), int(sizes.sum()), adding
