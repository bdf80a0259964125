"""`accelerate` on JAX's SVD and QR."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tenferro_jax as tj
from tenferro_jax._accelerate import decompositions
from tenferro_jax._accelerate.verdicts import Verdict
from tests.support.backends import on_kernels, portably, slow_on_the_shim
from tests.support.programs import primitive_counts
from tests.support.reference import assert_close, random
from tests.support.spectra import assert_svd

C = "complex128"
thin_svd = partial(jnp.linalg.svd, full_matrices=False)
FUNCTIONS = {"svd": thin_svd, "qr": jnp.linalg.qr, "eigh": jnp.linalg.eigh}


@pytest.fixture
def all_pay(monkeypatch):
    """Keeps a test independent of the planner's tuning."""
    monkeypatch.setattr(decompositions, "_gets_our_kernels", lambda stack: True)


def array(*shape, dtype="float64"):
    return jax.ShapeDtypeStruct(shape, dtype)


def verdicts(fn, *args):
    ops = ("tenferro_decompose", "tenferro_leading", *FUNCTIONS)
    decisions = [d for d in tj.explain(fn, *args).decisions if d.op in ops]
    return {Verdict((d.rewritten, d.reason)) for d in decisions}


def assert_all_ours(fn, *args):
    counts = primitive_counts(fn, *args)
    assert counts["tenferro_decompose"] + counts["tenferro_leading"], counts
    assert not counts.keys() & FUNCTIONS.keys(), counts


def truncated(a, svd=thin_svd):
    u, s, vh = svd(a)
    return u[..., :2], s[..., :2], vh[..., :2, :]


def product(u, s, vh):
    return (u * s[..., None, :] ** 2) @ vh


@pytest.mark.sanitize
def test_an_svd_follows_our_sign_rule_on_our_kernels(rng, all_pay):
    a, fn = random(rng, (2, 5, 3), C), tj.accelerate(thin_svd)
    assert_all_ours(fn, a)
    for matrix, *factors in zip(a, *on_kernels(fn, a), strict=True):
        assert_svd(matrix, *factors)
    assert_close(portably(fn, a), portably(thin_svd, a), 0)


@pytest.mark.parametrize("lower", [True, False])
def test_eigh_reads_one_triangle(rng, lower):
    a = np.tril(random(rng, (40, 40), C)) + np.triu(np.full((40, 40), np.nan), 1)
    a, fn = a if lower else a.T, with_options("eigh", lower=lower, symmetrize_input=False)
    assert_all_ours(tj.accelerate(fn), a)
    (v, w), (expected_v, expected_w) = on_kernels(tj.accelerate(fn), a), portably(fn, a)
    assert_close((abs(v), w), (abs(expected_v), expected_w), 1e-11)


def test_the_tiny_eigenvalues_of_a_graded_matrix_are_the_librarys(rng):
    grades = np.logspace(0, -20, 40)
    a = (np.eye(40) + 0.01 * rng.random((40, 40))) * np.outer(grades, grades)
    found = on_kernels(tj.accelerate(jnp.linalg.eigvalsh), a)
    np.testing.assert_allclose(found, jnp.linalg.eigvalsh(a), rtol=1e-12)


def with_options(fn, **options):
    return partial(getattr(lax.linalg, fn), **options)


