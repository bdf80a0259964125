"""The solvers' arguments, and what a failure becomes."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import numeric, whole_number
from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._ops.core.primitive import varying_alike
from tenferro_jax._ops.linalg.conventions import nan_where, standard_promotion
from tenferro_jax._plan.vectors import MOST_PARTIALS
from tenferro_jax._scalar import real_dtype
from tenferro_jax.krylov._bases import Basis
from tenferro_jax.krylov._derivatives import Apply, differentiable_evolved, differentiable_pair
from tenferro_jax.krylov._evolved import evolved
from tenferro_jax.krylov._lanczos import MOST_PRODUCTS, ROOM, ROUNDINGS, Problem, Solution
from tenferro_jax.krylov._largest import from_parts, largest
from tenferro_jax.krylov._lowest import lowest
from tenferro_jax.krylov._spaces import Space, in_dtype, space_of

Matvec = Callable[[Any], Any]

_MOST_STEPS = min(1000, MOST_PARTIALS - 1)
_ZERO_START = "start must have a norm that is finite and not zero"
_ROUNDING_DECIDES = (
    "rounding decides the result: it underflows, or a state that is faint in start outgrows it. "
    "Use a shorter t or a wider dtype. Or shift the map so that the edge of its spectrum is near "
    "zero, and give start more of the state at that edge."
)


class Eigenpair(NamedTuple):
    value: jax.Array
    vector: Any  # of norm 1; its overlap with the start is real and not negative
    residual: jax.Array  # the norm of `matvec(vector) - value * vector`


class Exponential(NamedTuple):
    vector: Any
    error: jax.Array  # an estimate, relative to the vector's norm


def eigsh(
    matvec: Matvec, start: Any, *, steps: int | None = None, tol: float | None = None
) -> Eigenpair:
    """The lowest eigenvalue of a Hermitian map, among those whose vectors overlap `start`.

    A failure raises, or under a transform gives NaN. Derivatives are NaN unless it has converged.

    Args:
        matvec: maps an array or a block tensor like `start` to another.
        start: with legs, it stands for every block that they allow.
        steps: alone, the most products that it takes, whatever residual is left. With `tol`, the
            products between restarts.
        tol: the residual to reach, relative to the map's norm. By default it is near rounding.
    """
    return _eigenpair("krylov.eigsh", True, matvec, start, steps, tol)


def eigs(
    matvec: Matvec, start: Any, *, steps: int | None = None, tol: float | None = None
) -> Eigenpair:
    """The eigenvalue of the largest magnitude, of any map. The arguments are those of `eigsh`.

    The value and the vector are complex, but a real map is given only real vectors.
    """
    return _eigenpair("krylov.eigs", False, matvec, start, steps, tol)


def _eigenpair(
    op: str, is_hermitian: bool, matvec: Matvec, start: Any, steps: Any, tol: Any
) -> Eigenpair:
    space, start = space_of(op, matvec, start)
    if not space.size:
        raise ValueError(f"{op}: start must have an element, got {start!r}")
    if is_under_transform():
        problem, apply, parameters = _traced_problem(op, space, matvec, start, steps, tol)
        found = differentiable_pair(problem._replace(is_hermitian=is_hermitian), apply, parameters)
        value, vector, residual = _spoilt(problem, found, found.value, found.vector, found.error)
        return Eigenpair(value, space.shaped(vector), residual)

    problem = _eager_problem(op, space, matvec, start, steps, tol)._replace(
        is_hermitian=is_hermitian
    )
    found = _checked(op, problem, (lowest if is_hermitian else largest)(problem), _ZERO_START)
    value, residual = _scalars(problem, found.value, found.error)
    with jax.transfer_guard_device_to_host("allow"):
        value.copy_to_host_async()  # or the caller, who is about to read it, would wait for that
    parts = [found.vector] if is_hermitian else found.vector
    return Eigenpair(value, from_parts(list(map(space.shaped, parts))), residual)


def expm_multiply(
    matvec: Matvec,
    start: Any,
    t: ArrayLike,
    *,
    steps: int | None = None,
    tol: float | None = None,
) -> Exponential:
    """`exp(t H) start` for a Hermitian map H. Real time is `t = -1j * time`.

    A failure raises, or under a transform gives NaN. It has first derivatives, which are NaN unless
    it has converged.

    Args:
        matvec: maps an array or a block tensor like `start` to another.
        start: with legs, it stands for every block that they allow.
        steps: alone, the most products that it takes, whatever error is left. With `tol`, the most
            for each of the shorter times into which it cuts `t`.
        tol: the error to reach, relative to the result's norm. By default it is near rounding.
    """
    op = "krylov.expm_multiply"
    space, start = space_of(op, matvec, start)
    time: Any = t if isinstance(t, int | float | complex) else numeric(op, "t", t, "ifc")
    if np.ndim(time):
        raise ValueError(f"{op}: t must be a scalar, got shape {time.shape}. Use jax.vmap.")
    if np.iscomplexobj(time):
        start = in_dtype(start, np.promote_types(start.dtype, np.complex64))
    if not space.size:
        return Exponential(start, jnp.zeros((), real_dtype(start.dtype)))
    if not is_under_transform():
        problem = _eager_problem(op, space, matvec, start, steps, tol)
        if not np.isfinite(time := np.asarray(time).item()):
            raise ValueError(f"{op}: t must be finite, got {time}")
        found = _checked(op, problem, evolved(problem, time), _ROUNDING_DECIDES)
        return Exponential(space.shaped(found.vector), *_scalars(problem, found.error))

    problem, apply, parameters = _traced_problem(op, space, matvec, start, steps, tol, time)
    dtype = problem.start.dtype
    time = jnp.asarray(time, dtype if np.iscomplexobj(time) else real_dtype(dtype))
    time = varying_alike([time, problem.start])[0]
    inner = problem.tol or ROUNDINGS * problem.eps
    found = differentiable_evolved(problem, apply, parameters, time, inner)
    vector, error = _spoilt(problem, found, found.vector, found.error)
    return Exponential(space.shaped(vector), error)


def _limits(op: str, size: int, dtype: np.dtype, steps: Any, tol: Any) -> tuple[int, float | None]:
    """The room and the tolerance of a `Problem`."""
    if tol is not None and (isinstance(tol, bool) or not isinstance(tol, Real)):
        raise TypeError(f"{op}: tol must be a static real number, got {tol!r}")
    if tol is not None and not 0 < float(tol) < 1:
        raise ValueError(f"{op}: tol must be between 0 and 1, got {tol}")
    least = ROUNDINGS * float(np.finfo(dtype).eps)
    if steps is None:
        return min(ROOM, size), max(float(tol or 0), least)
    room = whole_number(f"{op}: steps", steps, 1 if tol is None else 2)
    if room > _MOST_STEPS:
        raise ValueError(
            f"{op}: steps may be at most {_MOST_STEPS:,}, since each keeps a vector; got {room}. "
            "Give tol instead, and it restarts."
        )
    return min(room, size), None if tol is None else max(float(tol), least)


def _eager_problem(
    op: str, space: Space, matvec: Matvec, start: Any, steps: Any, tol: Any
) -> Problem:
    """The first product shows the dtype to work in."""
    room = _limits(op, space.size, start.dtype, steps, tol)[0]

    def begun(dtype: np.dtype) -> tuple[Any, Basis]:
        flat = space.flat(in_dtype(start, dtype))
        return flat, space.basis(flat, room + 1).appended(0, flat)

    def product(x: Any) -> Any:
        return space.checked(matvec(space.shaped(x)))

    def apply(x: Any) -> Any:
        return space.flat(in_dtype(product(x), dtype))

    flat, basis = begun(start.dtype)
    first = product(basis.vector(0))
    if (dtype := np.promote_types(start.dtype, first.dtype)) != start.dtype:
        flat, basis = begun(dtype)
        if real_dtype(dtype) != real_dtype(start.dtype):  # the first had too few digits
            first = product(basis.vector(0))
    basis = basis.appended(1, space.flat(in_dtype(first, dtype)))
    return Problem(apply, flat, space.basis, *_limits(op, space.size, dtype, steps, tol), basis)


def _traced_problem(
    op: str, space: Space, matvec: Matvec, start: Any, steps: Any, tol: Any, time: Any = 0
) -> tuple[Problem, Apply, Sequence[Any]]:
    """Also the map as a function of what it closes over, and those values."""

    def product(x: jax.Array) -> jax.Array:
        y = space.flat(space.checked(matvec(space.shaped(x))))
        return y.astype(np.promote_types(x.dtype, y.dtype))

    given = space.flat(start)
    closed = jax.make_jaxpr(product)(given)
    # A loop's state must have the products' dtype, and vary as they do under `shard_map`.
    dtype = closed.out_avals[0].dtype
    flat = varying_alike([given.astype(dtype), time, *closed.consts])[0]
    if jax.typeof(flat) != jax.typeof(given):
        closed = jax.make_jaxpr(product)(flat)
    jaxpr = closed.jaxpr

    def apply(parameters: Sequence[Any], x: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(jaxpr, parameters, x)[0]

    limits = _limits(op, space.size, dtype, steps, tol)
    parameters = list(closed.consts)
    return Problem(partial(apply, parameters), flat, space.basis, *limits), apply, parameters


def _checked(op: str, problem: Problem, found: Solution, bad_start: str) -> Solution:
    if not np.isfinite(found.error):
        raise FloatingPointError(
            f"{op}: matvec gave an infinity or NaN, start holds one, or the result overflows"
        )
    if not found.is_hermitian:
        raise ValueError(
            f"{op}: matvec must be Hermitian, but vdot(x, matvec(y)) and vdot(matvec(x), y) "
            "differ. Check its conjugations, the order of its axes and its products' precision."
        )
    if not found.is_determined:
        raise ValueError(f"{op}: {bad_start}")
    if problem.tol is not None and not found.is_converged:
        raise RuntimeError(
            f"{op}: it has not converged to tol={problem.tol:.2g} within {MOST_PRODUCTS:,} "
            "products. Raise steps or tol, or give steps alone to take what that many reach."
        )
    return found


@standard_promotion()
def _spoilt(problem: Problem, found: Solution, *results: jax.Array) -> list[jax.Array]:
    is_sound = found.is_determined & found.is_hermitian & jnp.isfinite(found.error)
    is_sound &= found.is_converged | (problem.tol is None)
    return [nan_where(~is_sound, x) for x in results]


def _scalars(problem: Problem, *numbers: Any) -> list[jax.Array]:
    real = real_dtype(problem.start.dtype)
    types = real, np.promote_types(real, np.complex64)
    return jax.device_put([np.asarray(x, types[np.iscomplexobj(x)]) for x in numbers])
