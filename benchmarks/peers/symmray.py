"""symmray's boundary contraction, on blocks of PyTorch's or NumPy's.

Its flat arrays, which can be jitted, do not take U(1) charges.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import symmray

from benchmarks.cases.boundaries import contracted, unit
from tenferro_jax.sparse import BlockTensor


def boundary_contraction(
    rows: Sequence[Sequence[BlockTensor]], bond: int, convert: Callable[[Any], Any], mode: str
) -> Callable[[], float]:
    """`convert` takes NumPy's blocks, and `mode` is that of its tensordot."""

    def converted(x: BlockTensor) -> Any:
        array = x.to_symmray()
        array.apply_to_arrays(lambda block: convert(np.array(block)))
        return array

    def tensordot(a: Any, b: Any, axes: Any) -> Any:
        return a.tensordot(b, axes, mode=mode, preserve_array=True)

    def truncate(x: Any) -> tuple[Any, Any]:
        # With no cutoff it would share the bond among the sectors without reading the values.
        options = {"cutoff": 1e-300, "cutoff_mode": "abs", "max_bond": bond, "absorb": "right"}
        left, _, right = symmray.linalg.svd_truncated(x.fuse((0, 1), (2, 3)), **options)
        return left.unfuse(0), right.unfuse(1)

    arrays, start = [list(map(converted, row)) for row in rows], converted(unit())
    return lambda: contracted(arrays, start, tensordot, truncate).to_dense().item()
