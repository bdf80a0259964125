"""Controls, rotations, phases and merged diagonals; layers; and gates that a batch shares."""

from functools import partial

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import tenferro_jax as tj
from fuzz.call import Draw
from fuzz.families.statevector import ANGLES, some_gate, with_gates
from tenferro_jax._codegen import launch_of
from tenferro_jax._ops.core.composite import expanded_equations
from tenferro_jax._ops.core.primitive import OPS
from tenferro_jax._plan.target import TARGETS
from tenferro_jax.statevector import (
    Controlled,
    Phase,
    Rotations,
    apply_gates,
    apply_layers,
    expectation,
)
from tests.support import slow, slow_rows
from tests.support.backends import on_kernels, portably, slow_on_the_shim
from tests.support.states import assert_near, random_circuit, random_state

X, H = np.eye(2)[::-1], np.array([[1, 1], [1, -1]]) / 2**0.5


def pulled_back(apply, state, angles, cotangent):
    result, pull_back = jax.vjp(apply, state, angles)
    return result, *pull_back(cotangent)


def assert_equals_numpy(run, ours, in_numpy, state, angles, cotangent):
    pull_back, expected = autograd.make_vjp(lambda x: in_numpy(*x))((state, angles))
    found = run(partial(pulled_back, ours), state, angles, cotangent)
    for actual, wanted in zip(found, (expected, *pull_back(cotangent)), strict=True):
        assert_near(actual, wanted, 300 * np.finfo(state.dtype).eps)


def one_of_each(rng, qubits):
    """A function of an array module and 12 angles that gives gates, and their wires."""
    (u1, u2, u3, u4), _ = random_circuit(rng, 4, [1, 2, 3, 4])
    cost, last = rng.normal(size=2**qubits), qubits - 1
    long = " ".join(f"{'XY'[wire % 2]}{wire}" for wire in range(qubits))

    def gates(xp, angles):
        phases = xp.exp(1j * xp.concatenate([angles, angles[:4]]))
        return [
            Controlled(u1 * phases[:2], (1, 0)),
            Rotations([f"Y0 Z1 X{last}", "Z0 Z2 Z3", "Y1", "X0 Y2", "", long, "Z1"], angles[:7]),
            u3 * phases[:8],
            Phase(cost, angles[7]),
            Controlled(u2 * phases[4:8]),
            Controlled(Rotations(["X1 Z2", "Z2"], angles[8:10])),
            u4 * phases,
            Controlled(phases[2:10], (0,)),
            Controlled(X),
            Phase(cost[:4], angles[10]),
            Controlled(Phase(cost[:32] * angles[0], angles[11])),
        ]

    wires = [(0, last, 2), None, (3, 0, last), rng.permutation(qubits).tolist(), (1, last, 0), [0]]
    return gates, [*wires, (2, last, 0, 1), (1, 0, 3, last), (last, 0), (1, 3), (0, 5, 2, 1, 4, 3)]


@pytest.mark.sanitize
@pytest.mark.parametrize(("qubits", "dtype"), [(14, "complex64"), *slow_rows((6, "complex128"))])
@slow_on_the_shim
def test_every_kind_of_gate_and_its_undone_gradient(rng, qubits, dtype):
    gates, wires = one_of_each(rng, qubits)
    state, cotangent = random_state(rng, qubits, dtype, batch=(2,))
    assert_equals_numpy(
        on_kernels,
        lambda x, angles: apply_gates(x, gates(jnp, angles), wires, unitary=True),
        lambda x, angles: with_gates(x, gates(anp, angles), wires),
        *(state, rng.normal(size=12), cotangent),
    )


