"""What pyproject.toml asks pip for, on each version of Python."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support import ROOT

pytestmark = pytest.mark.jax_free

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
BUILD = CONFIG["build-system"]["requires"]
# The first jaxlib that we support and that has wheels for each Python.
OLDEST_JAXLIB = {**dict.fromkeys(["3.11", "3.12", "3.13", "3.14"], "0.10.2"), "3.15": "0.11.1"}

every_python = pytest.mark.parametrize("python", OLDEST_JAXLIB)


def on(python, lines):
    environment = {"python_version": python, "sys_platform": "linux"}
    return [x for x in map(Requirement, lines) if not x.marker or x.marker.evaluate(environment)]


def installed(python, *extras):
    """The requirements of the package with these extras, and with the extras that they name."""
    project = CONFIG["project"]
    lines = [line for extra in extras for line in project["optional-dependencies"][extra]]
    found = on(python, project["dependencies"] + lines)
    named = [extra for x in found if x.name == project["name"] for extra in x.extras]
    return found + (installed(python, *named) if named else [])


def versions_of(name, requirements):
    return SpecifierSet(",".join(str(x.specifier) for x in requirements if x.name == name))


@every_python
@pytest.mark.parametrize("extra", ["nvrtc", "cuda13"])
def test_it_installs_beside_the_autoray_that_pennylane_pins(python, extra):
    assert "0.8.4" in versions_of("autoray", installed(python, extra))


@pytest.mark.parametrize("extra", ["examples", "test"])
def test_the_extras_that_use_autoray_backend_ask_for_its_autoray(extra):
    versions = versions_of("autoray", installed("3.11", extra))
    assert "0.9.1" in versions and "0.9.0" not in versions


@every_python
def test_a_build_uses_the_oldest_jaxlib_that_it_will_run_on(python):
    assert versions_of("jaxlib", on(python, BUILD)) == f"=={OLDEST_JAXLIB[python]}"
    assert versions_of("jax", installed(python, "cuda13")) == f">={OLDEST_JAXLIB[python]}"


@pytest.mark.parametrize("python", list(OLDEST_JAXLIB)[1:])  # 3.11's wheel is not abi3
def test_a_wheel_fits_no_python_whose_jaxlib_may_be_older_than_its_headers(python):
    settings = CONFIG["tool"]["scikit-build"]
    overrides = [
        x for x in settings["overrides"] if python in SpecifierSet(x["if"]["python-version"])
    ]
    tag = [settings, *overrides][-1]["wheel"]["py-api"]
    assert OLDEST_JAXLIB[tag.replace("cp3", "3.")] == OLDEST_JAXLIB[python]


@every_python
def test_the_lowest_versions_in_ci_meet_every_requirement(python):
    printed = subprocess.check_output([sys.executable, ROOT / ".ci/lowest.py"], text=True)
    pins = [(x.name, str(x.specifier).removeprefix("==")) for x in on(python, printed.splitlines())]
    assert len(dict(pins)) == len(pins)
    assert {("autoray", "0.9.1"), ("jax", OLDEST_JAXLIB[python])} <= set(pins)
    requirements = on(python, BUILD) + installed(python, "test", "cuda13")
    assert [pin for pin in pins if pin[1] not in versions_of(pin[0], requirements)] == []
