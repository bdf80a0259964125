"""Eager calls on block tensors as a GPU runs them: straight on XLA's stream.

Without a GPU they run on the shim, and cuda/test_mock.py runs them again through ffi/.
"""

import ctypes
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import tenferro_jax as tj
from tenferro_jax import krylov, sparse
from tenferro_jax._codegen import launch_of
from tenferro_jax._plan.linalg import choose
from tenferro_jax.cuda._direct import stream as direct
from tenferro_jax.sparse import BlockTensor, Leg, _run
from tenferro_jax.sparse._plan.vectors import plan_vdot
from tenferro_jax.sparse._run.session import SessionRunner
from tenferro_jax.sparse._run.values import OnStream
from tests.support import mock_cuda
from tests.support.backends import eagerly_on_kernels, has_gpu, slow_on_the_shim
from tests.support.reference import assert_close, random

through_ffi = pytest.mark.skipif(not has_gpu(), reason="needs a GPU or the mock driver")


@pytest.fixture(autouse=True)
def stream():
    with eagerly_on_kernels():
        yield _run.eager_runner().stream


def matrix(rng, rows, columns, dtype="float64"):
    structure = sparse.structure([Leg(dict(enumerate(rows))), Leg(dict(enumerate(columns)), True)])
    return BlockTensor(random(rng, (structure.size,), dtype), structure)


def dense(x):
    return np.asarray(x.todense())


def is_on_stream(x):
    return isinstance(x._values, OnStream)


def update(x):
    """What DMRG does with a tensor."""
    square = sparse.einsum("ab,cb->ac", x, x.conj())
    x = krylov.eigsh(partial(sparse.tensordot, -square, axes=1), x, steps=3).vector - 0.5 * x
    u, s, vh, *_ = sparse.split("ab->ak,kb", x, max_rank=4, absorb="left")
    assert is_on_stream(u) and is_on_stream(vh)
    return sparse.tensordot(u, sparse.scale(vh, s, 0), 1)


@pytest.mark.sanitize
def test_new_sizes_need_no_new_kernel_and_no_program_of_xlas(rng, stream, caplog):
    first = dense(update(matrix(rng, [3, 5, 2], [4, 2, 6])))
    x = matrix(rng, [7, 2, 4, 3], [2, 9, 5, 2])
    with (
        jax.log_compiles(),
        mock.patch.object(stream.link, "load", side_effect=AssertionError),
        mock.patch.object(stream.link, "exported", side_effect=AssertionError),
    ):
        y = update(x)
        assert float(sparse.einsum("ab,ab", y, y.conj())) > 0 and first.any()
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_the_first_op_starts_to_compile_a_solvers_kernels(rng, stream, dtype):
    x = matrix(rng, [3, 5], [3, 5], dtype)
    with mock.patch.object(stream, "expect") as expect:
        SessionRunner(stream).compile(plan_vdot("test", x.structure, x.structure), [x.dtype] * 2)
    started = {launch.source for launch in expect.call_args_list[0].args[0]}
    with mock.patch.object(stream, "launch", wraps=stream.launch) as launch:
        krylov.eigsh(partial(sparse.tensordot, x + x.conj().T, axes=1), x, steps=3)
    used = {launch_of(call.args[0]).source for call in launch.call_args_list}
    assert used and used <= started


def test_a_split_and_a_solver_each_wait_once(rng, stream):
    x = matrix(rng, [3, 5], [3, 5])
    x = x + x.conj().T
    with mock.patch.object(stream, "fetch", wraps=stream.fetch) as wait:
        x = x / sparse.einsum("ab,ab", x, x.conj()) / x.norm()
        sparse.split("ab->ak,kb", x, method="qr", normalize=True)
        assert wait.call_count == 0
        sparse.split("ab->ak,kb", x, max_rank=3, absorb="both", normalize=True)
        krylov.eigsh(partial(sparse.tensordot, x, axes=1), x, steps=4)
    assert wait.call_count == 2


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float64", {"max_rank": 30, "absorb": "both", "normalize": True}),
        ("float64", {"max_rank": {0: 2, 2: 40}, "cutoff": 0.01}),
        ("complex128", {"method": "eigh", "max_rank": 11, "absorb": (0.5, 0.5)}),
        ("complex128", {"method": "lq", "normalize": True}),
        ("float32", {"method": "qr"}),
    ],
    ids=str,
)
@slow_on_the_shim
def test_a_split_gives_the_factors_of_a_traced_one(rng, dtype, options):
    if mock_cuda.ACTIVE and dtype != "float64":
        pytest.skip("the shim has run it")
    rows = [35, 1, 18]
    x = matrix(rng, rows, rows if options.get("method") == "eigh" else [17, 3, 40], dtype)
    found = sparse.split("ab->ak,kb", x, **options)
    assert is_on_stream(found.left) and is_on_stream(found.right)
    if "max_rank" in options:
        options = {**options, "max_rank": found.right.legs[0]}
    expected = jax.jit(partial(sparse.split, "ab->ak,kb", **options))(x)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    tolerance = 1e-4 if dtype == "float32" else 1e-11
    assert_close(*jax.device_get([jax.tree.leaves(y) for y in (found, expected)]), tolerance)


