"""The tables that tell our kernels where a group's matrices lie. Mirrors linalg/workspace.cuh."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenferro_jax._plan.linalg.problem import FACTOR_COUNTS, Kind, Stack, factor_sizes
from tenferro_jax._plan.shapes import round_up
from tenferro_jax._plan.tables import address, records, starts_of

PANEL = 16  # columns
THREADS = PANEL * PANEL

_REGION = np.dtype([("offset", "u8"), ("pitch", "u4"), ("rows", "u4")])
_SIZES = "batch", "rows", "columns", "is_adjoint", "panels", "unused"
_MATRIX = np.dtype(
    [
        ("batch_stride", "u8"),
        ("scalars", "u8"),
        ("source", "u8"),
        ("results", "u8", 3),
        *((x, "u4") for x in _SIZES),
        ("totals", "u4", 2),
        ("regions", _REGION, 5),
    ]
)
TASK = np.dtype([("matrix", "u4"), ("index", "u4")])


class Padded:
    """Matrices as the kernels hold them. The sides are numbers, or have one for each matrix."""

    def __init__(self, kind: Kind, rows: Any, columns: Any) -> None:
        self.kind, self.given_sides = kind, (rows, columns)
        self.shorter = np.minimum(rows, columns)
        self.sides = (rows, columns) if kind == "qr" else (np.maximum(rows, columns), self.shorter)
        least = PANEL if kind == "qr" else 2 * PANEL  # rotations need a pair of panels
        self.padded_sides = np.maximum(round_up(np.array(self.sides), PANEL), least)
        self.panels = self.padded_sides[1] // PANEL
        self.regions, self.size = self._regions()

    @classmethod
    def of(cls, stacks: Sequence[Stack]) -> "Padded":
        return cls(stacks[0].kind, *np.array([(x.rows, x.columns) for x in stacks]).T)

    def _regions(self) -> tuple[list[Any], Any]:
        """Each region's offset, pitch and rows, in the order of `Matrix`, and where they end.

        The scalars come first.
        """
        rows, columns = self.padded_sides
        end = PANEL + columns

        def region(height: Any, width: Any, below: Any = 0) -> tuple[Any, Any, Any]:
            nonlocal end
            pitch = height + (below + PANEL)  # for T, and to keep columns out of one cache set
            start, end = end, end + pitch * width
            return start, pitch, height

        shorter = np.minimum(rows, columns)
        reflectors, vectors = region(rows, columns), region(rows, shorter)
        if self.kind == "qr":
            triangle, unused = region(columns, shorter), (0 * rows,) * 3
            return [reflectors, unused, vectors, unused, triangle], end
        offset, pitch, _ = triangle = region(columns, columns, below=columns)
        rotations = offset + columns, pitch, columns  # free once they have been sorted
        return [reflectors, region(columns, columns), vectors, rotations, triangle], end

    def matrix_table(self, batch: int, first_result: int, is_packed: bool) -> np.ndarray:
        """If `is_packed`, the matrices lie end to end in one buffer, and so does each factor.

        Otherwise the list has a buffer for each stack, and from `first_result` one for each factor.
        """
        count, factors = len(self.size), FACTOR_COUNTS[self.kind]
        if is_packed:
            rows, columns = self.given_sides
            sizes = batch * np.array([rows * columns, *factor_sizes(self.kind, rows, columns)])
            buffers = np.array([0, *range(first_result, first_result + factors)])[:, None]
            places = address(buffers, sizes.cumsum(axis=1) - sizes)
        else:
            every = np.arange(count)
            results = first_result + factors * every + np.arange(factors)[:, None]
            places = address(np.vstack([every, results]), 0)
        starts = starts_of(self.size)
        table = records(
            _MATRIX,
            count,
            batch_stride=self.size.sum(),
            scalars=starts,
            source=places[0],
            batch=batch,
            rows=self.sides[0],
            columns=self.sides[1],
            is_adjoint=self.sides[0] != self.given_sides[0],
            panels=self.panels,
            totals=(batch * count, batch * (self.panels // 2).sum()),
        )
        table["results"][:, :factors] = places[1:].T
        offsets, pitches, rows = np.array(self.regions).transpose(1, 2, 0)
        regions = table["regions"]
        regions["offset"], regions["pitch"], regions["rows"] = (
            offsets + starts[:, None],
            pitches,
            rows,
        )
        return table

    def product_flops(self, dtype: np.dtype) -> int:
        """Of multiplying each matrix by a square one."""
        return (8 if dtype.kind == "c" else 2) * int(np.multiply(*self.sides) @ self.shorter)

    @property
    def elements(self) -> int:
        return int(np.dot(*self.sides))


def task_table(counts: np.ndarray) -> np.ndarray:
    """Each matrix's first task, then each one's second, and so on."""
    indices, matrices = (np.arange(counts.max())[:, None] < counts).nonzero()
    return records(TASK, len(indices), matrix=matrices, index=indices)
