"""Flat arrays that our kernels read and write in the order of XLA's stream."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


class StreamArray:
    """`owner` keeps its memory. Dropping it is safe while work on it is queued."""

    __slots__ = ("address", "dtype", "owner", "size")

    def __init__(self, owner: Any, address: int, size: int, dtype: np.dtype) -> None:
        self.owner, self.address, self.size, self.dtype = owner, address, size, dtype

    def piece(self, start: int, size: int) -> "StreamArray":
        return StreamArray(self, self.address + start * self.dtype.itemsize, size, self.dtype)

    def check(self) -> None:
        """Call it before and after enqueuing a read. It raises if the memory has been lost."""


class BorrowedArray(StreamArray):
    """The memory of a JAX array, which its user may yet delete or donate."""

    __slots__ = ("_when_dropped",)

    def __init__(self, array: jax.Array, address: int, when_dropped: Callable[[Any], None]) -> None:
        self._when_dropped = when_dropped
        super().__init__(array, address, array.size, array.dtype)

    def check(self) -> None:
        # Unlike is_deleted, this waits for a donation that another thread has begun.
        self.owner.unsafe_buffer_pointer()

    def __del__(self) -> None:
        self._when_dropped(self.owner)
