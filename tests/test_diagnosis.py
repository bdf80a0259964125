"""`python -m tenferro_jax`."""

import sys

import jax.numpy as jnp
import pytest

import tenferro_jax as tj
from tenferro_jax import _diagnosis
from tenferro_jax.__main__ import main
from tests.backends import has_gpu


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
