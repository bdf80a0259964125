"""Derivatives of converged results, by what the map closes over. They store no iterates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from tenferro_jax._ops.core.primitive import varying_alike, zero_tangent
from tenferro_jax._ops.linalg.conventions import nan_where, norm, standard_promotion
from tenferro_jax.krylov._evolved import evolved
from tenferro_jax.krylov._lanczos import MOST_PRODUCTS, ROOM, Problem, Solution
from tenferro_jax.krylov._linear_map import linear_map
from tenferro_jax.krylov._lowest import lowest

Apply = Callable[[Sequence[Any], jax.Array], jax.Array]  # of the parameters and a flat vector

Term = tuple[jax.Array, jax.Array]  # of an integral, and the size against which it settles

_NODES, _MOST_PANELS = 9, 256


@contextmanager
def _own_settings() -> Iterator[None]:
    """The user's map has been traced already, under the user's."""
    with standard_promotion(), jax.default_matmul_precision("highest"), jax.disable_jit(False):
        yield


def _vdot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a.conj() * b)


def _probe(like: jax.Array) -> jax.Array:
    """A fixed vector that no symmetry keeps from overlapping any other. Its entries are near 1."""
    noise = jax.random.normal(jax.random.key(0), like.shape, like.dtype)
    return varying_alike([noise, like])[0]


def _without_tracers(problem: Problem) -> Problem:
    """A rule may run after its trace has ended, so it gets the map and the start as arguments."""
    return problem._replace(apply=None, start=None)  # type: ignore[arg-type]


def _bound(problem: Problem, apply: Apply, parameters: Sequence[Any], start: jax.Array) -> Problem:
    return problem._replace(apply=partial(apply, parameters), start=start)


def _varied(
    apply: Apply, parameters: Sequence[Any], moving: Sequence[int], x: jax.Array
) -> tuple[Callable[..., jax.Array], list[Any]]:
    """The product with `x` as a function of the parameters that move, and those."""

    def product(*values: jax.Array) -> jax.Array:
        given = dict(zip(moving, values, strict=True))
        return apply([given.get(i, other) for i, other in enumerate(parameters)], x)

    return product, [parameters[i] for i in moving]


def _with_tangents(solution: Solution, **tangents: jax.Array) -> tuple[Solution, Solution]:
    zeros = jax.tree.map(lambda x: SymbolicZero(zero_tangent(x).aval), solution)
    tangents["error"] = 0 * tangents["vector"][0].real  # not symbolic, so that it can be NaN
    spoilt = {name: nan_where(~solution.is_converged, x) for name, x in tangents.items()}
    return solution, zeros._replace(**spoilt)


def _moving(tangents: Sequence[Any]) -> tuple[list[int], list[jax.Array]]:
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
    return moving, [tangents[i] for i in moving]


def differentiable_lowest(problem: Problem, apply: Apply, parameters: Sequence[Any]) -> Solution:
    @jax.custom_jvp
    @_own_settings()
    def solve(parameters: Sequence[Any], start: jax.Array) -> Solution:
        return jax.jit(lambda *given: lowest(_bound(template, apply, *given)))(parameters, start)

    @partial(solve.defjvp, symbolic_zeros=True)
    @_own_settings()
    def _(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
        (parameters, start), (moving, dots) = primals, _moving(tangents[0])
        solution = solve(*primals)
        value, v = solution.value, solution.vector
        product, values = _varied(apply, parameters, moving, v)
        change = jax.jvp(product, values, dots)[1] if moving else jnp.zeros_like(v)

        def shifted(x: jax.Array) -> jax.Array:
            """The map less the value, which is positive definite once `v` is lifted."""
            return apply(parameters, x) - value * x + lift * _vdot(v, x) * v

        lift = lax.stop_gradient(jnp.where(solution.scale > 0, solution.scale, 1))
        value_dot = _vdot(v, change)
        start_dot = jnp.zeros_like(v) if isinstance(tangents[1], SymbolicZero) else tangents[1]
        # The start matters only at a degenerate value, where the solve gives NaN.
        right_side = value_dot * v - change + 0 * start_dot
        v_dot = lax.custom_linear_solve(
            shifted, right_side, _only_solution, _only_solution, symmetric=v.dtype.kind == "f"
        )
        if v.dtype.kind == "c":  # the overlap with the start stays real
            turn = _vdot(start, v_dot) + _vdot(start_dot, v)
            v_dot -= 1j * turn.imag / _vdot(start, v).real * v
        return _with_tangents(solution, value=value_dot.real, vector=v_dot)

    template = _without_tracers(problem)
    return solve(parameters, problem.start)


def _only_solution(matvec: Callable[[jax.Array], jax.Array], b: jax.Array) -> jax.Array:
    """NaN if the map is singular, as at a degenerate lowest value, even with `b` in its range."""
    eps = np.finfo(b.dtype).eps
    is_singular = jnp.isnan(_checked_cg(matvec, _probe(b), eps**0.5 / 4)).any()
    return nan_where(is_singular, _checked_cg(matvec, b, eps))


def _checked_cg(matvec: Callable[[jax.Array], jax.Array], b: jax.Array, tol: float) -> jax.Array:
    """NaN unless the residual falls to half of the dtype's digits."""
    eps, length = np.finfo(b.dtype).eps, norm(b, 0)[0]
    unit = b / jnp.where(length > 0, length, 1)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, rest, direction, square, count = state
        image = matvec(direction)
        stride = square / _vdot(direction, image).real
        rest = rest - stride * image
        new = _vdot(rest, rest).real
        return x + stride * direction, rest, rest + new / square * direction, new, count + 1

    def goes_on(state: tuple[Any, ...]) -> jax.Array:
        return (state[3] > tol**2) & (state[4] < MOST_PRODUCTS)

    x = lax.while_loop(goes_on, step, (0 * unit, unit, unit, _vdot(unit, unit).real, 0))[0]
    return nan_where(~(norm(matvec(x) - unit, 0)[0] <= np.sqrt(eps)), x) * length


