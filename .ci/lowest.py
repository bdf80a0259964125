"""Prints constraints for pip that hold each requirement in pyproject.toml to its lower bound."""

import re
import tomllib
from collections import defaultdict
from itertools import chain
from pathlib import Path

config = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
project = config["project"]
requirements = chain(
    config["build-system"]["requires"],
    project["dependencies"],
    *project["optional-dependencies"].values(),
)
bounds = defaultdict(list)
for requirement in requirements:
    if bound := re.fullmatch(r"([\w.-]+)[^;]*?>=\s*([\d.]+)[^;]*(;.*|)", requirement):
        name, version, marker = bound.groups()
        bounds[name, marker].append(version)
for (name, marker), versions in sorted(bounds.items()):
    # An extra may raise a bound, and CI installs the extras.
    version = max(versions, key=lambda text: list(map(int, text.split("."))))
    print(f"{name}=={version}{marker}")
