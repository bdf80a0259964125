"""Emulated and complex TF32 products: their kernels, their errors and when they are chosen."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings

import tenferro_jax as tj
from benchmarks.cases.factors import KINDS, normwise_error, rows_of
from tenferro_jax._codegen import launch_of
from tenferro_jax._plan.contraction import choose, cublas
from tenferro_jax._plan.contraction.real import complex_tf32, emulated, three_products
from tenferro_jax._plan.network import divisions
from tenferro_jax._plan.problem import CLOSELY_EMULATED, EMULATED, TF32, THREE_PRODUCTS
from tenferro_jax._plan.target import target_for
from tenferro_jax._runtime.compiler import compile_source
from tenferro_jax._runtime.device import current_target
from tests.support import shim, slow, slow_rows
from tests.support.backends import execute, lowered_for_cuda, on_kernels, portably
from tests.support.problems import Case, cases
from tests.support.programs import array
from tests.support.reference import assert_close, random
from tests.support.rounding import native_product, truncating_gemms

F32, C64, C128 = "float32", "complex64", "complex128"
NAMES = "lhs", "rhs"
MATMUL = partial(tj.matmul, precision="emulated")


def case_of(spec, extents, dtype, compute, *options):
    return Case(spec, extents, (dtype,) * 3, *options, compute=compute)


def emulate(rows, columns, compute=EMULATED):
    """As for a result that fills the GPU, where chunks are longest."""
    extents = {"i": len(rows), "j": len(columns), "k": rows.shape[1]}
    problem = case_of("ik,jk->ij", extents, rows.dtype, compute).problem
    plan = emulated.plan(problem, replace(current_target(), multiprocessors=0), NAMES)
    return execute(plan, {"lhs": rows, "rhs": columns}).reshape(len(rows), -1)


def strategies(fn, *args):
    return [kernel.strategy for kernel in tj.explain(fn, *args).kernels]


def emulations(fn, *args):
    return sum("emulated, high parts" in strategy for strategy in strategies(fn, *args))


SCATTERED = "kbil,jlbk->ibj", {"b": 3, "i": 37, "j": 11, "k": 7, "l": 83}


@pytest.mark.jax_free
@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "scaling"), [(F32, 0), (C64, 2)])
def test_an_emulated_product_in_padded_chunks(dtype, scaling):
    case = case_of(*SCATTERED, dtype, EMULATED, (True, True), scaling)
    plan = emulated.plan(case.problem, current_target(), NAMES)
    assert "chunks" in plan.steps[-2].kernel.strategy
    with shim.misaligned():
        case.check(plan)


@pytest.mark.jax_free
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("spec", "conjugate", "scaling", "steps"),
    [
        ("bikl,bklj->bij", (False, True), 0, 2),
        ("bikl,bjkl->bji", (False, False), 0, 2),
        ("bikl,bklj->bij", (True, False), 2, 4),
        ("kbil,jlbk->ijb", (False, False), 0, 4),
    ],
)
def test_a_complex_tf32_product_as_a_real_one(spec, conjugate, scaling, steps):
    case = case_of(spec, SCATTERED[1], C64, TF32, conjugate, scaling)
    plan = complex_tf32.plan(case.problem, current_target(), NAMES)
    assert len(plan.steps) == steps
    case.check(without_tf32(plan))


@pytest.mark.jax_free
@pytest.mark.sanitize
@pytest.mark.parametrize(("conjugate", "scaling"), [((False, True), 0), ((True, False), 2)])
def test_a_complex128_product_as_three_real_ones(conjugate, scaling):
    case = case_of(*SCATTERED, C128, THREE_PRODUCTS, conjugate, scaling)
    case.check(three_products.plan(case.problem, current_target(), NAMES))


def test_three_real_products_are_used_only_if_asked_for_and_faster():
    def is_used(side, precision):
        matrix = array(side, side, dtype=C128)
        ops = (
            partial(tj.matmul, precision=precision),
            partial(tj.einsum, "ij,jk", precision=precision),
        )
        return {"three real products" in "".join(strategies(op, matrix, matrix)) for op in ops}

    assert is_used(4096, "3m") == {True}
    assert is_used(512, "3m") == is_used(4096, "highest") == {False}
    assert is_used(4096, "emulated") == is_used(4096, "BF16_BF16_F32_X3") == {False}


def without_tf32(plan):
    """So that a GPU's result can be held to full precision."""
    gemm = next(x for x in plan.steps if isinstance(x.kernel, cublas.Gemm))
    exact = replace(gemm, kernel=replace(gemm.kernel, uses_tf32=False))
    return replace(plan, steps=tuple(exact if x is gemm else x for x in plan.steps))


