"""Sharded batches and sharded states, on host devices."""

import socket
import subprocess
import sys
from functools import partial

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.stats import chisquare

import tenferro_jax as tj
from fuzz.call import Draw
from fuzz.families.statevector import (
    ANGLES,
    density_matrix,
    marginals,
    some_gate,
    with_gates,
    with_pauli,
)
from tenferro_jax import statevector as sv
from tenferro_jax._ops.elementwise.ldexp import ldexp
from tests.support import slow_rows
from tests.support.backends import lowered_for_cuda
from tests.support.meshes import collectives, host_mesh, placed, spec_of
from tests.support.states import assert_near, random_circuit, random_state

QUBITS = 10
TERMS = ["Z0 Z5", "X0 Y9", "Y1 Z2 X3", "X0 Z1", "X7", ""]
LAYOUTS = {"flat": ((2**QUBITS,), P(("x", "y"))), "tensor": ((2,) * QUBITS, P("y"))}


def sharded(state, layout="flat"):
    shape, spec = LAYOUTS[layout]
    return placed(host_mesh(), [state.reshape(shape)], [spec])[0]


def every_kind(rng, seed):
    """Gates as a function of an array module and angles, and wires. Many are on sharded wires."""
    draw, cost = Draw(seed, 0), rng.normal(size=2**QUBITS)
    kinds = ["small", "small", "diagonal", "controlled", "rotations"]
    drawn = [some_gate(draw, [0, 1, 2, 3 + i % 7], kinds) for i in range(14)]

    def gates(xp, angles):
        own = [gate(xp, angles[i]) for i, (gate, _) in enumerate(drawn)]
        return [*own[:7], sv.Phase(cost, angles[0, 0]), *own[7:]]

    wires = [own for _, own in drawn]
    return gates, [*wires[:7], range(QUBITS), *wires[7:]]


@pytest.mark.parametrize(
    ("layout", "unitary", "seed"),
    [("flat", True, 0), *slow_rows(("tensor", False, 1))],
)
def test_a_sharded_state_stays_sharded_through_a_gradient(rng, layout, unitary, seed):
    state, angles = random_state(rng, QUBITS), rng.normal(size=(14, ANGLES))
    (gates, wires), weights = every_kind(rng, seed), rng.normal(size=len(TERMS))

    def energy(angles, state):
        final = sv.apply_gates(state, gates(jnp, angles), wires, unitary=unitary)
        return sv.expectation(final, TERMS, weights), final

    def in_numpy(angles):
        final = with_gates(state, gates(anp, angles), wires)
        summed = sum(x * with_pauli(final, term) for x, term in zip(weights, TERMS, strict=True))
        return anp.real(anp.sum(anp.conj(final) * summed))

    with jax.set_mesh(host_mesh()):
        given = sharded(state, layout)
        program = jax.jit(jax.value_and_grad(energy, has_aux=True)).lower(angles, given).compile()
        (value, final), gradient = program(angles, given)
    assert spec_of(final) == spec_of(given)
    assert "all-to-all" in program.as_text() and "all-gather" not in program.as_text()
    assert_near(np.ravel(np.asarray(final)), with_gates(state, gates(np, angles), wires))
    assert_near(np.asarray(value), in_numpy(angles))
    assert_near(np.asarray(gradient), autograd.grad(in_numpy)(angles))


@pytest.mark.slow
def test_wide_gates_layers_and_forward_mode_on_shards(rng):
    state, angles = random_state(rng, QUBITS), rng.normal(size=(2, 2))
    wide, cost = np.linalg.qr(rng.normal(size=(32, 32))).Q, rng.normal(size=32)

    def final(state, angles):
        def layer(x):
            gates = [wide, sv.Rotations(["Y0 Z9"], x[:1]), sv.Controlled(sv.Phase(cost, x[1]))]
            return gates, [(3, 0, 1, 9, 2), None, (0, 7, 1, 2, 3, 4)]

        return jax.jvp(partial(sv.apply_layers, state, layer), (angles,), (angles,))

    found, expected = (jax.jit(final)(x, angles) for x in (sharded(state, "tensor"), state))
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(np.ravel(np.asarray(actual)), np.asarray(wanted))


