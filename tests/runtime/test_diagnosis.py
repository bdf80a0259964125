"""`python -m tenferro_jax`."""

import ctypes
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import tenferro_jax as tj
from tenferro_jax import _diagnosis
from tenferro_jax.__main__ import main
from tenferro_jax._runtime import compiler, device, libraries
from tests.support.backends import has_gpu, lowered_for_cuda
from tests.support.programs import output_of, python_process


@pytest.fixture
def report(capsys):
    def run():
        status = main([])
        lines = capsys.readouterr().out.splitlines()
        return status, {line[:14].strip(): line[14:] for line in lines}

    return run


def missing():
    raise RuntimeError("needs NVRTC. Run: pip install it")


def test_a_sound_installation(report):
    status, lines = report()
    assert status == 0
    assert lines["tenferro-jax"].startswith(tj.__version__)
    assert lines["self-check"].startswith("passed on our kernels" if has_gpu() else "passed as")
    assert lines["NVRTC"].startswith("13.")


def test_each_missing_piece_is_named_with_its_fix(report, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENFERRO_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(_diagnosis, "local_capability", lambda: 90)
    monkeypatch.setattr(libraries, "nvrtc", missing)
    monkeypatch.setitem(sys.modules, "cotengra", None)
    monkeypatch.setattr("autoray.__version__", "0.9.0")
    monkeypatch.setattr(tj, "einsum", lambda *_, **__: jnp.zeros(()))
    status, lines = report()
    assert status == 1
    assert lines["NVRTC"] == "PROBLEM: needs NVRTC. Run: pip install it"
    assert "Set TENFERRO_CACHE_DIR" in lines["kernel cache"]
    assert "pip install cotengra" in lines["cotengra"]
    assert "PROBLEM" not in lines["autoray"] and "autoray>=0.9.1" in lines["autoray"]
    assert lines["self-check"].startswith("PROBLEM: a wrong result for the permutation")


@pytest.fixture
def installed(monkeypatch):
    """Pretends that there is a GPU, and that each part is for this version of CUDA."""
    cached = libraries.nvrtc, libraries.load_cublas, compiler._toolchain_digest
    device.local_capability()  # so that it remembers the truth

    def install(plugin=13, driver=13, bindings=13, nvrtc=13):
        client = SimpleNamespace(platform_version=f"PJRT C API\ncuda {plugin}090")
        monkeypatch.setattr(device, "local_gpus", lambda: [SimpleNamespace(client=client)])
        monkeypatch.setattr(_diagnosis, "local_capability", lambda: 90)
        monkeypatch.setattr(libraries, "driver_version", lambda: driver)
        monkeypatch.setattr(libraries.metadata, "version", lambda _: f"{bindings}.0.1")
        monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", lambda: (0, nvrtc, 0))
        for function in cached:
            function.cache_clear()

    yield install
    for function in cached:
        function.cache_clear()


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (["plugin"], "JAX's plugin is for CUDA 12. Run: pip uninstall jax-cuda12-plugin"),
        (["driver"], "driver is for CUDA 12. Update the driver to 580 or newer. To run without"),
        (["plugin", "driver"], "plugin is for CUDA 12. Update the driver to 580 or newer. Run"),
        (["bindings"], "cuda-python is for CUDA 12. Run: .*; pip install 'tenferro-jax"),
        (["nvrtc"], "NVRTC is for CUDA 12. Run: pip uninstall .*nvidia-cuda-nvrtc-cu12"),
    ],
)
def test_cuda_12_is_one_error(report, installed, monkeypatch, parts, cause):
    def lower():
        return lowered_for_cuda(tj.transpose, jax.ShapeDtypeStruct((12, 1213), "float32"))

    installed(**dict.fromkeys(parts, 12))
    with pytest.raises(RuntimeError, match=cause) as error:
        lower()
    monkeypatch.setattr(_diagnosis, "_self_check", lower)
    monkeypatch.setattr(libraries, "load_cublas", libraries.require_cuda13)
    status, lines = report()
    problems = [line for line in lines.values() if line.startswith("PROBLEM")]
    assert status == 1 and problems == [f"PROBLEM: {error.value}"]


