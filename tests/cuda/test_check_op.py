"""`check_op`. Kernels run on the GPU if there is one, and in the interpreter if not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax.cuda import Kernel, Out
from tenferro_jax.testing import SkippedContext, check_op
from tests.support.backends import has_gpu
from tests.support.mock_cuda import real_gpu
from tests.support.raw_kernels import axpy

X = np.random.default_rng(0).normal(size=64)
KINDS = ["eager", "jit", "donated", "slice", "unaligned", "stack", "scan", "carry"]
KINDS += ["vmap", "jvp", "grad"]


@pytest.fixture(autouse=True)
def interpreted_without_a_gpu():
    with tj.cuda.interpret(not has_gpu()):
        yield


def all_but(*kinds):
    return [kind for kind in KINDS if kind not in kinds]


def kinds_in(report):
    return {title.split("'")[1] for title in report.passed}


def test_a_kernel_passes_and_the_transforms_that_it_lacks_are_named():
    with pytest.warns(SkippedContext) as warned:
        report = check_op(lambda a, x: axpy(a, x, x[::-1]), lambda a, x: x[::-1] + a * x, 0.5, X)
    assert kinds_in(report) == set(KINDS[:-3])
    assert [str(x.message).split()[2] for x in warned] == ["vmap:", "jvp:", "grad:"]
    assert "skipped vmap: axpy<double>: under vmap, a kernel needs a vmap_method" in str(report)
    assert ("graphs" in report.skipped) != any("graphs on" in title for title in report.passed)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::tenferro_jax.testing.SkippedContext")
@pytest.mark.parametrize("numpy", [jnp, np], ids=["jax", "numpy"])
def test_pytrees_of_many_dtypes_pass_against_either_kind_of_reference(numpy):
    def op(xs, rows, *, xp=jnp):
        z = xp.asarray(xs["z"])[xp.asarray(rows)]
        return {"product": z @ xp.conj(z).T * xs["scale"], "count": (rows > 0).sum()}

    xs = {"z": X.view(complex).reshape(4, 8), "scale": np.float32(2)}
    report = check_op(op, lambda *args: op(*args, xp=numpy), xs, np.array([3, 0, 1]))
    assert kinds_in(report) == set(KINDS) - {"carry"}


def with_rules(slope):
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    sine.defjvp(lambda xs, ts: (sine(*xs), slope(*xs) * ts[0]))
    return sine


@pytest.mark.parametrize("reference", [jnp.sin, np.sin], ids=["jax", "numpy"])
@pytest.mark.parametrize("kind", ["jvp", "grad"])
def test_a_wrong_derivative_is_caught(reference, kind):
    x = X.astype("float32")
    assert kinds_in(check_op(with_rules(jnp.cos), reference, x, skip=all_but(kind))) == {kind}
    with pytest.raises(AssertionError, match=f"failed in the context '{kind}'"):
        check_op(with_rules(lambda x: jnp.cos(x).at[5].add(0.1)), reference, x, skip=all_but(kind))


def test_a_custom_vjp_skips_only_the_forward_mode():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (sine(x), x), lambda x, dy: (dy * jnp.cos(x),))
    with pytest.warns(SkippedContext, match=r"skipped jvp: .*Pass skip=\['jvp'\]"):
        assert kinds_in(check_op(sine, np.sin, X, skip=all_but("jvp", "grad"))) == {"grad"}


def test_a_wrong_batching_rule_is_caught():
    double = jax.custom_batching.custom_vmap(lambda x: 2 * x)
    double.def_vmap(lambda size, _, x: (jnp.stack([2 * x[0]] * size), True))
    for x in (X, np.arange(9)):
        with pytest.raises(
            AssertionError, match=r"'vmap' \(vmap with in_axes=\[0\].*are wrong; at"
        ):
            check_op(double, lambda x: 2 * x, x, skip=all_but("eager", "vmap"))


def test_a_kernel_that_assumes_alignment_is_caught_with_no_gpu():
    source = """__global__ void copy(const double* x, double2* y) {
      y[threadIdx.x] = reinterpret_cast<const double2*>(x)[threadIdx.x];
    }"""

    def copy(x):
        return Kernel(source, "copy")(x, Out.like(x), grid=1, block=32)

    message = r"(?s)context 'unaligned' .*misaligned access at element 0 of parameter 1"
    with tj.cuda.interpret(), pytest.raises(AssertionError, match=message):
        check_op(copy, lambda x: x, X, skip=all_but("jit", "unaligned"))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.at[3].add(1e-9), r"1 of the 64 elements of result 0 are wrong; at \(3,\)"),
        (lambda x: x.at[3].set(np.nan), "it is nan"),
        (lambda x: x[None], r"result 0 has shape \(1, 64\), and should have \(64,\)"),
        (lambda x: (x, x), "there are 2 results, and should be 1"),
    ],
)
def test_a_wrong_result_is_described(wrong, message):
    with pytest.raises(AssertionError, match=f"context 'eager': .*{message}"):
        check_op(wrong, lambda x: x, X)


def test_tolerances_can_be_set_and_equal_nans_agree():
    x, only = np.array([np.nan, np.inf, 1, 0]), {"skip": all_but("eager")}
    assert check_op(lambda x: x + 1e-3, lambda x: x, x, atol=2e-3, **only).passed
    assert check_op(lambda x: x * 1.001, lambda x: x, x, rtol=2e-3, **only).passed
    with pytest.raises(AssertionError, match="2 of the 4"):
        check_op(lambda x: x + 1e-3, lambda x: x, x, rtol=1e-4, **only)


def test_a_mistaken_call_is_refused():
    with pytest.raises(TypeError, match="reference must be a function, got ndarray"):
        check_op(jnp.sin, np.sin(X), X)
    with pytest.raises(ValueError, match=r"skip must be a list of some of .*'vmap'"):
        check_op(jnp.sin, np.sin, X, skip="vmap")
    with pytest.raises(ValueError, match="rtol must be None or a number"):
        check_op(jnp.sin, np.sin, X, rtol=-1)
    with pytest.raises(TypeError, match="returns no arrays"):
        check_op(lambda x: None, np.sin, X)
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.jit(lambda x: check_op(jnp.sin, np.sin, x))(X)


@pytest.mark.gpu
@real_gpu
def test_a_bare_ffi_call_with_aliasing_is_caught():
    def identity(ffi_call):
        """This handler does nothing, so the result is right only if it lies on the operand."""
        return lambda x: ffi_call(
            "tenferro_stream", jax.ShapeDtypeStruct(x.shape, x.dtype), input_output_aliases={0: 0}
        )(x)

    x, skip = np.random.default_rng(1).normal(size=(64, 64)), ["vmap", "jvp", "grad"]
    assert kinds_in(check_op(identity(tj.cuda.ffi_call), lambda x: x, x, skip=skip)) == set(
        KINDS[:-3]
    )
    with pytest.raises(AssertionError, match=r"context '(slice|unaligned|stack|scan|carry)'"):
        check_op(identity(jax.ffi.ffi_call), lambda x: x, x, skip=skip)


@pytest.mark.gpu
@real_gpu
def test_one_of_our_own_ops_passes():
    a, b = np.random.default_rng(2).normal(size=(2, 32, 32))
    assert kinds_in(check_op(tj.matmul, jnp.matmul, a, b)) == set(KINDS)
