"""One device's copies to and from the host, on streams of their own.

A copy may go through a staging buffer on the device. The fast copy between that and the
array is all that XLA's stream waits for, so the slow one overlaps the kernels before and after.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from tenferro_jax._runtime.libraries import driver
from tenferro_jax.cuda._device.devices import DeviceInfo
from tenferro_jax.cuda._device.driver import Event, cu, entered, memory_pool
from tenferro_jax.cuda._device.pinned import PinnedPool
from tenferro_jax.cuda._device.xla_stream import XlaStream, address_after_producer

_IDLE_STAGING_BYTES = 512 << 20
# Pageable memory goes through pinned chunks. One thread cannot fill them as fast as the bus
# empties them, least of all while it is faulting in a new array's pages.
_LEAST_CHUNK_BYTES, _CHUNK_BYTES = 2 << 20, 16 << 20
_THREADS = 8


class Staging:
    """Device memory outside XLA's pool, freed in `stream`'s order."""

    def __init__(self, context: Any, address: int, stream: Any) -> None:
        self.address = address
        self._context = context
        self._when_dropped = weakref.finalize(self, _free, context, address, stream)
        self._when_dropped.atexit = False

    def free_after(self, stream: Any) -> None:
        self._when_dropped.detach()
        _free(self._context, self.address, stream)


def _free(context: Any, address: int, stream: Any) -> None:
    with entered(context):
        cu("cuMemFreeAsync", address, stream)


class Landing:
    """Where an upload on `stream` writes: the new array itself, or a staging buffer.

    XLA's allocations can be written only after the work on its stream, so while there is any, a
    staging buffer lets the upload start at once.
    """

    def __init__(self, copies: "Copies", like: np.ndarray, stream: Any) -> None:
        self._xla, self._context = copies.xla, copies.context
        self._shape, self._dtype, self._nbytes = like.shape, like.dtype, like.nbytes
        self._staging = None if self._xla.is_idle() else copies.staging(like.nbytes, stream)
        self.array: jax.Array | None = None
        # The copy holds this list, so that a finished upload keeps no array from being freed.
        self.being_written: list[jax.Array] = []
        if self._staging is None:
            self.array = self._xla.allocate(like.shape, like.dtype)
            self.being_written.append(self.array)
            self.address = address_after_producer(self.array, stream) if like.nbytes else 0
        else:
            self.address = self._staging.address
        self._finishing = threading.Lock()

    def finish(self) -> jax.Array:
        """Call it once the upload is complete. It only enqueues."""
        with self._finishing:
            self.being_written.clear()
            if self._staging is not None:
                array, stream = self._xla.allocate(self._shape, self._dtype), self._xla.handle
                destination = address_after_producer(array, stream)
                with entered(self._context):
                    cu("cuMemcpyDtoDAsync", destination, self.address, self._nbytes, stream)
                self._staging.free_after(stream)
                self._staging, self.array = None, self._xla.redefine(array)
            assert self.array is not None
            return self.array


class Copies:
    def __init__(self, info: DeviceInfo) -> None:
        self.context = cu("cuDevicePrimaryCtxRetain", cu("cuDeviceGet", info.ordinal))  # XLA's
        self.xla = XlaStream(info.device)
        self.pinned = PinnedPool(self.context)
        # JAX's pool may grow into any free memory, so take little, and do without if refused.
        self._largest_staging = info.total_memory // 8
        with entered(self.context):
            flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING
            _, highest = cu("cuCtxGetStreamPriorityRange")
            self._streams = [cu("cuStreamCreateWithPriority", flags, highest) for _ in range(4)]
            self._pool = memory_pool(info.ordinal, _IDLE_STAGING_BYTES)
        self._uploads, self._snapshots, self._downloads, self._blocking = self._streams
        # What each stream's unfinished copies use, in order, whether or not a handle remains.
        self._in_flight: dict[int, deque[tuple[Event, Any]]] = {
            int(stream): deque() for stream in self._streams
        }
        self._lock = threading.Lock()

    def staging(self, nbytes: int, stream: Any) -> Staging | None:
        if self._pool is None or not 0 < nbytes <= self._largest_staging:
            return None
        try:
            with entered(self.context):
                address = int(cu("cuMemAllocFromPoolAsync", nbytes, self._pool, stream))
        except MemoryError:
            return None
        return Staging(self.context, address, stream)

    def start_upload(self, host: np.ndarray) -> tuple[Event, Landing]:
        """`host` is pinned."""
        stream = self._uploads
        landing = Landing(self, host, stream)
        with entered(self.context):
            if host.nbytes:
                cu("cuMemcpyHtoDAsync", landing.address, host.ctypes.data, host.nbytes, stream)
            return self._hold(stream, host, landing.being_written), landing

    def start_download(self, x: jax.Array, host: np.ndarray) -> Event:
        """`host` is pinned."""
        stream, xla_stream = self._downloads, self.xla.handle
        with entered(self.context):
            if x.nbytes == 0:
                return Event(stream)
            if staging := self.staging(x.nbytes, self._snapshots):
                source = address_after_producer(x, self._snapshots)
                # A short first piece gets the bus going while the rest is being staged.
                cuts = sorted({0, min(x.nbytes, _CHUNK_BYTES), x.nbytes})
                for start, end in pairwise(cuts):
                    staged, size = staging.address + start, end - start
                    cu("cuMemcpyDtoDAsync", staged, source + start, size, self._snapshots)
                    read = Event(self._snapshots)
                    read.precede(stream)
                    cu("cuMemcpyDtoHAsync", host.ctypes.data + start, staged, size, stream)
                done = self._hold(stream, host)
                staging.free_after(stream)
            else:
                source = address_after_producer(x, stream)
                cu("cuMemcpyDtoHAsync", host.ctypes.data, source, x.nbytes, stream)
                read = done = self._hold(stream, host)
            read.precede(xla_stream)
        return done

    def mark(self, x: jax.Array) -> Event:
        """An event that follows `x`'s producer, and whatever else XLA has been given."""
        stream = self.xla.handle
        if x.nbytes:
            address_after_producer(x, stream)
        with entered(self.context):
            return Event(stream)

    def upload(self, host: np.ndarray) -> jax.Array:
        """`host` is contiguous."""
        stream = self._blocking
        landing = Landing(self, host, stream)

        def move(offset: int, piece: np.ndarray) -> None:
            chunk = self._chunk(piece)
            chunk[:] = piece
            self._copy("cuMemcpyHtoDAsync", landing.address + offset, chunk.ctypes.data, chunk)

        self._in_pieces(move, host)
        return landing.finish()

    def download(self, x: jax.Array, host: np.ndarray) -> None:
        """`host` is contiguous."""
        x.block_until_ready()
        source = address_after_producer(x, self._blocking) if x.nbytes else 0

        def move(offset: int, piece: np.ndarray) -> None:
            chunk = self._chunk(piece)
            self._copy("cuMemcpyDtoHAsync", chunk.ctypes.data, source + offset, chunk)
            piece[:] = chunk

        self._in_pieces(move, host)
        if x.is_deleted():
            raise RuntimeError(
                "download: another thread deleted or donated the array meanwhile, so the values "
                "are not to be trusted. download_pending is safe from that."
            )

    def synchronize(self) -> None:
        self.xla.synchronize()
        with entered(self.context):
            for stream in self._streams:
                cu("cuStreamSynchronize", stream)
        self.release_finished()
        self.pinned.trim()

    def release_finished(self) -> None:
        with self._lock:
            for copies in self._in_flight.values():
                while copies and copies[0][0].is_done():
                    copies.popleft()

    def release_idle(self) -> None:
        self.release_finished()
        self.pinned.trim(keep=0)
        if self._pool is not None:
            cu("cuMemPoolTrimTo", self._pool, 0)

    def _hold(self, stream: Any, *used: Any) -> Event:
        self.release_finished()
        event = Event(stream)
        with self._lock:
            self._in_flight[int(stream)].append((event, used))
        return event

    def _chunk(self, piece: np.ndarray) -> np.ndarray:
        size = 1 << (piece.size - 1).bit_length()  # so that few sizes are ever allocated
        return self.pinned.array((size,), piece.dtype)[: piece.size]

    def _copy(self, function: str, destination: int, source: int, host: np.ndarray) -> None:
        with entered(self.context):
            cu(function, destination, source, host.nbytes, self._blocking)
            done = self._hold(self._blocking, host)  # the wait may be interrupted
        done.wait()
        self.release_finished()

    def _in_pieces(self, move: Callable[[int, np.ndarray], None], host: np.ndarray) -> None:
        flat = host.reshape(-1).view(np.uint8)
        step = _CHUNK_BYTES
        while step > _LEAST_CHUNK_BYTES and step * _THREADS > flat.size:
            step //= 2
        offsets = range(0, flat.size, step)
        pieces = [flat[offset : offset + step] for offset in offsets]
        threads = min(_THREADS, len(os.sched_getaffinity(0)), len(pieces))
        if threads <= 1:
            list(map(move, offsets, pieces))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(move, offsets, pieces))
