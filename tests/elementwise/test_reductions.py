from functools import partial
from math import prod

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import tenferro_jax as tj
from tests.support.backends import on_kernels, portably, slow_on_the_shim
from tests.support.problems import EXTENTS
from tests.support.reference import DTYPES, assert_close, assert_einsum, random

TWINS = {
    "reduce_sum": lax.reduce_sum,
    "reduce_prod": lax.reduce_prod,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_sum_squares": lambda x, axes: lax.reduce_sum((x * x.conj()).real, axes),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, d) for name in TWINS for d in DTYPES if d.name in tj.capabilities()[name]],
    ids=str,
)
@slow_on_the_shim
def test_every_reduction_by_every_dtype(rng, name, dtype):
    def along_each(reduce, x, empty):
        return reduce(x, (0, 2)), reduce(empty, (1,)), reduce(empty, (0,))

    operands = random(rng, (3, 7, 5), dtype), random(rng, (3, 0), dtype)
    expected = portably(partial(along_each, TWINS[name]), *operands)
    for backend in (on_kernels, portably):
        actual = backend(partial(along_each, getattr(tj, name)), *operands)
        assert_close(actual, expected, 1e-5 * (dtype.kind in "fc"))


def check_sum(rng, shape, axes, dtype):
    x, labels = random(rng, shape, dtype), "abcdefghijkl"[: len(shape)]
    kept = "".join(label for axis, label in enumerate(labels) if axis not in axes)
    assert_einsum(on_kernels(lambda x: tj.reduce_sum(x, axes), x), f"{labels}->{kept}", x)


@pytest.mark.jax_free
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((100_003,), (0,)),
        ((70, 4099), (1,)),
        ((4099, 70), (0,)),
        ((50_001, 3), (0,)),
        ((280_001, 3), (1,)),
        ((2, 280_001), (0,)),
        ((3, 50_001), (1,)),
        ((31, 9, 17, 33), (1, 3)),
        ((31, 9, 17, 33), (0, 2)),
        ((1,), (0,)),
        ((5, 1), (1,)),
        ((5,), ()),
        ((), ()),
    ],
)
def test_each_arrangement_of_threads(rng, shape, axes):
    check_sum(rng, shape, axes, "float32")


@pytest.mark.jax_free
@settings(max_examples=50)
@given(st.lists(EXTENTS, min_size=1, max_size=10), st.data())
@slow_on_the_shim
def test_drawn_shapes(shape, data):
    while prod(shape) > 1 << 19:
        shape.remove(max(shape))
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    check_sum(
        np.random.default_rng(0),
        shape,
        axes,
        data.draw(st.sampled_from(["int32", "int64", "complex128"])),
    )


def test_one_flag_among_many(run):
    flags = np.arange(100_003) == 77_777
    assert run(lambda x, y: (tj.reduce_max(x, 0), tj.reduce_min(y, 0)), flags, ~flags) == (
        True,
        False,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [1024, 4096, 4112, 20_000])
def test_one_flag_in_each_row_is_found_wherever_it_lies(run, rng, length):
    flags = np.zeros((70, length), bool)
    rows = np.arange(0, 70, 2)
    flags[rows, rng.integers(0, length, len(rows))] = True
    assert np.array_equal(run(lambda x: tj.reduce_max(x, 1), flags), flags.any(1))


def test_negative_axes_and_a_bare_integer(run, rng):
    x = random(rng, (3, 4, 5))
    assert_close(
        run(lambda x: (tj.reduce_max(x, -1), tj.reduce_min(x, [-1, 0])), x),
        (x.max(-1), x.min((0, 2))),
    )


def test_a_long_float32_sum_keeps_counting(run):
    assert run(lambda: tj.reduce_sum(jnp.full(1 << 20, 17, "float32"), 0)) == 17 << 20
