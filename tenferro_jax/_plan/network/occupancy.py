"""How the blocks of a shared launch fill the GPU.

Where a level of steps has few blocks, the time goes into each block's loads, so they are issued
together. Where it has thousands, it goes into starting blocks, so each gets more to do.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tenferro_jax._plan.network.divisions import StepDivision
from tenferro_jax._plan.target import Target

_SHORT_SUM = 8  # terms


class Occupancy(NamedTuple):
    """Registers hold either more blocks or more loads in flight."""

    blocks_per_sm: int
    bytes_in_flight: int  # for each thread and factor, in a step that goes by elements
    mmas_in_flight: int  # in real warp tiles; complex ones have half as many


_FEW_BLOCKS = Occupancy(1, 192, 16)
_WITH_WARP_TILES = Occupancy(2, 96, 8)
_BY_ELEMENTS = Occupancy(3, 96, 0)  # its kernel has no warp tiles
_MANY_BLOCKS = Occupancy(4, 32, 2)


def thinned_levels(
    divisions: Sequence[StepDivision], levels: Sequence[int], target: Target
) -> list[StepDivision]:
    """The same steps, with fewer blocks on the levels that have too many."""
    most = target.tuning.shared_launch.most_blocks * target.multiprocessors
    blocks: Counter[int] = Counter()
    for division, level in zip(divisions, levels, strict=True):
        blocks[level] += division.blocks
    return [
        division.coarsened(1 << (blocks[level] // most).bit_length())
        for division, level in zip(divisions, levels, strict=True)
    ]


def occupancy_of(divisions: Sequence[StepDivision], depth: int, target: Target) -> Occupancy:
    per_level = sum(division.blocks for division in divisions) / depth / target.multiprocessors
    if per_level > 2 and all(division.terms <= _SHORT_SUM for division in divisions):
        return _MANY_BLOCKS
    if not any(division.in_warp_tiles for division in divisions):
        return _BY_ELEMENTS
    return _FEW_BLOCKS if per_level < 0.75 else _WITH_WARP_TILES
