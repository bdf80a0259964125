"""SVD, QR, eigh and split against their peers, with errors beside times."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
import numpy as np

from benchmarks import programs
from benchmarks.cases import ctmrg, factorings
from benchmarks.cases.decompositions import Spectra, draw_spectra, load_spectra
from benchmarks.cases.stored import WORKLOADS
from benchmarks.harness.bars import HEADER, Bar, Row
from benchmarks.harness.decompositions import PEERS, Bench, Decompositions, are_small, array_type
from benchmarks.harness.jobs import Job, compile_jobs
from benchmarks.harness.timing import gpu
from examples.contract_network import first_line

_CONVERGED = 1e-8  # the change of CTMRG's values in a step
_MOST_CTMRG_STEPS = 40
_DMRG_PARTS = {"dmrg1024": programs.LANCZOS_STEPS, "sweep/environment": 1}
# A title, the op, the bar, and which cases count.
_MEANS: list[tuple[str, str, float, Callable[[Spectra], bool]]] = [
    ("One SVD", "svd", 2.5, lambda x: x.group == "whole"),
    (
        "One eigh",
        "eigh",
        2,
        lambda x: x.group == "hermitian" and not x.batch and x.sizes[0] <= 1024,
    ),
    ("SVD of many", "svd", 10, lambda x: x.group == "many"),
]

_LEGEND = """\
Milliseconds of single calls from Python. Errors are in the values, in orthogonality and in
reconstruction, over the largest value. Beside a split, the peers' times are for a whole SVD.
A queued row times many calls with one wait at the end.
Compile seconds are with no kernel cached, in one of {workers} processes that compile side by side.
"""


@dataclass
class DmrgStep:
    """The step of benchmarks.programs. Its contractions are accelerated on both sides."""

    pair: Decompositions
    bench: Bench
    shrink: int

    def part(self, name: str) -> Job:
        program = programs.EVERYTHING[name]
        shapes = [[max(n // self.shrink, min(n, 5)) for n in shape] for shape in program.shapes]
        types = tuple(array_type(shape, program.dtype) for shape in shapes)
        return Job(factorings.accelerated_part, (name,), (types,))

    def splits(self) -> tuple[Job, Job]:
        operands = (self.pair.types,)
        return Job(factorings.accelerated_svd, (), operands), Job(
            factorings.by_jax, ("svd",), operands
        )

    def jobs(self) -> Iterator[Job]:
        yield from (*map(self.part, _DMRG_PARTS), *self.splits())
        yield from (self.pair.builder(), self.pair.checker("svd", None))

    def measurements(self) -> Iterator[Iterator[Row]]:
        yield self.row()

    def row(self) -> Iterator[Row]:
        rng, contractions = np.random.default_rng(0), 0.0
        for name, count in _DMRG_PARTS.items():
            job = self.part(name)
            arrays = tuple(rng.random(x.shape).astype(x.dtype) for x in job.operands[0])
            contractions += count * self.bench.time(job, jax.device_put(arrays))[0]
        # The first is as benchmarks.programs fills it. The second is nearer to a real DMRG's.
        noise = replace(programs.EVERYTHING["sweep/pair_svd"], shapes=self.pair.case.shapes)
        yield self.with_split("random pair", noise.operands()[0], contractions)
        yield self.with_split("graded pair", self.pair.matrices[0].general, contractions)

    def with_split(self, name: str, pair: jax.Array, contractions: float) -> Row:
        (ours, found), (theirs, peer) = (self.bench.time(job, (pair,)) for job in self.splits())
        values = peer[0][1]  # JAX's serve as the reference

        def errors(factors: Any) -> Any:
            ((u, s, vh),), top = factors, values[0]
            return self.pair.errors("svd", [pair / top], [values / top], [(u, s / top, vh)])

        op = f"{name}; contractions {1e3 * contractions:.1f}"
        peers, own = {"with JAX's svd": contractions + theirs}, errors(found)
        row = Row("dmrg_step", op, contractions + ours, peers, own, are_small(own), errors(peer))
        row.bars = [Bar("x JAX", row.speed_up, 4), self.bench.compile_bar(self.splits()[0])]
        return row


@dataclass
class CtmrgStep:
    """Timed where real steps, from an open boundary, have converged."""

    peps_bond: int
    bond: int
    bench: Bench

    def jobs(self) -> Iterator[Job]:
        start = ctmrg.double_layer(self.peps_bond), ctmrg.open_boundary(self.peps_bond, self.bond)
        types = jax.tree.map(lambda x: array_type(x.shape), start)
        return (Job(ctmrg.step, (truncate,), types) for truncate in (ctmrg.by_split, ctmrg.by_eigh))

    def measurements(self) -> Iterator[Iterator[Row]]:
        yield self.row()

    def row(self) -> Iterator[Row]:
        by_split, by_eigh = self.jobs()
        site = jax.device_put(ctmrg.double_layer(self.peps_bond))
        state, change, steps = ctmrg.open_boundary(self.peps_bond, self.bond), np.inf, 0
        while change > _CONVERGED and steps < _MOST_CTMRG_STEPS:
            old, state = state, self.bench.bound(by_split, site, state)()
            change, steps = _distance(old, state), steps + 1
        (ours, new), (theirs, expected) = (
            self.bench.time(x, site, state) for x in (by_split, by_eigh)
        )
        projector = np.asarray(new.projector).reshape(-1, self.bond)
        found = [
            _distance(new, expected),
            abs(projector.T @ projector - np.eye(self.bond)).max(),
            0,
        ]
        last = abs(np.asarray(new.corner)[-1])
        op = f"split after {steps} steps; change {change:.0e}, least value {last:.0e}"
        peers = {"with jnp.linalg.eigh": theirs}
        row = Row("ctmrg_step", op, ours, peers, found[:2], are_small(found))
        row.bars = [Bar("x eigh", row.speed_up, 5), self.bench.compile_bar(by_split)]
        yield row


def _distance(first: ctmrg.Environment, second: ctmrg.Environment) -> float:
    return abs(abs(np.asarray(first.corner)) - abs(np.asarray(second.corner))).max()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.linalg", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="of names or groups, such as many or '*_step'")
    add("--seed", type=int, help="also draws fresh sizes; their names start with drawn_")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    add("--workloads", type=Path, default=WORKLOADS, help="holds decompositions.json")
    add("--workers", type=int, default=0, help="compiling processes (default: 3 for 4 cores)")
    add("--limit", type=float, default=300, metavar="SECONDS", help="to compile everything")
    add("--shrink", type=int, default=1, metavar="FACTOR", help="divides sizes; needs no GPU")
    options = parser.parse_args()
    if options.shrink < 1 or options.workers < 0:
        parser.error("--shrink must be at least 1, and --workers must not be negative")
    if not (options.workloads / "decompositions.json").is_file():
        parser.error(f"{options.workloads} holds no decompositions.json")
    return options


def _chosen(options: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    def is_wanted(*names: str) -> bool:
        return any(fnmatch(name, pattern) for name in names for pattern in options.patterns)

    shrink, stored = options.shrink, load_spectra(options.workloads)
    drawn = [] if options.seed is None else list(draw_spectra(options.seed))
    side, _ = programs.EVERYTHING["sweep/pair_svd"].shapes[0]
    pair = Decompositions(Spectra("pair", "whole", "complex128", [side]).shrunk(shrink), bench)
    steps = {
        "dmrg_step": DmrgStep(pair, bench, shrink),
        "ctmrg_step": CtmrgStep(6 if shrink == 1 else 2, max(4, 128 // shrink), bench),
    }

    def of(cases: Sequence[Spectra]) -> dict[str, Any]:
        wanted = (x for x in cases if is_wanted(x.name, x.group))
        return {x.name: Decompositions(x.shrunk(shrink), bench) for x in wanted}

    if chosen := of(stored) | {x: steps[x] for x in steps if is_wanted(x)} | of(drawn):
        return chosen
    sys.exit(f"no case matches; there are {', '.join([*(x.name for x in stored + drawn), *steps])}")


def _summary(rows: Sequence[Row], cases: Mapping[str, Spectra]) -> Iterator[str]:
    bars = [(f"{row.case}, {row.op}", bar) for row in rows for bar in row.bars]
    for (title, op, bound, counts), is_drawn in product(_MEANS, (False, True)):
        names = {
            x for x, case in cases.items() if counts(case) and x.startswith("drawn_") == is_drawn
        }
        if gains := [x.speed_up for x in rows if x.case in names and x.op == op and x.peers]:
            where = f"{title}, {len(gains)} {'drawn' if is_drawn else 'stored'} cases"
            bars.append((where, Bar("geometric mean x best peer", geometric_mean(gains), bound)))
            yield f"{where}: {bars[-1][1]}."
    yield f"{sum(bar.is_met for _, bar in bars)} of {len(bars)} bars are met."
    yield from (f"- {where}: {bar}" for where, bar in bars if not bar.is_met)


def main() -> None:
    start, options = time.monotonic(), _parse_arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the children need memory too
    bench = Bench(list(options.peers))
    cases = _chosen(options, bench)
    spectra = {x: c.case for x, c in cases.items() if isinstance(c, Decompositions)}
    device = gpu() if options.shrink == 1 else jax.devices()[0]
    workers = options.workers or max(1, len(os.sched_getaffinity(0)) * 3 // 4)
    print(
        f"{device.device_kind}; jax {jax.__version__}.", _LEGEND.format(workers=workers), sep="\n"
    )

    jobs = [job for case in cases.values() for job in case.jobs()]
    bench.compiled = compile_jobs(jobs, workers, options.limit, bench.warm_up)
    print(f"{len(bench.compiled)} programs compiled by {time.monotonic() - start:.0f} s.\n")
    print(HEADER, flush=True)
    rows, failed = [], False
    for name in list(cases):
        for measurement in cases.pop(name).measurements():  # which frees the last one's matrices
            try:
                for row in measurement:
                    rows.append(row)
                    print(row, flush=True)
            except Exception as error:
                failed = True
                print(f"| {name} | FAILS: {first_line(error):.300} |", flush=True)
    print("", *_summary(rows, spectra), f"It took {time.monotonic() - start:.0f} s.", sep="\n")
    if failed or not all(row.is_accurate for row in rows):
        sys.exit("some cases FAIL or are WRONG")


if __name__ == "__main__":
    main()