@pytest.mark.slow
@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("dtype", "compute"), [(F32, EMULATED), (C64, EMULATED), (C64, TF32), (C128, THREE_PRODUCTS)]
)
@settings(max_examples=8)
@given(cases(most_products=1 << 22))
def test_drawn_products(dtype, compute, case):
    case = replace(case, dtypes=(dtype,) * 3, compute=compute)
    assume(cublas.suits_cublas(case.problem))
    method = {EMULATED: emulated, TF32: complex_tf32, THREE_PRODUCTS: three_products}[compute]
    case.check(without_tf32(method.plan(case.problem, current_target(), NAMES)))


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("dtype", "length", "compute"),
    [
        (F32, 4096, EMULATED),
        *slow_rows((C64, 1024, EMULATED), (F32, 64, EMULATED), (F32, 4096, CLOSELY_EMULATED)),
    ],
)
def test_the_error_is_within_its_bound_though_sums_are_truncated(rng, dtype, length, compute):
    for kind in KINDS:
        rows, columns = (rows_of(kind, rng, (n, length), dtype) for n in (24, 16))
        with truncating_gemms():
            error = normwise_error(emulate(rows, columns, compute), rows, columns)
        native = normwise_error(native_product(rows, columns.T), rows, columns)
        assert error <= compute.error * native, kind


@pytest.mark.slow
@pytest.mark.jax_free
def test_the_error_does_not_grow_with_the_sums_length(rng):
    def relative_error(length):
        rows, columns = (rows_of("gaussian", rng, (n, length), F32) for n in (24, 16))
        with truncating_gemms():
            return normwise_error(emulate(rows, columns), rows, columns) * length**0.5

    assert relative_error(1 << 16) < 1.2 * relative_error(4096)


@pytest.mark.jax_free
def test_small_integers_and_the_ends_of_the_range_are_exact(rng):
    rows, columns = (rng.integers(-9, 10, (n, 4096)).astype(F32) for n in (24, 16))
    rows[:3] *= np.float32([[2.0**120], [2.0**-149], [0]])
    columns[:2] *= np.float32([[2.0**-140], [2.0**120]])
    with np.errstate(over="ignore"):
        expected = (rows.astype(float) @ columns.T.astype(float)).astype(F32)
    np.testing.assert_array_equal(emulate(rows, columns), expected)


@pytest.mark.jax_free
@pytest.mark.parametrize("dtype", [F32, *slow(C64)])
def test_infinities_and_nan_are_those_of_a_native_product(rng, dtype):
    length = 4096 if dtype == F32 else 1024
    rows, columns = (rows_of("gaussian", rng, (n, length), dtype) for n in (24, 16))
    values = [np.inf, -np.inf, np.nan, 0, 1e-30, -1e-30, 1e30 if dtype == F32 else 3]
    rows[:7, 5] = columns[:7, 5] = values
    rows[7, 5:7] = columns[7, 6:8] = np.inf, -np.inf
    with np.errstate(all="ignore"):
        expected = native_product(rows, columns.T).view(F32)
    actual = emulate(rows, columns).view(F32)
    if dtype == C64:  # NumPy's complex products have rules of their own
        a, b = rows[:, None].astype(complex), columns[None].astype(complex)
        with np.errstate(all="ignore"):
            parts = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
            expected = np.stack(parts, -1).sum(2).reshape(actual.shape)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert np.isfinite(actual[finite]).all()


QUBITS = "fyinDmChbclezHjBFdAEGgak,vGCuDAtHxyoFqBpzEswr->hsbkvriqmcaejgdflnoputwx"


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("spec", "extents", "dtype", "compute", "capability"),
    [
        ("ik,kj->ij", dict.fromkeys("ijk", 4096), C64, TF32, 90),
        (QUBITS, dict.fromkeys(QUBITS, 2), C64, EMULATED, 90),
        *slow_rows(
            ("ik,kj->ij", dict.fromkeys("ijk", 4096), F32, EMULATED, 80),
            ("kbi,bjk->ibj", {"b": 3, "i": 70_001, "j": 3001, "k": 17_011}, F32, EMULATED, 90),
            ("kai,ljk->jial", dict.fromkeys("aijl", 75) | {"k": 3001}, C64, EMULATED, 100),
        ),
    ],
)
def test_large_products_take_them_and_compile_without_spills(
    spec, extents, dtype, compute, capability
):
    target, problem = target_for(capability), case_of(spec, extents, dtype, compute).problem
    plan = choose.plan_contraction(problem, target)
    gemms = [step.kernel for step in plan.steps if isinstance(step.kernel, cublas.Gemm)]
    assert gemms and all(gemm.purpose for gemm in gemms)
    for step in (step for step in plan.steps if step.kernel not in gemms):
        assert not compile_source(launch_of(step.kernel).source, target.arch).spills
    taken = sum(map(plan.workspace, plan.steps)) - len(gemms) * cublas.scratch(target).bytes
    assert taken <= choose.temporary_bytes(problem.sides, np.dtype(dtype), compute, target)


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("sides", "dtype"),
    [((512, 512, 512), F32), ((1 << 22, 64, 64), C64), ((4096, 4096, 4096), "float64")],
)
def test_emulation_is_left_out_where_it_gains_nothing(sides, dtype):
    m, n, k = sides
    operands = array(m, k, dtype=dtype), array(k, n, dtype=dtype)
    assert strategies(MATMUL, *operands) == strategies(tj.matmul, *operands)