SQUARE, TALL, WIDE = array(6, 6), array(6, 4), array(4, 6)
CASES = {
    "full and square": (jnp.linalg.svd, SQUARE, Verdict.SVD),
    "full and tall": (jnp.linalg.svd, TALL, Verdict.SVD),
    "full and wide": (jnp.linalg.svd, WIDE, Verdict.SVD),
    "the full factor unused": (lambda a: jnp.linalg.svd(a)[1:], TALL, Verdict.SVD),
    "a null space": (lambda a: jnp.linalg.svd(a)[2][4:], WIDE, Verdict.SVD),
    "values alone": (with_options("svd", compute_uv=False), TALL, Verdict.SVD),
    "pinv": (jnp.linalg.pinv, array(6, 4, dtype="float32"), Verdict.SVD),
    "slices": (truncated, TALL, Verdict.LEADING),
    "slices and all values": (lambda a: (truncated(a), thin_svd(a)[1]), TALL, Verdict.SVD),
    "rows of u": (lambda a: thin_svd(a)[0][:2], TALL, Verdict.SVD),
    "a slice of a view": (lambda a: thin_svd(a)[0].T[:, :2], SQUARE, Verdict.SVD),
    "a small eigh": (jnp.linalg.eigh, SQUARE, Verdict.ACCURACY),
    "eigh": (jnp.linalg.eigh, array(40, 40), Verdict.GROUPED),
    "a subset": (
        with_options("svd", full_matrices=False, subset_by_index=(1, 3)),
        SQUARE,
        Verdict.OPTIONS,
    ),
    "an algorithm": (
        with_options("svd", algorithm=lax.linalg.SvdAlgorithm.QR),
        SQUARE,
        Verdict.OPTIONS,
    ),
    "pivoting": (with_options("qr", pivoting=True), SQUARE, Verdict.OPTIONS),
    "a full wide QR": (lax.linalg.qr, WIDE, Verdict.GROUPED),
    "a full tall QR": (lax.linalg.qr, TALL, Verdict.GROUPED),
    "weak": (lambda a: lax.linalg.svd(jnp.full((4, 4), 1.0)), SQUARE, Verdict.UNUSUAL),
    "empty": (thin_svd, array(0, 4, 4), Verdict.SMALL),
    "tiny matrices": (thin_svd, array(10**5, 3, 3), Verdict.TINY_MATRICES),
    "custom_vmap": (jax.custom_batching.sequential_vmap(thin_svd), TALL, Verdict.CLOSED),
    "turned off inside": (tj.accelerate(thin_svd, decompositions=False), TALL, Verdict.TURNED_OFF),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_rewritten(all_pay, case):
    fn, a, verdict = CASES[case]
    assert verdicts(tj.accelerate(fn), a) == {verdict}
    assert jax.eval_shape(tj.accelerate(fn), a) == jax.eval_shape(fn, a)


@pytest.mark.parametrize("shape", [(48, 24, 24), (16, 200, 200), (4096, 4096)])
def test_a_qr_is_rewritten_unless_we_would_call_cusolver(shape):
    ours = tj.explain(tj.linalg.qr, array(*shape)).kernels
    expected = Verdict.CUSOLVER if "cuSOLVER" in ours[0].strategy else Verdict.GROUPED
    assert verdicts(tj.accelerate(jnp.linalg.qr), array(*shape)) == {expected}


@pytest.mark.parametrize("a", [array(40, 40), array(2048, 2048, dtype=C)])
def test_min_bytes_does_not_apply(a):
    assert_all_ours(tj.accelerate(thin_svd, min_bytes=1 << 40), a)


def test_the_keyword_keeps_jaxs_results(rng):
    a, fn = random(rng, (40, 3), C), tj.accelerate(thin_svd, decompositions=False)
    assert verdicts(fn, a) == {Verdict.TURNED_OFF}
    jax.tree.map(np.testing.assert_array_equal, fn(a), thin_svd(a))
    with pytest.raises(TypeError, match="accelerate: decompositions must be True or False"):
        tj.accelerate(thin_svd, decompositions="svd")


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="JAX itself refuses it")
def test_half_precision_is_left():
    assert verdicts(tj.accelerate(lax.linalg.qr), array(4, 4, dtype="bfloat16")) == {Verdict.DTYPE}


def test_a_program_with_strict_promotion_still_runs(rng):
    a = random(rng, (40, 3), C)
    with jax.numpy_dtype_promotion("strict"):
        assert verdicts(tj.accelerate(thin_svd), a) == {Verdict.SVD}
        assert_close(tj.accelerate(thin_svd)(a)[1], thin_svd(a)[1])


