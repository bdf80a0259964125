"""The plans of eager contractions, whose kernels take their shape at run time."""

from dataclasses import replace
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings

import tenferro_jax as tj
from benchmarks.eager import one_einsum, pair_by_pair
from tenferro_jax._codegen import launch_of
from tenferro_jax._ops.contraction import primitive
from tenferro_jax._ops.core.eager import called_eagerly
from tenferro_jax._ops.network import einsum
from tenferro_jax._plan.contraction import cublas, direct
from tenferro_jax._plan.contraction.choose import plan_contraction
from tenferro_jax._plan.contraction.eager import eager_choice, eager_gemm_plan
from tenferro_jax._plan.target import target_for
from tenferro_jax._runtime.device import current_target
from tests.support import slow
from tests.support.backends import has_gpu, lowered_for_cuda, on_kernels
from tests.support.problems import Case, cases
from tests.support.programs import array

TARGET = target_for(90)


def eagerly(case):
    return replace(case, is_eager=True).problem


def kinds(plan):
    return "".join(
        {cublas.Gemm: "G", direct.Direct: "d"}.get(type(x.kernel), "?") for x in plan.steps
    )


def dmrg_shapes(bond):
    return (bond, 5, bond), (bond, 2, 2, bond), (5, 5, 2, 2), (bond, 5, bond)


@pytest.fixture
def as_if_eager(monkeypatch):
    """Only a traced program can be lowered for CUDA without a GPU."""
    monkeypatch.setattr(einsum, "eager_call", lambda _: called_eagerly(True))
    with called_eagerly(True):
        yield


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("case", "steps"),
    [
        (Case("axsb,xSs->aSb", {"a": 61, "b": 67, "x": 45, "s": 3, "S": 4}), "d"),
        (Case("akb,jk->bja", {"a": 45, "b": 47, "j": 49, "k": 101}), "dGd"),
        (
            Case(
                "akbl,ljk->bja",
                {"a": 33, "b": 35, "j": 37, "k": 9, "l": 11},
                ("complex64",) * 3,
                conjugate=(True, True),
                scaling=2,
            ),
            "dddGd",
        ),
    ],
    ids=lambda x: getattr(x, "spec", x),
)
def test_they_give_what_numpy_gives(case, steps):
    assert kinds(plan_contraction(eagerly(case), TARGET)) == steps
    case.check(plan_contraction(eagerly(case), current_target()))


@pytest.mark.slow
@settings(max_examples=30)
@given(cases(most_products=1 << 23, most_elements=1 << 19))
def test_drawn_ones_do(case):
    assume(eager_choice(eagerly(case), current_target()))
    case.check(plan_contraction(eagerly(case), current_target()))


@pytest.mark.slow
@pytest.mark.parametrize("scaling", range(3))
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("spec", ["zakb,kzj->bzja", "kabz,zjk->abjz", "zabk,zkj->zabj"])
def test_any_tensor_may_be_permuted_round_cublas(spec, dtype, scaling):
    extents = {"z": 3, "a": 5, "b": 7, "j": 9, "k": 11}
    case = Case(spec, extents, (dtype,) * 3, (True, False), scaling)
    layout = cublas.best_layout(eagerly(case), current_target())
    case.check(eager_gemm_plan(eagerly(case), layout, current_target()))


@pytest.mark.slow
@pytest.mark.parametrize("bond", [61, 90])
def test_a_network_and_its_gradient_are_right_on_them(as_if_eager, rng, bond):
    def norm(product):
        return jax.value_and_grad(lambda xs: jnp.sum(product(*xs) ** 2))

    def twin(left, state, mpo, right):
        return jnp.einsum("Axa,astb,xySs,yzTt,Bzb->ASTB", left, state, mpo, mpo, right)

    operands = [rng.standard_normal(shape) for shape in dmrg_shapes(bond)]
    found, expected = on_kernels(norm(one_einsum), operands), jax.jit(norm(twin))(operands)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-12 * np.abs(b).max())


@pytest.mark.parametrize("dtype", ["float64", *slow("complex128")])
@pytest.mark.parametrize("product", [pair_by_pair, one_einsum])
def test_a_new_bond_compiles_nothing(as_if_eager, product, dtype):
    def lower(*bonds):
        for bond in bonds:
            lowered_for_cuda(product, *(array(*x, dtype=dtype) for x in dmrg_shapes(bond)))
        return tj.cuda.cache_info().compiles

    assert lower(30, 60, 101) == lower(77, 128, 333, 512)