@pytest.mark.sanitize
@slow_on_the_shim
def test_long_rotations_share_a_pass_with_controls_and_diagonals(rng):
    def terms(count, wires):
        return [" ".join(f"{rng.choice(list('XYZ'))}{x}" for x in wires) for _ in range(count)]

    long, controlled, cost = terms(4, range(14)), terms(2, range(2, 14)), rng.normal(size=32)
    wires = [None, (3, 0, 13, 7, 1), (0, 1), (0, 6, 12)]

    def gates(xp, angles):
        both = Controlled(Rotations(controlled, angles[5:7]), (1, 0))
        return [Rotations(long, angles[:4]), Phase(cost, angles[4]), both, xp.exp(1j * angles)]

    def ours(state, angles):
        return apply_gates(state, gates(jnp, angles), wires, unitary=True)

    (state, cotangent), angles = random_state(rng, 14, "complex64", (2,)), rng.normal(size=8)
    assert tj.explain(ours, state, angles).kernels[-1].strategy == "8 fused gates in 1 pass"
    in_numpy = lambda x, angles: with_gates(x, gates(anp, angles), wires)  # noqa: E731
    assert_equals_numpy(on_kernels, ours, in_numpy, state, angles, cotangent)


@pytest.mark.parametrize("unitary", [True, *slow(False)])
def test_every_kind_of_gate_on_the_cpu(rng, unitary):
    gates, wires = one_of_each(rng, 6)
    state, cotangent = random_state(rng, 6, batch=(2,))
    assert_equals_numpy(
        portably,
        lambda x, angles: apply_gates(x, gates(jnp, angles), wires, unitary=unitary),
        lambda x, angles: with_gates(x, gates(anp, angles), wires),
        *(state, rng.normal(size=12), cotangent),
    )


@pytest.mark.slow
def test_second_derivatives_of_rotations_and_phases(rng):
    def apply(state, angles, cost):
        gates = [Controlled(Rotations(["X1 Y2"], angles[:1])), Phase(cost, angles[1])]
        return apply_gates(state, gates, [0, range(5)], unitary=True)

    operands = random_state(rng, 5), rng.normal(size=2), rng.normal(size=32)
    check_grads(jax.jit(apply), operands, order=2, eps=1e-5)


@slow_on_the_shim
def test_a_phase_of_many_turns_keeps_its_precision(rng):
    state, cost = random_state(rng, 6, "complex64"), rng.integers(-(10**6), 10**6, 64)
    found = on_kernels(lambda x: apply_gates(x, [Phase(cost, 0.5)], [range(6)]), state)
    assert_near(found, np.exp(-0.5j * cost) * state, 1e-6)


@pytest.mark.sanitize
@slow_on_the_shim
def test_many_controls_varying_within_a_tile(rng):
    """The first rotation's flips put all the second's controls in the tile at once."""
    state, values = random_state(rng, 15, "complex64"), (1, 0) * 7
    long = Rotations([" ".join(f"X{wire}" for wire in range(15))], [0.4])
    gates, wires = [long, Controlled(Rotations(["Y14"], [2.0]), values)], [None, range(14)]
    assert (
        tj.explain(partial(apply_gates, gates=gates, wires=wires), state).kernels[-1].strategy
        == "2 fused gates in 1 pass"
    )
    found = on_kernels(lambda x: apply_gates(x, gates, wires), state)
    assert_near(found, with_gates(state, gates, wires), 1e-6)