@pytest.mark.parametrize("layout", [pytest.param(x, marks=pytest.mark.slow) for x in LAYOUTS])
def test_a_sharded_state_is_read_without_gathering_it(rng, layout):
    state = random_state(rng, QUBITS) * np.repeat([0, 3, 1, 2], 2**QUBITS // 4)
    wires, key, shots = [9, 0, 1], jax.random.key(0), 4000

    def read(state):
        return (
            sv.apply_paulis(state, TERMS, np.arange(6.0)),
            sv.probabilities(state),
            sv.probabilities(state, wires),
            sv.reduced_density_matrix(state, wires),
            sv.sample(key, state, shots, wires),
            sv.measure(key, state, [0]),
        )

    given = sharded(state, layout)
    program = jax.jit(read).lower(given).compile()
    assert "all-gather" not in program.as_text()
    assert layout != "flat" or "all_gather" not in lowered_for_cuda(read, given)
    summed, every, some, matrix, bits, (bit, collapsed) = jax.tree.map(np.asarray, program(given))
    expected = marginals(state, wires)
    assert_near(summed.ravel(), sum(i * with_pauli(state, x) for i, x in enumerate(TERMS)))
    assert_near(every.ravel(), marginals(state, range(QUBITS)))
    assert_near(some.ravel(), expected)
    assert_near(matrix, density_matrix(state, wires))
    seen = np.bincount(bits @ [4, 2, 1], minlength=8)
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], shots * expected[expected > 0]).pvalue > 1e-4
    kept = with_gates(state, [np.eye(2)[bit[0]]], [[0]])
    assert_near(collapsed.ravel(), kept / np.linalg.norm(kept))
    assert (np.asarray(program(0 * given)[4]) == -1).all()


def test_gates_that_only_read_sharded_wires_cause_no_traffic(rng):
    state, (turn,) = random_state(rng, QUBITS), random_circuit(rng, 1, [1])[0]
    signs, rotation = np.array([1, 1, 1, -1.0]), sv.Rotations(["Z1 X5", "Z2"], np.ones(2))
    gates = [sv.Controlled(turn), rotation, signs, turn, signs[2:], turn]
    wires = [(0, 5), None, (2, 6), 6, 0, 9]
    given, program = sharded(state), jax.jit(lambda x: sv.apply_gates(x, gates, wires))
    assert not collectives(program, given)
    listed = [[x] if isinstance(x, int) else x for x in wires]
    assert_near(np.asarray(program(given)), with_gates(state, gates, listed))


@pytest.mark.parametrize("spec", [P(None, ("x", "y")), P("x")], ids=["costs", "layers"])
def test_each_layer_may_have_its_own_sharded_cost(rng, spec):
    state, costs = random_state(rng, QUBITS), rng.normal(size=(4, 2**QUBITS))

    def final(state, costs):
        return sv.apply_layers(state, lambda x: ([sv.Phase(x, 0.3)], [range(QUBITS)]), costs)

    given = sharded(state), *placed(host_mesh(), [costs], [spec])
    assert spec[0] or not collectives(final, *given)
    assert_near(np.asarray(jax.jit(final)(*given)), state * np.exp(-0.3j * costs.sum(0)))


@pytest.mark.slow
def test_an_eager_gradient_on_shards_compiles_once(rng, caplog):
    def energy(angles):
        gates = [sv.Rotations(["Y0", "Z0 Y9"], angles)]
        return sv.expectation(sv.apply_gates(state, gates, [None], unitary=True), ["Z0"]).sum()

    with jax.set_mesh(host_mesh()):
        state, angles = sharded(random_state(rng, QUBITS)), jnp.ones(2)
        first = jax.grad(energy)(angles)
        with jax.log_compiles():
            assert (np.asarray(jax.grad(energy)(angles)) == np.asarray(first)).all()
    assert "Compiling" not in caplog.text


