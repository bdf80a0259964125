"""Matrices with known singular values and vectors, and the errors of their factors."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import exp, log
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Array = Any  # NumPy's or JAX's
ACCURACY = 1e-13, 1e-13, 1e-12  # what is promised of `errors`


@dataclass(frozen=True)
class Spectra:
    """The values of each matrix fall evenly over `decades`."""

    name: str
    group: str  # "whole", "half", "few", "many", "hermitian" or "tall"
    dtype: str
    sizes: Sequence[int]
    batch: int | None = None
    keep: int | None = None
    decades: float = 12
    rows: int | None = None  # of a matrix that is not square

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(*filter(None, [self.batch]), self.rows or size, size) for size in self.sizes]

    def values(self) -> list[np.ndarray]:
        return [np.logspace(0, -self.decades, size) for size in self.sizes]

    def shrunk(self, factor: int) -> "Spectra":
        return replace(
            self,
            sizes=[-(-size // factor) for size in self.sizes[::factor]],
            batch=self.batch and -(-self.batch // factor),
            rows=self.rows and -(-self.rows // factor),
            keep=self.keep and -(-self.keep // factor),
        )


def load_spectra(folder: Path) -> list[Spectra]:
    return [Spectra(**x) for x in json.loads((folder / "decompositions.json").read_bytes())]


def draw_spectra(seed: int) -> Iterator[Spectra]:
    random, dtypes = Random(seed), ("float64", "complex128")

    def size(low: int, high: int) -> int:
        return round(exp(random.uniform(log(low), log(high))))

    def case(group: str, sizes: list[int], **rest: Any) -> Spectra:
        dtype = rest.pop("dtype", None) or random.choice(dtypes)
        extents = "x".join(map(str, filter(None, [rest.get("batch"), max(sizes)])))
        name = f"drawn_{group}_{dtype}_{'blocks_to_' * (len(sizes) > 1)}{extents}"
        return Spectra(name, group, dtype, sizes, **rest)

    for dtype in dtypes:
        for low in 256, 512, 1024:
            yield case("whole", [size(low, 2 * low)], dtype=dtype)
        for low, high in (128, 256), (256, 512), (512, 1024), (1024, 4096):
            yield case("hermitian", [size(low, high)], dtype=dtype)
        for side in size(48, 80), size(80, 128):
            yield case("hermitian", [side], batch=size(4000, 8000) // side, dtype=dtype)
    side = size(1000, 2400)
    yield case("half", [side], keep=side // 2)
    side, keep = size(3600, 5000), size(64, 144)
    yield case("few", [side], keep=keep, decades=4 * side / keep)
    for side in size(24, 80), size(80, 280):
        yield case("many", [side], batch=size(3000, 6000) // side)
    # The sectors of two charges, with Gaussian weights.
    largest, spreads = size(180, 600), [random.uniform(1.2, 2) for _ in range(2)]
    weights = np.outer(*(np.exp(-((np.arange(-3, 4) / spread) ** 2) / 2) for spread in spreads))
    yield case("many", np.ceil(largest * weights).astype(int).ravel().tolist())
    side = size(16, 256)
    yield case("tall", [side], rows=size(2_000_000, 6_000_000) // side)


class Matrices(NamedTuple):
    general: Array  # u * values @ v^H
    hermitian: Array  # v * values @ v^H
    u: Array
    v: Array


def _adjoint(a: Array) -> Array:
    return a.swapaxes(-1, -2).conj()


def _from_noise(noise: Array, dtype: str, values: Array) -> Matrices:
    noise = noise[0] + 1j * noise[1] if "complex" in dtype else noise[0]
    qr = noise.__array_namespace__().linalg.qr
    u, v = qr(noise[0])[0], qr(noise[1, ..., : len(values), :])[0]
    return Matrices(u * values @ _adjoint(v), v * values @ _adjoint(v), u, v)


def matrices_on_device(shape: tuple[int, ...], dtype: str, seed: Array, values: Array) -> Matrices:
    noise = jax.random.uniform(jax.random.key(seed), (2, 2, *shape), jnp.float32, -1, 1)
    return _from_noise(noise.astype(float), dtype, values)


def matrices_on_host(dtype: str, values: np.ndarray) -> Matrices:
    """For blocks of many sizes, each of which would cost the device a compilation."""
    side = len(values)
    return _from_noise(np.random.default_rng(side).normal(size=(2, 2, side, side)), dtype, values)


def _norm(a: Array) -> Array:
    """The Schatten 8-norm. It bounds the spectral norm closely, and needs only products."""
    gram = _adjoint(a) @ a
    return (abs(gram @ gram) ** 2).sum((-2, -1)) ** (1 / 8)


def _orthogonality(u: Array) -> Array:
    return abs(_adjoint(u) @ u - u.__array_namespace__().eye(u.shape[-1])).max()


def errors(kind: str, a: Array, values: Array, factors: Sequence[Array]) -> Array:
    """In the values, in orthogonality and in reconstruction. The largest value is 1.

    Of QR's values only the norm is checked. A truncated SVD's last error is the larger of its
    excess over the best truncation's and its vectors' residual.
    """
    xp = a.__array_namespace__()
    if kind == "qr":
        q, r = factors
        length = (abs(xp.triu(r)) ** 2).sum((-2, -1)) ** 0.5
        wrong_length = abs(length / (values**2).sum() ** 0.5 - 1).max()
        return xp.stack([wrong_length, _orthogonality(q), _norm(a - q @ r).max()])
    if kind == "eigh":
        (s, u), vh, values = factors, _adjoint(factors[1]), values[::-1]
    else:
        u, s, vh = factors
    keep, scaled = s.shape[-1], u * s[..., None, :]
    last = [_norm(a - scaled @ vh) - (values[keep:] ** 8).sum() ** (1 / 8)]
    if keep < len(values):
        last += [_norm(a @ _adjoint(vh) - scaled), _norm(_adjoint(a) @ u - _adjoint(vh) * s)]
    orthogonality = xp.maximum(_orthogonality(u), _orthogonality(_adjoint(vh)))
    return xp.stack([abs(s - values[:keep]).max(), orthogonality, xp.stack(last).max()])


def gradient_error(keep: int, u: Array, values: Array, v: Array, w: Array, found: Array) -> Array:
    """Relative, of JAX's gradient of Re <w, the best approximation of rank `keep`>."""
    w, found = (_adjoint(u) @ x @ v for x in (w, found.conj()))
    is_kept = jnp.arange(len(values)) < keep
    ratio = jnp.minimum(values[:, None], values) / jnp.maximum(values[:, None], values)
    across = (w + ratio * _adjoint(w)) / (1 - ratio**2)
    expected = jnp.where(is_kept[:, None] == is_kept, w * is_kept, across)
    return jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected)
