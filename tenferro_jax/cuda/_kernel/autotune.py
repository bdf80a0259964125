"""Choosing among a function's configurations by timing them."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax

from tenferro_jax._ops.core.eager import is_under_transform
from tenferro_jax._ops.core.pytrees import Skeleton, split_arrays
from tenferro_jax._runtime.compiler import disk_cache
from tenferro_jax.cuda._kernel.agreement import Tolerance
from tenferro_jax.cuda._kernel.interpreter.mode import is_interpreting
from tenferro_jax.cuda._kernel.interpreter.run import is_kernel_error

Config = TypeVar("Config", bound=Mapping[str, Any])

# From NVRTC, a launch's limits and XLA. A TypeError is a mistake in the call, whatever the config.
_REFUSALS = ValueError, RuntimeError
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 5, 0.005, 50


def autotune(
    fn: Callable[..., Any],
    configs: Iterable[Config],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
) -> Config:
    """The config with which `fn(*args, **config)` is fastest under `jax.jit`.

    A config that does not compile or launch is skipped. One whose result differs from the first's,
    beyond `rtol` and `atol`, raises a ValueError. The winner is remembered on disk for these
    programs and this kind of device. Under `interpret` nothing is timed: the first that runs wins.
    """
    tolerance, configs = Tolerance(rtol, atol), _checked(fn, configs)
    arrays, arguments = split_arrays(args)
    arrays = jax.device_put(arrays)
    refusals: dict[int, Exception] = {}

    def each(step: Callable[[Any], Any], values: Mapping[int, Any]) -> dict[int, Any]:
        done = {}
        for i, value in values.items():
            try:
                done[i] = step(value)
            except _REFUSALS as error:
                if is_kernel_error(error):
                    error.add_note(f"autotune: the config was {configs[i]!r}")
                    raise
                refusals[i] = error
        if not done:
            reasons = "".join(f"\n{configs[i]!r}: {refusals[i]}" for i in sorted(refusals))
            raise RuntimeError(f"autotune: no config works.{reasons}") from refusals[0]
        return done

    lowered = each(partial(_lower, fn, arguments, arrays), dict(enumerate(configs)))
    key = _key(lowered, arrays, tolerance)
    if (winner := disk_cache().get(key)) is not None:
        return configs[int(winner)]

    programs = each(lambda x: _tried(x.compile(), arrays), lowered)
    first, *others = programs
    expected = jax.device_get(programs[first](*arrays))
    for i in others:
        if fault := tolerance.fault(programs[i](*arrays), expected):
            raise ValueError(
                f"autotune: the result with {configs[i]!r} differs from that with "
                f"{configs[first]!r}: {fault}. Mend the kernel, drop the config that is wrong, or "
                "widen rtol or atol."
            )
    if is_interpreting():
        return configs[first]
    fastest = _fastest(programs, arrays)
    # With more memory free, a config that failed to run might have won.
    if not any("RESOURCE_EXHAUSTED" in str(error) for error in refusals.values()):
        disk_cache().put(key, str(fastest).encode())
    return configs[fastest]


def _checked(fn: Any, configs: Any) -> list[Any]:
    if not callable(fn):
        raise TypeError(f"autotune: fn must be a function, got {type(fn).__name__}")
    if is_under_transform():
        raise TypeError(
            "autotune runs programs, so it cannot be called under jit or another transform. Call "
            "it beforehand, on arrays of the same shapes."
        )
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise TypeError(
            "autotune: configs must be a list of dictionaries of fn's keywords, such as "
            f"[{{'block': 128}}, {{'block': 256}}], got {configs!r}"
        )
    return listed


def _lower(
    fn: Callable[..., Any], arguments: Skeleton, arrays: Sequence[Any], config: Mapping[str, Any]
) -> jax.stages.Lowered:
    def tuned(*arrays: Any) -> list[Any]:
        if results := jax.tree.leaves(fn(*arguments.filled(arrays), **config)):
            return results
        raise TypeError("autotune: fn must return its results, or XLA drops its work")

    return jax.jit(tuned).lower(*arrays)


def _key(lowered: Mapping[int, Any], arrays: Sequence[jax.Array], tolerance: Tolerance) -> str:
    """A program's text holds its shapes, its launches and its kernels' cubins."""
    devices = {device for x in arrays for device in x.devices()} or jax.local_devices()[:1]
    programs = [(i, hashlib.sha256(x.as_text().encode()).hexdigest()) for i, x in lowered.items()]
    described = "autotune", sorted(x.device_kind for x in devices), programs, repr(tolerance)
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _tried(program: Callable[..., Any], arrays: Sequence[jax.Array]) -> Callable[..., Any]:
    jax.block_until_ready(program(*arrays))
    return program


def _fastest(programs: Mapping[int, Callable[..., Any]], arrays: Sequence[jax.Array]) -> int:
    """The programs take turns, so that a clock that is still rising favours none."""

    def seconds(i: int, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            programs[i](*arrays)
        jax.block_until_ready(programs[i](*arrays))
        return (time.perf_counter() - start) / calls

    calls = {i: min(int(_ROUND_SECONDS / seconds(i, 1)) + 1, _MOST_CALLS) for i in programs}
    times = [(seconds(i, calls[i]), i) for _ in range(_ROUNDS) for i in programs]
    return min(times)[1]
