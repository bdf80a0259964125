"""Block-sparse tensors against their dense twins."""

import pickle
from functools import partial
from itertools import product
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import tenferro_jax as tj
from examples import heisenberg_lanczos
from tenferro_jax._ops.core.jaxprs import equations
from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.grouped import moves
from tenferro_jax.sparse import BlockTensor
from tenferro_jax.sparse._buffers import conversion
from tenferro_jax.sparse._plan import pairs
from tenferro_jax.sparse._run import traced, values
from tests.support.backends import eagerly_on_kernels, lowered_for_cuda, on_kernels, portably
from tests.support.programs import WIDE, operations, through_80_unit_axes
from tests.support.reference import assert_close, random

sparse = tj.sparse


def drawn_sectors(rng, labels, most=3, sizes=(0, 1, 1, 2, 3, 5)):
    return {
        label: {q: int(rng.choice(sizes)) for q in range(-1, rng.integers(most))}
        for label in sorted(set(labels))
    }


def drawn(rng, axes, dtype="float64", present=None):
    """A tensor, and its dense twin built here."""
    present = present or (lambda key: rng.random() < 0.6)
    dense, blocks = np.zeros([sum(axis.values()) for axis in axes], dtype), {}
    keys = [key for key in product(*axes) if present(key)]
    for position in rng.permutation(len(keys)):
        key = keys[position]
        shape = [axis[q] for axis, q in zip(axes, key, strict=True)]
        corner = [sum(axis[p] for p in axis if p < q) for axis, q in zip(axes, key, strict=True)]
        blocks[key] = random(rng, shape, dtype)
        dense[tuple(slice(i, i + n) for i, n in zip(corner, shape, strict=True))] = blocks[key]
    return BlockTensor.from_blocks(blocks, sectors=axes).astype(dtype), dense


def network(rng, spec, dtypes=("float64",) * 4, **options):
    terms = spec.split("->")[0].split(",")
    sectors = drawn_sectors(rng, "".join(terms), **options)
    each = [drawn(rng, [sectors[x] for x in t], d) for t, d in zip(terms, dtypes, strict=False)]
    return zip(*each, strict=True)


def dense_einsum(spec, *tensors):
    return sparse.einsum(spec, *tensors).todense()


@pytest.fixture(params=["unfused", "fused", "coupled"])
def strategy(request):
    """Takes each of the planner's options in turn, whatever its cost."""
    patches = {"_may_be_beaten": lambda *_: False}
    if request.param != "unfused":
        patches = {"MOST_UNFUSED_PAIRS": -1}
    if request.param == "fused":
        patches["match_coupled"] = lambda *_: None
    planned.clear()
    with mock.patch.multiple(pairs, **patches):
        yield request.param
    planned.clear()


SPECS = [
    "ik,kj->ij",
    "ki,jk->ji",
    "awb,bstc->awstc",
    "awstc,wvus->auvtc",
    "abcd,dbe->eca",
    "bik,kbj->ijb",
    "ab,b->ab",
    "ij,ji->ij",
    "ijk,ijk->",
    "i,j->ji",
    ",ij->ij",
    "iij,jkk->ki",
    "ijs,jk->ki",
    "ab,bcd,de,ea->c",
]


@pytest.mark.parametrize("spec", SPECS)
def test_einsum_by_each_runner(rng, spec, strategy):
    for sizes in (0, 1, 1, 2, 3, 5), (1, 1, 1, 2):
        tensors, dense = network(rng, spec, sizes=sizes)
        expected = np.einsum(spec, *dense)
        if strategy != "coupled":  # which only eager calls take
            assert_close(on_kernels(partial(dense_einsum, spec), *tensors), expected)
        assert_close(np.asarray(dense_einsum(spec, *tensors)), expected)
        with eagerly_on_kernels():
            assert_close(np.asarray(dense_einsum(spec, *tensors)), expected)


@pytest.mark.parametrize("spec", [*SPECS[2:7], "ii->", "iji->ij", "ijk->kj", "...i,ij->...j"])
def test_einsum(run, spec):
    rng = np.random.default_rng(1)
    tensors, dense = network(rng, spec.replace("...", "xy"), ("complex128", "float64"))
    assert_close(run(partial(dense_einsum, spec), *tensors), np.einsum(spec, *dense))


@pytest.mark.sanitize
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (0, 2, 1)], ids=str)
def test_transpose_and_todense(run, rng, order):
    x, dense = drawn(rng, [{0: 9, 1: 1}, {0: 2, 1: 11}, {0: 131, 1: 3}], "complex64")
    actual = run(lambda x: sparse.transpose(x, order).conj().todense(), x)
    assert_close(actual, dense.transpose(order).conj(), 0)


