"""What is checked when a user's kernel is traced and lowered. None of this needs a GPU."""

import os
import subprocess
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax._runtime.device import current_target
from tenferro_jax.cuda import CompileError, InOut, Kernel, Out, Scratch
from tenferro_jax.cuda._kernel.scalars import Mismatch, Scalar, pack
from tenferro_jax.cuda._kernel.signature import Parameter
from tests.support.backends import has_gpu, lowered_for_cuda
from tests.support.raw_kernels import AXPY, PTX, THRUST, WMMA, axpy, axpy_kernel, image_of

X = np.arange(4.0)
X32 = X.astype("float32")


def trace(kernel, *arguments, **launch):
    return jax.eval_shape(lambda: kernel(*arguments, **{"grid": 1, "block": 4, **launch}))


def test_a_launch_is_one_call_in_place_with_no_python():
    text = lowered_for_cuda(partial(axpy, 2), X, X)
    assert text.count("custom_call @") == 1 and "custom_call @tenferro_launch" in text
    assert "output_operand_alias" in text and "version = 2 : i64" in text


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((2, X, InOut(X)), TypeError, r"takes 4 arguments \(T a, const T\* x, .*\), got 3"),
        ((2, X32, InOut(X), 4), TypeError, r"2 \(`const T\* x`\) points to float64; got .*32"),
        ((2, X, Out(4, "int64"), 4), TypeError, r"3 \(`T\* y`\) points to float64; got an Out"),
        ((2, X, X, 4), TypeError, r"3 \(`T\* y`\) is not const.* Pass InOut"),
        ((2, InOut(X), InOut(X), 4), TypeError, r"2 \(`const T\* x`\) is const"),
        ((2, 0, InOut(X), 4), TypeError, r"2 \(`const T\* x`\) is a pointer"),
        ((X[:1], X, InOut(X), 4), TypeError, r"1 \(`T a`\) takes 8 bytes by value"),
        ((2j, X, InOut(X), 4), TypeError, r"1 \(`T a`\) takes a real number; got 2j"),
        ((2, X, InOut(X), 4.0), TypeError, r"4 \(`int n`\) takes an integer"),
        ((2, X, InOut(X), 2**31), ValueError, r"4 \(`int n`\) is int32, which holds -2147483648"),
        ((2, [1.0], InOut(X), 4), TypeError, "argument 2 must be a numeric array.*got list"),
        ((2, X, InOut(1.0), 4), TypeError, "argument 3 must be .*got float"),
        ((2, X, Scratch(32), 4), ValueError, "no argument is an Out or an InOut"),
    ],
)
def test_a_wrong_argument_is_named_and_the_next_call_works(arguments, error, message):
    with pytest.raises(error, match=f"axpy<double>.*{message}"):
        trace(axpy_kernel, *arguments)
    assert trace(axpy_kernel, 2, X, InOut(X), 4).shape == (4,)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"block": (32, 33)}, "block has 1056 threads; the limit is 1024"),
        ({"block": (1, 1, 65)}, r"block is \(1, 1, 65\); the limits are"),
        ({"block": 0}, "block must be at least 1"),
        ({"grid": (1, 65536)}, r"grid is \(1, 65536, 1\); the limits are"),
        ({"grid": 2**32 + 1}, "grid is"),
        ({"grid": 1.5}, "grid must be an integer"),
        ({"grid": (1, 1, 1, 1)}, "up to three"),
        ({"shared_bytes": 1 << 20}, "shared_bytes is 1048576; the limit on sm_"),
        ({"shared_bytes": -1}, "shared_bytes must be at least 0"),
        ({"grid": 3, "cluster": 2}, "must be a multiple of cluster|cluster needs sm_90"),
        ({"grid": 32, "cluster": 32}, "cluster has 32 blocks|cluster needs sm_90"),
        ({"vmap_method": "fast"}, "vmap_method must be one of"),
    ],
)
def test_a_launch_beyond_the_limits_is_refused(launch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(axpy_kernel, 2, X, InOut(X), 4, **launch)


def test_transforms_that_need_the_users_help_say_so():
    with pytest.raises(TypeError, match=r"1 \(`T a`\) .* To pass a traced value"):
        jax.eval_shape(axpy, 2.0, X, X)
    with pytest.raises(TypeError, match="grid must be known when the call is traced"):
        jax.eval_shape(lambda n: axpy_kernel(2, X, InOut(X), 4, grid=n, block=4), 1)
    with jax.enable_x64(False), pytest.raises(TypeError, match="needs jax_enable_x64"):
        jax.eval_shape(lambda: axpy(2, X, X))
    with pytest.raises(NotImplementedError, match="needs a vmap_method"):
        jax.eval_shape(jax.vmap(partial(axpy, 2)), X, X)
    with pytest.raises(TypeError, match=r"no derivative.*custom_vjp"):
        jax.eval_shape(jax.grad(lambda x: axpy(2, x, x).sum()), X)


@pytest.mark.parametrize("method", ["broadcast_all", "expand_dims"])
def test_one_launch_for_a_batch_must_be_told_its_size(method):
    def mapped(count):
        call = lambda x: axpy_kernel(2, x, InOut(x), count, grid=1, block=64, vmap_method=method)  # noqa: E731
        return jax.eval_shape(jax.vmap(call), np.ones((3, 4)))

    assert mapped(tj.cuda.PerBatch(4)).shape == (3, 4)
    with pytest.raises(ValueError, match="nothing tells the kernel its size"):
        mapped(4)


def test_a_kernel_without_types_refuses_an_array_that_jax_would_narrow():
    with jax.enable_x64(False), pytest.raises(TypeError, match="narrow to float32"):
        trace(Kernel.from_ptx(PTX, "store"), 2.0, InOut(X))


def test_another_platform_is_an_error_unless_there_is_a_fallback():
    x = jax.device_put(X, jax.devices("cpu")[0])
    with pytest.raises(RuntimeError, match=r"axpy<double> is a CUDA kernel.*platform cpu"):
        axpy(2, x, x)

    np.testing.assert_array_equal(jax.jit(triple)(x), 3 * X)
    assert "tenferro_launch" in lowered_for_cuda(triple, X)


def triple(x):
    return jax.lax.platform_dependent(x, cuda=lambda x: axpy(2, x, x), default=lambda x: 3 * x)


def test_a_kernel_exports_for_two_platforms_and_the_cpu_needs_its_fallback():
    def exported(fn):
        checks = [jax.export.DisabledSafetyCheck.custom_call("tenferro_launch")]
        export = jax.export.export(jax.jit(fn), platforms=("cpu", "cuda"), disabled_checks=checks)
        return jax.export.deserialize(export(X).serialize())

    on_cpu = jax.device_put(X, jax.devices("cpu")[0])
    program = exported(triple)
    assert "alignments" in program.mlir_module()
    np.testing.assert_array_equal([program.call(on_cpu), program.call(jnp.array(X))], [3 * X] * 2)
    with pytest.raises(Exception, match="tenferro_launch"):
        exported(lambda x: axpy(2, x, x)).call(on_cpu)


def test_explain_lists_kernels_and_extensions_and_not_their_fallbacks():
    def program(x):
        call = tj.cuda.ffi_call("an_extension", jax.ShapeDtypeStruct((2,), "float32"))
        return call(jax.lax.scan(lambda x, _: (triple(x), None), x, length=3)[0])

    explained = tj.explain(program, X)
    assert [(k.op, k.strategy, k.bytes) for k in explained.kernels] == [
        ("axpy<double>", "user's kernel (grid 1, block 32)", 3 * X.nbytes),
        ("an_extension", "FFI call", X.nbytes + 8),
    ]
    assert explained.has_loops and explained.xla_ops == ()
    fallback = partial(jax.lax.platform_dependent, cpu=partial(tj.vdot, X), default=jnp.sum)
    assert tj.explain(fallback, X).kernels == ()


@pytest.mark.slow
@pytest.mark.jax_free
def test_the_headers_of_tensor_cores_and_of_thrusts_complex_numbers_compile():
    assert [p.dtype for p in image_of(WMMA, "product").parameters] == ["float16"] * 2 + ["float32"]
    assert [p.dtype for p in image_of(THRUST, "mix").parameters] == ["complex64"] * 2


@pytest.mark.jax_free
def test_the_compiler_reports_each_parameters_type():
    expected = {  # pointer, const, dtype, lanes, size
        "const U* __restrict__": (True, True, "float64", 1, 8),
        "volatile std::int64_t*": (True, False, "int64", 1, 8),
        "const volatile float4*": (True, True, "float32", 4, 8),
        "const Row*": (True, True, "float32", 1, 8),
        "const __nv_bfloat16*": (True, True, "bfloat16", 1, 8),
        "const cuda::std::complex<float>*": (True, True, "complex64", 1, 8),
        "const void*": (True, True, "None", 1, 8),
        "Incomplete*": (True, False, "None", 1, 8),
        "char*": (True, False, "None", 1, 8),
        "Point": (False, False, "None", 1, 8),
        "Pair": (False, False, "complex128", 1, 16),
        "Mode": (False, False, "int16", 1, 2),
        "__half": (False, False, "float16", 1, 2),
        "size_t": (False, False, "uint64", 1, 8),
    }
    source = f"""
    #include <cstdint>
    #include <cuda/std/complex>
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #define T not a type
    using Row = float[4];
    struct Incomplete;
    struct Point {{ float x; int label; }};
    struct Pair {{ double re, im; }};
    enum class Mode : short {{ kPlain }};
    namespace ns {{
    template <class U, int N> __global__ void __launch_bounds__(N) k({", ".join(expected)}) {{}}
    }}"""
    parameters = image_of(source, "ns::k<double, 32>").parameters
    found = {p.declaration: (p.pointer, p.const, str(p.dtype), p.lanes, p.size) for p in parameters}
    assert found == expected


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("dtype", "fits", "refused"),
    [
        ("bool", [True, 0, np.True_], [2, -1, 0.0]),
        ("int8", [-128, 127, np.int64(5), True], [128, -129, 1.0, np.uint8(200)]),
        ("uint64", [0, 2**64 - 1], [-1, 2**64, np.float64(1)]),
        ("float16", [65504, np.inf], [1e5]),
        (
            "float32",
            [0.1, 3, np.nan, -np.inf, np.float64(1e-60)],
            [1e39, 10**400, 1j, np.str_("1")],
        ),
        ("complex64", [1, 1.5, complex(np.inf, 1)], [1e39j, complex(np.inf, 1e39)]),
    ],
)
def test_a_scalar_is_converted_or_refused(dtype, fits, refused):
    parameter = Parameter(np.dtype(dtype).itemsize, pointer=False, dtype=np.dtype(dtype))
    for value in fits:
        assert pack(value, parameter) == np.array(value).astype(dtype).tobytes()
    for value in refused:
        with pytest.raises(Mismatch):
            pack(value, parameter)


