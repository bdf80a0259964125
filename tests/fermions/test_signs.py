"""Fermionic signs: where they ride, and what is refused."""

import copy
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax import sparse
from tenferro_jax._ops.grouped.primitive import bind_grouped
from tenferro_jax._plan.grouped import gemm
from tenferro_jax._plan.grouped.jobs import Jobs
from tenferro_jax._plan.problem import Arithmetic
from tenferro_jax._plan.target import target_for
from tenferro_jax.sparse import BlockTensor, Leg
from tenferro_jax.sparse._run.host import HostRunner
from tenferro_jax.sparse._run.runner import StepByStep
from tests.blocks.tensors import BOSON, FERMION, dense, tensor
from tests.support.backends import eagerly_on_kernels, on_kernels
from tests.support.reference import assert_close, random

ODD = np.repeat([False, True, False], [2, 3, 1])
SWAP = np.where(ODD[:, None] & ODD, -1, 1)


def test_a_transpose_and_conj_negate_where_two_odd_legs_cross(rng):
    x = tensor(rng, FERMION, FERMION.conj(), dtype="complex128")
    assert np.array_equal(dense(x.T), (SWAP * dense(x)).T)
    assert np.array_equal(dense(x.conj()), SWAP * dense(x).conj())
    assert np.array_equal(dense(x.conj().T), dense(x).conj().T)
    assert np.array_equal(x.conj().conj().data, x.data)
    assert float(sparse.einsum("aa->", x.real)) == pytest.approx(np.trace(SWAP * dense(x).real))