def test_a_rotation_that_no_shard_can_hold_is_refused():
    rotation = sv.Rotations([" ".join(f"X{wire}" for wire in range(5))], [1.0])
    with pytest.raises(ValueError, match="in 8 shards, a rotation may have at most 4 Xs and Ys"):
        sv.apply_gates(sharded(np.ones(2**QUBITS)), [rotation], [None])


def layered_energy(qubits, cost, angles):
    def layer(own):
        mixer = sv.Rotations([f"X{wire}" for wire in range(qubits)], own[1:])
        return [sv.Phase(cost, own[0]), mixer], [range(qubits), None]

    uniform = jnp.ones_like(cost, np.complex64) * 2 ** (-qubits / 2)
    terms = [f"{x}{wire} {x}{wire + 1}" for wire in range(qubits - 1) for x in "XZ"]
    return sv.expectation(sv.apply_layers(uniform, layer, angles), terms).sum()


@pytest.mark.slow
def test_a_gradient_of_35_qubits_on_16_devices_holds_under_five_shards():
    mesh, layers = AbstractMesh((16,), ("x",), (AxisType.Explicit,)), 3
    cost = jax.ShapeDtypeStruct((2**35,), np.float32, sharding=NamedSharding(mesh, P("x")))
    operands = cost, jax.ShapeDtypeStruct((layers, 36), np.float32)
    gradient = jax.value_and_grad(partial(layered_energy, 35), 1)
    with jax.sharding.use_abstract_mesh(mesh):
        assert 3 < tj.explain(gradient, *operands).peak_bytes / (8 << 31) < 5
        text = lowered_for_cuda(gradient, *operands)
    # Each layer has one exchange for its sharded wires, and one back. The backward pass moves two.
    assert text.count("stablehlo.all_to_all") <= 3 * 2 * layers
    assert "all_gather" not in text and "@tenferro_launch" in text


@pytest.mark.slow
def test_a_sharded_batch_stays_sharded(rng):
    weights, features = rng.normal(size=20), rng.normal(size=(8, 2))

    def output(weights, features):
        gates = [sv.Rotations(["Y0", "Y1"], features), sv.Rotations(["X0 Z1", "Y1"] * 10, weights)]
        listed = [
            np.eye(2, dtype=complex)[::-1],
            *[jnp.exp(1j * features)[::-1] for _ in range(17)],
        ]
        wires = [None, None, *[0] * 18]
        state = sv.apply_gates(jnp.ones(4, complex), gates + listed, wires, unitary=True)
        coherence = sv.reduced_density_matrix(state, [1, 0])[0, 1].real
        return sv.expectation(state, ["Z0"])[0] + sv.probabilities(state, [1])[0] + coherence

    def loss(weights, features):
        outputs = jax.vmap(output, (None, 0))(weights, features)
        return (outputs**2).sum(), outputs

    gradient = jax.grad(loss, has_aux=True)
    expected, _ = jax.jit(gradient)(weights, features)
    with jax.set_mesh(host_mesh()):
        given = placed(host_mesh(), [weights, features], [P(), P("x")])
        assert collectives(gradient, *given) == {"all-reduce"}
        found, outputs = jax.jit(gradient)(*given)
    assert spec_of(outputs) == P("x")
    assert_near(np.asarray(found), np.asarray(expected))


def assert_keeps_its_batch_sharded(fn, weights, features):
    expected = jax.jit(fn)(weights, features)
    with jax.set_mesh(host_mesh()):
        given = placed(host_mesh(), [weights, features], [P(), P("x")])
        program = jax.jit(fn).lower(*given).compile()
        found = program(*given)
    assert "all-gather" not in program.as_text()
    assert_near(np.asarray(found), np.asarray(expected))


