"""The exponential, in the longest steps of time whose errors sum to the tolerance.

Where the time has a real part, the state at one edge of the spectrum outgrows the vector, and so
does any error along that state. It may be too faint in the vector for a few products to find it.
"""

from typing import Any, NamedTuple

import numpy as np

from tenferro_jax._ops.linalg.conventions import namespace, nonzero
from tenferro_jax.krylov._lanczos import (
    ROOM,
    ROUNDINGS,
    Krylov,
    Problem,
    Ritz,
    Solution,
    begun,
    filled,
)

# What fraction of the remaining time a step may take.
_FRACTIONS = 2.0 ** -np.arange(0, 20, 0.5)[::-1]
_HARMLESS_GAIN = 8  # the log of a growth that is not worth a full basis to look for


class _Trials(NamedTuple):
    """For each of the fractions of the time that is left."""

    shares: Any  # of the whole time
    parts: Any  # the result in Ritz vectors, over the growth at the edge
    errors: Any
    will_do: Any  # for it and for all shorter ones, since an estimate may vanish by chance


class _Evolution(NamedTuple):
    vector: Any
    left: Any  # the share of the time
    error: Any  # the steps' own, each relative to its result
    edge: Any  # the log of the most that any state so far would grow in the whole time
    growth: Any  # the log of what the vector has grown
    is_sound: Any
    is_hermitian: Any
    steps: Any


def _most_gain(ritz: Ritz, time: Any) -> Any:
    """The log of how far any state could outgrow another."""
    return 2 * abs(time.real) * ritz.scale


def _exponents(ritz: Ritz, time: Any) -> tuple[Any, Any]:
    """Of the Ritz vectors, less the largest real part, and that."""
    xp, exponents = namespace(ritz.values), time * ritz.values
    is_used = abs(ritz.weights).max(axis=0) > 0
    edge = xp.where(is_used, exponents.real, -np.inf).max()
    return xp.where(is_used, exponents - edge, 0), edge


def _trials(problem: Problem, ritz: Ritz, time: Any, left: Any) -> _Trials:
    xp = namespace(ritz.values)
    shares = left - left * xp.asarray(1 - _FRACTIONS, left.dtype)  # so that they sum exactly
    parts = xp.exp(xp.outer(shares, _exponents(ritz, time)[0])) * ritz.weights[0].conj()
    durations = abs(shares * time)
    errors = durations * abs(parts @ ritz.couplings) / nonzero(xp.linalg.norm(parts, axis=1))
    allowed = problem.goal * shares * xp.exp(-_most_gain(ritz, left * time))
    rounding = ROUNDINGS * problem.eps * durations * ritz.scale  # of the map alone
    return _Trials(
        shares, parts, errors, xp.cumsum(~(errors <= xp.maximum(allowed, rounding))) == 0
    )


def _hidden_edge(problem: Problem, time: Any, krylov: Krylov, ritz: Ritz, is_last: Any) -> Any:
    """The edge of the states that are below rounding, which the steps may never have seen.

    They lie in the start's faintest entries, or in a remainder so small that it ended the basis.
    """
    xp, basis, none = namespace(ritz.values), krylov.basis, ritz.scale.dtype.type(-np.inf)
    matters = is_last & (time.real != 0)
    if problem.tol is None or (xp is np and not matters):  # steps alone allow no more products
        return none
    start, rest = basis.entries(problem.start), basis.entries(basis.vector(ritz.size))
    has_rest = ritz.is_invariant & ritz.couplings.any() & (ritz.size < start.size)
    is_faint = abs(start) < problem.eps * abs(start).max()
    # Signs keep the start's zeros and symmetries. Doubled, they cannot cancel the remainder.
    hidden = xp.where(is_faint, 2 * xp.sign(start), 0) + xp.where(has_rest, rest, 0)

    def is_enough(ritz: Ritz) -> Any:
        return _most_gain(ritz, time) <= _HARMLESS_GAIN

    def found(state: tuple[Any, Any]) -> tuple[Any, Any]:
        own = filled(problem, begun(problem, basis.of_entries(hidden)), is_enough)[1]
        return ~state[0], _exponents(own, time)[1]

    return problem.repeat(lambda x: x[0], found, (matters & hidden.any(), none))[1]


