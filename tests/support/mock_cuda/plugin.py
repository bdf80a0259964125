"""A pytest plugin that makes JAX's CPU devices pass for GPUs, on the driver in driver.cc.

It changes the whole process, so cuda/test_mock.py starts one for it.
"""

import ctypes
import hashlib
import os
import re
from ctypes import CFUNCTYPE, c_int, c_void_p, py_object
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from jax.extend.mlir import ir

from tenferro_jax._runtime.compiler import Cubin
from tenferro_jax.cuda._kernel.interpreter import toolchain
from tenferro_jax.cuda._kernel.interpreter.launcher import entry_source, one_at_a_time, run_grid
from tests.support import shim
from tests.support.mock_cuda import build_library

LIBRARY = Path(os.environ["TENFERRO_MOCK_CUDA"])
shim.launcher()  # cublas.cc and the kernels need the runtime
driver = ctypes.CDLL(str(LIBRARY))
cublas_lt = ctypes.CDLL(build_library("cublas.cc", LIBRARY.with_name("libcublasLt.so.13")))
cublas = ctypes.CDLL(build_library("cublas.cc", LIBRARY.with_name("libcublas.so.13")))

_kernels = []  # image, source and name
_IMAGE = re.compile(r'image = ("[^"]*")').findall


@CFUNCTYPE(c_int, c_void_p)
def _identify(image):
    def matches(content):  # the header first, so as not to read past a shorter image
        return all(ctypes.string_at(image, n) == content[:n] for n in (64, len(content)))

    return next(number for number, (content, *_) in enumerate(_kernels) if matches(content))


@cache
def _built_for_host(number):
    """The driver is not told where buffers end, so the interpreter's checks cannot be used."""
    _, source, name = _kernels[number]
    text = f'#include "builtins.h"\n{source}\n{entry_source(name)}'
    return toolchain.load_library(toolchain.build_library(text, *toolchain.KERNEL_FLAGS))


@CFUNCTYPE(None, c_int, c_void_p, c_void_p)
def _launch(number, config, parameters):
    _, source, _ = _kernels[number]
    *extents, shared_bytes = (ctypes.c_uint * 7).from_address(config)
    grid, block = tuple(extents[:3]), extents[3:]
    with one_at_a_time:
        if not isinstance(source, str):  # one of ours
            launch = source._replace(grid=grid, shared_bytes=shared_bytes)
            return shim.launch_raw(launch, parameters, [(0, 2**64 - 1)])
        kernel = _built_for_host(number)
        assert run_grid(shim.launcher(), kernel, parameters, [], grid, block, 0, False) is None


def stand_in(module, kernels):
    """Gives each cubin in a module's text, in order, a source and a kernel's name."""
    images = (bytes(ir.Attribute.parse(text, ir.Context()).value_bytes) for text in _IMAGE(module))
    _kernels.extend((image, *kernel) for image, kernel in zip(images, kernels, strict=True))


def _remember_sources(programs):
    for_arch = programs.Source.for_arch

    def remembering(source, arch):
        image = for_arch(source, arch)
        macros = [x[2:].replace("=", " ", 1) for x in source.options if x.startswith("-D")]
        text = "".join(f"#define {macro}\n" for macro in macros) + source.text
        _kernels.append((image.content, text, source.name))
        return image

    programs.Source.for_arch = remembering


def _leave_to_the_shim(link):
    """For direct launches. A kernel's source stands in for its cubin."""
    load = link.Link.load

    def remembering(self, launch, arch):
        _kernels.append((stand_in_cubin(launch.source).image, launch, launch.name))
        return load(self, launch, arch)

    def stand_in_cubin(source, *_):
        digest = hashlib.sha256(source.encode()).hexdigest()
        return Cubin(digest, digest.encode())

    link.Link.load, link.cubin_for = remembering, stand_in_cubin
    link.compile_in_background = lambda *_: None


def _register_on_cpu(jax, module):
    address_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_void_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    driver.mock_execute_on_cpu.restype = c_void_p
    jax.ffi.register_ffi_type("CallSite", module.tenferro_call_site, platform="cpu")
    for slot, (name, stages) in enumerate(module.tenferro_targets.items()):
        handlers = (c_void_p(address_of(stages[x], None)) for x in ("initialize", "execute"))
        execute = jax.ffi.pycapsule(driver.mock_execute_on_cpu(slot, *handlers))
        jax.ffi.register_ffi_target(
            name, {"instantiate": stages["instantiate"], "execute": execute}, platform="cpu"
        )


def pytest_sessionstart():
    import jax
    from jax.interpreters import mlir

    from tenferro_jax._runtime import _ffi, calls, device
    from tenferro_jax.cuda._device import copies as _copies
    from tenferro_jax.cuda._device import devices as _devices
    from tenferro_jax.cuda._device import xla_stream as _xla
    from tenferro_jax.cuda._direct import link as _link
    from tenferro_jax.cuda._kernel import primitive as _primitive
    from tenferro_jax.cuda._kernel import programs as _programs

    cpus = jax.devices("cpu")
    with mock.patch.object(
        device, "local_gpus", lambda: [SimpleNamespace(compute_capability="9.0")]
    ):
        device.local_capability.cache_clear()  # conftest.py has asked already
        device.local_capability()
    calls.load_cublas = lambda: None
    _devices.local_gpus = lambda: cpus
    _copies.address_after_producer = lambda x, _: _ffi.dlpack_address(x.__dlpack__())
    _link.address_after_producer = _xla.address_after_producer = _copies.address_after_producer
    _leave_to_the_shim(_link)
    mlir.register_lowering(_primitive.kernel_p, _primitive._on_cuda, "cpu")
    _register_on_cpu(jax, _ffi)
    _remember_sources(_programs)
    for name, callback in (("mock_identify", _identify), ("mock_launch", _launch)):
        c_void_p.in_dll(driver, name).value = ctypes.cast(callback, c_void_p).value
