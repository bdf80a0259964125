"""Kernels as users write them, each with its launch, its reference and its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special

from tenferro_jax.cuda import InOut, Kernel, Out, Scratch


class Sample(NamedTuple):
    run: Callable
    reference: Callable
    inputs: tuple
    tolerance: float = 0  # relative to the largest element


SAMPLES = {}
_rng = np.random.default_rng(0)


def _normal(*shape, dtype="float32"):
    return _rng.normal(size=shape).astype(dtype)


def _integers(size, high):
    return _rng.integers(0, high, size, "int32")


def sample(reference, *inputs, tolerance=0):
    def register(run):
        SAMPLES[run.__name__] = Sample(run, reference, inputs, tolerance)
        return run

    return register


@sample(lambda x: x.sum(dtype="float64"), np.abs(_normal(10_001)), tolerance=1e-5)
def reduction(x):
    source = """
    template <int Threads> __global__ void total(const float* x, float* out, int n) {
      __shared__ float partial[Threads / 32];
      float sum = 0;
      for (int i = blockIdx.x * Threads + threadIdx.x; i < n; i += gridDim.x * Threads) sum += x[i];
      for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
      if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = sum;
      __syncthreads();
      if (threadIdx.x >= Threads / 32) return;
      sum = partial[threadIdx.x];
      for (int step = Threads / 64; step; step /= 2) sum += __shfl_xor_sync(0xff, sum, step, 8);
      if (threadIdx.x == 0) atomicAdd(out, sum);
    }"""
    out = Out((), "float32", zero=True)
    return Kernel(source, "total<256>")(x, out, x.size, grid=7, block=256)


@sample(np.cumsum, _integers(3000, 100))
def scan(x):
    """In one pass: each block polls for the sum of those with earlier tickets."""
    source = """
    __global__ void scan(const int* x, int* y, unsigned* tickets, volatile int* sums, int n) {
      extern __shared__ int warps[];
      __shared__ int ticket, before;
      if (threadIdx.x == 0) ticket = atomicInc(tickets, ~0u);
      __syncthreads();
      const int i = ticket * blockDim.x + threadIdx.x, lane = threadIdx.x % 32;
      int sum = i < n ? __ldg(x + i) : 0;
      for (int step = 1; step < 32; step *= 2) {
        const int other = __shfl_up_sync(~0u, sum, step);
        if (lane >= step) sum += other;
      }
      if (lane == 31) warps[threadIdx.x / 32] = sum;
      __syncthreads();
      for (int warp = 0; warp < threadIdx.x / 32; ++warp) sum += warps[warp];
      if (threadIdx.x == blockDim.x - 1) {
        while (ticket && sums[ticket - 1] == 0) {}
        before = ticket ? sums[ticket - 1] - 1 : 0;
        sums[ticket] = before + sum + 1;
      }
      __syncthreads();
      if (i < n) y[i] = before + sum;
    }"""
    blocks = -(-x.size // 128)
    arguments = x, Out.like(x), Scratch(4, zero=True), Scratch(4 * blocks, zero=True), x.size
    return Kernel(source, "scan")(*arguments, grid=blocks, block=128, shared_bytes=16)


@sample(lambda x: np.bincount(x, minlength=256), _integers(20_000, 200).astype("uint8"))
def histogram(x):
    source = """
    #include <cstdint>
    __global__ void histogram(const std::uint8_t* x, uint32_t* counts, int n) {
      __shared__ alignas(16) uint32_t local[256];
      for (int i = threadIdx.x; i < 256; i += blockDim.x) local[i] = 0;
      __syncthreads();
      for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        const unsigned alike = __match_any_sync(__activemask(), int(x[i]));
        if (threadIdx.x % 32 == __ffs(alike) - 1) atomicAdd(local + x[i], __popc(alike));
      }
      __syncthreads();
      for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(counts + i, local[i]);
    }"""
    return Kernel(source, "histogram")(x, Out(256, "uint32", zero=True), x.size, grid=5, block=96)


@sample(lambda x: x.transpose(0, 2, 1), _normal(2, 70, 45, dtype="float64"))
def transpose(x):
    source = """
    template <class T> __global__ void transpose(const T* x, T* y, int rows, int columns) {
      __shared__ T tile[32][33];
      x += blockIdx.z * rows * columns, y += blockIdx.z * rows * columns;
      const int top = 32 * blockIdx.y, left = 32 * blockIdx.x, t = threadIdx.x;
      for (int r = threadIdx.y; r < 32; r += blockDim.y)
        if (top + r < rows && left + t < columns) tile[r][t] = x[(top + r) * columns + left + t];
      __syncthreads();
      for (int c = threadIdx.y; c < 32; c += blockDim.y)
        if (left + c < columns && top + t < rows) y[(left + c) * rows + top + t] = tile[t][c];
    }"""
    batch, rows, columns = x.shape
    out, grid = Out((batch, columns, rows), x.dtype), (-(-columns // 32), -(-rows // 32), batch)
    return Kernel(source, "transpose<double>")(x, out, rows, columns, grid=grid, block=(32, 8))


@sample(np.matmul, _normal(50, 70), _normal(70, 33), tolerance=1e-5)
def gemm(a, b):
    source = """
    __global__ void __launch_bounds__(TILE * TILE)
    gemm(const float* __restrict__ a, const float* __restrict__ b, float* c, int m, int n, int k) {
      static __shared__ __align__(16) float as[TILE][TILE], bs[TILE][TILE];
      const int x = threadIdx.x, y = threadIdx.y;
      const int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
      float sum = 0;
      for (int start = 0; start < k; start += TILE) {
        as[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
        bs[y][x] = column < n && start + y < k ? b[(start + y) * n + column] : 0;
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < TILE; ++i) sum = fmaf(as[y][i], bs[i][x], sum);
        __syncthreads();
      }
      if (row < m && column < n) c[row * n + column] = sum;
    }"""
    (m, k), n = a.shape, b.shape[1]
    kernel, grid = Kernel(source, "gemm", options=["-DTILE=16"]), (-(-n // 16), -(-m // 16))
    return kernel(a, b, Out((m, n), a.dtype), m, n, k, grid=grid, block=(16, 16))


def _smoothed(x):
    for _ in range(6):
        x = (np.roll(x, 1) + 2 * x + np.roll(x, -1)) / 4
    return x


@sample(_smoothed, _normal(12 * 64, dtype="float64"), tolerance=1e-14)
def stencil(x):
    """Each block keeps its part in shared memory, and exchanges only the ends."""
    source = """
    #include <cooperative_groups.h>
    namespace cg = cooperative_groups;
    __shared__ double part[66];
    __global__ void smooth(double* x, double2* ends, int steps) {
      const cg::grid_group grid = cg::this_grid();
      const int t = threadIdx.x, b = blockIdx.x, blocks = gridDim.x;
      part[t + 1] = x[grid.thread_rank()];
      for (int step = 0; step < steps; ++step) {
        cg::this_thread_block().sync();
        if (t == 0) ends[b] = make_double2(part[1], part[64]);
        grid.sync();
        if (t == 0) part[0] = ends[(b + blocks - 1) % blocks].y;
        if (t == 1) part[65] = ends[(b + 1) % blocks].x;
        __syncthreads();
        const double next = (part[t] + 2 * part[t + 1] + part[t + 2]) / 4;
        cg::sync(grid);
        part[t + 1] = next;
      }
      x[grid.thread_rank()] = part[t + 1];
    }"""
    launch = {"grid": x.size // 64, "block": 64, "cooperative": True}
    return Kernel(source, "smooth")(InOut(x), Scratch(x.size // 4), 6, **launch)


@sample(lambda x: scipy.special.softmax(x, 1), _normal(9, 100), tolerance=1e-5)
def softmax(x):
    source = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    #include <math_constants.h>
    namespace cg = cooperative_groups;
    __global__ void softmax(const float4* x, float4* y, int rows, int quads) {
      const auto tile = cg::tiled_partition<16>(cg::this_thread_block());
      const int row = blockIdx.x * tile.meta_group_size() + tile.meta_group_rank();
      if (row >= rows) return;
      x += row * quads, y += row * quads;
      float most = -CUDART_INF_F, sum = 0;
      for (int i = tile.thread_rank(); i < quads; i += tile.size())
        most = max(most, fmaxf(fmaxf(x[i].x, x[i].y), fmaxf(x[i].z, x[i].w)));
      most = cg::reduce(tile, most, cg::greater<float>());
      const auto of = [=](float4 v, float scale) {
        return make_float4(scale * __expf(v.x - most), scale * expf(v.y - most),
                           scale * exp(v.z - most), scale * exp(v.w - most));
      };
      for (int i = tile.thread_rank(); i < quads; i += tile.size()) {
        const float4 v = of(x[i], 1);
        sum += v.x + v.y + v.z + v.w;
      }
      sum = cg::reduce(tile, sum, cg::plus<float>());
      for (int i = tile.thread_rank(); i < quads; i += tile.size()) y[i] = of(x[i], 1 / sum);
    }"""
    rows, columns = x.shape
    launch = {"grid": -(-rows // 4), "block": 64}
    return Kernel(source, "softmax")(x, Out.like(x), rows, columns // 4, **launch)


def _in_halves(x, y):
    with np.errstate(over="ignore"):
        fused = (x.astype("float64") * y + 0.5).astype("float16")
        return fused, (x * y).astype("float32").astype(jnp.bfloat16)


_SCALES = np.exp2(_rng.uniform(-14, 12, (2, 2000)))  # subnormal and infinite products too


@sample(_in_halves, *(_normal(2, 2000) * _SCALES).astype("float16"))
def halves(x, y):
    source = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    __global__ void halves(const half2* x, const half2* y, __half2* fused, __nv_bfloat16* product) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      fused[i] = __hfma2(x[i], y[i], __float2half2_rn(0.5f));
      const float2 both = __half22float2(__hmul2(x[i], y[i]));
      product[2 * i] = __float2bfloat16(both.x), product[2 * i + 1] = both.y;
    }"""
    results = Out.like(x), Out(x.shape, jnp.bfloat16)
    return Kernel(source, "halves")(x, y, *results, grid=x.size // 200, block=100)


def _compacted(x):
    kept = [np.pad(row[row > 0], (0, (row <= 0).sum())) for row in x]
    return np.stack(kept), (x > 0).sum(1), np.stack([(x > 0).any(1), (x > -9).all(1)], 1)


@sample(_compacted, _integers((6, 64), 20) - np.arange(0, 24, 4, "int32")[:, None])
def compaction(x):
    source = """
    __global__ void compact(const int* x, int* kept, int* counts, bool* votes) {
      __shared__ struct { int count, any; } warps[2];
      const int value = x[64 * blockIdx.x + threadIdx.x], lane = threadIdx.x % 32;
      const unsigned positive = __ballot_sync(~0u, value > 0);
      const int any = __any_sync(~0u, value > 0);
      if (lane == 0) warps[threadIdx.x / 32] = {__popc(positive), any};
      const int count = __syncthreads_count(value > 0), all = __syncthreads_and(value > -9);
      const int place = __popc(positive & ((1u << lane) - 1)) + threadIdx.x / 32 * warps[0].count;
      if (value > 0) kept[64 * blockIdx.x + place] = value;
      if (threadIdx.x) return;
      counts[blockIdx.x] = count;
      votes[2 * blockIdx.x] = warps[0].any || warps[1].any, votes[2 * blockIdx.x + 1] = all;
    }"""
    results = Out.like(x, zero=True), Out(len(x), "int32"), Out((len(x), 2), bool)
    return Kernel(source, "compact")(x, *results, grid=len(x), block=64)


@sample(np.fft.fft, _normal(3, 256, dtype="float64").view("complex128"), tolerance=1e-14)
def fft(x):
    source = """
    #include <cuComplex.h>
    extern __shared__ __align__(16) char memory[];
    __global__ void fft(cuDoubleComplex* x, int bits) {
      auto* const z = reinterpret_cast<cuDoubleComplex*>(memory);
      const unsigned t = threadIdx.x, n = 1 << bits;
      x += blockIdx.x * n;
      for (unsigned i = t; i < n; i += n / 2) z[__brev(i) >> (32 - bits)] = x[i];
      for (unsigned span = 1; span < n; span *= 2) {
        __syncthreads();
        const unsigned i = t / span * 2 * span + t % span;
        cuDoubleComplex turn;
        sincospi(-double(t % span) / span, &turn.y, &turn.x);
        const cuDoubleComplex a = z[i], b = cuCmul(turn, z[i + span]);
        z[i] = cuCadd(a, b), z[i + span] = cuCsub(a, b);
      }
      __syncthreads();
      memcpy(x + 2 * t, z + 2 * t, 2 * sizeof *z);
    }"""
    rows, n = x.shape
    launch = {"grid": rows, "block": n // 2, "shared_bytes": 16 * n}
    return Kernel(source, "fft")(InOut(x), n.bit_length() - 1, **launch)


_FUNCTIONS = {
    "erfinv(x)": scipy.special.erfinv,
    "erfcinv(x * x)": lambda x: scipy.special.erfcinv(x * x),
    "normcdf(x)": scipy.special.ndtr,
    "normcdfinv(fabs(x))": lambda x: scipy.special.ndtri(abs(x)),
    "rsqrt(2 + x) + rcbrt(2 + x)": lambda x: (2 + x) ** -0.5 + (2 + x) ** (-1 / 3),
    "sinpi(9 * x) + 2 * cospi(9 * x)": lambda x: np.sin(9 * np.pi * x) + 2 * np.cos(9 * np.pi * x),
    "pow(x, 3) + atan2(x, 2.0)": lambda x: x**3 + np.arctan2(x, 2),
    "lgamma(x + 3) + log1p(x)": lambda x: scipy.special.gammaln(x + 3) + np.log1p(x),
    "__double2int_rn(4e9 * x) / 1e9": lambda x: np.rint(4e9 * x).clip(-(2**31), 2**31 - 1) / 1e9,
    "__double2uint_rd(9 * x)": lambda x: np.floor(9 * x).clip(0),
}


@sample(
    lambda x: np.stack([f(x) for f in _FUNCTIONS.values()], 1),
    _rng.uniform(-1, 1, 500),
    tolerance=1e-13,
)
def functions(x):
    source = f"""
    __global__ void functions(const double* xs, double* out) {{
      const double x = xs[blockIdx.x];
      out += blockIdx.x * {len(_FUNCTIONS)};
      {" ".join(f"*out++ = {text};" for text in _FUNCTIONS)}
    }}"""
    out = Out((x.size, len(_FUNCTIONS)), x.dtype)
    return Kernel(source, "functions")(x, out, grid=x.size, block=1)
