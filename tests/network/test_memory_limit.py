"""`einsum` with a memory limit, and over a mesh."""

import re
import socket
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import tenferro_jax as tj
from tests.support.backends import portably
from tests.support.meshes import collectives, host_mesh, placed, spec_of
from tests.support.programs import our_primitives, output_of, primitive_counts, python_process
from tests.support.reference import DTYPES, assert_close, assert_einsum, random

cotengra = pytest.importorskip("cotengra")
pytestmark = pytest.mark.filterwarnings("ignore:einsum. the .* slices")

# Four corners of a tetrahedron: every order of contraction makes a tensor of four axes.
TETRAHEDRON = "abcx,ade,bdf,cefy->xy"


def corners(rng, bond=6, dtype="complex128"):
    shapes = [(bond,) * 3 + (2,), (bond,) * 3, (bond,) * 3, (bond,) * 3 + (3,)]
    return [random(rng, shape, dtype) / bond for shape in shapes]


def squared(fn):
    return lambda xs: jnp.sum(jnp.abs(fn(*xs)) ** 2)


def temporary_bytes(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def least_limit(spec, *operands, **options):
    with pytest.raises(ValueError, match="memory_limit must be at least") as refusal:
        jax.eval_shape(partial(tj.einsum, spec, memory_limit=0, **options), *operands)
    return int(re.search(r"at least ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def test_slices_on_our_kernels(run, rng):
    operands, sliced = corners(rng), partial(tj.einsum, TETRAHEDRON, memory_limit=50_000)
    assert primitive_counts(sliced, *operands)["scan"] == 1
    assert our_primitives(sliced, *operands)
    assert_einsum(run(sliced, *operands), TETRAHEDRON, *operands)


def test_derivatives_and_vmap(rng):
    def everything(fn, xs):
        gradient = jax.grad(squared(fn))
        return jax.jvp(gradient, (xs,), (xs,)), jax.vmap(fn)(*(jnp.stack([x, x * x]) for x in xs))

    operands, sliced = corners(rng), partial(tj.einsum, TETRAHEDRON, memory_limit=50_000)
    expected = portably(partial(everything, partial(jnp.einsum, TETRAHEDRON)), operands)
    assert_close(jax.jit(partial(everything, sliced))(operands), expected)


@pytest.mark.parametrize("limit", [1 << 22, 1 << 19])
def test_the_program_keeps_to_the_limit(rng, limit):
    operands = corners(rng, 32, "float64")
    whole, sliced = (partial(tj.einsum, TETRAHEDRON, memory_limit=x) for x in (None, limit))
    assert temporary_bytes(sliced, *operands) <= limit < temporary_bytes(whole, *operands) / 2
    assert temporary_bytes(jax.grad(squared(sliced)), operands) < 3 * limit + 4 * sum(
        x.nbytes for x in operands
    )


@pytest.mark.gpu
def test_the_program_keeps_to_the_limit_on_a_gpu(rng):
    operands, limit = corners(rng, 96, "float64"), 1 << 28
    whole, sliced = (
        jax.jit(partial(tj.einsum, TETRAHEDRON, memory_limit=x)).lower(*operands).compile()
        for x in (None, limit)
    )
    assert sliced.memory_analysis().temp_size_in_bytes <= limit
    assert whole.memory_analysis().temp_size_in_bytes > 2 * limit
    assert_close(sliced(*operands), whole(*operands))


def test_operands_are_narrowed_a_slab_at_a_time(rng):
    operands, limit = [random(rng, s) / 16 for s in [(8, 512), (512, 512), (512, 8)]], 1 << 17
    fn = partial(tj.einsum, "ab,bc,cd", memory_limit=limit, preferred_element_type="float32")
    assert temporary_bytes(fn, *operands) <= limit
    assert_close(portably(fn, *operands), np.linalg.multi_dot(operands).astype("float32"), 1e-5)


def test_a_long_axis_is_cut_into_thick_slabs():
    side = jax.ShapeDtypeStruct((4096, 64), "float32")
    fn = partial(tj.einsum, "ia,ja,ib,jb->", optimize=[(0, 1), (0, 2), (0, 1)], memory_limit=2**26)
    text = str(jax.make_jaxpr(fn)(*[side] * 4))
    assert 2 <= int(re.search(r"length=(\d+)", text)[1]) <= 8


def test_a_network_that_fits_is_not_sliced(rng):
    fits = partial(tj.einsum, TETRAHEDRON, memory_limit=8e9)
    assert not primitive_counts(fits, *corners(rng))["scan"]


def test_a_limit_that_cannot_be_met_says_what_is_needed(rng):
    spec, operands = "ab,bc,cd->ad", [random(rng, s) for s in [(16, 3), (3, 2), (2, 12)]]
    needed = least_limit(spec, *operands)
    assert 16 * 12 * 8 < needed < 4 * 16 * 12 * 8
    assert_einsum(np.asarray(tj.einsum(spec, *operands, memory_limit=needed)), spec, *operands)
    with pytest.raises(ValueError, match=f"at least {needed:,} bytes.* takes 1,536"):
        tj.einsum(spec, *operands, memory_limit=needed - 1)


def test_a_limit_that_costs_much_arithmetic_is_a_warning():
    operands = [jax.ShapeDtypeStruct((64, 64), "float64")] * 6
    with pytest.warns(UserWarning, match="times the arithmetic"):
        jax.eval_shape(partial(tj.einsum, "ab,bc,cd,de,ef,fa", memory_limit=4000), *operands)


@settings(max_examples=15)
@given(data=st.data())
def test_drawn_networks_at_their_least_limit(data):
    extents = {label: data.draw(st.sampled_from([12, 7, 4, 1, 9])) for label in "abcd"}
    terms = data.draw(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=4))
    used = data.draw(st.permutations(sorted(set("".join(terms)))))
    spec = ",".join(terms) + "->" + "".join(used[: data.draw(st.integers(0, len(used)))])
    dtype, rng = data.draw(st.sampled_from(DTYPES)), np.random.default_rng(0)
    operands = [random(rng, [extents[label] for label in term], dtype) for term in terms]
    sliced = partial(tj.einsum, spec, memory_limit=least_limit(spec, *operands))
    assert_einsum(portably(sliced, *operands), spec, *operands)


@pytest.mark.parametrize(
    ("shape", "axis_type", "limit"),
    [
        ((4, 2), AxisType.Explicit, None),
        ((8, 1), AxisType.Auto, 20_000),
        ((5, 1), AxisType.Auto, None),
    ],
)
def test_slices_over_a_mesh(rng, shape, axis_type, limit):
    devices = jax.devices("cpu")[: np.prod(shape)]
    mesh = jax.make_mesh(shape, ("x", "y"), (axis_type,) * 2, devices=devices)
    operands = corners(rng)
    ours = jax.value_and_grad(
        squared(partial(tj.einsum, TETRAHEDRON, mesh=mesh, memory_limit=limit))
    )
    expected = portably(jax.value_and_grad(squared(partial(jnp.einsum, TETRAHEDRON))), operands)
    with jax.set_mesh(mesh):
        compiled = jax.jit(ours).lower(operands).compile()
        assert_close(compiled(operands), expected)
    assert "all-reduce" in compiled.as_text() and "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_mesh_that_is_not_set_and_has_more_devices_than_slices(rng, axis_type):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    a = random(rng, 3)
    assert_close(tj.einsum("i,i", a, a, mesh=mesh), a @ a)
    gradient = jax.grad(lambda x: tj.einsum("i,i", x, x, mesh=mesh))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(jax.jit(gradient)(a), 2 * a)


@pytest.mark.parametrize("spec", ["ii->", "ab->a", "a,b->", "aab,bc->c"])
def test_a_label_that_only_one_operand_has_is_sliced_too(rng, spec):
    mesh = jax.make_mesh((8,), ("x",), devices=jax.devices("cpu"))
    operands = [random(rng, (2,) * len(term)) for term in spec.partition("->")[0].split(",")]
    assert_einsum(np.asarray(tj.einsum(spec, *operands, mesh=mesh)), spec, *operands)


@pytest.mark.parametrize(
    ("specs", "result_spec", "traffic"),
    [
        ([P(None, None, None, "y"), P(), P(), P()], P("y", None), set()),
        ([P("x"), P("x"), P(), P()], P(None, None), {"all-reduce"}),
        ([P("x", None, None, "y"), P(), P(), P()], P("y", None), {"all-reduce"}),
    ],
)
def test_sharded_operands_are_sliced_where_they_lie(rng, specs, result_spec, traffic):
    operands, limit = corners(rng, 16), 200_000
    sliced = partial(tj.einsum, TETRAHEDRON, memory_limit=limit)
    expected = portably(jax.value_and_grad(squared(partial(jnp.einsum, TETRAHEDRON))), operands)
    with jax.set_mesh(host_mesh()):
        operands = placed(host_mesh(), operands, specs)
        assert primitive_counts(sliced, *operands)["scan"] == 1
        assert spec_of(sliced(*operands)) == result_spec
        assert collectives(sliced, *operands) == traffic
        assert temporary_bytes(sliced, *operands) <= limit
        assert_close(jax.jit(jax.value_and_grad(squared(sliced)))(operands), expected)


def test_the_limit_counts_a_device_s_shards_and_what_it_gathers(rng):
    spec, gate, state = "Bb,abc->aBc", random(rng, (4, 4)), random(rng, (64, 4, 64))
    with jax.set_mesh(host_mesh()):
        sharded = jax.device_put(state, P(("x", "y")))
        fits = partial(tj.einsum, spec, memory_limit=0.75 * state.nbytes)
        assert not primitive_counts(fits, gate, sharded)["scan"]
        assert_einsum(np.asarray(fits(gate, sharded)), spec, gate, state)
        whole, gathered = (least_limit(spec, gate, x, mesh=host_mesh()) for x in (state, sharded))
        assert gathered == whole + state.nbytes


def test_a_scalar_result_under_an_explicit_mesh(rng):
    x = random(rng, (6, 8, 6))
    with jax.set_mesh(host_mesh()):
        total = partial(tj.einsum, "aba->", memory_limit=least_limit("aba->", x))
        assert_close(total(jax.device_put(x, P())), np.einsum("aba->", x))


def test_slices_inside_shard_map(rng):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    sliced = partial(tj.einsum, TETRAHEDRON, memory_limit=30_000)
    specs = {"in_specs": (P(None, None, None, "x"), P(), P(), P()), "out_specs": P("x")}
    operands = corners(rng)
    result = jax.jit(jax.shard_map(sliced, mesh=mesh, **specs))(*operands)
    assert_einsum(np.asarray(result), TETRAHEDRON, *operands)


def tree_of(spec, operands, sliced, **options):
    tree = cotengra.einsum_tree(spec, *(x.shape for x in operands), canonicalize=False)
    for index in sliced:
        tree.remove_ind_(index, **options)
    return tree


def turns(fn, *operands):
    """Of the loop over slices, on each device."""
    loop = re.search(r"length=(\d+)", str(jax.make_jaxpr(fn)(*operands)))
    return int(loop[1]) if loop else 1


def test_a_tree_s_slices_are_followed_under_grad_and_vmap(rng):
    def everything(fn, xs):
        return jax.vmap(jax.value_and_grad(squared(fn)))([jnp.stack([x, x * x]) for x in xs])

    operands = corners(rng, 2, "float64")
    sliced = partial(tj.einsum, TETRAHEDRON, optimize=tree_of(TETRAHEDRON, operands, "ay"))
    assert turns(sliced, *operands) == 2 * 3
    expected = portably(partial(everything, partial(jnp.einsum, TETRAHEDRON)), operands)
    assert_close(portably(partial(everything, sliced), operands), expected)


def test_a_tree_s_slices_are_cut_further_only_if_need_be(rng):
    operands = corners(rng, 5, "float64")
    sliced = partial(tj.einsum, TETRAHEDRON, optimize=tree_of(TETRAHEDRON, operands, "y"))
    three, eight = (jax.make_mesh((n,), ("x",), devices=jax.devices("cpu")[:n]) for n in (3, 8))
    assert turns(partial(sliced, memory_limit=1e9), *operands) == 3
    assert turns(partial(sliced, mesh=three), *operands) == 1
    assert turns(partial(sliced, memory_limit=6000), *operands) == 3 * 5
    assert turns(partial(sliced, mesh=eight), *operands) == 2  # of 3 * 5 slices
    result = sliced(*operands, memory_limit=6000, mesh=eight)
    assert_einsum(np.asarray(result), TETRAHEDRON, *operands)


def test_a_tree_s_slices_leave_shards_in_place(rng):
    operands = corners(rng, 3, "float64")
    sliced = partial(tj.einsum, TETRAHEDRON, optimize=tree_of(TETRAHEDRON, operands, "a"))
    with jax.set_mesh(host_mesh()):
        shards = placed(host_mesh(), operands, [P(None, None, None, "y"), P(), P(), P()])
        result = sliced(*shards)
        assert turns(sliced, *shards) == 3 and spec_of(result) == P("y", None)
    assert_einsum(np.asarray(result), TETRAHEDRON, *operands)


@pytest.mark.filterwarnings("ignore:::cotengra")
@pytest.mark.parametrize("kind", ["HyperOptimizer", "ReusableHyperOptimizer", "AutoOptimizer"])
@pytest.mark.parametrize("option", ["slicing_opts", "slicing_reconf_opts"])
def test_the_slices_that_an_optimizer_finds_are_followed(rng, kind, option):
    options = {"methods": ["greedy"], "optlib": "random", "max_repeats": 1, "parallel": False}
    options |= {option: {"target_size": 40}}
    if kind == "AutoOptimizer":
        options["optimal_cutoff"] = 0  # or it would solve so small a network without a search
    optimizer = getattr(cotengra, kind)(**options)
    assert turns(partial(tj.einsum, TETRAHEDRON, optimize=optimizer), *corners(rng)) >= 6**4 / 40


def test_a_tree_is_matched_by_its_tensors_and_not_by_its_names(rng):
    spec, operands = "ab,ab,bc->ac", [random(rng, shape) for shape in [(3, 1), (3, 5), (5, 2)]]
    smaller = [np.empty((2, 2))] * 3
    for tree in (tree_of("ca,ca,ab->cb", operands, "a"), tree_of("ba,ba,ac->bc", smaller, "b")):
        count = turns(partial(tj.einsum, spec, optimize=tree), *operands)
        assert count == (5 if "a" in tree.sliced_inds else 3)
    with pytest.warns(UserWarning, match="slices indices that this network lacks"):
        result = tj.einsum(spec, *operands, optimize=tree_of("ab,cd,da->bc", smaller, "a"))
    assert_einsum(np.asarray(result), spec, *operands)


def test_trees_that_cannot_be_followed():
    spec, operands = "ab,bc,ca->", [jax.ShapeDtypeStruct((2048, 2048), "float32")] * 3
    for tree, message in (
        (tree_of(spec, operands, "a", project=0), r"fixes the value of the indices \['a'\]"),
        (tree_of(spec, operands, "abc"), "may have at most 1,073,741,824 slices"),
        (tree_of("ab,ba->", operands[:2], ""), "was made for 2 tensors, got 3"),
        (cotengra.ContractionTree(["a"] * 3, "", {"a": 2}), "must join all its tensors"),
    ):
        with pytest.raises(ValueError, match=f"einsum: the tree in optimize {message}"):
            jax.eval_shape(partial(tj.einsum, spec, optimize=tree), *operands)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory_limit": "4GB"}, TypeError, "memory_limit must be a number of bytes"),
        ({"memory_limit": -1}, ValueError, "from 0 up"),
        ({"memory_limit": float("nan")}, ValueError, "from 0 up"),
        ({"mesh": 8}, TypeError, "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"einsum: .*{message}"):
        tj.einsum("ab,bc", np.ones((2, 2)), np.ones((2, 2)), **options)


@pytest.mark.slow
def test_two_processes_over_loopback():
    program = """
import hashlib, sys
import jax, jax.numpy as jnp, numpy as np, opt_einsum, tenferro_jax as tj
from jax.sharding import PartitionSpec as P

jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
    cluster_detection_method="deactivate", initialization_timeout=120,
)
mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
jax.set_mesh(mesh)

rng, side = np.random.default_rng(0), 4  # a lattice on a torus
sites = [(r, c) for r in range(side) for c in range(side)]
bond = lambda r, c, way: opt_einsum.get_symbol(2 * (r % side * side + c % side) + way)
legs = lambda r, c: bond(r, c, 0) + bond(r, c, 1) + bond(r - 1, c, 0) + bond(r, c - 1, 1)
spec = ",".join(legs(*site) for site in sites)
tensors = [rng.random((2,) * 4) for _ in sites]
value = lambda xs: tj.einsum(spec, *xs, mesh=mesh, memory_limit=16_000)
lowered = jax.jit(jax.value_and_grad(value)).lower(tensors)
result, gradients = lowered.compile()(tensors)
expected = opt_einsum.contract(spec, *tensors)
np.testing.assert_allclose(result, expected)
np.testing.assert_allclose([np.vdot(g, x) for g, x in zip(gradients, tensors)], expected)

a = rng.random((8, 8))
np.testing.assert_allclose(tj.matmul(jax.device_put(a, P(None, "x")), a), a @ a)
print(hashlib.sha256(lowered.as_text().encode()).hexdigest())
"""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "no_proxy": "127.0.0.1"}
    processes = [
        python_process(program, address, rank, PYTHONHASHSEED=str(rank), **settings)
        for rank in range(2)
    ]
    try:
        first, second = (output_of(process).split()[-1] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second  # both planned the same program


def test_an_einsum_that_is_not_sliced_stays_out_of_the_slicing_code(monkeypatch):
    monkeypatch.setattr("tenferro_jax._ops.network.einsum.contract_within", None)
    assert tj.einsum("ab,bc,ca->", *[np.eye(3)] * 3) == 3


@pytest.mark.skipif(not hasattr(jax.config, "jax_scan3"), reason="this JAX has no such flag")
def test_slicing_is_refused_where_jax_would_drop_its_loop():
    jax.config.update("jax_scan3", True)
    try:
        with pytest.raises(ValueError, match="jax_scan3"):
            tj.einsum("abc,ade,bdf,cef", *[np.ones((17, 17, 17))] * 4, memory_limit=2**18)
    finally:
        jax.config.update("jax_scan3", False)
