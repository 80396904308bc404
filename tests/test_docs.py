"""The docs' Python snippets run, their links lead somewhere, and the reference has every schema."""

import doctest
import re
import textwrap
from pathlib import Path

import pytest
import torch

import quantops
from quantops._registry import overloads
from tests.oracle.groups import ALL_FORMATS
from tests.support.formats import ACTIVATIONS, GATED_ACTIVATIONS, LAYOUTS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def page_name(page):
    return page.name


def blocks(page, language):
    """Each block is preceded by blank lines, so that tracebacks give the page's own line numbers."""
    text = page.read_text()
    fences = (fence for fence in FENCE.finditer(text) if fence[1] == language)
    return ["\n" * text.count("\n", 0, fence.start(2)) + textwrap.dedent(fence[2]) for fence in fences]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=page_name)
def test_snippets_run(page, tmp_path, monkeypatch):
    """A page's snippets run in order, and later ones may use the names of earlier ones."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for snippet in blocks(page, "python"):
        exec(compile(snippet, page, "exec"), namespace)  # noqa: S102 (the repository's own pages)


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks" / "TABLES.md"],
    ids=page_name,
)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^):\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def documented_schemas():
    text = "".join(blocks(ROOT / "docs" / "operators.md", "text"))
    schemas = re.findall(r"^(\w+)(\(.*?\)) -> ([^\n]+)", text, re.MULTILINE | re.DOTALL)
    return {
        name: (" ".join(arguments.split()), re.findall(r"\w+", results))
        for name, arguments, results in schemas
    }


def dtype_numbers():
    """Schemas print a default dtype as its number, which is also what TorchScript passes for one."""
    dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    graph = torch._C.Graph()
    return {name: graph.insertConstant(dtype).toIValue() for name, dtype in dtypes.items()}


def test_reference_has_every_schema():
    numbers = dtype_numbers()
    documented = {
        name: (re.sub(r"(?<=dtype=)\w+", lambda dtype: str(numbers[dtype[0]]), arguments), results)
        for name, (arguments, results) in documented_schemas().items()
    }
    registered = {}
    for schema in (op._schema for op in overloads() if op._overloadname == "default"):
        name, arguments = re.match(r"quantops::(\w+)(.*) ->", str(schema)).groups()
        registered[name] = (arguments, [result.name for result in schema.returns])
    assert documented == registered


@pytest.mark.parametrize(
    "name", sorted({op.overloadpacket.__name__ for op in overloads()} - {"diffusion_residual_gate_add"})
)
def test_docstring_has_an_example_that_runs(name):
    (example,) = doctest.DocTestFinder().find(
        getattr(quantops, name), globs={"torch": torch, "quantops": quantops}
    )
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > 0 and outcome.failed == 0


def test_editors_are_offered_every_name():
    offered = set(re.findall(r'"(\w+)"', (ROOT / "quantops" / "ops" / "names.py").read_text()))
    rules = (rule for format in ALL_FORMATS.values() for rule in format.rules)
    assert offered == {*ALL_FORMATS, *rules, *LAYOUTS, *ACTIVATIONS, *GATED_ACTIVATIONS, "softmax"}
