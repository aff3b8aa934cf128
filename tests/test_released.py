"""Run folders and scripts of earlier releases. fixtures/README.md says where they come from."""

import inspect
import json
import runpy
import shutil
import zipfile

import pandas as pd
import pytest

from helpers import ROOT, TABLES, assert_same_results, contents, info_of, succeed, table
from knowstream.cli.main import script
from knowstream.cli.notebook import Results
from knowstream.run.folder import FORMAT
from knowstream.run.options import SCRIPTS

pytestmark = pytest.mark.usefixtures("no_figures")
FIXTURES = ROOT / "tests/fixtures"
OPTIONS = {  # with which the fixtures were made
    "build_passages": "--dataset sample --limit 3 --max-new-tokens 3 --ner none",
    "causal_tracing": "--samples 2 --limit 1 --kind fact --roles last_subject,last",
    "kape": "--lowest 0.2",
}


def arguments(name, folder):
    return [
        "--run",
        str(folder),
        "--model",
        str(FIXTURES / "model"),
        *OPTIONS.get(name, "").split(),
    ]


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def stored(request, tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "stored")
    assert info_of(folder)["format"] == request.param
    moved = {**info_of(folder), "model": str((FIXTURES / "model").resolve())}
    (folder / "run.json").write_text(json.dumps(moved))
    return folder


def test_a_stored_run_opens_whole_and_is_complete(stored):
    before = contents(stored)
    results = Results(stored)
    for name in TABLES:
        pd.testing.assert_frame_equal(
            results.table(name)[[*table(stored, name)]], table(stored, name)
        )
    assert set(results.table("causal_tracing").method) == {"exact"}
    assert contents(stored) == before
    for name in SCRIPTS:
        assert "measured already" in succeed(name, *arguments(name, stored))
    succeed("report", stored)
    after = contents(stored)
    for file in (file for file in before if file.suffix in (".parquet", ".jsonl")):
        assert after[file] == before[file], file


def test_a_stored_run_takes_more_cases_and_experiments(stored):
    before = {name: Results(stored).table(name) for name in TABLES if name != "kape"}
    succeed("build_passages", *arguments("build_passages", stored), "--limit", 6)
    for name in [*SCRIPTS][1:]:
        succeed(name, *arguments(name, stored), "--limit", 6)
    succeed("causal_tracing", *arguments("causal_tracing", stored), "--method", "attribution")
    for name, rows in before.items():
        assert len(rows.merge(table(stored, name))) == len(rows) < len(table(stored, name)), name
    assert info_of(stored)["format"] == FORMAT


def test_today_gives_the_stored_numbers(stored, tmp_path):
    for name in SCRIPTS:
        succeed(name, *arguments(name, tmp_path / "new"))
    assert_same_results(tmp_path / "new", stored, set(TABLES) - {"kape"})
    shares = ["p_ik", "p_ek", "kape", "kind"]
    pd.testing.assert_frame_equal(
        table(tmp_path / "new", "kape")[shares], table(stored, "kape")[shares]
    )


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """The first release's scripts, as users have copied them."""
    folder = tmp_path_factory.mktemp("copies")
    with zipfile.ZipFile(FIXTURES / "first-scripts.zip") as archive:
        archive.extractall(folder)
    return {name: runpy.run_path(str(folder / file)) for name, file in SCRIPTS.items()}


def test_copied_scripts_of_the_first_release_still_run(copies, tmp_path):
    for name, copy in copies.items():
        copy["main"](arguments(name, tmp_path), standalone_mode=False)
    assert_same_results(tmp_path, FIXTURES / "format-1")
    # One that knows no --method does not take the estimate's rows for its own.
    exact = (tmp_path / "causal_tracing_overall.csv").read_text()
    succeed("causal_tracing", *arguments("causal_tracing", tmp_path), "--method", "attribution")
    copies["causal_tracing"]["main"](arguments("causal_tracing", tmp_path), standalone_mode=False)
    assert (tmp_path / "causal_tracing_overall.csv").read_text() == exact


def test_the_scripts_keep_their_functions_and_flags(copies):
    for name, copy in copies.items():
        today = script(name.replace("_", "-"))
        assert {p.name for p in copy["main"].params} <= {p.name for p in today.main.params}
        for own, value in copy.items():
            if getattr(value, "__module__", None) == "<run_path>" and own != "main":
                then, now = (inspect.signature(f).parameters for f in (value, getattr(today, own)))
                assert [*now][: len(then)] == [*then], own
                assert all(p.default is not p.empty for p in [*now.values()][len(then) :]), own