def test_a_sharded_batch_inside_another_vmap(rng):
    def final(state, angles):
        return sv.apply_gates(state, [sv.Rotations(["Y0", "X0 Z1"], angles)], [None])

    each = jax.vmap(jax.vmap(final, (None, 0)), (0, None))
    assert_keeps_its_batch_sharded(each, random_state(rng, 2, batch=(2,)), rng.normal(size=(4, 2)))


def test_each_gradient_of_a_sharded_batch_undoes_a_matrix_on_three_wires(rng):
    def loss(state, gate):
        return sv.apply_gates(state, [gate], [(2, 0, 1)], unitary=True)[3].real ** 2

    gates, _ = random_circuit(rng, 3, [3] * 4)
    each = jax.vmap(jax.grad(loss, 1), (None, 0))
    assert_keeps_its_batch_sharded(each, random_state(rng, 3), np.array(gates))


def test_the_gradient_of_a_shared_state_that_a_sharded_batch_rescales(rng):
    def loss(state, exponents):
        return jnp.sin(jax.vmap(ldexp, (None, 0))(state, exponents)).sum()

    assert_keeps_its_batch_sharded(jax.grad(loss), rng.normal(size=4), np.int32([0, 1, -1, 2]))


def test_each_gradient_of_a_sharded_batch_of_probabilities(rng):
    each = jax.vmap(jax.grad(lambda w, x: sv.probabilities(x, [3, 0, 1]) @ w, 1), (None, 0))
    assert_keeps_its_batch_sharded(each, rng.normal(size=8), 3 * random_state(rng, 4, batch=(4,)))


@pytest.mark.slow
@pytest.mark.parametrize("by_shard_map", [False, True])
def test_a_sharded_batch_of_sharded_states(rng, by_shard_map):
    def energy(angles, state):
        final = sv.apply_gates(state, [sv.Rotations(["X0", "Y1 Z7"], angles)], [None], unitary=True)
        return sv.expectation(final, ["Z0 Z3", "X1"]).sum()

    operands = rng.normal(size=(2, 2)), random_state(rng, 8)
    gradients = jax.grad(lambda *x: jax.vmap(energy, (0, None))(*x).sum())
    expected = jax.jit(gradients)(*operands)
    if by_shard_map:
        specs = {"in_specs": (P("b"), P()), "out_specs": P("b")}
        gradients = jax.shard_map(gradients, axis_names={"b"}, **specs)
    mesh = jax.make_mesh((2, 2), ("b", "x"), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        found = jax.jit(gradients)(*placed(mesh, operands, [P("b"), P("x")]))
    assert_near(np.asarray(found), np.asarray(expected))


_ONE_OF_TWO = """
import sys
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from tenferro_jax import statevector as sv

def energy(angles, state):
    gates = [sv.Rotations(["Y0", "X1 Y7", "Z0 Y3"], angles)]
    final = sv.apply_gates(state, gates, [None], unitary=True)
    return sv.expectation(final, ["X0 Z7", "Z1 X3"]).sum()

state, angles = np.linspace(0, 0.1, 256, dtype="float32"), np.float32([0.3, 0.5, 0.7])
expected = np.asarray(jax.jit(jax.grad(energy))(angles, state))
mesh = jax.make_mesh((4,), ("x",))
with jax.set_mesh(mesh):
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    shards = jax.make_array_from_callback(state.shape, sharding, state.__getitem__)
    found = jax.jit(jax.grad(energy))(angles, shards)
assert not shards.is_fully_addressable
np.testing.assert_allclose(found.addressable_data(0), expected, atol=1e-5)
"""


@pytest.mark.slow
def test_two_processes_share_a_state():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    processes = [subprocess.Popen([sys.executable, "-c", _ONE_OF_TWO, address, x]) for x in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
