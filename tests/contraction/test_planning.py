"""Plans for shapes too large to run here: they exist, fit the GPU and waste no memory."""

from dataclasses import replace
from itertools import product

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cases.drawn import draw_cases
from benchmarks.cases.stored import WORKLOADS, load_cases
from tenferro_jax._codegen import launch_of
from tenferro_jax._plan.contraction import cublas
from tenferro_jax._plan.contraction.choose import estimated_seconds, plan_contraction, tiled_plan
from tenferro_jax._plan.contraction.roofline import roofline_of
from tenferro_jax._plan.contraction.tiled import small_configs
from tenferro_jax._plan.problem import TF32, Arithmetic, axes_of, contraction_of
from tenferro_jax._plan.target import TARGETS, target_for
from tenferro_jax._runtime.compiler import compile_source
from tests.support.problems import Case, cases
from tests.support.reference import DTYPES, HALVES, OTHER_INTEGERS

pytestmark = pytest.mark.jax_free


def assert_fits(plan, target):
    assert plan.steps
    for step in plan.steps:
        if not isinstance(step.kernel, cublas.Gemm):
            launch = launch_of(step.kernel)
            assert launch.shared_bytes <= target.shared_per_sm - 1024
            assert launch.threads <= target.threads_per_sm
            assert 0 < launch.grid[0] < 2**31 and 0 < launch.grid[1] < 2**16


EVERY_TARGET = [*TARGETS.values(), target_for(999)]


@settings(max_examples=600)
@given(
    cases(most_products=1 << 44, most_elements=1 << 34),
    st.tuples(*[st.sampled_from(DTYPES + HALVES + OTHER_INTEGERS)] * 2),
    st.sampled_from(EVERY_TARGET),
)
@pytest.mark.slow
def test_every_contraction_has_a_plan_that_fits(case, dtypes, target):
    problem = replace(case, dtypes=(*dtypes, jnp.promote_types(*dtypes))).problem
    assert_fits(plan_contraction(problem, target), target)


@settings(max_examples=40)
@given(cases(most_products=1 << 40, most_elements=1 << 32), st.sampled_from(DTYPES))
def test_the_small_tiles_of_the_last_resort_always_fit(case, dtype):
    """On the smallest shared memory, with the widest elements."""
    problem, target = replace(case, dtypes=(dtype, *["complex128"] * 2)).problem, target_for(75)
    plans = (tiled_plan(problem, x, target, ("lhs", "rhs")) for x in small_configs(problem, target))
    assert_fits(next(filter(None, plans)), target)


@pytest.mark.parametrize("target", EVERY_TARGET, ids=lambda target: target.arch)
def test_mixed_dtypes_with_the_batch_innermost_have_plans(target):
    for wide, narrow in product(("complex128", "complex64"), ("float32", "float64", "bool")):
        dtypes = wide, narrow, np.result_type(wide, narrow)
        case = Case("mkb,knb->mnb", {"m": 30, "n": 100, "k": 100, "b": 257}, dtypes)
        assert_fits(plan_contraction(case.problem, target), target)


def test_an_unlisted_architecture_gets_limits_that_all_meet():
    unlisted = target_for(999)
    assert (unlisted.threads_per_sm, unlisted.shared_per_sm) == (1024, 64 * 1024)
    assert target_for(107).threads_per_sm == 1024


@pytest.mark.parametrize(
    ("capability", "is_used", "is_faster"),
    [(75, False, False), (80, True, True), (86, True, False), (89, True, False), (90, True, True)],
)
def test_tf32_counts_only_where_it_helps(capability, is_used, is_faster):
    plain = Case("ik,kj->ij", dict.fromkeys("ijk", 4096), ("float32",) * 3).problem
    tf32 = replace(plain, arithmetic=replace(plain.arithmetic, compute=TF32))
    target = target_for(capability)
    assert (estimated_seconds(tf32, target) < estimated_seconds(plain, target)) == is_faster
    assert ("TF32" in plan_contraction(tf32, target).steps[0].kernel.strategy) == is_used


