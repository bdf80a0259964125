"""The Krylov solvers on a matrix, and their dense counterparts."""

import jax.numpy as jnp
import numpy as np

from tenferro_jax import krylov
from tests.support.reference import random


def hermitian(rng, side, dtype="complex128"):
    a = random(rng, (side, side), dtype)
    return a + a.conj().T


def times(a):
    return lambda x: jnp.matmul(a, x, precision="highest")


def lowest(a, start, **options):
    return krylov.eigsh(times(a), start, **options)


def evolved(a, start, t, **options):
    return krylov.expm_multiply(times(a), start, t, **options)


def dense_lowest(a, start):
    w, v = jnp.linalg.eigh(a)
    overlap = jnp.vdot(v[:, 0], start)
    return w[0], v[:, 0] * overlap / abs(overlap)


def largest(a, start, **options):
    return krylov.eigs(times(a), start, **options)


def dense_largest(a, start):
    w, v = np.linalg.eig(a)
    first = np.argmax(abs(w) + 1e-9 * w.imag)
    overlap = np.vdot(v[:, first], start)
    return w[first] + 0j, v[:, first] * overlap / abs(overlap) + 0j
