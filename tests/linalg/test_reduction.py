"""The reduction, divide and conquer, and the tree of QRs, beside LAPACK on the same matrices."""

from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag

import tenferro_jax as tj
from fuzz.architectures import planning_for
from fuzz.matrices import glued_wilkinson
from tenferro_jax._ops.linalg.tree import tree_of_qrs
from tenferro_jax._plan.linalg import teams
from tenferro_jax._plan.linalg.library import TreeOfQrs
from tenferro_jax._plan.linalg.problem import Stack
from tenferro_jax._plan.linalg.workspace import Padded
from tenferro_jax._runtime.device import current_target
from tests.support.backends import (
    eagerly_on_kernels,
    has_gpu,
    on_kernels,
    portably,
    slow_on_the_shim,
)
from tests.support.methods import by, forcing
from tests.support.reference import assert_close, random
from tests.support.spectra import CHECKS, with_values

SIDE = 400 if has_gpu() else 50
SANITIZED_SIDE = 70 if has_gpu() else 50  # racecheck takes long on more
EPS = np.finfo(float).eps
kinds = pytest.mark.parametrize("kind", ["svd", "eigh"])


def errors(a, *factors):
    """Of reconstruction and of orthogonality."""
    u, s, vh = factors if len(factors) == 3 else (factors[1], factors[0], factors[1].conj().T)
    departures = [x.conj().T @ x - np.eye(len(s)) for x in (u, vh.T)]
    return np.array([abs(u * s @ vh - a).max() / abs(s).max(), np.abs(departures).max()])


@kinds
def test_errors_are_within_four_times_lapacks(rng, kind):
    q = np.linalg.qr(random(rng, (SIDE, SIDE)))[0]
    grades, beside = np.logspace(0, -100, SIDE), np.eye(SIDE, k=1)
    stack = np.stack(
        [
            *(glued_wilkinson(SIDE, 21, glue) for glue in (1e-3, 1e-8, 1e-14)),
            *(q * (1 + gap * np.arange(SIDE)) @ q.T for gap in (1e-10, 1e-15)),
            q * np.resize([-2, 0, 1, 2], SIDE) @ q.T,
            np.outer(grades, grades) * q,
            np.eye(SIDE) + 2 * beside,
            np.eye(SIDE) + 1e-15 * beside,
            1e-15 * np.eye(SIDE) + beside,
        ]
    )
    stack = (stack + stack.mT) / 2 if kind == "eigh" else stack
    for a, *ours in zip(stack, *by("kernels", getattr(tj.linalg, kind), stack), strict=True):
        lapacks = errors(a, *getattr(np.linalg, kind)(a))
        assert (errors(a, *ours) <= 4 * np.maximum(lapacks, 2 * EPS)).all()


@kinds
def test_entries_that_reach_into_underflow(rng, kind):
    noise, grades = random(rng, (SIDE, SIDE)), np.logspace(0, -170, SIDE)
    corner = np.triu(np.tril(noise, 1), -1) * np.float64(1e-322)
    corner[0, 0] = 1
    stack = np.stack([noise * np.outer(grades, grades), corner])
    stack += stack.mT
    for a, *ours in zip(stack, *by("kernels", getattr(tj.linalg, kind), stack), strict=True):
        assert (errors(a, *ours) <= 100 * EPS).all()


@slow_on_the_shim
def test_graded_values_that_tie_in_threes(rng):
    """A root of the secular equation then meets a pole, in a few matrices of a thousand."""
    values = 0.5 ** np.repeat([0, 1, 4, 7, 11, 14, 15, 20, 24, 27, 32, 33], 3)
    u, v = np.linalg.qr(rng.normal(size=(2, 5000 if has_gpu() else 300, 36, 36)))[0]
    assert abs(by("kernels", tj.linalg.svdvals, u * values @ v) - values).max() < 1e-14


def test_a_diagonal_matrix_gives_its_own_entries(rng):
    entries = rng.permutation(rng.normal(size=SIDE) * np.logspace(0, -250, SIDE))
    entries[::7] = 0
    a = np.diag(entries)
    assert (by("kernels", tj.linalg.eigh, a)[0] == np.sort(entries)).all()
    assert (by("kernels", tj.linalg.svd, a)[1] == np.sort(abs(entries))[::-1]).all()


@pytest.mark.sanitize
@kinds
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_teams_take_turns_and_shrink_to_the_card(rng, kind, dtype):
    """The shim holds four blocks. The largest matrix does not fit in its block's shared memory."""
    shapes = [(45, 33), (37, 40), (135, 125), (34, 3), (33, 33)]
    shapes = [(n, n) for _, n in shapes] if kind == "eigh" else shapes
    blocks = [with_values(rng, shape, "graded", dtype, kind == "eigh") for shape in shapes]
    with mock.patch.object(teams, "team_sizes", lambda *_: np.array([3, 9, 1, 3, 2])):
        results = by("kernels", getattr(tj.linalg, f"grouped_{kind}"), blocks)
    for block, factors in zip(blocks, results, strict=True):
        CHECKS[kind](block, *factors)


