"""Run folders, scripts and names of earlier releases. fixtures/README.md says what they are."""

import importlib
import inspect
import json
import re
import runpy
import shutil
import zipfile
from functools import reduce

import pandas as pd
import pytest
from click.testing import CliRunner

from helpers import (
    ROOT,
    TABLES,
    assert_same_results,
    cases_of,
    contents,
    info_of,
    quick_only,
    succeed,
    table,
)
from knowstream import Results
from knowstream.cli.scripts import script
from knowstream.run import fingerprint
from knowstream.run.folder import FORMAT
from knowstream.run.options import SCRIPTS
from released_runs import COMMANDS, commands

FIXTURES = ROOT / "tests/fixtures"
MODEL = FIXTURES / "model"
OPTIONS = {  # with which the folders format-1 to format-3 were made
    "build_passages": "--dataset sample --limit 3 --max-new-tokens 3 --ner none",
    "causal_tracing": "--samples 2 --limit 1 --kind fact --roles last_subject,last",
    "kape": "--lowest 0.2",
    "patching": "--span planted",
}


@pytest.fixture(autouse=True)
def only_released_code(monkeypatch):
    """Each fingerprint that these tests take has to be listed, or an upgrade would refuse rows."""
    taken, digest = set(), fingerprint.digest
    monkeypatch.setattr(fingerprint, "digest", lambda code: taken.add(digest(code)) or digest(code))
    yield
    missing = taken - fingerprint.RELEASED
    assert not missing, f"If the numbers are the same, add {missing} to run/released_code.txt."


def arguments(name, folder):
    return ["--run", str(folder), "--model", str(MODEL), *OPTIONS.get(name, "").split()]


def unpacked(name, folder):
    with zipfile.ZipFile(FIXTURES / name) as archive:
        archive.extractall(folder)
    return folder


def with_model(folder):
    """The fixtures name their model as `model`."""
    (folder / "run.json").write_text(json.dumps({**info_of(folder), "model": str(MODEL.resolve())}))
    return folder


@pytest.fixture(params=[1, 2, 3], ids="format-{}".format)
def stored(request, tmp_path):
    name = f"format-{request.param}"
    copy = shutil.copytree if (FIXTURES / name).is_dir() else shutil.unpack_archive
    copy(next(FIXTURES.glob(f"{name}*")), folder := tmp_path / "stored")
    assert info_of(folder)["format"] == request.param
    return with_model(folder)


def test_a_stored_run_opens_whole_and_is_complete(stored, no_figures):
    before = contents(stored)
    results = Results(stored)
    for name in TABLES:
        pd.testing.assert_frame_equal(
            results.table(name)[[*table(stored, name)]], table(stored, name)
        )
    traced = results.table("causal_tracing")
    assert {*zip(traced.method, traced.corrupted, traced.control, strict=True)} == {
        ("exact", "subject", False)
    }
    assert contents(stored) == before
    for name in info_of(stored)["steps"]:
        assert "measured already" in succeed(name, *arguments(name, stored))
    assert info_of(stored)["steps"].keys() >= SCRIPTS.keys()
    succeed("report", stored)
    after = contents(stored)
    for file in (file for file in before if file.suffix in (".parquet", ".jsonl")):
        assert after[file] == before[file], file


