"""Holding a program's results, element by element, to NumPy's in double precision."""

from collections.abc import Sequence
from contextlib import suppress

import jax.numpy as jnp
import numpy as np

from fuzz.call import Call
from tenferro_jax._scalar import is_half
from tenferro_jax.cuda._kernel.agreement import first_difference

_ROUNDINGS, _HALF_ROUNDINGS = 400, 6
_PERTURBATIONS = 3
_SHRINKING, _MOST_SHRINKINGS = 0.9, 30


def fault_in(call: Call, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> str | None:
    """What is wrong with `results`, if anything."""
    fault = _fault_against(_widened(call, inputs), call, inputs, results)
    if fault and any(x.dtype in ("float64", "complex128") for x in results):
        # A long sum of like terms rounds one way, in the reference too. LAPACK has no wider type.
        with suppress(TypeError):
            return _fault_against(_widened(call, inputs, np.longdouble), call, inputs, results)
    return fault


def _fault_against(
    wide: Sequence[np.ndarray],
    call: Call,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
) -> str | None:
    floats = [x.dtype for x in (*inputs, *results) if x.dtype.kind not in "biu"]
    eps = max(map(_epsilon, floats), default=0.0)
    for j, (actual, expected) in enumerate(zip(results, call.reference(*wide), strict=True)):
        expected = np.asarray(expected)
        if actual.shape != expected.shape:
            return f"result {j} has shape {actual.shape}, and should have {expected.shape}"
        if actual.dtype.kind in "biu":
            wrong = actual != expected.astype(np.int64).astype(actual.dtype)
        else:
            error, magnitude = np.abs(actual - expected), np.abs(expected)
            allowed = eps * (magnitude + magnitude.sum() / max(1, magnitude.size))
            if not (error <= _ROUNDINGS * allowed).all():
                allowed = allowed + _sensitivity(call, wide, j, expected, eps)
            wrong = ~(error <= _ROUNDINGS * allowed)
        if wrong.any():
            return first_difference(j, wrong, actual, expected)
    return None


def _widened(call: Call, inputs: Sequence[np.ndarray], real: type = np.float64) -> list[np.ndarray]:
    return [
        x if operand.is_index else x.astype(np.result_type(x, real))
        for x, operand in zip(inputs, call.operands, strict=True)
    ]


@np.errstate(all="ignore")
def without_overflow(call: Call, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The same inputs, unless the exact results exceed their dtypes; then smaller ones.

    Nested scans can raise an operand to a power of hundreds.
    """

    def exceeds(inputs: Sequence[np.ndarray], power: float) -> bool:
        exact = call.reference(*_widened(call, inputs))
        return any(
            y.is_inexact and not (np.abs(x) <= float(jnp.finfo(y.dtype).max) ** power).all()
            for x, y in zip(exact, call.results, strict=True)
        )

    if not exceeds(inputs, 1):
        return inputs
    for _ in range(_MOST_SHRINKINGS):
        inputs = [
            np.asarray(x * _SHRINKING, x.dtype) if y.is_inexact and not y.bounds else x
            for x, y in zip(inputs, call.operands, strict=True)
        ]
        if not exceeds(inputs, 0.5):  # which leaves room for the intermediates
            break
    return inputs


def _epsilon(dtype: np.dtype) -> float:
    """A half type's is scaled down, since only a few of the roundings are to that type."""
    return float(jnp.finfo(dtype).eps) * (_HALF_ROUNDINGS / _ROUNDINGS if is_half(dtype) else 1)


def _sensitivity(
    call: Call, inputs: Sequence[np.ndarray], j: int, expected: np.ndarray, eps: float
) -> np.ndarray:
    """How far rounding the inputs moves each element. Where a sum cancels, that is far."""
    rng, moved = np.random.default_rng(0), np.zeros(expected.shape)
    for _ in range(_PERTURBATIONS):
        # Bounded operands stay as they are, since a call may jump at a tie between them.
        perturbed = [
            x * (1 + 2 * eps * rng.standard_normal(x.shape)) if y.is_inexact and not y.bounds else x
            for x, y in zip(inputs, call.operands, strict=True)
        ]
        moved = np.maximum(moved, np.abs(call.reference(*perturbed)[j] - expected))
    return moved
