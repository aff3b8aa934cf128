"""Which versions are refused, and the comparison by which pythons.sh tests the others."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pandas as pd
import pytest

import every_script
from helpers import ROOT, invoke
from knowstream import dependencies
from knowstream.model import remote
from knowstream.tools import doctor

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_the_package_has_the_ranges_of_pyproject():
    assert {*map(dependencies.requirement, dependencies.OLDEST)} < {*PROJECT["dependencies"]}
    assert PROJECT["requires-python"] == f">={dependencies.OLDEST_PYTHON}"


@pytest.mark.parametrize(
    ("name", "version", "is_unsupported"),
    [
        ("transformers", "4.57.6", True),
        ("transformers", "5.1.0", True),
        ("transformers", "5.2.0", False),
        ("transformers", "5.10.0.dev0", False),
        ("transformers", "6.0.0", False),
        ("torch", "2.7.1+cu126", True),
        ("torch", "2.8.0a0+5228986c39.nv25.06", False),
        ("torch", "unknown", False),
        ("nnsight", "0.8.0", True),
        ("nnsight", "0.8.12", False),
        ("nnsight", "0.9.0rc1", True),
    ],
)
def test_versions_are_compared_as_numbers(name, version, is_unsupported):
    assert dependencies.is_unsupported(name, version) == is_unsupported


def python_with(folder, versions, *arguments):
    """Run Python beside a copy of the package, where these versions seem to be installed."""
    shutil.copytree(ROOT / "common/knowstream", folder / "knowstream")
    for name, version in versions.items():
        (about := folder / f"{name}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / f"{name}.py").write_text("raise RuntimeError('This old library was imported.')")
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )


def test_a_copied_script_refuses_old_libraries_in_one_line(tmp_path):
    script = shutil.copy(ROOT / "analyses/04_knockout.py", tmp_path)
    result = python_with(tmp_path, {"transformers": "5.0.0"}, script, "--run", "run")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        "Error: knowstream does not work with transformers 5.0.0. "
        'Run: pip install "transformers>=5.2"\n'
    )


def test_every_old_library_is_named_before_it_is_imported(tmp_path):
    result = python_with(tmp_path, {"pandas": "2.1.4", "pyarrow": "15.0.2"}, "-m", "knowstream")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "pandas 2.1.4, pyarrow 15.0.2" in line
    assert line.endswith('pip install "pandas>=2.2.2" "pyarrow>=19.0.1"')


def test_an_old_python_is_refused_in_one_line(tmp_path):
    code = "import platform; platform.python_version = lambda: '3.10.13'; import knowstream"
    result = python_with(tmp_path, {}, "-c", code)
    assert result.returncode == 1
    assert result.stderr == "Error: knowstream needs Python 3.11 or later, and this is 3.10.13.\n"


def test_a_notebook_gets_an_import_error_and_goes_on(tmp_path):
    code = "import sys; sys.ps1 = 'In: '\ntry: import knowstream\nexcept ImportError as e: print(e)"
    result = python_with(tmp_path, {"torch": "2.6.0"}, "-c", code)
    assert result.returncode == 0 and "does not work with torch 2.6.0" in result.stdout


@pytest.mark.parametrize(
    ("name", "version", "expected"),
    [
        ("transformers", "5.2.3", "transformers 5.2.3"),
        ("transformers", "5.30.1", "here is transformers 5.2.0. Install 5.30.1."),
        ("transformers", "4.57.6", "knowstream needs transformers>=5.2 there too."),
        ("nnsight", "0.9.0", "knowstream needs nnsight>=0.8.1,<0.9 there too."),
        ("nnsight", "0.7.0", "knowstream needs nnsight>=0.8.1,<0.9 there too."),
        ("torch", "2.6.0", "knowstream needs torch>=2.8 there too."),
    ],
)
def test_doctor_asks_only_for_a_version_in_our_range(monkeypatch, name, version, expected):
    ours = {"nnsight": "0.8.1", "torch": "2.8.0", "transformers": "5.2.0"}
    pages = {"/env": {"packages": {**ours, name: version}}, "/whoami": {}, "/status": {}}
    monkeypatch.setattr(doctor, "versions", lambda: ours)
    monkeypatch.setattr(remote, "ask", lambda host, path: pages[path])
    output = invoke("doctor", "--remote", "--host", "http://127.0.0.1:1").output
    (line,) = (line for line in output.splitlines() if line[5:].startswith("server"))
    assert expected in line and ("Install" in line) == ("Install" in expected)
    assert line.startswith("ok" if version == "5.2.3" else "FAIL")


SUMMARY = pd.DataFrame({"condition": ["gold", "fake"], "mean": [0.25, 0.5], "n": [4, 3]})
CHANGED = {
    "a number": SUMMARY.assign(mean=[0.25, 0.501]),
    "a missing number": SUMMARY.assign(mean=[0.25, None]),
    "a label": SUMMARY.assign(condition=["fake", "gold"]),
    "a group without rows": pd.concat([SUMMARY, SUMMARY[:1].assign(condition="hard", n=0)]),
}
WRITERS = {
    "summary.csv": lambda table, file: table.to_csv(file, index=False),
    "cases.jsonl": lambda table, file: table.to_json(file, orient="records", lines=True),
    "table.parquet": lambda table, file: table.to_parquet(file, index=False),
    "figure.vl.json": lambda table, file: file.write_text(
        json.dumps({"datasets": {"data": table.to_dict("records")}})
    ),
}


def results(folder, tables):
    (folder / "run").mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        WRITERS[name](table, folder / "run" / name)
    return folder


def compare(folder, monkeypatch, pinned, other):
    """`other` is what the other versions measure, and what they summarise from pinned tables."""
    summaries = {name: table for name, table in other.items() if name.endswith((".csv", ".json"))}
    monkeypatch.setattr(every_script, "run", lambda redrawn: results(redrawn, summaries))
    every_script.compare(results(folder / "pinned", pinned), results(folder / "other", other))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("change", CHANGED)
def test_the_comparison_fails_on_a_change_but_not_on_rounding(tmp_path, monkeypatch, name, change):
    pinned = dict.fromkeys(WRITERS, SUMMARY)
    rounded = {name: SUMMARY.assign(mean=[0.250001, 0.5])}
    compare(tmp_path / "rounded", monkeypatch, pinned, pinned | rounded)
    with pytest.raises(SystemExit, match=f"{name} differs"):
        compare(tmp_path / "changed", monkeypatch, pinned, pinned | {name: CHANGED[change]})


def test_the_comparison_fails_on_missing_results(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="is only in"):
        compare(tmp_path / "one", monkeypatch, dict.fromkeys(WRITERS, SUMMARY), {})
    with pytest.raises(SystemExit, match="has no results"):
        compare(tmp_path / "both", monkeypatch, {}, {})
