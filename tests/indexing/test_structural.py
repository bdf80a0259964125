"""The ops that move data by static rules. They must keep every bit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tenferro_jax as tj
from tenferro_jax._inspect.capabilities import SAMPLE_CALLS
from tenferro_jax._plan.indexing.views import may_overlap
from tests.support.backends import on_kernels, portably, slow_on_the_shim
from tests.support.reference import DTYPES, assert_close, assert_same_bits, random

MOVERS = [
    "reshape",
    "broadcast_in_dim",
    "extract_diagonal",
    "embed_diagonal",
    "tril",
    "triu",
    "to_contiguous",
    "copy_into",
    "gather",
    "scatter",
    "slice",
    "dynamic_slice",
    "dynamic_update_slice",
    "pad",
    "concatenate",
    "reverse",
    "select",
]


@pytest.mark.jax_free
@pytest.mark.parametrize(
    "dtype",
    [*DTYPES, *map(np.dtype, ("uint8", jnp.bfloat16, jnp.float8_e5m2))],
    ids=str,
)
@slow_on_the_shim
def test_every_bit_of_every_dtype_is_kept(rng, dtype):
    """Moving the numbers 1 to 18 shows where each element must go; 0 stands for zero bits."""
    table = np.frombuffer(bytes(dtype.itemsize) + rng.bytes(18 * dtype.itemsize), dtype)
    table = table.view("uint8") % 2 == 1 if dtype.kind == "b" else table
    numbers = np.arange(1, 19).reshape(2, 3, 3)

    def move_all(x, y):
        return [SAMPLE_CALLS[name](x, y) for name in MOVERS]

    for actual, sources in zip(
        on_kernels(move_all, *table[numbers]), portably(move_all, *numbers), strict=True
    ):
        assert_same_bits(actual, table[sources])


X = np.arange(1.0, 25).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (lambda x: tj.reshape(x, (4, 6)), X.reshape(4, 6)),
        (lambda x: tj.reshape(x, (4, 6), (2, 0, 1)), X.transpose(2, 0, 1).reshape(4, 6)),
        (
            lambda x: tj.broadcast_in_dim(x[:, :1], (2, 5, 3, 4), (0, 2, 3)),
            np.broadcast_to(X[:, None, :1], (2, 5, 3, 4)),
        ),
        (lambda x: tj.broadcast_in_dim(x[0], (4, 1, 3), (2, 0)), X[0].T[:, None]),
        (lambda x: tj.extract_diagonal(x, 0, 2), np.einsum("iji->ij", X[..., :2])),
        (lambda x: tj.extract_diagonal(x, -1, 0), np.einsum("iji->ji", X[..., :2])),
        (lambda x: tj.embed_diagonal(x, 1, 0), np.einsum("ijk,jl->lijk", X, np.eye(3))),
        (lambda x: tj.embed_diagonal(x, 0, 3), np.einsum("ijk,il->ijkl", X, np.eye(2))),
        (lambda x: tj.tril(x, 1), np.tril(X, 1)),
        (lambda x: tj.triu(x, -1), np.triu(X, -1)),
        (lambda x: tj.slice(x, (1, 0, 1), (2, 3, 4), (5, 2, 2)), X[1:, ::2, 1::2]),
        (lambda x: tj.slice(x, (0, 3, 0), (2, 3, 4)), X[:, 3:]),
        (lambda x: tj.reverse(x, (0, -1)), X[::-1, :, ::-1]),
        (lambda x: tj.reverse(x[:, :0], 1), X[:, :0]),
        (lambda x: tj.copy_into(x, -x), X),
        (lambda x: tj.to_contiguous(x, tj.View((1,), (2**70,), 4)), np.array([5.0])),
        (lambda x: tj.to_contiguous(x, tj.View((0,), (1,), 2**70)), np.zeros(0)),
        (
            lambda x: tj.broadcast_multiply(x[0], (2, 0), x[:, 0, 0], (1,), (4, 2, 3)),
            np.einsum("jk,i->kij", X[0], X[:, 0, 0]),
        ),
    ],
)
def test_values(run, ours, expected):
    assert_same_bits(run(ours, X), expected)


@pytest.mark.parametrize(
    "widths", [[3], [0, 2, 0], [2, 0, 1, 300], [1, 2, 3] * 7, [0, 1, 200] * 17, [0, 0]], ids=str
)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenate(run, rng, widths, axis):
    pieces = [np.moveaxis(random(rng, (width, 3, 2)), 0, axis) for width in widths]
    assert_same_bits(run(lambda xs: tj.concatenate(xs, axis), pieces), np.concatenate(pieces, axis))


@pytest.mark.parametrize("dtype", ["bool", "float16", "complex128"])
def test_a_thousand_arrays_are_joined_by_one_kernel(run, rng, dtype):
    pieces = list(rng.integers(0, 2, (1000, 2, 3)).astype(dtype))
    assert len(tj.explain(lambda xs: tj.concatenate(xs, 1), pieces).kernels) == 1
    assert_same_bits(run(lambda xs: tj.concatenate(xs, 1), pieces[:40]), np.hstack(pieces[:40]))


def check_moves(fn, operands, sources):
    """Checks the value and the cotangents. `sources` numbers the elements of all the operands."""
    flat = np.concatenate([x.ravel() for x in operands])
    cotangent = np.arange(1.0, sources.size + 1).reshape(sources.shape)
    expected = np.bincount(sources.ravel(), cotangent.ravel(), flat.size).astype(float)

    def value_and_cotangents(cotangent, *operands):
        result, pullback = jax.vjp(fn, *operands)
        return result, pullback(cotangent)

    for backend in (on_kernels, portably):
        value, cotangents = backend(value_and_cotangents, cotangent, *operands)
        assert_same_bits(value, flat[sources])
        assert_close(np.concatenate([x.ravel() for x in cotangents]), expected)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([3, 1, 0, 6]), st.integers(-4, 4), st.integers(-4, 4), st.integers(0, 2)
        ),
        max_size=3,
    )
)
def test_drawn_pads(axes):
    assume(all(low + high + n + max(n - 1, 0) * interior >= 0 for n, low, high, interior in axes))
    x = random(np.random.default_rng(0), [n for n, *_ in axes])
    config = [tuple(entry) for _, *entry in axes]
    sources = np.asarray(jax.lax.pad(np.arange(x.size).reshape(x.shape), x.size, config))
    check_moves(lambda x, fill: tj.pad(x, fill, config), [x, np.float64(7)], sources)


@st.composite
def views(draw):
    shape = draw(st.lists(st.sampled_from([2, 3, 5, 1, 0]), max_size=4))
    strides = [draw(st.sampled_from([1, -1, 2, 3, 5, -7, 15, 40, 0])) for _ in shape]
    offsets = np.tensordot(np.array(strides, int), np.indices(shape), 1)
    start = draw(st.integers(0, 3)) - offsets.min(initial=0)
    return tj.View(shape, strides, start), offsets + start


@settings(max_examples=300)
@given(views())
def test_overlap_is_decided_exactly(drawn):
    view, offsets = drawn
    assert may_overlap(view) == (len(np.unique(offsets)) < offsets.size)


@pytest.mark.slow
@settings(max_examples=30)
@given(views())
def test_drawn_views(drawn):
    view, offsets = drawn
    rng = np.random.default_rng(0)
    buffer, values = random(rng, offsets.max(initial=0) + 2), random(rng, view.shape)
    check_moves(lambda x: tj.to_contiguous(x, view), [buffer], offsets)
    if not may_overlap(view):
        sources = values.size + np.arange(buffer.size)
        sources[offsets] = np.arange(values.size).reshape(view.shape)
        check_moves(partial(tj.copy_into, dst_view=view), [values, buffer], sources)


@pytest.mark.sanitize
def test_a_copy_between_views_of_different_orders(run, rng):
    source, target = random(rng, 200_000, "float32"), random(rng, 210_000, "float32")
    reading, writing = tj.View((301, 515), (1, 303), 5), tj.View((301, 515), (600, 1), 1)
    result = run(partial(tj.copy_into, src_view=reading, dst_view=writing), source, target)
    target[1:180_601].reshape(301, 600)[:, :515] = (
        source[5 : 5 + 515 * 303].reshape(515, 303)[:, :301].T
    )
    assert_same_bits(result, target)
