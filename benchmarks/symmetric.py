"""Times symmetric DMRG beside TeNPy, and what new block structures cost the host."""

import argparse
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import tenferro_jax as tj
from benchmarks.cases import symmetric as cases
from benchmarks.cases.chains import Centre, Model, finish, heisenberg, hubbard
from benchmarks.harness.bars import Bar
from benchmarks.peers import tenpy
from examples import symmetric_dmrg as dmrg
from tenferro_jax import sparse
from tenferro_jax._plan.cache import planned
from tenferro_jax.sparse import BlockTensor
from tenferro_jax.sparse._allowed import whole_structure
from tenferro_jax.sparse._charges import structure_of_sum
from tenferro_jax.sparse._plan.splitting import bond_matrices
from tenferro_jax.sparse._run import _prepared

THREAD_COUNTS = 1, 4, 16
SIZED_PLANNERS = _prepared, bond_matrices, structure_of_sum, whole_structure

at_most = partial(Bar, is_floor=False)
Lines = Iterator[str | Bar]


class Sweep(NamedTuple):
    """At its end. The seconds and the compiles are totals."""

    energy: float
    seconds: float
    kernels: int
    host_bytes: int
    device_bytes: int


def _our_sweeps(sites: int, bond: int, count: int) -> list[Sweep]:
    sweeps, start = [], time.perf_counter()
    for done, (energy, _) in enumerate(dmrg.updates(sites, bond, count), 1):
        if done % (2 * (sites - 2)) == 0:
            seconds, info = time.perf_counter() - start, tj.cuda.cache_info()
            host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
            device = (jax.devices()[0].memory_stats() or {}).get(
                "bytes_in_use", 0
            ) + info.pooled_bytes
            sweeps.append(Sweep(energy, seconds, info.compiles, host, device))
    return sweeps


def _tenpy_updates(centre: Centre) -> tuple[list[float], float, int]:
    """The energies, and an update's seconds at the best number of threads, and that number."""
    found = []
    for threads in sorted({min(n, len(os.sched_getaffinity(0))) for n in THREAD_COUNTS}):
        with threadpool_limits(threads):
            runs = [tenpy.central_updates(centre) for _ in range(1 if centre.bond > 256 else 3)]
            found.append((runs[0][0], min(seconds for _, seconds in runs), threads))
    return min(found, key=lambda each: each[1])


def _tenpy_sweeps(sites: int, bond: int, count: int) -> tuple[float, float, int]:
    """The energy, the seconds and the threads."""
    jax.config.update("jax_platforms", "cpu")
    *_, threads = _tenpy_updates(Centre(heisenberg(min(sites, 24)), bond))
    with threadpool_limits(threads):
        start = time.perf_counter()
        return tenpy.heisenberg_dmrg(sites, bond, count), time.perf_counter() - start, threads


def _cold(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The time that a new process takes for it after its imports, and the result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_with_empty_caches, function, *arguments).result()


