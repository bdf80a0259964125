"""Which methods the planner picks, and what they lower to."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import tenferro_jax as tj
from fuzz.architectures import planning_for
from tenferro_jax._codegen import launch_of
from tenferro_jax._plan.linalg.choose import plan_decompositions, plan_packed
from tenferro_jax._plan.linalg.grouped import GroupKernel
from tenferro_jax._plan.linalg.problem import Stack
from tenferro_jax._plan.target import TARGETS
from tests.support.backends import lowered_for_cuda
from tests.support.methods import forcing
from tests.support.programs import array

matrices = partial(array, dtype="float64")


def strategies(fn, *args):
    with planning_for(90):
        return [kernel.strategy for kernel in tj.explain(fn, *args).kernels]


def keeping(count, **options):
    return partial(tj.split, "ab->ak,kb", max_rank=count, **options)


@pytest.mark.parametrize(
    ("fn", "shape", "method"),
    [
        (tj.linalg.svd, (2000, 2000), "grouped Householder reduction"),
        (tj.linalg.svd, (8000, 8000), "layered Gram eigh"),
        (tj.linalg.svd, (24, 200_000), "tree of QRs"),
        (tj.linalg.qr, (20_000, 200), "tree of QRs"),
        (tj.linalg.qr, (6000, 6000), "cuSOLVER qr"),
        (tj.linalg.eigh, (8000, 8000), "cuSOLVER eigh"),
        (keeping(3000), (8000, 8000), "layered Gram eigh"),
        (keeping(50), (3000, 5000), "subspace iteration"),
        (keeping(50, method="eigh"), (4000, 4000), "subspace iteration"),
        (tj.linalg.eigh, (1000, 32, 32), "grouped warp per matrix"),
        (keeping(20), (60, 60), "grouped divide and conquer"),
        (jax.vmap(tj.linalg.svd), (70, 90, 90), "grouped divide and conquer (70 matrices)"),
    ],
)
def test_the_method_follows_the_shape_and_the_share_kept(fn, shape, method):
    assert method in " ".join(strategies(fn, matrices(*shape)))


@pytest.mark.parametrize("capability", [89, 120])
@pytest.mark.parametrize("shape", [(4, 512, 512), (8, 1024, 1024)])
def test_large_matrices_never_reach_the_unblocked_batched_qr(capability, shape):
    with planning_for(capability):
        assert "one by one" in tj.explain(tj.linalg.qr, matrices(*shape)).kernels[0].strategy
        text = lowered_for_cuda(tj.linalg.qr, matrices(*shape))
    (call,) = (line for line in text.splitlines() if "custom_call" in line and "geqrf" in line)
    assert f"(tensor<{shape[1]}x{shape[2]}xf64>)" in call


@pytest.mark.parametrize("values", [tj.linalg.svdvals, tj.linalg.eigvalsh])
def test_values_alone_apply_no_reflectors(values):
    assert not any("apply Q" in x for x in strategies(values, matrices(500, 500)))


def test_a_group_takes_few_launches_and_leaves_its_giant_to_the_library():
    blocks = [matrices(side, side) for side in [9000, *range(1, 200)]]
    found = strategies(tj.linalg.grouped_svd, blocks)
    assert len(found) == 8 and found[0] == "layered Gram eigh" and "(199 matrices)" in found[1]


@pytest.mark.slow
def test_more_blocks_than_one_list_of_buffers_holds():
    assert len(strategies(tj.linalg.grouped_qr, [matrices(9, 9), matrices(9, 33)] * 1100)) == 2 * (
        1 + 5
    )


def test_packed_matrices_get_no_plan_if_one_outgrows_the_indices():
    stacks = [Stack("qr", 1, *shape, np.dtype("f4")) for shape in [(1, 2**27 + 32), (600, 600)]]
    assert plan_packed(stacks, TARGETS[90]) is None


def test_padding_never_makes_a_large_workspace():
    explained = tj.explain(tj.linalg.svd, matrices(10**5, 33, 2))
    assert sum(kernel.workspace for kernel in explained.kernels) < 2**30


@pytest.mark.jax_free
@pytest.mark.parametrize("target", TARGETS.values(), ids=lambda x: x.arch)
def test_sizes_change_no_source_and_every_launch_fits(target):
    def sources(*sides):
        stacks = tuple(Stack("svd", 3, 2 * n, n, np.dtype("complex128")) for n in sides)
        with forcing("kernels"):
            steps = plan_decompositions(stacks, target).steps
        assert all(isinstance(step.kernel, GroupKernel) for step in steps)
        launches = [launch_of(step.kernel) for step in steps]
        assert all(target.blocks_per_sm(x.threads, x.shared_bytes, 1) for x in launches)
        return [launch.source for launch in launches]

    assert sources(*range(8, 500, 8)) == sources(3, 70, 100, 5, 300, 9)


@pytest.mark.parametrize("method", ["svd", "eigh"])
def test_iteration_and_its_fallback_lower_in_shard_map_without_x64(method):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    loss = lambda a: keeping(8, method=method)(a[0]).left.sum()  # noqa: E731
    sharded = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    with jax.enable_x64(False), forcing("subspace"):
        text = lowered_for_cuda(sharded, array(jax.device_count(), 1024, 1024, dtype="float32"))
    assert "cusolver_syevd" in text and "f64" in text
