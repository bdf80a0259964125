"""Records a release: `python -m tests.released COMMIT CHECKOUT [PATTERN]`.

The package that Python imports must be that of CHECKOUT. It writes the files that are missing, or
those of them whose names match PATTERN.
"""

import json
import pickle
import re
import sys
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import jax

import tenferro_jax as tj
from tests import released
from tests.released import tensors


def is_shown(member, docs):
    """As `x.member`, or at the start of a code span."""
    return member.startswith("_") or re.search(rf"[.`]{member}\b", docs)


def names(checkout):
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    docs = "".join(page.read_text() for page in pages)
    members = released.members().items()
    shown = {name: x for name, x in members if is_shown(name.rpartition(".")[2], docs)}
    entries = {
        name: x if name.endswith("._fields") else released.parameters(x)
        for name, x in sorted((released.exports() | shown).items())
    }
    entries |= released.flags(checkout)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in entries.items())
    return f"{{\n{lines}\n}}\n".encode()


def exported(program):
    allow = jax.export.DisabledSafetyCheck
    checks = [allow.platform(), *map(allow.custom_call, ("tenferro_launch", "tenferro_gemm"))]
    export = jax.export.export(jax.jit(program), platforms=["cuda"], disabled_checks=checks)
    return export(*released.OPERANDS).serialize()


def pickled(make):
    """The object, and then its description. That comes second, since asking fills caches."""
    with jax.enable_x64(True):
        thing = make()
        return pickle.dumps(thing, 4) + pickle.dumps(tensors.describe(thing), 4)


def sources(package):
    return {file.relative_to(package): file.read_bytes() for file in package.rglob("*.py")}


def main(commit, checkout, pattern="*"):
    if sources(imported := Path(tj.__file__).parent) != sources(checkout / "tenferro_jax"):
        sys.exit(f"{imported} is not the package of {checkout}")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    files = {f"{commit}.json": partial(names, checkout)}
    for program in released.PROGRAMS:
        files[f"{commit}-{program.__name__}.jaxexport"] = partial(exported, program)
    for name, make in tensors.RECIPES.items():
        files[f"pickles/{commit}-{name}.pickle"] = partial(pickled, make)
    for name, content in files.items():
        if fnmatch(name, pattern) and not (file := released.HERE / name).exists():
            file.write_bytes(content())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
