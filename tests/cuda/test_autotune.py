"""`autotune`. Its choice is tested on work that differs a hundredfold."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax.cuda import Kernel, KernelError, Out, autotune
from tenferro_jax.cuda._kernel import autotune as tuning

X = np.arange(64.0)
SOURCE = """
__global__ void halve(const double* x, double* y, int n, int rounds) {
  static_assert(WIDTH <= 4);
  volatile double idle = 0;
  for (int round = 0; round < rounds; ++round) idle = idle + 1;
  const int first = WIDTH * (blockIdx.x * blockDim.x + threadIdx.x);
  for (int i = first; i < first + WIDTH && i < n; ++i) y[i] = x[i] / 2;
}"""


def halve(x, *, width=1, block=64, rounds=0, grid=1, source=SOURCE, **launch):
    kernel = Kernel(source, "halve", options=[f"-DWIDTH={width}"])
    return kernel(x, Out.like(x, zero=True), x.size, rounds, grid=grid, block=block, **launch)


@pytest.fixture(autouse=True)
def timings(monkeypatch, tmp_path):
    monkeypatch.setenv("TENFERRO_CACHE_DIR", str(tmp_path))
    with mock.patch.object(tuning, "_fastest", wraps=tuning._fastest) as fastest:
        yield fastest


@pytest.mark.gpu
def test_the_fastest_config_that_works_wins_and_is_remembered(timings):
    configs = [
        {"width": 8},
        {"block": 2048},
        {"grid": 1_000_000, "cooperative": True},
        {"rounds": 200_000},
        {"width": 2, "block": 32},
        {"rounds": 100_000},
    ]
    assert autotune(halve, configs, X) is configs[4]
    assert sorted(timings.call_args.args[0]) == [3, 4, 5]
    tj.cuda.clear_cache()
    assert autotune(halve, configs, X + 1) is configs[4] and timings.call_count == 1
    edited = [{**config, "source": SOURCE.replace("/ 2", "/ 4")} for config in configs]
    assert autotune(halve, edited, X) is edited[4] and timings.call_count == 2


def test_a_winner_is_kept_on_disk_for_its_shapes(timings):
    def idle(x, label, *, rounds):
        return {label: jax.lax.fori_loop(0, rounds, lambda _, y: jnp.sqrt(y * y), x)}

    configs = [{"rounds": 20_000}, {"rounds": 1}]
    calls = [X, X + 1, X[:32], X.astype("float32")]
    assert [autotune(idle, iter(configs), x, "y") for x in calls] == [{"rounds": 1}] * 4
    assert timings.call_count == 3
    tj.cuda.clear_cache(disk=True)
    assert autotune(idle, configs[::-1], X, "y") == {"rounds": 1} and timings.call_count == 4


def test_the_interpreter_checks_the_configs_and_times_none(timings):
    with tj.cuda.interpret():
        assert autotune(halve, [{"width": 8}, {"block": 2048}, {"grid": 2}, {}], X) == {"grid": 2}
        with pytest.raises(ValueError, match=r"with \{'block': 32\} differs .* \{\}: 32 of the 64"):
            autotune(halve, [{}, {"block": 32}], X)
        with pytest.raises(RuntimeError, match=r"(?s)no config works.*static.*the limit is 1024"):
            autotune(halve, [{"width": 8}, {"block": 2048}], X)
        with pytest.raises(
            Exception, match=rf"(?s){KernelError.__name__}.*the config was .*'grid'"
        ):
            autotune(halve, [{}, {"grid": 2, "source": SOURCE.replace("i < n", "i <= n")}], X)
    assert timings.call_count == 0


def test_a_tolerance_admits_a_small_difference():
    configs = [{"by": 1}, {"by": 1.001}]
    with pytest.raises(ValueError, match="widen rtol or atol"):
        autotune(lambda x, by: x * by, configs, X)
    assert autotune(lambda x, by: x * by, configs, X, rtol=0.01) in configs


def test_a_mistaken_call_is_refused():
    for configs in ([], {"block": [32, 64]}, [32, 64], None):
        with pytest.raises(TypeError, match="configs must be a list of dictionaries"):
            autotune(halve, configs, X)
    with pytest.raises(TypeError, match="unexpected keyword argument 'blocks'"):
        autotune(lambda x, block=1: x, [{}, {"blocks": 2}], X)
    with pytest.raises(TypeError, match="must return its results"):
        autotune(lambda x: None, [{}], X)
    with pytest.raises(TypeError, match="cannot be called under jit"):
        jax.jit(lambda x: autotune(halve, [{}], x))(X)
