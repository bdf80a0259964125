"""Eager calls, which launch directly. With no GPU, cuda/test_mock.py runs them on a mock driver."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import tenferro_jax as tj
from tenferro_jax.cuda import InOut, Kernel, Out, Scratch
from tests.support.mock_cuda import real_gpu
from tests.support.raw_kernels import axpy, axpy_kernel, stalled_stream

pytestmark = pytest.mark.gpu

equal = np.testing.assert_array_equal
RAMP = np.arange(100.0)


def test_new_scalars_grids_and_scratch_compile_nothing(caplog):
    source = """__global__ void fill(double a, const double* x, double* y, int* zeros, int* count) {
      if (threadIdx.x == 0) y[blockIdx.x] = a * x[blockIdx.x] + zeros[blockIdx.x];
      if (threadIdx.x + blockIdx.x == 0) *count += gridDim.x * blockDim.x;
    }"""
    x, count = jnp.array(RAMP), jnp.ones((), "int32")

    def fill(n):
        arguments = n / 2, x, Out.like(x, zero=True), Scratch(4 * n, zero=True), InOut(count)
        return jax.device_get(Kernel(source, "fill")(*arguments, grid=n, block=n, shared_bytes=n))

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fill(1)
        assert "Compiling" in caplog.text
        caplog.clear()
        before = tj.cuda.cache_info().compiles
        for n in range(2, 50):
            y, total = fill(n)
            equal(y, n / 2 * RAMP * (n > RAMP))
            assert total == 1 + n * n
    assert "Compiling" not in caplog.text and tj.cuda.cache_info().compiles == before


def test_a_result_is_placed_as_jax_would_place_it():
    assert not axpy(2, RAMP, RAMP).committed
    for device in jax.devices()[:2]:
        result = axpy(2, jax.device_put(RAMP, device), RAMP)
        assert result.committed and result.device == device
        equal(result, 3 * RAMP)
        with jax.default_device(device):
            assert axpy(2, RAMP, RAMP).device == device
    with jax.default_device(jax.devices("cpu")[-1]):
        elsewhere = jnp.array(RAMP)  # and not committed
    equal(axpy(2, elsewhere, elsewhere), 3 * RAMP)


def test_results_of_one_type_have_memory_of_their_own():
    source = "__global__ void k(double* a, double* b, double* c, double* d) "
    kernel = Kernel(source + "{ *a += 1, *b += 2, *c = 3, *d = 4; }", "k")
    x = jnp.zeros(())
    assert kernel(InOut(x), InOut(x), Out.like(x), Out.like(x), grid=1, block=1) == (1, 2, 3, 4)
    assert x == 0


def test_an_array_that_is_stored_by_columns_is_read_by_rows():
    x = jnp.array(RAMP.reshape(4, 25))
    by_columns = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    equal(axpy(2, by_columns, by_columns), 3 * x)


def test_a_launch_that_the_device_refuses_names_the_kernel():
    with pytest.raises(ValueError, match=r"axpy<double>: a cooperative grid must fit"):
        axpy_kernel(1, RAMP, InOut(RAMP), 100, grid=100_000, block=32, cooperative=True)
    equal(axpy(1, RAMP, RAMP), 2 * RAMP)


def test_eager_calls_stay_in_order_with_programs_that_donate():
    step = jax.jit(lambda x: (3 * x + 1) % 1009, donate_argnums=0)

    def run(seed):
        x, expected = jnp.array(RAMP), RAMP
        for a in range(seed, seed + 100):
            x = step(axpy(a, x[::-1], x))
            expected = (3 * (expected + a * expected[::-1]) + 1) % 1009
        equal(x, expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))


@real_gpu
def test_a_result_is_not_ready_before_its_kernel_has_run():
    x = jnp.array(RAMP)
    axpy(1, x, x).block_until_ready()
    with stalled_stream():
        y = axpy(5, x, x)
        assert not y.is_ready()
    equal(y, 6 * RAMP)
