"""Drawn pairs of everyday size against XLA, by the device's time."""

import argparse
import os
import sys
from statistics import geometric_mean
from string import ascii_letters

import jax
import numpy as np

from benchmarks.cases import repeated
from benchmarks.cases.drawn import small_pairs
from benchmarks.harness import timing
from benchmarks.harness.bars import Bar
from benchmarks.harness.compiling import Compiled
from benchmarks.harness.jobs import Job, compile_jobs, start_process
from examples.contract_network import Network

_CONTESTANTS = "ours", "XLA"
_TOLERANCES = {32: 1e-4, 64: 1e-12}  # of the largest entry, by the bits of a real number


def spec_of(network: Network) -> str:
    terms = ("".join(ascii_letters[x] for x in term) for term in (*network.inputs, network.output))
    return "{},{}->{}".format(*terms)


def job_for(who: str, network: Network, mode: str) -> Job:
    terms = [*network.inputs, network.output][: 2 + (mode == "gradient")]
    batch = (repeated.MAPPED,) * (mode == "vmap")
    types = tuple(jax.ShapeDtypeStruct((*batch, *network.shape(x)), network.dtype) for x in terms)
    return Job(repeated.repeated, (who, spec_of(network), mode), types, is_looped=True)


def measure(
    jobs: dict[str, Job], compiled: dict[Job, Compiled | str]
) -> tuple[dict[str, float], bool]:
    """The seconds of one run for each contestant, and whether they agree."""
    operands = [timing.random_array(x.shape, x.dtype.name) for x in jobs["ours"].operands]
    functions = {}
    for who, job in jobs.items():
        if isinstance(outcome := compiled[job], str):
            sys.exit(f"{job.settings}: {outcome}")
        functions[who] = outcome.load()
    ours, theirs = (
        jax.device_get(jax.tree.leaves(functions[x](*operands)[-1])) for x in _CONTESTANTS
    )
    agrees = all(
        abs(x - y).max() <= _TOLERANCES[np.finfo(x.dtype).bits] * abs(y).max()
        for x, y in zip(ours, theirs, strict=True)
    )
    seconds = {}
    for who, function in functions.items():
        runner = timing.jax_runner(function, *operands)
        each = min(timing.time_beyond(runner, 2) for _ in range(2))
        seconds[who] = each / (repeated.GRAPHS * repeated.IN_A_GRAPH)
    return seconds, agrees


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.small", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", default=[1])
    add("--count", type=int, default=40, help="of pairs for each seed (default: 40)")
    add("--modes", nargs="+", choices=repeated.MODES, default=repeated.MODES)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the children need memory too
    print(f"{timing.gpu().device_kind}; jax {jax.__version__}. Times are in microseconds.")

    groups = {
        (seed, mode): [
            {who: job_for(who, case.network, mode) for who in _CONTESTANTS}
            for case in small_pairs(seed, options.count)
        ]
        for seed in options.seeds
        for mode in options.modes
    }
    every = [job for group in groups.values() for jobs in group for job in jobs.values()]
    compiled = compile_jobs(every, len(os.sched_getaffinity(0)), 600, start_process)
    are_right = True
    for (seed, mode), group in groups.items():
        print(
            f"\n| Seed {seed}, {mode} | Operands | Ours | XLA | Speed-up |\n|---|---|--:|--:|--:|"
        )
        gains = []
        for jobs in group:
            seconds, agrees = measure(jobs, compiled)
            (lhs, rhs, *_), spec = jobs["ours"].operands, jobs["ours"].settings[1]
            gains.append(seconds["XLA"] / seconds["ours"])
            are_right &= agrees
            times = " | ".join(f"{1e6 * seconds[who]:.1f}" for who in _CONTESTANTS)
            verdict = f"{gains[-1]:.2f}{' WRONG' * (not agrees)}"
            print(
                f"| {spec} | {lhs.dtype} {lhs.shape}, {rhs.shape} | {times} | {verdict} |",
                flush=True,
            )
        print(Bar("geometric mean", geometric_mean(gains), 1.6), Bar("least", min(gains), 0.8))
    if not are_right:
        sys.exit("wrong results")


if __name__ == "__main__":
    main()
