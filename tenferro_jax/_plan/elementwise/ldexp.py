"""Scaling a buffer in place by a power of two, which is nearly always 1."""

from dataclasses import dataclass

import numpy as np

from tenferro_jax._plan.steps import Buffer, Plan, Step
from tenferro_jax._plan.target import Target


@dataclass(frozen=True)
class Ldexp:
    size: int
    dtype: np.dtype
    blocks: int

    strategy = "scaling, if factors are huge or tiny"
    bytes = 0
    flops = 0


def plan_ldexp(size: int, dtype: np.dtype, target: Target) -> Plan:
    kernel = Ldexp(size, dtype, target.multiprocessors)
    step = Step(kernel, ("exponent",), (Buffer("result", size, dtype),), overwrites="x")
    return Plan((step,) if size else ())
