"""quimb's and symmray's splits on our decompositions, held against theirs on NumPy arrays."""

from contextlib import ExitStack
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tests.support.programs import primitive_counts
from tests.support.reference import assert_close, random
from tests.support.spectra import adjoint, with_values

autoray = pytest.importorskip("autoray")

C = "complex128"


def is_ours(fn, *args):
    counts = primitive_counts(lambda *xs: fn(*xs), *args)
    ours, jaxs = counts["tenferro_decompose"], counts["svd"] + counts["qr"] + counts["eigh"]
    assert ours or jaxs, counts
    return bool(ours)


def svd_is_ours():
    return is_ours(lambda a: autoray.get_namespace(a).linalg.svd(a), jnp.ones((3, 2)))


@pytest.mark.parametrize(
    ("name", "options", "dtype", "ours"),
    [
        ("svd", {}, C, True),
        ("svd", {"full_matrices": False}, "float32", True),
        ("svd", {"full_matrices": True}, C, True),
        ("svd", {"compute_uv": False}, C, True),
        ("svd", {}, "int32", True),
        ("qr", {}, C, True),
        ("qr", {"mode": "complete"}, C, True),
        ("eigh", {}, C, False),
        ("eigh", {"UPLO": "U", "symmetrize_input": False}, C, False),
    ],
)
def test_results_have_the_types_of_the_function_displaced(name, options, dtype, ours):
    a = jax.ShapeDtypeStruct((2, 4, 4 if name == "eigh" else 3), dtype)
    fn = partial(autoray.do, f"linalg.{name}", **options)
    expected = jax.eval_shape(lambda a: fn(a), a)
    with tj.autoray_backend():
        assert is_ours(fn, a) == ours
        result = jax.eval_shape(lambda a: fn(a), a)
    assert jax.tree.leaves(result) == jax.tree.leaves(expected)
    assert getattr(result, "_fields", None) == getattr(expected, "_fields", None)


def test_any_open_block_can_turn_them_off():
    displaced = autoray.get_lib_fn("jax", "linalg.svd")
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(tj.autoray_backend())
        assert svd_is_ours()
        with tj.autoray_backend(decompositions=False), tj.autoray_backend():
            assert not svd_is_ours()
            assert autoray.get_lib_fn("jax", "einsum") is not jnp.einsum
        assert svd_is_ours()
        second.enter_context(tj.autoray_backend(decompositions=False))
        first.close()  # out of order, as in two threads
        assert not svd_is_ours()
    assert autoray.get_lib_fn("jax", "linalg.svd") is displaced
    assert autoray.get_lib_fn("jax", "einsum") is jnp.einsum


def test_the_keyword_is_checked():
    message = "autoray_backend: decompositions must be True or False"
    with pytest.raises(TypeError, match=message), tj.autoray_backend(decompositions="svd"):
        pass


def test_the_named_backend_keeps_jaxs_decompositions():
    assert not is_ours(partial(autoray.do, "linalg.qr", like="tenferro_jax"), jnp.ones((3, 2)))


@pytest.fixture
def qtn():
    return pytest.importorskip("quimb.tensor")


def split(qtn, a, **options):
    return qtn.Tensor(a, "ab").split("a", get="arrays", **options)


def invariants(*factors):
    """What no phase on the new bond changes."""
    left, *s, right = map(np.asarray, factors)
    return [left @ adjoint(left), adjoint(right) @ right, (left * (s[0] if s else 1)) @ right]


# quimb compiles its NumPy splits with Numba, which takes seconds for each method.
@pytest.mark.slow
@pytest.mark.jax_free
@pytest.mark.parametrize(
    "options",
    [
        {"cutoff": 1e-3, "cutoff_mode": "rel", "absorb": "both"},
        {"cutoff": 1e-3, "cutoff_mode": "rsum2", "absorb": "left", "renorm": True},
        {"cutoff": 0.02, "cutoff_mode": "abs", "absorb": None},
        {"cutoff": 0.0, "max_bond": 2, "absorb": "right"},
        {"method": "qr"},
        {"method": "lq"},
        {"method": "eigh", "max_bond": 3, "absorb": None},
    ],
)
def test_quimbs_splits(qtn, rng, options):
    is_eigh = options.get("method") == "eigh"
    a = with_values(rng, (5, 5 if is_eigh else 7), np.logspace(0, -5, 5), C, hermitian=is_eigh)
    expected = split(qtn, a, **options)
    with tj.autoray_backend():
        result = split(qtn, jnp.asarray(a), **options)
        traced = partial(split, qtn, **options | {"cutoff": 0.0, "renorm": None})
        assert is_ours(traced, a) != is_eigh
    assert [x.shape for x in result] == [x.shape for x in expected]
    assert_close(invariants(*result), invariants(*expected))


@pytest.mark.slow
@pytest.mark.jax_free
def test_quimb_canonizes_and_compresses(qtn):
    arrays, skeleton = qtn.pack(qtn.MPS_rand_state(5, 4, dtype=C, seed=0))

    def compressed(arrays):
        psi = qtn.unpack(arrays, skeleton)
        psi.canonicalize_(2, cur_orthog=None)
        psi.compress(max_bond=2, cutoff=0.0)
        return psi.to_dense()

    def loss(arrays):
        return abs(compressed(arrays)[3, 0]) ** 2

    expected, step = np.asarray(compressed(arrays)), 1e-6
    above, below = (loss(arrays | {1: arrays[1] + h}) for h in (step, -step))
    with tj.autoray_backend():
        assert is_ours(compressed, arrays)
        assert_close(jax.jit(compressed)(arrays), expected)
        gradient = jax.jit(jax.grad(loss))(arrays)
    assert gradient[1].real.sum() == pytest.approx((above - below) / (2 * step), rel=1e-6)


@pytest.mark.jax_free
def test_the_gradient_of_a_quimb_split(qtn, rng):
    def loss(a):
        left, right = split(qtn, a, max_bond=2, cutoff=0.0, absorb="right")
        return jnp.sum(jnp.abs(left @ right + 0.5) ** 3)

    a = random(rng, (4, 3), C)
    expected = jax.jit(jax.grad(loss))(a)
    with tj.autoray_backend():
        assert is_ours(jax.grad(loss), a)
        gradient = jax.jit(jax.grad(loss))
        assert_close(gradient(a), expected)
    with tj.autoray_backend(broadening=1e-12):
        assert np.isfinite(jax.jit(jax.grad(loss))(np.eye(4, 3, dtype=C))).all()


@pytest.mark.jax_free
@pytest.mark.parametrize("name", ["svd", "qr"])
def test_symmray(qtn, name):
    symmray = pytest.importorskip("symmray")
    a = symmray.utils.get_rand("Z2", (4, 6), duals=[False, True], seed=0, subsizes="equal")

    def restored(blocks):
        x = a.copy()
        x.set_params(blocks)
        left, *s, right = getattr(symmray.linalg, name)(x)
        return ((symmray.multiply_diagonal(left, *s, 1) if s else left) @ right).get_params()

    with tj.autoray_backend():
        assert is_ours(restored, a.get_params())
        assert_close(jax.jit(restored)(a.get_params()), a.get_params())
