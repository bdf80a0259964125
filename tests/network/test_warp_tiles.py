"""Middling contractions in a network's shared launch, on the tensor cores."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tenferro_jax as tj
from tenferro_jax._codegen import launch_of
from tenferro_jax._plan.mma import FMA
from tenferro_jax._plan.network import divisions, launches
from tenferro_jax._plan.network.divisions import division_of
from tenferro_jax._plan.network.launches import Product, share_launches
from tenferro_jax._plan.network.occupancy import _FEW_BLOCKS, _MANY_BLOCKS, _WITH_WARP_TILES
from tenferro_jax._plan.target import target_for
from tenferro_jax._plan.tuning import SharedLaunchModel, Tuning
from tenferro_jax._runtime.compiler import compile_source
from tenferro_jax._runtime.device import current_target
from tests.support import backends, shim, slow_rows
from tests.support.problems import Case, cases
from tests.support.reference import FLOATS, assert_close, assert_einsum, random

TARGET = target_for(90)
THIN = "ik,kj->ij", {"i": 400, "j": 21, "k": 400}


def in_warp_tiles(case, target=TARGET):
    """A launch of this one contraction, however small it is."""
    product = Product(case.problem, "lhs", "rhs", "into" if case.scaling else None, "result", "")
    with (
        mock.patch.multiple(divisions, is_small=lambda _: False, _LEAST_TILED_SIDE=1),
        mock.patch.object(launches, "_FEWEST_STEPS", 1),
    ):
        (plan,) = share_launches([product], ["result"], target)
    return None if isinstance(plan, Product) else plan


def check(case, plan):
    rng = np.random.default_rng(0)
    lhs, rhs, into = map(partial(random, rng), case.shapes, case.dtypes)
    added = {"into": into} if case.scaling else {}
    result = backends.execute(plan, {"lhs": lhs, "rhs": rhs, **added})
    scalars = {"alpha": 1, "beta": 1} if added else {}
    assert_einsum(result.reshape(into.shape), case.spec, lhs, rhs, **added, **scalars)


@pytest.mark.jax_free
@settings(max_examples=40)
@given(cases(most_products=1 << 17), st.sampled_from(FLOATS))
def test_a_drawn_contraction(case, dtype):
    case = Case(case.spec, case.extents, (dtype,) * 3, scaling=2 * (case.scaling > 0))
    assume(case.terms[2] and case.problem.elements(2) > 1)
    plan = in_warp_tiles(case)
    assume(plan)
    check(case, plan)


@pytest.mark.jax_free
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "out", "k", "split_k"),
    list(zip(FLOATS, ["ibjl", "bjli", "ljib", "bilj"], [2, 7, 13, 45], [1, 2, 4, 8], strict=True)),
    ids=str,
)
def test_ragged_tiles_of_scattered_axes(dtype, out, k, split_k):
    extents = {"b": 3, "i": 19, "j": 5, "k": k, "l": 7, "s": 3}
    case = Case(f"kbis,jskbl->{out}", extents, (dtype,) * 3, scaling=2 * (split_k > 2))
    plan = in_warp_tiles(case)
    assert [x.split_k for x in plan.steps[0].kernel.divisions] == [split_k]
    with shim.misaligned():
        check(case, plan)


@pytest.mark.jax_free
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "sides", "multiprocessors", "rounds", "blocks_per_sm"),
    [
        ("float32", (20, 21, 700), 132, 1, 1),
        ("float64", (150, 150, 37), 1, 2, 2),
        ("complex64", (310, 170, 7), 1, 4, 4),
    ],
    ids=str,
)
def test_blocks_suit_the_work_on_a_level(dtype, sides, multiprocessors, rounds, blocks_per_sm):
    tuning = Tuning(shared_launch=SharedLaunchModel(most_bytes=1 << 30))
    case = Case("ik,kj->ij", dict(zip("ijk", sides, strict=True)), (dtype,) * 3)
    plan = in_warp_tiles(case, replace(TARGET, multiprocessors=multiprocessors, tuning=tuning))
    kernel = plan.steps[0].kernel
    assert (kernel.divisions[0].rounds, kernel.occupancy.blocks_per_sm) == (rounds, blocks_per_sm)
    check(case, plan)


@pytest.mark.jax_free
@pytest.mark.parametrize("factor", [2, 8, 64])
def test_a_small_step_in_fewer_blocks(factor):
    case = Case("ik,kj->ij", {"i": 101, "j": 7, "k": 15})
    division = division_of(case.problem, TARGET)
    fewer = division.coarsened(factor)
    assert (division.split_k, division.blocks) == (4, 12) and fewer.blocks == -(-12 // factor)
    with (
        mock.patch.object(launches, "thinned_levels", lambda *_: [fewer]),
        mock.patch.object(launches, "_FEWEST_STEPS", 1),
    ):
        product = Product(case.problem, "lhs", "rhs", None, "result", "")
        check(case, *share_launches([product], ["result"], TARGET))


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("sides", "is_tiled"), [((94, 39, 393), True), ((94, 30, 39), False), ((900, 4, 393), False)]
)
def test_a_small_step_takes_warp_tiles_if_it_is_long_and_fills_them(sides, is_tiled):
    problem = Case("ik,kj->ij", dict(zip("ijk", sides, strict=True))).problem
    assert divisions.is_small(problem) and division_of(problem, TARGET).in_warp_tiles == is_tiled


@pytest.mark.jax_free
def test_a_value_that_is_not_finite_stays_in_its_row():
    lhs, rhs = np.ones((17, 5)), np.ones((5, 18))
    lhs[0, 0], lhs[16, 4] = np.nan, np.inf
    plan = in_warp_tiles(Case("ik,kj->ij", {"i": 17, "j": 18, "k": 5}))
    result = backends.execute(plan, {"lhs": lhs, "rhs": rhs})
    np.testing.assert_array_equal(result.reshape(17, 18), lhs.sum(1, keepdims=True) * rhs[0])


@pytest.mark.sanitize
@pytest.mark.skipif(current_target().atom_for(np.dtype("float64")) == FMA, reason="needs DMMA")
def test_a_chain_of_real_and_complex_steps_shares_one_launch(rng):
    spec, sides = "ab,bc,cd,de,ef->af", [30, 270, 275, 9, 16, 4500]
    dtypes = ["float64", "float64", "float64", "complex128", "complex128"]
    operands = [random(rng, sides[i : i + 2], dtype) for i, dtype in enumerate(dtypes)]
    contract = partial(tj.einsum, spec, optimize=False)
    (kernel,) = tj.explain(contract, *operands).kernels
    assert kernel.strategy == "4 small contractions, 4 deep, 2 on tensor cores"
    assert_close(backends.on_kernels(contract, *operands), np.linalg.multi_dot(operands))


@pytest.mark.gpu
def test_a_long_chain_repeats_bit_for_bit(rng):
    matrices = [random(rng, (21, 400)), *(random(rng, (400, 400)) / 20 for _ in range(30))]

    def chain(matrices):
        parts = (part for i, x in enumerate(matrices) for part in (x, [i, i + 1]))
        return tj.einsum(*parts, [0, len(matrices)], optimize=False)

    compiled, operands = jax.jit(chain), jax.device_put(matrices)
    first, *others = jax.device_get([compiled(operands) for _ in range(200)])
    assert_close(first, np.linalg.multi_dot(matrices))
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("case", "target"),
    [
        (Case("ik,kj->ij", dict.fromkeys("ijk", 400)), TARGET),
        (Case("ik,kj->ij", {"i": 40, "j": 21, "k": 4000}), TARGET),  # too long for eight warps
        (Case("ikb,kjb->ijb", {"i": 4, "j": 4, "k": 4, "b": 10_000}), TARGET),  # mostly padding
        (Case(*THIN, ("float64", "complex128", "complex128")), TARGET),
        (Case(*THIN, ("int64",) * 3), TARGET),
        (Case(*THIN, ("float32",) * 3), target_for(80)),
        (Case(*THIN), target_for(120)),
        (Case(*THIN, is_eager=True), TARGET),
    ],
)
def test_what_would_be_slow_in_warp_tiles_keeps_its_own_launch(case, target):
    assert division_of(Case(*THIN).problem, TARGET).in_warp_tiles
    assert division_of(case.problem, target) is None


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(90, "complex64"), *slow_rows((90, "float32"), (90, "complex128"), (80, "float64"))],
)
def test_the_kernel_does_not_spill(capability, dtype):
    target = target_for(capability)
    (step,) = in_warp_tiles(Case(*THIN, (dtype,) * 3), target).steps
    for occupancy in (_FEW_BLOCKS, _WITH_WARP_TILES, _MANY_BLOCKS):
        launch = launch_of(replace(step.kernel, occupancy=occupancy))
        assert not compile_source(launch.source, target.arch).spills