@pytest.mark.jax_free
def test_a_structs_padding_does_not_reach_the_program():
    inner = np.dtype([("a", "i1"), ("b", "i4")], align=True)
    dtype = np.dtype([("c", "i1"), ("d", inner, 2)], align=True)
    noisy = np.frombuffer(b"\xff" * dtype.itemsize, dtype)[0]
    assert Scalar.of(noisy).value.tobytes() == b"\xff\0\0\0" + b"\xff\0\0\0\xff\xff\xff\xff" * 2
    with pytest.raises(Mismatch, match="takes 24 bytes, not 20"):
        pack(noisy, Parameter(24, pointer=False))


def test_ptx_and_cubins_are_checked_by_count_and_size():
    source = """struct Table { char bytes[5000]; };
    extern "C" __global__ void store(float value, float* out) {}
    extern "C" __global__ void large(Table, char, float* out) {}"""
    cubin, out = image_of(source, "store").content, Out((), "float32")
    for kernel in (Kernel.from_cubin(cubin, "store"), Kernel.from_ptx(PTX.encode(), "store")):
        assert trace(kernel, 1.5, out).dtype == "float32"
        with pytest.raises(TypeError, match=r"store takes 2 arguments .* got 1"):
            trace(kernel, out)
        with pytest.raises(TypeError, match=r"parameter 1.* takes 4 bytes, not 8"):
            trace(kernel, np.float64(1), out)
        with pytest.raises(TypeError, match=r"parameter 1.* takes 4 bytes by value"):
            trace(kernel, X, out)
    large = Kernel.from_cubin(cubin, "large")
    assert trace(large, np.zeros((), [("bytes", "u1", 5000)]), 255, out).shape == ()
    with pytest.raises(ValueError, match="parameter 2 is uint8"):
        trace(large, np.zeros((), [("bytes", "u1", 5000)]), 256, out)


