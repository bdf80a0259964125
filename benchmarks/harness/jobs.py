"""Compiles any functions side by side in child processes, since tracing holds Python's lock."""

import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

import tenferro_jax as tj
from benchmarks.harness.compiling import Compiled
from benchmarks.harness.timing import LOOP_OPTIONS
from examples.contract_network import first_line


@dataclass(frozen=True)
class Job:
    """`function(*settings, *operands)`. Equal jobs are compiled once."""

    function: Callable[..., Any]
    settings: tuple[Any, ...]
    operands: tuple[Any, ...]  # types, in tuples
    is_timed: bool = True  # if not, XLA need not tune it
    is_looped: bool = False  # then XLA must leave the work in its loop


def start_process() -> None:
    """Pays what a process pays once, such as loading XLA, NVRTC and our handlers."""
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.jit(tj.matmul).lower(*[np.ones((2, 2), np.int32)] * 2).compile()


def _compile(job: Job, cache: str) -> Compiled:
    os.environ["TENFERRO_CACHE_DIR"] = cache
    tj.cuda.clear_cache()
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    lowered = jax.jit(partial(job.function, *job.settings)).lower(*job.operands)
    options: dict[str, Any] = {} if job.is_timed else {"xla_gpu_autotune_level": 0}
    compiled = lowered.compile(options | (LOOP_OPTIONS if job.is_looped else {}))
    seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    return Compiled(serialize_executable.serialize(compiled), memory.temp_size_in_bytes, seconds)


def compile_jobs(
    jobs: Iterable[Job], workers: int, limit: float, meanwhile: Callable[[], None]
) -> dict[Job, Compiled | str]:
    """Each with no kernel cached. A string says why there is no executable."""
    # Those with the most arrays take longest, so they start first.
    ordered = sorted(
        dict.fromkeys(jobs), key=lambda job: (not job.is_timed, -len(jax.tree.leaves(job.operands)))
    )
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + limit
    outcomes: dict[Job, Compiled | str] = {}
    with tempfile.TemporaryDirectory() as cache, context.Pool(workers, start_process) as pool:
        pending = [
            pool.apply_async(_compile, (job, f"{cache}/{i}")) for i, job in enumerate(ordered)
        ]
        meanwhile()
        for job, result in zip(ordered, pending, strict=True):
            try:
                outcomes[job] = result.get(max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                outcomes[job] = f"no compile in {limit:g} s"
            except Exception as error:
                outcomes[job] = f"no compile: {first_line(error):.200}"
    return outcomes
