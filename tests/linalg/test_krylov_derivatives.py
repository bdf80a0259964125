"""Derivatives of the Krylov solvers, against dense ones and finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tenferro_jax import krylov
from tests.support.krylov import dense_largest, dense_lowest, evolved, hermitian, largest, lowest
from tests.support.reference import assert_close, random


def family(rng, dtype):
    """Hermitian matrices as a function of two real parameters, and a start."""
    a, b, c = (hermitian(rng, 12, dtype) for _ in range(3))
    return lambda p: a + p[0] * b + jnp.sin(p[1]) * c, random(rng, (12,), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_eigenpairs_derivatives_are_the_dense_ones(rng, dtype):
    (matrix, start), weights, p = family(rng, dtype), random(rng, (12,), dtype), np.array([0.3, 1])

    def loss(solve, p):
        value, vector = solve(matrix(p), start + p[0] * weights)[:2]
        return value + jnp.sum(weights * vector).real ** 2

    for derivative in jax.grad, jax.jacfwd, jax.hessian:
        found, expected = (jax.jit(derivative(partial(loss, x)))(p) for x in (lowest, dense_lowest))
        assert_close(np.asarray(found), np.asarray(expected), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "t"), [("float64", -0.7), ("complex128", -1j)])
def test_the_exponentials_derivatives_are_the_dense_ones(rng, dtype, t):
    (matrix, start), weights = family(rng, dtype), random(rng, (12,), dtype)

    def loss(solve, p):
        return jnp.sum(weights * solve(matrix(p), start + p[0] * weights, t * p[2])[0]).real

    def dense(a, start, t):
        return (jax.scipy.linalg.expm(t * a) @ start,)

    p = np.array([[0.3, 1, 1], [0, 2, 0.1]])
    for derivative in jax.grad, jax.jacfwd:
        each = (jax.jit(jax.vmap(derivative(partial(loss, x))))(p) for x in (evolved, dense))
        assert_close(*map(np.asarray, each), 1e-10)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(partial(loss, evolved)), p[0])


@pytest.mark.slow
def test_a_derivative_that_leaves_the_starts_subspace_is_resolved():
    def amplitude(coupling):
        a = jnp.array([[0, coupling], [coupling, 90.0]])
        return evolved(a, np.array([1.0, 0]), -1j).vector[1].real

    assert jax.grad(amplitude)(0.0) == pytest.approx((np.cos(90) - 1) / 90, 1e-10)


@pytest.mark.slow
def test_a_derivative_that_does_not_exist_or_has_not_converged_is_nan(rng):
    (matrix, start), p = family(rng, "float64"), np.zeros(2)
    assert np.isnan(jax.grad(lambda p: lowest(matrix(p), start, steps=4).value)(p)).all()
    assert np.isnan(jax.grad(lambda t: evolved(matrix(p), start, t, steps=4).vector[0])(1.0))

    def degenerate(x):
        return lowest(jnp.diag(jnp.array([x, 0, 1])), np.ones(3)).vector[0]

    assert np.isnan(jax.grad(degenerate)(0.0))
    assert np.isnan(jax.grad(lambda p: lowest(matrix(p), start, steps=4).residual)(p)).all()

    def multiplet(x):
        return lowest(jnp.kron(np.eye(2), matrix(x * np.ones(2))), np.arange(24.0)).vector[0]

    def by_the_start(x):
        return lowest(np.diag([-1.0, -1, 0]), jnp.array([1, x, 1])).vector[1]

    assert np.isnan([jax.jacfwd(multiplet)(0.1), jax.grad(by_the_start)(0.3)]).all()


@pytest.mark.slow
def test_a_vectors_derivative_is_right_or_nan_however_little_it_overlaps_the_start(rng):
    (matrix, _), weights, p = family(rng, "complex128"), random(rng, (12,), "float64"), np.zeros(2)
    vectors = np.linalg.eigh(matrix(p))[1]

    def loss(solve, p, overlap):
        start = overlap * vectors[:, 0] + vectors[:, 1:].sum(axis=1)
        return weights @ abs(solve(matrix(p), start)[1]) ** 2

    found = jax.jit(jax.grad(partial(loss, lowest)))
    expected = jax.grad(loss, 1)(dense_lowest, p, 1)
    assert_close(np.asarray(found(p, 1e-6)), np.asarray(expected), 1e-8)
    assert np.isnan([found(p, 1e-13), found(p, 0.0)]).all()


@pytest.mark.slow
def test_a_value_near_zero_has_its_vectors_derivative_from_an_exact_start():
    ring = 2 * np.eye(12) - np.roll(np.eye(12), 1, 0) - np.roll(np.eye(12), -1, 0)

    def entry(solve, field):
        a = ring + jnp.diag(1e-10 + field * np.cos(np.arange(12)))
        return solve(a, np.ones(12))[1][0]

    found, expected = (jax.grad(entry, 1)(x, 0.0) for x in (lowest, dense_lowest))
    assert found == pytest.approx(float(expected), 1e-10)


@pytest.mark.slow
def test_a_parameter_that_changes_nothing_has_the_derivative_zero(rng):
    matrix, start = family(rng, "float64")

    def ours(p, shift, nothing):
        def matvec(x):
            return matrix(p) @ x + (shift + nothing.sum()) * x

        return abs(krylov.expm_multiply(matvec, start, -0.3j).vector[0]) ** 2

    def dense(p):
        return abs((jax.scipy.linalg.expm(-0.3j * matrix(p)) @ start)[0]) ** 2

    with jax.disable_jit():
        by_p, by_shift, _ = jax.grad(ours, (0, 1, 2))(np.ones(2), 0.5, np.ones(0))
    assert_close(np.asarray(by_p), np.asarray(jax.grad(dense)(np.ones(2))), 1e-10)
    assert abs(by_shift) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_largest_pairs_derivatives_are_the_finite_differences(rng, dtype):
    (a, b), (start, weights) = random(rng, (2, 30, 30), dtype), random(rng, (2, 30), dtype)

    def loss(solve, p):
        value, vector = solve(a + p * b, start + p * weights)[:2]
        return (value * (1 + 2j) + weights @ vector).real

    behind, here, ahead = (loss(dense_largest, p) for p in (-1e-4, 0, 1e-4))
    slope = jax.grad(partial(loss, largest))
    first, second = jax.jit(lambda p: jax.jvp(slope, [p], [1.0]))(0.0)
    assert first == pytest.approx((ahead - behind) / 2e-4, 1e-5)
    assert second == pytest.approx((ahead - 2 * here + behind) / 1e-8, 1e-4)


@pytest.mark.slow
def test_eigs_under_vmap_and_shard_map_has_nan_for_a_derivative_at_a_double_value(rng):
    stack = abs(random(rng, (jax.device_count() * 2, 30, 30)))
    stack[0] = np.diag([40.0, 40, *range(28)])
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    each = jax.vmap(jax.value_and_grad(lambda a: largest(a, np.ones(30)).value.real))
    values, slopes = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(
        stack
    )
    assert_close(np.asarray(values), abs(np.linalg.eigvals(stack)).max(axis=1), 1e-12)
    assert np.isnan(slopes[0]).all()
    assert_close((np.asarray(slopes) * stack).sum(axis=(1, 2))[1:], np.asarray(values)[1:], 1e-12)