@pytest.mark.jax_free
def test_what_is_not_a_whole_image_never_reaches_the_driver():
    cubin = image_of(AXPY, "axpy<double>").content
    for length in range(0, len(cubin), 97):
        with pytest.raises(ValueError, match=r"not a cubin|truncated"):
            Kernel.from_cubin(cubin[:length], "axpy")
    with pytest.raises(ValueError, match=r"goes to Kernel\.from_ptx"):
        Kernel.from_cubin(PTX.encode(), "store")
    for text in (cubin, AXPY):
        with pytest.raises(ValueError, match="not PTX"):
            Kernel.from_ptx(text, "axpy")


def test_a_missing_name_lists_the_kernels_that_there_are():
    source = AXPY + "namespace ns { __global__ void other(int*) {} } __device__ void helper() {}"
    for name in ("absent", "helper", "other"):
        with pytest.raises(ValueError, match=f"named '{name}'; its kernels are: axpy, ns::other"):
            trace(Kernel(source, name))
    with pytest.raises(CompileError, match=r"needs its arguments, as in 'axpy<float>'"):
        trace(Kernel(source, "axpy"))
    with pytest.raises(ValueError, match="its kernels are: axpy, ns::other"):
        Kernel.from_cubin(image_of(source, "axpy<float>").content, "absent")
    with pytest.raises(ValueError, match="its kernels are: store"):
        Kernel.from_ptx(PTX, "absent")


