"""Lanczos's method with full reorthogonalisation, written once for eager calls and for traces.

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
_ROUNDINGS = 8  # of a product, below which nothing of it is left

# What fraction of the remaining time a step of the exponential may take.
_FRACTIONS = 2.0 ** -np.arange(0, 20, 0.5)[::-1]


class Problem(NamedTuple):
    """On flat vectors."""

    apply: Callable[[Any], Any]
    start: Any
    new_basis: Callable[[Any, int], Basis]
    room: int  # the most products in one basis
    tol: float | None  # None for no restarts
    first_product: Any = None  # with `start`, if that has been taken already

    @property
    def eps(self) -> float:
        return float(np.finfo(self.start.dtype).eps)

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
    is_invariant: Any
    is_hermitian: Any


class Krylov(NamedTuple):
    basis: Any
    size: Any  # the products that it holds; it has one more vector
    kept: Any  # the Ritz vectors that a restart left
    known: Any  # their columns of the Hessenberg matrix
    is_raw: Any  # whether the first product was with a vector that was not normalised


class Solution(NamedTuple):
    value: Any
    vector: Any
    error: Any
    scale: Any
    is_converged: Any
    is_hermitian: Any
    has_start: Any


def _begun(problem: Problem, vector: Any) -> Krylov:
    basis = problem.new_basis(vector, problem.room + 1).appended(0, vector)
    known = np.zeros((problem.room + 1, problem.room), problem.start.dtype)
    if vector is problem.start and problem.first_product is not None:
        return Krylov(basis.appended(1, problem.first_product), 1, 0, known, np.True_)
    return Krylov(basis, 0, 0, known, np.False_)


def _extended(problem: Problem, krylov: Krylov) -> Krylov:
    count = problem.room if problem.tol is None else _PRODUCTS_BETWEEN_CHECKS
    end = krylov.size + count - krylov.is_raw * (krylov.size == 1)

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        basis, size = state
        return basis.appended(size + 1, problem.apply(basis.vector(size))), size + 1

    def goes_on(state: tuple[Any, Any]) -> Any:
        return (state[1] < end) & (state[1] < problem.room)

    basis, size = problem.repeat(goes_on, step, (krylov.basis, krylov.size))
    return krylov._replace(basis=basis, size=size)


def _ritz(problem: Problem, krylov: Krylov) -> Ritz:
    triangle = krylov.basis.triangle(krylov.size + 1)
    xp, count, length = namespace(triangle), len(triangle) - 1, triangle[0, 0].real
    rows = np.arange(count + 1)
    columns, divisor = rows[:-1], xp.where(krylov.is_raw, nonzero(length), 1)
    found = triangle[:, 1:] / xp.where(columns == 0, divisor, 1)
    found = xp.where(columns < krylov.kept, krylov.known[: count + 1, :count], found)

    # Once nothing is left of a product, the later vectors are noise.
    sizes = abs(found)
    is_last = sizes.diagonal(-1) <= _ROUNDINGS * problem.eps * sizes.max(axis=0, initial=0)
    ends = xp.where(is_last & (columns >= krylov.kept), rows[1:], count + 1).min(initial=count + 1)
    size = xp.minimum(ends, krylov.size)
    is_used = columns < size
    hessenberg = xp.where(is_used, found, 0)
    largest = nonzero(abs(hessenberg).max(initial=0))
    square = xp.where(is_used[:, None], hessenberg[:-1] / largest, 0)
    square = xp.where(xp.isfinite(largest), square, 0)
    # No value of the square reaches `count`, so those of the unused vectors come last.
    padded = (square + adjoint(square)) / 2 + xp.diag(xp.where(is_used, 0, 2 * count))
    values, weights = xp.linalg.eigh(padded.astype(square.dtype))
    values, weights = xp.where(is_used, values, 0) * largest, xp.where(is_used, weights, 0)
    is_even = abs(square - adjoint(square)).max(initial=0) <= problem.eps ** (1 / 3)
    return Ritz(
        hessenberg,
        values,
        weights,
        hessenberg[size] @ weights,
        length,
        xp.maximum(abs(values).max(initial=0), abs(hessenberg).max(initial=0)),
        is_invariant=ends <= krylov.size,
        is_hermitian=is_even | ((size < 2) & (ends > krylov.size)),  # one product may be all noise
    )


def _filled(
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

    return problem.repeat(goes_on, step, (krylov, _placeholder(problem, krylov), np.False_))


def _placeholder(problem: Problem, krylov: Krylov) -> Any:
    """For a `Ritz` that is yet to come. A traced loop needs its state's types from the start."""
    if not isinstance(problem.start, jax.core.Tracer):
        return None
    types = jax.eval_shape(lambda: _ritz(problem, krylov))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)


