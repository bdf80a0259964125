"""What is to be decomposed, and the buffers that its factors fill."""

from math import prod
from typing import Literal, NamedTuple

import numpy as np

from tenferro_jax._plan.steps import Buffer
from tenferro_jax._plan.tables import result_name
from tenferro_jax._scalar import real_dtype

Kind = Literal["svd", "qr", "eigh"]
StandIn = Literal["", "factors", "values"]  # what the call that is replaced computes
FactorType = tuple[tuple[int, ...], np.dtype]

FACTOR_COUNTS = {"svd": 3, "qr": 2, "eigh": 2}


def factor_sizes(kind: Kind, rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """For each factor, its elements for each of some matrices."""
    side = np.minimum(rows, columns)
    u, vh = rows * side, side * columns
    return {"svd": [u, side, vh], "qr": [u, vh], "eigh": [side, u]}[kind]


class Stack(NamedTuple):
    """`batch` matrices of one shape, and which decomposition they get."""

    kind: Kind
    batch: int
    rows: int
    columns: int
    dtype: np.dtype
    # It replaces a call of JAX's. So a QR has LAPACK's signs, and an SVD or eigh JAX's accuracy.
    stands_in: StandIn = ""
    # If not None, only so many values get vectors, and then eigenvalues descend in magnitude.
    vectors: int | None = None
    # If not 0, only so many of the largest values of its whole group need their vectors.
    group_rank: int = 0
    # Its group lies end to end in one buffer, and keeps to the kernels that serve any size.
    is_packed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.columns

    @property
    def shorter(self) -> int:
        return min(self.rows, self.columns)

    @property
    def longer(self) -> int:
        return max(self.rows, self.columns)

    @property
    def wide_dtype(self) -> np.dtype:
        """The dtype in double precision."""
        return np.result_type(self.dtype, np.float64)

    @property
    def is_double(self) -> bool:
        return self.dtype == self.wide_dtype

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def product_flops(self, width: int) -> int:
        """Of multiplying each matrix by one of `width` columns."""
        return (8 if self.dtype.kind == "c" else 2) * prod(self.shape) * width

    def factor_types(self) -> list[FactorType]:
        """For one matrix: (u, s, vh), (q, r) or (w, v)."""
        _, s, *_ = self.leading_types(self.shorter)
        u, _, vh, *_ = self.leading_types(self.shorter if self.vectors is None else self.vectors)
        return {"svd": [u, s, vh], "qr": [u, vh], "eigh": [s, u]}[self.kind]

    def leading_types(self, keep: int) -> list[FactorType]:
        """For one matrix: u, s, vh, the first value not kept, and the norm of all those."""
        real = real_dtype(self.dtype)
        u, vh = ((self.rows, keep), self.dtype), ((keep, self.columns), self.dtype)
        return [u, ((keep,), real), vh, ((), real), ((), real)]

    def buffers(self, types: list[FactorType], first: int = 0) -> tuple[Buffer, ...]:
        """The op's results from the position `first` on."""
        return tuple(
            Buffer(result_name(first + i), self.batch * prod(shape), dtype)
            for i, (shape, dtype) in enumerate(types)
        )
