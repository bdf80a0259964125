"""Arnoldi's method, or Lanczos's for a Hermitian map, written once for eager calls and traces.

Eagerly the small matrices are NumPy's, and have just the size that is in use. Under a transform
they have room for every vector, and masks say which are in use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

from tenferro_jax._ops.core.primitive import varying_alike
from tenferro_jax._ops.linalg.conventions import adjoint, namespace, nonzero
from tenferro_jax.krylov._bases import Basis

State = TypeVar("State")

ROOM = 24  # the products between restarts, by default
MOST_PRODUCTS = 10_000
_PRODUCTS_BETWEEN_CHECKS = 3
ROUNDINGS = 8  # of a product, below which nothing of it is left


class Problem(NamedTuple):
    """On flat vectors."""

    apply: Callable[[Any], Any]
    start: Any
    new_basis: Callable[[Any, int], Basis]
    room: int  # the most products in one basis
    tol: float | None  # None for no restarts
    first_basis: Basis | None = None  # of `start` and its product, if that has been taken already
    is_hermitian: bool = True  # whether the solver takes the map to be

    @property
    def eps(self) -> float:
        return float(np.finfo(self.start.dtype).eps)

    @property
    def goal(self) -> float:
        """The error of a result that counts as converged."""
        return self.eps ** (2 / 3) if self.tol is None else self.tol

    @property
    def most_skew(self) -> float:
        """Relative to the map's norm. It admits products in TF32."""
        return self.eps ** (1 / 3)

    @property
    def tie(self) -> float:
        """Magnitudes that are relatively so close cannot be told apart at this tolerance."""
        return min(ROUNDINGS * (self.tol or ROUNDINGS * self.eps), 0.01)

    def has_products_left(self, restarts: Any) -> Any:
        return restarts * self.room < MOST_PRODUCTS

    def repeat(
        self, goes_on: Callable[[State], Any], step: Callable[[State], State], state: State
    ) -> State:
        if isinstance(self.start, jax.core.Tracer):
            varying = jax.tree.map(lambda x: varying_alike([x, self.start])[0], state)
            return lax.while_loop(goes_on, step, varying)
        while goes_on(state):
            state = step(state)
        return state


class Ritz(NamedTuple):
    """The map within a basis. Vectors that are not in use have the last values, and no weights."""

    hessenberg: Any
    values: Any
    weights: Any  # a column for each value
    couplings: Any  # of each Ritz vector to the basis's last vector
    length: Any  # of the first vector, as it was given
    scale: Any  # an estimate of the map's norm
    skew: Any  # the largest entry of the map less its adjoint
    size: Any  # the vectors in use
    is_invariant: Any


class Krylov(NamedTuple):
    basis: Any
    size: Any  # the products that it holds; it has one more vector
    kept: Any  # the Ritz vectors that a restart left
    known: Any  # their columns of the Hessenberg matrix


class Solution(NamedTuple):
    value: Any
    vector: Any
    error: Any
    is_converged: Any
    is_hermitian: Any
    is_determined: Any  # by the start


def begun(problem: Problem, vector: Any) -> Krylov:
    known = np.zeros((problem.room + 1, problem.room), problem.start.dtype)
    if vector is problem.start and problem.first_basis is not None:
        return Krylov(problem.first_basis, 1, 0, known)
    return Krylov(problem.new_basis(vector, problem.room + 1).appended(0, vector), 0, 0, known)


def _extended(problem: Problem, krylov: Krylov) -> Krylov:
    end = problem.room if problem.tol is None else krylov.size + _PRODUCTS_BETWEEN_CHECKS

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        basis, size = state
        return basis.appended(size + 1, problem.apply(basis.vector(size))), size + 1

    def goes_on(state: tuple[Any, Any]) -> Any:
        return (state[1] < end) & (state[1] < problem.room)

    basis, size = problem.repeat(goes_on, step, (krylov.basis, krylov.size))
    return krylov._replace(basis=basis, size=size)