def test_a_compile_error_shows_the_log_with_the_users_line():
    source = "__global__ void k(int* out) {\n  *out = nonsense;\n}"
    with pytest.raises(CompileError, match=r'\(2\): error: identifier "nonsense" is undefined'):
        trace(Kernel(source, "k"), Out(1, "int32"))
    assert trace(Kernel(source, "k", options=["-Dnonsense=1"]), Out(1, "int32")).shape == (1,)


@pytest.mark.jax_free
@pytest.mark.parametrize(
    "name", ["", "k)) x; int y((k", "k\n#error", "../k", "k<int>, k<int>", "k<int/**/>", "k<'", "é"]
)
def test_a_name_must_be_a_name(name):
    with pytest.raises(ValueError, match=r"name must be a C\+\+ name"):
        Kernel(AXPY, name)


@pytest.mark.jax_free
@pytest.mark.parametrize(
    "option", ["--time=log.csv", "--pre-include=a.h", "-DA=1\n#error", "-G -w", "-dlto", "a.cu"]
)
def test_an_option_must_be_a_known_one(option):
    with pytest.raises(ValueError, match="is not accepted"):
        Kernel(AXPY, "axpy<float>", options=[option])


@pytest.mark.jax_free
def test_accepted_options_reach_the_compiler():
    arch = current_target().arch
    source = "static_assert(__cplusplus > 201703 && TWICE(N) == 8);" + AXPY
    options = "--std=c++20", "-DN=4", "-DTWICE(x)=(2 * x)", "--use_fast_math", f"-arch={arch}"
    assert image_of(source, "axpy<float>", options=options).content
    with pytest.raises(ValueError, match="options ask for -arch=sm_50, but the GPU is"):
        image_of(AXPY, "axpy<float>", options=["-arch=sm_50"])
    with pytest.raises(TypeError, match="options must be a list"):
        Kernel(AXPY, "axpy<float>", options="-G")
    with pytest.raises(ValueError, match="is not a folder"):
        Kernel(AXPY, "axpy<float>", include_dirs=["/no/such/folder"])


