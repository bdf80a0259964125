"""What planning block tensors costs, what it keeps, and where it refuses."""

import tracemalloc
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax import sparse
from tenferro_jax._ops.grouped.moves import move_blocks
from tenferro_jax._plan.cache import PlanCache
from tenferro_jax._plan.grouped import gemm, tile_table
from tenferro_jax._plan.grouped.jobs import Jobs
from tenferro_jax._plan.grouped.moves import Moves
from tenferro_jax._plan.problem import Arithmetic
from tenferro_jax._plan.tables import distinct_rows
from tenferro_jax._plan.target import target_for
from tenferro_jax.sparse import BlockTensor, Leg, _run
from tenferro_jax.sparse._plan import matching
from tenferro_jax.sparse._plan.steps import Copy, Recipe
from tenferro_jax.sparse._run.values import InNumPy
from tests.support.backends import eagerly_on_kernels, on_kernels, portably
from tests.support.reference import assert_close, random


def matrix(rng, sizes):
    leg = Leg(dict(enumerate(sizes)))
    structure = sparse.structure([leg, leg.conj()])
    return BlockTensor(random(rng, (structure.size,)), structure)


def test_new_sizes_in_the_same_sectors_match_no_blocks_again(rng):
    sparse.tensordot(x := matrix(rng, [3, 5]), x, 1)
    with mock.patch.object(matching, "distinct", side_effect=AssertionError):
        product = sparse.tensordot(y := matrix(rng, [4, 2]), y, 1)
    assert_close(np.asarray(product.todense()), np.linalg.matrix_power(y.todense(), 2))


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("sides", "is_plain"),
    [((70, 90, 50), True), ((3000, 3010, 3020), False), ((2, 2, 10**6), False)],
)
def test_only_a_brief_product_is_tiled_without_a_search(sides, is_plain):
    jobs, arithmetic = Jobs.of(sides, (0, 0, 0)), Arithmetic((np.dtype("float64"),) * 3)
    sizes = tuple(map(tuple, jobs.block_sizes.tolist()))
    with mock.patch.object(tile_table, "_regions", wraps=tile_table._regions) as search:
        gemm.plan_grouped(
            gemm.GroupedGemm(jobs, sizes, (False,) * 2, arithmetic, True), target_for(90)
        )
    assert search.called != is_plain


@pytest.mark.jax_free
def test_a_full_cache_keeps_most_of_a_sweep_that_nearly_fits():
    cache = PlanCache(100 * 12_096)
    zeros = cache(lambda _: np.zeros(1000))
    for _ in range(5):
        before = cache.usage().misses
        list(map(zeros, range(110)))
    usage = cache.usage()
    assert usage.misses - before < 33 and usage.entries == 100 and usage.bytes <= usage.max_bytes


def test_the_caches_of_plans_are_counted_and_cleared(rng):
    x = matrix(rng, [3, 5])
    sparse.tensordot(x, x, 1), tj.explain(partial(tj.einsum, "ab,bc"), np.eye(99), np.eye(99))
    assert tj.cuda.cache_info().plans.bytes > 0
    tj.cuda.clear_cache()
    assert tj.cuda.cache_info().plans[:2] == (0, 0)


@pytest.mark.jax_free
def test_rows_of_any_width_and_range_are_sorted(rng):
    rows = rng.integers(-(2**31), 2**31, (3, 7))[rng.integers(3, size=(50, 7)), np.arange(7)]
    expected = np.unique(rows, axis=0, return_inverse=True)
    assert_close(distinct_rows(rows), (expected[0], expected[1].reshape(-1)), 0)


MANY = Leg(dict.fromkeys(range(30_000), 1))


def outer_product():
    x = BlockTensor.zeros(sparse.structure([MANY, MANY.conj()]))
    return sparse.tensordot(x, x, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sparse.structure([Leg({0: 1, 1: 1}, symmetry="Z2")] * 26),
            "over 16,777,216 blocks",
        ),
        (outer_product, "over 16,777,216 blocks"),
        (lambda: sparse.structure([MANY, MANY, MANY.conj()]), "sums of their charges"),
        (lambda: sparse.structure([Leg({0: 2**16})] * 4), r"under 2\^48 elements"),
        (lambda: Leg({0: 2**70}), r"under 2\^48"),
        (lambda: BlockTensor.zeros(sparse.structure([MANY] * 4)).todense(), "a dense array must"),
    ],
)
def test_a_limit_is_met_before_memory_is_taken(call, message):
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


def test_many_sectors_that_allow_one_block():
    assert sparse.structure([MANY] * 4).keys == ((0, 0, 0, 0),)
    legs = [MANY, MANY.conj()] * 2
    assert sparse.structure(legs, 2 * 29_999).keys == ((29_999, 0) * 2,)


@pytest.mark.slow
def test_memory_is_linear_in_the_sectors(rng):
    def peak(count):
        tracemalloc.start()
        x = matrix(rng, [2] * count)
        u, _, vh, *_ = sparse.split("ab->ak,kb", x, absorb="left")
        error = sparse.tensordot(u, vh, 1) - x
        assert max(abs(np.asarray(error[key])).max() for key in x.structure.keys) < 1e-13
        taken = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return taken

    assert peak(3000) < 5 * peak(1000)


def weighted_moves():
    """Two 3x20 destinations. The first sums a box and a transposed one, the second has one term."""
    axes = [(3, np.array([20, 20, 1]), 20), (20, np.array([1, 1, 3]), 1)]
    return Moves.of(axes, (np.array([0, 0, 60]), np.array([0, 70, 0])), coefficients=[0.5, -1, 3])


def weighted_sums(x):
    first, second = x[:60], x[60:].reshape(20, 3).T.reshape(-1)
    return jax.numpy.concatenate([0.5 * first + 3 * second, 0 * x[:10], -first])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_copy_carries_coefficients_in_every_runner(rng, dtype):
    def plan():
        recipe = Recipe(120)
        return recipe.giving(None, recipe.add(Copy(0, weighted_moves(), 130)))

    x = random(rng, (120,), dtype)
    with eagerly_on_kernels():
        for runner in _run.HOST, _run.TRACED, _run.eager_runner():
            (found,) = _run.run_on(runner, plan, (), [InNumPy(x)])[1]
            assert_close(found.for_numpy(), np.asarray(weighted_sums(x)), 1e-6)


@pytest.mark.parametrize("run", [portably, on_kernels])
def test_a_weighted_copy_has_a_transpose_and_a_batch(rng, run):
    def gradients(function, x, y):
        return jax.vmap(lambda y: jax.vjp(function, x)[1](y)[0])(y)

    operands = random(rng, (120,)), random(rng, (2, 130))
    found = run(
        partial(gradients, lambda x: move_blocks([x], weighted_moves(), [(130,)])[0]), *operands
    )
    assert_close(found, np.asarray(gradients(weighted_sums, *operands)))
