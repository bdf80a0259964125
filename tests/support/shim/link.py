"""Stands in for cuda/_direct/link.py and the queue of ffi/, with the kernels on the shim."""

import ctypes
import threading
from itertools import accumulate
from math import prod
from types import SimpleNamespace
from weakref import WeakSet

import jax
import numpy as np

from tests.support import shim

BYTE = np.dtype("uint8")


def _at(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), BYTE)


class ShimQueue:
    """Launches run at once. Memory is poisoned and guarded, and a dropped buffer is unknown."""

    def __init__(self):
        self.live, self.launches, self.waits = WeakSet(), 0, 0
        self._lock = threading.RLock()

    def allocate(self, nbytes):
        with self._lock:
            self.live.add(memory := shim.Guarded(nbytes, BYTE))
        return memory

    def zero(self, address, nbytes):
        _at(address, nbytes)[:] = 0

    def upload(self, address, host):
        _at(address, host.nbytes)[:] = host.reshape(-1).view(BYTE)

    def download(self, host, address):
        self.waits += 1
        host.view(BYTE)[:] = _at(address, host.nbytes)

    def launch(self, kernel, grid, shared_bytes, addresses, *constants):
        launch = kernel._replace(grid=(*grid, 1), shared_bytes=shared_bytes, constants=constants)
        with self._lock:
            self.launches += 1
            owners = [self._owner(address) if address else None for address in addresses]
            views = [
                x and SimpleNamespace(address=address, array=x.array[address - x.address :])
                for x, address in zip(owners, addresses, strict=True)
            ]
            shim.run_launch(launch, views)
        assert all(x.intact() for x in owners if x), "a kernel wrote outside its results"

    def _owner(self, address):
        (owner,) = (x for x in self.live if x.address <= address <= x.address + x.array.size)
        return owner

    def program(self, stages, fixed, results):
        def run(operands):
            addresses, held = [*operands, *fixed[len(operands) :]], {}
            for allocations, kernel, grid, shared_bytes, slots, constants in stages:
                for slot, nbytes, is_zeroed in allocations:
                    held[slot] = self.allocate(nbytes)
                    addresses[slot] = held[slot].address
                    self.zero(addresses[slot], nbytes * is_zeroed)
                self.launch(kernel, grid, shared_bytes, [addresses[i] for i in slots], *constants)
            return [held.pop(slot, None) or self.allocate(0) for slot in results]

        return SimpleNamespace(run=run)


class ShimLink:
    def __init__(self):
        self.queue, self.exports, self._copies = ShimQueue(), 0, {}

    def expect(self, launches, arch):
        pass

    def load(self, launch, arch):
        return launch

    def readable(self, array):
        memory = self.queue.allocate(array.nbytes)
        self.queue.upload(memory.address, np.array(array))
        self._copies.setdefault(id(array), []).append(memory)
        return array, memory.address

    def hold_while_read(self, array):
        self._copies[id(array)].pop(0)

    def exported(self, address, shapes, dtype):
        self.exports += 1
        ends = list(accumulate(map(prod, shapes)))
        flat = _at(address, ends[-1] * dtype.itemsize).copy().view(dtype)
        with jax.enable_x64(True), jax.default_device(None):
            return jax.device_put(list(map(np.reshape, np.split(flat, ends[:-1]), shapes)))
