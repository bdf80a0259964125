"""Programs in jax.numpy on hard matrices, whose results `accelerate` must leave as they are.

The tolerance is what rounding each entry of the input does to JAX's own result. That keeps zeros
and grading, so it is tight wherever JAX is accurate.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import autoray
import jax
import jax.numpy as jnp
import numpy as np

import tenferro_jax as tj
from fuzz.call import FLOATS, Draw
from fuzz.hard import PATTERNS, hard_matrix, noise

LONGEST_SIDE = 600
_PERTURBATIONS = 4
_NOISY = 0.01  # the share of a result that rounding decides
_SPREADS, _ROUNDINGS = 30, 400  # of JAX's own scatter, and of the result's last digit
_TRANSFORMS = "", "", "grad inside", "grad outside", "jvp outside", "vmap outside"


class Program(NamedTuple):
    run: Callable[..., jax.Array]  # (a module like jnp.linalg, the matrix)
    patterns: tuple[str, ...] = PATTERNS
    is_hermitian: bool = False
    is_smooth: bool = True
    is_tall: bool = False


class _ThroughAutoray:
    def __getattr__(self, name: str) -> Any:
        if name in ("svd", "qr", "eigh"):
            return partial(autoray.do, f"linalg.{name}")
        return getattr(jnp.linalg, name)


def _truncation(linalg: Any, a: jax.Array) -> jax.Array:
    u, s, vh = linalg.svd(a, full_matrices=False)
    keep = -(-len(s) // (2 if len(s) < 100 else 40))
    return (u[:, :keep] * s[:keep]) @ vh[:keep]


def _rebuilt(linalg: Any, a: jax.Array) -> jax.Array:
    u, s, vh = linalg.svd(a, full_matrices=False)
    return (u * (s + s**2)) @ vh


def _full_beside_thin(linalg: Any, a: jax.Array) -> jax.Array:
    u, (_, s, vh) = linalg.svd(a, full_matrices=True)[0], linalg.svd(a, full_matrices=False)
    return jnp.vstack([(u[:, : len(s)] * s) @ vh, (u.conj().T @ a)[len(s) :]])


def _complete_beside_reduced(linalg: Any, a: jax.Array) -> jax.Array:
    q, r = linalg.qr(a, mode="complete")[0], linalg.qr(a)[1]
    return q[:, : len(r)] @ r


def _fit(linalg: Any, a: jax.Array) -> jax.Array:
    q, _ = linalg.qr(a)
    return q @ (q.conj().T @ jnp.linspace(0, 1, len(a), dtype=a.dtype)[:, None] ** 3)


def _exponential(linalg: Any, a: jax.Array) -> jax.Array:
    w, v = linalg.eigh(a)
    return (v * jnp.exp(w)) @ v.conj().T


_FULL_RANK = "apart", "tied", "graded columns"
_PROGRAMS = {
    "singular values": Program(lambda linalg, a: linalg.svd(a, full_matrices=False)[1]),
    "eigenvalues": Program(lambda linalg, a: linalg.eigh(a)[0], is_hermitian=True),
    "truncation": Program(_truncation, ("apart", "nearly tied", "graded", "graded columns")),
    "product": Program(_rebuilt),
    "full beside thin": Program(_full_beside_thin, is_smooth=False),
    "complete beside reduced": Program(_complete_beside_reduced, is_smooth=False, is_tall=True),
    "complete q": Program(
        lambda linalg, a: linalg.qr(a, mode="complete")[0], _FULL_RANK, False, False, True
    ),
    "r": Program(lambda linalg, a: linalg.qr(a)[1], _FULL_RANK),
    "fit": Program(_fit, _FULL_RANK, is_tall=True),
    "pinv": Program(lambda linalg, a: linalg.pinv(a), ("apart", "tied", "nearly tied")),
    "exponential": Program(_exponential, is_hermitian=True),
}


def _gates(draw: Draw, dtype: str) -> tuple[str, Program, np.ndarray]:
    """Gates whose product is out of range, on a state that stays within it."""
    count, decades = draw.integer(3, 8), draw.choice([-1, 1]) * 0.7 * np.log10(np.finfo(dtype).max)
    state = noise(draw, (2, 2, 1 << 14), dtype) * 10 ** float(decades)
    gates = noise(draw, (count, 2, 2), dtype) * 10 ** float(-2 * decades / count)
    axes = [draw.integer(0, 1) for _ in gates]

    def run(_: Any, gates: jax.Array) -> jax.Array:
        moved = jnp.asarray(state)
        for gate, axis in zip(gates, axes, strict=True):
            moved = jnp.moveaxis(jnp.tensordot(gate, moved, (1, axis)), 0, axis)
        return moved * 10 ** float(decades)  # so that the cotangents stay in range too

    return f"{count} gates on a state of 1e{decades:.0f}", Program(run), gates


def _decomposition(draw: Draw, dtype: str) -> tuple[str, Program, np.ndarray]:
    name, program = draw.choice(list(_PROGRAMS.items()))
    pattern, is_diagonal = draw.choice(program.patterns), draw.chance(0.4)
    side = draw.size(2, draw.scale if draw.chance(0.25) else min(draw.scale, 24))
    longer = side if program.is_hermitian or draw.chance(0.4) else draw.size(side, 2 * side)
    shape = (longer, side) if program.is_tall or draw.chance(0.5) else (side, longer)
    a = hard_matrix(draw, shape, dtype, pattern, program.is_hermitian, is_diagonal)
    return f"{name} of a {'diagonal ' * is_diagonal}{list(shape)}, {pattern}", program, a


def check_program(
    number: int, run: Callable[..., Any], longest: int = LONGEST_SIDE
) -> tuple[str, str | None]:
    """The program that a number decides, and how it changes, if it does.

    `run(fn, a)` evaluates the accelerated function.
    """
    draw = Draw(number, longest)
    dtype, has_gates = draw.choice(FLOATS), draw.chance(0.06)
    text, program, a = (_gates if has_gates else _decomposition)(draw, dtype)
    transform = draw.choice(_TRANSFORMS) if program.is_smooth else ""
    by_autoray = not has_gates and draw.chance(0.25)
    text = f"{text}\nin {dtype}, by {'autoray_backend' if by_autoray else 'accelerate'} {transform}"

    f = partial(program.run, _ThroughAutoray() if by_autoray else jnp.linalg)
    weights, direction = noise(draw, jax.eval_shape(f, a).shape, dtype), noise(draw, a.shape, dtype)

    def transformed(wrap: Callable[..., Any], a: jax.Array) -> jax.Array:
        def loss(a: jax.Array) -> jax.Array:
            return (weights * f(a)).real.sum()

        return {
            "": lambda: wrap(f)(a),
            "grad inside": lambda: wrap(jax.grad(loss))(a),
            "grad outside": lambda: jax.grad(wrap(loss))(a),
            "jvp outside": lambda: jax.jvp(wrap(f), [a], [direction * abs(a).max()])[1],
            "vmap outside": lambda: jax.vmap(wrap(f))(jnp.stack([a, a / 2]))[0],
        }[transform]()

    def unchanged(fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    with jax.default_matmul_precision("highest"):
        with tj.autoray_backend() if by_autoray else nullcontext():
            wrap = unchanged if by_autoray else partial(tj.accelerate, min_bytes=0)
            found = np.asarray(run(partial(transformed, wrap), a))
        plain, eps = jax.jit(partial(transformed, unchanged)), np.finfo(dtype).eps
        expected = np.asarray(plain(a))
        parts = np.ascontiguousarray(a).view(a.real.dtype)  # so that phases move too
        nearby = [
            (parts * (1 + 2 * eps * noise(draw, parts.shape, parts.dtype.name))).view(a.dtype)
            for _ in range(_PERTURBATIONS)
        ]
        spread = np.max([abs(np.asarray(plain(x)) - expected) for x in nearby], 0)
    return text, _difference(
        found, expected, spread, eps, are_values=not transform.startswith("jvp")
    )


def _difference(
    found: np.ndarray, expected: np.ndarray, spread: np.ndarray, eps: Any, are_values: bool
) -> str | None:
    if not np.isfinite(spread).all():  # JAX's own is NaN here, or a rounding away
        return None
    if np.isnan(found).any() and spread.max() > _NOISY * abs(expected).max():
        return None  # its rule divides by a gap that is only rounding, and ours happens to be zero
    # Each value is held to its own size, and to the scatter of smaller ones. A tangent is a sum.
    if found.ndim == 1 and are_values:
        order = np.argsort(abs(expected))
        spread[order] = np.maximum.accumulate(spread[order])
        spread = np.maximum(spread, np.median(spread) * (spread > 4 * eps * abs(expected)))
        allowed = _SPREADS * spread + _ROUNDINGS * eps * abs(expected)
    else:
        allowed = _SPREADS * spread.max() + _ROUNDINGS * eps * abs(expected).max()
    if not (wrong := ~(abs(found - expected) <= allowed)).any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return f"at {first} it is {found[first]}, and JAX gives {expected[first]}"
