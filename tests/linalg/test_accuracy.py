"""Every method meets the promised accuracy, on every kind of spectrum and at every scale."""

from functools import partial

import jax
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax._ops.linalg.library import jittered, library_factors
from tests.support import shim
from tests.support.backends import has_gpu, portably
from tests.support.methods import by, forcing
from tests.support.reference import FLOATS, assert_close, random
from tests.support.spectra import CHECKS, SPECTRA, assert_small, assert_svd, with_values

DTYPES = FLOATS if has_gpu() else [np.dtype("float64"), np.dtype("complex64")]
GROWTH = 5 if has_gpu() else 1  # the shim is slow


def hard_stack(rng, kind, shape, dtype):
    """Each spectrum; a huge and a tiny matrix; and last an infinite one and one with NaN."""
    stack = [with_values(rng, shape, name, dtype, kind == "eigh") for name in SPECTRA]
    info = np.finfo(dtype)
    stack += [stack[0] * (info.max / 4), stack[2] * (info.tiny * 2.0**60)]
    stack = np.stack([*stack, stack[0], stack[0]])
    stack[-2, 1, 0], stack[-1, -1, -1] = np.inf, np.nan
    return stack


def check_hard_stack(check, stack, factors):
    for i in range(len(stack) - 2):
        check(stack[i], *(x[i] for x in factors))
    assert all(np.isnan(x[-2:]).all() for x in factors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["kernels", "library", "portable"])
@pytest.mark.parametrize(
    ("kind", "shape"), [("svd", (37, 50)), ("qr", (20, 41)), ("eigh", (35, 35))]
)
def test_hard_matrices(rng, kind, shape, method, dtype):
    stack = hard_stack(rng, kind, [GROWTH * side for side in shape], dtype)
    check_hard_stack(CHECKS[kind], stack, by(method, getattr(tj.linalg, kind), stack))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("svd", (32, 32)), ("svd", (9, 20)), ("qr", (32, 11)), ("qr", (8, 31)), ("eigh", (31, 31))],
)
def test_hard_matrices_that_a_warp_takes(rng, kind, shape, dtype):
    stack = hard_stack(rng, kind, shape, dtype)
    check_hard_stack(CHECKS[kind], stack, by("kernels", getattr(tj.linalg, kind), stack))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES if has_gpu() else DTYPES[:2], ids=str)
@pytest.mark.parametrize("kind", ["svd", "eigh"])
@pytest.mark.parametrize(("method", "keep"), [("library", 60), ("subspace", 6)])
def test_hard_matrices_truncated(rng, method, keep, kind, dtype):
    shape = GROWTH * (130 if kind == "svd" else 100), GROWTH * 100
    stack = hard_stack(rng, kind, shape, dtype)
    result = by(method, partial(tj.split, "zab->zak,zkb", method=kind, max_rank=keep), stack)
    check_hard_stack(assert_svd, stack, result[:3])
    squares = np.linalg.svd(stack[:6].astype(complex), compute_uv=False) ** 2
    expected = squares[:, keep:].sum(1) / squares.sum(1)
    assert_small(result.discarded[:6] - expected, 1000 * np.finfo(dtype).eps)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("kind", CHECKS)
@pytest.mark.parametrize("larger", [[(1, 40), (17, 33), (100, 6), (49, 49)], []], ids=len)
def test_a_group_of_unequal_blocks(rng, larger, kind, dtype):
    shapes = [(1, 1), (0, 3), (5, 1), (1, 2), *larger, (16, 16), (4, 0)]
    shapes = [(n, n) for _, n in shapes] if kind == "eigh" else shapes
    blocks = [with_values(rng, shape, "graded", dtype, kind == "eigh") for shape in shapes]
    decompose = getattr(tj.linalg, f"grouped_{kind}")
    with shim.misaligned():
        results = by("kernels", decompose, blocks)
    assert jax.tree.map(np.shape, results) == jax.tree.map(
        np.shape, jax.eval_shape(decompose, blocks)
    )
    for block, factors in zip(blocks, results, strict=True):
        if block.size:
            CHECKS[kind](block, *factors)


@pytest.mark.sanitize
def test_panels_too_tall_for_shared_memory(rng):
    blocks = [random(rng, shape, "complex128") for shape in [(900, 18), (40, 20)]]
    for block, factors in zip(blocks, by("kernels", tj.linalg.grouped_qr, blocks), strict=True):
        CHECKS["qr"](block, *factors)


@pytest.mark.parametrize("side", [8, 33])
@pytest.mark.parametrize("kind", CHECKS)
def test_signs_agree_between_our_kernels_and_lapack(rng, kind, side):
    """In a symmetric vector, rounding alone would say which entry is the largest."""
    wave = np.fft.fft(np.eye(side), norm="ortho")
    symmetric = (wave * np.arange(1, side + 1)) @ wave.T.conj()
    stack = np.stack([random(rng, (side, side), "complex128"), symmetric])
    decompose = getattr(tj.linalg, kind)
    assert_close(by("kernels", decompose, stack), portably(decompose, stack), 1e-11)


