"""A plan: kernels in order, and the named flat buffers that pass between them."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

LAUNCH_SECONDS = 2e-6


class Kernel(Protocol):
    @property
    def strategy(self) -> str: ...

    @property
    def bytes(self) -> int: ...

    @property
    def flops(self) -> int: ...


class Buffer(NamedTuple):
    name: str
    size: int
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Constant(NamedTuple):
    name: str
    value: int
    dtype: np.dtype


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    reads: tuple[str | None, ...]  # in the kernel's order; None is a null pointer
    writes: Buffer
    overwrites: str | None = None  # the buffer whose memory and contents `writes` takes over
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    """The last step writes the result. With no steps, no data moves."""

    steps: tuple[Step, ...] = ()
    constants: tuple[Constant, ...] = ()

    def workspace(self, step: Step) -> int:
        """The bytes that a step needs besides the op's operands and result."""
        reused = any(later.overwrites == step.writes.name for later in self.steps[-1:])
        is_result = step is self.steps[-1] or reused or step.overwrites is not None
        return step.scratch_bytes + (0 if is_result else step.writes.bytes)
