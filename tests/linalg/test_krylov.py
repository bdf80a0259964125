"""The Krylov solvers against dense decompositions, on arrays and on block tensors."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tenferro_jax import krylov, sparse
from tenferro_jax.krylov import _lanczos
from tenferro_jax.sparse import BlockTensor, Leg
from tests.support.backends import eagerly_on_kernels, lowered_for_cuda
from tests.support.krylov import dense_largest, dense_lowest, evolved, hermitian, largest, lowest
from tests.support.reference import assert_close, random

both_modes = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])
every_runner = pytest.mark.parametrize(
    ("mode", "runner"),
    [(lambda f: f, nullcontext), (lambda f: f, eagerly_on_kernels), (jax.jit, nullcontext)],
    ids=["eager", "kernels", "jit"],
)


@both_modes
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_lowest_pair_is_found_through_restarts(rng, mode, dtype):
    a, start, eps = hermitian(rng, 150, dtype), random(rng, (150,), "float32"), np.finfo(dtype).eps
    value, vector, residual = jax.device_get(mode(lowest)(a, start))
    assert_close((value, vector), jax.device_get(dense_lowest(a, start)), 500 * eps)
    assert residual < 100 * eps * abs(value) > np.linalg.norm(a @ vector - value * vector)


@both_modes
def test_steps_alone_give_the_best_vector_of_that_space_and_its_residual(rng, mode):
    a, start = hermitian(rng, 40), random(rng, (40,))
    value, vector, residual = mode(partial(lowest, steps=5))(a, start)
    space = np.linalg.qr(np.transpose([np.linalg.matrix_power(a, i) @ start for i in range(5)]))[0]
    assert value == pytest.approx(np.linalg.eigvalsh(space.conj().T @ a @ space)[0], 1e-12)
    assert residual == pytest.approx(np.linalg.norm(a @ vector - value * vector), 1e-12)
    assert np.vdot(start, vector) == pytest.approx(abs(np.vdot(start, vector)))


@pytest.mark.parametrize("solve", [krylov.eigsh, partial(krylov.expm_multiply, t=-1j)])
def test_steps_bound_the_products(rng, solve):
    a, seen = hermitian(rng, 40), []
    solve(lambda x: seen.append(x) or a @ x, random(rng, (40,)), steps=7)
    assert len(seen) == 7


@both_modes
def test_an_invariant_subspace_ends_the_iteration(mode):
    a = np.diag([-5.0, 0, 1, 2, 3, 4])

    def solved(start):
        return [lowest(a, start, steps=n) for n in (None, 5)], evolved(a, start, 0.5).vector

    solve = mode(solved)
    for start, index in ([0, 0, 3.0, 0, 4, 0], 2), ([0, -2.0, 0, 0, 0, 0], 1):
        pairs, exponential = jax.device_get(solve(np.array(start)))
        for value, vector, residual in pairs:
            assert value == pytest.approx(a[index, index]) and residual < 1e-15
            assert_close(vector, np.sign(start[index]) * np.eye(6)[index])
        assert_close(exponential, np.exp(0.5 * a.diagonal()) * start)


@pytest.mark.slow
@both_modes
def test_the_exponential_is_right_at_long_times_and_any_scale(rng, mode):
    a, start, evolve = hermitian(rng, 80), random(rng, (80,)), mode(evolved)
    w, v = np.linalg.eigh(a)
    for t, scale in (0j, 1), (-0.01j, 1), (-30j, 1), (-20 + 1j, 1), (-1j, 1e-120), (2 + 0j, 1e120):
        found, error = jax.device_get(evolve(a * scale, start / scale, t / scale))
        assert_close(found, v @ (np.exp(t * w) * (v.conj().T @ start)) / scale, 1e-12)
        assert error < 1e-11
    assert not evolve(a, 0 * start, 1j).vector.any()


@pytest.mark.parametrize(
    "options", [{"steps": 22}, {"tol": 1e-5}, {"steps": 6, "tol": 1e-8}], ids=str
)
def test_the_exponentials_estimate_bounds_its_error(rng, options):
    a, start = hermitian(rng, 80), random(rng, (80,))
    found, estimate = evolved(a, start, -0.4j, **options)
    error = np.linalg.norm(found - scipy.linalg.expm(-0.4j * a) @ start) / np.linalg.norm(start)
    assert error <= estimate <= min(100 * error, options.get("tol", 1))


@both_modes
def test_a_faint_lower_state_outgrows_the_start(mode):
    w, start = np.r_[-1, 0, np.linspace(1, 100, 200)], np.r_[1e-8, 1, np.full(200, 1e-8)]
    found, estimate = mode(partial(evolved, t=-20.0, tol=1e-6))(np.diag(w), start)
    expected = np.exp(-20 * w) * start
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) <= estimate < 1e-3
    assert evolved(np.diag(w), start, -20.0, steps=3).error > 1


@pytest.mark.parametrize(
    ("a", "start", "t", "message"),
    [
        (np.diag([-1.0, 0, 1]), [1e-20, 1, 1], -60.0, "rounding decides"),
        (np.diag([-1.0, 0, 1]), [0, 1.0, 0], -60.0, "rounding decides"),
        (np.diag([-1.0, 0, 1]), [1.0, 1, 1], -1000.0, "overflows"),
        (np.diag([1.0, 2, 3]), [1.0, 1, 1], -1000.0, "underflows"),
        (np.array([[-2e-6j, 1], [1, 0]]), [1.0, 0], -5e5j, "must be Hermitian"),
    ],
)
def test_an_exponential_that_cannot_be_right_raises(rng, a, start, t, message):
    turn = np.linalg.qr(random(rng, a.shape, "float64"))[0]
    with pytest.raises((ValueError, FloatingPointError), match=message):
        evolved(turn @ a @ turn.T, turn @ start, t)


@both_modes
@pytest.mark.parametrize(("dtype", "faint"), [("float64", 1e-100), ("complex64", 1e-25j)])
def test_a_state_far_below_rounding_is_never_dropped(mode, dtype, faint):
    w, t = np.r_[0, np.linspace(1, 2, 39)], float(np.log(abs(faint))) - 10
    a, evolve = np.diag(w).astype(dtype), mode(evolved)
    for others in 2, 39:  # which span an invariant subspace, or more than a basis holds
        start = np.r_[faint, np.arange(39) < others].astype(dtype)
        if evolve is evolved:
            with pytest.raises(ValueError, match="rounding decides"):
                evolve(a, start, t)
        else:
            assert np.isnan(evolve(a, start, t).vector).all()
        soon = np.asarray(evolve(a, start, -2.0).vector)
        assert_close(soon, np.exp(-2 * a.diagonal()) * start, 100 * np.finfo(dtype).eps)


@every_runner
def test_the_estimate_covers_what_is_below_rounding_or_underflows(mode, runner):
    @mode
    def evolve(h, x, t):
        return krylov.expm_multiply(partial(sparse.tensordot, h, axes=1), x, t)

    for w, start, t, most in (
        ([0, 1, 2], [1e-15, 1, 0], -20.0, 1e-4),
        ([0, 1, 2], [1, 1e-15, 0], -500.0, 1e-11),
        ([0, 1, 2], [1, 1, 1e-100], -500.0, 1e-11),
        ([0, 1, 2], [0, 1, 0], -500.0, 1e-11),
        ([1, 1.01, 1.02], [1, 1, 1], -706.0, 1),
    ):
        with runner():
            h = BlockTensor.from_blocks({(0, 0): np.diag(np.float64(w))})
            found, estimate = evolve(h, BlockTensor.from_blocks({(0,): np.float64(start)}), t)
            expected = np.exp(t * np.array(w)) * start
            error = abs(np.asarray(found.data) - expected).max() / expected.max()
        assert error <= max(estimate, 1e-12) and estimate < most


@pytest.mark.parametrize("runner", [nullcontext, eagerly_on_kernels], ids=["eager", "kernels"])
def test_the_map_and_the_start_may_have_any_scale(rng, runner):
    a, start = hermitian(rng, 4, "float64"), random(rng, (4,), "float64")
    for of_map, of_start in (1e-170, 1e-170), (1e170, 1e160), (1, 1e-200):
        with runner():
            h = BlockTensor.from_blocks({(0, 0): a * of_map})
            x = BlockTensor.from_blocks({(0,): start * of_start})
            matvec = partial(sparse.tensordot, h, axes=1)
            value = krylov.eigsh(matvec, x).value
            later = np.asarray(krylov.expm_multiply(matvec, x, 1 / of_map).vector.data)
        assert value / of_map == pytest.approx(np.linalg.eigvalsh(a)[0], 1e-12)
        assert_close(later / of_start, scipy.linalg.expm(a) @ start, 1e-12)


def test_a_map_may_donate_its_argument():
    start, matvec = jnp.ones(3), jax.jit(lambda x: jnp.arange(1.0, 4) * x, donate_argnums=0)
    assert krylov.eigsh(matvec, start).value == pytest.approx(1) and start.all()


LEG = Leg({0: 4, 1: 7, 2: 3})


@pytest.mark.sanitize
@every_runner
def test_a_block_tensor_stands_for_every_block_that_its_legs_allow(rng, mode, runner):
    structure = sparse.structure([LEG, LEG.conj()])
    mask = np.asarray(BlockTensor(np.ones(structure.size), structure).todense()).reshape(-1) > 0
    a = hermitian(rng, LEG.size**2) * np.outer(mask, mask)
    legs = [LEG, LEG.conj(), LEG.conj(), LEG]
    h = BlockTensor.from_dense(a.reshape((LEG.size,) * 4), sparse.structure(legs))
    one = BlockTensor(random(rng, (16,)), sparse.structure([Leg({0: 4}), Leg({0: 4}, True)]))
    embedding = BlockTensor.from_dense(np.eye(14, 4), sparse.structure([LEG, one.legs[1]]))
    start = sparse.einsum("ai,ij,bj->ab", embedding, one, embedding.conj())
    assert len(start.structure.keys) == 1

    def solve(h, start):
        matvec = partial(sparse.tensordot, h)
        pair = krylov.eigsh(matvec, start, steps=10, tol=1e-6)
        return pair.value, pair.vector, krylov.expm_multiply(matvec, start, -0.1j).vector

    with runner():
        value, vector, later = mode(solve)(h, start)
        vector, later, flat = (np.ravel(x.todense()) for x in (vector, later, start))
    expected = dense_lowest(a, flat)
    assert value == pytest.approx(float(expected[0]), 1e-9)
    assert_close(vector, np.asarray(expected[1]), 1e-4)
    assert_close(later, scipy.linalg.expm(-0.1j * a) @ flat, 1e-12)


@pytest.mark.slow
def test_under_vmap_and_shard_map_and_for_cuda(rng):
    stack = np.stack([hermitian(rng, 30, "float64") for _ in range(2 * jax.device_count())])
    start, mesh = np.ones(30), jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))

    @jax.vmap
    def both(a):
        return lowest(a, start).value, evolved(a, start, 0.1).vector

    expected = np.linalg.eigvalsh(stack)[:, 0], scipy.linalg.expm(0.1 * stack) @ start
    sharded = jax.shard_map(both, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.device_get(jax.jit(sharded)(stack)), expected, 1e-12)
    gradient = jax.grad(lambda x: sum(y.sum() for y in sharded(x)))
    assert "stablehlo.while" in lowered_for_cuda(gradient, stack)


@both_modes
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_largest_pair_of_any_map_is_found_through_restarts(rng, mode, dtype):
    solve, start = mode(largest), random(rng, (50,), dtype)
    turn = scipy.linalg.block_diag([[0, 9], [-9, 0]], np.zeros((48, 48)))
    # A cluster at the top, and a value just below it in magnitude that converges much sooner.
    lure = np.diag([-0.99, *np.linspace(0.5, 1, 49)])
    for a in random(rng, (50, 50), dtype), random(rng, (50, 50), dtype) + turn, lure.astype(dtype):
        value, vector, residual = jax.device_get(solve(a, start))
        assert_close((value, vector), dense_largest(a, start), 1e-10)
        assert residual < 1e-13 * abs(value)


def test_eigs_with_steps_alone_and_in_invariant_subspaces(rng):
    a, start = random(rng, (30, 30)), np.ones(30)
    value, vector, residual = jax.device_get(largest(a, start, steps=5))
    assert residual == pytest.approx(np.linalg.norm(a @ vector - value * vector)) and residual > 0.1
    assert largest(np.zeros((3, 3)), np.ones(3)).value == 0
    assert largest(np.diag([1.0, -2, 9]), np.array([1.0, 1, 0])).value == pytest.approx(-2)
    assert largest(np.diag([-1.0, 1, 0]), np.ones(3)).value == pytest.approx(1)
    with pytest.raises(ValueError, match=r"krylov.eigs: start must have a norm"):
        largest(a, 0 * start)
    with pytest.raises(FloatingPointError, match="infinity or NaN"):
        largest(a * np.nan, start)


def test_eigs_gives_a_periodic_chain_its_positive_value_at_a_loose_tolerance(rng):
    for period in 2, 3, 5, 6:
        a = np.kron(np.roll(np.eye(period), 1, 0), np.ones((30 // period,) * 2))
        a *= rng.uniform(size=a.shape) ** 6
        value = largest(a / a.sum(axis=0), random(rng, (30,)), tol=1e-6).value
        assert value == pytest.approx(1, 1e-4)


@pytest.mark.sanitize
@pytest.mark.parametrize("runner", [nullcontext, eagerly_on_kernels], ids=["eager", "kernels"])
def test_eigs_gives_a_real_map_only_real_block_tensors(rng, runner):
    leg = Leg({0: 6, 1: 9}, fermionic=True)
    structure = sparse.structure([leg, leg.conj()])
    a, start = (BlockTensor(random(rng, (structure.size,)), structure) for _ in range(2))

    def matvec(x):
        assert x.dtype == "float64"
        return sparse.tensordot(a, x, 1)

    with runner():
        value, vector, _ = krylov.eigs(matvec, start, steps=10, tol=1e-10)
        vector = np.asarray(vector.todense())
    assert value == pytest.approx(dense_largest(np.asarray(a.todense()), np.ones(15))[0])
    assert_close(np.asarray(a.todense()) @ vector, complex(value) * vector, 1e-8)
    assert np.linalg.norm(vector) == pytest.approx(1)


FAILURES = [
    (np.triu(np.ones((9, 9))), np.ones(9), ValueError, "must be Hermitian"),
    (np.diag([np.nan, *range(8)]), np.ones(9), FloatingPointError, "infinity or NaN"),
    (np.eye(9), np.zeros(9), ValueError, "finite and not zero"),
]


@pytest.mark.parametrize("steps", [None, 4])
def test_a_failure_raises_or_under_jit_is_nan(steps):
    jitted = jax.jit(lambda a, x: (lowest(a, x, steps=steps), evolved(a, x, 1.0, steps=steps)))
    for a, start, error, message in FAILURES:
        with pytest.raises(error, match=message):
            lowest(a, start, steps=steps)
        pair, exponential = jitted(a, start)
        assert all(np.isnan(x).all() for x in pair)
        if start.any():
            with pytest.raises(error, match=message):
                evolved(a, start, 1.0, steps=steps)
            assert all(np.isnan(x).all() for x in exponential)


def test_one_that_gives_up_says_so(rng, monkeypatch):
    monkeypatch.setattr(_lanczos, "MOST_PRODUCTS", 30)
    a, start = hermitian(rng, 200), random(rng, (200,))
    for solve in lowest, partial(evolved, t=-50j):
        with pytest.raises(RuntimeError, match="has not converged"):
            solve(a, start)
        assert np.isnan(jax.jit(solve)(a, start).vector).all()


ONE_BLOCK = BlockTensor.from_blocks({(0,): np.ones(2)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: krylov.eigsh(np.eye(2), np.ones(2)), "matvec must be a function"),
        (lambda: lowest(np.eye(2), np.ones(2, int)), "start must have one of the dtypes"),
        (lambda: lowest(np.eye(0), np.ones(0)), "start must have an element"),
        (lambda: lowest(np.ones((3, 2)), np.ones(2)), r"keep the shape of start, \(2,\)"),
        (lambda: lowest(np.eye(2), np.ones(2), steps=0), "steps must be at least 1"),
        (lambda: lowest(np.eye(2), np.ones(2), steps=1, tol=0.1), "steps must be at least 2"),
        (lambda: lowest(np.eye(2), np.ones(2), steps=5000), "Give tol instead"),
        (lambda: lowest(np.eye(2), np.ones(2), tol=0), "between 0 and 1"),
        (lambda: evolved(np.eye(2), np.ones(2), np.ones(2)), "t must be a scalar"),
        (lambda: evolved(np.eye(2), np.ones(2), np.inf), "t must be finite"),
        (
            lambda: krylov.eigsh(lambda _: BlockTensor.from_blocks({(1,): np.ones(2)}), ONE_BLOCK),
            "blocks that start lacks",
        ),
        (lambda: krylov.eigsh(BlockTensor.todense, ONE_BLOCK), "must be a BlockTensor"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
