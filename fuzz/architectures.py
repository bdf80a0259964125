"""Running plans that the card at hand would not choose, such as another architecture's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any
from unittest import mock

from fuzz.call import Draw
from tenferro_jax._plan.contraction.real import complex_tf32, emulated, three_products
from tenferro_jax._plan.target import Target, target_for
from tenferro_jax._runtime import calls, compiler, device, precompile
from tenferro_jax.cuda._direct import link
from tenferro_jax.cuda._direct.stream import DirectStream, direct_stream
from tenferro_jax.sparse import _run
from tenferro_jax.sparse._run.session import SessionRunner


@dataclass(frozen=True)
class _Borrowed(Target):
    """Planned for as `capability`, and compiled for `card`."""

    card: int = 0

    @property
    def arch(self) -> str:
        return f"sm_{self.card}"


def can_run(capability: int) -> bool:
    card, other = device.current_target(), target_for(capability)
    return other.shared_per_sm <= card.shared_per_sm and (capability != 90 or card.capability >= 90)


def draw_capability(number: int) -> int:
    """The card's own for about two programs in three."""
    draw, own = Draw(number + (1 << 62), scale=0), device.current_target().capability
    other = draw.choice([80, 80, 80, 120, 120, 120, 75, 100])
    return other if draw.chance(0.35) and can_run(other) else own


@contextmanager
def planning_for(capability: int) -> Iterator[None]:
    card = device.current_target().capability
    target = _Borrowed(**asdict(target_for(capability)), card=card)
    # A card also has the instructions of older ones, so their branches of the kernels run too.
    older = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {10 * min(capability, card)}\n"

    def cubin_for(source: str, *rest: Any) -> compiler.Cubin:
        return compiler.cubin_for(older + source, *rest)

    with ExitStack() as stack:
        # These pay only at sizes for which NumPy would take too long.
        for method in (complex_tf32, emulated, three_products):
            stack.enter_context(mock.patch.object(method, "seconds", lambda *_: 0))
        if capability != card:
            stack.enter_context(mock.patch.object(device, "target_for", lambda _: target))
            for module in (calls, precompile, link):
                stack.enter_context(mock.patch.object(module, "cubin_for", cubin_for))
        yield


def launching_as_planned() -> Any:
    """Inside `planning_for`, for block tensors. Their own runner keeps to the card's plans."""
    runner = _runner_for(device.current_target())
    return mock.patch.object(_run, "eager_runner", lambda: runner)


@cache
def _runner_for(target: Target) -> SessionRunner:
    with mock.patch.object(device, "target_for", target_for):
        return SessionRunner(DirectStream(direct_stream().link, target))