def conserving(rng, *axes, dtype="float64"):
    return drawn(rng, axes, dtype, lambda key: sum(key[:-1]) == key[-1])


def bond(count, size):
    return {q: size + q % 3 for q in range(count)}


@pytest.mark.sanitize
def test_tensordot_with_charges(run, rng):
    site = {0: 2, 1: 3}
    a, dense_a = conserving(rng, bond(4, 9), site, bond(4, 7))
    b, dense_b = conserving(rng, site, bond(4, 7), site, bond(5, 6))
    for axes in (([2], [1]), ([-1, 1], [1, 0])):
        actual = run(lambda a, b, axes=axes: sparse.tensordot(a, b, axes).todense(), a, b)
        assert_close(actual, np.tensordot(dense_a, dense_b, axes))


def test_only_blocks_that_a_product_reaches_are_stored():
    a = BlockTensor.from_blocks({("x", 0): np.ones((1, 2)), ("y", 1): np.ones((3, 1))})
    b = BlockTensor.from_blocks({(0, (1, 1)): np.ones((2, 2)), (2, (0, 5)): np.ones((4, 1))})
    result = sparse.tensordot(a, b, 1)
    assert result.structure.sectors == ({"x": 1, "y": 3}, {(0, 5): 1, (1, 1): 2})
    assert {key: x.tolist() for key, x in result.blocks().items()} == {("x", (1, 1)): [[2, 2]]}


def test_tensors_that_share_no_sector_give_zero(run):
    a, b = (BlockTensor.from_blocks({(0, q): np.ones((2, 3))}) for q in (0, 1))
    assert run(partial(dense_einsum, "ik,jk->ij"), a, b).tolist() == [[0, 0], [0, 0]]
    assert run(partial(dense_einsum, "ik,ik->"), a, b) == run(sparse.vdot, a, b) == 0


def test_a_pair_is_four_launches_at_most_and_does_not_grow_with_the_blocks(rng):
    def measured(count):
        axis = {q: 2 for q in range(count)}
        blocks = {(p, q, p + q): np.ones((2, 2, 2)) for p in axis for q in axis if p + q in axis}
        x = BlockTensor.from_blocks(blocks)
        fn = partial(sparse.einsum, "akb,ckd->dabc")
        assert operations(lowered_for_cuda(fn, x, x)) == {"custom_call"}
        return len(tj.explain(fn, x, x).kernels), len(
            list(equations(jax.make_jaxpr(fn)(x, x).jaxpr))
        )

    assert measured(12) == measured(30) == (4, 4)


def test_large_blocks_are_multiplied_where_they_lie(rng):
    a, _ = conserving(rng, bond(3, 100), {0: 2, 1: 1}, bond(3, 100))
    b, _ = conserving(rng, bond(3, 100), {0: 1, 1: 1}, bond(3, 100))
    for spec in ("awb,bsc->awsc", "awb,bsc->scaw", "awb,awc->bc"):
        (kernel,) = tj.explain(partial(sparse.einsum, spec), a, b if "s" in spec else a).kernels
        assert kernel.strategy.startswith("grouped GEMM")


def test_equal_structures_are_planned_once(rng):
    x, _ = conserving(rng, bond(3, 2), bond(2, 1), bond(4, 2))
    twin = pickle.loads(pickle.dumps(x))
    assert twin.structure == x.structure and hash(twin.structure) == hash(x.structure)
    jax.eval_shape(partial(sparse.einsum, "abc,dbc->ad"), x, x)
    misses = planned.usage().misses
    jax.eval_shape(partial(sparse.einsum, "abc,dbc->ad"), twin, twin)
    assert planned.usage().misses == misses


def test_derivatives_and_vmap(rng):
    spec = "abc,dbe->ecda"
    (a, b), dense = network(rng, spec, ("complex128", "float64"), sizes=(1, 2, 3))
    check_grads(jax.jit(partial(sparse.einsum, spec)), (a, b), order=2)

    def energy(einsum, a, b):
        stack = jax.vmap(lambda factor: einsum(spec, a * factor, b))(jnp.arange(1.0, 3.0))
        return jnp.sum(jnp.abs(jax.tree.leaves(stack)[0]) ** 2)

    actual = on_kernels(jax.grad(partial(energy, sparse.einsum), (0, 1)), a, b)
    expected = portably(jax.grad(partial(energy, jnp.einsum), (0, 1)), *dense)
    projected = partial(BlockTensor.from_dense, project=True)
    assert_close(actual, tuple(map(projected, expected, (a.structure, b.structure))))


