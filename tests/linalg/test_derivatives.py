"""Derivatives against finite differences. test_ties.py has more on ties and zeros."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import tenferro_jax as tj
from tenferro_jax._ops.core.jaxprs import equations
from tests.support.reference import assert_close, random
from tests.support.spectra import adjoint, with_values

split_matrix = partial(tj.split, "ab->ak,kb")


def weighted_sum(rng, fn, a):
    """A real loss that depends on every result, and not linearly."""
    weights = [random(rng, y.shape, y.dtype) for y in jax.tree.leaves(jax.eval_shape(fn, a))]
    return lambda a: sum(
        jnp.sin((w * y).real).sum() for w, y in zip(weights, jax.tree.leaves(fn(a)), strict=True)
    )


def assert_two_derivatives(rng, fn, a):
    """The gradient, and its tangent, against differences. One program keeps compiling short."""
    loss, direction, step = weighted_sum(rng, fn, a), random(rng, a.shape, a.dtype), 1e-6
    everything = jax.jit(lambda a: jax.jvp(jax.value_and_grad(loss), [a], [direction]))
    (_, gradient), tangents = everything(a)
    after, before = everything(a + step * direction)[0], everything(a - step * direction)[0]
    assert_close(tangents, jax.tree.map(lambda x, y: (x - y) / (2 * step), after, before), 1e-6)
    assert_close(np.sum(gradient * direction).real, tangents[0], 1e-10)


def truncating(method, a):
    result = split_matrix(
        a, method=method, max_rank=4, cutoff=0.1, absorb=(0.5, -1), normalize=True
    )
    return *result[:3], result.discarded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        (tj.linalg.svd, (6, 4), "complex128"),
        (tj.linalg.svd, (4, 6), "float64"),
        (tj.linalg.qr, (6, 4), "float64"),
        (tj.linalg.qr, (4, 6), "complex128"),
        (tj.linalg.eigh, (5, 5), "complex128"),
        (partial(truncating, "svd"), (5, 7), "complex128"),
        (partial(truncating, "svd"), (7, 5), "float64"),
        (partial(truncating, "eigh"), (5, 5), "complex128"),
        (lambda a: split_matrix(a, max_rank=1, absorb="left")[:3], (26, 25), "float64"),
    ],
)
def test_to_second_order(rng, fn, shape, dtype):
    assert_two_derivatives(rng, fn, with_values(rng, shape, np.linspace(1, 0.2, min(shape)), dtype))


@pytest.mark.slow
def test_every_order_of_the_two_modes(rng):
    check_grads(
        jax.jit(partial(truncating, "svd")), [with_values(rng, (5, 6), "flat")], 2, eps=1e-6
    )


@pytest.mark.parametrize(
    ("method", "absorb"), [("svd", "both"), ("svd", "left"), ("svd", (-0.5, 2)), ("eigh", "right")]
)
def test_an_invariant_loss_has_its_true_gradient_at_ties(rng, method, absorb):
    a = with_values(rng, (8, 8), [3, 3, 2, 2, 2, 1, 1, 0], "complex128", method == "eigh")

    def invariants(a):
        left, _, right, *_ = split_matrix(a, method=method, max_rank=5, absorb=absorb)
        return left @ right, left @ adjoint(left), adjoint(right) @ right

    both = jax.jit(jax.value_and_grad(weighted_sum(rng, invariants, a)))
    direction, step = random(rng, a.shape, a.dtype), 1e-6
    difference = (both(a + step * direction)[0] - both(a - step * direction)[0]) / (2 * step)
    assert_close(np.sum(both(a)[1] * direction).real, difference, 1e-6)


def test_the_gradient_scales_with_huge_and_tiny_input(rng):
    def loss(a, scale):
        result = split_matrix(a * scale, max_rank=2, absorb="right")
        return (result.left @ (result.right / scale)).sum() + result.discarded

    scales = np.array([1, 1e-200, 1e200])
    gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(random(rng, (5, 4)), scales)
    assert_close(gradients[1:], gradients[[0, 0], ...])


def test_a_truncations_gradient_decomposes_nothing_more():
    loss = lambda a: split_matrix(a, max_rank=4).left.sum()  # noqa: E731
    found = equations(jax.make_jaxpr(jax.grad(loss))(np.ones((30, 40))).jaxpr)
    names = [x.primitive.name for x in found]
    decompositions = {"tenferro_leading", "tenferro_decompose", "svd", "eigh"}
    assert [x for x in names if x in decompositions] == ["tenferro_leading"]


def test_only_the_blocks_that_move_get_tangents(rng):
    fixed, a = np.full((2, 2), np.nan), random(rng, (3, 4))
    values = lambda a: tj.linalg.grouped_svd([fixed, a, a[:0]])[1].S.sum()  # noqa: E731
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    assert_close(jax.jit(jax.grad(values))(a), u @ vh)


@pytest.mark.slow
def test_through_a_checkpointed_scan_to_second_order(rng):
    def step(a, _):
        result = split_matrix(a + a @ a / 4, max_rank=2, absorb="both")
        return result.left @ result.right, None

    a = with_values(rng, (3, 3), [1, 0.6, 0.2])
    assert_two_derivatives(rng, lambda a: jax.lax.scan(jax.checkpoint(step), a, length=2)[0], a)


WEIGHTS = np.arange(16.0).reshape(4, 4)


def linear(a):
    """Its gradient is WEIGHTS."""
    result = split_matrix(a, absorb="left")
    return (result.left @ result.right * WEIGHTS).sum()


def test_the_gradient_near_a_tie_outside_jit():
    assert_close(jax.grad(linear)(np.diag([1.7, 1 + 1e-9, 1, 0.3])), WEIGHTS, 1e-6)


def test_the_gradient_at_a_tie_of_the_value_that_another_gradient_gave():
    def in_a_loop(a):
        return jax.lax.map(linear, a[None]).sum()

    value = lambda a: jax.value_and_grad(in_a_loop)(a)[0]  # noqa: E731
    assert_close(jax.jit(jax.grad(value))(np.diag([2, 1, 1, 0.3])), WEIGHTS)


@pytest.mark.parametrize("method", ["svd", "lq"])
def test_a_normalised_splits_gradient_scales_with_its_input(rng, method):
    def loss(a):
        return split_matrix(a, method=method, absorb="left", normalize=True).left.sum()

    scales = np.float32([1, 1e-25, 1e25])[:, None, None]
    gradients = scales * jax.jit(jax.vmap(jax.grad(loss)))(scales * random(rng, (3, 2), "float32"))
    assert_close(gradients[1:], gradients[[0, 0], ...], 1e-4)
