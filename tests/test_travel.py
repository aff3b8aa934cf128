"""Outside the checkout: installed from a wheel or from git, or copied file by file."""

import shutil
import subprocess

import pytest

from helpers import ROOT, TABLES, assert_same_results, environment, succeed, table
from knowstream.shipped import SCRIPTS

pytestmark = pytest.mark.slow
SAMPLE = ("--dataset", "sample", "--limit", 3, "--max-new-tokens", 2)
OPTIONS = {
    "build_passages": ("--ner", "none", "--subjects", "given"),
    "causal_tracing": ("--samples", 1, "--limit", 1, "--kind", "fact", "--roles", "last"),
    "kape": ("--lowest", 0.2),
}
ALL = ("all", *SAMPLE)
ALL += tuple(f"--with={name} {' '.join(map(str, flags))}" for name, flags in OPTIONS.items())


@pytest.fixture(scope="module")
def from_wheel(installed_wheel, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from_wheel")
    installed_wheel(*ALL, "--model", model, "--run", folder)
    return folder


def test_all_runs_from_a_wheel(from_wheel):
    assert all(len(table(from_wheel, name)) for name in TABLES)
    assert "sample-questions" in (from_wheel / "report.html").read_text()


def test_all_runs_from_a_git_url(from_wheel, model, tmp_path):
    unwanted = shutil.ignore_patterns(".*cache*", ".git", ".venv", "__pycache__", "runs", "tests")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Everything"]):
        subprocess.run(["git", *step], cwd=source, check=True, capture_output=True)
    python = environment(tmp_path / "env", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    command = [python.with_name("knowstream"), *ALL, "--model", model, "--run", "run"]
    subprocess.run([*map(str, command)], cwd=tmp_path, check=True)
    assert_same_results(tmp_path / "run", from_wheel)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python that has the dependencies, but not knowstream."""
    python = environment(tmp_path_factory.mktemp("bare"))
    assert subprocess.run([python, "-c", "import knowstream.tools"], capture_output=True).returncode
    return python


@pytest.mark.parametrize("beside", [False, True], ids=["installed", "copied beside it"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_copied_script(name, beside, from_wheel, installed_wheel, bare, model, tmp_path):
    copy = shutil.copy(ROOT / SCRIPTS[name], tmp_path)
    (tmp_path / "common.py").write_text("raise SystemExit('This is the project\\'s own common.')")
    if beside:
        shutil.copytree(ROOT / "common/knowstream", tmp_path / "knowstream")
    (tmp_path / "out").mkdir()
    needed = {"build_passages": [], "deactivate": ["cases.jsonl", "run.json", "kape.parquet"]}
    for file in needed.get(name, ["cases.jsonl", "run.json", "subjects.json"]):
        shutil.copy(from_wheel / file, tmp_path / "out")
    options = [*SAMPLE * (name == "build_passages"), *OPTIONS.get(name, ())]
    command = [bare if beside else installed_wheel.python, copy, "--run", "out", "--model", model]
    subprocess.run([*map(str, command + options)], cwd=tmp_path, check=True)
    assert_same_results(tmp_path / "out", from_wheel, {name} & set(TABLES))
    assert "common/knowstream copied beside it" in " ".join(succeed(name, "--help").split())
