"""JAX's many spellings of `precision`, reduced to whether TF32 is allowed."""

from typing import Any

import jax
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

# Presets that ask for more than TF32's ten bits.
_FULL_PRESETS = ("F32_F32_F32", "F64_F64_F64", "_X3", "_X6", "_X9")


def allows_tf32(op: str, precision: Any) -> bool:
    if precision is None:
        precision = jax.default_matmul_precision.value
    if precision is None or isinstance(precision, DotAlgorithm):
        return False
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return all([allows_tf32(op, side) for side in precision])
    if isinstance(precision, str) and precision in DotAlgorithmPreset.__members__:
        precision = DotAlgorithmPreset[precision]
    if isinstance(precision, DotAlgorithmPreset):
        return not precision.name.endswith(_FULL_PRESETS)
    try:
        return Precision(precision) != Precision.HIGHEST
    except (ValueError, TypeError):
        raise ValueError(
            f"{op}: precision must be None, 'highest', 'tensorfloat32' or another value that "
            f"jax.lax.dot_general takes, got {precision!r}"
        ) from None
