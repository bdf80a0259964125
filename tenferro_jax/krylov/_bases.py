"""An orthonormal basis that grows by Gram-Schmidt, for each kind of flat vector.

Column j of its triangle holds the j-th vector that was given, in that basis. Each vector is
orthogonalised twice, which is enough. One of which nothing is left becomes zero.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.linalg.conventions import namespace, nonzero, norm, standard_promotion
from tenferro_jax._plan.vectors import MOST_PARTIALS, PARTIAL_BYTES, Combine, Dots
from tenferro_jax.cuda._direct.arrays import StreamArray
from tenferro_jax.cuda._direct.stream import DirectStream
from tenferro_jax.sparse._run.host import length_of


class Basis(Protocol):
    """Whoever calls `appended` or `restarted` gives up the old basis."""

    def appended(self, position: Any, vector: Any) -> Self: ...

    def vector(self, position: Any) -> Any: ...

    def entries(self, vector: Any) -> Any:
        """Of any flat vector, as an array of the kind that `triangle` gives."""

    def of_entries(self, entries: Any) -> Any: ...

    def triangle(self, count: Any) -> Any:
        """For `count` vectors. Under a transform it has room for all, and the rest is zero."""

    def combined(self, weights: Any) -> Any:
        """A new vector, from as many as there are weights."""

    def restarted(self, weights: Any) -> Self:
        """With a vector for each row of weights, and a triangle that says nothing of them."""


def _orthogonalised(vectors: Any, w: Any) -> tuple[Any, Any]:
    """Also the overlaps that were removed."""
    removed = 0
    for _ in range(2):
        overlaps = (vectors @ w.conj()).conj()
        w, removed = w - overlaps @ vectors, removed + overlaps
    return w, removed


class JaxBasis(NamedTuple):
    """The vectors that are yet to come are zero."""

    vectors: jax.Array
    columns: jax.Array

    @classmethod
    def of(cls, like: jax.Array, room: int) -> Self:
        return cls(*(jnp.zeros_like(like, shape=(room, n)) for n in (like.size, room)))

    def appended(self, position: Any, vector: jax.Array) -> "JaxBasis":
        return _appended(self, position, vector)

    def vector(self, position: Any) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(self.vectors, position, keepdims=False)

    def entries(self, vector: jax.Array) -> Any:
        return vector if isinstance(self.columns, jax.core.Tracer) else np.asarray(vector)

    def of_entries(self, entries: Any) -> jax.Array:
        return jnp.asarray(entries)

    def triangle(self, count: Any) -> Any:
        is_traced = isinstance(self.columns, jax.core.Tracer)
        return self.columns.T if is_traced else np.asarray(self.columns).T[:count, :count]

    def combined(self, weights: Any) -> jax.Array:
        return _combined(self.vectors, self._widened(weights))

    def restarted(self, weights: Any) -> "JaxBasis":
        vectors = _combined(self.vectors, self._widened(weights))
        vectors = jnp.pad(vectors, [(0, len(self.vectors) - len(vectors)), (0, 0)])
        return JaxBasis(vectors, jnp.zeros_like(self.columns))

    def _widened(self, weights: Any) -> Any:
        """With one for every vector, so that eager calls compile for one shape."""
        missing = len(self.vectors) - weights.shape[-1]
        widths = [(0, 0)] * (weights.ndim - 1) + [(0, missing)]
        return namespace(weights).pad(weights, widths).astype(self.vectors.dtype)


@partial(jax.jit, donate_argnums=0)
@standard_promotion()
@jax.default_matmul_precision("highest")
def _appended(basis: JaxBasis, position: Any, w: jax.Array) -> JaxBasis:
    w, overlaps = _orthogonalised(basis.vectors, w)
    length = norm(w, 0)[0]
    column = overlaps.at[position].set(length)
    return JaxBasis(
        basis.vectors.at[position].set(w / nonzero(length)), basis.columns.at[position].set(column)
    )


_combined = jax.jit(lambda vectors, weights: jnp.matmul(weights, vectors, precision="highest"))


class NumPyBasis:
    def __init__(self, like: np.ndarray, room: int) -> None:
        self._vectors = np.empty((room, like.size), like.dtype)
        self._triangle = np.zeros((room, room), like.dtype)

    @np.errstate(all="ignore")
    def appended(self, position: int, vector: np.ndarray) -> Self:
        if position:
            vector, self._triangle[:position, position] = _orthogonalised(
                self._vectors[:position], vector
            )
        self._triangle[position, position] = length = length_of(vector)
        np.divide(vector, length or 1, self._vectors[position])
        return self

    def vector(self, position: int) -> np.ndarray:
        return self._vectors[position]

    def entries(self, vector: np.ndarray) -> np.ndarray:
        return vector

    of_entries = entries

    def triangle(self, count: int) -> np.ndarray:
        return self._triangle[:count, :count]

    @np.errstate(all="ignore")
    def combined(self, weights: np.ndarray) -> np.ndarray:
        return weights.astype(self._vectors.dtype) @ self._vectors[: weights.shape[-1]]

    def restarted(self, weights: np.ndarray) -> "NumPyBasis":
        result = NumPyBasis(self._vectors[0], len(self._vectors))
        result._vectors[: len(weights)] = self.combined(weights)
        return result


class StreamBasis:
    """Its overlaps stay on the device until `triangle`. Only that and `entries` wait."""

    def __init__(self, stream: DirectStream, like: StreamArray, room: int) -> None:
        self._stream, self._room, self._size, self._dtype = stream, room, like.size, like.dtype
        self._wide = np.promote_types(like.dtype, np.float64)
        self._vectors = stream.empty(room * like.size, like.dtype)
        self._partials = stream.empty(MOST_PARTIALS * PARTIAL_BYTES, np.dtype("uint8"))
        # Rows: the counters of `Dots`, the units, and two passes of overlaps for each vector.
        self._rows = stream.zeros((2 + 2 * room) * room, self._wide)
        self._has_product = False

    def _row(self, number: int) -> int:
        return self._rows.address + number * self._room * self._wide.itemsize

    def appended(self, position: int, vector: StreamArray) -> Self:
        """The first pass also divides by a unit, so that the second one's squares stay in range.

        The start has its own norm for that, and all products have the norm of the first.
        """
        own, vectors = self.vector(position).address, self._vectors.address
        first, second = self._row(2 + 2 * position), self._row(3 + 2 * position)
        unit = self._row(1) + (position > 0) * self._wide.itemsize
        if not self._has_product:
            self._has_product, double = position > 0, np.dtype("float64")
            kernel = Dots((self._dtype, self._dtype, double), self._size, is_norm=True)
            self._sum(kernel, vector.address, vector.address, unit)
        if position:
            self._sum(self._dots(position), vectors, vector.address, first)
        subtract = Combine(self._dtype, self._size, position)
        self._stream.launch(subtract, vectors, first, vector.address, unit, own)
        self._sum(self._dots(position + 1), vectors, own, second)  # the last is its squared norm
        self._stream.launch(subtract, vectors, second, own, 0, own)
        vector.check()
        return self

    def _dots(self, count: int) -> Dots:
        return Dots((self._dtype, self._dtype, self._wide), self._size, count)

    def _sum(self, kernel: Dots, vectors: int, other: int, out: int) -> None:
        self._stream.launch(kernel, vectors, other, self._partials.address, self._row(0), out)

    def vector(self, position: int) -> StreamArray:
        return self._vectors.piece(int(position) * self._size, self._size)

    def entries(self, vector: StreamArray) -> np.ndarray:
        return self._stream.fetch(vector)

    def of_entries(self, entries: np.ndarray) -> StreamArray:
        return self._stream.upload(entries)

    @np.errstate(all="ignore")
    def triangle(self, count: int) -> np.ndarray:
        rows = self._stream.fetch(self._rows.piece(self._room, (1 + 2 * count) * self._room))
        rows = rows.reshape(-1, self._room)
        units, first, second = rows[0].real, rows[1::2, :count].T, rows[2::2, :count].T
        squares = second.diagonal().real.copy()
        np.fill_diagonal(second, 0)
        np.fill_diagonal(second, np.sqrt((squares - (abs(second) ** 2).sum(axis=0)).clip(0)))
        return first + second * units[np.arange(count).clip(max=1)]

    def combined(self, weights: np.ndarray) -> StreamArray:
        return self._combined_into(self._stream.empty(self._size, self._dtype), weights[None])

    def restarted(self, weights: np.ndarray) -> "StreamBasis":
        result = StreamBasis(self._stream, self.vector(0), self._room)
        self._combined_into(result._vectors, weights)
        return result

    def _combined_into(self, out: StreamArray, weights: np.ndarray) -> StreamArray:
        held = self._stream.upload(np.ascontiguousarray(weights, self._wide))
        kernel = Combine(self._dtype, self._size, weights.shape[1], len(weights))
        self._stream.launch(kernel, self._vectors.address, held.address, 0, 0, out.address)
        return out
