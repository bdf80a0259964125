"""The README and the docs: their examples run, and the files, names and links in them exist."""

import io
import re
import tomllib
from contextlib import redirect_stdout
from functools import cache

import jax
import pytest

from tests.support import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
NEEDS_CUDA = "docs/extensions.md"  # in part, so tests/cuda/test_extension.py runs it

CODE_FOLDERS = "tenferro_jax", "ffi", "tests", "benchmarks", "fuzz", "examples"
PATH = re.compile(r"[\w.-]+(/[\w.-]+)+/?|\w+/|[\w-]+\.(py|cuh|cc|h|md|toml|sh|json|svg)")
NOT_OUR_FILES = {"cuda.h", "cuda_fp16.h", "cuda_bf16.h", "cuComplex.h", "examples/..."}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

every_page = pytest.mark.parametrize("page", PAGES)


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(text, language):
    return [code for kind, code in FENCED.findall(text) if kind == language]


def prose(page):
    return FENCED.sub("", read(page))


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def tree():
    nested = [
        path for folder in (*CODE_FOLDERS, "docs", ".ci") for path in (ROOT / folder).rglob("*")
    ]
    # A stale __pycache__ must not keep a folder that has moved alive.
    files = [x for x in (*ROOT.iterdir(), *nested) if x.is_file() and x.suffix != ".pyc"]
    return [path.relative_to(ROOT) for path in files]


def exists(name):
    """A page may name a file or folder from the root, or by the end of its path."""
    return any(f"/{name.rstrip('/')}/" in f"/{path.as_posix()}/" for path in tree())


@cache
def run_page(page):
    """The names that a page's examples define and what they print, under JAX's default dtypes."""
    names = {}
    with jax.enable_x64(False), redirect_stdout(io.StringIO()) as printed:
        for number, code in enumerate(blocks(read(page), "python"), 1):
            exec(compile(code, f"example {number} of {page}", "exec"), names)
    return names, printed.getvalue()


@every_page
def test_a_page_opens_with_its_purpose_and_its_examples_run(page):
    assert re.match(r"# .+\n\n[A-Z]", read(page)), "the title must be followed by a sentence"
    opening = blocks("\n## ".join(read(page).split("\n## ")[:2]), "python")
    assert opening, "there must be an example by the end of the first section"
    assert re.search(r"^\s*assert ", opening[0], re.MULTILINE), "it must check its result"
    if page != NEEDS_CUDA:
        run_page(page)


def test_the_readme_example_explains_its_kernels():
    names, printed = run_page("README.md")
    assert names["value"] == 64 * 4 * 4096
    assert "tiled contraction" in printed


def test_the_example_of_accelerate_makes_one_network():
    names, printed = run_page("docs/existing-programs.md")
    assert names["value"] == 2**19
    assert "planned as one network" in printed


def test_the_example_of_networks_fuses_its_gates():
    _, schedule = run_page("docs/networks.md")
    assert "small contractions" in schedule
    assert schedule.count("tiled contraction") == 3 or "for sm_90" not in schedule


def test_the_examples_of_scaling_give_their_values():
    names, _ = run_page("docs/scaling.md")
    assert names["value"] == 32**6
    assert [x.sum() for x in names["results"]] == [64 * 8 * 8] * 2


def test_the_exported_example_holds_our_call():
    names, _ = run_page("docs/install.md")
    assert b"tenferro_launch" in names["artefact"]


def test_the_architecture_quotes_the_strategy_of_its_example():
    names, printed = run_page("docs/architecture.md")
    if names["tj"].explain(lambda: None).arch == "sm_90":
        assert printed.strip() in code_spans("docs/architecture.md")


@pytest.mark.jax_free
@every_page
def test_the_files_and_modules_that_a_page_names_exist(page):
    text = " ".join([*code_spans(page), *blocks(read(page), "sh")])
    paths = {word for word in text.split() if PATH.fullmatch(word)} - NOT_OUR_FILES
    assert [path for path in paths if not exists(path)] == []

    modules = {x.replace(".", "/") for x in re.findall(r"python\s-m\s([\w.]+)", text)} - {"build"}
    assert [x for x in modules if not (exists(f"{x}.py") or exists(f"{x}/__main__.py"))] == []


@pytest.mark.jax_free
@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_a_pages_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.jax_free
def test_the_names_in_the_architecture_are_in_the_code():
    sources = [x for x in tree() if x.parts[0] in ("tenferro_jax", "ffi")]
    text = " ".join(f"{x} {read(x)}" for x in sources if x.suffix in (".py", ".cuh", ".cc", ".h"))
    names = set(filter(str.isidentifier, code_spans("docs/architecture.md")))
    assert names - set(re.findall(r"\w+", text)) == set()


@pytest.mark.jax_free
def test_the_architecture_gives_the_linters_order_of_imports():
    contracts = tomllib.loads(read("pyproject.toml"))["tool"]["importlinter"]["contracts"]
    orders = [
        f"{contract['containers'][0].split('.')[-1]}: {' > '.join(contract['layers'])}\n"
        for contract in contracts
        if contract["type"] == "layers"
    ]
    assert "".join(orders) in blocks(read("docs/architecture.md"), "text")
