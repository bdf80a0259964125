"""A plugin for pytest. Put `pytest_plugins = ["tenferro_jax.testing.plugin"]` in conftest.py."""

import os
from collections.abc import Iterator

import pytest

from tenferro_jax import cuda
from tenferro_jax.cuda._kernel.interpreter.mode import VARIABLE

_JAXS_FRACTION = 0.75  # of a card, by default
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_MEMORY_SETTINGS = (
    _FRACTION,
    *(f"XLA_PYTHON_CLIENT_{name}" for name in ("MEM_FRACTION", "PREALLOCATE", "ALLOCATOR")),
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tenferro-jax").addoption(
        "--interpret",
        action="store_true",
        help="run CUDA kernels on the CPU, except in tests that are marked gpu",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """It starts no backend, or xdist's controller would take the card from its workers."""
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    if config.getoption("interpret"):
        environment.setenv(VARIABLE, "1")  # which reaches a test's threads and processes too
    workers = getattr(config, "workerinput", {}).get("workercount")
    if workers and not any(name in os.environ for name in _MEMORY_SETTINGS):
        environment.setenv(_FRACTION, f"{_JAXS_FRACTION / workers:.4f}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "cuda_session" in getattr(item, "fixturenames", ()):
            item.add_marker("gpu")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        _require_gpu()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    if not item.get_closest_marker("gpu"):
        return (yield)
    # The context keeps JAX from reusing an interpreted trace, and the variable reaches threads.
    with cuda.interpret(False), pytest.MonkeyPatch.context() as environment:
        environment.delenv(VARIABLE, raising=False)
        return (yield)


@pytest.fixture(scope="session")
def cuda_session() -> cuda.Session:
    """`tj.cuda.session()`. A test that uses it is marked `gpu`."""
    _require_gpu()
    return cuda.session()


def _require_gpu() -> None:
    if cuda.gpu_available():
        return
    if (required := os.environ.get("TENFERRO_REQUIRE_GPU") or "0") != "0":
        message = f"TENFERRO_REQUIRE_GPU={required}, but JAX finds no CUDA device"
        pytest.fail(message, pytrace=False)
    pytest.skip("needs a CUDA device")
