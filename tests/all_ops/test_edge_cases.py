"""Inputs on which other libraries have gone wrong. Large ones are in runtime/test_handlers.py."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax._inspect.capabilities import DECOMPOSITION_CALLS, SAMPLE_CALLS
from tests.support import shim
from tests.support.backends import has_gpu, on_kernels, portably, slow_on_the_shim
from tests.support.reference import FLOATS, assert_close, assert_einsum, assert_same_bits, random


@pytest.mark.parametrize("shape", [(3,) * 11, (2,) * 18], ids=["3^11", "2^18"])
def test_a_permutation_of_many_short_axes(run, rng, shape):
    x, axes = random(rng, shape, "float32"), rng.permutation(len(shape))
    assert_same_bits(run(lambda x: tj.transpose(x, axes), x), x.transpose(axes))


def test_float32_is_not_rounded_to_tf32(run):
    x = np.full((256, 256), 1 + 2**-12, np.float32)
    np.testing.assert_allclose(run(tj.matmul, x, x), 256.125, rtol=2e-7)


def test_a_long_complex_dot_product_is_exact(run):
    x = np.full(2**20, 1 + 1j, np.complex64)
    assert run(tj.vdot, x, x) == 2**21


@pytest.mark.parametrize("dtype", FLOATS if has_gpu() else FLOATS[:1], ids=str)
def test_operands_that_are_aligned_to_one_element_only(rng, sides, dtype):
    m, n, k = sides
    a, b = random(rng, m * k + 1, dtype), random(rng, k * n + 3, dtype)

    def shifted(a, b):
        a, b = a[1:].reshape(m, k), b[3:].reshape(k, n)
        return tj.matmul(a, b)[:3], tj.transpose(a)

    with shim.misaligned():
        product, transposed = on_kernels(shifted, a, b)
    assert_einsum(product, "ik,kj", a[1:].reshape(m, k)[:3], b[3:].reshape(k, n))
    assert_same_bits(transposed, a[1:].reshape(m, k).T)


@pytest.mark.parametrize("conj", [False, True])
def test_permuting_a_complex_infinity_makes_no_nan(run, conj):
    x = np.full((3, 2), complex(np.inf, 1))
    assert_same_bits(run(partial(tj.transpose, conj=conj), x), (x.conj() if conj else x).T)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@slow_on_the_shim
def test_beta_zero_never_reads_into(run, rng, sides, dtype):
    m, n, k = sides
    a, b, into = (
        random(rng, (m, k), dtype),
        random(rng, (k, n), dtype),
        np.full((m, n), np.nan, dtype),
    )

    def both_ways(a, b, beta, into):
        return [tj.contract("ik,kj", a, b, beta=zero, into=into) for zero in (0, beta)]

    for result in run(both_ways, a, b, np.zeros((), dtype), into):
        assert np.isfinite(result).all()
        assert_einsum(result[:3], "ik,kj", a[:3], b)


def test_beta_zero_under_vmap_and_jvp(run):
    x, into = np.ones((2, 2)), np.full((2, 2), np.nan)

    def scaled(beta, into):
        return tj.contract("ik,kj", x, x, beta=beta, into=into)

    mapped = run(jax.vmap(scaled, (0, None)), np.array([0.0, 1.0]), into)
    np.testing.assert_array_equal(mapped, [2 * x, into])
    _, tangent = run(lambda into: jax.jvp(partial(scaled, 0), [into], [into]), into)
    np.testing.assert_array_equal(tangent, 0 * x)


def test_an_empty_sum_leaves_beta_times_into(run, rng):
    a, b, into = np.ones((3, 0)), np.ones((0, 4)), random(rng, (3, 4))
    assert_same_bits(run(tj.matmul, a, b), np.zeros((3, 4)))
    result = run(
        lambda a, b, c: tj.contract("ik,kj", a, b, alpha=np.inf, beta=2, into=c), a, b, into
    )
    assert_same_bits(result, 2 * into)


def test_a_sum_over_all_axes_is_a_scalar(run):
    assert_same_bits(run(partial(tj.einsum, "ijk->"), np.ones((50, 60, 70))), np.array(210_000.0))


def test_maximum_with_nan_alone_fused_and_reduced(run):
    def program(x):
        fused = tj.fuse(lambda x: jnp.maximum(1, x).max())
        return (
            tj.maximum(x[70_000], 1.0),
            tj.minimum(1.0, x[70_000]),
            fused(x),
            tj.reduce_max(x, 0),
            tj.reduce_min(x, 0),
        )

    x = np.ones(100_000)
    x[70_000] = np.nan
    assert np.isnan(run(program, x)).all()


def test_abs_sign_rem_and_complex_division(run):
    def program(zero, nan, one, infinity, huge):
        return tj.abs(zero), tj.sign(nan), tj.rem(one, infinity), tj.div(one, huge)

    zero, nan, one, tiny = run(
        program, *np.array([-0.0, np.nan, 1, np.inf]), np.complex128(1e200 + 1e200j)
    )
    assert zero == 0 and not np.signbit(zero) and np.isnan(nan) and one == 1
    np.testing.assert_allclose(tiny, 5e-201 - 5e-201j, rtol=1e-15)


def test_a_triangle_far_from_the_matrix(run):
    x = np.ones((3, 4))
    results = run(lambda x: [f(x, k) for f in (tj.tril, tj.triu) for k in (2**62, -(2**62))], x)
    np.testing.assert_array_equal(results, [x, 0 * x, 0 * x, x])


def test_reducing_all_axes_gives_a_scalar(run):
    assert_same_bits(run(lambda x: tj.reduce_sum(x, (0, 1)), np.ones((5, 6))), np.array(30.0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLE_CALLS | DECOMPOSITION_CALLS)
def test_every_op_on_slices_that_start_one_element_in(rng, name):
    call = (SAMPLE_CALLS | DECOMPOSITION_CALLS)[name]

    def shifted(x):
        return call(x[1:10].reshape(3, 3), x[3:].reshape(3, 3))

    x = np.abs(random(rng, 12, "float32"))
    assert_close(on_kernels(shifted, x), portably(shifted, x), 1e-5)
