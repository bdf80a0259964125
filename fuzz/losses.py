"""Losses through a decomposition of a hard matrix. A derivative must be right, or else NaN.

Each loss is written once, and runs on our ops or on `precise`. Some may not be NaN either.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

import tenferro_jax as tj
from fuzz import precise
from fuzz.call import FLOATS, Draw
from fuzz.hard import PATTERNS, hard_matrix, noise

_TOLERANCES = {32: 4e-3, 64: 3e-7}  # by the bits of a real number
_CONDITION_FACTOR = 30  # times what rounding the matrix does to the exact derivative
_MODES = "grad", "grad", "grad", "jvp", "jvp", "jvp of grad", "grad of grad", "jvp of jvp"
_SPECTRAL = "values", "top vector", "one vector", "projector", "product", "function", "discarded"


def _adjoint(x: Any) -> Any:
    return x.conj().T


def _bump(s: Any) -> Any:
    """It is smooth at a zero singular value."""
    return s / (3 + s * s)


@dataclass(frozen=True)
class Loss:
    op: str  # "svd", "eigh" or "qr", "split by" one of the first two, or a matrix function
    reads: str
    keep: int
    cutoff: float = 0
    absorb: tuple[float, float] | None = None
    normalize: bool = False

    @property
    def kind(self) -> str:
        return {"hermitian_function": "eigh", "polar": "svd"}.get(self.op, self.op.split()[-1])

    def ours(self, a: jax.Array) -> Any:
        if self.op == "hermitian_function":
            return tj.linalg.hermitian_function(a, _bump)
        if self.op == "polar":
            return tj.linalg.polar(a)[self.reads == "p"]
        if self.op == "qr":
            return self._of_qr(*tj.linalg.qr(a))
        if self.op == "svd":
            return self._of_factors(*tj.linalg.svd(a))
        if self.op == "eigh":
            w, v = tj.linalg.eigh(a)
            order = jax.numpy.argsort(-abs(w))
            return self._of_factors(v[:, order], w[order], _adjoint(v[:, order]))
        result = tj.split(
            "ij->ik,kj",
            a,
            method=self.kind,
            max_rank=self.keep,
            cutoff=self.cutoff,
            cutoff_mode="rel",
            absorb=self.absorb,
            normalize=self.normalize,
        )
        return result.discarded if self.reads == "discarded" else self._of_factors(*result[:3])

    def exact(self, a: np.ndarray) -> Any:
        if self.op == "qr":
            return self._of_qr(*precise.qr(a))
        u, s, vh = precise.spectral(self.kind, a)
        if self.op == "hermitian_function":
            return (u * _bump(s)) @ vh
        if self.op == "polar":
            return (_adjoint(vh) * s) @ vh if self.reads == "p" else u @ vh
        if self.op == self.kind:
            return self._of_factors(u, s, vh)
        is_kept = (np.arange(len(s)) < self.keep) & (abs(s) >= self.cutoff * abs(s[0]))
        if self.reads == "discarded":
            return sum(s[~is_kept] ** 2) / sum(s**2)
        u, s, vh = u * is_kept, s * is_kept, vh * is_kept[:, None]
        s = s / sum(s**2) ** 0.5 if self.normalize else s
        p, q = self.absorb or (0, 0)
        signs = np.where(s < 0, -1, 1)
        left, right = u * abs(s) ** p * signs ** bool(p), abs(s) ** q * signs ** (q > 0 == p)
        return self._of_factors(left, s, right[:, None] * vh)

    def _of_qr(self, q: Any, r: Any) -> Any:
        return {"q": q, "r": r, "product": q @ r, "top vector": q[:, :1]}[self.reads]

    def _of_factors(self, left: Any, s: Any, right: Any) -> Any:
        left, s, right = left[:, : self.keep], s[: self.keep], right[: self.keep]
        if self.reads == "values":
            return (s * _bump(s)).sum()
        if self.reads == "product":
            return left @ right if self.absorb else (left * s) @ right
        if self.reads == "function":
            return (left * (1 + s * _bump(s) if self.absorb else _bump(s))) @ right
        chosen = {"top vector": left[:, :1], "one vector": left[:, -1:], "projector": left}
        return chosen[self.reads] @ _adjoint(chosen[self.reads])


def _draw_loss(draw: Draw, pattern: str, mode: str, side: int) -> Loss:
    op = draw.choice(["svd", "eigh", "qr", *["split by svd", "split by eigh"] * 2, "function"])
    if op == "qr":
        # Exact tangents of graded factors can be so large that the loss's own product cancels.
        products = ["product"] * ((mode, pattern) != ("jvp", "graded columns"))
        return Loss(op, draw.choice(["q", "r", "top vector", *products]), side)
    if op == "function":
        name, reads = draw.choice([("hermitian_function", ""), ("polar", "u"), ("polar", "p")])
        return Loss(name, reads, side)
    keep = draw.choice([side, draw.integer(1, side)])
    if op in ("svd", "eigh"):
        return Loss(op, draw.choice(_SPECTRAL[:-1]), keep)
    cutoff = draw.choice([0, 1e-3]) if pattern == "zeros" else 0
    absorb = draw.choice([None, (1, 0), (0, 1), (0, 1), (0.5, 0.5)])
    reads = draw.choice([*_SPECTRAL, "product"])
    return Loss(op, reads, keep, cutoff, absorb, normalize=draw.chance(0.2))


def _must_be_finite(loss: Loss, pattern: str, start: int, mode: str) -> bool:
    """The ties or zeros follow the value `start`."""
    if pattern == "apart":
        return True
    if loss.op == "qr":
        return " of " not in mode and (pattern, loss.reads) == ("graded columns", "top vector")
    is_whole_multiplet = pattern == "tied" and loss.keep != start + 1
    if " of " in mode or not (is_whole_multiplet or (pattern == "zeros" and loss.cutoff)):
        return False
    if loss.reads == "values":
        return mode == "grad" or not loss.absorb
    if loss.reads == "top vector":
        return start > 0
    if loss.reads == "projector":
        return mode == "grad" or bool(loss.absorb)
    return bool(loss.absorb) if loss.reads == "product" else loss.reads in ("", "u", "p")


def _differentiated(f: Callable[..., Any], mode: str, direction: np.ndarray) -> Callable[..., Any]:
    if mode == "jvp":
        return lambda a: jax.jvp(f, [a], [direction])[1]
    return lambda a: (jax.grad(f)(a) * direction).sum().real


def check_loss(number: int, run: Callable[..., Any]) -> tuple[str, str | None]:
    """The loss that a number decides, and what is wrong with its derivative, if anything.

    `run(fn, a)` evaluates a function of JAX arrays.
    """
    draw = Draw(number, scale=0)
    dtype, pattern, mode = draw.choice(FLOATS), draw.choice(PATTERNS), draw.choice(_MODES)
    side = draw.integer(2, 5)
    loss, start = _draw_loss(draw, pattern, mode, side), draw.integer(0, side - 2)
    longer = side + (loss.kind != "eigh") * draw.choice([0, 0, 1, 3])
    shape = (longer, side) if draw.chance(0.6) else (side, longer)
    is_diagonal = draw.chance(0.4)
    a = hard_matrix(draw, shape, dtype, pattern, loss.kind == "eigh", is_diagonal, start)
    text = f"{mode} of {loss}\nat a {'diagonal ' * is_diagonal}{dtype} {list(shape)}, {pattern}"

    weights = noise(draw, jax.eval_shape(loss.ours, a).shape, dtype)
    modes = mode.split(" of ")
    directions = [noise(draw, shape, dtype) for _ in modes]

    def scalar(of: Callable[..., Any], weights: np.ndarray, a: Any) -> Any:
        overlap = np.sum(weights * of(a)).real
        return overlap + overlap**2 / 4

    ours: Callable[..., Any] = partial(scalar, loss.ours, weights)
    for own, direction in zip(modes[::-1], directions, strict=True):
        ours = _differentiated(ours, own, direction)
    with jax.default_matmul_precision("highest"):
        found = float(run(ours, a))
    if not np.isfinite(found):
        is_wrong = _must_be_finite(loss, pattern, start, mode)
        return text, f"it is {found}, and should be finite" if is_wrong else None

    def expected(a: np.ndarray) -> float:
        return precise.derivative(
            partial(scalar, loss.exact, precise.exactly(weights)), a, directions
        )

    exact = expected(precise.exactly(a))
    allowed = _TOLERANCES[np.finfo(dtype).bits] * (abs(exact) + np.linalg.norm(weights) ** 2)
    # A QR's rounding is relative to each column.
    rounding = np.finfo(dtype).eps * abs(a).max(0 if loss.op == "qr" else None)
    for _ in range(3):
        if not abs(found - exact) > allowed:  # so also where the loss has no derivative
            return text, None
        moved = precise.exactly(a) + precise.exactly(rounding * noise(draw, shape, dtype))
        allowed += _CONDITION_FACTOR * abs(expected(moved) - exact)
    return text, f"it is {found}, and should be {exact}" if abs(found - exact) > allowed else None
