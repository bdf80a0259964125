"""Times one case of decompositions and its peers, and holds it to its bars."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf
from typing import Any

import jax
import numpy as np

from benchmarks.cases import decompositions, factorings
from benchmarks.cases.decompositions import ACCURACY, Matrices, Spectra
from benchmarks.harness import timing
from benchmarks.harness.bars import Bar, Row, first_run, retimed, typical_seconds
from benchmarks.harness.compiling import Compiled
from benchmarks.harness.jobs import Job, start_process
from examples.contract_network import first_line

JAX, POLAR, PYTORCH = PEERS = "JAX", "polar", "PyTorch"
_GRADIENT_ACCURACY = 1e-4  # the gap at the cut, as small as 1e-8, magnifies rounding
_PEER_LEEWAY = 10  # or its rounding, which no pass lessens, could rule a peer out
_BRIEF_SECONDS = 3e-3
_KINDS = {"many": ["svd", "qr", "eigh"], "hermitian": ["eigh"], "tall": ["svd", "qr"]}
_MOST_PASSES = 8  # of torch.svd_lowrank


def array_type(shape: Sequence[int], dtype: Any = float) -> Any:
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype))


def _torch() -> Any:
    from benchmarks.peers import linalg

    return linalg


def are_small(errors: Sequence[float]) -> bool:
    return bool(np.all(np.less_equal(errors, ACCURACY)))


@dataclass
class Bench:
    peers: list[str]
    compiled: Mapping[Job, Compiled | str] = field(default_factory=dict)
    loaded: dict[Job, Callable[..., Any]] = field(default_factory=dict)

    def _outcome(self, job: Job) -> Compiled:
        if isinstance(outcome := self.compiled[job], str):
            raise RuntimeError(f"{job.function.__name__}{job.settings}: {outcome}")
        return outcome

    def bound(self, job: Job, *operands: Any) -> Callable[[], Any]:
        if job not in self.loaded:
            self.loaded[job] = self._outcome(job).load()
        return partial(self.loaded[job], *operands)

    def time(self, job: Job, *operands: Any) -> tuple[float, Any]:
        run = self.bound(job, *operands)
        result = first_run(run)[1]
        return typical_seconds(run, least_runs=3), result

    def compile_bar(self, job: Job) -> Bar:
        return Bar("compile s", self._outcome(job).seconds, 4, is_floor=False)

    def warm_up(self) -> None:
        """Loads the peers' libraries, so that a slow peer's first run can count."""
        start_process()
        for dtype in "float64", "complex128":
            blocks = [jax.device_put(np.tri(64, dtype=dtype))]
            first_run(partial(factorings.by_jax, "svd", blocks))
            try:
                if PYTORCH in self.peers:
                    _torch().whole("svd", blocks)()
            except Exception as error:
                print(f"PyTorch is left out: {first_line(error)}", flush=True)
                self.peers.remove(PYTORCH)


@dataclass
class Decompositions:
    """The rows of one case, and the programs that they need."""

    case: Spectra
    bench: Bench

    @property
    def types(self) -> tuple[Any, ...]:
        return tuple(array_type(shape, self.case.dtype) for shape in self.case.shapes)

    @property
    def values_type(self) -> Any:
        return array_type(self.case.sizes[:1])

    @property
    def kinds(self) -> list[str]:
        return _KINDS.get(self.case.group, ["svd"])

    def ours(self, kind: str, keep: int | None) -> Job:
        if keep:
            return Job(factorings.truncated, (keep,), (self.types,))
        return Job(factorings.whole, (kind,), (self.types,))

    def jax_peers(self, kind: str) -> dict[str, Job]:
        methods = {JAX: kind, POLAR: "polar"} if kind == "svd" else {JAX: kind}
        wanted = filter(self.bench.peers.__contains__, methods)
        return {name: Job(factorings.by_jax, (methods[name],), (self.types,)) for name in wanted}

    def builder(self) -> Job:
        settings, types = (
            (*self.case.shapes, self.case.dtype),
            (array_type((), int), self.values_type),
        )
        return Job(decompositions.matrices_on_device, settings, types, is_timed=False)

    def checker(self, kind: str, keep: int | None) -> Job:
        (a,), dtype = self.types, self.case.dtype
        *batch, rows, side = a.shape
        k = keep or side
        u, s, vh = (
            array_type((*batch, rows, k), dtype),
            array_type((*batch, k)),
            array_type((*batch, k, side), dtype),
        )
        factors = {"svd": (u, s, vh), "qr": (u, vh), "eigh": (s, u)}[kind]
        return Job(decompositions.errors, (kind,), (a, self.values_type, factors), is_timed=False)

    def gradient_jobs(self) -> tuple[Job, Job]:
        (a,), keep = self.types, (self.case.keep,)
        return (
            Job(factorings.overlap_and_gradient, keep, (a, a)),
            Job(decompositions.gradient_error, keep, (a, self.values_type, a, a, a), False),
        )

    def jobs(self) -> Iterator[Job]:
        keep, is_single = self.case.keep, len(self.types) == 1
        if is_single:
            yield self.builder()
        for kind in self.kinds:
            yield self.ours(kind, keep)
            yield from self.jax_peers(kind).values()
            if is_single:
                yield from (self.checker(kind, keep), self.checker(kind, None))
        if keep:
            yield from self.gradient_jobs()
        if self.case.group == "few":
            yield self.ours("svd", None)

    def build(self, values: Sequence[np.ndarray], seed: int = 0) -> list[Matrices]:
        if len(values) == 1:
            return [self.bench.bound(self.builder(), np.int64(seed), *values)()]
        by_size = {len(x): x for x in values}
        built = {n: decompositions.matrices_on_host(self.case.dtype, x) for n, x in by_size.items()}
        return [built[len(x)] for x in values]

    def errors(self, kind: str, blocks: Any, values: Any, factors: Any) -> Any:
        if len(blocks) == 1:
            kept = factors[0][1].shape[-1]
            checker = self.checker(kind, kept if kept < len(values[0]) else None)
            return np.asarray(self.bench.bound(checker, blocks[0], values[0], factors[0])())
        each = partial(decompositions.errors, kind)
        return np.max(list(map(each, jax.device_get(blocks), values, jax.device_get(factors))), 0)

    @cached_property
    def matrices(self) -> list[Matrices]:
        return self.build(self.case.values())

    def measurements(self) -> Iterator[Iterator[Row]]:
        """Each may fail without the others."""
        yield from map(self.rows, self.kinds)
        if self.case.group == "few":
            yield self.flat_row()

    def rows(self, kind: str) -> Iterator[Row]:
        case, job, values = self.case, self.ours(kind, self.case.keep), self.case.values()
        blocks = jax.device_put(
            tuple(x.hermitian if kind == "eigh" else x.general for x in self.matrices)
        )
        errors_of = partial(self.errors, kind, blocks, values)
        seconds, factors = self.bench.time(job, blocks)
        peers, best = self.time_peers(kind, blocks)
        errors = errors_of(factors)
        op = f"split to {case.keep}" if case.keep else kind
        row = Row(case.name, op, seconds, peers, errors, are_small(errors))
        row.peer_errors = errors_of(best) if best else ()
        row.bars = [*self.speed_bars(kind, row), self.bench.compile_bar(job)]
        yield row
        if case.batch and peers.get(JAX, inf) < _BRIEF_SECONDS:
            yield self.queued_row(row, kind, blocks)
        if case.keep:
            yield self.gradient_row(self.matrices[0], seconds)
        if case.group == "few" and PYTORCH in self.bench.peers:
            peers, found = self.time_low_rank(blocks, errors_of)
            row = replace(row, peers=peers, peer_errors=found)
            yield replace(row, bars=[Bar("x svd_lowrank", row.speed_up, 1)])

    def queued_row(self, row: Row, kind: str, blocks: Any) -> Row:
        """Without the wait after each call, which takes longer than a brief kernel."""
        jobs = {"ours": self.ours(kind, None), JAX: self.jax_peers(kind)[JAX]}
        runs = {name: self.bench.bound(job, blocks) for name, job in jobs.items()}
        if PYTORCH in row.peers:
            runs[PYTORCH] = _torch().whole(kind, blocks)
        peers = timing.time_together({name: timing.jax_runner(run) for name, run in runs.items()})
        row = replace(row, op=f"{kind}, queued", seconds=peers.pop("ours"), peers=peers)
        return replace(row, bars=list(self.speed_bars(kind, row)))

    def time_peers(self, kind: str, blocks: Any) -> tuple[dict[str, float], Any]:
        """Their seconds for the whole decomposition, and the best one's factors."""
        makers = {
            name: partial(self.bench.bound, job, blocks)
            for name, job in self.jax_peers(kind).items()
        }
        if PYTORCH in self.bench.peers:
            makers[PYTORCH] = partial(_torch().whole, kind, blocks)
        runs, first, factors = {}, {}, {}
        for name, make in makers.items():
            try:
                runs[name] = make()
                first[name], factors[name] = first_run(runs[name])
            except Exception as error:
                print(f"{self.case.name}: {name} fails: {first_line(error):.200}", flush=True)
        seconds = retimed(runs, first)
        best = min(seconds, key=seconds.__getitem__, default="")
        return seconds, _torch().on_host(factors[best]) if best == PYTORCH else factors.get(best)

    def time_low_rank(self, blocks: Any, errors_of: Any) -> tuple[dict[str, float], Any]:
        """Its fastest setting that is about as accurate as we promise to be."""
        keep, found, least = self.case.keep or 0, [], 0
        for width in keep * 3, keep * 2, keep * 3 // 2, keep * 5 // 4:
            for passes in range(least, _MOST_PASSES + 1):
                least = passes  # a narrower block needs no fewer
                run = _torch().low_rank(keep, width, passes, blocks)
                errors = errors_of(_torch().on_host(run()))
                if are_small(errors / _PEER_LEEWAY):
                    name = f"svd_lowrank(q={width}, niter={passes})"
                    found.append((typical_seconds(run, least_runs=3), name, errors))
                    break
        if not found:
            raise RuntimeError("no setting of torch.svd_lowrank was accurate enough")
        seconds, name, errors = min(found)
        return {name: seconds}, errors

    def speed_bars(self, kind: str, row: Row) -> Iterator[Bar]:
        """One SVD, and one `eigh` of a side up to 1,024, are held to their means instead."""
        case, is_unequal = self.case, len(self.types) > 1
        if case.group == "tall" and JAX in row.peers:
            yield Bar("x JAX", row.peers[JAX] / row.seconds, 5 if case.sizes[0] <= 32 else 2)
        elif row.peers:
            is_stacked_eigh = kind == "eigh" and case.batch and not is_unequal
            bound = 1.5 if is_stacked_eigh else {"few": 15, "many": 3}.get(case.group, 1)
            yield Bar("x best peer", row.speed_up, bound)

    def gradient_row(self, x: Matrices, value_seconds: float) -> Row:
        (job, checker), (values,) = self.gradient_jobs(), self.case.values()
        weights = self.build([np.ones_like(values)], seed=1)[0].general
        seconds, (_, gradient) = self.bench.time(job, x.general, weights)
        error = float(self.bench.bound(checker, x.u, values, x.v, weights, gradient)())
        bars = [
            Bar("of the value's time", seconds / value_seconds, 3, False),
            self.bench.compile_bar(job),
        ]
        peers, is_accurate = {"our value": value_seconds}, error <= _GRADIENT_ACCURACY
        return Row(
            self.case.name, "value and gradient", seconds, peers, [error], is_accurate, (), bars
        )

    def flat_row(self) -> Iterator[Row]:
        values, whole_job = [np.linspace(1, 0.5, self.case.sizes[0])], self.ours("svd", None)
        blocks = (self.build(values)[0].general,)
        (seconds, kept), (whole, factors) = (
            self.bench.time(job, blocks) for job in (self.ours("svd", self.case.keep), whole_job)
        )
        errors, theirs = (self.errors("svd", blocks, values, x) for x in (kept, factors))
        bars = [
            Bar("of the whole's time", seconds / whole, 1.3, False),
            self.bench.compile_bar(whole_job),
        ]
        op, is_accurate = (
            f"split to {self.case.keep}, flat",
            all(map(are_small, (errors, theirs))),
        )
        yield Row(
            self.case.name, op, seconds, {"our svd": whole}, errors, is_accurate, theirs, bars
        )