@pytest.mark.slow
def test_a_sector_on_which_cusolver_saves_seconds_goes_there(rng, monkeypatch):
    monkeypatch.setattr(choose, "_ALWAYS_OURS", 0)
    monkeypatch.setattr(choose, "_COMPILE_SECONDS", -1)
    x = matrix(rng, [6, 2], [3, 13])
    found, expected = sparse.split("ab->ak,kb", x, max_rank=3), tj.split("ab->ak,kb", dense(x))
    assert_close(np.sort(dense(found.s))[::-1], np.asarray(expected.s[:3]))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_arithmetic_is_numpys(rng, dtype):
    if mock_cuda.ACTIVE and dtype != "float32":
        pytest.skip("the shim has run it")
    x, y = matrix(rng, [50, 3], [45, 2], dtype), matrix(rng, [50, 3], [45, 2], "float32")
    a, b = dense(x), dense(y)
    for found, expected in (
        (x + y, a + b),
        (y - x / 3, b - a / 3),
        (-x.conj(), -a.conj()),
        (x.imag * jnp.int32(2), a.imag * 2),
        (x.real.astype("complex64"), a.real.astype("complex64")),
        (y * 1j / x.norm(), b * 1j / np.linalg.norm(a)),
    ):
        assert is_on_stream(found)
        assert_close(dense(found), expected, 1e-6)
    assert_close(np.asarray(sparse.vdot(x, y)), np.vdot(a, b), 1e-5)
    s = BlockTensor.from_blocks({(0,): np.array([-2, 0, 4], dtype)})
    assert_close(dense(s**-2), np.array([0.25, 0, 0.0625], dtype), 1e-6)
    assert_close(dense(s**0), np.ones(3, dtype), 1e-6)


@pytest.mark.parametrize("scale", [1e-300, 1e-150, 1e150, 1e300])
def test_a_norm_neither_overflows_nor_underflows(rng, scale):
    x = matrix(rng, [2, 3], [4, 1])
    assert float((x * scale).norm()) / scale == pytest.approx(np.linalg.norm(dense(x)), 1e-14)
    r = sparse.split("ab->ak,kb", x * scale, method="qr", normalize=True).right
    assert float(r.norm()) == pytest.approx(1)
    assert np.isnan((x / 0.0 * 0.0).norm()) and (x / 0.0).norm() == np.inf


def test_values_cross_to_jax_without_the_host(rng, stream):
    x = matrix(rng, [2, 3], [4, 1])
    expected, y = -dense(x), -BlockTensor(jnp.asarray(x.data), x.structure)
    with mock.patch.object(stream, "fetch", side_effect=AssertionError):
        block, blocks, whole, data = y[1, 1], y.blocks(), y.todense(), y.data
    assert y.data is data and data.shape == (y.structure.size,) and not data.committed
    assert_close(jax.device_get([block, blocks[0, 0]]), [expected[2:, 4:], expected[:2, :4]], 0)
    assert_close(np.asarray(whole), expected, 0)


def test_a_tensor_with_no_elements_crosses_too():
    empty = BlockTensor.zeros(sparse.structure([Leg({1: 2})] * 2))
    assert (-empty).data.shape == (0,) and empty.norm() == 0 and not dense(empty + empty.T).any()


def test_a_result_passes_into_transforms_and_pickles(rng):
    x = matrix(rng, [2, 3], [4, 1])
    closed_over = -x
    assert_close(dense(jax.jit(lambda y: y + 2.0 * closed_over)(-x)), -3 * dense(x))
    assert_close(dense(jax.grad(lambda y: sparse.vdot(y, -x))(-x)), -dense(x))
    assert_close(dense(pickle.loads(pickle.dumps(-x))), -dense(x), 0)


double = jax.jit(lambda x: 2 * x, donate_argnums=0)


