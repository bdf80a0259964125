"""At ties and zeros a derivative is exact or NaN, and the smooth losses stay finite."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

import tenferro_jax as tj
from tests.support.backends import slow_on_the_shim
from tests.support.reference import assert_close, random
from tests.support.spectra import adjoint, with_values

split_matrix = partial(tj.split, "ab->ak,kb")
MODES = {"reverse": jax.grad, "forward": jax.jacfwd}
modes = pytest.mark.parametrize("differentiate", MODES.values(), ids=MODES)
X, Z = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1])


def assert_exact_or_nan(found, expected, tolerance=1e-9):
    assert_close(np.where(np.isnan(found), expected, found), expected, tolerance)


def by_differences(loss, a, step=1e-6):
    steps = step * np.eye(a.size).reshape(-1, *a.shape)
    values = jax.jit(jax.vmap(loss))(np.concatenate([a + steps, a - steps])).reshape(2, *a.shape)
    return np.asarray(values[0] - values[1]) / (2 * step)


def two_qubits(h):
    return np.kron(Z, np.eye(2)) + h * np.kron(np.eye(2), X)


@modes
def test_a_loss_of_tied_values_and_vectors(differentiate):
    def by_hand(h):
        w, v = tj.linalg.eigh(two_qubits(h))
        return ((v * jnp.exp(w)) @ v.T)[0, 1]

    def whole(h):
        return tj.linalg.hermitian_function(two_qubits(h), jnp.exp)[0, 1]

    assert np.isnan(jax.jit(differentiate(by_hand))(0.0))
    assert jax.jit(differentiate(whole))(0.0) == pytest.approx(np.e, 1e-12)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_tie_whose_cotangents_are_all_zero(wrap):
    def loss(a):
        w, v = wrap(tj.linalg.eigh)(a)
        return ((v * (w - 1)) @ v.T)[0, 1]

    assert np.isnan(jax.grad(loss)(np.eye(2))).all()


@modes
def test_a_split_of_the_identity(differentiate):
    def entry(a, absorb):
        left, s, right, *_ = split_matrix(a, absorb=absorb)
        return ((left if absorb else left * s) @ right)[0, 1]

    apart, absorbed = (jax.jit(differentiate(partial(entry, absorb=x))) for x in (None, "both"))
    assert np.isnan(apart(np.eye(2))).all()
    assert_close(np.asarray(absorbed(np.eye(2))), np.triu(X))


@modes
@pytest.mark.parametrize(
    ("a", "options"),
    [
        (np.eye(3, 2) * [1, 0], {"absorb": "right"}),
        (np.diag([1.0, 0, 0]), {"absorb": "both"}),
        (np.diag([1.0, 0, 0]), {"method": "qr"}),
        (np.diag([1.0, 0, 0]), {"absorb": "left", "max_rank": 2}),
    ],
    ids=str,
)
def test_a_product_through_zero_values(rng, differentiate, a, options):
    weights = random(rng, a.shape)

    def loss(a):
        left, _, right, *_ = split_matrix(a, **options)
        return jnp.sum(weights * (left @ right))

    assert_exact_or_nan(jax.jit(differentiate(loss))(a), weights)


@pytest.mark.parametrize("outer", MODES.values(), ids=MODES)
@modes
def test_the_hessian_of_tied_values(outer, differentiate):
    def log_determinant(a):
        return jnp.log(tj.linalg.eigh(a)[0]).sum()

    hessian = jax.jit({jax.grad: jax.jacrev}.get(outer, outer)(differentiate(log_determinant)))
    assert_exact_or_nan(hessian(0.5 * np.eye(2))[0, 1, 0, 1], np.float64(-2))
    assert hessian(np.diag([0.5, 1]))[0, 1, 0, 1] == pytest.approx(-1)


@pytest.mark.parametrize("absorb", ["right", "both"])
@slow_on_the_shim
def test_a_second_derivative_of_the_vectors_of_small_values(rng, absorb):
    def linear(a):
        left, _, right, *_ = split_matrix(a, absorb=absorb)
        return jnp.matmul(left, right if absorb == "both" else left.T, precision="highest")

    a = random(rng, (2, 2), np.complex64 if absorb == "both" else np.float32)
    a, direction = a * np.float32([1, 1e-6]), random(rng, a.shape, a.dtype)
    second = jax.jvp(lambda a: jax.jvp(linear, [a], [direction])[1], [a], [direction])[1]
    assert not (abs(second) > 1e-2).any()


@slow_on_the_shim
def test_the_hessian_of_the_roots_of_graded_values(rng):
    def linear(a):
        left, _, right, *_ = split_matrix(a, absorb="both")
        return (weights * (left @ right)).real.sum()

    a, weights, direction = random(rng, (3, 3, 2), np.complex128)
    second = jax.jit(lambda a: jax.jvp(jax.grad(linear), [a], [direction])[1])
    assert not (abs(second(a * [1, 1e-13])) > 1e-7).any()
    assert (abs(second(a * [1, 1e-3])) < 1e-7).all()


def test_the_hessian_of_an_untied_value_beside_tied_ones():
    hessian = jax.jit(jax.hessian(lambda a: tj.linalg.eigvalsh(a)[0]))
    assert hessian(np.diag([0.0, 1, 1]))[0, 1, 0, 1] == pytest.approx(-0.5)
    assert np.isnan(hessian(np.diag([0.0, 0, 1]))).all()


def _product(a, **options):
    left, _, right, *_ = split_matrix(a, **options)
    return left @ right


def _projector(vectors):
    return vectors @ adjoint(vectors)


SMOOTH = {
    "values": lambda a: jnp.sin(tj.linalg.svdvals(a) ** 2).sum(),
    "eigenvalues": lambda a: jnp.exp(tj.linalg.eigvalsh(a)).sum(),
    "an untied vector": lambda a: tj.linalg.svd(a).U[:, 0],
    "an untied eigenvector": lambda a: tj.linalg.eigh(a).eigenvectors[:, -1],
    "the kept projector": lambda a: _projector(split_matrix(a, max_rank=3).left),
    "absorbed": partial(_product, max_rank=3, absorb="right", normalize=True),
    "zeros dropped": partial(_product, cutoff=1e-6, cutoff_mode="rel", absorb="both"),
    "eigh, zeros dropped": partial(_product, method="eigh", cutoff=1e-9, absorb="left"),
    "square, zeros kept": partial(_product, absorb="right"),
    "discarded": lambda a: split_matrix(a, max_rank=3).discarded,
}


@pytest.mark.parametrize("name", SMOOTH)
@slow_on_the_shim
def test_a_smooth_loss_is_exact_at_ties_and_zeros(rng, name):
    basis = np.linalg.qr(random(rng, (6, 6)))[0]
    a = basis * [3, 2, 2, 1, 0, 0] @ basis.T
    weights = random(rng, jax.eval_shape(SMOOTH[name], a).shape)

    def loss(a):
        return jnp.sum(weights * SMOOTH[name](a))

    expected = by_differences(loss, a, 1e-7)
    assert_close(np.asarray(jax.jit(jax.grad(loss))(a)), expected, 1e-6)
    forward = np.asarray(jax.jit(jax.jacfwd(loss))(a))
    # Forward mode cannot see that the values go unread.
    (assert_exact_or_nan if "projector" in name else assert_close)(forward, expected, 1e-6)


@modes
def test_a_loss_that_depends_on_the_basis_of_a_tie_is_nan(differentiate):
    one_vector = jax.jit(differentiate(lambda a: tj.linalg.svd(a).U[:, 0].sum()))
    assert np.isnan(one_vector(np.eye(2))).all()
    parted = jax.jit(differentiate(lambda a: _product(a, max_rank=1, absorb="left").sum()))
    assert np.isnan(parted(np.eye(2))).all()


@modes
def test_a_near_tie_at_the_cut_has_its_large_gradient(differentiate):
    a = np.diag([2, 1, 1 - 1e-12, 0.1])
    gradient = jax.jit(differentiate(lambda a: _product(a, max_rank=2, absorb="left")[1, 2]))(a)
    assert gradient[1, 2] == pytest.approx(1 / (1 - a[2, 2] ** 2), 1e-3)


@modes
def test_a_tiny_column_has_its_large_gradient(differentiate):
    def entry(a):
        q = tj.linalg.qr(a).Q
        return q[2, 1] * q[1, 1]

    assert jax.jit(differentiate(entry))(np.float32([[1, 0], [0, 1e-7], [0, 0]]))[2, 1] == 1e7


@pytest.mark.parametrize("increasing", [True, False])
def test_a_polynomial_fit_in_single_precision(increasing):
    def residual(qr, x):
        q, y = qr(jnp.vander(x, 5, increasing))[0], jnp.sin(jnp.arange(len(x), dtype=x.dtype) / 5)
        return jnp.sum((y - (q * (q * y[:, None]).sum(0)).sum(1)) ** 2)

    x = np.linspace(1, 100, 40)
    expected = jax.jit(jax.grad(partial(residual, jnp.linalg.qr)))(x)
    found = jax.jit(jax.grad(partial(residual, tj.linalg.qr)))(x.astype("float32"))
    assert np.abs(found - expected).max() < 1e-3 * np.abs(expected).max()


@slow_on_the_shim
def test_a_gradient_may_be_transposed_again(rng):
    """As an iterative solver does with the map that it is given."""
    a, f = np.diag([2.0, 2, 1]), partial(_product, max_rank=2, absorb="both")
    direction, pull_back = random(rng, a.shape), jax.vjp(f, a)[1]
    (found,) = jax.linear_transpose(pull_back, a)((direction,))
    assert_close(found, jax.jvp(f, [a], [direction])[1])


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@slow_on_the_shim
def test_with_broadening_derivatives_are_finite(rng, dtype):
    def loss(a):
        options = {"max_rank": 3, "absorb": "both", "normalize": True, "broadening": 1e-12}
        splits = [split_matrix(a, method=method, **options) for method in ("svd", "eigh")]
        results = tj.linalg.svd(a[:4], broadening=1e-12), [(*x[:3], x.discarded) for x in splits]
        return sum(jnp.sin(x.real).sum() for x in jax.tree.leaves(results))

    hard = [np.eye(6), np.zeros((6, 6)), np.ones((6, 6)), with_values(rng, (6, 6), "identity")]
    assert np.isfinite(jax.jit(jax.vmap(jax.grad(loss)))(np.stack(hard).astype(dtype))).all()


def test_broadening_is_relative_to_the_largest_value():
    def entry(a):
        return tj.linalg.grouped_eigh([a], broadening=1e-2)[0].eigenvectors[0, 1]

    x = 1 / 5
    expected = 0.5 / 5 * x / (x**2 + 1e-2)
    assert jax.grad(entry)(np.diag([4.0, 5]))[0, 1] == pytest.approx(expected, 1e-12)


@slow_on_the_shim
def test_little_broadening_changes_a_truncation_little(rng):
    def loss(a, broadening):
        result = split_matrix(a, max_rank=2, absorb="left", normalize=True, broadening=broadening)
        return jnp.sin(result.left @ result.right).real.sum() + result.discarded + result.s[1]

    a = random(rng, (5, 4), "complex128")
    found, expected = (
        jax.jit(jax.value_and_grad(loss), static_argnums=1)(a, e) for e in (1e-20, None)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 5), (4, 4)])
def test_polar_is_scipys(rng, run, shape):
    a = random(rng, shape, "complex128")
    expected = [scipy.linalg.polar(x) for x in a.reshape(-1, *shape[-2:])]
    for found, each in zip(run(tj.linalg.polar, a), zip(*expected, strict=True), strict=True):
        assert_close(found, np.reshape(each, found.shape))


@pytest.mark.parametrize("shape", [(4, 3), (3, 4)])
@slow_on_the_shim
def test_polar_is_exact_at_ties_and_nan_at_a_zero(rng, shape):
    check_grads(jax.jit(tj.linalg.polar), [with_values(rng, shape, [2, 2, 2], "complex128")], 1)
    singular = with_values(rng, shape, [2, 1, 0])
    assert np.isnan(jax.grad(lambda a: tj.linalg.polar(a)[0].sum())(singular)).all()


@pytest.mark.slow
def test_a_complex_function_that_closes_over_a_tracer(rng):
    def evolution(a, t):
        return tj.linalg.hermitian_function(a, lambda w: jnp.exp(-1j * t * w))

    a = with_values(rng, (4, 4), [1, 1, 1, 1e-14], "complex128", hermitian=True)
    assert_close(np.asarray(evolution(a, 0.7)), scipy.linalg.expm(-0.7j * a))
    check_grads(jax.jit(evolution), [a, 0.7], 1)
    check_grads(jax.jit(evolution), [random(rng, (2, 3, 3)), 0.7], 2)


@slow_on_the_shim
def test_a_function_that_mixes_the_values_is_exact_or_nan():
    def entry(a):
        return tj.linalg.hermitian_function(a, jax.nn.softmax)[0, 1]

    a = np.diag([1.0, 2])
    assert_close(np.asarray(jax.grad(entry)(a)), by_differences(entry, a), 1e-8)
    assert np.isnan(jax.grad(entry)(np.eye(2))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: tj.linalg.svd(a, broadening=0), "linalg.svd: broadening must be positive"),
        (lambda a: tj.linalg.eigh(a, broadening=True), "broadening must be None or a number"),
        (lambda a: split_matrix(a, method="qr", broadening=1e-9), "no gaps to broaden"),
        (lambda a: tj.linalg.hermitian_function(a, "exp"), "f must be a function"),
        (lambda a: tj.linalg.hermitian_function(a, jnp.sum), "one number for each value"),
        (lambda a: tj.linalg.hermitian_function(a[:1], jnp.exp), "must be square"),
        (lambda a: tj.linalg.polar(a[0]), "linalg.polar: a must have at least 2 axes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.eye(2))
