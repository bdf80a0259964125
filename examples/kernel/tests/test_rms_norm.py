import numpy as np
import pytest
from rms_norm import EPSILON, rms_norm

import tenferro_jax as tj
from tenferro_jax.testing import check_op


def reference(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def test_it_is_right_in_every_context():
    check_op(rms_norm, reference, normal(4, 192), skip=["jvp"])  # a custom_vjp has none


@pytest.mark.parametrize("shape", [(1,), (3, 1000), (2, 0, 5)])
def test_rows_of_any_length(shape):
    np.testing.assert_allclose(rms_norm(normal(*shape)), reference(normal(*shape)), rtol=1e-5)


def test_tuning_skips_the_blocks_that_cannot_launch():
    configs = [{"block": block} for block in (48, 2048, 64, 256)]
    assert tj.cuda.autotune(rms_norm, configs, normal(8, 500)) in configs[2:]


def test_a_large_batch_on_the_gpu(cuda_session):
    x = normal(1 << 14, 1024)
    y = cuda_session.download(rms_norm(cuda_session.upload(x)))
    np.testing.assert_allclose(y, reference(x), rtol=1e-5)