def _with_empty_caches(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_x64", True)
    with tempfile.TemporaryDirectory() as os.environ["TENFERRO_CACHE_DIR"]:
        start = time.perf_counter()
        result = function(*arguments)
        return time.perf_counter() - start, result


def sweeps(sites: int = 100, bond: int = 256, timed: int = 10, count: int = 20) -> Lines:
    _, ours = _cold(_our_sweeps, sites, bond, count)
    _, seconds, kernels, host, device = np.array(ours).T
    yield f"{timed} sweeps, {sites} sites, bond {bond}: {seconds[timed - 1]:.1f} s"
    yield f"seconds for each sweep: {np.diff(seconds, prepend=0).round(2).tolist()}"
    yield f"MiB after each: host {(host // 2**20).tolist()}, device {(device // 2**20).tolist()}"
    _, (expected, theirs, threads) = _cold(_tenpy_sweeps, sites, bond, timed)
    yield f"TeNPy: {theirs:.1f} s on {threads} threads"
    yield Bar("times as fast as TeNPy", theirs / seconds[timed - 1], 4)
    yield at_most("difference of the energies", abs(ours[timed - 1].energy - expected), 1e-9)
    yield at_most("kernels compiled after the first sweep", kernels[-1] - kernels[0], 0)
    for name, sizes in ("host", host), ("device", device):
        yield at_most(
            f"growth of the {name}'s memory, sweeps {timed} to {count}",
            sizes[-1] / sizes[timed - 1],
            1.02,
        )


def settled(program: str, sites: int = 50, bond: int = 256, count: int = 6) -> Lines:
    """Of any program with the `updates` of examples/symmetric_dmrg.py, such as an earlier one."""
    times, bonds = [time.perf_counter()], []
    for _, size in runpy.run_path(program)["updates"](sites, bond, count):
        times.append(time.perf_counter())
        bonds.append(size)
    last = slice(-2 * (sites - 2), None)
    seconds = np.diff(times)[last][np.array(bonds[last]) == bond]
    yield f"{program}: a settled update at bond {bond} takes {1e3 * np.median(seconds):.2f} ms"


def in_ms(parts: dict[str, float]) -> str:
    each = ", ".join(f"{name} {1e3 * seconds:.2f}" for name, seconds in parts.items())
    return f"{1e3 * sum(parts.values()):.1f} ms ({each})"


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {part: median(run[part] for run in runs) for part in runs[0]}


class Updates(NamedTuple):
    """The seconds of an update's parts."""

    known: dict[str, float]
    new_sizes: dict[str, float]  # in known sectors
    new_state: dict[str, float]  # of which the truncation keeps other sectors too
    no_plans: dict[str, float]
    tenpy: float


def _updates(model: Model, bond: int, seeds: int = 4) -> Generator[str | Bar, None, Updates]:
    centre = Centre(model, bond)
    energies, _ = centre.run()
    known, new_sizes, new_state, no_plans = [], [], [], []
    for seed in range(1, seeds):
        other = Centre(model, bond, seed=seed)
        new_state.append(other.run()[1])
        known += [other.run()[1] for _ in range(5)]
        planned.forget(*SIZED_PLANNERS)
        new_sizes.append(other.run()[1])
    for _ in range(3):
        planned.clear()
        no_plans.append(centre.run()[1])
    expected, theirs, threads = _tenpy_updates(centre)
    found = Updates._make([*map(medians, (known, new_sizes, new_state, no_plans)), theirs])
    yield f"lattice {model.lattice}, bond {bond}: TeNPy {1e3 * theirs:.1f} ms on {threads} threads"
    yield from (f"  {name}: {in_ms(x)}" for name, x in zip(found._fields, found[:-1], strict=False))
    yield at_most("difference of the energies", np.abs(np.subtract(energies, expected)).max(), 1e-9)
    return found


def cylinder() -> Lines:
    model = hubbard(4, 4)
    small = yield from _updates(model, 256)
    yield at_most("ms for six Lanczos steps", 1e3 * small.known["Lanczos"], 1.5)
    large = yield from _updates(model, 1024)
    added = sum(large.new_sizes.values()) - sum(large.known.values())
    yield at_most("ms that new sizes add", 1e3 * added, 10)


def large(bonds: tuple[int, ...] = (3000, 12_000)) -> Lines:
    model = hubbard(4, 4)
    Centre(model, 64).run()
    before = tj.cuda.cache_info().compiles
    for bond in bonds:
        centre = Centre(model, bond, updates=1)
        yield f"bond {centre.state[centre.updated[0]].shape[2]}: {in_ms(centre.run()[1])}"
    yield at_most("kernels compiled since bond 64", tj.cuda.cache_info().compiles - before, 0)


def cpu() -> Lines:
    for bond in 32, 256:
        found = yield from _updates(hubbard(16, 1), bond)
        yield at_most(
            "time over TeNPy's, with no plan kept", sum(found.no_plans.values()) / found.tenpy, 2
        )


def dispatch() -> Lines:
    def microseconds(function: Callable[..., Any], *arguments: Any) -> float:
        finish()
        start = time.perf_counter()
        function(*arguments)
        return 1e6 * (time.perf_counter() - start)

    rng = np.random.default_rng(0)
    pairs = [cases.new_pair(rng) for _ in range(30)]
    a, b = pairs.pop()
    yield f"a product of {len(sparse.tensordot(a, b, 1).structure.keys)} blocks"
    new = median(microseconds(sparse.tensordot, *pair, 1) for pair in pairs)
    yield f"new sizes: {new:.0f} microseconds"
    from_jax = jax.tree.map(jax.numpy.array, (a, b))
    calls: list[tuple[Any, ...]] = [
        ("a repeated product", 30, sparse.tensordot, a, b, 1),
        ("the same of JAX's arrays", 30, sparse.tensordot, *from_jax, 1),
        ("a sum", 30, BlockTensor.__add__, b, b),
        ("a product with three copies", None, sparse.einsum, "axb,bstc->sacxt", a, b),
        ("scaling by a number", None, BlockTensor.__mul__, b, 2.0),
        ("a norm, as a JAX array", None, BlockTensor.norm, b),
    ]
    for what, bound, *call in calls:
        taken = median(microseconds(*call) for _ in range(200))
        yield (
            at_most(f"microseconds for {what}", taken, bound)
            if bound
            else f"{what}: {taken:.0f} microseconds"
        )


def _lowered_corner() -> tuple[int, int]:
    """The result's blocks, and the length of the module's text."""
    structures = cases.corner_structures()

    def enlarged(*buffers: jax.Array) -> BlockTensor:
        return sparse.einsum(cases.CORNER, *map(BlockTensor, buffers, structures))

    types = [jax.ShapeDtypeStruct((x.size,), float) for x in structures]
    module = jax.jit(enlarged).trace(*types).lower(lowering_platforms=("cuda",))
    return len(module.out_info.structure.indices), len(module.as_text())


def corner() -> Lines:
    seconds, (blocks, characters) = _cold(_lowered_corner)
    yield f"an enlarged corner of {blocks:,} blocks"
    yield at_most("seconds to trace and lower, NVRTC included", seconds, 2)
    yield at_most("MB of module text", characters / 1e6, 10)


PARTS: dict[str, Callable[..., Lines]] = {
    x.__name__: x for x in (sweeps, settled, cylinder, large, dispatch, cpu, corner)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.symmetric", description=__doc__)
    parser.add_argument("part", choices=PARTS, help="all but the last two need a GPU")
    parser.add_argument("--program", default=dmrg.__file__, help="for 'settled'")
    options = parser.parse_args()
    part = options.part
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # for the child processes
    if part == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif part != "corner" and jax.default_backend() != "gpu":
        sys.exit(f"'{part}' needs a CUDA device; without one, run 'cpu' or 'corner'")
    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0].device_kind
    print(f"{device}, {len(os.sched_getaffinity(0))} cores; jax {jax.__version__}")
    for line in PARTS[part](*[options.program] * (part == "settled")):
        print(line, flush=True)


if __name__ == "__main__":
    main()
