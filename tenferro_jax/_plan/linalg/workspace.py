"""The tables that tell our kernels where a group's matrices lie. Mirrors linalg/workspace.cuh."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenferro_jax._plan.linalg.problem import FACTOR_COUNTS, Stack, factor_sizes
from tenferro_jax._plan.linalg.teams import most_height
from tenferro_jax._plan.shapes import ceil_div, round_up
from tenferro_jax._plan.tables import address, expand, records, starts_of
from tenferro_jax._plan.target import Target

PANEL = 16  # columns
THREADS = PANEL * PANEL

_SPECTRUM_LISTS = 19
_LONGEST_IN_SINGLE = 1024
# Past both of these a QR ahead of the SVD saves more than it costs.
_TALL_RATIO, _TALL_ROWS = 4, 512

_REGION = np.dtype([("offset", "u8"), ("pitch", "u4"), ("rows", "u4")])
_SIZES = "batch", "rows", "columns", "is_adjoint", "panels", "is_tall", "team", "kept"
_MATRIX = np.dtype(
    [
        *((x, "u8") for x in ("batch_stride", "scale", "mailbox", "source")),
        ("results", "u8", 3),
        *((x, "u4") for x in _SIZES),
        ("regions", _REGION, 7),
    ]
)
TASK = np.dtype([("matrix", "u4"), ("index", "u4")])


def _most_rows(columns: Any) -> Any:
    """Of a matrix that is not tall."""
    return np.maximum(_TALL_RATIO * columns, _TALL_ROWS)


def working_dtype(stacks: Sequence[Stack], target: Target) -> np.dtype:
    """Double precision, unless that is slow and the stated accuracy does not need it.

    A QR must resolve each column at its own scale, and a stand-in must match JAX's call. Long sums
    of equal terms, as in a large or tall matrix, lose too much.
    """
    first = stacks[0]
    is_single = (
        target.has_slow_fp64
        and first.kind != "qr"
        and not first.stands_in
        and all(x.longer <= min(_LONGEST_IN_SINGLE, _most_rows(x.shorter)) for x in stacks)
    )
    return first.dtype if is_single else first.wide_dtype


class Padded:
    """Stacks of one kind and dtype, as the kernels hold them. The arrays have an entry for each."""

    def __init__(self, stacks: Sequence[Stack], target: Target) -> None:
        rows, columns = np.array([(x.rows, x.columns) for x in stacks]).T
        self.dtype = working_dtype(stacks, target)
        self.words = 1 + (self.dtype.kind == "c")
        kind, itemsize, vectors = stacks[0].kind, self.dtype.itemsize, stacks[0].vectors
        self.kind, self.given_sides, self.itemsize = kind, (rows, columns), itemsize
        longer, self.shorter = np.maximum(rows, columns), np.minimum(rows, columns)
        self.sides = (rows, columns) if kind == "qr" else (longer, self.shorter)
        self.padded_sides = round_up(np.array(self.sides), PANEL)
        self.panels = self.padded_sides[1] // PANEL
        usual = _most_rows(self.shorter)
        self.is_tall = (longer > np.minimum(usual, most_height(itemsize, target))) & (kind == "svd")
        self.height: Any = np.where(self.is_tall, self.shorter, longer)  # of what is reduced
        self.order = self.shorter + (kind == "svd")  # of the reduced matrix, in divide.cuh
        self.kept = self.shorter if vectors is None else np.full_like(rows, vectors)
        self.regions, self.size = self._regions()

    def _regions(self) -> tuple[list[Any], Any]:
        """Each region's offset, pitch and rows, in the order of `Matrix`, and where they end.

        The scale comes first.
        """
        rows, columns = self.padded_sides
        end, unused = 0 * rows + PANEL, (0 * rows,) * 3

        def region(height: Any, width: Any) -> tuple[Any, Any, Any]:
            nonlocal end
            pitch = height + PANEL  # for T, and to keep columns out of one cache set
            start, end = end, end + pitch * width
            return start, pitch, height

        loaded = region(rows, columns)
        if self.kind == "qr":
            triangle, q = (region(x, np.minimum(rows, columns)) for x in (columns, rows))
            return [loaded, triangle, unused, unused, q, unused, unused], end
        sides = 1 + (self.kind == "svd")
        triangle = region(columns, columns * self.is_tall)
        reflectors = np.where(self.is_tall, triangle, loaded), region(columns, columns)
        kept = round_up(self.kept, PANEL)
        vectors = region(rows, kept * (sides - 1)), region(columns, kept)
        order = round_up(self.order, PANEL)  # the spectrum's pitch counts doubles
        lists = _SPECTRUM_LISTS + 2 * sides * order * (kept > 0)
        spectrum = region(order, ceil_div(8 * lists, self.itemsize))
        return [loaded, triangle, *reflectors, *vectors, (*spectrum[:2], self.order)], end

    def packets(self, teams: np.ndarray) -> np.ndarray:
        """In each team's mailbox."""
        pages = 4 + teams * (self.kind == "svd")
        return (teams > 1) * pages * self.height * self.words

    def matrix_table(
        self, batch: int, first_result: int, is_packed: bool, teams: np.ndarray | None = None
    ) -> np.ndarray:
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
            scale=starts,
            source=places[0],
            batch=batch,
            rows=self.sides[0],
            columns=self.sides[1],
            is_adjoint=self.sides[0] != self.given_sides[0],
            panels=self.panels,
            is_tall=self.is_tall,
            kept=self.kept,
        )
        if teams is not None:
            table["team"], table["mailbox"] = teams, starts_of(self.packets(teams))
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
    def is_double(self) -> bool:
        return self.itemsize == 8 * self.words

    @property
    def elements(self) -> int:
        return int(np.dot(*self.sides))


def task_table(counts: np.ndarray) -> np.ndarray:
    """Each matrix's first task, then each one's second, and so on."""
    indices, matrices = (np.arange(counts.max())[:, None] < counts).nonzero()
    return records(TASK, len(indices), matrix=matrices, index=indices)


def member_table(teams: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Team by team, with those first that take the most steps."""
    order = (-widths).argsort(kind="stable")
    places, indices = expand(teams[order])
    return records(TASK, len(indices), matrix=order[places], index=indices)
