"""A quick, seeded share of the fuzzer's programs, and the fuzzer's own parts."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import tenferro_jax as tj
from fuzz.accelerated import check_program
from fuzz.accuracy import fault_in_factors
from fuzz.architectures import planning_for
from fuzz.call import Draw, Operand, single
from fuzz.compare import fault_in, without_overflow
from fuzz.contexts import gradient
from fuzz.eager import check_chain
from fuzz.families import FAMILIES, linalg
from fuzz.losses import check_loss
from fuzz.lowered import kernels_in, missing_fences
from fuzz.matrices import draw_problem
from fuzz.program import draw_program
from fuzz.trial import check_matrices, eager_trial, matrix_trial, methods_of, trial
from tenferro_jax._runtime.device import current_target
from tests.support import slow
from tests.support.backends import eagerly_on_kernels, has_gpu, on_kernels, portably

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers|Output seems independent")

SHIM_SCALE = 1 << 12


@pytest.mark.parametrize("number", [0, 2, 3, *slow(1, *range(4, 30))])
def test_a_drawn_program_is_fenced_and_right(number):
    program = draw_program(number, SHIM_SCALE)
    lowered = program.traced().lower(lowering_platforms=("cuda",))
    assert missing_fences(lowered) == [], program
    inputs = program.inputs()
    with tj.cuda.interpret(not has_gpu()):
        results = on_kernels(program.call.run, *inputs)
    assert fault_in(program.call, inputs, results) is None, program


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(100, 110))
def test_a_drawn_program_of_full_size(number):
    outcome = trial(number)
    assert outcome.fault is None, outcome.text


@pytest.mark.jax_free
def test_every_op_is_drawn():
    draw = Draw(0, 64)
    drawn = {family(draw, "float64").text.split()[0] for family in FAMILIES * 80}
    composite = "accelerate", "fuse", "sparse.einsum", "sparse.split", "cuda.Kernel"
    assert drawn == {*tj.capabilities(), *composite}


def test_a_number_decides_the_program_and_its_inputs():
    first, second = (draw_program(7, SHIM_SCALE) for _ in range(2))
    assert str(first) == str(second) != str(draw_program(8, SHIM_SCALE))
    assert all(map(np.array_equal, first.inputs(), second.inputs()))


@pytest.mark.parametrize(
    ("error", "message"), [(1e-9, "1 of the .* elements of result 0"), (np.nan, "it is nan")]
)
def test_one_wrong_element_is_found(error, message):
    program = replace(draw_program(0, SHIM_SCALE), call=FAMILIES[0](Draw(1, 4096), "float64"))
    inputs = program.inputs()
    (result,) = map(np.array, jax.jit(program.call.run)(*inputs))
    assert fault_in(program.call, inputs, [result]) is None
    result.flat[-1] += error
    with pytest.raises(AssertionError, match=message):
        assert not (fault := fault_in(program.call, inputs, [result])), fault


@pytest.mark.parametrize(("power", "overflows"), [(100, False), (300, True)])
def test_inputs_shrink_only_if_the_exact_result_overflows(power, overflows):
    call = single("pow", [Operand((2,), "float32")], lambda x: x**power, lambda x: x**power)
    inputs = [np.float32([1.5, 2])]
    smaller = without_overflow(call, inputs)
    assert (smaller is not inputs) == overflows
    assert 1 < (smaller[0] ** power).max() < np.inf


def test_another_architectures_plan_is_compiled_for_the_card():
    card, x = current_target().arch, jax.ShapeDtypeStruct((90_001, 24), np.float64)
    product = lambda x: tj.matmul(x, x[:24])  # noqa: E731
    with planning_for(75):
        assert "scalar" in tj.explain(product, x).kernels[0].strategy
        lowered = jax.jit(product).trace(x).lower(lowering_platforms=("cuda",))
    assert kernels_in(lowered) == {"tiled"} and f'arch = "{card}"' in lowered.as_text()


@pytest.mark.parametrize("family", [linalg.stack, linalg.split])
def test_a_drawn_decompositions_gradient_equals_the_closed_form(family):
    draw = Draw(2, 256)
    call = next(filter(None, (gradient(draw, family(draw, "complex128")) for _ in range(20))))
    inputs = replace(draw_program(0, 64), call=call).inputs()
    assert fault_in(call, inputs, jax.device_get(jax.jit(call.run)(*inputs))) is None, call.text


@pytest.mark.parametrize("number", range(3))
def test_drawn_matrices_are_decomposed_accurately(number):
    problem = replace(draw_problem(number, longest=48), runs=1)
    fault, checked = check_matrices(problem, partial(on_kernels, problem.decompose))
    assert checked and fault is None, problem


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(3))
def test_drawn_matrices_of_full_size(number):
    outcome = matrix_trial(number)
    assert outcome.matrices and outcome.fault is None, outcome.text


@pytest.mark.parametrize("number", [*range(2), *slow(*range(2, 12))])
def test_a_drawn_chain_of_eager_calls_is_right(number):
    with eagerly_on_kernels():
        text, fault = check_chain(number, longest=6)
    assert fault is None, text


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(3))
def test_a_drawn_chain_of_full_size(number):
    outcome = eager_trial(number)
    assert outcome.fault is None, outcome.text


@pytest.mark.parametrize("number", [*range(3), *slow(*range(3, 60))])
def test_accelerate_leaves_a_drawn_programs_results_as_they_are(number):
    text, fault = check_program(number, on_kernels, longest=40)
    assert fault is None, text


@pytest.mark.parametrize("number", [*range(4), *slow(*range(4, 100))])
def test_a_drawn_derivative_is_exact_or_nan(number):
    text, fault = check_loss(number, lambda fn, a: jax.jit(fn)(a))
    assert fault is None, text


@pytest.mark.parametrize(
    ("check", "spoil", "message"),
    [
        (check_loss, lambda x: 1.1 * x + 1, "and should be -?[0-9]"),
        (check_loss, lambda x: np.nan, "should be finite"),
        (partial(check_program, longest=8), lambda x: 1.01 * x, "and JAX gives"),
    ],
)
@pytest.mark.slow
def test_a_changed_result_is_found(check, spoil, message):
    faults = (check(n, lambda fn, a: spoil(jax.jit(fn)(a)))[1] for n in range(20))
    assert re.search(message, next(filter(None, faults)))


def test_a_long_sum_in_the_reference_is_no_fault():
    """The terms are equal, so NumPy's roundings all go one way."""
    size, ones = 1 << 20, Operand((), "float64")
    call = single("sum", [ones], lambda x: x * size, lambda x: np.cumsum(np.full(size, x))[-1])
    assert fault_in(call, [np.array(0.1)], [np.array(0.1 * size)]) is None
    assert fault_in(call, [np.array(0.1)], [call.reference(np.array(0.1))[0] * (1 + 1e-12)])


