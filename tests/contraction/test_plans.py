"""Every kernel and plan against NumPy, whether or not the planner would pick it for the shape."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from tenferro_jax._codegen import launch_of
from tenferro_jax._plan.contraction import cublas
from tenferro_jax._plan.contraction.block_tile import BlockTiler
from tenferro_jax._plan.contraction.choose import (
    candidates,
    plan_contraction,
    streamed_plan,
    tiled_plan,
    unstaged_plan,
)
from tenferro_jax._plan.contraction.streamed import (
    WARP_ROLES,
    StreamedConfig,
    streamed_configs,
    suits_streaming,
)
from tenferro_jax._plan.contraction.tiled import TiledConfig
from tenferro_jax._plan.contraction.unstaged import unstaged_configs
from tenferro_jax._plan.contraction.warp_tile import Widths, warp_tiling
from tenferro_jax._plan.mma import DMMA_16X8X4
from tenferro_jax._plan.permute import permute_step
from tenferro_jax._plan.problem import Permutation, Role, axes_of
from tenferro_jax._plan.steps import Plan
from tenferro_jax._plan.target import target_for
from tenferro_jax._runtime import calls
from tenferro_jax._runtime.compiler import compile_source
from tenferro_jax._runtime.device import current_target
from tests.support import shim, slow
from tests.support.backends import execute, slow_on_the_shim
from tests.support.problems import EXTENTS, Case, cases
from tests.support.reference import FLOATS, assert_same_bits

pytestmark = pytest.mark.jax_free

# Hypothesis runs a test's examples in one process; shards let pytest-xdist spread them.
sharded = pytest.mark.parametrize("shard", range(4))


def check_permutation(shape, order, dtype, conjugate=False):
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(0)
    if conjugate:
        x = rng.standard_normal(2 * prod(shape)).view("complex128").astype(dtype).reshape(shape)
    else:  # any bits at all, signalling NaNs included
        x = np.frombuffer(rng.bytes(prod(shape) * dtype.itemsize), dtype).reshape(shape)
    expected = (x.conj() if conjugate else x).transpose(order)
    axes = axes_of((range(len(shape)), shape), (order, expected.shape))
    plan = Plan((permute_step(Permutation(axes, dtype, conjugate), "source", "result"),))
    assert_same_bits(execute(plan, {"source": x}), expected.reshape(-1))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "order", "dtype", "conjugate"),
    [
        ((131, 257), (1, 0), "float32", False),
        ((70, 3, 101), (2, 1, 0), "complex128", True),
        ((5, 7, 1031), (1, 0, 2), "float64", False),
        ((3,) * 9, (4, 8, 0, 7, 2, 6, 1, 5, 3), "complex64", True),
        ((2,) * 15, tuple(range(15))[::-1], "uint8", False),
        ((100, 100), (1, 0), "float16", False),
        ((33, 301, 5), (2, 1, 0), "float32", False),  # runs of two axes, the second ragged
        ((), (), "complex64", True),
    ],
)
def test_permutation(shape, order, dtype, conjugate):
    check_permutation(shape, order, dtype, conjugate)


@sharded
@slow_on_the_shim
def test_drawn_permutations(shard):
    @seed(shard)
    @settings(max_examples=15)
    @given(st.lists(EXTENTS, min_size=2, max_size=16), st.data())
    def check(shape, data):
        while prod(shape) > 1 << 18:
            shape.remove(max(shape))
        dtype = data.draw(st.sampled_from([*FLOATS, np.dtype("int8"), np.dtype("uint16")]))
        conjugate = dtype.kind == "c" and data.draw(st.booleans())
        check_permutation(shape, data.draw(st.permutations(range(len(shape)))), dtype, conjugate)

    check()


GATE = "abcde,BDbd->aBcDe", {"a": 37, "b": 2, "c": 3, "d": 5, "e": 21, "B": 2, "D": 5}
MATRICES = "kil,jlk->ji", {"i": 150, "j": 45, "k": 7, "l": 19}
LONG_SUM = "kil,ljk->ij", {"i": 9, "j": 5, "k": 131, "l": 67}
BATCH = "ikb,bkj->jbi", {"i": 3, "j": 4, "k": 5, "b": 1031}

STRATEGIES = {
    "gate": (GATE, "scalar)"),
    "gate on tensor cores": (GATE, "tensor cores)"),
    "pipelined": (MATRICES, "scalar)"),
    "pipelined on tensor cores": (MATRICES, "tensor cores)"),
    "split": (LONG_SUM, "scalar, sum split"),
    "split on tensor cores": (LONG_SUM, "tensor cores, sum split"),
    "batch": (BATCH, "scalar)"),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tiled_strategy(strategy, dtype):
    shape, wanted = STRATEGIES[strategy]
    target = current_target()
    if "tensor cores" in wanted and DMMA_16X8X4 not in target.mma:
        pytest.skip("needs sm_90")
    case = Case(*shape, (dtype,) * 3, (True, False), scaling=2 * (dtype.itemsize == 8))
    strategies = ((x, x.steps[0].kernel.strategy) for x in case.plans(target))
    case.check(next(x for x, name in strategies if name.startswith("tiled") and wanted in name))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(
    ("unit", "k_lanes", "slices"),
    [("scalar", 1, 1), ("scalar", 32, 2), ("tensor cores", 4, 1), ("tensor cores", 4, 4)],
)
def test_unstaged_strategy(unit, k_lanes, slices, dtype):
    extents = {"b": 3, "i": 19, "j": 21, "k": 7, "l": 19}
    case = Case("kibl,bjlk->jbi", extents, (dtype,) * 3, (True, False), 2 * (slices > 1))
    *_, config = (
        x
        for x in unstaged_configs(case.problem, target_for(90))
        if (x.division.atom.unit, x.division.k_lanes, x.slices) == (unit, k_lanes, slices)
    )
    case.check(unstaged_plan(case.problem, config, ("lhs", "rhs")))


@pytest.mark.sanitize
@pytest.mark.parametrize("scaling", [0, 2])
def test_odd_sides_are_padded_for_cublas(scaling, monkeypatch):
    large = Case("ik,kj->ij", dict.fromkeys("ijk", 3611)).problem
    assert plan_contraction(large, target_for(90)).steps[2].kernel.sizes == (3616, 3616, 3616, 1)

    monkeypatch.setattr(cublas, "_SHORTEST_PADDED_SIDE", 1)
    case = Case("kibl,bjlk->jbi", {"b": 2, "i": 35, "j": 21, "k": 7, "l": 9}, scaling=scaling)
    problem, target = case.problem, current_target()
    (layout,) = cublas.padded_layouts(problem, cublas.best_layout(problem, target))
    case.check(cublas.gemm_plan(problem, layout, target, ("lhs", "rhs")))


@pytest.mark.parametrize("capability", [80, 100])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_older_fp64_instruction_serves_double_precision_only(capability, dtype):
    target = target_for(capability)
    plans = Case(*MATRICES, (dtype,) * 3).plans(target)
    kernels = (plan.steps[0].kernel for plan in plans)
    kernel = next((x for x in kernels if "tensor cores" in x.strategy), None)
    assert (kernel is not None) == (np.finfo(dtype).bits == 64)
    assert not (kernel and compile_source(launch_of(kernel).source, target.arch).spills)


@pytest.mark.parametrize("dtype", ["float64", *slow("complex128")])
def test_a_plan_for_the_older_fp64_instruction(dtype):
    case = Case(*MATRICES, (dtype,) * 3, (True, False), scaling=2)
    plans = case.plans(target_for(80))
    case.check(next(p for p in plans if "tensor cores" in p.steps[0].kernel.strategy))


@pytest.mark.parametrize(("rows", "columns"), [(15, 17), (11, 23)])
def test_partial_results_that_start_inside_sectors_are_written_whole(rows, columns):
    extents = {"i": rows, "j": columns, "k": 67, "l": 131}
    case = Case("kil,ljk->ij", extents, ("float32",) * 3)
    split = (p for p in case.plans(current_target()) if "sum split" in p.steps[0].kernel.strategy)
    case.check(next(plan for plan in split if plan.steps[0].kernel.config.block.tiles == 1))


needs_tensor_cores = pytest.mark.skipif(
    DMMA_16X8X4 not in current_target().mma, reason="needs sm_90"
)


@needs_tensor_cores
def test_k_tiles_counted_in_two_small_modes():
    """On a GPU, NVRTC 13.0 has got the later K-tiles' addresses wrong; see `opaque`."""
    case = Case("blak,lkj->jba", {"a": 288, "b": 2, "j": 36, "k": 36, "l": 6}, ("float32",) * 3)
    lengths = {(36, Role.K): 12, (288, Role.M): 128, (36, Role.N): 36}
    problem = case.problem
    axes = zip(problem.axes, problem.roles, strict=True)
    block = BlockTiler(problem).block_tile(
        tuple(lengths.get((axis.extent, role), 1) for axis, role in axes)
    )
    warps = warp_tiling(block.sizes, DMMA_16X8X4, 128, Widths.of(problem.arithmetic))
    case.check(tiled_plan(problem, TiledConfig(block, warps, 3), current_target(), ("lhs", "rhs")))


