"""What the table-driven kernels share: hashable tables, addresses and lists of buffers."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tenferro_jax._plan.steps import Constant

# A kernel is compiled for the length of its list, so there are few. The longer two fill the 4 KB
# that parameters take at no cost, and the 32 KB that they may take at most.
LIST_LENGTHS = (5, 500, 4080)

_DENSE_CODES = 8  # up to so many for each value, a table of them all is faster than a sort
_WORD = np.dtype("uint64")
_OFFSET_BITS = 48
LARGEST_OFFSET = 2**_OFFSET_BITS - 1


class Table:
    """Integers that never change, so that they can be a primitive's parameter or a cache's key."""

    __slots__ = ("_bytes", "values")

    def __init__(self, values: Any) -> None:
        values = np.asarray(values, np.int64)
        self._bytes = values.tobytes()
        self.values: np.ndarray = np.ndarray(values.shape, np.int64, self._bytes)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is type(self)
            and self._bytes == other._bytes
            and self.values.shape == other.values.shape
        )

    def __reduce__(self) -> tuple[type[Self], tuple[np.ndarray]]:
        return type(self), (self.values,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)})"


def starts_of(counts: Any) -> np.ndarray:
    """Where each of some runs begins when they are laid end to end."""
    counts = np.asarray(counts, np.int64)
    return counts.cumsum() - counts


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each item of some runs: its run, and its place in that run."""
    runs = np.arange(len(counts)).repeat(counts)
    return runs, np.arange(len(runs)) - starts_of(counts)[runs]


def join(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All pairs of positions at which the two have equal values. Those are small, and from 0."""
    counts = np.bincount(right, minlength=left.max(initial=-1) + 1)
    position, step = expand(counts[left])
    return position, right.argsort(kind="stable")[starts_of(counts)[left[position]] + step]


def row_codes(rows: np.ndarray) -> np.ndarray:
    """A number for each row. They compare as the rows do, and sort much faster."""
    if not rows.size:
        return np.zeros(len(rows), np.int64)
    columns = np.ascontiguousarray(rows.T)
    columns = columns - columns.min(axis=1, keepdims=True)
    codes, bound = columns[0], 1
    for position, span in enumerate((columns.max(axis=1) + 1).tolist()):
        column = columns[position]
        if bound * span >= 2**63:
            codes, column, bound, span = distinct(codes)[1], distinct(column)[1], *[len(rows)] * 2
        codes, bound = codes * span + column if position else codes, bound * span
    return codes


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct value first occurs, in their order; and each value's rank among them."""
    if len(values) and values.min() >= 0 and (most := values.max()) < _DENSE_CODES * len(values):
        firsts = np.full(most + 1, -1)
        firsts[values[::-1]] = np.arange(len(values))[::-1]
        (found,) = (firsts >= 0).nonzero()
        places, firsts[found] = firsts[found], np.arange(len(found))
        return places, firsts[values]
    order = values.argsort(kind="stable")
    ordered, is_new = values[order], np.ones(len(values), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    ranks = np.empty(len(values), np.int64)
    ranks[order] = is_new.cumsum() - 1
    return order[is_new], ranks


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in order, and each given row's position among them."""
    firsts, positions = distinct(row_codes(rows))
    return rows[firsts], positions


def positions_among(rows: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Of each row among some distinct ones, or -1."""
    firsts, numbers = distinct(row_codes(np.concatenate([known, rows])))
    positions = firsts[numbers[len(known) :]]
    return np.where(positions < len(known), positions, -1)


def address(buffer: Any, offset: Any) -> np.ndarray:
    """Mirrors buffer_list.cuh."""
    return (np.asarray(buffer, np.int64) << _OFFSET_BITS) + offset


def records(layout: np.dtype, count: int, **fields: Any) -> np.ndarray:
    table = np.zeros(count, layout)
    for name, values in fields.items():
        table[name] = values
    return table


def owners_of(counts: np.ndarray) -> np.ndarray:
    """For each item of some runs, its run. A kernel finds its work by it, with no search."""
    return np.arange(len(counts), dtype=np.uint32).repeat(counts)


def table_constant(name: str, table: np.ndarray) -> Constant:
    """The table as words that are aligned for every field. It is never empty."""
    content = table.tobytes()
    return Constant(name, content + bytes(-len(content) % 8 if content else 8), _WORD)


def result_name(position: int) -> str:
    return f"result{position or ''}"


def padded_list(reads: Sequence[str], writes: int) -> tuple[str | None, ...]:
    """The reads, and null pointers up to where the writes must begin for them to end the list."""
    used = len(reads) + writes
    length = next(length for length in LIST_LENGTHS if length >= used)
    return (*reads, *[None] * (length - used))
