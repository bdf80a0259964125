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
from tenferro_jax._ops.linalg.conventions import nan_where, nonzero, norm, standard_promotion
from tenferro_jax.krylov._bases import JaxBasis
from tenferro_jax.krylov._evolved import evolved
from tenferro_jax.krylov._lanczos import MOST_PRODUCTS, ROOM, Problem, Solution
from tenferro_jax.krylov._largest import from_parts, largest
from tenferro_jax.krylov._linear_map import linear_map
from tenferro_jax.krylov._lowest import lowest

Apply = Callable[[Sequence[Any], jax.Array], jax.Array]  # of the parameters and a flat vector

Matvec = Callable[[jax.Array], jax.Array]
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


def differentiable_pair(problem: Problem, apply: Apply, parameters: Sequence[Any]) -> Solution:
    """The lowest of a Hermitian problem, and else the largest."""
    template, is_real = _without_tracers(problem), problem.start.dtype.kind == "f"

    def found(parameters: Sequence[Any], start: jax.Array) -> Solution:
        own = _bound(template, apply, parameters, start)
        if template.is_hermitian:
            return lowest(own)
        solution = largest(own)
        return solution._replace(vector=from_parts(solution.vector))

    def on_any(parameters: Sequence[Any], x: jax.Array) -> jax.Array:
        if is_real and x.dtype.kind == "c":
            return lax.complex(apply(parameters, x.real), apply(parameters, x.imag))
        return apply(parameters, x)

    @jax.custom_jvp
    @_own_settings()
    def solve(parameters: Sequence[Any], start: jax.Array) -> Solution:
        return jax.jit(found)(parameters, start)

    @partial(solve.defjvp, symbolic_zeros=True)
    @_own_settings()
    def _(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
        (parameters, start), (moving, dots) = primals, _moving(tangents[0])
        solution = solve(*primals)
        v = solution.vector
        product, values = _varied(on_any, parameters, moving, v)
        change = jax.jvp(product, values, dots)[1] if moving else jnp.zeros_like(v)
        start_dot = jnp.zeros_like(v) if isinstance(tangents[1], SymbolicZero) else tangents[1]
        # The start matters only at a degenerate value, where the solve gives NaN.
        rule = _hermitian_tangents if template.is_hermitian else _general_tangents
        value_dot, v_dot = rule(partial(on_any, parameters), solution, change, 0 * start_dot)
        if v.dtype.kind == "c":
            v_dot += _turn(start, start_dot, v, v_dot) * v
        return _with_tangents(solution, value=value_dot, vector=v_dot)

    return solve(parameters, problem.start)


def _turn(start: jax.Array, start_dot: jax.Array, v: jax.Array, v_dot: jax.Array) -> jax.Array:
    """The phase's tangent, which keeps the overlap with the start real.

    It is NaN where the overlap is so small that it would swamp the rest of the vector's tangent.
    That bound falls with the size, as a random start's overlap does.
    """
    overlap, least = _vdot(start, v).real, float(np.finfo(v.dtype).eps) ** 0.5 / v.size**0.25
    change = (_vdot(start, v_dot) + _vdot(start_dot, v)).imag
    return -1j * nan_where(overlap < least * norm(start, 0)[0], change / overlap)


def _hermitian_tangents(
    matvec: Matvec, solution: Solution, change: jax.Array, zeros: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Of the value and the vector, from the `change` of the map's product with the vector."""
    value, v = solution.value, solution.vector

    def shifted(x: jax.Array) -> jax.Array:
        """The map less the value, which is positive definite once `v` is lifted."""
        return matvec(x) - value * x + lift * _vdot(v, x) * v

    # Near the map's norm. The solver may have seen nothing but the value, which may be near zero.
    probe = _probe(v)
    lift = nonzero(lax.stop_gradient(norm(matvec(probe), 0)[0] / norm(probe, 0)[0]))
    value_dot, solve = _vdot(v, change), partial(_only_solution, _cg)
    return value_dot.real, lax.custom_linear_solve(
        shifted, value_dot * v - change + zeros, solve, solve, symmetric=v.dtype.kind == "f"
    )


def _general_tangents(
    matvec: Matvec, solution: Solution, change: jax.Array, zeros: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One solve gives both: along `v` it holds the value's tangent, and across it the vector's."""
    value, v = solution.value, solution.vector

    def shifted(x: jax.Array) -> jax.Array:
        """Its spectrum lies in a disc round 1 that touches 0, and `v` is lifted to the centre."""
        return (value * x - matvec(x)) / unit + _vdot(v, x) * v

    unit, solve = lax.stop_gradient(nonzero(value)), partial(_only_solution, _gmres)
    x = lax.custom_linear_solve(shifted, change / unit + zeros, solve, solve)
    return unit * _vdot(v, x), x - _vdot(v, x) * v


def _only_solution(method: Callable[..., jax.Array], matvec: Matvec, b: jax.Array) -> jax.Array:
    """NaN if the map is singular, as at a degenerate value, even with `b` in its range."""
    eps = np.finfo(b.dtype).eps

    def checked(b: jax.Array, tol: float) -> jax.Array:
        """NaN unless the residual falls to half of the dtype's digits."""
        length = norm(b, 0)[0]
        x = method(matvec, unit := b / jnp.where(length > 0, length, 1), tol)
        return nan_where(~(norm(matvec(x) - unit, 0)[0] <= np.sqrt(eps)), x) * length

    return nan_where(jnp.isnan(checked(_probe(b), eps**0.5 / 4)).any(), checked(b, eps))


def _cg(matvec: Matvec, b: jax.Array, tol: float) -> jax.Array:
    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, rest, direction, square, count = state
        image = matvec(direction)
        stride = square / _vdot(direction, image).real
        rest = rest - stride * image
        new = _vdot(rest, rest).real
        return x + stride * direction, rest, rest + new / square * direction, new, count + 1

    def goes_on(state: tuple[Any, ...]) -> jax.Array:
        return (state[3] > tol**2) & (state[4] < MOST_PRODUCTS)

    return lax.while_loop(goes_on, step, (0 * b, b, b, _vdot(b, b).real, 0))[0]


def _gmres(matvec: Matvec, b: jax.Array, tol: float) -> jax.Array:
    """It restarts until the residual is `tol`, or no longer falls."""
    room = min(ROOM, b.size)

    def cycle(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, rest, length, _, count = state
        basis = JaxBasis.of(b, room + 1).appended(0, rest)
        basis = lax.fori_loop(0, room, lambda i, y: y.appended(i + 1, matvec(y.vector(i))), basis)
        triangle = basis.triangle(room + 1)
        x += basis.combined(jnp.linalg.lstsq(triangle[:, 1:], triangle[:, 0])[0])
        rest = b - matvec(x)
        return x, rest, norm(rest, 0)[0], length, count + room

    def goes_on(state: tuple[Any, ...]) -> jax.Array:
        return (tol < state[2]) & (state[2] < state[3]) & (state[4] < MOST_PRODUCTS)

    length = norm(b, 0)[0]
    return lax.while_loop(goes_on, cycle, (0 * b, b, length, 2 * length, 0))[0]


def differentiable_evolved(
    problem: Problem, apply: Apply, parameters: Sequence[Any], time: jax.Array, tol: float
) -> Solution:
    """`tol` is for the exponentials inside a derivative."""
    template = _without_tracers(problem)

    @_own_settings()
    def solved(
        problem: Problem, parameters: Sequence[Any], start: Any, time: Any, may_vanish: bool = False
    ) -> Solution:
        return evolved(_bound(problem, apply, parameters, start), time, may_vanish)

    @jax.custom_jvp
    def solve(parameters: Sequence[Any], start: jax.Array, time: jax.Array) -> Solution:
        return jax.jit(partial(solved, template))(parameters, start, time)

    @jax.jit
    def exponential(parameters: Sequence[Any], time: jax.Array, x: jax.Array) -> jax.Array:
        room = min(max(template.room, ROOM), x.size)
        found = solved(template._replace(tol=tol, room=room), parameters, x, time, may_vanish=True)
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