def test_symbolic_shapes_are_left():
    a = array(*jax.export.symbolic_shape("n, 40, 40"))
    assert primitive_counts(tj.accelerate(truncated), a)["svd"] == 1


def test_a_sharded_stack_is_ours_only_inside_shard_map():
    def stack_on(axis_type):
        mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
        return jax.device_put(np.ones((2, 40, 4)), NamedSharding(mesh, P("x")))

    assert verdicts(tj.accelerate(thin_svd), stack_on(AxisType.Auto)) == {Verdict.AUTO_SHARDED}
    a = stack_on(AxisType.Explicit)
    assert verdicts(tj.accelerate(thin_svd), a) == {Verdict.EXPLICIT_MESH}
    mapped = jax.shard_map(truncated, mesh=a.sharding.mesh, in_specs=P("x"), out_specs=P("x"))
    assert verdicts(tj.accelerate(mapped), a) == {Verdict.LEADING}
    assert_close(tj.accelerate(mapped)(a)[1], mapped(a)[1])


@slow_on_the_shim
def test_leading_slices_of_full_factors(rng):
    a = random(rng, (2, 40, 5), C)
    fn = tj.accelerate(partial(truncated, svd=jnp.linalg.svd))
    assert primitive_counts(fn, a)["tenferro_leading"] == 1
    for matrix, *factors in zip(a, *on_kernels(fn, a), strict=True):
        assert_svd(matrix, *factors)


def polar(a):
    u, _, vh = thin_svd(a)
    return u @ vh


@jax.custom_vjp
def recomputing(a):
    return product(*truncated(a))


recomputing.defvjp(
    lambda a: (product(*truncated(a)), a),
    lambda a, dy: jax.vjp(lambda a: product(*truncated(a)), a)[1](dy),
)


def loss(fn):
    return lambda a: jnp.sum(jnp.abs(fn(a) + 0.5) ** 2)


@pytest.mark.parametrize("fn", [recomputing, jax.checkpoint(lambda a: product(*truncated(a)))])
def test_a_matrix_that_is_decomposed_again_gets_the_same_method(fn):
    """Two methods would choose different vectors at a tie."""
    for program in (
        tj.accelerate(jax.value_and_grad(loss(fn))),
        jax.value_and_grad(tj.accelerate(loss(fn))),
    ):
        counts = primitive_counts(program, array(40, 5))
        assert sorted((counts["tenferro_decompose"], counts["tenferro_leading"])) == [0, 2]


@pytest.mark.parametrize(
    "nested",
    [
        jax.jit(polar),
        lambda a: lax.scan(lambda x, _: (polar(x), None), a, length=2)[0],
        lambda a: lax.while_loop(lambda x: x[0, 0] > 1, polar, a),
        lambda a: lax.cond(a[0, 0] > 0, polar, jnp.sin, a),
        jax.checkpoint(polar),
        jax.jit(recomputing),
    ],
)
def test_at_any_depth(nested):
    assert_all_ours(tj.accelerate(nested), array(40, 3))


def triangles(a):
    q, r = jnp.linalg.qr(a)
    return q @ (r * jnp.abs(r))


@pytest.mark.parametrize("fn", [polar, triangles, lambda a: product(*truncated(a))])
def test_gradients_on_either_side(rng, all_pay, fn):
    a = random(rng, (5, 3), C)
    expected = portably(jax.value_and_grad(loss(fn)), a)
    for ours in (
        tj.accelerate(jax.value_and_grad(loss(fn))),
        jax.value_and_grad(tj.accelerate(loss(fn))),
    ):
        assert_all_ours(ours, a)
        assert_close(portably(ours, a), expected)


def test_the_gradient_of_the_values_alone_is_right_at_ties():
    nuclear_norm = tj.accelerate(lambda a: jnp.linalg.svd(a, full_matrices=False)[1].sum())
    np.testing.assert_allclose(portably(jax.grad(nuclear_norm), np.eye(40, 3)), np.eye(40, 3))
