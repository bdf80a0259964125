"""How long our kernels take to decompose a stack."""

from math import inf
from typing import Any, NamedTuple

import numpy as np

from tenferro_jax._plan.linalg.grouped import divide_rounds, most_staged_rows
from tenferro_jax._plan.linalg.problem import Stack
from tenferro_jax._plan.linalg.small import WARP, shared_bytes
from tenferro_jax._plan.linalg.teams import room_for_columns, team_sizes
from tenferro_jax._plan.linalg.workspace import PANEL, Padded
from tenferro_jax._plan.target import Target

_FITTED_FP64_RATE = 64  # of the card on which the model was fitted


def combined(latency: Any, work: Any) -> Any:
    """The longer hides most of the shorter."""
    return np.maximum(latency, work) + np.minimum(latency, work) / 8


class Time(NamedTuple):
    latency: float  # if a matrix had the card to itself
    work: float  # the stack's share of the time when the card is full

    @property
    def seconds(self) -> float:
        return float(combined(*self))


NEVER = Time(inf, inf)


def small_time(stack: Stack, target: Target) -> Time:
    model, itemsize = target.tuning.linalg, stack.wide_dtype.itemsize
    passes = 2 if stack.kind == "qr" else 4 + model.sweeps  # over all pairs of columns
    step = model.warp_step + model.warp_row * stack.longer * itemsize / 8
    latency = passes * stack.shorter * step
    warps = target.blocks_per_sm(WARP, shared_bytes(stack.kind, stack.longer, itemsize), 128)
    return Time(latency, stack.batch * latency / (warps * target.multiprocessors))


def grouped_time(stack: Stack, target: Target) -> Time:
    matrix, model = Padded([stack], target), target.tuning.linalg
    (rows,), (columns,) = matrix.padded_sides.tolist()
    panels = columns // PANEL
    latency, work = model.launches, 0.0
    # A complex block takes twice the registers, so half as many share a multiprocessor.
    blocks = target.multiprocessors * model.overlapping_blocks / matrix.words
    if stack.kind == "qr" or matrix.is_tall.item():
        factor, apply = _householder_seconds(rows, columns, matrix, target)
        latency += min(rows, columns) // PANEL * factor + apply
        work += panels * (factor + apply) / blocks
    if stack.kind != "qr":
        scale = model.bidiagonal if stack.kind == "svd" else 1
        reduce, team = _reduction_seconds(matrix, stack.batch, target)
        apply = _householder_seconds(matrix.height.item(), columns, matrix, target)[1]
        arithmetic = model.merged_entry * columns**2 * _FITTED_FP64_RATE / target.fp64_rate
        divide = model.round_latency * divide_rounds(columns) + arithmetic
        latency += scale * (reduce + divide) + apply
        work += scale * (reduce * team + panels * divide / 2) / target.multiprocessors
        work += scale * panels * apply / blocks
    return Time(latency, stack.batch * work)


def _householder_seconds(
    rows: int, columns: int, matrix: Padded, target: Target
) -> tuple[float, float]:
    """A block's time to factor a panel, and to apply all the reflectors to one."""
    model = target.tuning.linalg
    rate = target.peak_rate(8) if matrix.is_double else model.shuffled_rate
    product = rows * matrix.words * PANEL**2 / (rate * target.clock)
    slowdown = 1 if rows <= most_staged_rows(matrix.itemsize, target) else model.unstaged_slowdown
    reflect = model.reflect_latency + model.reflect_products * product
    factor = model.panel_latency + model.panel_products * product * slowdown
    return factor, min(rows, columns) // PANEL * reflect


def _reduction_seconds(matrix: Padded, batch: int, target: Target) -> tuple[float, int]:
    """To a tridiagonal matrix, and the size of the team."""
    model, itemsize, words = target.tuning.linalg, matrix.itemsize, matrix.words
    height, width = matrix.height.item(), matrix.shorter.item()
    team = int(team_sizes(height, width, batch, itemsize, target))
    share = height * width * itemsize / team
    # What is left of the matrix shrinks, to a third on average, until it fits on the chip.
    off_chip = max(0, 1 - (room_for_columns(height, itemsize, target) / share) ** 0.5)
    rate = target.fp64_rate if matrix.is_double else target.fp32_rate
    arithmetic = 3 * words**2 / (itemsize * rate * target.clock)
    byte = max(model.chip_byte, arithmetic)
    passes = model.off_chip_passes * (
        model.real_row_passes if matrix.kind == "svd" and words == 1 else 1
    )
    byte += off_chip * passes * team / target.bandwidth
    exchange = (team > 1) * (model.exchange + model.exchanged_word * height * words)
    return width * (model.reduce_column + exchange + share / 3 * byte), team