@pytest.mark.jax_free
def test_an_eager_call_is_emulated_if_that_saves_more_than_a_compile_is_worth():
    def is_emulated(side):
        case = replace(
            case_of("ik,kj->ij", dict.fromkeys("ijk", side), F32, EMULATED), is_eager=True
        )
        return len(choose.plan_contraction(case.problem, target_for(90)).steps) > 1

    assert is_emulated(4096) and not is_emulated(2048)


SQUARE = array(4096, 4096, dtype=F32)


@pytest.mark.parametrize(
    ("precision", "gemm"),
    [
        ("emulated", "high parts)"),
        (("emulated", "emulated"), "high parts)"),
        ("BF16_BF16_F32_X3", "high parts)"),
        ("TF32_TF32_F32_X3", "high parts)"),
        ("BF16_BF16_F32_X6", "high parts, 4 chunks)"),
        (jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X9, "high parts, 4 chunks)"),
        (("emulated", "tensorfloat32"), "GEMM"),
        ("F32_F32_F32", "GEMM"),
        (None, "GEMM"),
    ],
)
def test_the_spellings_that_allow_emulation(precision, gemm):
    found = strategies(partial(tj.matmul, precision=precision), SQUARE, SQUARE)
    assert any(strategy.endswith(gemm) for strategy in found)


def test_emulation_holds_through_networks_and_gradients():
    chain = partial(tj.einsum, "ab,bc,cd->ad", precision="emulated")
    assert emulations(chain, SQUARE, SQUARE, SQUARE) == 2
    for fn, count, expected in ((MATMUL, 2, 3), (chain, 3, 6)):
        gradient = jax.value_and_grad(lambda xs, fn=fn: (fn(*xs) ** 2).sum())
        assert emulations(gradient, [SQUARE] * count) == expected


@pytest.mark.slow
def test_an_emulated_networks_gradient_is_right(rng, monkeypatch):
    monkeypatch.setattr(emulated, "seconds", lambda *_: 0)
    monkeypatch.setattr(choose, "_is_memory_bound", lambda *_: False)
    monkeypatch.setattr(divisions, "_by_warp_tiles", lambda *_: None)
    x = random(rng, (131, 131), C64) / 16

    def gradient(precision):
        cube = partial(tj.einsum, "ab,cb,dc->ad", precision=precision)
        return jax.grad(lambda x: cube(x, x, x).real.sum())

    assert emulations(gradient("emulated"), x) >= 4
    assert_close(on_kernels(gradient("emulated"), x), portably(gradient(None), x), 1e-4)


def test_off_cuda_an_emulated_product_has_full_precision():
    assert (
        "HIGHEST, HIGHEST"
        in jax.jit(MATMUL).trace(SQUARE, SQUARE).lower(lowering_platforms=("cpu",)).as_text()
    )


def test_a_real_gemm_on_complex_buffers_names_its_types():
    x = array(4096, 4096, dtype=C64)
    text = lowered_for_cuda(partial(tj.matmul, precision="tensorfloat32"), x, x)
    assert "version = 2 : i64" in text and "allow_tf32 = true" in text


@pytest.mark.parametrize("precision", ["emulated", "tensorfloat32"])
def test_the_workspace_counts_against_the_memory_limit(precision):
    x = array(4096, 4096, dtype=C64)
    limit = 5 * x.size * x.dtype.itemsize + (64 << 20)

    def is_sliced(precision):
        fn = partial(tj.einsum, "ab,bc->ac", precision=precision, memory_limit=limit)
        return tj.explain(fn, x, x).has_loops

    assert is_sliced(precision) and not is_sliced(None)


def test_accelerate_emulates_when_it_or_the_product_asks():
    def count(own, asked):
        fn = tj.accelerate(partial(jnp.matmul, precision=own), precision=asked)
        return emulations(fn, SQUARE, SQUARE)

    assert count("highest", "emulated") == count("BF16_BF16_F32_X6", None) == 1
    assert count("highest", None) == count("tensorfloat32", "emulated") == 0
    with pytest.raises(ValueError, match="accelerate: precision must be None or 'emulated'"):
        tj.accelerate(jnp.matmul, precision="highest")
