"""`accelerate` and `autoray_backend` change a program's speed, and nothing else."""

from functools import partial

import autoray
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenferro_jax as tj
from tests.support.backends import slow_on_the_shim
from tests.support.methods import forcing
from tests.support.programs import primitive_counts
from tests.support.reference import assert_close, random

thin_svd = partial(jnp.linalg.svd, full_matrices=False)


def in_a_block(fn, **options):
    def call(*args):
        with tj.autoray_backend(**options):
            return fn(*args)

    return call


def is_rewritten(fn, *args):
    counts = primitive_counts(fn, *args)
    return counts["tenferro_decompose"] + counts["tenferro_leading"] > 0


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_the_gradient_by_a_tiny_column(run, side):
    def entry(a):
        q = jnp.linalg.qr(a)[0]
        return q[2, 1] * q[1, 1]

    gradient = (
        jax.grad(tj.accelerate(entry)) if side == "inside" else tj.accelerate(jax.grad(entry))
    )
    a = np.float32([[1, 0], [0, 1e-7], [0, 0]])
    assert is_rewritten(gradient, a) and run(gradient, a)[2, 1] == pytest.approx(1e7)


def test_the_gradient_of_a_polynomial_fit(run):
    def residual(x):
        q, y = jnp.linalg.qr(jnp.vander(x, 5))[0], jnp.sin(jnp.arange(len(x), dtype=x.dtype) / 5)
        return jnp.sum((y - q @ (y @ q)) ** 2)

    x, gradient = np.linspace(1, 100, 30), jax.grad(tj.accelerate(residual))
    with jax.default_matmul_precision("highest"):
        expected, found = jax.grad(residual)(x), run(gradient, x.astype("float32"))
    assert is_rewritten(gradient, x)
    assert np.abs(found - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (5, 5), (2, 50, 35)], ids=str)
@slow_on_the_shim
def test_a_qr_is_lapacks(rng, run, dtype, shape):
    a = random(rng, shape, dtype)
    a[..., 1:, 0] = 0  # LAPACK reflects such a column only if it is complex
    a[..., 1] *= 1e-30 if dtype == "float32" else 1e-150
    with forcing("kernels"):
        fn = tj.accelerate(partial(jnp.linalg.qr, mode="complete"))
        assert is_rewritten(fn, a)
        q, r = run(fn, a)
    expected, scales = np.linalg.qr(a, "complete"), np.abs(a).max(-2, keepdims=True)
    assert_close((q, r / scales), (expected.Q, expected.R / scales), 100 * np.finfo(dtype).eps)


def _complete_and_reduced(qr, svd, a):
    return qr(a, mode="complete")[0][:, :3] @ qr(a)[1]


def _full_and_thin(qr, svd, a):
    u, (_, s, vh) = svd(a, full_matrices=True)[0], svd(a, full_matrices=False)
    return (u[:, :3] * s) @ vh + u[:, 3:] @ (u[:, 3:].T @ a)


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("rebuilt", [_complete_and_reduced, _full_and_thin])
@slow_on_the_shim
def test_the_factors_of_two_calls_fit_together(rng, run, rebuilt, rank):
    a = random(rng, (6, rank)) @ random(rng, (rank, 3))
    through_autoray = (partial(autoray.do, f"linalg.{name}") for name in ("qr", "svd"))
    for fn in (
        tj.accelerate(partial(rebuilt, jnp.linalg.qr, jnp.linalg.svd)),
        in_a_block(partial(rebuilt, *through_autoray)),
    ):
        assert is_rewritten(fn, a)
        assert_close(run(fn, a), a)


@pytest.mark.parametrize(
    "left",
    [
        jax.custom_batching.sequential_vmap(thin_svd),
        tj.accelerate(thin_svd, decompositions=False),
        partial(lax.linalg.svd, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR),
    ],
)
def test_a_call_that_is_left_takes_its_like_with_it(left):
    def both(a, b):
        return left(a.T), thin_svd(a), thin_svd(b), jnp.linalg.svdvals(a)

    decisions = tj.explain(tj.accelerate(both), np.ones((6, 3)), np.ones((7, 3))).decisions
    assert sum(x.count for x in decisions if "could be combined" in x.reason) == 1
    assert sum(x.count for x in decisions if x.rewritten) == 2


def _rebuilt_entry(svd, keep, at, a):
    u, s, vh = svd(a)
    return ((u[:, :keep] * s[:keep]) @ vh[:keep])[at]


@slow_on_the_shim
def test_the_gradient_near_a_tie_under_autoray(run):
    entry = partial(_rebuilt_entry, partial(autoray.do, "linalg.svd"), 2, (0, 1))
    gradient, a = in_a_block(jax.grad(entry)), np.diag(np.float32([1, 1.00001]))
    assert is_rewritten(gradient, a)
    assert_close(run(gradient, a), np.float32([[0, 1], [0, 0]]), 0.02)


@slow_on_the_shim
def test_the_gradient_near_a_tie_at_the_cut_and_its_nan_at_one(run):
    gradient = jax.grad(tj.accelerate(partial(_rebuilt_entry, thin_svd, 2, (1, 2))))
    near, at = (np.diag(np.float32([2, 1, x, 0.1])) for x in (0.999995, 1))
    assert is_rewritten(gradient, near)
    assert run(gradient, near)[1, 2] == pytest.approx(99864.6, 1e-4)
    assert np.isnan(run(gradient, at)).any()


