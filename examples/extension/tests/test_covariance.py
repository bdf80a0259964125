"""The handler calls cuBLAS, which the interpreter cannot run. So all but one need a GPU."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from covariance import covariance

import tenferro_jax as tj
from tenferro_jax.testing import check_op


def reference(x):
    return np.cov(x, rowvar=False)


def normal(*shape, mean=0):
    return np.random.default_rng(0).normal(mean, 1, shape).astype("float32")


def cache_of_ones():
    return next(cache for cache in tj.cuda.cache_info().resources if cache.name == "ones")


def test_it_lowers_to_one_fenced_call():
    traced = jax.jit(covariance).trace(jax.ShapeDtypeStruct((9, 4), "float32"))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@example_covariance") == 1 and "optimization_barrier" in text


@pytest.mark.gpu
def test_it_is_right_in_every_context():
    check_op(covariance, reference, normal(64, 64), skip=["jvp", "grad"])


@pytest.mark.gpu
def test_a_wrong_dtype_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="covariance: x must be a float32 matrix"):
        np.asarray(covariance(np.ones((5, 2), "int32")))


def test_programs_share_their_ones_and_outlive_the_cache(cuda_session):
    def check(program, mean=100):
        xs = normal(3, 500, 33, mean=mean)
        np.testing.assert_allclose(program(xs), list(map(reference, xs)), atol=1e-3)

    def batch(xs):
        return [covariance(x) for x in xs]

    captured = jax.jit(batch, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    plain = jax.jit(batch, compiler_options={"xla_gpu_enable_command_buffer": ""})
    covariance(normal(2, 2)).block_until_ready()
    tj.cuda.clear_cache()
    before = cache_of_ones()
    check(captured), check(plain)
    after = cache_of_ones()
    assert (after.misses - before.misses, after.hits - before.hits, after.bytes) == (1, 5, 2000)

    for rows in range(10, 19):
        assert cuda_session.download(covariance(normal(rows, 2))).shape == (2, 2)
    full = cache_of_ones()
    assert (full.entries, full.evictions - after.evictions) == (8, 2) and full.retained >= 1
    tj.cuda.clear_cache()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, [captured, plain] * 8, range(100, 116)))