def as_if_it_had_spilled(kernel):
    launch = launch_of(kernel)
    setting = "#undef TF_OCCUPANCY_PERCENT\n#define TF_OCCUPANCY_PERCENT 0\n"
    return launch._replace(source=f"{setting}{launch.source}static_assert(kShortOfRegisters);\n")


@needs_tensor_cores
@pytest.mark.sanitize
@pytest.mark.parametrize(("stationary", "spills"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("roles", "dtype"), list(zip(WARP_ROLES, FLOATS, strict=True)), ids=str)
def test_streamed_tiles_go_round_the_pipelines(monkeypatch, roles, dtype, stationary, spills):
    """Every block gets several tiles, and the last of each axis is ragged."""
    if spills:
        for module in (calls, shim):
            monkeypatch.setattr(module, "launch_of", as_if_it_had_spilled)
    extents = {"a": 37, "b": 131, "j": 29, "k": 23}
    case = Case("akb,jk->bja", extents, (dtype,) * 3, (stationary, True), scaling=2 * stationary)
    lengths = {37: 5, 131: 3, 29: 10, 23: 5}
    block = BlockTiler(case.problem).block_tile(
        tuple(lengths[axis.extent] for axis in case.problem.axes)
    )
    widths = Widths.of(case.problem.arithmetic)
    warps = warp_tiling(block.sizes, DMMA_16X8X4, roles.mma, widths)
    config = StreamedConfig(block, warps, roles, stationary)
    case.check(streamed_plan(case.problem, config, current_target(), ("lhs", "rhs")))


@pytest.mark.slow
@needs_tensor_cores
@sharded
def test_drawn_contractions_on_any_streamed_config(shard):
    target = current_target()
    suitable = cases(most_products=1 << 22).filter(lambda x: suits_streaming(x.problem, target))

    @seed(shard)
    @settings(max_examples=6)
    @given(suitable, st.randoms(use_true_random=False))
    def check(case, chooser):
        options = list(streamed_configs(case.problem, target))
        assume(options)
        plan = streamed_plan(case.problem, chooser.choice(options), target, ("lhs", "rhs"))
        assume(plan)
        case.check(plan)

    check()


@pytest.mark.slow
@sharded
def test_drawn_contractions_on_any_plan(shard):
    @seed(shard)
    @settings(max_examples=40)
    @given(cases(), st.randoms(use_true_random=False))
    def check(case, chooser):
        options = list(candidates(case.problem, current_target()))
        chooser.shuffle(options)
        case.check(next(plan for option in options if (plan := option.build())))

    check()


@sharded
def test_drawn_small_contractions(shard):
    @seed(shard)
    @settings(max_examples=25)
    @given(cases(most_products=1 << 13))
    def check(case):
        plan = plan_contraction(replace(case, is_eager=True).problem, current_target())
        assert [step.kernel.strategy for step in plan.steps] == ["direct contraction"]
        case.check(plan)

    check()


@pytest.mark.sanitize
@pytest.mark.parametrize("scaling", [0, 2])
@pytest.mark.parametrize("k", [0, 1, 5, 1031], ids=lambda k: f"k={k}")
def test_direct_kernel_and_empty_sum(k, scaling):
    case = Case("ik,jk->ji", {"i": 7, "j": 43, "k": k}, ("complex64",) * 3, (False, True), scaling)
    case.check(plan_contraction(case.problem, current_target()))


def check_gemm(case):
    target = current_target()
    assert cublas.suits_cublas(case.problem)
    layout = cublas.best_layout(case.problem, target)
    plan = cublas.gemm_plan(case.problem, layout, target, ("lhs", "rhs"))
    case.check(plan)
    return len(plan.steps) - 1


GEMM_EXTENTS = {"b": 3, "c": 2, "i": 19, "j": 24, "k": 11, "l": 5, "m": 2}


@pytest.mark.parametrize("out", ["bij", "bji", "ibj"])
@pytest.mark.parametrize("rhs", ["bkj", "jbk"])
@pytest.mark.parametrize("lhs", ["bik", "kbi"])
def test_cublas_takes_matrices_as_they_lie(lhs, rhs, out):
    assert check_gemm(Case(f"{lhs},{rhs}->{out}", GEMM_EXTENTS)) == 0


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("spec", "conjugate", "scaling"),
    [
        ("ki,kj->ij", (True, False), 1),
        ("ik,kj->ij", (True, True), 2),
        ("ik,jk->ji", (False, True), 0),
        ("ikb,kjb->ijb", (False, False), 2),
        pytest.param("bkiclm,ljckb->imcjb", (True, False), 2, marks=pytest.mark.sanitize),
    ],
)
def test_cublas_with_permutations_conjugation_and_scaling(spec, conjugate, scaling, dtype):
    check_gemm(Case(spec, GEMM_EXTENTS, (dtype,) * 3, conjugate, scaling))


def test_split_k_rounds_only_the_total():
    """As for the gradient of a single-precision operand in a double-precision product."""
    case = Case("ik,k->i", {"i": 2, "k": 1 << 16}, ("float64", "float64", "float32"))
    plan = plan_contraction(case.problem, current_target())
    assert "sum split" in plan.steps[0].kernel.strategy
    terms = np.random.default_rng(0).integers(1 << 30, size=(2, 1 << 16)).astype(float)
    terms[:, 0] -= terms.sum(axis=1) - [3, 5]
    assert execute(plan, {"lhs": terms, "rhs": np.ones(1 << 16)}).tolist() == [3, 5]