@slow_on_the_shim
def test_a_second_derivative_through_a_loop(rng):
    def loss(a):
        def step(x, _):
            u, s, vh = thin_svd(jnp.linalg.qr(x)[0] + x)
            return (u * jnp.tanh(s)) @ vh, None

        return jnp.sin(lax.scan(step, a, length=2)[0]).sum()

    a = random(rng, (3, 2))
    found, expected = (jax.jit(jax.jacrev(jax.grad(f)))(a) for f in (tj.accelerate(loss), loss))
    assert_close(found, expected)


@slow_on_the_shim
def test_broadening_holds_for_its_block_and_its_thread():
    def loss(a):
        w, v = autoray.do("linalg.eigh", a)
        return _rebuilt_entry(partial(autoray.do, "linalg.svd"), 2, (0, 1), a) + w[0] * v[0, 0]

    gradient = jax.grad(loss)
    assert np.isfinite(in_a_block(gradient, broadening=1e-12)(jnp.eye(2))).all()
    assert np.isnan(in_a_block(in_a_block(gradient), broadening=1e-12)(jnp.eye(2))).any()
    apart = jnp.array([[2, 0.3], [0.1, 1]])
    assert_close(in_a_block(gradient, broadening=1e-20)(apart), gradient(apart))


def test_a_function_that_the_user_registered_is_kept():
    stock = autoray.get_lib_fn("jax", "linalg.qr")
    autoray.register_function("jax", "linalg.qr", lambda a: np.linalg.qr(np.asarray(a)))
    try:
        assert type(in_a_block(partial(autoray.do, "linalg.qr"))(jnp.eye(2)).Q) is np.ndarray
    finally:
        autoray.register_function("jax", "linalg.qr", stock)


@pytest.mark.parametrize("name", ["linalg.svd", "linalg.expm", "linalg.norm", "sum"])
def test_the_named_backend_has_jaxs_functions(rng, name):
    x = jnp.asarray(random(rng, (3 if name == "linalg.expm" else 6, 3)))
    assert_close(*(autoray.do(name, x, like=like) for like in ("tenferro_jax", "jax")), 0)


@pytest.mark.parametrize("hermitian", [True, False])
def test_the_rank_of_singular_matrices(rng, run, hermitian):
    factors = rng.integers(-4, 5, (200, 3, 2)).astype(float)
    rank = partial(jnp.linalg.matrix_rank, hermitian=hermitian)
    assert run(tj.accelerate(rank), np.array([[1.0, 2], [2, 4]])) == 1
    stack, exact = factors @ factors.mT, np.linalg.matrix_rank(factors)
    assert np.sum(run(tj.accelerate(rank), stack) != exact) <= np.sum(rank(stack) != exact)


def test_the_entropy_of_tiny_eigenvalues(run):
    def entropy(density):
        w = jnp.linalg.eigvalsh(density)
        return -jnp.sum(w * jnp.log(w))

    weights = np.exp(-2.0 * np.arange(24))
    assert run(tj.accelerate(entropy), np.diag(weights / weights.sum())) == pytest.approx(
        0.45845, 1e-5
    )


@pytest.mark.parametrize("keep", [768, 12])
@slow_on_the_shim
def test_the_small_values_of_a_diagonal_matrix(run, keep):
    values = np.float32(10 ** -np.minimum(12 * np.arange(768) / keep, 20))
    fn = tj.accelerate(lambda a: jnp.linalg.svdvals(a)[:keep])
    np.testing.assert_allclose(run(fn, np.diag(values)), values[:keep], rtol=2e-7)


def gates_on(state, gates):
    for gate in gates:
        state = jnp.einsum("Bb,abc->aBc", gate, state)
    return state


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "gate", "entry"),
    [("float32", 1e-12, 1e30), ("complex64", 1e15, 1e-30), ("float64", 1e-120, 1e300)],
)
@slow_on_the_shim
def test_joined_gates_stay_in_range(run, dtype, gate, entry):
    gates, state = (
        np.stack([gate * np.eye(2)] * 4).astype(dtype),
        np.full((64, 2, 512), entry, dtype),
    )
    fn, expected = tj.accelerate(gates_on, min_bytes=0), entry * gate * gate * gate * gate
    assert primitive_counts(fn, state, gates)["tenferro_balanced"] == 1
    np.testing.assert_allclose(run(fn, state, gates), expected, rtol=1e-5)
    in_order = partial(tj.einsum, "yaz,ba,cb,dc,ed->yez", optimize=False)
    np.testing.assert_allclose(run(in_order, state, *gates), expected, rtol=1e-5)
    gradient = run(jax.grad(lambda gates: fn(state, gates)[0, 0, 0].real), gates)
    np.testing.assert_allclose(gradient[:, 0, 0], expected / gate, rtol=1e-5)


def test_joined_gates_under_vmap_and_transposition(rng):
    state, gates = random(rng, (64, 2, 512)), random(rng, (2, 3, 2, 2)) * [[[[1e-100]]], [[[1]]]]
    fn = tj.accelerate(gates_on, min_bytes=0)
    found, expected = (jax.vmap(f, (None, 0))(state, gates) for f in (fn, gates_on))
    np.testing.assert_allclose(found, expected, rtol=1e-8)

    def transposed(f):
        return jax.linear_transpose(lambda gate: f(state, [gate, *gates[1]]), gates[1, 0])(state)

    assert_close(transposed(fn), transposed(gates_on))
