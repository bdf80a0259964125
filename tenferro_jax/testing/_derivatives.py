"""A function's derivatives against its reference's, or against differences of the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax.cuda._kernel.agreement import Tolerance, is_inexact

Flat = Callable[..., Sequence[Any]]

_SEED = 0x7E4F_E220  # not one that a test would draw its operands from
_STEP, _DIFFERENCES_RTOL = 1e-6, 1e-6


class Derivatives:
    """Of the inexact results by the inexact operands, in directions that are drawn from a seed."""

    def __init__(self, xs: Sequence[np.ndarray], results: Sequence[Any]) -> None:
        self._xs, self._rng = xs, np.random.default_rng(_SEED)
        self._moving = [i for i, x in enumerate(xs) if is_inexact(x)]
        self._moved = [j for j, y in enumerate(results) if is_inexact(y)]
        self.exist = bool(self._moving and self._moved)
        self.points = [xs[i] for i in self._moving]
        self.directions = {
            "jvp": list(map(self._drawn, self.points)),
            "grad": [self._drawn(results[j]) for j in self._moved],
        }

    def _drawn(self, like: Any) -> np.ndarray:
        real, imaginary = self._rng.normal(size=(2, *like.shape))
        return np.asarray(real + 1j * imaginary if like.dtype.kind == "c" else real, like.dtype)

    def _restricted(self, fn: Flat, xs: Sequence[Any]) -> Flat:
        def of_floats(*floats: Any) -> list[Any]:
            given = dict(zip(self._moving, floats, strict=True))
            ys = fn(*(given.get(i, x) for i, x in enumerate(xs)))
            return [ys[j] for j in self._moved]

        return of_floats

    def of(self, fn: Flat, kind: str) -> Flat:
        """A function of the operands and then the `directions` of this kind."""

        def derivative(*arrays: Any) -> Sequence[Any]:
            xs, directions = arrays[: len(self._xs)], list(arrays[len(self._xs) :])
            restricted, points = self._restricted(fn, xs), [xs[i] for i in self._moving]
            if kind == "jvp":
                return jax.jvp(restricted, points, directions)[1]
            return jax.vjp(restricted, *points)[1](directions)

        return derivative

    def _difference(self, reference: Flat, k: int) -> list[np.ndarray]:
        """Along the tangent of point `k`, in double precision."""
        points = [_widened(x) for x in self.points]
        step = _STEP * (float(np.abs(points[k]).sum()) / max(1, points[k].size) or 1)
        move, restricted = (
            step * _widened(self.directions["jvp"][k]),
            self._restricted(reference, self._xs),
        )
        with jax.enable_x64(True):
            after, before = (
                map(_widened, restricted(*points[:k], points[k] + x, *points[k + 1 :]))
                for x in (move, -move)
            )
            return [(a - b) / (2 * step) for a, b in zip(after, before, strict=True)]

    def fault_by_differences(
        self, reference: Flat, kind: str, tolerance: Tolerance, rtol: float, actual: Sequence[Any]
    ) -> str | None:
        rtol = max(rtol, _DIFFERENCES_RTOL)
        differences = [self._difference(reference, k) for k in range(len(self.points))]
        if kind == "jvp":
            return tolerance.fault(actual, list(map(sum, zip(*differences, strict=True))), rtol)
        rtol = rtol if tolerance.rtol is None else tolerance.rtol
        for i, pulled, tangent, moves in zip(
            self._moving, actual, self.directions["jvp"], differences, strict=True
        ):
            own = (_widened(pulled) * _widened(tangent)).real.ravel()
            pairs = zip(self.directions["grad"], moves, strict=True)
            terms = np.concatenate([(_widened(c) * move).real.ravel() for c, move in pairs])
            size = np.linalg.norm(terms) + np.linalg.norm(own)
            allowed = rtol * size + (tolerance.atol or 0) * own.size**0.5
            if not abs(own.sum() - terms.sum()) <= allowed < np.inf:
                return (
                    f"in a drawn direction the gradient for operand {i} is {own.sum():.8g}, and "
                    f"the reference's difference is {terms.sum():.8g}"
                )
        return None


def _widened(x: Any) -> np.ndarray:
    return np.asarray(x).astype(complex if jnp.iscomplexobj(x) else float)