def fourier_transform(state):
    qubits, gates, wires = state.size.bit_length() - 1, [], []
    for a in range(qubits):
        gates += [H] + [np.exp([0, 0, 0, 1j * np.pi / 2 ** (b - a)]) for b in range(a + 1, qubits)]
        wires += [a] + [(a, b) for b in range(a + 1, qubits)]
    swaps = [(a, qubits - 1 - a) for a in range(qubits // 2)]
    return apply_gates(state, gates + [np.eye(4)[[0, 2, 1, 3]]] * len(swaps), wires + swaps)


@slow_on_the_shim
def test_merged_diagonals_give_the_fourier_transform_and_its_transpose(run, rng):
    state = random_state(rng, 14, "complex64")
    found = run(lambda x: (fourier_transform(x), *jax.vjp(fourier_transform, x)[1](x)), state)
    for result in found:
        assert_near(result, np.fft.ifft(state, norm="ortho"), 1e-5)


def test_a_fourier_transforms_diagonals_are_merged():
    """Its gates are known to be unitary, so no kernel rescales the state."""
    (kernel,) = tj.explain(fourier_transform, jax.ShapeDtypeStruct((2**20,), np.complex64)).kernels
    fused = int(kernel.strategy.split()[0])
    assert fused < 2 * 20  # of 220 gates


@pytest.mark.slow
@pytest.mark.parametrize("gate", [Rotations(["X0 X1 X2"], [3j]), Phase(np.arange(64.0), 0.1j)])
def test_a_complex_angle_gives_the_right_state_and_a_gradient_of_nan(run, rng, gate):
    wires, state = [None if isinstance(gate, Rotations) else range(6)], random_state(rng, 6)
    gate = jax.tree.map(np.asarray, gate)
    apply = lambda x, gate: apply_gates(x, [gate], wires, unitary=True)  # noqa: E731
    result, _, by_gate = run(partial(pulled_back, apply), state, gate, state)
    assert_near(result, with_gates(state, [gate], wires))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(by_gate))


@pytest.mark.parametrize("term", ["Z0", "Z0 Z2 Z3"])
def test_imaginary_time_keeps_the_digits_of_what_it_damps(run, term):
    def amplitude(state, time):
        gates = [Rotations([term], 2j * time), Rotations(["Y1"], np.float32([200]))]
        return apply_gates(state, gates, [None, None])[8].real

    state, time = np.eye(16, dtype="complex64")[8], np.float32([10])
    value, slope = run(jax.value_and_grad(amplitude, 1), state, time)
    assert [value, -slope[0]] == pytest.approx([np.exp(-10) * np.cos(100)] * 2, 1e-5)


def test_a_cost_of_large_integers_does_not_wrap_round():
    cost = np.arange(64) << 28
    with jax.enable_x64(False):
        found = apply_gates(np.ones(64, "float32"), [Phase(cost, 2.0**-30)], [range(6)])
    assert_near(np.asarray(found), np.exp(-0.25j * np.arange(64)), 1e-5)


def launches(fn, *args):
    """Of the gate kernels: the equation and its plan's kernel."""
    return [
        (
            x,
            OPS[x.primitive]
            .plan(TARGETS[90], *(v.aval for v in x.invars), **x.params)
            .steps[0]
            .kernel,
        )
        for x in expanded_equations(jax.make_jaxpr(fn)(*args).jaxpr)
        if x.primitive.name.endswith("_gates") and x.primitive in OPS
    ]


def test_new_terms_and_wires_need_no_new_kernel():
    def source(seed):
        draw = Draw(seed, 0)
        drawn = [some_gate(draw, list(range(14)), ["rotations", "small"]) for _ in range(9)]
        gates = [gate(np, draw.rng.normal(size=ANGLES)) for gate, _ in drawn]
        apply = partial(apply_gates, gates=gates, wires=[own for _, own in drawn])
        ((_, kernel),) = launches(apply, jax.ShapeDtypeStruct((2**14,), np.complex64))
        return launch_of(kernel).source

    assert source(0) == source(1)


def qaoa(cost, angles):
    qubits = cost.size.bit_length() - 1

    def layer(own):
        mixer = Rotations([f"X{wire}" for wire in range(qubits)], jnp.full(qubits, own[1]))
        return [Phase(cost, own[0]), mixer], [range(qubits), None]

    uniform = jnp.full(cost.size, cost.size**-0.5, np.complex64)
    return expectation(apply_layers(uniform, layer, angles), ["Z0 Z1"])[0]


@pytest.mark.parametrize("layers", [2, *slow(32)])
def test_the_gradient_of_layers_holds_under_four_states(layers):
    types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((2**26,), (layers, 2)))
    assert tj.explain(jax.grad(qaoa, 1), *types).peak_bytes < 4 * 2**29


def test_a_layer_is_traced_once_and_may_take_a_pytree(rng):
    state, traces = random_state(rng, 5), []
    angles, costs = rng.normal(size=(3, 2)), rng.normal(size=(3, 32))

    def layer(own):
        traces.append(own)
        gates = [H, Rotations(["Y0 X3", "Z1"], own["angles"]), Phase(own["cost"], 0.5)]
        return gates, [[2], None, range(5)]

    result = apply_layers(state, layer, {"angles": angles, "cost": costs})
    assert len(traces) == 1
    assert_near(apply_layers(state, layer, {"angles": angles[:0], "cost": costs[:0]}), state)
    for own, cost in zip(angles, costs, strict=True):
        state = with_gates(state, *layer({"angles": own, "cost": cost}))
    assert_near(result, state)