@pytest.mark.parametrize(
    ("spec", "extents"),
    [
        ("ik,jk->ij", {"i": 16, "j": 16, "k": 2**27}),
        ("ibk,bkj->bij", {"b": 2**14, "i": 256, "j": 256, "k": 2**13}),
    ],
)
def test_cublas_gets_no_leading_dimension_of_2_to_the_31_bytes(spec, extents):
    plan = plan_contraction(Case(spec, extents, ("complex128",) * 3).problem, target_for(90))
    kernels = [step.kernel for step in plan.steps if isinstance(step.kernel, cublas.Gemm)]
    assert plan.steps and all(16 * max(kernel.leading) < 2**31 for kernel in kernels)


def test_booleans_have_plans_at_any_width():
    for columns, k in product((3, 25, 100), (2, 13, 100)):
        case = Case("ik,kj->ij", {"i": 100_003, "j": columns, "k": k}, ("bool",) * 3)
        assert plan_contraction(case.problem, target_for(90)).steps


def test_streaming_is_left_for_what_it_can_load_and_cublas_does_not_suit():
    def strategy(spec, extents, dtypes):
        (step,) = plan_contraction(Case(spec, extents, dtypes).problem, target_for(90)).steps
        return step.kernel.strategy.split()[0]

    medium = "akb,jk->bja", {"a": 1000, "b": 500, "j": 108, "k": 84}
    assert strategy(*medium, ("float64",) * 3) == "streamed"
    assert strategy(*medium, ("bool", "float64", "float64")) == "tiled"
    assert strategy("ik,kj->ij", dict.fromkeys("ijk", 1024), ("float32",) * 3) == "cuBLAS"


def test_equal_problems_share_a_kernel():
    plain = Case("ik,kj->ij", {"i": 60_000, "j": 6, "k": 10})
    cut_up = Case("abuxy,xyz->abzu", {"a": 200, "b": 300, "u": 1, "x": 2, "y": 5, "z": 6})
    assert plain.problem == cut_up.problem
    assert axes_of(("abc", (2, 3, 4)), ("cab", (4, 2, 3))) == axes_of(
        ("xy", (6, 4)), ("yx", (4, 6))
    )


PAIRS = {
    f"{origin}/{case.name}": case.network
    for origin, found in (("stored", load_cases(WORKLOADS)), ("drawn", draw_cases(0)))
    for case in found
    if case.kind == "pairs"
}


def pair_problem(name, dtype=None):
    network = PAIRS[name]
    tensors = [(labels, network.shape(labels)) for labels in (*network.inputs, network.output)]
    return contraction_of(*tensors, Arithmetic((np.dtype(dtype or network.dtype),) * 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_benchmark_pairs_do_not_spill_in_bfloat16(name):
    plan = plan_contraction(pair_problem(name, "bfloat16"), target_for(90))
    assert_fits(plan, target_for(90))
    assert_no_spills(plan, target_for(90))


def assert_no_spills(plan, target):
    for step in plan.steps:
        if not isinstance(step.kernel, cublas.Gemm):
            assert not compile_source(launch_of(step.kernel).source, target.arch).spills


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_benchmark_pairs_neither_spill_nor_copy_what_is_memory_bound(name):
    problem, target = pair_problem(name), target_for(90)
    plan = plan_contraction(problem, target)
    if roofline_of(problem, target).is_memory_bound:
        temporaries = sum(step.writes[0].bytes for step in plan.steps[:-1])
        assert temporaries < max(problem.tensor_bytes) / 16
    assert_no_spills(plan, target)


def test_a_target_is_planned_by_its_own_tuning():
    problem = Case("akb,jk->bja", {"a": 1000, "b": 500, "j": 108, "k": 84}).problem
    target = target_for(90)
    slow = target.tuning._replace(streamed=target.tuning.streamed._replace(start_cycles=1e9))
    plans = (plan_contraction(problem, x) for x in (target, replace(target, tuning=slow)))
    assert [plan.steps[0].kernel.strategy.split()[0] for plan in plans] == ["streamed", "tiled"]


def test_no_arithmetic_is_generated_for_a_dtype_that_is_only_moved():
    problem = Case("ik,kj->ij", dict.fromkeys("ijk", 4), ("float8_e5m2",) * 3).problem
    with pytest.raises(TypeError, match="only move float8_e5m2"):
        launch_of(plan_contraction(problem, target_for(90)).steps[0].kernel)
