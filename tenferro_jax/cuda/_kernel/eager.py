"""A kernel called outside any transform."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from tenferro_jax._runtime.calls import ParameterSource
from tenferro_jax._runtime.device import current_target
from tenferro_jax.cuda._device.devices import devices
from tenferro_jax.cuda._device.xla_stream import row_by_row
from tenferro_jax.cuda._direct.stream import direct_stream
from tenferro_jax.cuda._kernel.arguments import Out
from tenferro_jax.cuda._kernel.interpreter.run import run_on_host
from tenferro_jax.cuda._kernel.launch import Bound, UserLaunch
from tenferro_jax.cuda._kernel.programs import Image


def only_device(operands: Sequence[Any]) -> Any:
    """The device that would run a program on them, if all lie in its memory already; else None."""
    is_plain = jax.sharding.get_abstract_mesh().empty and all(
        isinstance(x, jax.Array)
        and isinstance(x.device, jax.Device)  # and not a sharding
        and jax.typeof(x).sharding.mesh.empty
        and x.sharding.memory_kind == "device"
        for x in operands
    )
    if not is_plain:
        return None
    device = next((x.device for x in operands if x.committed), jax.default_device.value)
    if device is None or isinstance(device, str):  # a platform
        device = jax.local_devices(backend=device)[0]
    return device if all(x.device == device for x in operands) else None


def interpret_now(launch: UserLaunch, operands: Sequence[jax.Array], device: Any) -> Any:
    results = run_on_host(launch, [np.asarray(x) for x in operands])
    with jax.enable_x64(True):  # the results keep their dtypes under either setting
        return jax.device_put(results, device if any(x.committed for x in operands) else None)


def has_direct_stream(device: Any) -> bool:
    return any(device == info.device for info in devices()[:1])


def launch_now(launch: UserLaunch, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Straight on XLA's stream, so that no program holds the scalars or the grid."""
    stream, (image, parameters) = direct_stream(), _prepared(launch)
    operands = list(map(row_by_row, operands))
    likes = tuple((x.shape, x.dtype) if isinstance(x, Out) else x for x in launch.results)

    def enqueue(results: Sequence[jax.Array]) -> None:
        scratch = [stream.empty(size, np.dtype("uint8")) for size in launch.scratch]
        written = [(_address(x), x.nbytes) for x in results]
        written += [(x.address, x.size) for x in scratch]
        values = []
        for number, bound in enumerate(parameters, 1):
            if not isinstance(bound, bytes):
                source, position = bound
                if source == ParameterSource.ZEROED_RESULT:
                    stream.queue.zero(*written[position])
                is_read = source == ParameterSource.OPERAND
                address = _address(operands[position]) if is_read else written[position][0]
                if address % (alignment := image.parameters[number - 1].alignment):
                    raise ValueError(
                        f"parameter {number} points to a type that needs {alignment}-byte "
                        "alignment, which the array lacks. Pass a copy of it."
                    )
                bound = np.uintp(address).tobytes()
            values.append(bound)
        shape = launch.blocks, launch.block, launch.cluster or (0, 0, 0), launch.shared_bytes
        stream.queue.launch_shaped(_loaded(image), *shape, launch.cooperative, values)

    try:
        return stream.link.xla.written_by(enqueue, operands, likes)
    except ValueError as error:
        raise ValueError(f"{image.name}: {error}") from None


def _address(x: jax.Array) -> int:
    return x.unsafe_buffer_pointer() if x.size else 0


@lru_cache(maxsize=256)
def _prepared(launch: UserLaunch) -> tuple[Image, list[Bound]]:
    image = launch.image(current_target())
    return image, launch.bound(image.parameters)


@lru_cache(maxsize=256)  # dropping one waits for the stream
def _loaded(image: Image) -> Any:
    queue = direct_stream().queue
    return queue.load(image.digest, image.content, image.symbol, image.arch, 0, 0, False)


def forget_direct_launches() -> None:
    _prepared.cache_clear()
    _loaded.cache_clear()
