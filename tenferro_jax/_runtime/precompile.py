"""Compiling kernels side by side, ahead of the calls that then find them in the cache."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import chain, islice

from tenferro_jax._codegen import Launch, is_generated, launch_of
from tenferro_jax._plan.steps import Plan, StepKernel
from tenferro_jax._plan.target import Target
from tenferro_jax._runtime.compiler import cubin_for

_MOST_THREADS = 16  # each compilation takes some 100 MB


def precompile(plan: Plan, target: Target) -> None:
    precompile_all([plan], target)


def precompile_all(plans: Iterable[Plan], target: Target) -> None:
    """NVRTC releases the interpreter's lock, so later plans are made while earlier ones compile.

    A failure is left for the call, which names its op.
    """
    kernels = (x.kernel for plan in plans for x in plan.steps if is_generated(x.kernel))
    first = list(islice(kernels, 2))
    if len(first) < 2:
        return
    pool = ThreadPoolExecutor(min(_MOST_THREADS, _usable_cores()))
    try:
        sources = _distinct_sources(chain(first, kernels))
        wait([pool.submit(cubin_for, source, target.arch, options) for source, options in sources])
    finally:
        pool.shutdown(cancel_futures=True)  # so that an interrupt need not wait for them all


def compile_in_background(launches: Iterable[Launch], arch: str) -> None:
    """It returns at once. Whoever needs one of the kernels waits for it, and sees any failure."""
    pool = ThreadPoolExecutor(min(_MOST_THREADS, _usable_cores()))
    for source, options in dict.fromkeys((x.source, x.options) for x in launches):
        pool.submit(cubin_for, source, arch, options)
    pool.shutdown(wait=False)


def _distinct_sources(kernels: Iterable[StepKernel]) -> Iterator[tuple[str, tuple[str, ...]]]:
    seen = set()
    for kernel in kernels:
        with suppress(Exception):
            launch = launch_of(kernel)
            if (source := (launch.source, launch.options)) not in seen:
                seen.add(source)
                yield source


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
