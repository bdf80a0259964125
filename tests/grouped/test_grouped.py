"""grouped_gemm and grouped_matmul against a loop over the jobs."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax import GemmJob
from tenferro_jax._codegen import launch_of
from tenferro_jax._ops.grouped.primitive import bind_grouped
from tenferro_jax._plan.grouped import gemm
from tenferro_jax._plan.grouped.jobs import Jobs
from tenferro_jax._plan.grouped.tile_table import REGION
from tenferro_jax._plan.mma import DMMA_16X8X4
from tenferro_jax._plan.problem import Arithmetic
from tenferro_jax._plan.target import target_for
from tenferro_jax._runtime.compiler import compile_source
from tenferro_jax._runtime.device import current_target
from tests.support.backends import execute, lowered_for_cuda, on_kernels, portably
from tests.support.programs import array, operations
from tests.support.reference import FLOATS, assert_close, assert_same_bits, random


def packed(sides):
    """Jobs whose blocks follow one another, and the sizes of the three buffers."""
    m, n, k = np.transpose(sides)
    ends = np.cumsum([m * k, k * n, m * n], axis=1)
    table = np.column_stack([sides, (ends - [m * k, k * n, m * n]).T])
    return [GemmJob(*row) for row in table.tolist()], ends[:, -1].tolist()


def looped(lhs, rhs, jobs, size, transposed=(False, False)):
    def block(x, offset, rows, columns, flipped):
        flat = x[offset : offset + rows * columns]
        return flat.reshape(columns, rows).T if flipped else flat.reshape(rows, columns)

    module = np if isinstance(lhs, np.ndarray) and isinstance(rhs, np.ndarray) else jnp
    out = module.zeros(size, np.result_type(lhs.dtype, rhs.dtype, np.float64))
    for m, n, k, a, b, c in jobs:
        factor = block(lhs, a, m, k, transposed[0]).astype(out.dtype)
        values = (factor @ block(rhs, b, k, n, transposed[1])).reshape(-1)
        out = out + module.pad(values, (c, size - c - m * n))
    return out


def assert_products(actual, expected, dtype):
    assert actual.dtype == dtype
    bound = 100 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound)


# Every tile shape, ragged edges, empty blocks, shared outputs, overlapping inputs and gaps.
MIXED, (LHS_SIZE, RHS_SIZE, OUT_SIZE) = packed(
    [(131, 70, 19), (0, 0, 0), (3, 150, 5), (4, 5, 0), (1, 1, 1), (150, 2, 33), (20, 31, 50)]
)
MIXED += [MIXED[6]._replace(k=7, lhs_offset=1, rhs_offset=3), MIXED[0]._replace(k=3, rhs_offset=5)]
MIXED += [GemmJob(0, 9, 2, 0, 0, 7), GemmJob(60, 61, 2, 3, 1, OUT_SIZE + 9001)]
OUT_SIZE += 9001 + 60 * 61 + 3

SMALL = [
    GemmJob(2, 3, 4, 0, 0, 0),
    GemmJob(2, 3, 1, 5, 2, 0),
    GemmJob(4, 1, 2, 0, 10, 7),  # the first job's lhs in another shape
    GemmJob(1, 1, 0, 0, 0, 11),
]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_mixed_blocks(run, rng, dtype):
    lhs, rhs, into = (random(rng, size, dtype) for size in (LHS_SIZE, RHS_SIZE, OUT_SIZE))
    if dtype.kind == "f":
        actual = run(partial(tj.grouped_gemm, jobs=MIXED, out_size=OUT_SIZE), lhs, rhs)
        return assert_products(actual, looped(lhs, rhs, MIXED, OUT_SIZE), dtype)

    def scaled(lhs, rhs, into):
        return tj.grouped_gemm(lhs, rhs, MIXED, conj=(True, False), alpha=2j, beta=-3, into=into)

    expected = 2j * looped(lhs.conj(), rhs, MIXED, OUT_SIZE) - 3 * into
    assert_products(run(scaled, lhs, rhs, into), expected, dtype)


@pytest.mark.parametrize("dtypes", [("float32", "complex128"), ("complex64", "float32")], ids=str)
def test_real_times_complex_reads_both_as_they_are(run, rng, dtypes):
    lhs, rhs = random(rng, 13, dtypes[0]), random(rng, 12, dtypes[1])
    fn = partial(tj.grouped_gemm, jobs=SMALL, conj=(False, True))
    assert_products(run(fn, lhs, rhs), looped(lhs, rhs.conj(), SMALL, 12), np.result_type(*dtypes))
    assert operations(lowered_for_cuda(fn, lhs, rhs)) == {"custom_call"}


def plan_for(jobs, sizes, dtype, target, transposed=(False, False)):
    table = np.transpose(jobs)
    problem = gemm.GroupedGemm(
        Jobs.of(table[:3], table[3:]),
        tuple((size,) for size in sizes),
        transposed,
        Arithmetic((np.dtype(dtype),) * 3),
    )
    return gemm.plan_grouped(problem, target)


def regions_of(plan):
    return np.frombuffer(plan.constants[1].value, REGION)


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
def test_long_sums_are_split_and_repeat_bit_for_bit(rng, transposed):
    jobs, sizes = packed([(5, 37, 1500), (2, 2, 2)])
    jobs += [jobs[0]._replace(k=k, lhs_offset=k) for k in (1, 700, 17)]
    lhs, rhs = random(rng, sizes[0]), random(rng, sizes[1])
    plan = plan_for(jobs, sizes, "float64", current_target(), transposed)
    assert regions_of(plan)["split_k"].max() > 2

    def fn(lhs, rhs):
        table = np.transpose(jobs)
        how = {"shapes": [(sizes[2],)], "dtype": lhs.dtype, "transposed": transposed}
        return bind_grouped([lhs], [rhs], jobs=Jobs.of(table[:3], table[3:]), **how)[0]

    actual = on_kernels(fn, lhs, rhs)
    assert_products(actual, looped(lhs, rhs, jobs, sizes[2], transposed), "float64")
    assert_same_bits(on_kernels(fn, lhs, rhs), actual)


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("dtype", "capability"),
    [("float64", 90), ("complex128", 90), ("float32", 86), ("complex128", 86)],
)
def test_every_tile_shape_of_either_atom(rng, dtype, capability):
    target = target_for(capability)
    if capability == 90 and DMMA_16X8X4 not in current_target().mma:
        pytest.skip("needs sm_90")
    jobs, sizes = packed([(259, 261, 41)])
    lhs, rhs = random(rng, sizes[0], dtype), random(rng, sizes[1], dtype)
    plan = plan_for(jobs, sizes, dtype, target)
    (step,), (owners, regions, terms) = plan.steps, plan.constants
    for number, shape in enumerate(step.kernel.family.shapes):
        region = regions_of(plan)[:1].copy()
        region[["shape", "tile_rows", "tile_columns"]] = number, shape.m, shape.n
        region[["top", "left", "height", "width"]] = 0, 0, shape.m - 1, shape.n - 1
        one_tile = replace(
            plan,
            steps=(replace(step, kernel=replace(step.kernel, tiles=1)),),
            constants=(owners, regions._replace(value=region.tobytes()), terms),
        )
        actual = execute(one_tile, {"operand0": lhs, "operand1": rhs})
        corner = np.s_[: shape.m - 1, : shape.n - 1]
        expected = looped(lhs, rhs, jobs, sizes[2]).reshape(259, 261)[corner]
        assert_products(actual.reshape(259, 261)[corner], expected, dtype)


@pytest.mark.jax_free
@pytest.mark.parametrize("seed", range(8))
def test_tiles_cover_each_element_once(seed):
    rng = np.random.default_rng(seed)
    jobs, sizes = packed((2 ** rng.uniform(-1, 10, (rng.integers(1, 60), 3))).astype(int))
    sizes[2] += int(rng.integers(20000))
    plan = plan_for(jobs, sizes, ["float64", "complex64"][seed % 2], target_for(90))
    regions, writes = regions_of(plan), np.zeros(sizes[2], int)
    for x in regions[regions["split"] == 0]:
        rows = int(x["out"]) % 2**48 + (x["top"] + np.arange(x["height"])) * int(x["out_pitch"])
        writes[rows[:, None] + x["left"] + np.arange(x["width"])] += 1
    tiles = -(-regions["height"].astype(int) // regions["tile_rows"])
    tiles *= -(-regions["width"].astype(int) // regions["tile_columns"])
    owners = np.frombuffer(plan.constants[0].value, "uint32")[: plan.steps[0].kernel.tiles]
    assert np.array_equal(owners, np.arange(len(tiles)).repeat(tiles))
    assert (writes == 1).all()


@pytest.mark.jax_free
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(75, "complex128"), (80, "float64"), (90, "float64"), (90, "complex128"), (120, "float32")],
)
def test_the_kernel_fits_every_card(capability, dtype):
    target = target_for(capability)
    for transposed in [(True, False), (False, True)]:
        launch = launch_of(plan_for(SMALL, (13, 12, 12), dtype, target, transposed).steps[0].kernel)
        assert target.blocks_per_sm(launch.threads, launch.shared_bytes, 128) >= 1
    assert not compile_source(launch.source, target.arch).spills


def test_beta_zero_reads_nothing_and_an_empty_sum_ignores_alpha(run):
    jobs = [GemmJob(1, 1, 1, 0, 0, 0), GemmJob(1, 1, 0, 0, 0, 1)]

    def fn(x, alpha, beta, into):
        return tj.grouped_gemm(x, x, jobs, alpha=alpha, beta=beta, into=into)

    assert run(fn, np.ones(1), np.inf, 0.0, np.full(3, np.nan)).tolist() == [np.inf, 0, 0]
    assert run(fn, np.ones(1), np.inf, 1.0, np.arange(3.0)).tolist() == [np.inf, 1, 2]


def test_an_infinity_stays_in_its_own_block(run):
    jobs, sizes = packed([(3, 3, 3)] * 3)
    x = np.ones(sizes[0])
    x[9:18] = np.inf
    assert run(partial(tj.grouped_gemm, jobs=jobs), x, x).tolist() == (3 * x).tolist()


def test_no_jobs(run):
    assert run(partial(tj.grouped_gemm, jobs=[]), np.ones(2), np.ones(0)).shape == (0,)
    assert run(partial(tj.grouped_gemm, jobs=[], out_size=2), *np.ones((2, 0))).tolist() == [0, 0]
    assert tj.grouped_matmul([], []) == []


def scaled_gemm(gemm, lhs, rhs, alpha, beta, into):
    if gemm:
        return gemm(lhs, rhs, SMALL, conj=(True, False), alpha=alpha, beta=beta, into=into)
    return alpha * looped(lhs.conj(), rhs, SMALL, 13) + beta * into


def scaled_operands(rng, rhs_dtype="complex128"):
    shapes = {"lhs": 13, "rhs": 12, "alpha": (), "beta": (), "into": 13}
    return [random(rng, x, rhs_dtype if name == "rhs" else complex) for name, x in shapes.items()]


@pytest.mark.parametrize("rhs_dtype", ["complex128", "float64"])
def test_gradients_with_overlapping_inputs(rng, rhs_dtype):
    operands = scaled_operands(rng, rhs_dtype)

    def pulled_back(gemm, *operands):
        result, pullback = jax.vjp(partial(scaled_gemm, gemm), *operands)
        return pullback(result)

    expected = portably(partial(pulled_back, None), *operands)
    assert_close(on_kernels(partial(pulled_back, tj.grouped_gemm), *operands), expected)


def test_second_derivatives(run, rng):
    def second(gemm, x, y):
        def energy(x, y):
            return jnp.sum(gemm(x, y) ** 2)

        return jax.grad(lambda x, y: sum(map(jnp.sum, jax.grad(energy, (0, 1))(x, y))), (0, 1))(
            x, y
        )

    x, y = random(rng, 13), random(rng, 12)
    expected = portably(partial(second, partial(looped, jobs=SMALL, size=12)), x, y)
    assert_close(run(partial(second, partial(tj.grouped_gemm, jobs=SMALL)), x, y), expected)


@pytest.mark.parametrize(
    "in_axes",
    [(1, None, None, None, None), (None, None, None, None, 1), (0, 1, 0, 0, None)],
    ids=str,
)
def test_vmap(run, rng, in_axes):
    operands = [
        x if axis is None else np.stack([x, y], axis)
        for x, y, axis in zip(scaled_operands(rng), scaled_operands(rng), in_axes, strict=True)
    ]
    actual = run(jax.vmap(partial(scaled_gemm, tj.grouped_gemm), in_axes), *operands)
    assert_close(actual, portably(jax.vmap(partial(scaled_gemm, None), in_axes), *operands))


def matrices(rng, sides):
    return (
        [random(rng, (m, k)) for m, _, k in sides],
        [random(rng, (k, n)) for _, n, k in sides],
    )


def each_matmul(lhs, rhs):
    return [a @ b for a, b in zip(lhs, rhs, strict=True)]


@pytest.mark.sanitize
def test_a_mapped_alpha_leaves_alone_what_no_job_adds_to(run):
    jobs, ones = [GemmJob(1, 2, 1, 0, 0, 1), GemmJob(1, 1, 0, 0, 0, 3)], np.ones(2)
    mapped = jax.vmap(lambda alpha: tj.grouped_gemm(ones, ones, jobs, alpha=alpha, out_size=5))
    assert run(mapped, np.array([np.inf])).tolist() == [[0, np.inf, np.inf, 0, 0]]


def test_weak_operands_give_a_weak_result():
    weak = jnp.full(4, 1.0)
    assert jax.typeof(tj.grouped_gemm(weak, weak, [GemmJob(2, 2, 2, 0, 0, 0)])).weak_type


def test_lists(run, rng):
    lhs, rhs = matrices(rng, [(40, 35, 20), (0, 3, 2), (2, 3, 0), (1, 1, 900), (7, 5, 3)])
    lhs[-1] = lhs[-1].astype("float32")
    assert_close(run(tj.grouped_matmul, lhs, rhs), each_matmul(lhs, rhs))


def test_lists_too_long_for_one_launch(rng):
    lhs, rhs = matrices(rng, rng.integers(0, 5, (9, 3)))
    with mock.patch.object(gemm, "_MOST_BUFFERS", 2):
        assert len(tj.explain(tj.grouped_matmul, lhs, rhs).kernels) > 2
        assert_close(on_kernels(tj.grouped_matmul, lhs, rhs), each_matmul(lhs, rhs))


@pytest.mark.parametrize(("products", "launches"), [(1359, 1), (1360, 5), (6796, 6)])
def test_a_long_list_is_one_launch_or_enough_for_a_graph(products, launches):
    blocks = [jax.ShapeDtypeStruct((2, 2), "float64")] * products
    assert len(tj.explain(tj.grouped_matmul, blocks, blocks).kernels) == launches


@pytest.mark.gpu
@pytest.mark.parametrize("products", [1359, 1360])
def test_a_long_list_follows_its_buffers_from_call_to_call(rng, products):
    """It is not for the sanitizer, under which its 12,000 buffers can fill the card."""
    sides, multiply = rng.integers(1, 5, (products, 3)), jax.jit(tj.grouped_matmul)
    calls = [matrices(rng, sides) for _ in range(3)]
    results = [multiply(*lists) for lists in jax.device_put(calls)]
    assert_close(jax.device_get(results), [each_matmul(*lists) for lists in calls])


def test_the_gradient_of_a_mapped_list(run, rng):
    (first, second), rhs = matrices(rng, [(3, 4, 5), (2, 1, 3)])

    def energy(matmul, stack, rhs):
        products = jax.vmap(lambda x: matmul([x, second], rhs))(stack)
        return sum(jnp.sum(x**2) for x in products)

    operands = np.stack([first, first + 1]), rhs
    actual = run(jax.grad(partial(energy, tj.grouped_matmul), (0, 1)), *operands)
    assert_close(actual, portably(jax.grad(partial(energy, each_matmul), (0, 1)), *operands))


def test_a_product_with_no_derivative_adds_none(run):
    one, infinite = np.ones((1, 1)), np.full((1, 1), np.inf)

    def derivatives(a):
        gradient = jax.grad(lambda a: tj.grouped_matmul([a, a], [infinite, 2 * one])[1].sum())(a)
        _, tangents = jax.jvp(lambda a: tj.grouped_matmul([one, a], [infinite, one]), (a,), (a,))
        return gradient, tangents

    assert_close(run(derivatives, 3 * one), (2 * one, [0 * one, 3 * one]))


def test_alpha_scales_the_whole_sum(run):
    jobs = [GemmJob(1, 1, 1, 0, 0, 0), GemmJob(1, 1, 1, 1, 0, 0), GemmJob(1, 1, 100, 2, 0, 2)]
    lhs, rhs = np.concatenate([[1e300, -1e300], np.repeat([1.0, 0], 50)]), np.ones(100)

    def scaled(alpha):
        return run(partial(tj.grouped_gemm, jobs=jobs, alpha=alpha), lhs, rhs)

    assert_close(scaled(1e10), np.array([0, 0, 5e11]))
    assert_close(scaled(np.inf), np.array([np.nan, 0, np.inf]))


@pytest.mark.parametrize("ks", [(1, 1, 13), (13, 13, 1)], ids=str)
def test_jobs_of_unequal_k_add_in_their_order(run, ks):
    lhs = np.zeros((3, 13))
    lhs[:, 0] = 1e20, -1e20, 1
    jobs = [GemmJob(1, 1, k, 13 * i, 0, 0) for i, k in enumerate(ks)]
    assert run(partial(tj.grouped_gemm, jobs=jobs), lhs.ravel(), np.ones(13)) == 1


def test_a_new_structure_is_one_call_and_no_compile(rng):
    def lowered(count, longest):
        jobs, sizes = packed(rng.integers(0, longest, (count, 3)))
        fn = partial(tj.grouped_gemm, jobs=jobs)
        return lowered_for_cuda(fn, array(sizes[0]), array(sizes[1]))

    lowered(3, 9)
    compiles = tj.cuda.cache_info().compiles
    assert lowered(2000, 48).count("custom_call") == lowered(2, 3000).count("custom_call") == 1
    assert tj.cuda.cache_info().compiles == compiles


def test_the_portable_program_does_not_grow_with_the_jobs(rng):
    def lines(count):
        jobs, sizes = packed(rng.integers(1, 30, (count, 3)))
        traced = jax.jit(partial(tj.grouped_gemm, jobs=jobs)).trace(*map(array, sizes[:2]))
        return traced.lower(lowering_platforms=("cpu",)).as_text().count("\n")

    assert lines(5000) < 1.2 * lines(500)


def test_a_donated_into_is_updated_in_place():
    def fn(x, into):
        return tj.grouped_gemm(x, x, SMALL, into=into)

    assert "output_operand_alias<" in lowered_for_cuda(fn, array(13), array(99))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_offsets_beyond_32_bits_lower_without_x64(platform):
    fn = partial(tj.grouped_gemm, jobs=[GemmJob(2, 2, 2, 2**32, 0, 0)])
    with jax.enable_x64(False):
        traced = jax.jit(fn).trace(array(2**32 + 4), array(4))
        assert "i64" in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.gpu
def test_large_blocks(rng):
    jobs, sizes = packed([(1100, 1301, 900), (7, 5, 3)])
    lhs, rhs = random(rng, sizes[0], "float32"), random(rng, sizes[1], "float32")
    actual = on_kernels(partial(tj.grouped_gemm, jobs=jobs), lhs, rhs)
    assert_products(actual, looped(lhs, rhs, jobs, sizes[2]), "float32")


GOOD = GemmJob(2, 2, 2, 0, 0, 0)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"jobs": [GOOD, GOOD._replace(k=-1)]}, ValueError, "k of job 1 must be from 0"),
        ({"jobs": [GOOD._replace(rhs_offset=-4)]}, ValueError, "rhs_offset of job 0"),
        ({"jobs": [GOOD._replace(m=2**70)]}, ValueError, "m of job 0"),
        ({"jobs": [GOOD, GOOD._replace(lhs_offset=5)]}, ValueError, "job 1, .* 9 elements of lhs"),
        ({"out_size": 3}, ValueError, "job 0, .* 4 elements of the result, which has 3"),
        ({"jobs": [GOOD._replace(out_offset=3), GOOD]}, ValueError, "job 0, .* job 1, .* overlap"),
        ({"jobs": [GOOD, GOOD._replace(m=4, n=1)]}, ValueError, "partly overlap"),
        ({"jobs": [GOOD, GOOD._replace(n=2.0)]}, TypeError, "job 1 must be a GemmJob"),
        ({"jobs": [GOOD, (1, 2, 3)]}, TypeError, "job 1 must be a GemmJob"),
        ({"jobs": GOOD}, TypeError, "sequence of GemmJobs"),
        ({"lhs": np.ones((2, 4))}, ValueError, "lhs must be a flat buffer"),
        ({"rhs": np.ones(8, int)}, TypeError, "rhs must have one of the dtypes float32"),
        ({"into": np.ones(5), "out_size": 4}, ValueError, r"into must have shape \(4,\)"),
        ({"out_size": -1}, ValueError, "out_size must not be negative"),
        ({"beta": 2}, ValueError, "beta without into"),
    ],
)
def test_bad_arguments_are_refused_at_trace_time(changes, error, message):
    arguments = {"lhs": np.ones(8), "rhs": np.ones(8), "jobs": [GOOD], **changes}
    with pytest.raises(error, match=f"grouped_gemm: .*{message}"):
        jax.eval_shape(lambda: tj.grouped_gemm(**arguments))


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ([], "must hold 1 matrices"),
        ([np.ones(3)], r"rhs_blocks\[0\] must be a matrix"),
        ([np.ones((2, 2))], r"rhs_blocks\[0\] must have 3 rows"),
    ],
)
def test_bad_lists_are_refused(rhs, message):
    with pytest.raises(ValueError, match=f"grouped_matmul: .*{message}"):
        tj.grouped_matmul([np.ones((2, 3))], rhs)


def test_the_tables_hold_no_stray_bytes():
    jobs, sizes = packed([(5, 37, 1500), (70, 70, 9)])

    def tables(litter):
        for size in range(8, 1024, 8):  # NumPy reuses small blocks as they were left
            [np.full(size, litter, np.uint8) for _ in range(8)]
        return plan_for(jobs, sizes, "float64", current_target()).constants

    assert tables(1) == tables(2)
