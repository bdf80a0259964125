"""Whether kernels are interpreted. JAX keeps what it traces under each setting apart."""

import os
from contextlib import AbstractContextManager
from typing import Any

import jax

VARIABLE = "TENFERRO_INTERPRET"

_chosen = jax.make_user_context(None)
# Read-only arrays then lie as the slices do that XLA passes to a GPU's kernel without a copy.
unaligned_operands = jax.make_user_context(False)


def interpret(enabled: bool = True) -> AbstractContextManager[Any]:
    """Within it, this thread's calls of a `Kernel` run its source on the CPU, and check it.

    It overrides TENFERRO_INTERPRET=1, which does the same for the whole process.
    """
    if not isinstance(enabled, bool):
        raise TypeError(
            f"interpret takes True or False, got {type(enabled).__name__}. Write "
            "`with tj.cuda.interpret():` round the call."
        )
    return _chosen(enabled)


def is_interpreting() -> bool:
    if _chosen.value is not None:
        return _chosen.value
    setting = os.environ.get(VARIABLE) or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"{VARIABLE} must be 0 or 1, got {setting!r}")
    return setting == "1"
