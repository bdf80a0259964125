"""Probabilities, samples, measurements and density matrices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.stats import chisquare

import tenferro_jax as tj
from fuzz.families.statevector import density_matrix, marginals
from tests.support import slow
from tests.support.backends import lowered_for_cuda, on_kernels, portably
from tests.support.states import assert_near, random_state

probabilities, sample = tj.statevector.probabilities, tj.statevector.sample


@pytest.mark.parametrize("wires", [(4, 1), *slow(None, (), (5, 4, 3, 2, 0, 1))])
def test_probabilities_are_summed_in_double_precision_without_x64(run, rng, wires):
    state = 1e-30 * random_state(rng, 6, "complex64").reshape((2,) * 6)  # its squares underflow
    with jax.enable_x64(False):
        result = run(partial(probabilities, wires=wires), state)
    assert result.dtype == np.float32
    assert_near(
        result, marginals(state.astype(complex), range(6) if wires is None else wires), 1e-7
    )


@pytest.mark.slow
@pytest.mark.parametrize("wires", [None, [2, 0]])
def test_probabilities_differentiate_to_second_order(rng, wires):
    check_grads(jax.jit(partial(probabilities, wires=wires)), (3 * random_state(rng, 3),), order=2)


def test_samples_pass_a_chi_squared_test_and_never_show_an_impossible_outcome(rng):
    state = 7 * random_state(rng, 7, "complex64") * (np.arange(128) % 3 > 0)
    bits = sample(jax.random.key(1), state, 50_000)
    seen, expected = np.bincount(bits @ 2 ** np.arange(7)[::-1]), marginals(state, range(7))
    assert bits.dtype == np.int32 and not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], 50_000 * expected[expected > 0], sum_check=False)[1] > 0.01


@pytest.mark.slow
def test_one_key_gives_the_same_bits_on_every_backend_with_either_x64_setting(rng):
    draw = lambda x: sample(jax.random.PRNGKey(1), x, 100, [8, 0, -1])  # noqa: E731
    state = random_state(rng, 12, "complex64")
    with jax.enable_x64(False):
        bits = on_kernels(draw, state)
    assert (bits == portably(draw, state)).all()
    assert (bits == sample(jax.random.PRNGKey(1), state, 100)[:, [8, 0, 11]]).all()


@pytest.mark.slow
def test_every_bit_of_a_large_uniform_state_is_fair():
    with jax.enable_x64(False):
        bits = sample(jax.random.key(0), jnp.full(2**26, 2.0**-13, np.complex64), 270_000)
    assert np.abs(np.mean(np.asarray(bits), 0) - 0.5).max() < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_equals_a_loop(rng, axes):
    stacks = jax.random.split(jax.random.key(0), 3), random_state(rng, 6, batch=(3,))
    pick = lambda i: [x[0 if axis is None else i] for x, axis in zip(stacks, axes, strict=True)]  # noqa: E731
    draw = partial(sample, shots=9)
    expected = [draw(*pick(i)) for i in range(3)]
    assert (jax.vmap(draw, axes)(*pick(slice(None))) == np.array(expected)).all()


def test_a_state_that_cannot_be_normalised_is_marked():
    states = np.array([[0, 0], [1, np.nan], [np.inf, 1], [0, 2]], complex)
    bits = jax.vmap(lambda x: sample(jax.random.key(0), x, 1))(states)
    assert bits.ravel().tolist() == [-1, -1, -1, 1]
    assert np.isnan(jax.vmap(probabilities)(states)).any(1).tolist() == [True, True, True, False]
    assert sample(jax.random.key(0), states[3], 0).shape == (0, 1)


@pytest.mark.slow
def test_33_qubits_lower_without_x64_and_many_keys_copy_no_state():
    state = jax.ShapeDtypeStruct((2**33,), np.complex64)

    def both(x):
        keys = jax.random.split(jax.random.key(0))
        return jax.vmap(lambda key: sample(key, x, 10))(keys), probabilities(x, [0, 32])

    with jax.enable_x64(False):
        assert "tensor<268435456xf64>" in lowered_for_cuda(both, state)
        assert tj.explain(both, state).peak_bytes < 1.04 * 2**36


@pytest.mark.parametrize(
    ("key", "shots", "wires", "error", "message"),
    [
        (0, 1, None, TypeError, "key must be one key"),
        (None, -1, None, ValueError, "shots must be at least 0"),
        (None, 1e6, None, TypeError, "shots must be an integer"),
        (None, 1, [1, 1], ValueError, "wires names wire 1 twice"),
    ],
)
def test_bad_arguments_are_named(key, shots, wires, error, message):
    with pytest.raises(error, match=f"sample: {message}"):
        sample(jax.random.key(0) if key is None else key, np.ones(4), shots, wires)


@pytest.mark.parametrize("norm", [1e-20, 1e10])
def test_the_gradient_of_a_probability_does_not_depend_on_the_norm(run, norm):
    with jax.enable_x64(False):
        found = run(jax.grad(lambda x: probabilities(norm * x)[0]), np.ones(2, "float32"))
    np.testing.assert_allclose(found, [0.5, -0.5], 1e-6)


def test_one_infinite_amplitude_makes_every_probability_nan(run):
    assert np.isnan(run(probabilities, np.array([np.inf, 1, 1, 0], "complex64"))).all()


@pytest.mark.parametrize("scale", [1.0, *slow(1e-30)])
def test_a_reduced_density_matrix_is_of_the_normalised_state(rng, scale):
    state = random_state(rng, 4, "complex64")
    found = tj.statevector.reduced_density_matrix(state * np.float32(scale), [3, 0])
    assert_near(found, density_matrix(state, [3, 0]), 1e-5)


def test_a_measurement_collapses_the_state_onto_the_sampled_bits(rng):
    state, keys = 3 * random_state(rng, 3).reshape(2, 2, 2), jax.random.split(jax.random.key(0), 8)
    measure = jax.jit(jax.vmap(partial(tj.statevector.measure, wires=[2, 0]), (0, None)))
    bits, collapsed = measure(keys, state)
    sampled = jax.vmap(lambda key: tj.statevector.sample(key, state, 1, [2, 0])[0])(keys)
    assert (bits == sampled).all() and len(np.unique(bits, axis=0)) > 1
    for (last, first), found in zip(np.asarray(bits), collapsed, strict=True):
        expected = np.zeros_like(state)
        expected[first, :, last] = state[first, :, last]
        assert_near(found, expected / np.linalg.norm(expected))
    bits, collapsed = measure(keys, 0 * state)
    assert (bits == -1).all() and np.isnan(collapsed).all()