def test_the_norm_is_positive_and_a_twisted_bra_gives_it(rng):
    x = tensor(rng, FERMION, FERMION.conj(), FERMION, dtype="complex128")
    square = np.linalg.norm(dense(x)) ** 2
    assert_close(np.array([sparse.vdot(x, x), x.norm() ** 2]), np.full(2, square + 0j))
    assert complex(sparse.tensordot(sparse.twist(x.conj(), 1), x, 3)) == pytest.approx(square)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_negated_products_are_subtracted_in_any_split_of_the_sum(run, rng, dtype):
    ks, negated = np.array([700, 5, 900, 33, 1, 40, 7]), np.array([0, 1, 1, 0, 1, 1, 0])
    starts, outs = 3 * (ks.cumsum() - ks), 9 * np.array([0, 0, 0, 0, 0, 1, 2])
    jobs = Jobs.of((3, 3, ks), (starts, starts, outs), 0, negated)
    a, b = (random(rng, (3 * ks.sum(),), dtype) for _ in range(2))
    expected = np.zeros((3, 3, 3), complex)
    for k, start, out, sign in zip(ks, starts, outs // 9, 1 - 2 * negated, strict=True):
        expected[out] += sign * a[start:][: 3 * k].reshape(3, k) @ b[start:][: 3 * k].reshape(k, 3)

    sizes, arithmetic = ((a.size,), (b.size,), (27,)), Arithmetic((a.dtype,) * 3)
    plan = gemm.plan_grouped(
        gemm.GroupedGemm(jobs, sizes, (False,) * 2, arithmetic), target_for(90)
    )
    assert plan.steps[0].kernel.tiles > 3, "the first sum must be split"
    found = run(lambda a, b: bind_grouped([a], [b], jobs=jobs, shapes=[(27,)], dtype=a.dtype), a, b)
    np.testing.assert_allclose(found[0], expected.ravel(), atol=1e4 * np.finfo(dtype).eps)


def environment(left, site, mpo):
    tensors = left, site, mpo, sparse.twist(site.conj(), 2)
    return sparse.einsum("xAa,asb,xySs,ASB->ybB", *tensors, optimize=[(0, 1), (2, 0), (1, 0)])


def environment_operands(rng, fermionic, size):
    a, s = (
        Leg({0: size, 1: size + 1, 2: size}, fermionic=fermionic),
        Leg({0: 1, 1: 1}, fermionic=fermionic),
    )
    x = Leg({-1: 1, 0: 2, 1: 1}, fermionic=fermionic)
    legs = (x.conj(), a, a.conj()), (a, s, a.conj()), (x, x.conj(), s, s.conj())
    return [tensor(rng, *own) for own in legs]


@pytest.mark.parametrize("size", [3, 300])
def test_signs_add_no_launch(rng, size):
    def strategies(fermionic):
        kernels = tj.explain(environment, *environment_operands(rng, fermionic, size)).kernels
        return [kernel.strategy for kernel in kernels]

    assert strategies(True) == strategies(False)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts the steps in NumPy")
def test_eager_signs_add_no_step(rng):
    def steps(fermionic):
        left, site, mpo = environment_operands(rng, fermionic, 5)
        kind = type(HostRunner().compile(mock.Mock(results=(), steps=[]), ()))
        with mock.patch.object(
            kind, "__call__", autospec=True, side_effect=StepByStep.__call__
        ) as spy:
            result = environment(left, site, mpo).conj()
            sparse.split("ybB->bk,Bky", result), sparse.fuse(result, [(2, 0), 1]), result.T
        return sum(len(call.args[0]._stages) for call in spy.call_args_list)

    assert steps(True) == steps(False) > 0


@pytest.mark.sanitize
def test_the_three_runners_agree(rng):
    operands = environment_operands(rng, True, 9)
    expected = dense(environment(*operands))
    with eagerly_on_kernels():
        assert_close(dense(environment(*operands)), expected)
    assert_close(on_kernels(lambda *xs: environment(*xs).todense(), *operands), expected)


def test_signs_that_are_owed_survive_loops_stacks_copies_and_donation(rng):
    x = tensor(rng, FERMION, FERMION.conj())
    expected, leaf = SWAP * dense(x), jax.tree.map(jnp.array, x)

    @jax.jit
    def in_a_loop(x):
        bra = x.conj()
        return jax.lax.fori_loop(0, 2, lambda _, y: y + bra.data, -bra.data), bra

    data, bra = in_a_loop(x)
    owing = (
        x.conj(),
        sparse.twist(leaf, 0),
        copy.deepcopy(x.conj()),
        pickle.loads(pickle.dumps(x.conj())),
    )
    jax.jit(lambda y: y + y, donate_argnums=0)(leaf)
    for each in BlockTensor(data, bra.structure), bra, *owing:
        assert np.array_equal(dense(each), expected)
    stack = jax.vmap(lambda a: a * x)(jnp.ones(2)).conj()
    assert np.array_equal(stack.data, [bra.data] * 2)
    with pytest.raises(ValueError):  # since it would step against the gradient in odd blocks
        jax.tree.map(jnp.subtract, x, bra)


@pytest.mark.slow
def test_a_split_has_the_gradient_of_the_signed_matrix(rng):
    leg = Leg({0: 1, 1: 2}, symmetry="Z2", fermionic=True)
    x = tensor(rng, leg, leg.conj(), leg, leg.conj())
    weights = tensor(rng, *x.legs)

    def loss(x):
        u, _, vh, *_ = sparse.split("abcd->kca,dkb", x, max_rank={0: 2, 1: 3}, absorb="both")
        return sparse.vdot(weights, sparse.einsum("kca,dkb->abcd", u, vh))

    step = 1e-6 * tensor(rng, *x.legs)
    slope = (loss(x + step) - loss(x - step)) / 2
    assert sparse.vdot(jax.jit(jax.grad(loss))(x), step) == pytest.approx(float(slope), 1e-5)


def test_a_traced_product_state_picks_amplitudes(rng):
    leg = Leg({0: 1, 1: 2, 2: 1}, fermionic=True)
    state = tensor(rng, leg, leg, leg, charge=2)

    def amplitude(indices):
        bra = [x.conj() for x in sparse.product_state([leg] * 3, indices, 2)]
        return sparse.einsum("asb,btc,cud,stu->da", *bra, state).todense()[0, 0]

    every = np.array([*np.ndindex(4, 4, 4), (0, 4, 0), (-1, 0, 0)])
    assert_close(
        np.asarray(jax.jit(jax.vmap(amplitude))(every)), np.append(dense(state), [np.nan] * 2)
    )
    assert amplitude([2, 0, 1]) == pytest.approx(dense(state)[2, 0, 1])


def test_only_the_counted_groups_give_signs(rng):
    leg = Leg({(0, 1): 1, (1, 0): 1, (1, 2): 1}, symmetry=("Z2", "Z3"), fermionic=(True, False))
    x = tensor(rng, leg, leg.conj())
    assert np.array_equal(dense(x.T), dense(x) * [1, -1, -1])
    assert pickle.loads(pickle.dumps(x)).legs == x.legs and leg.fermionic == (True, False)


def test_an_odd_operator_takes_a_leg_and_then_anticommutes():
    mode = Leg({0: 1, 1: 1}, fermionic=True)
    create = BlockTensor.from_dense(np.eye(2, k=-1), sparse.structure([mode, mode.conj()], 1))
    c, vacuum = sparse.add_leg(create, 0, -1), BlockTensor(np.ones(1), sparse.structure([mode] * 2))
    first, second = (sparse.einsum(f"{x},ab->klAB", c, c, vacuum) for x in ("kAa,lBb", "kBb,lAa"))
    assert abs(first.data) == 1 and first.data == -second.data


def odd(rng):
    return tensor(rng, FERMION, FERMION.conj(), charge=1)


def even(rng, leg=FERMION):
    return tensor(rng, leg, leg.conj())


def bare(x):
    return BlockTensor.from_blocks(x.blocks())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: sparse.tensordot(odd(r), odd(r), 1), r"a must have even .*add_leg\(x, 0, -1\)"),
        (lambda r: odd(r).conj(), "add_leg"),
        (lambda r: sparse.split("ab->ak,kb", odd(r)), "add_leg"),
        (lambda r: sparse.inv(odd(r)), "add_leg"),
        (lambda r: sparse.structure([FERMION, BOSON]), "same `fermionic`"),
        (lambda r: sparse.tensordot(even(r), even(r, BOSON), 1), "same `fermionic`"),
        (lambda r: sparse.tensordot(even(r), even(r, BOSON), 0), "same `fermionic`"),
        (lambda r: even(r) + even(r, BOSON), "same `fermionic`"),
        (lambda r: sparse.vdot(even(r), even(r, BOSON)), "same `fermionic`"),
        (lambda r: even(r).project(even(r, BOSON).structure), "same `fermionic`"),
        (lambda r: sparse.resize(even(r), 0, BOSON), "same `fermionic`"),
        (lambda r: sparse.tensordot(even(r), bare(even(r)), 1), "only vectors"),
        (lambda r: even(r) + bare(odd(r)), "legs forbid"),
        (lambda r: sparse.einsum("ab->a", even(r)), "must join two legs"),
        (lambda r: sparse.einsum("ab,ab->ab", even(r), even(r)), "jax.vmap"),
        (lambda r: even(r).astype("int32").T, "takes fermionic signs must have one of"),
        (lambda r: Leg({0: 1}, symmetry="Z3", fermionic=True), "does not conserve parity"),
        (lambda r: Leg({0: 1}, fermionic=1), "True or False"),
        (lambda r: Leg({0: 1}, fermionic=(True, False)), "for each group"),
        (lambda r: sparse.product_state([FERMION], [6]), r"below \[6\]"),
        (lambda r: sparse.product_state([FERMION], [0.0]), "an integer for each"),
        (lambda r: sparse.product_state([FERMION], [0], 3), "no state"),
    ],
)
def test_what_has_no_meaning_is_refused(rng, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(rng)


def test_symmray_is_refused_where_a_sign_would_be_lost(rng):
    symmray = pytest.importorskip("symmray")
    array = symmray.utils.get_rand("Z2", (4, 4), fermionic=True, charge=1, label="a")
    with pytest.raises(ValueError, match="add_leg"):
        BlockTensor.from_symmray(array)
    leg = Leg({(1, 1): 1}, symmetry=("U1", "U1"), fermionic=(True, False))
    with pytest.raises(ValueError, match="must have fermionic=True"):
        even(rng, leg).to_symmray()
    with pytest.raises(TypeError, match="no arguments"):
        even(rng).to_symmray("U1", (True, False))
