"""What every op promises, checked on one sample call of each."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import tenferro_jax as tj
from tenferro_jax._codegen import launch_of
from tenferro_jax._inspect.capabilities import DECOMPOSITION_CALLS, SAMPLE_CALLS
from tenferro_jax._ops.core.jaxprs import equations
from tenferro_jax._ops.core.primitive import OPS
from tenferro_jax._ops.elementwise.ldexp import ldexp
from tenferro_jax._ops.network.paths import path_in_order
from tenferro_jax._plan.contraction.cublas import Gemm
from tenferro_jax._plan.grouped.moves import MoveBlocks
from tenferro_jax._plan.indexing.scatter import Sort
from tenferro_jax._plan.target import target_for
from tenferro_jax._plan.vectors import Combine, Dots, MapVector
from tenferro_jax._runtime import calls
from tenferro_jax._runtime.compiler import compile_source
from tests.support import ROOT, slow
from tests.support.backends import lowered_for_cuda, on_kernels, portably
from tests.support.programs import TEMPLATES, array, operations
from tests.support.reference import assert_close, random

ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
GATHERED_ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
DUPLICATES = np.array([[2], [7], [2]])

CALLS = {
    **SAMPLE_CALLS,
    **DECOMPOSITION_CALLS,
    "cast": lambda x, y: tj.cast(x, "complex128"),
    **{
        f"scatter {c}": lambda x, y, c=c: tj.scatter(x, DUPLICATES, y, ROWS, combine=c)
        for c in ("add", "mul", "max", "min")
    },
    "overlapping view": lambda x, y: tj.to_contiguous(x, tj.View((4, 4), (1, -1), 3)),
}
DIFFERENTIABLE = [name for name in CALLS if name not in ("compare", "sign")]
# A decomposition also lowers to XLA's ops and cuSOLVER, and tests/linalg checks its derivatives.
OURS_ALONE = [name for name in DIFFERENTIABLE if name not in DECOMPOSITION_CALLS]
# These differ from ops that remain only in their row of the scalar table, which no transform but
# differentiation reads. test_elementwise.py checks every row's derivatives.
LIKE_OTHERS = [
    "sub",
    "neg",
    "minimum",
    "log",
    "sin",
    "cos",
    "tanh",
    "sqrt",
    "rsqrt",
    "expm1",
    "log1p",
]


def one_of_a_kind(names):
    return [name for name in names if name not in LIKE_OTHERS]


def marked(names):
    """A decomposition takes seconds to compile, so only one is in the quick suite."""
    slow = set(DECOMPOSITION_CALLS) - {"linalg.grouped_qr"}
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


def operands_for(rng, name):
    dtype = "float64" if name in ("rem", "sign", "cast") else "complex128"
    return random(rng, (3, 3), dtype), random(rng, (3, 3), dtype)


def gradient(fn):
    return lambda x, y: (lambda result, pullback: pullback(result))(*jax.vjp(fn, x, y))


def test_every_public_op_has_a_sample_call():
    modules = {"linalg": tj.linalg, "statevector": tj.statevector}
    public = {*tj.__all__, *(f"{x}.{name}" for x in modules for name in modules[x].__all__)}
    assert public - set(tj.capabilities()) == {
        "GemmJob",
        "Split",
        "View",
        "accelerate",
        "autoray_backend",
        "capabilities",
        "cuda",
        "explain",
        "fuse",
        "krylov",
        "linalg",
        "sparse",
        "statevector",
        "statevector.Controlled",
        "statevector.Phase",
        "statevector.Rotations",
    }


def test_the_table_in_the_docs_equals_capabilities():
    section = (ROOT / "docs/ops.md").read_text().split("\n## Dtypes\n")[1].split("\n## ")[0]
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in section.splitlines()
        if line.startswith("|")
    )
    documented = {
        op: {
            dtype: dtype if cell == "yes" else cell
            for dtypes, cell in zip(header[1:], cells, strict=True)
            for dtype in dtypes.split(", ")
            if cell
        }
        for ops, *cells in rows
        for op in re.findall(r"`([\w.]+)`", ops)
    }
    assert documented == tj.capabilities()


@pytest.mark.parametrize("name", OURS_ALONE)
def test_the_op_and_its_gradient_lower_to_our_calls_alone(rng, name):
    text = lowered_for_cuda(
        lambda x, y: (CALLS[name](x, y), gradient(CALLS[name])(x, y)), *operands_for(rng, name)
    )
    allowed = (
        {"custom_call", "sort", "compare"}
        if re.search("scatter|gather|overlapping", name)
        else {"custom_call"}
    )
    # JAX itself adds the cotangents of a value that is used twice, and makes the zero ones.
    allowed |= {"add", "broadcast_in_dim"}
    if name in ("clamp", "pad", "dynamic_update_slice"):  # the sample call itself indexes `y`
        allowed |= {"slice", "pad", "reverse", "reduce", "convert"}
    assert {"custom_call"} <= operations(text) <= allowed


@pytest.mark.slow
@pytest.mark.parametrize("name", one_of_a_kind(OURS_ALONE))
def test_gradients_to_second_order(rng, name):
    x, y = operands_for(rng, name)
    check_grads(jax.jit(CALLS[name]), (x, y), order=2, eps=1e-6)
    assert_close(on_kernels(gradient(CALLS[name]), x, y), portably(gradient(CALLS[name]), x, y))


@pytest.mark.slow
@pytest.mark.parametrize("name", marked(CALLS))
def test_vmap_over_each_argument(run, rng, name):
    (x, y), fn = operands_for(rng, name), CALLS[name]

    def mapped(x, y, xs, ys):
        return (
            jax.vmap(fn, (1, None))(xs, y),
            jax.vmap(fn, (None, 2))(x, ys),
            jax.vmap(fn, (1, 2))(xs, ys),
        )

    def looped(x, y):
        return tuple(jnp.stack([fn(x, y), fn(a * x, b * y)]) for a, b in ((2, 1), (1, 3), (2, 3)))

    assert_close(
        run(mapped, x, y, np.stack([x, 2 * x], 1), np.stack([y, 3 * y], 2)), portably(looped, x, y)
    )


@pytest.mark.parametrize(
    "in_axes", [(None, 1, None), (0, 1, None), (None, 1, 0), (0, 1, 0)], ids=str
)
def test_vmap_over_indices(run, rng, in_axes):
    def program(module, scatter, x, i, y):
        return (
            module.gather(x, i, lax.GatherDimensionNumbers(*ROWS), (1, 3)),
            scatter(x, i, y, ROWS),
            module.dynamic_slice(x, (i[0, 0], jnp.zeros((), int) + 1), (2, 2)),
            module.dynamic_update_slice(x, y[:2], (i[0, 0], i[1, 0])),
        )

    x, y = (
        random(rng, (2,) * (axis is not None) + shape)
        for axis, shape in zip(in_axes[::2], [(5, 3), (4, 3)], strict=True)
    )
    operands = x, rng.integers(0, 6, (4, 2, 1)), y
    actual = run(jax.vmap(partial(program, tj, tj.scatter), in_axes), *operands)
    assert_close(
        actual, portably(jax.vmap(partial(program, lax, lax.scatter_add), in_axes), *operands)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", marked(one_of_a_kind(DIFFERENTIABLE)))
def test_gradient_of_shard_map_and_checkpoint(rng, name):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    x, y = operands_for(rng, name)
    xs = np.stack([x * (1 + i) for i in range(jax.device_count())])

    def energy(x, y):
        result = jax.checkpoint(CALLS[name])(x, y)
        # Orthonormal vectors have a constant norm, so only their first entries count.
        return jnp.sum(jnp.abs(result.ravel()[0] if name in DECOMPOSITION_CALLS else result) ** 2)

    sharded = jax.shard_map(
        lambda xs, y: lax.psum(energy(xs[0], y), "x"),
        mesh=mesh,
        in_specs=(P("x"), P()),
        out_specs=P(),
    )
    plain = jax.grad(lambda xs, y: jax.vmap(energy, (0, None))(xs, y).sum(), (0, 1))
    assert_close(jax.jit(jax.grad(sharded, (0, 1)))(xs, y), portably(plain, xs, y))


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_gradients_of_moving_narrow_floats(run, dtype):
    def program(module, x):
        rows = module.gather(x, DUPLICATES, lax.GatherDimensionNumbers(*ROWS), (1, 3), mode="clip")
        return (
            module.pad(module.broadcast_in_dim(rows, (3, 2, 3), (0, 2)), x[0, 0], [(1, 0, 0)] * 3)
            .astype("float32")
            .sum()
        )

    x = np.ones((3, 3), dtype)
    expected = portably(jax.grad(partial(program, lax)), x.astype("float32")).astype(dtype)
    assert_close(run(jax.grad(partial(program, tj)), x), expected, float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    "update",
    [
        lambda x, y, i: tj.dynamic_update_slice(x, y, (i[0, 0], i[1, 0])),
        lambda x, y, i: tj.scatter(x, i, y, ROWS),
        lambda x, y, i: tj.copy_into(y, x, dst_view=tj.View(y.shape, (1, 1000))),
    ],
)
def test_an_update_costs_the_update_and_not_the_operand(update):
    operands = array(10**6, 64), array(4, 64), array(4, 1, dtype="int32")
    assert "output_operand_alias<" in lowered_for_cuda(update, *operands)
    assert sum(k.bytes + k.workspace for k in tj.explain(update, *operands).kernels) < 10_000


def test_empty_arrays_launch_nothing():
    def program(x, y):
        fused = tj.fuse(lambda a, b: (a + b).sum(1))(x, y)
        return (
            fused,
            tj.exp(x),
            tj.reverse(x, 1),
            tj.concatenate([x, x], 1),
            tj.copy_into(x, x),
            tj.tril(x),
        )

    assert "custom_call" not in lowered_for_cuda(program, array(0, 3), array(3))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("rows", [1000, 2**22 + 1])
def test_counters_are_64_bits_wide_only_where_needed(monkeypatch, rows, x64):
    sources, cubin_for = [], calls.cubin_for
    monkeypatch.setattr(
        calls, "cubin_for", lambda source, *rest: sources.append(source) or cubin_for(source, *rest)
    )

    def program(x, i):
        return tj.reverse(x, 1), tj.scatter(x, i, x, ROWS)

    with jax.enable_x64(x64):
        text = lowered_for_cuda(program, array(rows, 1024), array(rows, 1, dtype="int32"))
    assert f"using Index = u{64 if rows > 1000 else 32};" in sources[0]
    assert (f"tensor<{rows}xi64>" in text) == (rows > 1000)


@pytest.mark.jax_free
@pytest.mark.parametrize("capability", [90, *slow(75, 80, 120)])
def test_every_template_compiles_without_spills(capability):
    blocks = tj.sparse.BlockTensor.from_blocks({(0, 0): np.ones((2, 3)), (1, 1): np.ones((4, 5))})
    in_order = path_in_order(9)

    def program(z, flags, rows, tall, small, large, double):
        return (
            tj.fuse(lambda z: jnp.tanh(z) ** z.T / jnp.sqrt(z))(z),
            (tj.reduce_max(tj.abs(z), 0), tj.reduce_sum(z, (0, 1))),
            (tj.minimum(flags, flags), tj.reduce_max(flags, 0)),
            (tj.scatter(z, rows, z, ROWS), tj.gather(z, rows, GATHERED_ROWS, (1, 500))),
            (tj.concatenate([z] * 8, 1), tj.pad(z, 0, [(1, 2, 1)] * 2)),
            (tj.transpose(z), tj.einsum("a,a,a,a", *[z[0]] * 4), tj.matmul(z[:, :0], z[:0])),
            (ldexp(z, rows[0, 0]), [tj.matmul(z[:m, :19], z[:19, :45]) for m in (2, 200)]),
            (tj.vdot(z, z), tj.einsum("akb,jk->bja", tall, small)),
            (tj.grouped_matmul([z], [z]), (blocks * z[0, 0]).todense()),
            (tj.linalg.grouped_svd([z[:39, :7]] * 40), tj.linalg.grouped_eigh([z[:39, :39]] * 40)),
            (tj.linalg.grouped_svd([z[:9, :7]] * 40), tj.linalg.grouped_qr([z[:39, :7]] * 40)),
            [tj.matmul(large, large, precision=x) for x in ("emulated", "tensorfloat32")],
            tj.matmul(double, double, precision="3m"),
            tj.einsum("ab,bc,cd,de,ef,fg,gh,hi,ij", z[:, :3], *[z[:3, :3]] * 8, optimize=in_order),
        )

    operands = (
        array(500, 500, dtype="complex64"),
        array(9999, dtype="bool"),
        array(500, 1, dtype="int32"),
        array(1000, 84, 500, dtype="float64"),
        array(108, 84, dtype="float64"),
        array(4096, 4096, dtype="complex64"),
        array(4096, 4096, dtype="complex128"),
    )
    target, compiled, (wide, narrow) = target_for(capability), set(), map(np.dtype, "Df")
    kernels = [
        MapVector("power", (wide, narrow, wide), 1, 0),
        *(
            Dots((wide, narrow, narrow if is_norm else wide), 1, 1, is_norm)
            for is_norm in (False, True)
        ),
        Combine(wide, 1, 1),
        MoveBlocks(wide, True, True, 5, 1, 1, 1),
    ]
    for equation in equations(jax.make_jaxpr(program)(*operands).jaxpr):
        if op := OPS.get(equation.primitive):
            plan = op.plan(target, *(x.aval for x in equation.invars), **equation.params)
            kernels += (
                step.kernel for step in plan.steps if not isinstance(step.kernel, Sort | Gemm)
            )
    for launch in map(launch_of, kernels):
        assert not compile_source(launch.source, target.arch, launch.options).spills
        compiled.add(launch.name.removeprefix("tenferro_"))
    # The planner chooses these only where the tensor cores make them pay.
    real_matrices = {"expand_rows", "scale_rows", "split_rows"}
    unused = {90: set(), 80: {"streamed"}}.get(capability, {"streamed", *real_matrices})
    assert compiled == TEMPLATES - unused
