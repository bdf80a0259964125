"""What would lose entries, sectors or legs is an error, and what only seems to is not."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import symmray

from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg
from tests.support.reference import assert_close, random

SPIN = Leg({-1: 1, 1: 1})
RAISING = sparse.structure([SPIN, SPIN.conj()], 2)
LEG = Leg({0: 4, 1: 6, 2: 4})


def tensor(rng, legs, charge=0, dtype="float64"):
    structure = sparse.structure(legs, charge)
    return BlockTensor(random(rng, (structure.size,), dtype), structure)


def dense(x):
    return np.asarray(x.todense())


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, partial(np.asarray, dtype="int32")])
def test_from_dense_names_an_entry_that_it_would_drop(convert):
    with pytest.raises(ValueError, match=r"entry \[0, 1\] .* \(-1, 1\).* ascending .*\[\[-1, 1\]"):
        BlockTensor.from_dense(convert([[0.0, 1], [0, 0]]), RAISING)
    assert BlockTensor.from_dense(convert([[0.0, 1], [3, 0]]), RAISING, project=True).data == 3


def test_traced_from_dense_is_nan_if_it_would_drop_an_entry(run):
    stack = np.array([[[0, stray], [3, 0]] for stray in (0, 1e-16, 1e-9, np.nan, np.inf)])
    found = run(jax.vmap(lambda a: BlockTensor.from_dense(a, RAISING).data), stack)
    np.testing.assert_array_equal(found[:, 0], [3, 3, np.nan, np.nan, np.nan])
    with pytest.raises(TypeError, match="project=True"):
        jax.jit(partial(BlockTensor.from_dense, structure=RAISING))(np.eye(2, dtype=int))


def test_a_projection_may_not_lose_blocks_to_another_rule(rng):
    x = tensor(rng, [LEG, LEG.conj()], 1)
    for other in sparse.structure(x.legs), sparse.structure([LEG, LEG], 1):
        with pytest.raises(ValueError, match=r"would be lost.*x\.charge"):
            x.project(other)
    assert_close(dense(x.project(x.conj().structure)), dense(x), 0)
    fewer = sparse.structure([Leg({1: 6}), LEG.conj()], 1)
    assert_close(dense(x.project(fewer)), dense(x)[4:10], 0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_sector_with_no_stored_block_is_decomposed_too(rng, transform):
    f = tensor(rng, [LEG, Leg({0: 4, 1: 6}, dual=True)])
    n = sparse.einsum("ak,bk->ab", f, f.conj()) / 10
    v, w, vh, *_ = transform(partial(sparse.split, "ab->ak,kb", method="eigh"))(n)
    exponential = sparse.einsum("ak,k,kb->ab", v, jax.tree.map(jnp.exp, w), vh)
    assert_close(dense(exponential), np.asarray(jax.scipy.linalg.expm(dense(n))))
    s = transform(partial(sparse.split, "ab->ak,kb"))(n).s
    assert_close(np.sort(dense(s))[::-1], np.linalg.svd(dense(n))[1])


@pytest.mark.parametrize("leg", [LEG, Leg({-1: 2, 1: 5})])
def test_limits_with_charges_of_the_wrong_sign_are_refused(rng, leg):
    split = partial(sparse.split, "ab->ak,kb", tensor(rng, [leg.conj(), leg]))
    with pytest.raises(ValueError, match="wrong sign"):
        split(max_rank=leg)
    assert split(max_rank={-q: n for q, n in leg.sectors.items()}).rank == leg.size


def product_state(*bits):
    index = symmray.BlockIndex({0: 1, 1: 1})
    a, b = (symmray.U1Array([index], bit, {(bit,): np.ones(1)}) for bit in bits)
    return BlockTensor.from_symmray(symmray.tensordot(a, b, 0))


def test_legs_from_symmray_that_hold_other_combinations_do_not_meet():
    x, y = product_state(0, 1), product_state(1, 0)
    fused = [sparse.fuse(z, [(0, 1)]) for z in (x, y)]
    for overlap in sparse.vdot, lambda x, y: sparse.tensordot(x.conj(), y, x.ndim):
        with pytest.raises(ValueError, match="fused from 2 legs"):
            overlap(*fused)
        with pytest.raises(ValueError, match=r"x\.project\(sparse\.structure"):
            overlap(x, y)
    whole = sparse.structure([Leg({0: 1, 1: 1})] * 2, 1)
    assert sparse.vdot(*(sparse.fuse(z.project(whole), [(0, 1)]) for z in (x, y))) == 0


def test_a_tensor_from_symmray_follows_the_rules_of_any_other():
    x = BlockTensor.from_symmray(symmray.utils.get_rand("U1", (4, 5), seed=0))
    with pytest.raises(ValueError, match="each other's conj"):
        sparse.einsum("ij,kj->ik", x, x)


def test_a_step_along_a_gradient():
    x = BlockTensor.from_symmray(symmray.utils.get_rand("U1", (4, 5), seed=0, dtype="complex128"))
    gradient = jax.grad(lambda x: x.norm() ** 2)(x)
    stepped = jax.tree.map(lambda p, g: p - 0.1 * g, x, gradient.conj())
    assert stepped.legs == x.legs
    assert_close(dense(stepped), 0.8 * dense(x))
    with pytest.raises(ValueError, match=r"jax\.tree\.map\(jnp\.conj, g\)"):
        x - 0.1 * gradient.conj()
    assert_close(dense(x - 0.1 * jax.tree.map(jnp.conj, gradient)), 0.8 * dense(x))


def test_jit_tells_a_tensor_from_its_conjugate(rng):
    x, double = tensor(rng, [LEG, LEG.conj()]), jax.jit(lambda x: 2 * x)
    assert [double(y).legs for y in (x, x.conj())] == [x.legs, x.conj().legs]
    assert jax.tree.structure(x) != jax.tree.structure(x.conj())


def test_a_sum_with_bare_labels_keeps_the_legs_that_allow_it(rng):
    x = tensor(rng, [LEG, LEG.conj()])
    bare = BlockTensor.from_blocks({(1, 1): np.eye(6)})
    total = jax.lax.fori_loop(0, 3, lambda _, x: x + bare, x)
    assert total.legs == x.legs
    assert_close(np.asarray(total[1, 1]), np.asarray(x[1, 1]) + 3 * np.eye(6))
    assert (x + BlockTensor.from_blocks({(0, 2): np.eye(4)})).legs is None


def test_singular_values_scale_a_leg_in_einsum(rng):
    x = tensor(rng, [LEG, SPIN, SPIN, LEG.conj()])
    u, s, vh, *_ = sparse.split("astb->ask,ktb", x)
    product = sparse.einsum("ask,k,ktb->astb", u, s, vh)
    assert product.legs == x.legs and sparse.einsum("ask,k->ask", u, s).legs == u.legs
    assert sparse.einsum("ask,k->as", u, s).legs is None
    assert_close(dense(sparse.split("astb->ask,ktb", product).s), dense(s))


def test_a_tensor_of_rank_0_compares_as_its_number(rng):
    x = tensor(rng, [LEG, LEG.conj()])
    zero, square = sparse.einsum("aa", 0 * x), sparse.einsum("ab,ab", x, x.conj())
    assert not zero and zero == 0 and square and square != 0 and square > zero <= 0
    assert x != None and {x: 1}[x] == 1  # noqa: E711
    for question in bool, lambda x: x == 1 * x, lambda x: x == 0:
        with pytest.raises(TypeError, match="rank 0"):
            question(x)


def test_many_conjugations_leave_no_chain(rng):
    x = y = tensor(rng, [LEG, LEG.conj()])
    for _ in range(1000):
        y = y.conj()
    assert pickle.loads(pickle.dumps(x)).structure == y.structure


def test_a_precision_that_would_not_be_followed_is_refused(rng):
    x = tensor(rng, [LEG, LEG.conj()], dtype="float32")
    for product in partial(sparse.einsum, "ab,bc", x, x), partial(sparse.tensordot, x, x, 1):
        with pytest.raises(ValueError, match="full precision"):
            product(precision="tensorfloat32")
        assert_close(dense(product(precision="highest")), dense(x) @ dense(x), 1e-5)
