"""Times fermionic tensors: beside the same work without signs, beside TeNPy, and beside symmray."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import islice, pairwise
from statistics import median
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import boundaries
from benchmarks.cases.chains import Centre, finish, hubbard, random_state
from benchmarks.harness.bars import Bar
from benchmarks.peers import symmray, tenpy
from benchmarks.symmetric import SIZED_PLANNERS, THREAD_COUNTS, Lines, at_most, in_ms, medians
from examples import hubbard_dmrg
from tenferro_jax._plan.cache import planned

_SECONDS_EACH = 3


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _update(centre: Centre, forgotten: Sequence[Any]) -> dict[str, float]:
    planned.forget(*forgotten)
    return centre.run()[1]


def signs(length: int, bonds: list[int]) -> Lines:
    """The update without signs has them in its MPO, as strings. The two take turns."""
    for bond in bonds or (256, 1000, 4000):
        centres = [Centre(hubbard(length, 4, x), bond) for x in (False, True)]
        plain, signed = (x.run()[0] for x in centres)
        yield at_most(
            f"bond {bond}: difference of the energies",
            np.abs(np.subtract(plain, signed)).max(),
            1e-9,
        )
        for name, forgotten in ("known plans", ()), ("new sizes", SIZED_PLANNERS):
            runs, end = list[list[dict[str, float]]]([[], []]), time.perf_counter() + _SECONDS_EACH
            while len(runs[0]) < 3 or time.perf_counter() < end:
                for centre, own in zip(centres, runs, strict=True):
                    own.append(_update(centre, forgotten))
            first, second = map(medians, runs)
            yield f"  {name}: without signs {in_ms(first)}\n  {name}: fermionic     {in_ms(second)}"
            yield at_most(
                "  time over that without signs", sum(second.values()) / sum(first.values()), 1.05
            )


def _tenpy_seconds(centre: Centre) -> Generator[str, None, float]:
    """For an update. It tries fewer threads while that gains."""
    best = np.inf
    for threads in sorted({min(n, len(os.sched_getaffinity(0))) for n in THREAD_COUNTS})[::-1]:
        with threadpool_limits(threads):
            seconds = tenpy.central_updates(centre, has_random_environments=True)[1]
        yield f"TeNPy's central update: {seconds:.3f} s on {threads} threads"
        if seconds > best:
            break
        best = seconds
    return best


def sweep(length: int, bonds: list[int]) -> Lines:
    """From a random state. TeNPy is charged only for the updates between two full bonds."""
    (bond,), model, sites = bonds or [1000], hubbard(length, 4, True), 4 * length
    state = random_state(model, bond, 0, 0)
    updates, middle = hubbard_dmrg.sweeps(state, model.mpo, bond), sites // 2 - 1
    times = []
    for number in 1, 2, 3:
        before, start = [x.legs for x in state], time.perf_counter()
        list(islice(updates, middle))
        halfway = list(state)
        *_, energy = islice(updates, 2 * (sites - 2) - middle)
        finish()
        times.append(time.perf_counter() - start)
        changed = sum(x.legs != legs for x, legs in zip(state, before, strict=True))
        yield f"sweep {number}: {times[-1]:.2f} s, energy {energy:.6f}, {changed} sites resized"
    full = sum(min(a.shape[0], b.shape[2]) >= 0.99 * bond for a, b in pairwise(state))
    theirs = 2 * full * (yield from _tenpy_seconds(Centre(model, bond, state=halfway)))
    yield f"TeNPy's {2 * full} updates at the full bond, of {2 * (sites - 2)}: {theirs:.1f} s"
    for number in 2, 3:
        yield Bar(f"sweep {number}, times as fast as TeNPy", theirs / times[number - 1], 25)


def central(length: int, bonds: list[int]) -> Lines:
    (bond,) = bonds or [4000]
    centre, found = Centre(hubbard(length, 4, True), bond, updates=1), {}
    centre.run()
    for name, forgotten in ("known plans", ()), ("new sizes", SIZED_PLANNERS):
        found[name] = medians([_update(centre, forgotten) for _ in range(3)])
        yield f"bond {centre.state[centre.updated[0]].shape[2]}, {name}: {in_ms(found[name])}"
    theirs = yield from _tenpy_seconds(centre)
    for name, parts in found.items():
        yield Bar(f"with {name}, times as fast as TeNPy", theirs / sum(parts.values()), 50)


def boundary(length: int, bonds: list[int]) -> Lines:
    """The network's bonds are those of a double layer with D=4."""
    (bond,), side = bonds or [64], max(3, length // 2)
    rows, start = boundaries.network(side, [4, 2, 1]), boundaries.unit()
    eagerly = partial(boundaries.ours, rows, start, [bond] * side**2)
    value, static = eagerly()
    yield f"{side} x {side} tensors of {rows[1][1].shape}, boundary bond {bond}: {value:.10g}"
    seconds = median(_timed(lambda: float(eagerly()[0]))[0] for _ in range(3))
    yield f"eagerly: {1e3 * seconds:.1f} ms"
    jitted = jax.jit(lambda rows, start: boundaries.ours(rows, start, static)[0])
    yield f"compiled in {_timed(lambda: float(jitted(rows, start)))[0]:.1f} s"
    ours, value = min(_timed(lambda: float(jitted(rows, start))) for _ in range(5))
    yield f"jitted: {1e3 * ours:.1f} ms"

    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    backends: dict[str, Any] = {
        "NumPy": np.asarray,
        f"PyTorch on {device}": partial(torch.as_tensor, device=device),
    }
    for name, convert in backends.items():
        theirs = np.inf
        for mode in "fused", "blockwise":
            run = symmray.boundary_contraction(rows, bond, convert, mode)
            with threadpool_limits(1):
                seconds, expected = min(_timed(run) for _ in range(2))
            theirs = min(theirs, seconds)
            yield f"symmray, {name}, {mode}: {1e3 * seconds:.1f} ms"
        yield at_most("relative difference of the values", abs(value / expected - 1), 1e-8)
    yield Bar(f"jitted, times as fast as symmray with {name}", theirs / ours, 10)


PARTS: dict[str, Callable[..., Lines]] = {x.__name__: x for x in (signs, sweep, central, boundary)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fermions", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument(
        "--length", type=int, default=8, help="of the cylinder; twice the square's side"
    )
    parser.add_argument("--bond", type=int, action="append", help="'signs' takes several")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some
    if jax.default_backend() != "gpu" and not options.bond:
        sys.exit("the default sizes need a CUDA device; without one, try --length 2 --bond 16")
    jax.config.update("jax_enable_x64", True)
    print(
        jax.devices()[0].device_kind,
        f"with {len(os.sched_getaffinity(0))} cores, jax",
        jax.__version__,
    )
    for line in PARTS[options.part](options.length, options.bond):
        print(line, flush=True)


if __name__ == "__main__":
    main()
