"""Which GPU architecture to plan and compile for."""

import os
import re
from functools import cache
from typing import Any

import jax

from tenferro_jax._plan.target import OLDEST_CAPABILITY, Target, target_for

_DEFAULT_ARCH = "sm_90"


def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except (RuntimeError, AssertionError):  # JAX asserts if JAX_PLATFORMS leaves it no backend
        return []


@cache
def local_capability() -> int | None:
    """The compute capability of this process's first GPU, such as 90; None with no GPU."""
    if not (gpus := local_gpus()):
        return None
    major, minor = gpus[0].compute_capability.split(".")
    return 10 * int(major) + int(minor)


def target_capability() -> int:
    if (capability := local_capability()) is not None:
        return capability
    arch = os.environ.get("TENFERRO_CUDA_ARCH") or _DEFAULT_ARCH
    match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)
    if match is None:
        raise ValueError(f"TENFERRO_CUDA_ARCH must look like 'sm_90', got {arch!r}")
    return int(match[1])


def current_target() -> Target:
    capability = target_capability()
    if capability < OLDEST_CAPABILITY:
        raise ValueError(
            f"tenferro-jax needs a GPU of architecture sm_{OLDEST_CAPABILITY} or newer, got "
            f"sm_{capability}. Set JAX_PLATFORMS=cpu to run without the GPU."
        )
    return target_for(capability)
