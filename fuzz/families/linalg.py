"""SVD, QR, eigh and split. Rounding can flip a vector's sign, so products are compared."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
from autograd.tracer import getval

import tenferro_jax as tj
from fuzz import spectral
from fuzz.call import Call, Draw, Operand, Shape
from fuzz.spectral import adjoint, weights

_times = partial(jnp.matmul, precision="highest")
# Among more values than this, two would too often be so close that rounding decides their order,
# or which side of a cut they are on.
_MOST_CLOSE_VALUES = 64


def _sides(draw: Draw, kind: str, most: float) -> tuple[int, int]:
    short = draw.size(4, most)
    long = short if kind == "eigh" or draw.chance(0.4) else draw.size(short, 4 * short)
    if draw.chance(0.5):  # XLA folds only slices of a multiple of 256 bytes
        short, long = (-(-side // 8) * 8 for side in (short, long))
    return (short, long) if draw.chance(0.5) else (long, short)


def _for_each(function: Callable[[Any], Sequence[Any]], a: Any) -> tuple[Any, ...]:
    """Maps a function of one matrix over the leading axes."""
    if a.ndim == 2:
        return tuple(function(a))
    results = (_for_each(function, a[i]) for i in range(a.shape[0]))
    return tuple(map(anp.stack, zip(*results, strict=True)))


def _as_svd(kind: str, factors: Sequence[Any]) -> Sequence[Any]:
    return factors if kind == "svd" else (factors[1], factors[0], factors[1].mT.conj())


def _weighted(kind: str, factors: Sequence[Any]) -> Sequence[Any]:
    """What a generic matrix determines."""
    if kind == "qr":
        return factors
    u, s, vh = _as_svd(kind, factors)
    return _times(u * weights(s.shape[-1], s.dtype), vh), s


def _expected_weighted(kind: str, a: Any) -> Sequence[Any]:
    if kind == "qr":
        return spectral.qr(a)
    s = spectral.values(a, kind)
    order = np.argsort(getval(s)) if kind == "eigh" else np.arange(len(s))
    return spectral.with_values(a, weights(len(s))[np.argsort(order)], kind), s[order]


def _identities(kind: str, factors: Sequence[Any]) -> Sequence[Any]:
    """What any matrix determines. Each is offset by its scale, to which errors are relative."""
    if kind == "qr":
        u, r = factors
        scale = jnp.linalg.norm(r, axis=-2, keepdims=True).max(-1, keepdims=True)
        return _times(u, jnp.triu(r)) + scale, _times(u.mT.conj(), u) + 1
    u, s, vh = _as_svd(kind, factors)
    scale = jnp.abs(s).max(-1, keepdims=True)
    product = _times(u * s[..., None, :], vh) + scale[..., None]
    return product, _times(u.mT.conj(), u) + _times(vh, vh.mT.conj()) + 2, s + 2 * scale


def _expected_identities(kind: str, a: np.ndarray) -> Sequence[Any]:
    identity = np.eye(min(a.shape))
    if kind == "qr":
        return a + np.linalg.norm(a, axis=0).max(), identity + 1
    a = (a + adjoint(a)) / 2 if kind == "eigh" else a
    s = np.linalg.eigvalsh(a) if kind == "eigh" else np.linalg.svd(a, compute_uv=False)
    return a + np.abs(s).max(), 2 * identity + 2, s + 2 * np.abs(s).max()


def _whole(draw: Draw, name: str, kind: str, shapes: Sequence[Shape], dtype: str) -> Call:
    is_generic, function = draw.chance(0.6), getattr(tj.linalg, name)
    found, expected = (
        (_weighted, _expected_weighted) if is_generic else (_identities, _expected_identities)
    )

    def run(*blocks: Any) -> tuple[Any, ...]:
        factors = [function(*blocks)] if name == kind else function(blocks)
        return tuple(y for x in factors for y in found(kind, x))

    return Call(
        f"linalg.{name} {found.__name__.strip('_')}",
        tuple(Operand(shape, dtype, is_generic=is_generic) for shape in shapes),
        run,
        lambda *blocks: tuple(y for a in blocks for y in _for_each(partial(expected, kind), a)),
        differentiable=is_generic,
    )


def stack(draw: Draw, dtype: str) -> Call:
    kind, batch = draw.choice(["svd", "qr", "eigh"]), draw.choice([(), (), (2,), (5,), (2, 3)])
    sides = _sides(draw, kind, (draw.scale / prod(batch)) ** 0.42)
    return _whole(draw, kind, kind, [batch + sides], dtype)


def lists(draw: Draw, dtype: str) -> Call:
    kind = draw.choice(["svd", "qr", "eigh"])
    shapes = [_sides(draw, kind, draw.scale**0.37) for _ in range(draw.size(1, 5))]
    return _whole(draw, f"grouped_{kind}", kind, shapes, dtype)


def _expected_function(name: str, a: Any) -> Sequence[Any]:
    kind = "svd" if name in ("svdvals", "polar") else "eigh"
    s = spectral.values(a, kind)
    if name == "polar":
        u = spectral.with_values(a, np.ones(len(s)), kind)
        return u, anp.dot(adjoint(u), a)
    if name == "hermitian_function":
        return (spectral.with_values(a, anp.sin(s / 4), kind),)
    return (s[np.argsort(getval(s))] if kind == "eigh" else s,)


def function(draw: Draw, dtype: str) -> Call:
    name = draw.choice(["svdvals", "polar", "eigvalsh", "hermitian_function"])
    batch, kind = draw.choice([(), (3,)]), "svd" if name in ("svdvals", "polar") else "eigh"
    shape = batch + _sides(draw, kind, (draw.scale / prod(batch)) ** 0.42)
    rest = [lambda w: jnp.sin(w / 4)] * (name == "hermitian_function")
    return Call(
        f"linalg.{name}",
        (Operand(shape, dtype, is_generic=True),),
        lambda a: tuple(jax.tree.leaves(getattr(tj.linalg, name)(a, *rest))),
        partial(_for_each, partial(_expected_function, name)),
    )


def _split_options(draw: Draw, method: str, sides: Sequence[int]) -> dict[str, Any]:
    options: dict[str, Any] = {"method": method, "normalize": draw.chance(0.3)}
    if method in ("qr", "lq"):
        return options
    options["absorb"] = draw.choice([None, (1, 0), (0, 1), (0.5, 0.5), (1, 1), (-0.5, 0)])
    options["max_rank"] = draw.choice([None, draw.integer(3, min(sides) + 1)])
    if min(sides) <= _MOST_CLOSE_VALUES and draw.chance(0.5):
        typical, mode = max(sides) ** 0.5, draw.choice(["abs", "rel", "sum2", "rsum2"])
        unit = {"abs": typical, "rel": 0.5, "sum2": prod(sides) / 4, "rsum2": 0.2}[mode]
        options |= {"cutoff": unit * draw.rng.random() / 2, "cutoff_mode": mode}
        options["multiplet_tol"] = draw.choice([0, 0.3 / min(sides)])
    return options


def _offset(a: Any, xp: Any = anp) -> Any:
    """For the discarded share. Where that is zero, its gradient's rounding would have no scale."""
    return xp.mean(xp.real(a), (-2, -1))


