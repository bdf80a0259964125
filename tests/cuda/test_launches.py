"""Users' kernels, running. With no GPU, cuda/test_mock.py runs most of these on a mock driver."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import tenferro_jax as tj
from tenferro_jax._runtime.device import current_target
from tenferro_jax.cuda import InOut, Kernel, Out, PerBatch, Scratch
from tests.support.mock_cuda import real_gpu
from tests.support.raw_kernels import (
    AXPY,
    GRAPHS_ON,
    PTX,
    THRUST,
    WMMA,
    axpy,
    axpy_kernel,
    graphs_on_and_off,
    image_of,
    stalled_stream,
)

pytestmark = pytest.mark.gpu

equal = np.testing.assert_array_equal
RAMP = np.arange(100.0)


def loaded_kernels():
    return next(c for c in tj.cuda.cache_info().resources if (c.name, c.ordinal) == ("kernels", 0))


def test_an_update_leaves_the_callers_array_alone_unless_it_is_donated():
    x, y = jnp.array(RAMP), jnp.ones(100)
    equal(axpy(2, x, y), 2 * RAMP + 1)
    with jax.disable_jit():
        equal(axpy(-0.5, RAMP, y), 1 - RAMP / 2)
    equal(y, 1)
    address = y.unsafe_buffer_pointer()
    result = jax.jit(partial(axpy, 3), donate_argnums=1)(x, y)
    assert result.unsafe_buffer_pointer() == address
    equal(result, 3 * RAMP + 1)


def test_scalars_of_every_type_arrive_bit_for_bit():
    types = {
        "bool": True,
        "signed char": np.int8(-128),
        "unsigned char": np.uint8(255),
        "short": np.int16(-32768),
        "unsigned short": np.uint16(65535),
        "int": np.int32(-(2**31)),
        "unsigned": np.uint32(2**32 - 1),
        "long long": np.int64(-(2**63)),
        "unsigned long long": np.uint64(2**64 - 1),
        "float": np.float32(-0.0),
        "double": np.float64(np.pi),
        "float2": np.complex64(1 - 2j),
        "double2": np.complex128(complex(np.inf, 3)),
    }
    record = np.zeros((), np.dtype([("a", "i1"), ("b", "f8"), ("c", "i4", 2)], align=True))
    record["a"], record["b"], record["c"] = 7, 0.25, (8, 9)
    source = f"""
    struct Record {{ signed char a; double b; int c[2]; }};
    template <class T> __device__ void put(unsigned char*& out, T value) {{
      for (unsigned i = 0; i < sizeof(T); ++i) *out++ = ((unsigned char*)&value)[i];
    }}
    __global__ void echo({"".join(f"{kind} v{i}, " for i, kind in enumerate(types))}
                         Record record, const float* absent, unsigned char* out) {{
      {"".join(f"put(out, v{i}); " for i in range(len(types)))}
      put(out, record.a); put(out, record.b); put(out, record.c[1]); put(out, absent);
    }}"""
    values = [np.asarray(value) for value in types.values()]
    tail = [record["a"], record["b"], record["c"][1], np.int64(0)]
    expected = b"".join(value.tobytes() for value in values + tail)
    for arguments in ([value.item() for value in values], types.values()):
        out = Out(len(expected), "uint8")
        result = Kernel(source, "echo")(*arguments, record[()], None, out, grid=1, block=1)
        assert np.asarray(result).tobytes() == expected


def test_equal_python_numbers_are_different_launches():
    store = Kernel("__global__ void store(double v, double* out) { *out = v; }", "store")
    signs = [np.signbit(store(v, Out((), float), grid=1, block=1)) for v in (0.0, -0.0, 0)]
    assert signs == [False, True, False]


@graphs_on_and_off
def test_results_come_in_order_and_scratch_is_zeroed_for_each_launch(options):
    kernel = Kernel(
        """__global__ void mixed(int* count, double* out, const double* x, char* spare, double* y,
                                 int* total) {
          for (int i = 0; i < 100; ++i) out[i] = x[i] + ++*count, y[i] = x[99 - i];
          *spare = 1, *total = *count;
        }""",
        "mixed",
    )

    @partial(jax.jit, compiler_options=options)
    def call(x):
        x = x + 0.5
        arguments = Scratch(4, zero=True), Out.like(x), x, Scratch(1), InOut(x), Out((), "int32")
        return kernel(*arguments, grid=1, block=1)

    for _ in range(3):
        out, y, total = call(RAMP)
        equal(out, 2 * RAMP + 1.5)
        equal(y, RAMP[::-1] + 0.5)
        assert total == 100


@graphs_on_and_off
def test_an_out_may_start_as_zeros(options):
    kernel = Kernel("__global__ void count(int* out) { out[3 * blockIdx.x] += 1; }", "count")

    def count():
        return kernel(Out(6, "int32", zero=True), grid=2, block=1)

    for call in [count, jax.jit(count, compiler_options=options)] * 3:
        equal(call(), [1, 0, 0] * 2)


@real_gpu
def test_kernels_on_tensor_cores_and_on_thrusts_complex_numbers():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype("float16")
    equal(Kernel(WMMA, "product")(a, b, Out((16, 16), "float32"), grid=1, block=32), a @ b)
    z = (RAMP / 100).astype("float32").view("complex64")
    mixed = Kernel(THRUST, "mix")(2j, InOut(z), grid=1, block=z.size)
    np.testing.assert_allclose(mixed, 1j * np.exp(z) + z.conj() / 2 - (1 + 4j), rtol=1e-5)


def test_empty_arrays_and_grids():
    assert axpy(2, jnp.ones(0), jnp.ones(0)).shape == (0,)
    equal(axpy_kernel(2, jnp.ones(0), InOut(RAMP), 0, grid=1, block=1), RAMP)
    equal(axpy_kernel(2, RAMP, InOut(RAMP), 100, grid=(4, 0), block=32), RAMP)


@pytest.mark.parametrize("method", ["sequential", "sequential_unrolled"])
def test_sequential_vmap(method):
    xs = RAMP.reshape(25, 2, 2)
    twice = jax.vmap(jax.vmap(lambda x: axpy(2, x, RAMP[:25], vmap_method=method), 1), 2)
    equal(twice(xs), 2 * xs.T + RAMP[:25])


def test_one_launch_for_a_batch():
    def whole_batch(x, y):
        launch = {"grid": PerBatch(1), "block": 32, "vmap_method": "broadcast_all"}
        return axpy_kernel(2, x, InOut(y), PerBatch(x.size), **launch)

    xs = RAMP.reshape(5, 4, 5)
    equal(whole_batch(RAMP[:5], RAMP[:5]), 3 * RAMP[:5])
    equal(jax.vmap(jax.vmap(whole_batch, (0, None)), (0, None))(xs, RAMP[:5]), 2 * xs + RAMP[:5])
    equal(jax.vmap(whole_batch, (None, 1))(RAMP[:5], xs[0].T), xs[0] + 2 * RAMP[:5])

    source = """__global__ void shift(const double* x, const double* by, double* out) {
      const int i = blockIdx.y * blockDim.x + threadIdx.x;
      out[i] = x[i] + by[threadIdx.x];
    }"""
    launch = {"grid": (1, PerBatch(1)), "block": 5, "vmap_method": "expand_dims"}
    shift = jax.vmap(lambda x: Kernel(source, "shift")(x, RAMP[:5], Out.like(x), **launch))
    equal(shift(xs[0]), xs[0] + RAMP[:5])


def test_a_kernel_in_scan_inside_shard_map_keeps_its_varying_axes():
    mesh = Mesh(jax.devices()[:2], ("shards",))

    def accumulate(y, x):
        y, _ = jax.lax.scan(lambda y, _: (axpy(1, x, y), None), y, length=3)
        assert jax.typeof(y).manual_axis_type.varying == {"shards"}
        return y

    sharded = jax.shard_map(
        accumulate, mesh=mesh, in_specs=(P("shards"), P()), out_specs=P("shards")
    )
    x = np.ones(100 // mesh.size)
    equal(jax.jit(sharded)(RAMP, x), RAMP + 3)


def test_a_custom_gradient():
    @jax.custom_vjp
    def triple(x):
        return axpy(2, x, x, vmap_method="sequential")

    triple.defvjp(lambda x: (triple(x), None), lambda _, g: (triple(g),))
    gradient = jax.grad(lambda x: jnp.sum(jax.checkpoint(triple)(x) ** 2))
    equal(jax.jit(jax.vmap(gradient))(RAMP.reshape(4, 25)), 18 * RAMP.reshape(4, 25))


def test_a_cubin_runs_like_its_source():
    kernel = Kernel.from_cubin(image_of(AXPY, "axpy<double>").content, "axpy")
    equal(kernel(2.0, RAMP, InOut(RAMP), 100, grid=4, block=32), 3 * RAMP)


@real_gpu
def test_ptx_runs_and_bad_ptx_shows_the_drivers_log():
    def store(ptx):
        return float(Kernel.from_ptx(ptx, "store")(3, Out((), "float32"), grid=1, block=1))

    with pytest.raises(Exception, match=r"(?s)store: the driver refused.*nonsense"):
        store(PTX.replace("ret;", "nonsense;"))
    assert store(PTX) == 3


@real_gpu
@graphs_on_and_off
def test_cub_large_shared_memory_cooperative_launch_and_clusters(options):
    source = """
    #include <cooperative_groups.h>
    #include <cub/block/block_reduce.cuh>
    namespace cg = cooperative_groups;

    __global__ void total(const int* x, int* parts, int* out, int staged) {
      extern __shared__ int stage[];
      for (int i = threadIdx.x; i < staged; i += 128) stage[i] = x[blockIdx.x * staged + i];
      __syncthreads();
      int sum = 0;
      for (int i = threadIdx.x; i < staged; i += 128) sum += stage[staged - 1 - i];
      __shared__ cub::BlockReduce<int, 128>::TempStorage storage;
      sum = cub::BlockReduce<int, 128>(storage).Sum(sum);
      if (threadIdx.x == 0) parts[blockIdx.x] = sum;
      cg::this_grid().sync();
      if (threadIdx.x == 0) out[blockIdx.x] = parts[gridDim.x - 1 - blockIdx.x];
    }

    __global__ void neighbour(int* out) {
    #if __CUDA_ARCH__ >= 900
      __shared__ int mine;
      mine = blockIdx.x;
      const auto cluster = cg::this_cluster();
      cluster.sync();
      out[blockIdx.x] = *cluster.map_shared_rank(&mine, cluster.block_rank() ^ 1);
      cluster.sync();
    #endif
    }"""
    staged = (tj.cuda.session().info.shared_memory_limit - 1024) // 4
    x = np.arange(8 * staged, dtype="int32").reshape(8, staged) % 101

    @partial(jax.jit, compiler_options=options)
    def totals(x):
        launch = {"grid": 8, "block": 128, "shared_bytes": 4 * staged, "cooperative": True}
        return Kernel(source, "total")(x, Scratch(32), Out(8, "int32"), staged, **launch)

    for _ in range(3):
        equal(totals(x), x.sum(1)[::-1])
    if tj.cuda.session().supports("cluster_launch"):
        for cluster in (2, 16):
            call = partial(Kernel(source, "neighbour"), grid=32, block=1, cluster=cluster)
            swapped = jax.jit(partial(call, Out(32, "int32")), compiler_options=options)
            equal([swapped(), swapped()], [np.arange(32) ^ 1] * 2)


@graphs_on_and_off
def test_a_cooperative_grid_beyond_the_device_is_refused_and_the_next_call_works(options):
    @partial(jax.jit, static_argnums=1, compiler_options=options)
    def call(x, grid):
        return axpy_kernel(1, x, InOut(x), 100, grid=grid, block=32, cooperative=True)

    with pytest.raises(Exception, match=r"axpy<double>: a cooperative grid .* grid has 100000"):
        np.asarray(call(RAMP, 100_000))
    equal(call(RAMP, 4), 2 * RAMP)


@real_gpu
def test_limits_of_the_loaded_kernel_are_checked_and_the_next_call_works():
    source = """__global__ void __launch_bounds__(64) small(int* out) {
      __shared__ volatile int used[4096];
      used[threadIdx.x] = 7;
      *out = used[threadIdx.x];
    }"""
    call = partial(Kernel(source, "small"), Out((), "int32"), grid=1)
    with pytest.raises(Exception, match=r"small: block has 128 threads, but .* allow 64"):
        int(call(block=128))
    with pytest.raises(Exception, match=r"small: shared_bytes is \d+ and the kernel declares"):
        int(call(block=64, shared_bytes=tj.cuda.session().info.shared_memory_limit))
    assert call(block=64) == 7


@real_gpu
@graphs_on_and_off
def test_a_slice_is_never_read_through_a_misaligned_vector_pointer(options):
    first = Kernel("__global__ void first(const float4* x, float4* out) { *out = *x; }", "first")

    @partial(jax.jit, static_argnums=1, compiler_options=options)
    def call(x, start):
        return first(x[start : start + 64], Out(4, "float32"), grid=1, block=1)

    x = RAMP.astype("float32")
    try:  # XLA may pass the slice in place, or copy it
        result = np.asarray(call(x, 1))
    except jax.errors.JaxRuntimeError as error:
        assert "parameter 1 points to a type that needs 16-byte alignment" in str(error)
    else:
        equal(result, x[1:5])
    equal(call(x, 4), x[4:8])


def alternate(x):
    """None of the three steps commutes with its neighbours, and all stay exact."""
    x = (3 * x + 1) % 1009
    x = tj.reverse(x, 0)
    return axpy(2, jnp.asarray(RAMP), x)


def alternated(x, steps):
    for _ in range(steps):
        x = ((3 * x + 1) % 1009)[::-1] + 2 * RAMP
    return x


@graphs_on_and_off
@pytest.mark.parametrize("threads", [1, 8])
def test_a_thousand_alternating_steps_stay_in_order(options, threads):
    step = jax.jit(alternate, donate_argnums=0, compiler_options=options)

    def run(seed):
        x = jnp.array(RAMP * seed)
        for _ in range(1000):
            x = step(x)
        return x

    with ThreadPoolExecutor(threads) as pool:
        for seed, x in enumerate(list(pool.map(run, range(threads)))):
            equal(x, alternated(RAMP * seed, 1000))


@graphs_on_and_off
def test_a_thousand_alternating_steps_in_one_program(options):
    def loop(x):
        return jax.lax.fori_loop(0, 1000, lambda _, x: alternate(x), x, unroll=4)

    equal(jax.jit(loop, compiler_options=options)(RAMP), alternated(RAMP, 1000))


@real_gpu
def test_steps_only_enqueue():
    x = alternate(jnp.array(RAMP)).block_until_ready()
    with stalled_stream():
        x = alternate(alternate(x))
        assert not x.is_ready()
    equal(x, alternated(RAMP, 3))


@graphs_on_and_off
def test_many_addresses_through_one_call_site(options):
    call = jax.jit(lambda x: axpy(2, x, x + 1), compiler_options=options)
    inputs = [jnp.array(RAMP + i) for i in range(40)]
    assert len({x.unsafe_buffer_pointer() for x in inputs}) == 40
    order = [*range(40), *np.random.default_rng(0).integers(0, 40, 80)]
    for i, result in [(i, call(inputs[i])) for i in order]:
        equal(result, 3 * (RAMP + i) + 1)


def eventually(condition):
    """XLA lets go of a program on another thread."""
    deadline = time.monotonic() + 20
    while gc.collect() >= 0 and not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def compiled_axpy(shared_bytes, options):
    """Each amount of shared memory loads the kernel anew."""
    call = jax.jit(lambda x: axpy(1, x, x, shared_bytes=shared_bytes), compiler_options=options)
    return call.lower(RAMP).compile()


@graphs_on_and_off
def test_a_kernel_stays_loaded_for_as_long_as_its_program_lives(options):
    program = compiled_axpy(40_004 + 4 * len(str(options)), options)
    equal([program(RAMP), program(RAMP)], [2 * RAMP] * 2)
    tj.cuda.clear_cache()
    gc.collect()
    before = loaded_kernels()
    assert before.entries == 0 and before.retained >= 1
    equal(program(RAMP), 2 * RAMP)
    assert loaded_kernels().misses == before.misses
    del program
    assert eventually(lambda: loaded_kernels().retained < before.retained)


@real_gpu
def test_queued_work_outlives_its_program_and_the_cache():
    program, x = compiled_axpy(39_996, GRAPHS_ON), jnp.array(RAMP)
    program(x).block_until_ready()
    tj.cuda.clear_cache()
    gc.collect()
    with stalled_stream():
        result, before = program(x), loaded_kernels().retained
        del program
        gc.collect()
        assert loaded_kernels().retained == before
    equal(result, 2 * RAMP)


def test_a_program_with_more_kernels_than_the_cache_holds_loads_each_once():
    axpy(1, RAMP, RAMP).block_until_ready()
    before = loaded_kernels()
    count = before.max_entries + 10

    @jax.jit
    def chain(x):
        for number in range(count):
            x = axpy(1, RAMP, x, shared_bytes=4 * (number + 1))
        return x

    equal([chain(RAMP), chain(RAMP)], [(count + 1) * RAMP] * 2)
    after = loaded_kernels()
    assert (after.entries, after.misses) == (after.max_entries, before.misses + count)
    assert after.evictions >= before.evictions + 10 and after.retained >= 10


def integers(*values):
    return np.array(values, np.int64)


def test_a_version_1_launch_still_runs_and_may_end_in_a_list_of_pointers():
    source = """
    struct List { const double* items[3]; };
    extern "C" __global__ void add(double* out, int* zeroed, double scale, List list) {
      *out = *zeroed + scale * (*list.items[0] + *list.items[1]) + (list.items[2] != nullptr);
    }"""
    results = jax.ShapeDtypeStruct((1,), float), jax.ShapeDtypeStruct((1,), "int32")
    payload = {
        "version": np.int64(1),
        "op": "add",
        "kernel": "add",
        "arch": current_target().arch,
        "key": "a version 1 launch",
        "image": image_of(source, "add").content,
        "grid": integers(1, 1, 1),
        "block": integers(1, 1, 1),
        "shared_bytes": np.int64(0),
        "sources": integers(1, 3, 2, 0, 0, 2),
        "positions": integers(0, 1, 8, 0, 1, 0),
        "constants": bytes(8) + np.float64(10).tobytes(),
    }
    out, _ = jax.ffi.ffi_call("tenferro_launch", results)(RAMP[2:3], RAMP[3:4], **payload)
    assert out.tolist() == [50]


@real_gpu
def test_a_version_1_gemm_still_runs():
    tj.matmul(jnp.ones((2048, 2048)), jnp.ones((2048, 2048)))  # loads cuBLAS
    a, b = RAMP[:6], RAMP[:12]
    results = jax.ShapeDtypeStruct((8,), float), jax.ShapeDtypeStruct((1 << 22,), "uint8")
    out, _ = jax.ffi.ffi_call("tenferro_gemm", results)(
        a,
        b,
        version=np.int64(1),
        op="gemm",
        sizes=integers(2, 4, 3, 1),
        operations=integers(0, 0),
        leading=integers(2, 3, 2),
        batch_strides=integers(0, 0, 0),
        scaled=False,
        allow_tf32=False,
    )
    equal(out.reshape(4, 2), b.reshape(4, 3) @ a.reshape(3, 2))
