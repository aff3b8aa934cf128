"""The layers of the package, and what scripts may use of it."""

import ast
import graphlib
import re

import pytest

import knowstream as ks
from helpers import ROOT
from knowstream.cli.scripts import FURTHER_SCRIPTS, SCRIPTS

PACKAGE = ROOT / "common/knowstream"
LAYERS = [
    "version",
    "dependencies",
    "hashing",
    "errors",
    "data",
    "cases",
    "model",
    "run",
    "results",
    "report",
    "pictures",
    "cli",
]
FILES = [ROOT / file for file in (SCRIPTS | FURTHER_SCRIPTS).values()]
API = (ROOT / "docs/api.md").read_text().replace("```", "`")


def imports(file):
    """The modules of the package that a file imports, anywhere in it."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                path = ROOT / "common" / f"{node.module}.{alias.name}".replace(".", "/")
                is_module = path.is_dir() or path.with_suffix(".py").is_file()
                names.add(f"{node.module}.{alias.name}" if is_module else node.module)
    return {name for name in names if name.split(".")[0] == "knowstream"}


def test_imports_point_one_way_and_have_no_cycle():
    files = [
        f
        for f in PACKAGE.rglob("*.py")
        if f.relative_to(PACKAGE).parts[0].removesuffix(".py") in LAYERS
    ]
    graph = {
        ".".join(f.relative_to(PACKAGE.parent).with_suffix("").parts): imports(f) for f in files
    }
    assert len(graph) > 60
    for module, imported in graph.items():
        for other in imported:
            assert other in graph, f"{module} imports {other}"
            assert LAYERS.index(other.split(".")[1]) <= LAYERS.index(module.split(".")[1]), module
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_script_uses_only_what_the_api_page_lists(file):
    assert imports(file) == {"knowstream"}
    text = ast.unparse(ast.parse(file.read_text()).body[1:])
    holders = (
        r"ks(?:\.(?:stats|charts|stages|flags|metrics|conflicts))?|step|model|batch|candidates"
    )
    used = set(re.findall(rf"(?<![\w.'])(?:{holders})\.(\w+)", text))
    assert len(used) > 10
    assert used <= set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", API))))


def test_the_api_page_has_every_public_name():
    for name in ks.__all__:
        assert getattr(ks, name) is not None and re.search(rf"\bks\.{name}\b", API), name