@pytest.mark.slow
def test_a_stored_run_takes_more_cases_and_experiments(stored, no_figures):
    before = {name: Results(stored).table(name) for name in TABLES if name != "kape"}
    succeed("build_passages", *arguments("build_passages", stored), "--limit", 6)
    for name in [*SCRIPTS][1:]:
        succeed(name, *arguments(name, stored), "--limit", 6)
    succeed("causal_tracing", *arguments("causal_tracing", stored), "--method", "attribution")
    for name, rows in before.items():
        assert len(rows.merge(table(stored, name))) == len(rows) < len(table(stored, name)), name
    assert info_of(stored)["format"] == FORMAT


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Three run folders of 89b75f4, with every table and summary that it could write."""
    return unpacked("runs-89b75f4.zip", tmp_path_factory.mktemp("released"))


def with_only_the_cases_of(theirs, folder):
    """A folder with a stored run's cases and no result. New cases would have other prompts and
    keys, where later releases have corrected those."""
    (folder / ".state/skipped").mkdir(parents=True)
    for name in ("cases.jsonl", "subjects.json", ".state/skipped/cases.parquet"):
        shutil.copy(theirs / name, folder / name)
    info = {
        name: value for name, value in info_of(theirs).items() if name not in ("steps", "sigma")
    }
    (folder / "run.json").write_text(json.dumps(info))
    return with_model(folder)


def assert_like_released(ours, theirs):
    """The same files, and the same tables and summaries."""
    files = {file.name for file in theirs.glob("*.*") if file.is_file()}
    # That release deleted a step's list of skips when a later command of the step skipped nothing.
    lists = {"knockout_skipped.csv"}
    assert {file.name for file in ours.glob("*.*") if file.is_file()} | lists == files | lists
    assert_same_results(ours, theirs, [file.stem for file in theirs.glob("*.parquet")])
    for file in theirs.glob("*.csv"):
        then = pd.read_csv(file)
        labels = [column for column in then if then[column].dtype.kind != "f"]
        now, then = (
            t[[*then]].sort_values(labels, ignore_index=True)
            for t in (pd.read_csv(ours / file.name), then)
        )
        # Ranks, and correlations of ranks, jump where two numbers all but tie.
        slack = 0.05 if re.search("agreement|logit_lens_summary", file.name) else 1e-4
        pd.testing.assert_frame_equal(now, then, rtol=1e-3, atol=slack, obj=file.name)
    for file in theirs.glob("dial_*.json"):
        now, then = (json.loads(f.read_text()) | {"model": ""} for f in (ours / file.name, file))
        assert now == then


@pytest.mark.parametrize("name", COMMANDS)
def test_the_old_commands_write_the_old_files_and_numbers(name, released, tmp_path, no_figures):
    with_only_the_cases_of(released / name, tmp_path)
    for step, options in commands(name, tmp_path, MODEL, released / "facts.jsonl"):
        succeed(step, *options)
    assert_like_released(tmp_path, released / name)


@pytest.mark.parametrize("copied", quick_only([False], [False, True]))
@pytest.mark.parametrize("name", ["sample", "passages"])
def test_01_chooses_the_old_passages(name, copied, released, tmp_path, no_figures, monkeypatch):
    monkeypatch.setattr(
        "knowstream.run.engine.Engine.default_contexts", "other-subjects"
    )  # as then
    step, options = next(commands(name, tmp_path / "run", MODEL, ""))
    main = (
        copies_in("scripts-89b75f4.zip", tmp_path)[step]["main"]
        if copied
        else script(step.replace("_", "-")).main
    )
    main(options, standalone_mode=False)
    ours, theirs = cases_of(tmp_path / "run"), cases_of(released / name)
    assert ours.keys() == theirs.keys()
    for key, case in theirs.items():
        same = ["origin", "passage", "planted", "subject"]
        same += ["prompt", "response"] * (case["kind"] == "question")
        assert [ours[key][field] for field in same] == [case[field] for field in same]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_an_upgrade_recomputes_and_deletes_nothing(name, released, tmp_path, no_figures):
    folder = with_model(shutil.copytree(released / name, tmp_path / name))
    for step, options in commands(name, folder, MODEL, released / "facts.jsonl"):
        said = succeed(step, *options)
        assert said.count("measured already") == said.count("Wrote in") or name == "dial"
    for file in (released / name).glob("*.parquet"):
        assert (folder / file.name).read_bytes() == file.read_bytes()
    assert_like_released(folder, released / name)


def copies_in(archive, folder):
    unpacked(archive, folder)
    return {name: runpy.run_path(str(folder / file)) for name, file in SCRIPTS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_copied_scripts_of_89b75f4_still_run(name, released, tmp_path, no_figures):
    copies = copies_in("scripts-89b75f4.zip", tmp_path)
    with_only_the_cases_of(released / name, tmp_path / "run")
    for step, options in commands(name, tmp_path / "run", MODEL, released / "facts.jsonl"):
        copies[step]["main"](options, standalone_mode=False)
    assert_like_released(tmp_path / "run", released / name)
    report = runpy.run_path(str(tmp_path / "figures/report.py"))["main"]
    report([str(tmp_path / "run")], standalone_mode=False)
    assert "W12" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_copied_scripts_of_the_first_release_still_run(tmp_path, no_figures):
    copies, run = copies_in("first-scripts.zip", tmp_path), tmp_path / "run"
    with_only_the_cases_of(FIXTURES / "format-1", run)
    for name, copy in copies.items():
        copy["main"](arguments(name, run), standalone_mode=False)
    assert_same_results(run, FIXTURES / "format-1")
    # One that knows no --method does not take the estimate's rows for its own.
    exact = (run / "causal_tracing_overall.csv").read_text()
    succeed("causal_tracing", *arguments("causal_tracing", run), "--method", "attribution")
    copies["causal_tracing"]["main"](arguments("causal_tracing", run), standalone_mode=False)
    assert (run / "causal_tracing_overall.csv").read_text() == exact
    for name in SCRIPTS:  # and today's scripts take their rows
        assert "measured already" in succeed(name, *arguments(name, run))


def test_an_edited_copy_of_89b75f4_goes_on_with_its_folder(tmp_path, monkeypatch, no_figures):
    folder = with_model(shutil.copytree(FIXTURES / "format-2", tmp_path / "run"))
    copy = unpacked("scripts-89b75f4.zip", tmp_path) / SCRIPTS["logit_lens"]
    copy.write_text(copy.read_text().replace("import torch\n", "import torch, math\n"))
    monkeypatch.undo()  # its fingerprint is no released one
    result = CliRunner().invoke(runpy.run_path(str(copy))["main"], ["--run", str(folder)])
    assert "measured already" in result.stdout and "older than fingerprints" in result.stderr


def test_the_scripts_keep_their_flags(tmp_path):
    for name, copy in copies_in("scripts-89b75f4.zip", tmp_path).items():
        then, now = (
            {(p.name, *p.opts) for p in main.params}
            for main in (copy["main"], script(name.replace("_", "-")).main)
        )
        assert then <= now, name


def test_every_released_name_is_still_there_and_takes_its_arguments():
    faults = []
    for path, names in json.loads((FIXTURES / "names-89b75f4.json").read_text()).items():
        module = importlib.import_module(path)
        for name, then in names.items():
            if (thing := reduce(lambda o, n: getattr(o, n, None), name.split("."), module)) is None:
                faults.append(f"{path}.{name} is gone")
            elif then and (now := inspect.signature(thing).parameters):
                added = [p for p in now.values() if p.name not in then]
                needed = [p for p in added if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
                if [n for n in now if n in then] != then or needed:
                    faults.append(f"{path}.{name} took {then}, and takes {[*now]}")
    assert faults == []
