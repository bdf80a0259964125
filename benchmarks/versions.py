"""Times this tenferro-jax against another, such as the last release, taking turns on one GPU."""

import argparse
import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import prod
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tenferro_jax as tj
from benchmarks.cases.stored import WORKLOADS, Case, load_cases
from benchmarks.harness import timing
from benchmarks.harness.report import markdown
from examples.contract_network import Network, random_circuit

_TURNS = 3

_state: dict[str, Any] = {}  # of a child process


def _start() -> str:
    jax.config.update("jax_enable_x64", True)
    return f"{Path(tj.__file__).parent} on {timing.gpu().device_kind}"


def _large_tensor(shape: tuple[int, ...], dtype: str) -> jax.Array:
    """A stretch of random values, repeated on the device. The host would take longer to fill it."""
    values = np.random.default_rng(0).standard_normal(2 * 10007).view(complex)
    stretch = (values if "complex" in dtype else values.real).astype(dtype)
    return jax.jit(lambda x: x[jnp.arange(prod(shape)) % x.size].reshape(shape))(stretch)


def _load(network: Network, on_device: bool) -> None:
    _state.clear()
    if len(network.inputs) > 2:
        operands = jax.device_put(network.random_tensors(np.random.default_rng(0)))
    else:
        operands = [_large_tensor(network.shape(x), network.dtype) for x in network.inputs]
    function = jax.jit(lambda xs: network.contract(tj.einsum, xs, precision="highest"))
    if on_device:
        loops = jax.jit(partial(timing.in_loops, function)).lower(np.int32(1), operands)
        _state["runner"] = timing.looped_runner(loops.compile(timing.LOOP_OPTIONS), operands)
    else:
        _state["runner"] = timing.jax_runner(function.lower(operands).compile(), operands)
    _state["runner"].repeat(1)


def _time(on_device: bool) -> float:
    if on_device:
        return timing.time_beyond_the_call(_state, 0.012)["runner"] / timing.LOOP_LENGTH
    return timing.time_together(_state, loop_seconds=0.012)["runner"]


def _child(first_on_path: list[str]) -> ProcessPoolExecutor:
    """A spawned process takes over `sys.path` as it is when the first job starts it."""
    child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    sys.path[:0] = first_on_path
    child.submit(int)
    del sys.path[: len(first_on_path)]
    return child


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.versions", description=__doc__)
    add = parser.add_argument
    add("other", type=Path, help="made by pip install --no-deps --target OTHER")
    add("patterns", nargs="*", default=["*"], help="cases to run (default: all)")
    add("--workloads", type=Path, default=WORKLOADS, metavar="FOLDER")
    add("--on-device", action="store_true", help="leave out the call from Python")
    add("--processes", type=int, default=1, metavar="N", help="for each version (default: 1)")
    arguments = parser.parse_intermixed_args()
    if arguments.processes < 1:
        parser.error("--processes must be 1 or more")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    demo = Case("demo", "circuit", random_circuit(14, 8, np.random.default_rng(0))[0])
    cases = [x for x in (demo, *load_cases(arguments.workloads)) if x.matches(arguments.patterns)]

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    children = list(map(_child, [[], [str(arguments.other.resolve())]] * arguments.processes))
    this, other, *_ = (job.result() for job in [child.submit(_start) for child in children])
    if this == other:
        sys.exit(
            f"both are {this}. Install this one without --editable, and check {arguments.other}"
        )
    print(f"This: {this}\nOther: {other}")

    columns, rows = ("Case", "This, ms", "Other, ms", "Ratio"), []
    ratios, on_device = defaultdict(list), arguments.on_device
    for case in cases:
        for job in [child.submit(_load, case.network, on_device) for child in children]:
            job.result()
        turns = [
            [child.submit(_time, on_device).result() for child in children] for _ in range(_TURNS)
        ]
        seconds = list(map(median, zip(*turns, strict=True)))
        ours, theirs = geometric_mean(seconds[::2]), geometric_mean(seconds[1::2])
        ratios[case.kind].append(ours / theirs)
        cells = str(case), f"{1e3 * ours:.4f}", f"{1e3 * theirs:.4f}", f"{ours / theirs:.3f}"
        rows.append(dict(zip(columns, cells, strict=True)))
        print(*cells, file=sys.stderr, flush=True)
    print(*markdown(rows), sep="\n")
    for kind, each in ratios.items():
        print(f"{kind}: geometric mean {geometric_mean(each):.3f}, worst {max(each):.3f}")


if __name__ == "__main__":
    main()
