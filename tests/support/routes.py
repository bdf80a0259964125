"""Matrix products that reach each kernel that can write a contraction's result."""

import jax
import pytest

import tenferro_jax as tj
from tenferro_jax._plan.contraction import choose
from tenferro_jax._plan.mma import DMMA_16X8X4
from tenferro_jax._runtime.device import current_target

# M, N and K, under a word of the strategy that sm_90 gives them.
SIDES = {
    "direct": (5, 6, 7),
    "unstaged": (4_000, 6, 7),
    "tiled": (40_000, 6, 7),
    "split": (5, 6, 40_000),
    "streamed": (2_503, 36, 24),
    "cuBLAS": (512, 384, 256),
}


def strategy_of(m, n, k, dtype):
    a, b = jax.ShapeDtypeStruct((m, k), dtype), jax.ShapeDtypeStruct((k, n), dtype)
    return tj.explain(tj.matmul, a, b).kernels[0].strategy


@pytest.fixture(params=SIDES)
def sides(request, monkeypatch):
    """The planner tiles and streams products that are too large for the shim, unless made to."""
    if request.param in ("tiled", "streamed"):
        monkeypatch.setattr(choose, "suits_unstaged", lambda _: False)
    if request.param == "streamed":
        if DMMA_16X8X4 not in current_target().mma:
            pytest.skip("needs sm_90")
        search = choose.streamed_configs
        monkeypatch.setattr(choose, "_leaves_room", lambda *_: True)
        monkeypatch.setattr(
            choose, "streamed_configs", lambda *job: {x: t / 1e6 for x, t in search(*job).items()}
        )
    if current_target().arch == "sm_90":
        for dtype in ("float32", "complex128"):
            assert request.param in strategy_of(*SIDES[request.param], dtype)
    return SIDES[request.param]
