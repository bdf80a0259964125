"""The sectors of one axis."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np


class Sectors(tuple[tuple[Any, int], ...]):
    """An axis's labels in order, each with its size. Structures share them, and what they cache."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    @cached_property
    def labels(self) -> tuple[Any, ...]:
        return tuple([label for label, _ in self])

    @cached_property
    def positions(self) -> Mapping[Any, int]:
        return {label: position for position, label in enumerate(self.labels)}

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([size for _, size in self], np.int64)

    @cached_property
    def total(self) -> int:
        return sum([size for _, size in self])

    @cached_property
    def is_unit(self) -> bool:
        """Whether every sector has size 1, as on most physical legs. Plans leave such axes out."""
        return self.total == len(self) and all(size for _, size in self)

    @property
    def nbytes(self) -> int:
        return 16 * len(self)


def merged_sectors(op: str, axes: Sequence[tuple[str, Iterable[tuple[Any, int]]]]) -> Sectors:
    """All the sectors of some axes that must agree. Each comes with its description."""
    if axes and isinstance(first := axes[0][1], Sectors) and all(x == first for _, x in axes[1:]):
        return first
    found: dict[Any, tuple[int, str]] = {}
    for axis, sectors in axes:
        for label, size in sectors:
            known, owner = found.setdefault(label, (size, axis))
            if known != size:
                raise ValueError(
                    f"{op}: sector {label!r} has size {known} on {owner}, but {size} on {axis}"
                )
    try:
        return Sectors((label, found[label][0]) for label in sorted(found))
    except TypeError as error:
        raise TypeError(f"{op}: the sectors of {axis} must be sortable, but {error}") from None
