"""The wrappers that say what a kernel does with an argument."""

import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.core.arguments import as_shape, whole_number


def _is_numeric(dtype: Any) -> bool:
    try:
        return jnp.issubdtype(dtype, jnp.number) or jnp.issubdtype(dtype, bool)
    except (TypeError, ValueError, SyntaxError):  # no dtype at all
        return False


@dataclass(frozen=True, init=False)
class Out:
    """A new array for the kernel to write. Its contents are unspecified, or zeros if `zero`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    zero: bool

    def __init__(self, shape: Any, dtype: Any, zero: bool = False) -> None:
        if not _is_numeric(dtype):
            raise TypeError(f"Out needs a numeric or boolean dtype, got {dtype!r}")
        object.__setattr__(self, "shape", as_shape("Out", shape))
        object.__setattr__(self, "dtype", jax.dtypes.canonicalize_dtype(dtype))
        object.__setattr__(self, "zero", bool(zero))
        is_default = any(dtype is kind for kind in (int, float, complex, None))
        if not is_default and self.dtype.itemsize < np.dtype(dtype).itemsize:
            warnings.warn(
                f"Out of {np.dtype(dtype)} needs jax_enable_x64. It will be {self.dtype}, with "
                "half the bytes for the kernel to write.",
                stacklevel=2,
            )

    @classmethod
    def like(cls, x: Any, zero: bool = False) -> "Out":
        try:
            dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
        except (TypeError, SyntaxError):
            raise TypeError(
                f"Out.like: x must be an array or a scalar, got {type(x).__name__}"
            ) from None
        dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        return cls(np.shape(x), dtype, zero)


@dataclass(frozen=True, eq=False)
class InOut:
    """An array that the kernel updates. XLA copies it first if it is used again."""

    array: Any


@dataclass(frozen=True)
class Scratch:
    """Memory that lasts for one launch, zeroed beforehand if `zero`."""

    nbytes: int
    zero: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "nbytes", whole_number("Scratch's nbytes", self.nbytes))


@dataclass(frozen=True)
class PerBatch:
    """An integer argument or grid extent that is multiplied by the batch size.

    That happens under `vmap_method="broadcast_all"` and `"expand_dims"`, where one launch
    serves the whole batch.
    """

    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", whole_number("PerBatch's count", self.count))
