"""Chains of eager calls on a symmetric tensor, which a GPU launches straight on XLA's stream.

Jitted programs, donation and a second thread come between them, with no wait that would hide a
missing dependency.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from fuzz.call import FLOATS, Draw
from tenferro_jax import krylov, sparse
from tenferro_jax.sparse import BlockTensor, Leg

LONGEST_SECTOR = 100
_CALLS = 6
_ROUNDINGS = 1000

# What was called, the tensor that the chain goes on with, and pairs of found and expected values.
Checked = tuple[str, BlockTensor, list[tuple[Any, Any]]]


def _leg(draw: Draw, symmetry: str, longest: int) -> Leg:
    charges = range(3) if symmetry == "Z3" else range(-draw.integer(1, 2), draw.integer(1, 3))
    return Leg({q: draw.size(1, longest) for q in charges}, draw.chance(0.5), symmetry)


def _random(draw: Draw, structure: Any, dtype: Any) -> BlockTensor:
    real, imaginary = draw.rng.standard_normal((2, structure.size))
    values = real + 1j * imaginary if np.dtype(dtype).kind == "c" else real
    return BlockTensor(values.astype(dtype), structure)


def _legs(x: BlockTensor) -> tuple[Leg, ...]:
    return x.legs or ()


def _dense(x: BlockTensor) -> np.ndarray:
    return np.asarray(x.todense(), np.result_type(x.dtype, np.float64))


def _contract(draw: Draw, x: BlockTensor) -> Checked:
    label = draw.choice("ac")
    old = _legs(x)["abc".index(label)]
    structure = sparse.structure([_leg(draw, str(old.symmetry), draw.scale), old.conj()])
    y = _random(draw, structure, x.real.dtype if draw.chance(0.3) else x.dtype)
    spec = f"abc,z{label}->{'abc'.replace(label, 'z')[:: draw.choice([1, -1])]}"
    result = sparse.einsum(spec, x, y)
    return spec, result, [(_dense(result), np.einsum(spec, _dense(x), _dense(y), optimize=True))]


def _fuse(draw: Draw, x: BlockTensor) -> Checked:
    a, b, c = draw.shuffled(range(3))
    parted = sparse.unfuse(sparse.fuse(x, [(a, b), c]), 0)
    return f"fuse {a, b}", x.T, [(_dense(parted), _dense(x).transpose(a, b, c))]


def _combine(draw: Draw, x: BlockTensor) -> Checked:
    y = _random(draw, sparse.structure(_legs(x), x.charge), x.dtype)
    result, expected = y - x / 4, _dense(y) - _dense(x) / 4
    products = sparse.vdot(result, result), np.vdot(expected, expected)
    return "combine", result.conj(), [(_dense(result), expected), products]


def _split(draw: Draw, x: BlockTensor) -> Checked:
    method = draw.choice(["svd", "svd", "qr", "lq"])
    dense, options = _dense(x), dict[str, Any]()
    if method == "svd":
        options = {"max_rank": draw.size(1, x.shape[2]), "absorb": draw.choice(["left", "both"])}
    left, _, right, rank, _ = sparse.split("abc->akb,ck", x, method=method, **options)
    result = sparse.einsum("akb,ck->abc", left, right)
    # Near a tie the best approximation is ill-conditioned, but its error is not.
    values = np.linalg.svd(dense.reshape(-1, x.shape[2]), compute_uv=False)
    found = np.linalg.norm(_dense(result)), np.linalg.norm(_dense(result) - dense)
    expected = np.linalg.norm(values[: int(rank)]), np.linalg.norm(values[int(rank) :])
    return f"split {method} {options}", result, [(found, expected)]


def _diagonalise(draw: Draw, x: BlockTensor) -> Checked:
    square = sparse.einsum("abc,abd->cd", x, x.conj())
    noise = _random(draw, sparse.structure(_legs(square)), x.dtype)
    square = square + noise + noise.conj().T
    u, s, vh, *_ = sparse.split("cd->ck,kd", square, method="eigh")
    product = sparse.tensordot(sparse.scale(u, s, 1), vh, 1)
    return "split eigh", x, [(_dense(product), _dense(square))]


def _solve(draw: Draw, x: BlockTensor) -> Checked:
    """The map is often of low rank, and its values repeat for each value of the other legs."""
    square = sparse.einsum("abc,dbc->ad", x, x.conj())
    square /= float(square.norm()) or 1
    start, dense = _random(draw, x.structure, x.dtype), _dense(square)
    if not start.structure.size:
        return "no solve", x, []
    time = draw.choice([-1j, -7j, 2.0, 1e-3 + 1j])

    def solve(square: BlockTensor, start: BlockTensor) -> tuple[Any, ...]:
        matvec = partial(sparse.tensordot, -square, axes=1)
        return *krylov.eigsh(matvec, start)[:2], krylov.expm_multiply(matvec, start, time).vector

    is_jitted = draw.chance(0.15)
    value, vector, later = (jax.jit(solve) if is_jitted else solve)(square, start)
    pairs = [
        (value, -np.linalg.eigvalsh(dense)[-1]),
        (np.tensordot(-dense, _dense(vector), 1), np.asarray(value) * _dense(vector)),
        (_dense(later), np.tensordot(scipy.linalg.expm(-time * dense), _dense(start), 1)),
    ]
    return f"solve {time} {is_jitted=}", x, pairs


@partial(jax.jit, donate_argnums=0)
def _slowly_doubled(data: jax.Array, turns: int) -> jax.Array:
    """Its result is written long after the call has returned."""
    delay = jax.lax.fori_loop(
        0, 256, lambda _, y: jnp.sin(y) / 2, jnp.ones((), "float32"), unroll=8
    )
    return data * jnp.where(delay < turns, 2, 3).astype(data.dtype)


def _donate(draw: Draw, x: BlockTensor) -> Checked:
    """Eager calls read a buffer just before a program overwrites it, and just after."""
    dense, y, results = _dense(x), -x, []
    for turn in range(1, draw.integer(2, 4)):
        y = BlockTensor(y.data, y.structure) if draw.chance(0.5) else y
        data = y.data
        results.append((y.T, -(2 ** (turn - 1)) * dense.T))
        y = BlockTensor(_slowly_doubled(data, turn), y.structure)
        results.append((y + y, -(2 ** (turn + 1)) * dense))
        y = y / 2 * 2 if draw.chance(0.5) else y
    return "donate", x, [(_dense(found), expected) for found, expected in results]


def _jitted(draw: Draw, x: BlockTensor) -> Checked:
    result = -jax.jit(lambda y: 2 * y.T)(x / 2)
    return "jitted transpose", result, [(_dense(result), -_dense(x).T)]


_STEPS: tuple[Callable[[Draw, BlockTensor], Checked], ...] = (
    *[_contract, _split] * 2,
    *(_fuse, _combine, _diagonalise, _solve, _donate, _jitted),
)


def check_chain(number: int, longest: int = LONGEST_SECTOR) -> tuple[str, str | None]:
    """The calls that a number decides, and what is wrong with the last, if anything."""
    draws = [Draw(number + (thread << 61), longest) for thread in range(1 + (number % 3 == 0))]
    with ThreadPoolExecutor(len(draws)) as pool:
        texts, faults = zip(*pool.map(_check, draws), strict=True)
    return "\nand on another thread: ".join(texts), next(filter(None, faults), None)


def _check(draw: Draw) -> tuple[str, str | None]:
    with jax.enable_x64(True):  # a new thread lacks the caller's settings
        return _checked_calls(draw)


def _checked_calls(draw: Draw) -> tuple[str, str | None]:
    symmetry, dtype = draw.choice(["U1", "Z3"]), draw.choice(FLOATS)
    legs = [_leg(draw, symmetry, side) for side in (draw.scale, 3, draw.scale)]
    x = _random(draw, sparse.structure(legs, draw.integer(0, 1)), dtype)
    texts, tolerance = [repr(x)], _ROUNDINGS * np.finfo(dtype).eps
    for _ in range(_CALLS):
        text, x, pairs = draw.choice(_STEPS)(draw, x)
        texts.append(text)
        for found, expected in pairs:
            error, size = (
                np.abs(y).max(initial=0) for y in (np.subtract(found, expected), expected)
            )
            if not error <= tolerance * size:
                return "; ".join(texts), f"an error of {error:.3g} in values up to {size:.3g}"
    return "; ".join(texts), None