def _expected_split(options: dict[str, Any], a: Any) -> Sequence[Any]:
    method = options["method"]
    if method in ("qr", "lq"):
        q, r = spectral.qr(a if method == "qr" else adjoint(a))
        r = r / anp.sqrt(anp.sum(anp.real(a * anp.conj(a)))) if options["normalize"] else r
        return (q, r) if method == "qr" else (adjoint(r), adjoint(q))
    s = spectral.values(a, method)
    bond = min(len(s), options["max_rank"] or len(s))
    cut = options.get("cutoff", 0), options.get("cutoff_mode", "abs")
    rank = spectral.rank_kept(np.abs(getval(s)), bond, *cut, options.get("multiplet_tol", 0))
    kept = s[:rank] / anp.sqrt(anp.sum(s[:rank] ** 2)) if options["normalize"] else s[:rank]
    powers = options["absorb"] or (0, 0)
    signs = 1 if all(p % 1 == 0 for p in powers) and sum(powers) % 2 == 0 else np.sign(getval(kept))
    f = weights(bond)[:rank] * signs * anp.abs(kept) ** sum(powers)
    f, kept = (anp.concatenate([x, np.zeros(n - rank)]) for x, n in ((f, len(s)), (kept, bond)))
    discarded = anp.sum((s * (np.arange(len(s)) >= rank)) ** 2) / anp.sum(s**2)
    return spectral.with_values(a, f, method), kept, np.int64(rank), discarded + _offset(a)


def split(draw: Draw, dtype: str) -> Call:
    method = draw.choice(["svd", "svd", "svd", "eigh", "eigh", "qr", "lq"])
    batch, most = draw.choice(["", "", "z"]), draw.scale**0.4
    sides = _sides(draw, method, min(most, _MOST_CLOSE_VALUES) if method == "eigh" else most)
    inner = draw.choice([n for n in (1, 2, 3, 4) if sides[0] % n == sides[1] % n == 0])
    extents = {"z": 2, "a": sides[0] // inner, "b": inner, "c": sides[1] // inner, "d": inner}
    own = "".join(draw.shuffled(batch + "abcd"))

    def term(labels: str) -> str:
        for label in batch + "k":
            place = draw.integer(0, len(labels))
            labels = labels[:place] + label + labels[place:]
        return labels

    left, right, options = term("ab"), term("cd"), _split_options(draw, method, sides)
    spec, guess = f"{own}->{left},{right}", draw.choice([None, None, "own", "other"])
    leading = (2,) * len(batch)

    def run(x: Any) -> tuple[Any, ...]:
        earlier = tj.split(spec, x if guess == "own" else x * x, **options) if guess else None
        result = tj.split(spec, x, guess=earlier, **options)
        u = jnp.einsum(f"{left}->{batch}abk", result.left).reshape(*leading, sides[0], -1)
        vh = jnp.einsum(f"{right}->{batch}kcd", result.right).reshape(*leading, -1, sides[1])
        if result.s is None:
            return u, vh
        matrices = jnp.einsum(f"{own}->{batch}abcd", x).reshape(leading + sides)
        discarded = result.discarded + _offset(matrices, jnp)
        return *_weighted("svd", (u, result.s, vh)), result.rank, discarded

    def expected(x: Any) -> tuple[Any, ...]:
        matrices = anp.transpose(x, [own.index(label) for label in batch + "abcd"])
        return _for_each(partial(_expected_split, options), matrices.reshape(leading + sides))

    operand = Operand(tuple(extents[label] for label in own), dtype, is_generic=True)
    return Call(f"split {spec} {options} {guess=}", (operand,), run, expected)