@pytest.mark.sanitize
@kinds
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_cluster_reduces_each_matrix_of_a_short_stack(rng, kind, dtype):
    if not current_target().has_clusters:
        pytest.skip("this card has no clusters")
    shape, fn = (35 + 6 * (kind == "svd"), 35), getattr(tj.linalg, kind)
    stack = np.stack(
        [with_values(rng, shape, x, dtype, kind == "eigh") for x in ("graded", "tied")]
    )
    with mock.patch.object(teams, "_CLUSTER_BYTES", range(10**6)):
        with forcing("kernels"):
            assert "by clusters" in str(tj.explain(lambda a: fn(a), stack))
        results = by("kernels", fn, stack)
    for a, *factors in zip(stack, *results, strict=True):
        CHECKS[kind](a, *factors)


@kinds
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_card_with_little_fp64_reduces_in_single_precision(rng, kind, dtype):
    blocks = [with_values(rng, (n, n), "graded", dtype, kind == "eigh") for n in (SIDE, 33)]
    blocks.append(np.full((35 if kind == "eigh" else 500, 35), 0.3, dtype))
    with planning_for(86), mock.patch.object(teams, "team_sizes", lambda *_: np.array([3, 1, 1])):
        assert (
            Padded([Stack(kind, 1, SIDE, SIDE, np.dtype(dtype))], current_target()).dtype == dtype
        )
        results = by("kernels", getattr(tj.linalg, f"grouped_{kind}"), blocks)
    for block, factors in zip(blocks, results, strict=True):
        CHECKS[kind](block, *factors)


@pytest.mark.sanitize
@kinds
def test_a_block_tensor_gets_only_the_vectors_that_it_keeps(rng, kind):
    leg = tj.sparse.Leg({0: 70, 1: 40, 2: 20}, symmetry="U1")
    sizes = zip(leg.sectors.values(), (1, 0.5, 1e-3), strict=True)
    a = block_diag(*(x * with_values(rng, (n, n), "graded", "float64", True) for n, x in sizes))
    x = tj.sparse.BlockTensor.from_dense(a, tj.sparse.structure([leg, leg.conj()]))
    with eagerly_on_kernels():
        left, _, right, *_ = tj.sparse.split(
            "ij->ik,kj", x, method=kind, max_rank=25, absorb="left"
        )
        found = tj.sparse.tensordot(left, right, 1).todense()
    u, s, vh = np.linalg.svd(a)
    assert_close(found, u[:, :25] * s[:25] @ vh[:25], 1e-11)


@pytest.mark.sanitize
def test_a_tall_matrix_beside_others_has_a_qr_first(rng):
    blocks = [random(rng, shape, "complex128") for shape in [(40, 35), (18, 530), (600, 1)]]
    for block, factors in zip(blocks, by("kernels", tj.linalg.grouped_svd, blocks), strict=True):
        CHECKS["svd"](block, *factors)


@pytest.mark.sanitize
@kinds
@pytest.mark.parametrize("side", [7, SANITIZED_SIDE])
def test_values_alone_need_no_vectors(rng, kind, side):
    values = tj.linalg.svdvals if kind == "svd" else tj.linalg.eigvalsh
    stack = random(rng, (2, side + 3 * (kind == "svd"), side))
    stack[1, 3, 2] = np.inf
    found = by("kernels", values, stack)
    assert_close(found[0], portably(values, stack[0]), 1e-13)
    assert np.isnan(found[1]).all()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("svd", (SANITIZED_SIDE, SANITIZED_SIDE + 5)), ("eigh", (SANITIZED_SIDE, SANITIZED_SIDE))],
)
@pytest.mark.parametrize("keep", [1, 19])
def test_a_truncation_finds_only_the_vectors_that_it_keeps(rng, kind, shape, keep):
    split = partial(tj.split, "zab->zak,zkb", method=kind, max_rank=keep)
    pairs = np.resize([1, -1], SANITIZED_SIDE) * (np.arange(SANITIZED_SIDE) // 2)
    stack = np.stack([random(rng, shape), np.eye(*shape) * pairs[:, None]])
    found, expected = by("kernels", split, stack), portably(split, stack)
    assert_close((found.s, found.discarded), (expected.s, expected.discarded), 1e-12)
    assert_close((found.left[0], found.right[0]), (expected.left[0], expected.right[0]), 1e-9)


def test_a_tree_whose_leaves_go_to_the_library_keeps_q_orthonormal():
    """The library's input gets noise, which would reach any rows that were only padding."""
    stack = Stack("qr", 1, 1501, 3, np.dtype(float))
    with forcing("library"):
        q, _ = on_kernels(partial(tree_of_qrs, TreeOfQrs(stack, 2)), np.zeros(stack.shape))
    assert_close(q[0].T @ q[0], np.eye(3), 1e-14)


@pytest.mark.parametrize(
    ("kind", "shape"), [("qr", (1501, 5)), ("svd", (800, 5)), ("svd", (5, 803))]
)
def test_a_tree_of_qrs(rng, kind, shape):
    stack = np.stack([with_values(rng, shape, "graded", "complex128"), np.ones(shape)] * 2)
    stack[2] *= np.arange(stack[2].size).reshape(shape) == 9
    stack[3, -1, -1] = np.nan
    with forcing("tree"):
        assert "tree of QRs" in str(tj.explain(lambda a: getattr(tj.linalg, kind)(a), stack))
    results = jax.device_get(by("tree", getattr(tj.linalg, kind), stack))
    for i in range(3):
        CHECKS[kind](stack[i], *(x[i] for x in results))
    assert all(np.isnan(x[3]).all() for x in results)
