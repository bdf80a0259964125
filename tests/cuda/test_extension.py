"""The example extension, built against the installed package, and the guide's snippets."""

import os
import re
import subprocess
import sys
import warnings
from types import ModuleType

import jax
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax.testing import SkippedContext
from tests.support import ROOT
from tests.support.backends import has_gpu

EXAMPLE = ROOT / "examples" / "extension"
GUIDE = (ROOT / "docs" / "extensions.md").read_text("utf-8")


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.mark.slow
def test_the_example_builds_and_runs(tmp_path):
    flags = ["--no-build-isolation", "--no-deps", "--no-index"]
    flags += ["--config-settings=cmake.build-type=None"]  # not optimising halves the time
    run("-m", "pip", "install", *flags, "--target", tmp_path, EXAMPLE)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    output = run("-B", "-m", "pytest", "-pno:cacheprovider", EXAMPLE / "tests", PYTHONPATH=path)
    assert ("4 passed" if has_gpu() else "1 passed, 3 skipped") in output


@pytest.mark.jax_free
def test_the_guides_extension_snippets_are_the_examples_own_lines():
    text = (EXAMPLE / "covariance.cc").read_text() + (
        EXAMPLE / "covariance/__init__.py"
    ).read_text()
    shown = [*snippets("cpp"), *(code for code in snippets("python") if "covariance" in code)]
    assert len(shown) == 2
    for line in "".join(shown).splitlines():
        assert line.strip() in text or line.strip().startswith("// ...")


def test_the_guides_snippets_run_and_it_quotes_a_real_fault():
    left_out, names = re.compile(r"covariance|session\(\)"), {}
    with jax.enable_x64(False), warnings.catch_warnings(action="error", category=SkippedContext):
        exec("".join(code for code in snippets("python") if not left_out.search(code)), names)
        x, y = names["x"], tj.cuda.Out(1001, "float32", zero=True)
        with tj.cuda.interpret(), pytest.raises(tj.cuda.KernelError) as raised:
            names["kernel"](2.0, x, y, 1001, grid=4, block=256)
    assert snippets("text") == [f"{raised.value}\n"]


@pytest.mark.gpu
def test_the_guides_transfers_run():
    (code,) = (code for code in snippets("python") if "session()" in code)
    exec(code, {"jax": jax, "np": np, "tj": tj})


def test_a_module_that_cannot_be_registered_is_refused():
    module = ModuleType("impostor")
    with pytest.raises(TypeError, match="calls tenferro::Export"):
        tj.cuda.register_extension(module)
    module.tenferro_targets = {"tenferro_launch": {}}
    with pytest.raises(ValueError, match=r"'tenferro_launch', which .*_ffi has registered"):
        tj.cuda.register_extension(module)
