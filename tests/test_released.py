"""Run folders, scripts and names of earlier releases. fixtures/README.md says what they are."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from helpers import (
    ROOT,
    TABLES,
    assert_same_results,
    contents,
    info_of,
    succeed,
    table,
)
from knowstream import Results
from knowstream.run import fingerprint
from knowstream.run.migrate import FORMAT
from knowstream.run.options import SCRIPTS
from released_runs import COMMANDS, commands, counting_passes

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
    assert after[Path("cases.jsonl")] == before[Path("cases.jsonl")]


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
    """The run folders of 3520f13, with every table and summary that it could write."""
    return unpacked("runs-3520f13.zip", tmp_path_factory.mktemp("released"))


def assert_same_summaries(ours, theirs):
    """Each summary of the steps has all the columns that it had, with the same numbers."""
    steps = info_of(theirs)["steps"].values()
    names = [name for step in steps for name in step.get("outputs", {}) if name.endswith(".csv")]
    assert names
    for name in names:
        then = pd.read_csv(theirs / name)
        now = pd.read_csv(ours / name)[[*then]]
        labels = [column for column in then if then[column].dtype.kind != "f"]
        then = then.sort_values(labels, ignore_index=True)
        now = now.sort_values(labels, ignore_index=True)
        # Ranks, and correlations of ranks, jump where two numbers all but tie.
        slack = 0.05 if re.search("agreement|logit_lens_summary", name) else 1e-4
        pd.testing.assert_frame_equal(now, then, rtol=1e-3, atol=slack, obj=name)


def assert_like_released(ours, theirs):
    assert_same_results(ours, theirs, [file.stem for file in theirs.glob("*.parquet")])
    assert_same_summaries(ours, theirs)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_script_gives_the_released_numbers_in_no_more_passes(
    name, released, tmp_path, no_figures
):
    then = json.loads((released / "passes.json").read_text())[name]
    for command, words in commands(name, tmp_path, MODEL, released / "facts.jsonl"):
        with counting_passes() as now:
            succeed(*words)
        assert now["passes"] <= then[command]["passes"], command
        assert now["layer_tokens"] <= then[command]["layer_tokens"], command
    assert_like_released(tmp_path, released / name)
