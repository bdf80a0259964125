"""Planning for unstaged.cuh: the configs worth considering, and how long each takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import permutations, product
from math import prod
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.contraction import traffic
from tenferro_jax._plan.contraction.cublas import side_orders
from tenferro_jax._plan.contraction.warp_tile import Widths, tiled_atom
from tenferro_jax._plan.mma import FMA, MmaAtom
from tenferro_jax._plan.problem import LHS, OUT, RHS, ROLES_IN, Contraction, ContractionKernel, Role
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.steps import LAUNCH_SECONDS
from tenferro_jax._plan.target import KIB, SCHEDULERS, SECTOR_BYTES, WARP, Target

_MOST_BYTES = 16 * KIB * KIB
_LINE_BYTES = 128
_SCALAR_TILES = (1, 1), (2, 2), (1, 4), (4, 1), (4, 2), (2, 8)
_WARP_TILES = (2, 1), (2, 2), (2, 4), (4, 2)  # in fragments of 8
_MOST_SUM_REGISTERS, _LOAD_REGISTERS, _OTHER_REGISTERS = 64, 48, 24
_MOST_IN_FLIGHT = 16
_MOST_SHARED_BYTES = 32 * KIB

Orders = tuple[tuple[int, ...], ...]  # for each role its axes, the fastest first


class Division(NamedTuple):
    """Of a contraction among teams."""

    atom: MmaAtom
    counts: tuple[int, int]  # of a thread's positions along M and N
    tiles: tuple[int, int, int]  # along the batch, M and N
    nesting: tuple[Role, ...]  # of those three in a tile's number, the fastest first
    k_lanes: int

    @property
    def team(self) -> int:
        return self.atom.mn_lanes * self.k_lanes

    @property
    def sums(self) -> int:
        """That a thread holds."""
        return prod(self.counts) * (1 if self.atom == FMA else 2)


class Walk(NamedTuple):
    """How the flat sides run through the axes, and what one access of a warp then touches."""

    orders: Orders
    lines: tuple[int, ...]  # for each tensor
    sectors: tuple[int, ...]


class UnstagedConfig(NamedTuple):
    division: Division
    walk: Walk
    threads: int
    slices: int  # teams of a block that share a tile's sum
    steps: int  # of each, along K
    in_flight: int  # steps whose loads are issued together

    @property
    def blocks(self) -> int:
        return ceil_div(prod(self.division.tiles) * self.division.team * self.slices, self.threads)


@dataclass(frozen=True)
class Unstaged(ContractionKernel):
    config: UnstagedConfig

    @property
    def strategy(self) -> str:
        atom, counts, *_ = self.config.division
        tile = "x".join(str(atom.mn_lanes * count) for count in counts)
        return f"unstaged contraction ({tile}, {atom.unit})"


def suits_unstaged(problem: Contraction) -> bool:
    is_float = all(dtype.char in "fdFD" for dtype in problem.arithmetic.dtypes)
    return is_float and sum(problem.sizes[t] * problem.itemsize(t) for t in ROLES_IN) <= _MOST_BYTES


def sum_bytes(problem: Contraction, atom: MmaAtom) -> int:
    arithmetic = problem.arithmetic
    return max(arithmetic.components) * np.dtype(atom.dtype or arithmetic.accumulator).itemsize


def _registers(problem: Contraction, division: Division) -> tuple[int, int]:
    """For a thread's sums, and for its loads of one step."""
    loads = sum(count * problem.itemsize(t) for t, count in enumerate(division.counts))
    return division.sums * sum_bytes(problem, division.atom) // 4, loads // 4