def test_all_shapes_share_a_source():
    problems = (eagerly(Case("akb,jk->bja", dict(a=n, b=n + 1, j=50, k=n))) for n in (70, 99, 128))
    kernels = [x.kernel for problem in problems for x in plan_contraction(problem, TARGET).steps]
    assert len({launch_of(x).source for x in kernels if type(x) is not cublas.Gemm}) == 1


@pytest.mark.parametrize(
    "case",
    [
        Case("abc,Bb->aBc", {"a": 1 << 14, "b": 4, "c": 1 << 13, "B": 4}),  # milliseconds each run
        Case("abc,Bb->aBc", {"a": 1 << 17, "b": 2, "c": 1 << 15, "B": 2}),  # past 32-bit offsets
        Case("k,k->", {"k": 10**7}),  # one block would take the whole sum
        Case("ik,kj->ij", {"i": 5, "j": 6, "k": 7}),
        Case("ik,kj->ij", {"i": 5000, "j": 6000, "k": 0}),
    ],
    ids=lambda case: str(case.extents),
)
def test_the_usual_plan_holds_where_it_is_worth_its_compile_or_needs_none(case):
    def sources(problem):
        return [launch_of(x.kernel).source for x in plan_contraction(problem, TARGET).steps]

    assert sources(eagerly(case)) == sources(case.problem)


def test_a_memory_bound_contraction_gets_no_large_temporary():
    problem = eagerly(Case("akb,jk->bja", {"a": 500, "b": 500, "j": 24, "k": 24}))
    assert "G" not in kinds(plan_contraction(problem, TARGET))


CALLS = {
    "contract": lambda x: tj.contract("ij,jk", x, x),
    "tensordot": lambda x: tj.tensordot(x, x, 1),
    "matmul": lambda x: tj.matmul(x, x),
    "dot_general": lambda x: tj.dot_general(x, x, (((1,), (0,)), ((), ()))),
    "einsum of two": lambda x: tj.einsum("ij,jk", x, x),
    "einsum of three": lambda x: tj.einsum("ij,jk,kl", x, x, x),
}
GRADIENT = jax.grad(lambda x: tj.matmul(x, x)[0, 0])


SIDES = count(141)


def new_matrix():
    """Of a shape for which JAX has compiled nothing."""
    return jnp.asarray(np.eye(next(SIDES)))


@pytest.fixture
def lowerings(monkeypatch):
    """Whether each contraction that reaches the CPU's lowering would have had an eager plan."""
    if has_gpu():
        pytest.skip("watches the portable lowering")
    seen, product = [], primitive.product
    monkeypatch.setattr(
        primitive, "product", lambda *x: seen.append(called_eagerly.value) or product(*x)
    )
    return seen


@pytest.mark.parametrize("call", [*CALLS.values(), *slow(GRADIENT)], ids=[*CALLS, "grad"])
def test_only_calls_outside_jit_are_eager_however_often_they_run(lowerings, call):
    x = new_matrix()
    call(x)
    assert set(lowerings) == {True}
    lowerings.clear()
    for _ in range(20):
        call(x)
    assert not lowerings
    jax.jit(call)(x)
    assert set(lowerings) == {False}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_disabling_jit_keeps_its_plans(lowerings, call):
    with jax.disable_jit():
        call(new_matrix())
    assert set(lowerings) == {False}


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "grad"])
def test_a_large_network_is_planned_as_under_jit(monkeypatch, transform):
    def kernels(matrices):
        def ring(x):
            labels = ([i, (i + 1) % matrices] for i in range(matrices))
            return tj.einsum(*(y for pair in labels for y in (x, pair)), [], optimize=False)

        return tj.explain(transform(ring), array(150, 150)).kernels

    small, large = kernels(4), kernels(10)
    monkeypatch.setattr(einsum, "is_under_transform", lambda: False)
    with called_eagerly(True):
        assert kernels(10) == large and kernels(4) != small


@pytest.mark.gpu
@pytest.mark.parametrize("product", [pair_by_pair, one_einsum])
def test_an_eager_product_repeats_its_bits_and_agrees_with_jit(rng, product):
    operands = jax.device_put([rng.standard_normal(shape) for shape in dmrg_shapes(150)])
    first, jitted = product(*operands), jax.jit(product)(*operands)
    np.testing.assert_allclose(first, jitted, atol=1e-12 * np.abs(jitted).max())
    assert all(np.array_equal(product(*operands), first) for _ in range(100))
