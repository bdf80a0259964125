"""Plans for shapes too large to run here: they exist, fit the GPU and waste no memory."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cases import WORKLOADS, load_cases
from benchmarks.draw import draw_cases
from tenferro_jax._codegen import launch_of
from tenferro_jax._plan import gemm
from tenferro_jax._plan.contract import plan_contraction
from tenferro_jax._plan.problem import Arithmetic, axes_of, contraction_of
from tenferro_jax._plan.target import target_for
from tenferro_jax._runtime.compiler import compile_source
from tests.problems import Case, cases

pytestmark = pytest.mark.jax_free


@settings(max_examples=600)
@given(cases(most_products=1 << 44, most_elements=1 << 34), st.sampled_from([75, 80, 86, 90, 121]))
def test_every_contraction_has_a_plan_that_fits(case, capability):
    target = target_for(capability)
    for step in plan_contraction(case.problem, target).steps:
        if not isinstance(step.kernel, gemm.Gemm):
            launch = launch_of(step.kernel)
            assert launch.shared_bytes <= target.shared_per_sm - 1024
            assert 0 < launch.grid[0] < 2**31 and 0 < launch.grid[1] < 2**16


def test_booleans_have_plans_at_any_width():
    for columns, depth in product((3, 25, 100), (2, 13, 100)):
        case = Case("ik,kj->ij", {"i": 100_003, "j": columns, "k": depth}, ("bool",) * 3)
        assert plan_contraction(case.problem, target_for(90)).steps


def test_streaming_is_left_for_what_it_can_load_and_cublas_does_not_suit():
    def strategy(spec, extents, dtypes):
        (step,) = plan_contraction(Case(spec, extents, dtypes).problem, target_for(90)).steps
        return step.kernel.strategy.split()[0]

    middling = "akb,jk->bja", {"a": 1000, "b": 500, "j": 108, "k": 84}
    assert strategy(*middling, ("float64",) * 3) == "streamed"
    assert strategy(*middling, ("bool", "float64", "float64")) == "tiled"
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


@pytest.mark.parametrize("name", PAIRS)
def test_benchmark_pairs_neither_spill_nor_copy_what_is_memory_bound(name):
    network, target = PAIRS[name], target_for(90)
    tensors = [(labels, network.shape(labels)) for labels in (*network.inputs, network.output)]
    problem = contraction_of(*tensors, Arithmetic((np.dtype(network.dtype),) * 3))
    plan = plan_contraction(problem, target)
    if gemm.is_memory_bound(problem, target):
        temporaries = sum(step.writes[0].bytes for step in plan.steps[:-1])
        assert temporaries < max(problem.tensor_bytes) / 16
    for step in plan.steps:
        if not isinstance(step.kernel, gemm.Gemm):
            assert not compile_source(launch_of(step.kernel).source, target.arch).spills