def _restarted(problem: Problem, krylov: Krylov, ritz: Ritz) -> Krylov:
    """A thick restart: the lowest Ritz vectors stay, and then the last vector."""
    xp, room = namespace(ritz.values), problem.room
    kept = max(1, 2 * room // 5)
    weights = xp.pad(ritz.weights[:, :kept].T, [(0, 1), (0, 1)])
    weights = xp.where(
        np.outer(np.arange(kept + 1) == kept, np.arange(room + 1) == room), 1, weights
    )
    known = xp.vstack([xp.diag(ritz.values[:kept]), ritz.couplings[:kept]])
    known = xp.pad(known, [(0, room - kept)] * 2).astype(krylov.known.dtype)
    return Krylov(krylov.basis.restarted(weights), kept, kept, known, np.False_)


@np.errstate(all="ignore")
def lowest(problem: Problem) -> Solution:
    """The vector's overlap with the start is real and positive."""
    tol = problem.eps ** (2 / 3) if problem.tol is None else problem.tol

    def is_enough(ritz: Ritz) -> Any:
        return abs(ritz.couplings[0]) <= tol * ritz.scale

    def cycle(state: tuple[Any, ...]) -> tuple[Any, ...]:
        krylov, ritz, _, cycles = state
        if isinstance(cycles, jax.Array):
            restarted = lambda: _like(_restarted(problem, krylov, ritz), krylov)  # noqa: E731
            krylov = lax.cond(cycles > 0, restarted, lambda: krylov)
        elif cycles:
            krylov = _restarted(problem, krylov, ritz)
        return *_filled(problem, krylov, is_enough), cycles + 1

    def goes_on(state: tuple[Any, ...]) -> Any:
        _, ritz, is_done, cycles = state
        if ritz is None:
            return True
        is_sound = ritz.is_hermitian & (ritz.scale < np.inf)
        return (cycles == 0) | ~is_done & is_sound & (cycles * problem.room < MOST_PRODUCTS)

    krylov = _begun(problem, problem.start)
    length = krylov.basis.triangle(1)[0, 0].real if problem.tol is not None else None
    if problem.tol is None:
        krylov, ritz, is_done = _filled(problem, krylov, is_enough)
    else:
        state = krylov, _placeholder(problem, krylov), np.False_, 0
        krylov, ritz, is_done, _ = problem.repeat(goes_on, cycle, state)

    xp, value, weights = namespace(ritz.values), ritz.values[0], ritz.weights[:, 0]
    residual = xp.linalg.norm(
        (ritz.hessenberg @ weights - xp.append(value * weights, 0)) / nonzero(ritz.scale)
    )
    if length is None:
        length, vector = ritz.length, krylov.basis.combined(weights * _phase(weights[0]).conj())
    else:
        vector = _turned_towards(problem, krylov.basis.combined(xp.append(weights, 0)))
    has_start = (length > 0) & (length < np.inf)
    return Solution(
        value, vector, residual * ritz.scale, ritz.scale, is_done, ritz.is_hermitian, has_start
    )


def _like(state: State, other: State) -> State:
    def alike(x: Any, y: jax.Array) -> jax.Array:
        return varying_alike([jax.numpy.asarray(x, y.dtype), y])[0]

    return jax.tree.map(alike, state, other)


def _phase(x: Any) -> Any:
    return namespace(x).where(x == 0, 1, x / nonzero(abs(x)))


def _turned_towards(problem: Problem, vector: Any) -> Any:
    """After a restart the basis no longer holds the start, so one of just these two is made."""
    pair = problem.new_basis(vector, 2).appended(0, vector).appended(1, problem.start)
    return pair.combined(_phase(pair.triangle(2)[:1, 1]))


class _Trials(NamedTuple):
    """For each of the fractions of the time that is left."""

    shares: Any  # of the whole time
    parts: Any  # the result, in Ritz vectors
    errors: Any
    will_do: Any  # for it and for all shorter ones, since an estimate may vanish by chance


@np.errstate(all="ignore")
def evolved(problem: Problem, time: Any) -> Solution:
    """It takes the longest steps in time whose errors, relative to the vector, sum to `tol`."""
    tol = problem.eps ** (2 / 3) if problem.tol is None else problem.tol

    def trials(ritz: Ritz, left: Any) -> _Trials:
        xp = namespace(ritz.values)
        shares = left - left * xp.asarray(1 - _FRACTIONS, left.dtype)  # so that they sum exactly
        exponents = xp.outer(shares * time, ritz.values)
        is_used = abs(ritz.weights).max(axis=0) > 0
        shifts = xp.where(is_used, exponents.real, -np.inf).max(axis=1, keepdims=True)
        parts = xp.where(is_used, xp.exp(exponents - shifts), 0) * ritz.weights[0].conj()
        durations = abs(shares * time)
        errors = durations * abs(parts @ ritz.couplings) / nonzero(xp.linalg.norm(parts, axis=1))
        # Rounding the map alone moves the result this far.
        limits = xp.maximum(tol * shares, _ROUNDINGS * problem.eps * durations * ritz.scale)
        will_do = xp.cumsum(~(errors <= limits)) == 0
        return _Trials(shares, parts * xp.exp(shifts) * ritz.length, errors, will_do)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        vector, left, error, _, _, steps = state
        krylov = _begun(problem, vector)
        krylov, ritz, is_done = _filled(problem, krylov, lambda x: trials(x, left).will_do[-1])
        xp, (shares, parts, errors, will_do) = namespace(ritz.values), trials(ritz, left)
        takes_all = is_done | (problem.tol is None)
        chosen = xp.where(takes_all, len(_FRACTIONS), will_do.sum()) - 1
        error += xp.where(np.arange(len(_FRACTIONS)) <= chosen, errors, 0).max() + 0 * ritz.scale
        left -= shares[chosen]
        is_sound = (chosen >= 0) & xp.isfinite(error) & (is_done | ~takes_all)
        vector = krylov.basis.combined(ritz.weights @ parts[chosen])
        return vector, left, error, is_sound, ritz.is_hermitian, steps + 1

    def goes_on(state: tuple[Any, ...]) -> Any:
        _, left, _, is_sound, is_hermitian, steps = state
        return (left > 0) & is_sound & is_hermitian & (steps * problem.room < MOST_PRODUCTS)

    real = np.finfo(problem.start.dtype).dtype.type
    state = problem.start, real(1), real(0), np.True_, np.True_, 0
    vector, left, error, is_sound, is_hermitian, _ = problem.repeat(goes_on, step, state)
    return Solution(None, vector, error, None, is_sound & (left == 0), is_hermitian, np.True_)