def _divisions(problem: Contraction, target: Target) -> Iterator[Division]:
    batch, m, n, k = problem.sides
    best = tiled_atom(problem.arithmetic, target)
    has_mma = best != FMA and m >= 8 and n >= 3 and k >= 3
    for atom in [FMA, best] if has_mma else [FMA]:
        lanes, least = atom.mn_lanes, 1 if atom == FMA else 2
        found = {
            (min(a, max(least, ceil_div(m, lanes * least) * least)), min(b, ceil_div(n, lanes)))
            for a, b in (_SCALAR_TILES if atom == FMA else _WARP_TILES)
        }
        for counts in sorted(found):
            tiles = batch, ceil_div(m, lanes * counts[0]), ceil_div(n, lanes * counts[1])
            if atom != FMA:  # a warp is one team, so the nesting only decides what a block shares
                yield Division(atom, counts, tiles, (Role.N, Role.M, Role.BATCH), atom.k_lanes)
                continue
            roles = [role for role in ROLES_IN[OUT] if tiles[role] > 1]
            for nesting, k_lanes in product(permutations(roles), (1, 4, WARP)):
                if k_lanes <= max(1, k // 2):
                    yield Division(atom, counts, tiles, nesting, k_lanes)


class _Walker:
    """Finds the best walk for a division, by the addresses of its first warp."""

    def __init__(self, problem: Contraction) -> None:
        self._problem = problem
        self._orders = [tuple(tuple(x[role]) for role in Role) for x in side_orders(problem)]
        self._offsets, self._touched = cache(self._find_offsets), cache(self._find_touched)
        self._best = cache(self._find_best)

    def walk(self, division: Division) -> Walk:
        atom, _, tiles, nesting, k_lanes = division
        # Tiles past a warp's share change nothing.
        return self._best(
            atom, tuple((x, min(tiles[x], WARP)) for x in nesting if atom == FMA), k_lanes
        )

    def _find_best(
        self, atom: MmaAtom, nesting: tuple[tuple[Role, int], ...], k_lanes: int
    ) -> Walk:
        team, k = np.divmod(np.arange(WARP), k_lanes)
        loads = {Role.BATCH: 0 * k, Role.M: 0 * k, Role.N: 0 * k, Role.K: k}
        if atom != FMA:
            loads |= {Role.M: team, Role.N: team}
        for role, count in nesting:
            team, loads[role] = np.divmod(team, count)
        stores = loads if atom == FMA else {**loads, Role.N: 2 * k}
        lanes = [
            tuple(x[role].tobytes() for role in ROLES_IN[t])
            for t, x in enumerate((loads, loads, stores))
        ]

        def walk(orders: Orders) -> Walk:
            touched = [
                self._touched(t, tuple(orders[role] for role in ROLES_IN[t]), lanes[t])
                for t in ROLES_IN
            ]
            return Walk(orders, *zip(*touched, strict=True))

        _, m, n, terms = self._problem.sides
        weights = min(terms, 64) / min(n, 4), min(terms, 64) / min(m, 4), 2
        return min(
            map(walk, self._orders), key=lambda x: np.dot(weights, np.add(x.lines, x.sectors))
        )

    def _find_offsets(self, tensor: int, order: tuple[int, ...]) -> np.ndarray:
        """In bytes, at a side's first positions."""
        index, offsets = np.arange(WARP), np.zeros(WARP, int)
        for extent, strides in (self._problem.axes[i] for i in order):
            index, coordinate = np.divmod(index, extent)
            offsets += coordinate * strides[tensor] * self._problem.itemsize(tensor)
        return offsets

    def _find_touched(
        self, tensor: int, orders: Orders, lanes: tuple[bytes, ...]
    ) -> tuple[int, int]:
        offsets = np.zeros(WARP, int)
        for order, positions in zip(orders, lanes, strict=True):
            offsets += self._offsets(tensor, order)[np.frombuffer(positions, int)]
        lines, sectors = (len(set((offsets // x).tolist())) for x in (_LINE_BYTES, SECTOR_BYTES))
        return lines, sectors


def unstaged_configs(problem: Contraction, target: Target) -> Iterator[UnstagedConfig]:
    walker, terms = _Walker(problem), problem.sides.k
    for division in _divisions(problem, target):
        sums, loads = _registers(problem, division)
        if sums > _MOST_SUM_REGISTERS:
            continue
        threads_in_all, walk = prod(division.tiles) * division.team, walker.walk(division)
        for slices in 1, 2, 4, 8, 16:
            steps, threads = ceil_div(terms, slices * division.k_lanes), max(128, WARP * slices)
            is_full = threads_in_all * slices > target.multiprocessors * target.threads_per_sm
            if slices > 1 and (steps < 2 or is_full or 4 * sums * threads > _MOST_SHARED_BYTES):
                break
            rounds = ceil_div(steps, min(max(1, _LOAD_REGISTERS // loads), _MOST_IN_FLIGHT))
            yield UnstagedConfig(division, walk, threads, slices, steps, ceil_div(steps, rounds))


def unstaged_seconds(problem: Contraction, config: UnstagedConfig, target: Target) -> float:
    division, (orders, lines, sectors), threads, slices, steps, in_flight = config
    model, atom, counts = target.tuning.unstaged, division.atom, division.counts
    rounds, blocks = ceil_div(steps, in_flight), ceil_div(config.blocks, target.multiprocessors)
    warps, stores = blocks * threads / WARP, division.sums / slices
    loads = [rounds * in_flight * count for count in counts]

    # The cycles that a multiprocessor's blocks ask of each unit.
    def in_l1(tensor: int) -> float:
        return model.line_cycles * lines[tensor] + model.sector_cycles * sectors[tensor]

    l1 = warps * (loads[LHS] * in_l1(LHS) + loads[RHS] * in_l1(RHS) + stores * in_l1(OUT))
    read = sum(
        _fetched_bytes(problem, config, t, loads[t] * sectors[t] * SECTOR_BYTES, target)
        for t in (LHS, RHS)
    )
    written = threads / WARP * stores * sectors[OUT] * SECTOR_BYTES
    l2 = blocks * (read / model.read_bytes_per_cycle + written / model.written_bytes_per_cycle)

    widths = Widths.of(problem.arithmetic)
    multiplies = rounds * in_flight * prod(counts) * widths.lhs * widths.rhs / atom.m_per_lane
    if atom == FMA:
        rate = target.fp64_rate if widths.registers == 2 else target.fp32_rate
        arithmetic = model.fma_cycles * multiplies * WARP / rate
    else:
        arithmetic = model.mma_cycles * multiplies * prod(atom.shape) / atom.rate
        arithmetic += model.widening_cycles * (widths.registers == 1) * sum(loads) * widths.lhs
    is_static = rounds == slices == division.k_lanes == 1
    shuffles = division.sums * (division.k_lanes.bit_length() - 1) * (atom == FMA)
    instructions = (
        multiplies
        + model.instructions_per_load * sum(loads)
        + model.instructions_per_k_axis * (len(orders[Role.K]) - 1) * steps * (not is_static)
        + model.instructions_per_axis
        * (1 + sum(x * len(orders[Role.M + t]) for t, x in enumerate(counts)))
        + model.instructions_per_sum * (shuffles + division.sums * (1 + (slices > 1)))
    )

    sums, each_step = _registers(problem, division)
    registers = min(255, sums + in_flight * each_step + 2 * sum(counts) + _OTHER_REGISTERS)
    waves = max(1, blocks / max(1, target.blocks_per_sm(threads, 0, registers)))
    lifetime = model.memory_latency * rounds + model.waits_for_issue * instructions
    lifetime += (
        model.start_latency + model.waits_for_arithmetic * arithmetic + model.barrier * (slices > 1)
    )
    memory = problem.bytes / (model.cached_speed_up * target.bandwidth) * target.clock
    busy = l1, l2, memory, warps * arithmetic, warps * instructions / SCHEDULERS, waves * lifetime
    cycles = blocks * model.block + traffic.overlapped(busy, model.overlap)
    return LAUNCH_SECONDS + cycles / target.clock


def _fetched_bytes(
    problem: Contraction, config: UnstagedConfig, tensor: int, by_a_warp: float, target: Target
) -> float:
    """By a block: between the entries that it needs, and all the sectors that its warps touch."""
    atom, counts, tiles, nesting, _ = config.division
    left, lines = (
        config.threads / config.slices / config.division.team,
        counts[tensor] * atom.mn_lanes * 1.0,
    )
    for role in nesting:
        lines *= min(left, tiles[role]) if role in ROLES_IN[tensor] else 1
        left = max(1, left / tiles[role])
    needed = min(lines * problem.sides.k * problem.itemsize(tensor), problem.tensor_bytes[tensor])
    missed = target.tuning.unstaged.missed_share
    return needed ** (1 - missed) * (by_a_warp * config.threads / WARP) ** missed
