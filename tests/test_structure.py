"""The layers of the package, and what scripts may use of it."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys

import pytest

import knowstream as ks
from helpers import ROOT
from knowstream.shipped import FURTHER_SCRIPTS, SCRIPTS

PACKAGE = ROOT / "common/knowstream"
CORE = ["version", "dependencies", "hashing", "errors", "files", "cases", "model", "run", "results"]
CORE += ["flags", "shipped", "step", "rerun", "start"]
LAYERS = [*CORE, "build", "tools"]
# `step.build` is step 01's, and loads this module when it is called.
ON_FIRST_USE = ("knowstream.step", "knowstream.build.offer")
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
    graph = {}
    for file in PACKAGE.rglob("*.py"):
        if not file.stem.startswith("__"):
            module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
            graph[module] = {other for other in imports(file) if (module, other) != ON_FIRST_USE}
    assert len(graph) > 60
    for module, imported in graph.items():
        for other in imported:
            assert other in graph, f"{module} imports {other}"
            assert LAYERS.index(other.split(".")[1]) <= LAYERS.index(module.split(".")[1]), module
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_an_analysis_runs_with_only_the_core(model, own_cases, tmp_path):
    outer = shutil.ignore_patterns("build", "tools")
    shutil.copytree(PACKAGE, tmp_path / "knowstream", ignore=outer)
    script = shutil.copy(ROOT / "analyses/08_logit_lens.py", tmp_path)
    options = ["--run", "run", "--model", model, "--cases", own_cases, "--max-new-tokens", "2"]
    subprocess.run([sys.executable, script, *options], cwd=tmp_path, check=True)
    assert (tmp_path / "run/figures/logit_lens_questions.png").exists()


@pytest.mark.parametrize("file", FILES[1:], ids=lambda file: file.stem)
def test_an_analysis_names_nothing_outside_the_core(file):
    text = ast.unparse(ast.parse(file.read_text()))
    code = re.sub(r'(?s)""".*?"""', "", text)
    outer = {name for name, module in ks.ON_FIRST_USE.items() if module.split(".")[1] not in CORE}
    assert outer >= {"Recipe", "show"}
    assert not outer & set(re.findall(r"\bks\.(\w+)", code)) and "step.build" not in code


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