def classifier(qubits, xp, apply, weights, features):
    """Each example's own rotations, and then layers that all share."""
    ys, ring = [f"Y{x}" for x in range(qubits)], [(x, (x + 1) % qubits) for x in range(qubits)]
    gates, wires = [Rotations(ys, features)], [None]
    for layer in range(len(weights)):
        gates += [Rotations(ys, weights[layer]), *[Controlled(X)] * qubits]
        wires += [None, *ring]
    return xp.real(apply(np.eye(2**qubits, dtype=complex)[0], gates, wires)[1])


def test_a_batch_prepares_its_shared_gates_once_and_fills_tiles_with_small_states():
    each = jax.vmap(partial(classifier, 4, jnp, partial(apply_gates, unitary=True)), (None, 0))
    found = launches(jax.grad(lambda w, x: each(w, x).sum()), np.ones((3, 4)), np.ones((640, 4)))
    shapes = {
        (x.invars[0].aval.shape, x.invars[-1 if x.primitive.multiple_results else 1].aval.shape[0])
        for x, _ in found
    }
    assert shapes == {((640, 16), 640), ((10, 1024), 1)}


@pytest.mark.sanitize
@pytest.mark.parametrize("per_example", [False, *slow(True)])
@slow_on_the_shim
def test_gradients_by_shared_gates_over_several_passes(rng, per_example):
    weights, features = rng.normal(size=(12, 3)), rng.normal(size=(5, 3))
    ours = partial(classifier, 3, jnp, partial(apply_gates, unitary=True))
    gradient = autograd.grad(partial(classifier, 3, anp, with_gates))
    expected = np.array([gradient(weights, x) for x in features])
    if per_example:
        assert_near(on_kernels(jax.vmap(jax.grad(ours), (None, 0)), weights, features), expected)
    else:
        total = jax.grad(lambda w, x: jax.vmap(ours, (None, 0))(w, x).sum())
        assert_near(on_kernels(total, weights, features), expected.sum(0))


@pytest.mark.parametrize(
    ("gate", "wires", "error", "message"),
    [
        (Controlled(X, (1, 1)), [0], ValueError, r"has 2 controls"),
        (Controlled(X), [0], ValueError, r"gates\[0\].gate acts on the wires \(\)"),
        (Controlled(Rotations(["X0"], [1])), [0], ValueError, "acts on its own control, wire 0"),
        (Rotations(["X0"], [1]), [0], ValueError, "Its own wires must be None"),
        (
            Rotations(["X0"], [1, 2]),
            None,
            ValueError,
            "angles must have an entry for each of the 1",
        ),
        (Rotations(["X7"], [1]), None, ValueError, r"paulis\[0\] = 'X7' names wire 7"),
        (Phase(np.ones(4), 1), [0], ValueError, r"its cost must have the shape \(2,\)"),
        (Phase(np.ones(2, complex), 1), [0], TypeError, "cost must be real"),
        (Phase(np.ones(2), np.ones(2)), [0], ValueError, "angle must be a scalar"),
        (X, None, TypeError, "only a bare Rotations takes"),
    ],
)
def test_bad_gates_are_named(gate, wires, error, message):
    with pytest.raises(error, match=f"apply_gates: .*{message}"):
        apply_gates(np.ones(4), [gate], [wires])


def test_bad_controls_terms_and_layers_are_named():
    with pytest.raises(ValueError, match="Controlled: values must be 0 or 1"):
        Controlled(X, (2,))
    with pytest.raises(TypeError, match="Rotations: paulis must be a list of strings"):
        Rotations([0], [1])
    with pytest.raises(ValueError, match="apply_layers: parameters must be arrays whose first"):
        apply_layers(np.ones(2), lambda _: ([], []), (np.ones(2), np.ones(3)))
    with pytest.raises(TypeError, match=r"apply_layers: layer must return \(gates, wires\)"):
        apply_layers(np.ones(2), lambda _: [X], np.ones(2))
