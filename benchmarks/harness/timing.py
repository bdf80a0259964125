"""Timing, and the two ceilings of the device."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tenferro_jax as tj

LOOP_LENGTH = 16
# From jax 0.12, XLA can hoist the timed function out of its loop, in spite of a barrier.
LOOP_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}

_LOOPS = 5
_LENGTHS = [2**power for power in range(1, 20)]


@dataclass(frozen=True)
class Runner:
    repeat: Callable[[int], None]  # runs so many times, and waits
    sample: Callable[[np.ndarray], np.ndarray]  # the result at these flat positions


def gpu() -> Any:
    device = jax.devices()[0]
    return device if device.platform == "gpu" else sys.exit("the benchmark needs a CUDA device")


def pytorch_on_gpu() -> Any:
    """The module of that peer, or None if PyTorch is missing or has no GPU."""
    peer = import_module("benchmarks.peers.pytorch") if find_spec("torch") else None
    return peer if peer and peer.torch.cuda.is_available() else None


@jax.jit
def _take(result: jax.Array, positions: jax.Array) -> jax.Array:
    return result.reshape(-1)[positions]


def jax_runner(function: Callable[..., Any], *operands: Any) -> Runner:
    def repeat(times: int) -> None:
        for _ in range(times - 1):
            function(*operands)
        jax.block_until_ready(function(*operands))

    return Runner(repeat, lambda positions: np.asarray(_take(function(*operands), positions)))


def in_loops(function: Callable[..., Any], times: jax.Array, *operands: Any) -> Any:
    """Runs `function` `times * LOOP_LENGTH` times inside one program.

    The inner loop has a static length, so that XLA does not wait for each of its steps.
    """

    def step(count: jax.Array, _: Any) -> Any:
        return function(*jax.lax.optimization_barrier((count, operands))[1])

    def loop(_: jax.Array, results: Any) -> Any:
        return jax.lax.fori_loop(0, LOOP_LENGTH, step, results)

    results = jax.eval_shape(function, *operands)
    empty = jax.tree.map(lambda x: jax.lax.empty(x.shape, x.dtype), results)
    return jax.lax.fori_loop(0, times, loop, empty)


def looped_runner(loops: Callable[..., Any], *operands: Any) -> Runner:
    """For `in_loops`, compiled with `LOOP_OPTIONS`. A run is `LOOP_LENGTH` of the function's."""

    def repeat(times: int) -> None:
        jax.block_until_ready(loops(np.int32(times), *operands))

    return Runner(repeat, jax_runner(partial(loops, np.int32(1)), *operands).sample)


def in_loop_lengths(runner: Runner) -> Runner:
    """To be timed beside a `looped_runner`."""
    return Runner(lambda times: runner.repeat(times * LOOP_LENGTH), runner.sample)


def _seconds(runner: Runner, times: int) -> float:
    start = time.perf_counter()
    runner.repeat(times)
    return time.perf_counter() - start


def time_together(runners: Mapping[str, Runner], loop_seconds: float = 0.025) -> dict[str, float]:
    """Median seconds for a run. The loops take turns, so that all see the same drift."""

    def per_run(runner: Runner, times: int) -> float:
        runner.repeat(times)  # the clock settles to this contestant's own power draw
        # The difference leaves out the wait at the end, which is not the same for every framework.
        return (_seconds(runner, 2 + times) - _seconds(runner, 2)) / times

    lengths = {}
    for name, runner in runners.items():
        runner.repeat(3)
        lengths[name] = max(4, round(loop_seconds * 8 / _seconds(runner, 8)))
    rounds = [{x: per_run(runners[x], n) for x, n in lengths.items()} for _ in range(_LOOPS)]
    return {name: median(times[name] for times in rounds) for name in runners}


def time_beyond(runner: Runner, times: int) -> float:
    """Seconds for a run, without what it takes to start the first and to wait for the last."""
    return (_seconds(runner, 1 + times) - _seconds(runner, 1)) / times


def time_beyond_the_call(runners: Mapping[str, Runner], loop_seconds: float) -> dict[str, float]:
    """As `time_together`, for runners that repeat inside one call, which may take far longer."""

    def length(runner: Runner) -> int:
        return next(n for n in _LENGTHS if n * time_beyond(runner, n) > loop_seconds)

    lengths = {name: length(runner) for name, runner in runners.items()}
    rounds = [{x: time_beyond(runners[x], n) for x, n in lengths.items()} for _ in range(_LOOPS)]
    return {name: median(times[name] for times in rounds) for name in runners}


def time_once(runner: Runner) -> float:
    """For a contestant that has run before, and is too slow to be timed in loops."""
    return _seconds(runner, 1)


def time_singly(runners: Mapping[str, Runner]) -> dict[str, float]:
    """Median seconds of three single runs each, taking turns."""
    rounds = [{name: time_once(runner) for name, runner in runners.items()} for _ in range(3)]
    return {name: median(times[name] for times in rounds) for name in runners}


def random_array(shape: tuple[int, ...], dtype: str) -> jax.Array:
    """Random data, because a GPU draws less power, and so runs faster, on constants."""
    real = np.finfo(dtype).dtype
    count = np.prod(shape) * np.dtype(dtype).itemsize // real.itemsize
    return jax.device_put(
        (np.random.default_rng(0).random(count, real) - 0.5).view(dtype).reshape(shape)
    )


@cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written each second by a device-to-device copy of 1 GiB."""
    x = random_array((1 << 27,), "float64")
    return 2 * x.nbytes / time_together({"copy": jax_runner(jax.jit(jnp.copy), x)})["copy"]


@cache
def flop_rate(dtype: str) -> float:
    """Flops each second of cuBLAS on 4096 by 4096 matrices, at full precision."""
    side = 4096
    x = random_array((side, side), dtype)
    runner = jax_runner(jax.jit(lambda x: tj.matmul(x, x, precision="highest")), x)
    return (8 if "complex" in dtype else 2) * side**3 / time_together({"gemm": runner})["gemm"]