def test_only_the_cublas_that_the_handler_opens_will_do(installed, monkeypatch):
    def only_12(name):
        raise OSError(f"{name}: cannot open shared object file")

    installed()
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", lambda _: None)
    monkeypatch.setattr(ctypes, "CDLL", only_12)
    with pytest.raises(RuntimeError, match=r"cuBLAS 13 .*libcublasLt.so.13.*\[cuda13\]"):
        libraries.load_cublas()


@pytest.mark.gpu
def test_the_real_plugin_and_driver_tell_their_versions(monkeypatch):
    monkeypatch.setattr(libraries, "_CUDA", 99)
    with pytest.raises(
        RuntimeError, match=r"driver is for CUDA 1\d and JAX's plugin is for CUDA 13"
    ):
        libraries.require_cuda13()


def test_a_filled_cache_may_be_read_only(monkeypatch, tmp_path):
    def refuse(**_):
        raise PermissionError

    (tmp_path / "kernels-v1").mkdir()
    monkeypatch.setenv("TENFERRO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_diagnosis.tempfile, "TemporaryFile", refuse)
    assert _diagnosis._cache().is_problem
    (tmp_path / "kernels-v1" / "a.cubin").touch()
    text, is_problem = _diagnosis._cache()
    assert not is_problem and "1 kernels" in text and "read-only" in text


def test_a_driver_that_jax_does_not_use(monkeypatch, tmp_path):
    monkeypatch.setattr(_diagnosis, "local_capability", lambda: None)
    monkeypatch.setattr(_diagnosis, "_DRIVER_FILE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "")
    monkeypatch.setattr(libraries, "driver_version", lambda: 12)
    monkeypatch.setattr(device, "local_gpus", list)
    with pytest.raises(RuntimeError, match=r"driver is for CUDA 12. Update the driver to 580"):
        _diagnosis._gpu()
    monkeypatch.setattr(libraries, "driver_version", lambda: 13)
    text, is_problem = _diagnosis._gpu()
    assert is_problem and "[cuda13]" in text
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    text, is_problem = _diagnosis._gpu()
    assert not is_problem and "JAX_PLATFORMS=cpu" in text


def test_a_platform_that_jax_cannot_start(report, monkeypatch):
    def no_backend():
        raise AssertionError

    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setattr(_diagnosis.jax, "devices", no_backend)
    status, lines = report()
    assert status == 1 and lines["self-check"] == "not checked: see devices"
    assert "JAX_PLATFORMS=cuda" in lines["devices"] and "[cuda13]" in lines["devices"]


@pytest.mark.skipif(sys.platform != "linux", reason="the handlers are built on Linux only")
def test_sources_that_hide_the_installed_package_use_its_handlers(tmp_path):
    from tenferro_jax._runtime import _ffi

    program = """
import os, sys
sys.meta_path[:] = [x for x in sys.meta_path if isinstance(x, type)]  # no editable install
import jax, opt_einsum
others = [x for x in sys.path if not os.path.isdir(os.path.join(x, "tenferro_jax"))]
sys.path[:] = sys.argv[1:] + others
try:
    import tenferro_jax
    print(tenferro_jax.__file__, tenferro_jax.cuda.include_dir())
except ImportError as error:
    print(error)
"""
    clone, site = (tmp_path / name / "tenferro_jax" for name in ("clone", "site"))
    shutil.copytree(Path(tj.__file__).parent, clone, ignore=shutil.ignore_patterns("*.so"))
    (site / "_runtime").mkdir(parents=True)
    shutil.copy(_ffi.__file__, site / "_runtime")
    alone, hiding = (
        python_process(program, *folders)
        for folders in ([clone.parent], [clone.parent, site.parent])
    )
    assert "has not been built for this Python. In the clone, run: pip" in output_of(alone)
    assert output_of(hiding).split() == [str(clone / "__init__.py"), str(site / "include")]
