import os
import tempfile

# These must be set before JAX starts. Several workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
_cache = tempfile.TemporaryDirectory(prefix="tenferro-cache-")
os.environ.setdefault("TENFERRO_CACHE_DIR", _cache.name)

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support import backends  # noqa: E402
from tests.support.routes import sides  # noqa: E402, F401

pytest_plugins = ["tenferro_jax.testing.plugin"]

jax.config.update("jax_enable_x64", True)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, from the Ith")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("shard").split("/"))
    items[:] = items[first::step]


def pytest_configure():
    if os.environ.get("TENFERRO_REQUIRE_GPU") == "1" and not backends.has_gpu():
        pytest.exit("TENFERRO_REQUIRE_GPU=1, but JAX finds no CUDA device", returncode=1)
    # Compiling takes most of the time on a CPU. A GPU's programs are tested as users get them.
    jax.config.update("jax_disable_most_optimizations", not backends.has_gpu())


@pytest.fixture(params=[backends.on_kernels, backends.portably], ids=["kernels", "portable"])
def run(request):
    """run(fn, *args), once on our kernels and once on the portable lowering."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
