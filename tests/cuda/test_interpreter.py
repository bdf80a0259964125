"""Users' kernels on the CPU: what they give, and the faults that are found in them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import tenferro_jax as tj
from tenferro_jax._runtime import compiler
from tenferro_jax.cuda import CompileError, InOut, Kernel, KernelError, Out, PerBatch, Scratch
from tenferro_jax.cuda._kernel import api
from tests.support import slow
from tests.support.mock_cuda import real_gpu
from tests.support.programs import output_of, python_process
from tests.support.raw_kernels import AXPY, PTX, axpy, axpy_kernel
from tests.support.sample_kernels import SAMPLES

equal = np.testing.assert_array_equal
RAMP = np.arange(100.0)


@pytest.fixture(autouse=True)
def interpreted():
    with tj.cuda.interpret():
        yield


def assert_agree(actual, expected, tolerance):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x).astype(complex), np.asarray(y).astype(complex)
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, 0, tolerance and tolerance * np.abs(y).max())


_WITH_LARGE_HEADERS = "softmax", "halves"  # which NVRTC takes long to read


@pytest.mark.parametrize(
    "name", [*sorted(SAMPLES.keys() - _WITH_LARGE_HEADERS), *slow(*_WITH_LARGE_HEADERS)]
)
def test_a_kernel_gives_its_reference(name):
    run, reference, inputs, tolerance = SAMPLES[name]
    assert_agree(run(*inputs), reference(*inputs), tolerance)
    assert_agree(jax.jit(run)(*inputs), reference(*inputs), tolerance)


@pytest.mark.gpu
@real_gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_a_kernel_gives_what_the_gpu_does(name):
    run, _, inputs, tolerance = SAMPLES[name]
    jitted = jax.jit(run)
    with tj.cuda.interpret():
        on_host = jitted(*inputs)
        assert "tenferro_launch" not in jitted.lower(*inputs).as_text()
    with tj.cuda.interpret(False):
        assert "tenferro_launch" in jitted.lower(*inputs).as_text()
        assert_agree(jitted(*inputs), on_host, tolerance)
        assert_agree(run(*inputs), on_host, tolerance)


def test_it_runs_under_every_transform():
    @jax.custom_vjp
    def triple(x):
        count, grid = PerBatch(x.size), PerBatch(1)
        return axpy_kernel(2, x, InOut(x), count, grid=grid, block=32, vmap_method="broadcast_all")

    triple.defvjp(lambda x: (triple(x), None), lambda _, g: (triple(g),))
    xs = RAMP.reshape(4, 25)
    equal(jax.jit(jax.vmap(jax.grad(lambda x: (triple(x) ** 2).sum())))(xs), 18 * xs)
    equal(jax.vmap(partial(axpy, 2, vmap_method="sequential"))(xs, xs), 3 * xs)
    launch = {"grid": PerBatch(1), "block": 25, "vmap_method": "expand_dims"}
    into_zeros = jax.vmap(
        lambda x: axpy_kernel(2, x, Out.like(x, zero=True), PerBatch(25), **launch)
    )
    equal(into_zeros(xs), 2 * xs)
    total, _ = jax.lax.scan(lambda y, x: (axpy(1, x, y), None), np.zeros(25), xs)
    equal(total, xs.sum(0))
    mesh = Mesh(jax.devices("cpu")[:2], ("rows",))
    equal(
        jax.jit(jax.shard_map(triple, mesh=mesh, in_specs=P("rows"), out_specs=P("rows")))(
            RAMP[:8]
        ),
        3 * RAMP[:8],
    )
    assert jax.jit(partial(axpy, 2))(RAMP[:0], RAMP[:0]).shape == (0,)


def test_values_pass_bit_for_bit_whatever_the_process_has_for_x64():
    x = np.array([np.pi, 5e-324, -0.0, np.inf])
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            result = jax.jit(partial(axpy, 1))(x, x)
            assert np.asarray(result).tobytes() == (2 * x).tobytes()
    finally:
        jax.config.update("jax_enable_x64", True)


def test_threads_may_interpret_at_once():
    def run(a):
        with tj.cuda.interpret():
            return axpy(a, RAMP, RAMP)

    with ThreadPoolExecutor(4) as pool:
        equal(list(pool.map(run, range(40))), np.outer(np.arange(1, 41), RAMP))


def test_it_is_off_unless_it_is_asked_for(monkeypatch):
    x = jax.device_put(RAMP, jax.devices("cpu")[0])
    call = jax.jit(partial(axpy, 2))
    equal(call(x, x), 3 * RAMP)
    with tj.cuda.interpret(False), pytest.raises(RuntimeError, match=r"tj\.cuda\.interpret\(\)"):
        call(x, x)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="TENFERRO_INTERPRET=1"):
            pool.submit(axpy, 2, x, x).result()
        monkeypatch.setenv("TENFERRO_INTERPRET", "1")
        equal(pool.submit(axpy, 2, x, x).result(), 3 * RAMP)
        monkeypatch.setenv("TENFERRO_INTERPRET", "yes")
        with pytest.raises(ValueError, match="TENFERRO_INTERPRET must be 0 or 1"):
            pool.submit(axpy, 2, x, x).result()
    with pytest.raises(TypeError, match=r"Write `with tj\.cuda\.interpret"):
        tj.cuda.interpret(axpy)


X, Y = r"parameter 2 \(`const int\* x`\)", r"parameter 3 \(`int\* y`\)"
BUGS = {
    "y[t] = x[t + 1];": rf"thread \(63, 0, 0\) of block \(0, 0, 0\) reads out of .* 64 of {X}",
    "y[t - 1] = 0;": f"writes out of bounds: element -1 of {Y}, which has 64",
    "y[t] = x[t * 50'000];": f"reads out of bounds: element 50000 of {X}",
    "y[t] = *nothing;": "reads through a null pointer",
    "y[t] = x[(t + 1ll) << 44];": "reads out of bounds, at 0x",
    "memcpy(y, x, 260);": f"reads out of bounds: element 64 of {X}",
    "y[t] = reinterpret_cast<const int4*>(x + 1)->x;": f"misaligned access at element 1 of {X}",
    "y[t] = const_cast<int*>(x)[t] += 1;": f"writes to {X}, which is an input",
    "if (t != 5) y[t] = 0;": f"leaves 1 of the 64 elements of {Y} unwritten, .* element 5",
    "y[t] += x[t];": f"reads element 0 of {Y} before it is written",
    "y[t] = 0, atomicAdd(spare, 1);": r"reads byte 0 of parameter 4 \(`int\* spare`\) before",
    "tile[t] = t, y[t] = tile[63 - t];": "reads element 63 of the shared variable `tile` before",
    "(&tile[0])[t + 1] = 0;": "element 64 of the shared variable `tile`|indexes an array out of",
    "dynamic[t] = 0;": r"writes out of bounds: byte 16 of dynamic shared memory \(shared_bytes\)",
    "int few[4] = {}; few[t] = 1, y[t] = few[x[1]];": r"indexes an array out of .* of kernel\.cu",
    "if (t < 40) __syncthreads();": r"barrier on line \d+, which 24 of the block's 64 threads",
    "if (t % 2) __syncthreads();\nelse __syncthreads();": "while others of its block wait at that",
    "if (t < 8) __syncwarp();\n__syncthreads();": "mask 0xffffffff, which some of those lanes miss",
    "y[t] = __shfl_sync(0xffff, t, 0);": "mask 0x0000ffff, which lacks its lane, 16",
    "y[t] = 1 / x[t];": "divides an integer by zero",
    "y[t] = 1 << x[t];": "shifts by a negative count, or by the type's width",
    "y[t] = 1e9f * x[t];": "casts a float to an integer type that cannot hold it",
    "assert(x[t] < 9);": r"thread \(9, 0, 0\).* fails the assertion `x\[t\] < 9`",
    "y[t] = deep(x, 1 << 30);": "needs more than the interpreter's 256 KiB of stack",
    "reinterpret_cast<void (*)()>(nothing)();": r"crashes \(Segmentation fault\)",
    'asm volatile("mov.u32 %0, %%laneid;" : "=r"(y[t]));': "reaches inline PTX on line",
}
ENDLESS = "while (*(volatile int*)x == 0) {}"
CASES = [*BUGS, "y[t] = x[t];", ENDLESS]
buggy = Kernel(
    """
    __device__ int deep(const int* x, int n) {
      return n ? deep(x, n - 1) ^ deep(x + 1, n - 2) : *x;
    }
    __global__ void buggy(int bug, const int* x, int* y, int* spare, int* nothing) {
      __shared__ int tile[64];
      extern __shared__ int dynamic[];
      const int t = threadIdx.x;
    """
    + "".join(f"if (bug == {i}) {{ {text} }}\n" for i, text in enumerate(CASES))
    + "}",
    "buggy",
)


def run_case(text, x=None):
    x = np.arange(64, dtype="int32") if x is None else x
    arguments = CASES.index(text), x, Out.like(x), Scratch(4), None
    return buggy(*arguments, grid=1, block=64, shared_bytes=16)


@pytest.mark.parametrize("text", BUGS)
def test_a_bug_is_named_and_the_next_launch_works(text):
    with pytest.raises(KernelError, match=f"^buggy: .*(?:{BUGS[text]})"):
        run_case(text)
    equal(run_case("y[t] = x[t];"), np.arange(64))


def test_a_bug_under_jit_raises_with_its_message():
    with pytest.raises(Exception, match=f"buggy: .*{BUGS['y[t] += x[t];']}"):
        np.asarray(jax.jit(partial(run_case, "y[t] += x[t];"))(np.zeros(64, "int32")))


@pytest.mark.slow
def test_an_endless_loop_ends():
    with pytest.raises(KernelError, match="seems to loop for ever"):
        run_case(ENDLESS)


@pytest.mark.slow
def test_ctrl_c_ends_a_launch():
    program = """
import os, signal, threading, numpy as np, tenferro_jax as tj
signal.signal(signal.SIGINT, signal.default_int_handler)
source = "__global__ void k(volatile int* x, int stop) { while (!stop) ++*x; }"
kernel, x = tj.cuda.Kernel(source, "k"), tj.cuda.InOut(np.ones(1, "int32"))
kernel(x, 1, grid=1, block=1)
try:
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    kernel(x, 0, grid=1, block=1)
except KeyboardInterrupt:
    print(kernel(x, 1, grid=1, block=1))
"""
    assert output_of(python_process(program, TENFERRO_INTERPRET="1")) == "[1]\n"


def test_blocks_of_a_cooperative_grid_may_poll_for_later_ones():
    source = """__global__ void relay(volatile int* flags) {
      __shared__ int mine;
      mine = blockIdx.x;
      while (blockIdx.x + 1 < gridDim.x && !flags[blockIdx.x + 1]) {}
      flags[blockIdx.x] = mine + 1;
    }"""
    relay = partial(Kernel(source, "relay"), Out(9, "int32", zero=True), cooperative=True)
    equal(relay(grid=9, block=2), np.arange(1, 10))
    with pytest.raises(ValueError, match="relay: a cooperative grid must fit the device at once"):
        relay(grid=1000, block=1024)


@pytest.mark.slow
def test_the_grids_barrier_needs_a_cooperative_launch_and_every_thread():
    source = """#include <cooperative_groups.h>
    __global__ void k(int*) { if (blockIdx.x) cooperative_groups::this_grid().sync(); }"""
    call = partial(Kernel(source, "k"), Out(0, "int32"), grid=3, block=4)
    with pytest.raises(KernelError, match="barrier on line 2, which needs cooperative=True"):
        call()
    with pytest.raises(KernelError, match="grid's barrier on line 2, which 4 threads never reach"):
        call(cooperative=True)


PLAIN = "__global__ void k(int* out) { *out = 1; }"


def run_once(kernel):
    return kernel(Out(1, "int32"), grid=1, block=1)


def test_what_it_cannot_run_says_so(monkeypatch):
    with pytest.raises(NotImplementedError, match=r"k: .* cannot run <cub/version\.cuh>"):
        run_once(Kernel(f"#include <cub/version.cuh>\n{PLAIN}", "k"))
    with pytest.raises(NotImplementedError, match="not PTX or a cubin"):
        Kernel.from_ptx(PTX, "store")(1.0, Out((), "float32"), grid=1, block=1)
    with pytest.raises(CompileError, match=r"(?s)that the interpreter lacks.*kernel\.cu:2.*__dp4a"):
        run_once(Kernel("__global__ void k(int* out) {\n *out = __dp4a(1, 2, 3); }", "k"))
    with pytest.raises(CompileError, match="NVRTC failed"):  # which the host's compiler would take
        run_once(Kernel(f"int on_the_host() {{ return 1; }}\n{PLAIN}", "k"))
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*/no/such/compiler.*set CXX"):
        run_once(Kernel(PLAIN, "k"))


def test_with_no_nvrtc_it_runs_and_tells_a_wrong_name_from_wrong_source(monkeypatch):
    monkeypatch.setattr(api, "_has_nvrtc", lambda: False)
    monkeypatch.setattr(api, "local_capability", lambda: None)
    monkeypatch.setattr(compiler, "nvrtc", None)
    assert run_once(Kernel(f"// with no NVRTC\n{PLAIN}", "k")) == 1
    with pytest.raises(ValueError, match="no kernel named 'absent'; its kernels are: k"):
        run_once(Kernel(PLAIN, "absent"))
    with pytest.raises(CompileError, match="needs its arguments"):
        run_once(Kernel(AXPY, "axpy"))
    for source, name in ((PLAIN[:-1], "k"), (AXPY, "axpy<int*>")):
        with pytest.raises(CompileError, match=r"(?s)It has a mistake.*kernel\.cu:"):
            run_once(Kernel(source, name))
    with pytest.raises(TypeError, match=r"parameter 1 \(`int\* out`\) points to int32"):
        Kernel(PLAIN, "k")(Out(1, "float32"), grid=1, block=1)


def test_kernels_of_one_name_share_nothing_with_each_other_or_the_c_library():
    source = """
    template <class T> __device__ T last() {
      __shared__ T values[SIZE];
      return values[SIZE - 1] = SIZE;
    }
    extern "C" __global__ void sync(int* out) { *out = last<int>(); }"""
    assert [run_once(Kernel(source, "sync", options=[f"-DSIZE={n}"])) for n in (2, 9)] == [2, 9]


def test_a_build_is_cached_and_follows_its_headers_and_options(monkeypatch, tmp_path):
    (folder := tmp_path / "odd $name").mkdir()
    source = """#include "value.h"
    __global__ void k(int* out) {
    #ifdef TENFERRO_INTERPRET
      *out = VALUE + sizeof TEXT;
    #endif
    }"""
    text = '-DTEXT="; __shared__ asm( $(x)"'

    def run(value):
        (folder / "value.h").write_text(f"#define VALUE {value}")
        kernel = Kernel(source, "k", options=[text], include_dirs=[folder])
        return kernel(Out((), "int32"), grid=1, block=1)

    monkeypatch.setenv("TENFERRO_CACHE_DIR", str(tmp_path))
    assert [run(100), run(200)] == [123, 223]
    tj.cuda.clear_cache()
    before = tj.cuda.cache_info().compiles
    assert run(100) == 123 and tj.cuda.cache_info().compiles == before