@pytest.mark.jax_free
@pytest.mark.parametrize("include", ['#include "a/b.h"', "#define NAME <a/b.h>\n#include NAME"])
def test_editing_a_header_compiles_the_kernel_again(tmp_path, include):
    (folder := tmp_path / "odd $name" / "a").mkdir(parents=True)
    (folder / "b.h").write_text('#include "c.h"\n__global__ void k(Value* out) {}')
    for kind, dtype in (("float", "float32"), ("int", "int32")):
        (folder / "c.h").write_text(f"using Value = {kind};")
        (parameter,) = image_of(include, "k", include_dirs=[folder.parent]).parameters
        assert (parameter.dtype, parameter.declaration) == (dtype, "Value* out")


@pytest.mark.jax_free
@pytest.mark.parametrize(
    "include",
    [
        '/* why */ #include "c.h"',
        '#include "é.h"',
        '#define NAME "c.h"\n#include NAME',
        "#include OPTION",
    ],
)
def test_an_edit_is_seen_however_the_header_is_included(tmp_path, include):
    (tmp_path / "b.h").write_text(include + "\n__global__ void k(Value* out) {}", "utf-8")
    for kind, dtype in (("float", "float32"), ("int", "int32")):
        (tmp_path / ("é.h" if "é" in include else "c.h")).write_text(f"using Value = {kind};")
        image = image_of(f'#include "{tmp_path}/b.h"', "k", options=['-DOPTION="c.h"'])
        assert image.parameters[0].dtype == dtype


def test_a_kernel_that_has_been_called_follows_its_header(tmp_path):
    (header := tmp_path / "value.h").write_text("using Value = float;")
    source = '#include "value.h"\n__global__ void k(Value* out) {}'
    kernel, out = Kernel(source, "k", include_dirs=[tmp_path]), Out(1, "float32")
    assert trace(kernel, out).shape == (1,)
    header.write_text("using Value = int;")
    with pytest.raises(TypeError, match="points to int32"):
        trace(kernel, out)


def test_an_out_that_jax_narrows_says_so():
    with jax.enable_x64(False), warnings.catch_warnings(action="error"):
        assert Out(4, float) == Out.like(X) == Out(4, "float32")
        with pytest.warns(UserWarning, match="Out of float64 needs jax_enable_x64"):
            assert Out(4, np.float64).dtype == "float32"


def test_a_ptx_double_takes_no_array():
    with pytest.raises(TypeError, match=r"parameter 1 .* takes 8 bytes by value"):
        trace(Kernel.from_ptx(PTX.replace("f32", "f64"), "store"), X, Out((), float))


def test_caches_count_and_clear(monkeypatch, tmp_path):
    monkeypatch.setenv("TENFERRO_CACHE_DIR", str(tmp_path))

    def counted():
        before = tj.cuda.cache_info()
        image_of(AXPY, "axpy<short>")
        compiles, hits, disk_hits = np.subtract(tj.cuda.cache_info(), before)
        return compiles, hits, disk_hits

    assert [counted(), counted()] == [(1, 0, 0), (0, 1, 0)]
    assert tj.cuda.cache_info().bytes > 1000
    tj.cuda.clear_cache()
    assert (tj.cuda.cache_info().entries, tj.cuda.cache_info().bytes) == (0, 0)
    assert counted() == (0, 1, 1)
    tj.cuda.clear_cache(disk=True)
    assert counted() == (1, 0, 0)


def test_another_process_lowers_the_same_program(tmp_path):
    program = """
import hashlib, jax, numpy as np, tenferro_jax as tj
source = "namespace { __device__ int n; __global__ void k(int* out) { *out = n++; } }"
call = jax.jit(lambda: tj.cuda.Kernel(source, "k")(tj.cuda.Out(1, "int32"), grid=1, block=1))
text = call.trace().lower(lowering_platforms=("cuda",)).as_text()
print(hashlib.sha256(text.encode()).hexdigest())
"""

    def digest(cache):
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "TENFERRO_CACHE_DIR": str(cache)}
        return subprocess.check_output([sys.executable, "-c", program], env=environment)

    assert digest(tmp_path / "one") == digest(tmp_path / "other")


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_with_no_gpu_there_are_no_devices():
    assert not tj.cuda.gpu_available() and tj.cuda.devices() == []
    with pytest.raises(RuntimeError, match="session needs a CUDA device"):
        tj.cuda.session()
    assert Out.like(jnp.ones((2, 3), "int8")) == Out((2, 3), np.int8)