def differentiable_evolved(
    problem: Problem, apply: Apply, parameters: Sequence[Any], time: jax.Array, tol: float
) -> Solution:
    """`tol` is for the exponentials inside a derivative."""
    template = _without_tracers(problem)

    @_own_settings()
    def solved(problem: Problem, parameters: Sequence[Any], start: Any, time: Any) -> Solution:
        return evolved(_bound(problem, apply, parameters, start), time)

    @jax.custom_jvp
    def solve(parameters: Sequence[Any], start: jax.Array, time: jax.Array) -> Solution:
        return jax.jit(partial(solved, template))(parameters, start, time)

    @jax.jit
    def exponential(parameters: Sequence[Any], time: jax.Array, x: jax.Array) -> jax.Array:
        room = min(max(template.room, ROOM), x.size)
        found = solved(template._replace(tol=tol, room=room), parameters, x, time)
        return nan_where(~found.is_converged, found.vector)

    @partial(solve.defjvp, symbolic_zeros=True)
    @_own_settings()
    def _(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
        parameters, start, time = primals
        (moving, dots), solution = _moving(tangents[0]), solve(*primals)
        maps = _Duhamel(apply, exponential, moving, tol)
        start_dot = jnp.zeros_like(start) if isinstance(tangents[1], SymbolicZero) else tangents[1]
        change = jnp.zeros_like(start)
        if moving or start_dot is tangents[1]:
            fixed = [start, time, *parameters]
            (change,) = linear_map(
                "krylov.expm_multiply", maps.forward, maps.backward, fixed, [start_dot, *dots]
            )
        if not isinstance(tangents[2], SymbolicZero):
            change += tangents[2] * apply(parameters, solution.vector)
        return _with_tangents(solution, vector=change)

    return solve(parameters, problem.start, time)


class _Duhamel:
    """d exp(t H) is t times the integral of exp((1 - s) t H) dH exp(s t H), over s from 0 to 1."""

    def __init__(self, apply: Apply, exponential: Any, moving: Sequence[int], tol: float) -> None:
        self._apply, self._exponential, self._moving, self._tol = apply, exponential, moving, tol

    @_own_settings()
    def forward(self, fixed: Sequence[Any], tangents: Sequence[Any]) -> list[jax.Array]:
        (start, time, *parameters), (start_dot, *dots) = fixed, tangents
        evolve = partial(self._exponential, parameters)

        def term(s: jax.Array) -> list[Term]:
            product, values = _varied(
                self._apply, parameters, self._moving, evolve(s * time, start)
            )
            part = evolve((1 - s) * time, time * jax.jvp(product, values, dots)[1])
            return [(part, _largest(part))]

        return [sum(self._integral(term, start), evolve(time, start_dot))]

    @_own_settings()
    def backward(self, fixed: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
        (start, time, *parameters), (cotangent,) = fixed, cotangents
        evolve = partial(self._exponential, parameters)

        def transposed(time: jax.Array) -> jax.Array:
            return evolve(time.conj(), cotangent.conj()).conj()

        def term(s: jax.Array) -> list[Term]:
            product, values = _varied(
                self._apply, parameters, self._moving, evolve(s * time, start)
            )
            pull_back, later = jax.vjp(product, *values)[1], time * transposed((1 - s) * time)
            # A term that cancels is all noise, and is compared with one that does not.
            floors = pull_back(self._tol**0.25 * norm(later, 0) * _probe(later))
            pairs = zip(pull_back(later), floors, strict=True)
            return [(x, _largest(x) + _largest(floor)) for x, floor in pairs]

        return [transposed(time), *self._integral(term, start)]

    def _integral(self, term: Callable[[jax.Array], list[Term]], like: Any) -> list[jax.Array]:
        """By Lobatto's rule, on ever more panels until two sums agree.

        It has nodes at the ends, so it notices a term that decays before the next node.
        """
        if not self._moving:
            return []
        real = like.real.dtype
        legendre = np.polynomial.Legendre.basis(_NODES - 1)
        nodes = np.array([-1, *legendre.deriv().roots().real, 1])
        weights = jnp.asarray(1 / (_NODES * (_NODES - 1) * legendre(nodes) ** 2), real)
        places = jnp.asarray((nodes + 1) / 2, real)
        types = jax.make_jaxpr(lambda s: [x for x, _ in term(s)])(places[0]).out_avals
        zeros = [jax.interpreters.ad.zeros_like_aval(x) for x in types]

        def refined(state: tuple[Any, ...]) -> tuple[Any, ...]:
            before, _, panels = state

            def add(i: jax.Array, sums: list[Any]) -> list[Any]:
                panel, node = jnp.divmod(i, _NODES)
                parts = term(((panel + places[node]) / panels).astype(real))
                weight = weights[node] / panels
                return jax.tree.map(lambda y, x: y + weight.astype(x.real.dtype) * x, sums, parts)

            sums = lax.fori_loop(0, panels * _NODES, add, [(x, _largest(x)) for x in zeros])
            differ = [
                _largest(x - y) > self._tol**0.5 * size
                for x, (y, size) in zip(before, sums, strict=True)
            ]
            return [y for y, _ in sums], jnp.stack(differ) | (panels == 1), 2 * panels

        unsettled = varying_alike([jnp.ones(len(zeros), bool), *zeros])[0]
        sums, differ, _ = lax.while_loop(
            lambda state: state[1].any() & (state[2] <= _MOST_PANELS),
            refined,
            (zeros, unsettled, jnp.asarray(1)),
        )
        return list(map(nan_where, differ, sums))


def _largest(x: jax.Array) -> jax.Array:
    return abs(x).max(initial=0)
