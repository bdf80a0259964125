"""`split`: a tensor as the product of two, through a bond that may be truncated."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf, isfinite
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import flag, numeric, whole_number
from tenferro_jax._ops.core.primitive import whole
from tenferro_jax._ops.linalg.conventions import standard_promotion
from tenferro_jax._ops.linalg.factoring import factor
from tenferro_jax._ops.linalg.functions import parse_broadening
from tenferro_jax._ops.linalg.matricization import Matricization, parse_split
from tenferro_jax._ops.linalg.powers import NO_POWERS, Powers, powers_of
from tenferro_jax._ops.linalg.truncation import CUTOFF_MODES, Options, Tolerances
from tenferro_jax._runtime.nested_slices import INLINE

_METHODS = "svd", "eigh", "qr", "lq"
_ABSORBED = {"left": (1, 0), "right": (0, 1), "both": (0.5, 0.5)}


class Split(NamedTuple):
    """What `split` returns. Batch axes lead in `s`, `rank` and `discarded`, in the order of x."""

    left: jax.Array
    s: Any  # an array, or None from "qr" and "lq"
    right: jax.Array
    rank: jax.Array  # how many values were kept; beyond it `s` and both factors are zero
    discarded: jax.Array  # the dropped share of the sum of `s**2`


def split(
    subscripts: str,
    x: ArrayLike,
    *,
    method: str = "svd",
    max_rank: int | None = None,
    cutoff: ArrayLike = 0.0,
    cutoff_mode: str = "rsum2",
    multiplet_tol: ArrayLike = 0.0,
    absorb: str | tuple[float, float] | None = None,
    normalize: bool = False,
    guess: Split | ArrayLike | None = None,
    broadening: float | None = None,
) -> Split:
    """Splits `x` into two tensors that share a new bond: `left, s, right, rank, discarded`.

    Shapes are static, so it works under `jit`. A huge matrix, or one of which little is kept, may
    go to cuSOLVER or to an iteration, and then the op waits on the host.

    Args:
        subscripts: such as `"astb->ask,ktb"`. The label that `x` lacks is the new bond. A label in
            `x` and in both results is a batch.
        method: "svd", "eigh", "qr" or "lq". With "eigh" the two sides' axes pair up in the order
            written, the largest magnitudes come first and `s` keeps its signs. The last two do
            not truncate, and their `s` is None.
        max_rank: the bond's extent, unless the smaller side is less.
        cutoff: may be traced. 0 keeps every value.
        cutoff_mode: drops the values up to `cutoff` ("abs") or up to `cutoff` times the largest
            ("rel"); or as many as have squares that sum to `cutoff` at most ("sum2"), or to that
            share of all the squares ("rsum2").
        multiplet_tol: neighbours closer than this times the larger are kept or dropped together,
            except that one value is always kept.
        absorb: `(p, q)` gives `left = u * s**p` and `right = s**q * vh`. "left", "right" and
            "both" are (1, 0), (0, 1) and (1/2, 1/2). At a tie, a loss of these two factors has an
            exact gradient, and one that also reads `s` gets NaN.
        normalize: scales the kept values to norm 1.
        guess: an earlier result for a tensor of this shape, or just its `left`, for which zeros
            mean no guess. It changes only the time taken.
        broadening: makes derivatives approximate and always finite, as in `linalg.svd`. The matrix
            is then decomposed whole.
    """
    op = "split"
    x = numeric(op, "x", x, "fc")
    layout = parse_split(op, subscripts, x.shape)
    side = layout.shorter_side
    bond = side if max_rank is None else min(side, whole_number(f"{op}: max_rank", max_rank, 1))
    options, tolerances = parse_options(
        op,
        layout,
        bond,
        side,
        method,
        cutoff,
        cutoff_mode,
        multiplet_tol,
        absorb,
        normalize,
        broadening,
    )
    start = _guessed_left(op, guess, layout.shape(layout.left, bond), x.dtype)
    return _split(layout, options, whole(x), tolerances, start)


def parse_options(
    op: str,
    layout: Matricization,
    bond: int,
    side: int,
    method: Any,
    cutoff: Any,
    cutoff_mode: Any,
    multiplet_tol: Any,
    absorb: Any,
    normalize: Any,
    broadening: Any,
) -> tuple[Options, Tolerances]:
    """For a split that keeps `bond` of `side` values at most."""
    tolerances = Tolerances(
        _tolerance(op, "cutoff", cutoff, inf), _tolerance(op, "multiplet_tol", multiplet_tol, 1)
    )
    options = Options(
        _one_of(op, "method", method, _METHODS),
        bond,
        bond < side or not isinstance(tolerances.cutoff, float) or tolerances.cutoff > 0,
        _one_of(op, "cutoff_mode", cutoff_mode, CUTOFF_MODES),
        _powers(op, absorb),
        flag(op, "normalize", normalize),
        parse_broadening(op, broadening),
    )
    _check_method(op, options, layout, side, absorb)
    return options, tolerances


def _one_of(op: str, name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{op}: {name} must be one of {', '.join(map(repr, choices))}; got {value!r}"
        )
    return value


def _tolerance(op: str, name: str, value: Any, limit: float) -> Any:
    """A float, unless it is traced."""
    is_array = (
        hasattr(value, "dtype") and value.shape == () and jnp.dtype(value.dtype).kind in "fiu"
    )
    if isinstance(value, bool) or not (is_array or isinstance(value, Real)):
        advice = ". To give each matrix its own, use jax.vmap." * bool(getattr(value, "ndim", 0))
        raise TypeError(f"{op}: {name} must be a real number, got {value!r}" + advice)
    if isinstance(value, jax.core.Tracer):
        return lax.stop_gradient(value)
    if not 0 <= float(value) < limit:
        raise ValueError(f"{op}: {name} must be at least 0 and less than {limit}, got {value}")
    return float(value)


def _powers(op: str, absorb: Any) -> Powers:
    if absorb is None:
        return NO_POWERS
    pair = _ABSORBED.get(absorb) if isinstance(absorb, str) else absorb
    if isinstance(pair, tuple | list) and len(pair) == 2:
        with suppress(TypeError):
            if all(map(isfinite, pair)):
                return powers_of(*map(float, pair))
    raise ValueError(
        f"{op}: absorb must be None, 'left', 'right', 'both' or a pair of static powers such as "
        f"(1, 0); got {absorb!r}"
    )


def _check_method(op: str, options: Options, layout: Matricization, side: int, absorb: Any) -> None:
    rows, columns = layout.shape(layout.rows), layout.shape(layout.columns)
    if options.method == "eigh" and rows != columns:
        raise ValueError(
            f"{op}: with method 'eigh' the two sides' axes must pair up in the order written, "
            f"got the extents {rows} and {columns}"
        )
    if triangle := {"qr": "right", "lq": "left"}.get(options.method):
        if options.may_truncate:
            raise ValueError(
                f"{op}: method {options.method!r} does not truncate, but cutoff is positive or "
                f"traced, or max_rank is under the smaller side, {side}. "
                "Use method 'svd'."
            )
        if options.broadening is not None:
            raise ValueError(
                f"{op}: method {options.method!r} has no gaps to broaden. Use method 'svd'."
            )
        if absorb is not None and options.powers != _powers(op, triangle):
            raise ValueError(
                f"{op}: method {options.method!r} leaves the values in the {triangle} factor, so "
                f"absorb must be None or {triangle!r}; got {absorb!r}"
            )


def _guessed_left(op: str, guess: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array | None:
    if guess is None:
        return None
    if type(guess) in (tuple, list):
        raise TypeError(f"{op}: guess must be an earlier Split, or its left; got a plain sequence")
    left = numeric(op, "guess", guess.left if isinstance(guess, Split) else guess, "fc")
    if left.shape != shape:
        raise ValueError(
            f"{op}: guess must have this call's shape of left, {shape}; got {left.shape}. "
            "Pass guess=None when the shape or max_rank changes."
        )
    return whole(lax.stop_gradient(left if dtype.kind == "c" else left.real).astype(dtype))


@partial(jax.jit, static_argnums=(0, 1), inline=INLINE)
@standard_promotion()
def _split(
    layout: Matricization,
    options: Options,
    x: jax.Array,
    tolerances: Tolerances,
    guess: jax.Array | None,
) -> Split:
    start = guess if guess is None else layout.left_matrices(guess)
    found = factor([layout.matrices(x)], [options.bond], options, tolerances, start)
    left, right = layout.tensors(found.lefts[0], found.rights[0])
    return Split(left, found.values and found.values[0], right, found.rank, found.discarded)