def test_donation_leaves_earlier_results_alone_and_later_uses_raise(rng):
    x = -matrix(rng, [2, 3], [4, 1])
    expected, data = dense(x), x.data
    results = x.conj(), x.transpose(0, 1), x + x
    doubled = double(x)
    for found, factor in zip((*results, doubled), (1, 1, 2, 2), strict=True):
        assert_close(dense(found), factor * expected, 0)
    data.delete()  # where the platform has not taken it
    with pytest.raises(RuntimeError, match="deleted"):
        x + x


def test_threads_share_the_stream_with_jitted_programs(rng):
    def chain(x):
        for _ in range(5):
            x = double(sparse.einsum("ab->ba", x) * 0.5).T + x - x
        return x.norm(), dense(x)

    tensors = [matrix(rng, [2, 3], [4, 1]) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, (norm, found) in zip(tensors, pool.map(chain, tensors), strict=True):
            assert_close((np.asarray(norm), found), (np.linalg.norm(dense(x)), dense(x)))


def test_promotion_is_checked_on_every_call(rng):
    x = matrix(rng, [2], [3])
    y = x.astype("float32").conj()
    assert sparse.einsum("ab,cb", x, y).dtype == "float64"
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        sparse.einsum("ab,cb", x, y)


def test_what_the_stream_does_not_take_is_traced(rng):
    x = matrix(rng, [2, 3], [4, 1])
    with jax.default_device(jax.devices("cpu")[-1]):
        assert not is_on_stream(x.T)
    assert not is_on_stream(x.astype("int32").T)
    stack = jax.vmap(lambda factor: factor * x)(jnp.arange(2.0))
    assert_close(np.asarray((-stack * 2).data), np.outer([0, -2], x.data), 0)


def test_a_result_may_first_reach_jax_inside_shard_map(rng):
    x, mesh = matrix(rng, [2, 13], [11, 1]), jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    negated, spec = -x, jax.P("x")
    scaled = jax.shard_map(
        lambda y: (y[0] * negated).data, mesh=mesh, in_specs=spec, out_specs=spec
    )
    assert_close(np.asarray(jax.jit(scaled)(np.full(1, 2.0))), -2 * np.asarray(x.data), 0)


@through_ffi
def test_dropped_tensors_and_plans_give_their_memory_back(rng):
    def pooled():
        gc.collect()
        return tj.cuda.cache_info().pooled_bytes

    tj.cuda.clear_cache()
    before, x = pooled(), matrix(rng, [3, 5, 2], [4, 2, 6])
    update(x)
    settled = pooled()
    update(x)
    assert pooled() == settled > before
    del x
    tj.cuda.clear_cache()
    assert pooled() == before and tj.cuda.cache_info().plans.entries == 0


@through_ffi
def test_a_small_buffer_is_reused_for_the_next_of_its_size(stream):
    first = stream.empty(1234, np.dtype(float)).address
    other, second = (stream.empty(size, np.dtype(float)) for size in (1233, 1234))
    assert second.address == first != other.address
    assert stream.empty(1234, np.dtype(float)).address != first


def test_a_scalar_of_ours_comes_back_without_being_borrowed(rng, stream):
    x = -matrix(rng, [2, 3], [4, 1])
    length, square = x.norm(), sparse.vdot(x, x)
    with mock.patch.object(stream, "borrow", None):
        scaled = square * x / length
    assert_close(dense(scaled), dense(x) * np.linalg.norm(dense(x)))
    length.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        x / length


@through_ffi
def test_running_out_of_memory_is_an_error_that_leaves_the_device_usable(rng):
    x = BlockTensor.from_blocks({(0,): np.ones(1 << 20)})
    with pytest.raises(MemoryError, match=r"no room for 8,796,093,022,208 more bytes.*smaller"):
        sparse.tensordot(x, x, 0)
    assert sparse.vdot(x, x) == 1 << 20


@through_ffi
def test_dropped_arrays_are_let_go_before_they_fill_the_card(rng, stream):
    x = matrix(rng, [2, 3], [4, 1])
    with mock.patch.object(stream.link, "_most_held", 0):
        arrays = [weakref.ref((x := double(-x)).data) for _ in range(20)]
    # The thread that lets go of them may have taken a few.
    assert sum(y() is not None for y in arrays) < 10


@mock_cuda.mock_only
def test_jaxs_pool_gives_what_the_drivers_cannot(rng):
    from tests.support.mock_cuda.plugin import driver

    x, is_full = matrix(rng, [2, 3], [4, 1]), ctypes.c_int.in_dll(driver, "mock_device_is_full")
    direct.release_direct_memory()
    before, is_full.value = direct.pooled_bytes(), True
    try:
        y = x.T + x.T
    finally:
        is_full.value = False
    assert direct.pooled_bytes() <= before
    assert_close(dense(y), 2 * dense(x).T, 0)