@pytest.mark.parametrize(("method", "side"), [("kernels", 20), ("kernels", 34), ("library", 300)])
@pytest.mark.parametrize("kind", CHECKS)
def test_matrices_of_zeros_and_ones(kind, method, side):
    ones, eye, corner = np.ones((side, side)), np.eye(side), np.pad(np.ones((3, 3)), (side - 3, 0))
    stack = np.stack([ones, 0.7 * ones, eye, eye[::-1], np.eye(side, k=1), corner])
    results = by(method, getattr(tj.linalg, kind), stack)
    for i, a in enumerate(stack):
        CHECKS[kind](a, *(x[i] for x in results))


@pytest.mark.slow
def test_a_bad_guess_costs_no_accuracy(rng):
    """The worst guess is exact for the wrong values, so that its residuals are zero."""
    a = with_values(rng, (130, 100), "graded")
    u = np.linalg.svd(a)[0]
    lefts = np.stack(
        [u[:, :6], u[:, 1:7], u[:, 50:56], u[:, [0] * 6], 0 * u[:, :6], np.nan * u[:, :6]]
    )

    def from_guess(a, left):
        return tj.split("ab->ak,kb", a, max_rank=6, guess=left)

    result = by("subspace", jax.vmap(from_guess, (None, 0)), a, lefts)
    for i in range(len(lefts)):
        assert_svd(a, *(x[i] for x in result[:3]))


def test_a_top_vector_that_is_orthogonal_to_a_fixed_start_is_found(rng):
    key = jax.random.key(0, impl="threefry2x32")
    start = np.asarray(jax.random.uniform(key, (512, 40), "float32", -1, 1), float)
    u = np.roll(np.linalg.qr(np.column_stack([start, random(rng, 512)]))[0], 1, 1)
    values = np.array([2, *np.linspace(0.99, 0.6, 40)])
    a = u * values @ np.linalg.qr(random(rng, (512, 41)))[0].T
    assert_small(
        by("subspace", partial(tj.split, "ab->ak,kb", max_rank=8), a).s - values[:8], 1e-12
    )


@pytest.mark.parametrize("method", ["kernels", "library"])
def test_a_qr_keeps_the_directions_of_small_columns(rng, method):
    a = random(rng, (2, 140, 5), "float32")
    q, _ = by(method, tj.linalg.qr, a * np.float32(1e-6 ** np.arange(5)))
    assert_small(np.abs(q.mT @ np.linalg.qr(a).Q) - np.eye(5), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", CHECKS)
def test_many_blocks_repeat_bit_for_bit(rng, kind):
    blocks = [random(rng, (side, side), "complex128") for side in [330, *range(1, 200, 3)]]
    with forcing("kernels"):
        decompose = jax.jit(lambda xs: getattr(tj.linalg, f"grouped_{kind}")(xs))
        first, *others = (jax.device_get(decompose(blocks)) for _ in range(4))
    CHECKS[kind](blocks[0], *first[0])
    assert jax.tree.all(jax.tree.map(np.array_equal, [first] * 3, others))


def test_values_ascend_where_the_library_leaves_a_tie_out_of_order(monkeypatch):
    disordered = np.eye(2), np.array([np.nextafter(1, 2), 1])
    monkeypatch.setattr(jax.lax.linalg, "eigh", lambda *_, **__: jax.device_put(disordered))
    w, _ = library_factors("eigh", np.eye(2))
    assert w[0] < w[1]


def sparse_symmetric(rng, count, side):
    """About one entry in a row, so the rank is low and many values are exactly tied."""
    shape = count, side, side
    stack = np.round(rng.normal(size=shape)) * (rng.random(shape) < 1 / side)
    return (stack + stack.mT).astype(np.float32)


@pytest.mark.parametrize("kind", ["qr", "eigh"])
def test_sparse_matrices_of_low_rank_in_the_library(rng, kind):
    stack = sparse_symmetric(rng, 40 * GROWTH, 67)
    results = by("library", getattr(tj.linalg, kind), stack)
    for i, a in enumerate(stack):
        CHECKS[kind](a, *(x[i] for x in results))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_jitter_keeps_the_columns_that_reflectors_leave_from_underflowing(rng, dtype):
    def least_square(a):
        """Householder QR, with none of LAPACK's rescaling."""
        squares = []
        while len(a) > 1 and (square := np.vdot(a[:, 0], a[:, 0]).real):
            squares.append(square)
            v = a[:, 0] / np.sqrt(square)
            v[0] += np.exp(1j * np.angle(v[0])) if a.dtype.kind == "c" else np.copysign(1, v[0])
            a = (a - np.outer(v, v.conj() @ a / abs(v[0])))[1:, 1:]
        return min(squares) if len(a) == 1 else 0

    constant, info = np.full((90, 90), 1.37, dtype), np.finfo(dtype)
    noisy = np.asarray(jittered(jax.numpy.asarray(constant)))
    assert abs(noisy - constant).max() <= 2 * info.eps
    assert least_square(constant) < info.tiny / info.eps < least_square(noisy)
    sparse = jax.numpy.asarray(sparse_symmetric(rng, 10, 67), dtype)
    assert min(map(least_square, np.asarray(jittered(sparse)))) > info.tiny / info.eps