def _advanced(problem: Problem, time: Any, floor: float, state: _Evolution) -> _Evolution:
    def is_enough(ritz: Ritz) -> Any:
        is_harmless = _most_gain(ritz, state.left * time) <= _HARMLESS_GAIN
        return _trials(problem, ritz, time, state.left).will_do[-1] & is_harmless

    krylov, ritz, is_done = filled(problem, begun(problem, state.vector), is_enough)
    xp, trials = namespace(ritz.values), _trials(problem, ritz, time, state.left)
    takes_all = ritz.is_invariant | (problem.tol is None)
    chosen = xp.where(takes_all, len(_FRACTIONS), trials.will_do.sum()) - 1
    share, parts, edge = trials.shares[chosen], trials.parts[chosen], _exponents(ritz, time)[1]

    root = xp.exp(share * edge / 2)  # whose square may overflow where the result does not
    weights = ritz.weights @ parts * root * ritz.length * root
    error = xp.where(np.arange(len(_FRACTIONS)) <= chosen, trials.errors, 0).max()
    largest = abs(weights).max()
    if floor:
        error += xp.where(ritz.length > 0, floor / xp.maximum(largest, floor), 0)
    is_finite = xp.isfinite(ritz.scale) & (largest <= np.finfo(problem.start.dtype).max)
    error = xp.where(is_finite, state.error + error + abs(share * time) * ritz.skew, np.nan)
    # The skew part is left out, so what it would have done in the whole time must be small too.
    is_hermitian = ritz.skew <= problem.most_skew * ritz.scale
    is_hermitian &= (
        abs(time) * (ritz.skew - ROUNDINGS * problem.eps * ritz.scale) <= problem.most_skew
    )
    # A few products neither reach rounding nor find a faint state, which may lie this much further.
    is_brief = problem.tol is None and problem.room < ROOM
    beyond = is_brief * abs(time.real) * abs(ritz.couplings).max()
    furthest = xp.maximum(
        edge + beyond, _hidden_edge(problem, time, krylov, ritz, share == state.left)
    )
    return _Evolution(
        krylov.basis.combined(weights),
        state.left - share,
        error,
        xp.maximum(state.edge, furthest),
        state.growth + share * edge + xp.log(xp.linalg.norm(parts)),
        is_sound=(chosen >= 0) & xp.isfinite(error) & (trials.will_do[-1] | is_done | ~takes_all),
        is_hermitian=is_hermitian,
        steps=state.steps + 1,
    )


@np.errstate(all="ignore")
def evolved(problem: Problem, time: Any, may_vanish: bool = False) -> Solution:
    """Unless it `may_vanish`, as a term of a sum may, its error includes what underflows."""

    def goes_on(state: _Evolution) -> Any:
        is_sound = state.is_sound & state.is_hermitian
        return (state.left > 0) & is_sound & problem.has_products_left(state.steps)

    info = np.finfo(problem.start.dtype)
    real, floor = info.dtype.type, 0 if may_vanish else float(info.tiny) * problem.start.size**0.5
    state = _Evolution(
        problem.start, real(1), real(0), real(-np.inf), real(0), np.True_, np.True_, 0
    )
    state = problem.repeat(goes_on, lambda x: _advanced(problem, time, floor, x), state)
    xp = namespace(state.error)
    gain = xp.exp(xp.where(state.left == 0, state.edge - state.growth, 0).clip(0))
    error = (state.error + problem.eps) * xp.minimum(gain, 1 / problem.eps)
    is_converged, is_determined = state.is_sound & (state.left == 0), error < 1
    return Solution(
        None,
        state.vector,
        error,
        is_converged & is_determined,
        state.is_hermitian,
        is_determined | (problem.tol is None),
    )
