"""`python -m tenferro_jax`."""

import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

import tenferro_jax as tj
from tenferro_jax import _diagnosis
from tenferro_jax.__main__ import main
from tests.backends import has_gpu
from tests.programs import output_of, python_process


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
    monkeypatch.setattr(_diagnosis, "nvrtc", missing)
    monkeypatch.setitem(sys.modules, "cotengra", None)
    monkeypatch.setattr(tj, "einsum", lambda *_, **__: jnp.zeros(()))
    status, lines = report()
    assert status == 1
    assert lines["NVRTC"] == "PROBLEM: needs NVRTC. Run: pip install it"
    assert "Set TENFERRO_CACHE_DIR" in lines["kernel cache"]
    assert "pip install cotengra" in lines["cotengra"]
    assert lines["self-check"].startswith("PROBLEM: a wrong result for the permutation")


def test_a_driver_that_jax_does_not_use(monkeypatch, tmp_path):
    monkeypatch.setattr(_diagnosis, "local_capability", lambda: None)
    monkeypatch.setattr(_diagnosis, "_DRIVER_FILE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "")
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
    assert status == 1 and lines["self-check"] == lines["devices"]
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
