"""What `python -m tenferro_jax` looks at. Whatever is missing comes with its fix."""

import os
import platform
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import tenferro_jax as tj
from tenferro_jax._autoray import switchable_autoray
from tenferro_jax._runtime import libraries
from tenferro_jax._runtime.cache import FORMAT_VERSION, cache_root
from tenferro_jax._runtime.device import current_target, local_capability

_DRIVER_FILE = Path("/dev/nvidiactl")


class Finding(NamedTuple):
    text: str
    is_problem: bool = False


def findings() -> Iterator[tuple[str, Finding]]:
    looks: dict[str, Callable[[], Finding]] = {
        "tenferro-jax": lambda: Finding(f"{tj.__version__} in {Path(tj.__file__).parent}"),
        "Python": lambda: Finding(f"{platform.python_version()} on {platform.platform()}"),
        "JAX": lambda: Finding(f"jax {jax.__version__}, jaxlib {metadata.version('jaxlib')}"),
        "devices": _devices,
        "GPU": _gpu,
        "NVRTC": partial(_cuda_library, _nvrtc),
        "cuBLAS": partial(_cuda_library, _cublas),
        **{name: partial(_package, name) for name in ("opt_einsum", "cotengra")},
        "autoray": _autoray,
        "kernel cache": _cache,
        "self-check": _self_check,
    }
    reported: dict[str, str] = {}
    for topic, look in looks.items():
        try:
            finding = look()
        except Exception as error:  # one broken piece must not hide the others
            finding = Finding(str(error).partition("\n")[0] or repr(error), is_problem=True)
        if finding.is_problem and (first := reported.setdefault(finding.text, topic)) != topic:
            finding = Finding(f"not checked: see {first}")
        yield topic, finding


def _started_devices() -> list[Any]:
    try:
        return jax.devices()
    except (RuntimeError, AssertionError) as error:
        if not (platforms := os.environ.get("JAX_PLATFORMS")):
            raise
        reason = str(error).partition("\n")[0] or "it finds no such device"
        raise RuntimeError(
            f"JAX cannot start with JAX_PLATFORMS={platforms} ({reason}). Unset it, or for a GPU "
            f"run: {libraries.INSTALL}"
        ) from error


def _devices() -> Finding:
    kinds = Counter(device.device_kind for device in _started_devices())
    return Finding(", ".join(f"{count} x {kind}" for kind, count in kinds.items()))


def _gpu() -> Finding:
    if local_capability() is not None:
        libraries.require_cuda13()
        return Finding(f"kernels are compiled for {current_target().arch}")
    for name, hides in (
        ("JAX_PLATFORMS", lambda value: value and "cuda" not in value and "gpu" not in value),
        ("CUDA_VISIBLE_DEVICES", lambda value: value in ("", "-1")),
    ):
        if hides(value := os.environ.get(name)):
            return Finding(f"none, as {name}={value}; unset it to use one. Ops run as plain JAX.")
    if not _DRIVER_FILE.exists():
        return Finding("none, so ops run as plain JAX. Kernels need Linux and an NVIDIA driver.")
    libraries.require_cuda13({libraries.DRIVER: libraries.driver_version()})
    return Finding(
        f"there is an NVIDIA driver, but JAX finds no GPU. Run: {libraries.INSTALL}. "
        "If that has been done, see whether nvidia-smi finds one.",
        is_problem=True,
    )


def _cuda_library(describe: Callable[[], str]) -> Finding:
    try:
        return Finding(describe())
    except RuntimeError:
        if local_capability() is not None:
            raise
        return Finding(
            f"version 13 not found, and not needed with no GPU. For one, run: {libraries.INSTALL}"
        )


def _nvrtc() -> str:
    _, major, minor = libraries.nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def _cublas() -> str:
    libraries.load_cublas()
    try:
        return metadata.version("nvidia-cublas")
    except metadata.PackageNotFoundError:
        return "the system's"


def _package(name: str) -> Finding:
    """None of them is needed before its feature is used."""
    try:
        return Finding(import_module(name).__version__)
    except ImportError:
        return Finding(f"not found. Run: pip install {name}")


def _autoray() -> Finding:
    finding = _package("autoray")
    if not finding.text.startswith("not found"):
        try:
            switchable_autoray()
        except ImportError as error:  # nothing else needs the newer one
            return Finding(str(error))
    return finding


def _cache() -> Finding:
    root = cache_root()
    folder = root / f"kernels-v{FORMAT_VERSION}"
    sizes = [file.stat().st_size for file in folder.glob("*.cubin") if os.access(file, os.R_OK)]
    content = f"{root}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if sizes:
            return Finding(f"{content}; read-only, so new kernels are not kept")
        return Finding(
            f"{root} cannot be written ({error.strerror}). Set TENFERRO_CACHE_DIR to a folder "
            "that can.",
            is_problem=True,
        )
    return Finding(content)


def _self_check() -> Finding:
    """One case for each main route. Small integers make every sum exact."""
    _started_devices()
    rng = np.random.default_rng(0)
    cases: dict[str, tuple[Any, ...]] = {
        "permutation": ("abc->cab", (30, 40, 50)),
        "gate": ("Bb,abc->aBc", (4, 4), (300, 4, 500)),
        "matrix product": ("ab,bc->ac", (1024, 1024), (1024, 1024)),
        "network": ("ab,bc,cd,da->", *[(6, 6)] * 4),
    }
    for name, (spec, *shapes) in cases.items():
        operands = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
        result = jax.jit(partial(tj.einsum, spec, precision="highest"))(*operands)
        if not np.array_equal(result, np.einsum(spec, *operands, optimize=True)):
            return Finding(
                f"a wrong result for the {name}. Delete the kernel cache and try again; if it "
                "stays wrong, report it with this output.",
                is_problem=True,
            )
    route = "on our kernels" if jax.default_backend() == "gpu" else "as plain JAX"
    return Finding(f"passed {route}: {', '.join(cases)}")