def _ritz(problem: Problem, krylov: Krylov) -> Ritz:
    triangle = krylov.basis.triangle(krylov.size + 1)
    xp, count = namespace(triangle), len(triangle) - 1
    columns = np.arange(count)
    found = xp.where(columns < krylov.kept, krylov.known[: count + 1, :count], triangle[:, 1:])

    # Once nothing is left of a product, the later vectors are noise.
    sizes = abs(found)
    is_last = sizes.diagonal(-1) <= ROUNDINGS * problem.eps * sizes.max(axis=0, initial=0)
    end = xp.where(is_last & (columns >= krylov.kept), columns + 1, count + 1).min()
    size = xp.minimum(end, krylov.size)
    is_used = columns < size
    hessenberg = xp.where(is_used, found, 0)

    square, largest = xp.where(is_used[:, None], hessenberg[:-1], 0), abs(hessenberg).max()
    scaled = xp.where(xp.isfinite(largest), square / nonzero(largest), 0)
    if problem.is_hermitian:
        values, weights = _eigh_of_used(scaled, is_used)
    else:
        values, weights = _eig_of_used(scaled, is_used, problem.tie)
    values, weights = xp.where(is_used, values, 0) * largest, xp.where(is_used, weights, 0)
    may_be_noise = (size < 2) & (end > krylov.size)  # if the start is in the null space
    return Ritz(
        hessenberg,
        values,
        weights,
        couplings=hessenberg[size] @ weights,
        length=triangle[0, 0].real,
        scale=xp.maximum(abs(values).max(), largest),
        skew=xp.where(
            may_be_noise | (not problem.is_hermitian), 0, abs(square - adjoint(square)).max()
        ),
        size=size,
        is_invariant=end <= krylov.size,
    )


def _eigh_of_used(square: Any, is_used: Any) -> tuple[Any, Any]:
    xp = namespace(square)
    square = (square + adjoint(square)) / 2
    # The unused vectors' values lie just past Gershgorin's bound. Larger ones would cost digits.
    padded = square + xp.diag(xp.where(is_used, 0, abs(square).sum(axis=0).max() + 0.5))
    return xp.linalg.eigh(padded.astype(square.dtype))


def _eig_of_used(square: Any, is_used: Any, tie: float) -> tuple[Any, Any]:
    """The largest magnitudes first. Of two that tie, as 1 and -1 do, the one further right."""
    xp, dtype = namespace(square), np.promote_types(square.dtype, np.complex64)
    values, weights = (x.astype(dtype) for x in xp.linalg.eig(square))
    is_own = xp.where(is_used[:, None], abs(weights), 0).sum(axis=0) > 0.5
    sizes = abs(values) + tie * values.real
    order = xp.argsort(xp.where(is_own, -sizes, 1))
    return values[order], weights[:, order]


def filled(
    problem: Problem, krylov: Krylov, is_enough: Callable[[Ritz], Any]
) -> tuple[Krylov, Ritz, Any]:
    """Extends the basis until it is full or enough, and says whether it is enough."""

    def step(state: tuple[Krylov, Any, Any]) -> tuple[Krylov, Ritz, Any]:
        krylov = _extended(problem, state[0])
        ritz = _ritz(problem, krylov)
        return krylov, ritz, ritz.is_invariant | is_enough(ritz)

    if problem.tol is None:
        return step((krylov, None, None))

    def goes_on(state: tuple[Krylov, Any, Any]) -> Any:
        krylov, ritz, is_done = state
        return ritz is None or ~is_done & (krylov.size < problem.room) & (ritz.scale < np.inf)

    return problem.repeat(goes_on, step, (krylov, placeholder(problem, krylov), np.False_))


def placeholder(problem: Problem, krylov: Krylov) -> Any:
    """For a `Ritz` that is yet to come. A traced loop needs its state's types from the start."""
    if not isinstance(problem.start, jax.core.Tracer):
        return None
    types = jax.eval_shape(lambda: _ritz(problem, krylov))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