def test_inside_shard_map(rng):
    spec, mesh = "abc,dbe->ecda", jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    (a, b), dense = network(rng, spec, sizes=(1, 2))

    @partial(jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def scaled(factor):
        return dense_einsum(spec, factor[0] * a, b)[None]

    factors = np.arange(1.0, 1 + jax.device_count())
    assert_close(jax.jit(scaled)(factors), np.multiply.outer(factors, np.einsum(spec, *dense)))


@pytest.mark.parametrize("shapes", [[(2, 3), (1, 2)], [(2, 2), (2, 2)], [(2, 6)]], ids=str)
def test_sharded_data_is_gathered(rng, shapes):
    x = BlockTensor.from_blocks({(i, i): random(rng, shape) for i, shape in enumerate(shapes)})
    dense, x = np.asarray(x.todense()), jax.device_get(x)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        x = jax.device_put(x, P("x"))
        assert_close(jax.jit(partial(dense_einsum, "ij,kj"))(x, x), dense @ dense.T)


def test_blocks_in_host_memory_are_joined_there():
    device = jax.devices("cpu")[1]
    blocks = {(0,): jax.device_put(np.ones(2, "float32"), device), (1,): np.arange(3)}
    with (
        mock.patch.object(traced, "move_blocks", None),
        mock.patch.object(values, "move_blocks", None),
    ):
        data = BlockTensor.from_blocks(blocks).data
    assert data.devices() == {device}
    assert_close(np.asarray(data), np.float32([1, 1, 0, 1, 2]))


def test_a_tensor_of_rank_0_scales_from_either_side():
    x = BlockTensor.from_blocks({(0,): np.array([1.0, 2])})
    five = sparse.einsum("i,i", x, x)
    assert (five * x).data.tolist() == (x * five).data.tolist() == [5, 10]


def test_arithmetic_across_structures(run, rng):
    (a, b), (dense_a, dense_b) = network(rng, "ijk,ijk", ("complex128", "float64"), sizes=(1, 2))
    assert a.structure != b.structure

    def fn(a, b):
        combined = np.float64(2) * a - b / 4 + (-a) * 1j
        return (
            combined.todense(),
            sparse.vdot(a, b),
            a.norm(),
            (a + b - a).project(b.structure).data,
        )

    expected = (2 - 1j) * dense_a - dense_b / 4, np.vdot(dense_a, dense_b), np.linalg.norm(dense_a)
    assert_close(run(fn, a, b), (*expected, np.asarray(b.data) + 0j))


@pytest.mark.sanitize
@pytest.mark.parametrize("longest_list", [4080, 5])
def test_blocks_and_back(run, rng, longest_list):
    shapes = {(i, longest_list): (i % 4, 3) for i in range(11)}
    blocks = {key: random(rng, shape) for key, shape in shapes.items()}

    def fn(blocks):
        x = BlockTensor.from_blocks(blocks)
        return x.blocks(), x.data

    assert_close(jax.tree.map(np.asarray, BlockTensor.from_blocks(blocks).blocks()), blocks, 0)
    with (
        mock.patch.object(moves, "LIST_LENGTHS", (longest_list,)),
        mock.patch.object(conversion, "is_in_host_memory", return_value=False),
        mock.patch.object(values, "is_in_host_memory", return_value=False),
    ):
        actual = run(fn, blocks)
    assert_close(actual, (blocks, np.concatenate(list(blocks.values()), axis=None)), 0)


def test_sums_and_scalars_as_python_has_them():
    a = BlockTensor.from_blocks({(0, 0): np.ones((2, 3), "float32")})
    empty = BlockTensor.from_blocks({}, sectors=a.structure.sectors)
    total = sum([a, a, empty]) / tj.sparse.einsum("ij,ij", a, a)
    assert_close(np.asarray(total.todense()), np.full((2, 3), 1 / 3, "float32"), 1e-6)
    assert tj.sparse.tensordot(a, a, np.array(0)).shape == (2, 3, 2, 3)
    with pytest.raises(TypeError, match="todense"):
        np.asarray(a)
    with pytest.raises(TypeError, match=r"BlockTensor\.astype: dtype must"):
        a.astype("bfloat16")


def test_symmray_round_trip():
    symmray = pytest.importorskip("symmray")
    a = symmray.utils.get_rand("U1U1", (6, 4, 6), duals=(False, False, True), seed=0)
    x = BlockTensor.from_symmray(a)
    assert_close(np.asarray(x.todense()), a.to_dense(), 0)
    result = sparse.tensordot(x, x.conj(), ([2], [2]))
    expected = symmray.tensordot(a, a.conj(), ([2], [2]))
    assert result.to_symmray("U1U1", expected.duals).allclose(expected)
    with pytest.raises(ValueError, match="must have the total charge"):
        x.to_symmray(a.symmetry, (False, False, False))
    with pytest.raises(TypeError, match="must be charges of the symmetry 'U1'"):
        x.to_symmray("U1", a.duals)
    with pytest.raises(ValueError, match="duals must have an entry for each of 3 axes"):
        x.to_symmray("U1U1", True)
    with pytest.raises(TypeError, match="to_blocksparse"):
        BlockTensor.from_symmray(symmray.utils.get_rand("Z2", (4, 4), flat=True, subsizes="equal"))


@pytest.mark.slow
def test_the_lanczos_example_agrees_with_the_dense_computation(capsys):
    assert heisenberg_lanczos.main(["--sites", "6"]) == 0
    assert "-2.4935771339" in capsys.readouterr().out


SQUARE, OBLONG = ({(0, "up"): np.ones(shape)} for shape in ((2, 2), (2, 3)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda a, b: sparse.einsum("ik,jk", a, b),
            ValueError,
            "sector 'up' has size 2 on axis 1 of operand 0, but 3 on axis 1 of operand 1",
        ),
        (lambda a, b: a + b, ValueError, "sector 'up' has size 2 on axis 1 of the first tensor"),
        (lambda a, b: tj.einsum("ij,kj", a, a), TypeError, "see tenferro_jax.sparse"),
        (lambda a, b: a.from_blocks(SQUARE, sectors=3), TypeError, "sectors must hold a"),
        (lambda a, b: sparse.vdot(a, b), ValueError, "sparse.vdot: sector 'up' has size 2"),
        (
            lambda a, b: BlockTensor.from_blocks({**SQUARE, (1, "up"): np.ones((1, 5))}),
            ValueError,
            r"sector 'up' has size 2 on axis 1 of block \(0, 'up'\), but 5 on axis 1 of block",
        ),
        (lambda a, b: sparse.tensordot(a, b, 1), TypeError, "must be sortable"),
        (lambda a, b: sparse.tensordot(a, b, 3), ValueError, "axes must be from 0 to 2"),
        (lambda a, b: sparse.tensordot(a, b, ([0], [])), ValueError, "as many axes"),
        (lambda a, b: sparse.einsum("ijk", a), ValueError, "the 2 axes of operand 0"),
        (lambda a, b: sparse.einsum("ij", a.data), TypeError, "must be a BlockTensor"),
        (lambda a, b: sparse.einsum("ij", a.astype(int)), TypeError, "dtypes float32"),
        (lambda a, b: sparse.transpose(a, (0,)), ValueError, "must name all 2 axes"),
        (lambda a, b: a * a, TypeError, "must be a scalar"),
        (lambda a, b: BlockTensor(a.data, b.structure), ValueError, r"must have shape \(6,\)"),
        (lambda a, b: BlockTensor.from_blocks({}), ValueError, "`sectors` must give the axes"),
        (lambda a, b: BlockTensor.from_blocks({0: np.ones(2)}), TypeError, "must be a tuple"),
        (lambda a, b: BlockTensor.from_blocks({(0,): np.eye(2)}), ValueError, "2 sectors and 2"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(BlockTensor.from_blocks(SQUARE), BlockTensor.from_blocks(OBLONG))


def test_unit_axes_do_not_count_in_intermediates():
    x = BlockTensor.from_blocks({(0,) * WIDE.ndim: WIDE})
    result = portably(lambda x: through_80_unit_axes(sparse.einsum, x, x).todense(), x)
    assert_close(result, np.array([25.0]))


def test_optimize_may_be_none_and_a_tree_s_slices_get_a_warning():
    spec, a = "ab,bc,cd->ad", np.arange(4.0).reshape(2, 2)
    cubed = partial(sparse.einsum, spec, *[BlockTensor.from_blocks({(0, 0): a})] * 3)
    assert_close(cubed(optimize=None).todense(), a @ a @ a)
    tree = pytest.importorskip("cotengra").einsum_tree(spec, *[a.shape] * 3).remove_ind("b")
    with pytest.warns(UserWarning, match="sparse.einsum: block tensors are not sliced"):
        assert_close(cubed(optimize=tree).todense(), a @ a @ a)
