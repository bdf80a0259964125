"""gather, scatter and the dynamic slices, against jax.lax on the CPU."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from jax import lax

import tenferro_jax as tj
from tenferro_jax._ops.indexing.gather_scatter import SCATTERS
from tests.support.backends import on_kernels, portably
from tests.support.reference import DTYPES, assert_close, assert_same_bits, random

ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
FIRST_ROW = np.zeros((4, 1), int)


@st.composite
def windows(draw):
    """The operand's shape, indices, dimension numbers, slice sizes and the windows' shape."""
    kinds = draw(
        st.lists(
            st.sampled_from(["collapsed", "offset", "offset", "batching"]), min_size=1, max_size=4
        )
    )
    shape = [draw(st.sampled_from([4, 2, 7, 1])) for _ in kinds]
    sizes = [
        draw(st.integers(1, n)) if kind == "offset" else 1
        for kind, n in zip(kinds, shape, strict=True)
    ]
    collapsed, offset, batching = (
        [i for i, k in enumerate(kinds) if k == kind]
        for kind in ("collapsed", "offset", "batching")
    )
    indexed = [
        axis for axis in draw(st.permutations(collapsed + offset)) if draw(st.integers(0, 3))
    ]

    batch = [(shape[axis], axis) for axis in batching]
    batch += [(n, None) for n in draw(st.lists(st.sampled_from([5, 3, 70, 1, 0]), max_size=2))]
    batch = draw(st.permutations(batch))
    index_batching = [[axis for _, axis in batch].index(axis) for axis in batching]
    rank = len(batch) + len(offset)
    offset_dims = sorted(draw(st.permutations(range(rank)))[: len(offset)])
    window_shape = [n for n, _ in batch]
    for position, axis in zip(offset_dims, offset, strict=True):
        window_shape.insert(position, sizes[axis])

    dtype = draw(st.sampled_from(["int32", "int64", "int8"]))
    values = [0, 0, 0, 1, 1, 2, 3, 6, -1, np.iinfo(dtype).max, np.iinfo(dtype).min]
    indices = np.random.default_rng(0).choice(
        np.array(values, dtype), [*(n for n, _ in batch), len(indexed)]
    )
    fields = tuple(map(tuple, (offset_dims, collapsed, indexed, batching, index_batching)))
    return shape, indices, fields, sizes, window_shape


def tamed(indices):
    """As far out of bounds, but safe from overflow in lax."""
    return np.clip(indices.astype("int64"), -100, 100)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "examples"), [(None, 15), ("clip", 5), ("fill", 20)])
def test_drawn_gathers(mode, examples):  # the first two modes share their kernels
    @seed(str(mode))
    @settings(max_examples=examples)
    @given(windows())
    def check(drawn):
        shape, indices, fields, sizes, _ = drawn
        x = random(np.random.default_rng(0), shape)
        call = {
            "dimension_numbers": lax.GatherDimensionNumbers(*fields),
            "slice_sizes": sizes,
            "mode": mode,
        }
        expected = portably(partial(lax.gather, **call), x, tamed(indices))
        for backend in (on_kernels, portably):
            assert_close(backend(partial(tj.gather, **call), x, indices), expected, 0)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("combine", SCATTERS)
def test_drawn_scatters(combine):
    @seed(combine)
    @settings(max_examples=20 if combine in ("set", "add") else 4)  # the rest address as "add" does
    @given(windows(), st.sampled_from([None, "clip"]))
    def check(drawn, mode):
        shape, indices, fields, _, window_shape = drawn
        assume(indices.shape[-1])  # see the next test
        rng = np.random.default_rng(0)
        x, updates = random(rng, shape, "int64"), random(rng, window_shape, "int64") | 1
        call = {"dimension_numbers": lax.ScatterDimensionNumbers(*fields), "mode": mode}
        # On the CPU, XLA applies the windows in order.
        expected = portably(partial(SCATTERS[combine], **call), x, tamed(indices), updates)
        for backend in (on_kernels, portably):
            assert_same_bits(
                backend(partial(tj.scatter, combine=combine, **call), x, indices, updates), expected
            )

    check()


def test_windows_whose_start_has_no_entries_begin_at_zero(run):
    scatter = partial(tj.scatter, dimension_numbers=lax.ScatterDimensionNumbers((), (0,), ()))
    assert run(scatter, np.zeros(2), np.zeros((5, 0), int), np.ones(5)).tolist() == [5, 0]


@pytest.mark.parametrize(
    ("combine", "dtype"),
    [(c, d) for c in SCATTERS for d in DTYPES if d.kind != "b" or c not in ("add", "mul")],
    ids=str,
)
def test_every_combination_by_every_dtype(rng, combine, dtype):
    operands = (
        random(rng, (9, 3), dtype),
        rng.integers(-1, 10, (20, 1)),
        random(rng, (20, 3), dtype),
    )
    actual = on_kernels(partial(tj.scatter, dimension_numbers=ROWS, combine=combine), *operands)
    assert_close(
        actual,
        portably(partial(SCATTERS[combine], dimension_numbers=ROWS), *operands),
        1e-5 * (dtype.kind in "fc"),
    )


@pytest.mark.jax_free
@pytest.mark.sanitize
@pytest.mark.parametrize(("rows", "width"), [(70_001, 1), (3001, 3), (301, 259)])
def test_runs_of_every_length(rng, rows, width):
    indices = (rng.geometric(0.55, (rows, 1)) - 2).astype("int32")
    x, updates = random(rng, (8, width), "int64"), random(rng, (rows, width), "int64")
    actual = on_kernels(partial(tj.scatter, dimension_numbers=ROWS), x, indices, updates)
    assert_same_bits(
        actual, portably(partial(lax.scatter_add, dimension_numbers=ROWS), x, indices, updates)
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_wild_indices_touch_nothing_else(run, rng, dtype):
    x, updates = random(rng, (5, 40)), random(rng, (4, 40))
    indices = np.array([np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 1, 5, 2], dtype)[:, None]

    def program(x, indices, updates):
        rows = partial(tj.gather, x, indices, lax.GatherDimensionNumbers(*ROWS), (1, 40))
        written = [
            tj.scatter(x, indices, updates, ROWS, combine="set", unique_indices=u)
            for u in (False, True)
        ]
        return rows(), rows(mode="fill", fill_value=-1), written

    clipped, filled, written = run(program, x, indices, updates)
    assert_same_bits(clipped, x[[4, 4, 4, 2]])
    assert_same_bits(filled, np.vstack([np.full((3, 40), -1.0), x[2]]))
    x[2] = updates[3]
    assert_close(written, [x, x], 0)


@pytest.mark.parametrize("starts", [(1, 2), (-2, -100), (100, 0)])
@pytest.mark.parametrize("wraps", [True, False])
def test_dynamic_slices(run, rng, starts, wraps):
    def program(module, x, update, starts):
        options = {"allow_negative_indices": wraps}
        return (
            module.dynamic_slice(x, list(starts), (2, 3), **options),
            module.dynamic_slice(x, starts, (5, 0), **options),
            module.dynamic_update_slice(x, update, starts, **options),
            module.dynamic_update_slice(x[0, 0], update[0, 0], []),
        )

    operands = random(rng, (5, 7)), random(rng, (2, 3)), np.array(starts)
    assert_close(
        run(partial(program, tj), *operands), portably(partial(program, lax), *operands), 0
    )


def test_without_x64(run):
    x, indices = np.arange(6, dtype="float32").reshape(3, 2), np.array([[2], [2], [7]], "int32")
    with jax.enable_x64(False):
        result = run(
            lambda x, i: tj.dynamic_slice(tj.scatter(x, i, x, ROWS), (i[0, 0], 0), (1, 2)),
            x,
            indices,
        )
    assert_same_bits(result, x.sum(0, keepdims=True))


@pytest.mark.parametrize(
    "product",
    [
        lambda x: tj.scatter(np.ones((1, 1)), FIRST_ROW, x[:, None], ROWS, combine="mul")[0, 0],
        lambda x: tj.reduce_prod(x, 0),
    ],
    ids=["scatter", "reduce"],
)
def test_derivatives_of_a_product_with_zero_factors(product):
    rows = np.triu(np.full((4, 4), [2.0, 3, 5, 7]))
    for backend, derivative in ((on_kernels, jax.grad), (portably, jax.hessian)):
        expected = portably(jax.vmap(derivative(lambda x: x[0] * x[1] * x[2] * x[3])), rows)
        assert_close(backend(jax.vmap(derivative(product)), rows), expected)


def test_derivatives_of_a_scattered_product_that_division_cannot_give_are_not_finite(run):
    def product(x):
        return tj.scatter(
            np.ones((1, 1)), np.zeros((3, 1), int), x[:, None], ROWS, combine="mul"
        ).sum()

    assert np.isnan(run(jax.grad(product), np.array([1e-200, 1e-200, 2]))[:2]).all()
    third = jax.jacfwd(jax.hessian(product))
    assert portably(third, np.array([0.0, 3, 2]))[0, 1, 2] == pytest.approx(1)
    assert not np.isfinite(portably(third, np.zeros(3))[0, 1, 2])


@pytest.mark.parametrize("combine", ["max", "mul"])
def test_a_nan_that_no_window_meets_stays_out_of_the_gradient(run, combine):
    def first(x, updates):
        return tj.scatter(x, np.array([[0], [7]]), updates, ROWS, combine=combine)[0, 0]

    gradients = run(jax.grad(first, (0, 1)), np.array([[2], [np.nan]]), np.array([[3], [np.nan]]))
    expected = {"max": [[0, 0], [1, 0]], "mul": [[3, 0], [2, 0]]}[combine]
    assert np.squeeze(gradients).tolist() == expected


def test_the_gradient_of_a_scatter_into_nothing(run):
    def total(updates):
        return tj.scatter(np.ones((0, 3)), FIRST_ROW, updates, ROWS, combine="max").sum()

    assert_same_bits(run(jax.grad(total), np.ones((4, 3))), np.zeros((4, 3)))
