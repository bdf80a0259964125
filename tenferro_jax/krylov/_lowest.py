"""The search for an eigenpair, and the lowest one, with thick restarts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from tenferro_jax._ops.core.primitive import varying_alike
from tenferro_jax._ops.linalg.conventions import namespace, nonzero
from tenferro_jax.krylov._lanczos import Krylov, Problem, Ritz, Solution, begun, filled, placeholder


class _Search(NamedTuple):
    krylov: Krylov
    ritz: Ritz
    is_done: Any
    cycles: Any


def _is_hermitian(problem: Problem, ritz: Ritz) -> Any:
    return ritz.skew <= problem.most_skew * ritz.scale


def searched(
    problem: Problem, restart: Callable[[Problem, Krylov, Ritz], Krylov]
) -> tuple[Krylov, Ritz, Any, Any]:
    """Also whether the first Ritz pair has converged, and whether the start is of any use."""

    def is_enough(ritz: Ritz) -> Any:
        return abs(ritz.couplings[0]) <= problem.goal * ritz.scale

    def cycle(search: _Search) -> _Search:
        krylov, ritz, _, cycles = search
        if isinstance(cycles, jax.Array):
            restarted = lambda: _like(restart(problem, krylov, ritz), krylov)  # noqa: E731
            krylov = lax.cond(cycles > 0, restarted, lambda: krylov)
        elif cycles:
            krylov = restart(problem, krylov, ritz)
        return _Search(*filled(problem, krylov, is_enough), cycles + 1)

    def goes_on(search: _Search) -> Any:
        _, ritz, is_done, cycles = search
        if ritz is None:
            return True
        is_sound = _is_hermitian(problem, ritz) & (ritz.scale < np.inf)
        return (cycles == 0) | ~is_done & is_sound & problem.has_products_left(cycles)

    krylov = begun(problem, problem.start)
    if problem.tol is None:
        krylov, ritz, is_done = filled(problem, krylov, is_enough)
        length = ritz.length
    else:
        length = krylov.basis.triangle(1)[0, 0].real
        search = _Search(krylov, placeholder(problem, krylov), np.False_, 0)
        krylov, ritz, is_done, _ = problem.repeat(goes_on, cycle, search)
    return krylov, ritz, is_done, (length > 0) & (length < np.inf)


@np.errstate(all="ignore")
def lowest(problem: Problem) -> Solution:
    """The vector's overlap with the start is real and not negative."""
    krylov, ritz, is_done, has_start = searched(problem, _restarted)
    weights = ritz.weights[:, 0]
    if problem.tol is None:
        vector = krylov.basis.combined(weights * phase(weights[0]).conj())
    else:
        vector = _turned_towards(problem, krylov.basis.combined(weights))
    error, is_hermitian = residual_of(ritz), _is_hermitian(problem, ritz)
    return Solution(ritz.values[0], vector, error, is_done, is_hermitian, has_start)


def residual_of(ritz: Ritz) -> Any:
    xp, weights = namespace(ritz.values), ritz.weights[:, 0]
    rest = ritz.hessenberg @ weights - xp.append(ritz.values[0] * weights, 0)
    return xp.linalg.norm(rest / nonzero(ritz.scale)) * ritz.scale


def _restarted(problem: Problem, krylov: Krylov, ritz: Ritz) -> Krylov:
    """The lowest Ritz vectors stay, and then the last vector."""
    xp, room = namespace(ritz.values), problem.room
    kept = max(1, 2 * room // 5)
    weights = xp.pad(ritz.weights[:, :kept].T, [(0, 1), (0, 1)])
    weights = xp.where(
        np.outer(np.arange(kept + 1) == kept, np.arange(room + 1) == room), 1, weights
    )
    known = xp.vstack([xp.diag(ritz.values[:kept]), ritz.couplings[:kept]])
    known = xp.pad(known, [(0, room - kept)] * 2).astype(krylov.known.dtype)
    return Krylov(krylov.basis.restarted(weights), kept, kept, known)


def _like(krylov: Krylov, other: Krylov) -> Krylov:
    def alike(x: Any, y: jax.Array) -> jax.Array:
        return varying_alike([jax.numpy.asarray(x, y.dtype), y])[0]

    return jax.tree.map(alike, krylov, other)


def phase(x: Any) -> Any:
    return namespace(x).where(x == 0, 1, x / nonzero(abs(x)))


def _turned_towards(problem: Problem, vector: Any) -> Any:
    """After a restart the basis no longer holds the start, so one of just these two is made."""
    pair = problem.new_basis(vector, 2).appended(0, vector).appended(1, problem.start)
    return pair.combined(phase(pair.triangle(2)[:1, 1]))