def test_drawn_matrices_reach_every_method():
    reached = set()
    for number in range(70):
        with planning_for(90 if number % 3 else 120):
            reached |= methods_of(draw_problem(number))
    assert reached >= {
        *(f"grouped {kind}" for kind in ("svd", "qr", "eigh")),
        *("cuSOLVER qr", "cuSOLVER eigh", "layered Gram eigh", "subspace iteration"),
        "tree of QRs",
    }


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda u, s, vh: (u, s + 1e-11, vh), "values"),
        (lambda u, s, vh: (u * (1 + 1e-12), s, vh / (1 + 1e-12)), "orthogonality"),
        (lambda u, s, vh: (u, s, vh[::-1]), "reconstruction"),
        (lambda u, s, vh: (-u, s, -vh), "sign rule"),
        (lambda u, s, vh: (u[:, ::-1], s[::-1], vh[::-1]), "disorder"),
        (lambda u, s, vh: (u, s * np.nan, vh), "not finite"),
    ],
)
def test_an_inaccurate_decomposition_is_found(rng, spoil, message):
    a = rng.normal(size=(5, 4))
    factors = jax.device_get(portably(tj.linalg.svd, a))
    assert fault_in_factors("svd", a, factors) is None
    assert message in fault_in_factors("svd", a, spoil(*factors))
