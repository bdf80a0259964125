"""Kernels and settings that the tests of `tj.cuda` share."""

from contextlib import contextmanager

import jax.numpy as jnp
import pytest

from tenferro_jax._runtime.device import current_target
from tenferro_jax.cuda import InOut, Kernel, Out, session
from tenferro_jax.testing._contexts import GRAPH_OPTIONS
from tests.support import mock_cuda

AXPY = """
template <class T>
__global__ void axpy(T a, const T* x, T* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
"""
axpy_kernel = Kernel(AXPY, "axpy<double>")


def axpy(a, x, y, **options):
    return axpy_kernel(a, x, InOut(y), x.size, grid=-(-x.size // 32), block=32, **options)


PTX = """
.version 8.0
.target sm_75
.address_size 64
.visible .entry store(.param .f32 value, .param .u64 out) {
  .reg .f32 %f;
  .reg .u64 %p;
  ld.param.f32 %f, [value];
  ld.param.u64 %p, [out];
  st.f32 [%p], %f;
  ret;
}
"""


WMMA = """
#include <mma.h>
using namespace nvcuda::wmma;
__global__ void product(const half* a, const half* b, float* c) {
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  load_matrix_sync(left, a, 16), load_matrix_sync(right, b, 16);
  mma_sync(sum, left, right, sum);
  store_matrix_sync(c, sum, 16, mem_row_major);
}"""

THRUST = """
#include <thrust/complex.h>
__global__ void mix(thrust::complex<float> a, thrust::complex<float>* z) {
  z += threadIdx.x;
  *z = 0.5 * thrust::exp(*z) * a + thrust::conj(*z) / 2 - thrust::complex<double>(1, norm(a));
}"""


def image_of(source, name, **options):
    return Kernel(source, name, **options)._program.for_arch(current_target().arch)


GRAPHS_ON, GRAPHS_OFF = GRAPH_OPTIONS["on"], GRAPH_OPTIONS["off"]
graphs_on_and_off = pytest.mark.parametrize(
    "options",
    [{}] if mock_cuda.ACTIVE else [GRAPHS_ON, GRAPHS_OFF],
    ids=lambda options: "off" if options == GRAPHS_OFF else "on",
)

_gate = Kernel(
    """
    __global__ void gate(unsigned long long flag, int* opened) {
      const long long start = clock64();
      while (!(*opened = *(volatile int*)flag) && clock64() - start < 10'000'000'000) {}
    }
    """,
    "gate",
)


@contextmanager
def stalled_stream():
    """Keeps XLA's stream busy for the whole body, and fails if the body waits for that stream.

    Loading a kernel may wait for the device, so run everything in the body once beforehand.
    """
    flag = session().pinned((), "int32").array

    def stall():
        return _gate(flag.ctypes.data, Out((), jnp.int32), grid=1, block=1)

    flag[...] = 1
    stall().block_until_ready()
    flag[...] = 0
    opened = stall()
    try:
        yield
    finally:
        flag[...] = 1
        opened.block_until_ready()
    assert opened == 1, "something waited for XLA's stream"
