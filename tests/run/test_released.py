"""Run folders and scripts of earlier releases. fixtures/README.md says what they are."""

import json
import os
import re
import runpy
import shutil
import zipfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

import released_runs
from helpers import (
    ELSEWHERE,
    ROOT,
    TABLES,
    assert_same_results,
    contents,
    info_of,
    quick_only,
    succeed,
    table,
)
from knowstream import Results
from knowstream.files.storage import write_parquet
from knowstream.run import fingerprint
from knowstream.run.folder import Run
from knowstream.run.made_from import Code
from knowstream.run.migrate import FORMAT
from knowstream.shipped import FILES, SCRIPTS
from knowstream.tools import recorded
from released_runs import COMMANDS, counting_passes

FIXTURES = ROOT / "tests/fixtures"
MODEL = FIXTURES / "model"
FURTHER_CHECKS = {"passes": 5, "layer_tokens": 100}  # that the self-check has since gained
OPTIONS = {  # with which the folders format-1 to format-4 were made
    "build_passages": "--dataset sample --limit 3 --max-new-tokens 3 --ner none",
    "causal_tracing": "--samples 2 --limit 1 --kind fact --roles last_subject,last",
    "kape": "--lowest 0.2",
    "patching": "--span planted",
}


@pytest.fixture(autouse=True)
def only_released_code(monkeypatch):
    """Each fingerprint that these tests take has to be listed, or an upgrade would refuse rows."""
    taken = set()

    def note(self, *arguments, make=Code.__init__):
        make(self, *arguments)
        taken.add(self.hash)

    monkeypatch.setattr(Code, "__init__", note)
    yield
    missing = taken - fingerprint.RELEASED
    assert not missing, f"If the numbers are the same, add {missing} to run/released_code.txt."


# 09's method has changed since. scripts/test_sentence_sources.py has the test of its upgrade.
OF_09 = re.compile("sources|support|response_logp")


def commands(*arguments):
    return [one for one in released_runs.commands(*arguments) if not OF_09.match(one[0])]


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


@pytest.fixture(params=quick_only([1, 3], [1, 2, 3, 4]), ids="format-{}".format)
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


# Summaries of 3520f13 that the manual never named. They have another name now, or None if gone.
RENAMED = {
    "knockout_key_sources.csv": None,
    "deactivate_table2.csv": None,
    "knockout_stage_differences.csv": "knockout_stages_differences.csv",
    "knockout_window_differences.csv": "knockout_windows_differences.csv",
    "causal_tracing_differences.csv": "causal_tracing_overall_differences.csv",
}


def assert_same_summaries(ours, theirs, renamed=RENAMED):
    """Each summary of the steps has all the columns that it had, with the same numbers."""
    steps = info_of(theirs)["steps"].values()
    names = [name for step in steps for name in step.get("outputs", {}) if name.endswith(".csv")]
    names = [name for name in names if renamed.get(name, name) and not OF_09.match(name)]
    assert names
    for name in names:
        then = pd.read_csv(theirs / name)
        now = pd.read_csv(ours / renamed.get(name, name))[[*then]]
        # Those runs have no irrelevant passages, which have since become one of a dial's costs.
        then, now = (table.replace("cost not measured", "met") for table in (then, now))
        labels = [column for column in then if then[column].dtype.kind != "f"]
        then = then.sort_values(labels, ignore_index=True)
        now = now.sort_values(labels, ignore_index=True)
        # Ranks, and correlations of ranks, jump where two numbers all but tie.
        slack = 0.05 if re.search("agreement|logit_lens_summary", name) else 1e-4
        pd.testing.assert_frame_equal(now, then, rtol=1e-3, atol=slack, obj=name)


def assert_like_released(ours, theirs, renamed=RENAMED):
    tables = [file.stem for file in theirs.glob("*.parquet") if not OF_09.match(file.stem)]
    assert_same_results(ours, theirs, tables)
    assert_same_summaries(ours, theirs, renamed)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_script_gives_the_released_numbers_in_no_more_passes(
    name, released, tmp_path, no_figures
):
    then = json.loads((released / "passes.json").read_text())[name]
    for command, words in commands(name, tmp_path, MODEL, released / "facts.jsonl"):
        with counting_passes() as now:
            succeed(*words)
        # A trace that generates reads the prompts' shared beginning once for each batch.
        slack = 1.05 if words[0] in ("deactivate", "peers") else 1
        for unit, more in FURTHER_CHECKS.items():
            assert now[unit] <= slack * then[command][unit] + more, command
    assert_like_released(tmp_path, released / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_users_copies_of_the_released_scripts_still_run(
    name, released, tmp_path, no_figures, either_way
):
    """That release's 14 reads a label from only one variant, so it goes on the slow way."""
    unpacked("scripts-3520f13.zip", tmp_path)
    for _, (step, *options) in commands(name, tmp_path / "run", MODEL, released / "facts.jsonl"):
        copy = runpy.run_path(str(tmp_path / FILES[step]))
        copy["main"](options, standalone_mode=False)
    assert_like_released(tmp_path / "run", released / name, renamed={})


def copy_of(released, name, folder):
    """A stored run with the runs inside it."""
    copy = shutil.copytree(released / name, folder / name)
    for file in copy.rglob("run.json"):
        with_model(file.parent)
    return copy


def all_rows(folder):
    """Every table of a run and of the runs inside it, as a reader gets it."""
    files = [file for file in folder.rglob("*.parquet") if ".state" not in file.parts]
    return {file.relative_to(folder): Results(file.parent).table(file.stem) for file in files}


def assert_same_rows(now, then):
    assert then and now.keys() == then.keys()
    for name, rows in then.items():
        rows = rows.drop(columns=ELSEWHERE, errors="ignore")
        assert now[name][[*rows]].astype(str).equals(rows.astype(str)), name


@pytest.mark.parametrize("name", quick_only(["passages"], [*COMMANDS]))
def test_an_upgrade_measures_nothing_again(name, released, tmp_path, no_figures):
    folder = copy_of(released, name, tmp_path)
    before = all_rows(folder)
    with counting_passes() as counts:
        for _, words in commands(name, folder, MODEL, released / "facts.jsonl"):
            succeed(*words)
    assert counts["passes"] == 0 and info_of(folder)["format"] == FORMAT
    assert_same_rows(all_rows(folder), before)
    assert_same_summaries(folder, released / name)


@pytest.mark.slow
def test_the_runs_inside_a_run_are_upgraded_too(released, tmp_path, no_figures):
    folder = copy_of(released, "sample", tmp_path)
    files, rows = contents(folder), all_rows(folder)
    assert contents(folder) == files
    choices = ("--claims", "W1,W2,W7", "--choices", "stated-key")
    with counting_passes() as counts:
        succeed("logit-lens", "--run", folder, "--untrained")
        succeed("robustness", "--run", folder, *choices)
    assert counts["passes"] == 0
    assert_same_rows(all_rows(folder), rows)
    for inner in ("untrained", "robustness/stated-key"):
        assert info_of(folder / inner)["format"] == FORMAT

    succeed("build_passages", *arguments("build_passages", folder), "--limit", 6)
    succeed("logit-lens", "--run", folder, "--untrained")
    then = rows[Path("untrained/logit_lens.parquet")]
    now = table(folder / "untrained", "logit_lens")
    assert len(then.merge(now)) == len(then) < len(now)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_dry_run_of_any_script_changes_no_file(name, released, tmp_path, no_figures):
    folder = copy_of(released, name, tmp_path)
    before = contents(folder)
    for _, words in commands(name, folder, MODEL, released / "facts.jsonl"):
        further = ["--limit", 7]
        for option in {"--lowest", "--strength"} & {*words}:
            further = [option, 0.3]
        for options in (further, ["--overwrite"]):
            assert "Dry run" in succeed(*words, *options, "--dry-run")
            assert contents(folder) == before, (words, options)


@pytest.fixture(scope="module")
def of_format_2(tmp_path_factory):
    """Runs in which 02, 03, 04 and 07 did what 10, 11 and 13 do now."""
    return unpacked("runs-89b75f4.zip", tmp_path_factory.mktemp("format-2"))


def test_files_and_commands_go_to_the_script_that_has_that_job_now(
    of_format_2, tmp_path, no_figures
):
    folder = copy_of(of_format_2, "sample", tmp_path)
    succeed("knockout", "--run", folder, "--edge", "query>last", "--limit", 1)
    steps = info_of(folder)["steps"]
    assert "knockout_heads_summary.csv" in steps["heads"]["outputs"]
    assert (folder / "knockout_heads_summary.csv").exists()
    repeated = recorded.repeats("knockout", steps["knockout"])
    assert len(repeated) == 3 and "--per-head" not in str(repeated)
    with counting_passes() as counts:
        succeed("heads", "--run", folder)
        succeed("many-passages", "--run", copy_of(of_format_2, "passages", tmp_path))
    assert counts["passes"] == 0


def with_unmerged_work(folder):
    """As a killed 05 of format 2 left it: one case's rows in a part, and the others' skipped."""
    rows = table(folder, "causal_tracing")
    columns = ["component", "role", "samples", "noise", "corrupt_context", "seed", "method"]
    skips = [
        [row["id"], row["condition"], "", json.dumps({c: row[c] for c in columns[:-1]}), "too odd"]
        for row in rows[rows.condition != "gold"].to_dict("records")
    ]
    in_part = [skip for skip in skips if skip[1] == "closed_book"]
    merged = pd.DataFrame([skip for skip in skips if skip not in in_part])
    merged.columns = ["id", "condition", "variant", "cell", "reason"]
    write_parquet(folder / ".state/skipped/causal_tracing.parquet", merged)
    part = folder / ".state/parts/causal_tracing/1-old.parquet"
    write_parquet(part, rows[rows.condition == "gold"], {"skips": in_part})
    (folder / "causal_tracing.parquet").unlink()
    return rows[rows.condition == "gold"]


def test_unmerged_rows_and_skips_are_kept(tmp_path, no_figures):
    folder = with_model(shutil.copytree(FIXTURES / "format-2", tmp_path / "run"))
    unmerged = with_unmerged_work(folder)
    with counting_passes() as counts:
        said = succeed("causal_tracing", *arguments("causal_tracing", folder))
    assert counts["passes"] == 0 and re.search(r"closed_book +too odd", said)
    rows = table(folder, "causal_tracing")
    assert len(rows.merge(unmerged)) == len(rows) == len(unmerged)
    assert {*rows.corrupted} == {"subject"}


def test_a_migration_can_be_killed_at_every_file(tmp_path):
    original = with_model(shutil.copytree(FIXTURES / "format-1", tmp_path / "original"))
    rows = all_rows(original)
    for written in count():
        folder = shutil.copytree(original, tmp_path / str(written))
        outcomes = [mock.DEFAULT] * written + [KeyboardInterrupt]
        with suppress(KeyboardInterrupt), mock.patch("os.replace", wraps=os.replace) as replace:
            replace.side_effect = outcomes
            Run(folder).open_for_writing()
            break
        assert_same_rows(all_rows(folder), rows)
        Run(folder).open_for_writing()
        assert_same_rows(all_rows(folder), rows)
        assert info_of(folder)["format"] == FORMAT and "method" in table(folder, "causal_tracing")
    assert written > len(TABLES)


def test_a_damaged_table_is_migrated_once_it_is_restored(tmp_path, no_figures):
    folder = with_model(shutil.copytree(FIXTURES / "format-1", tmp_path / "run"))
    (folder / "causal_tracing.parquet").write_text("damaged")
    assert "measured already" in succeed("logit-lens", "--run", folder)
    shutil.copy(FIXTURES / "format-1/causal_tracing.parquet", folder)
    assert "measured already" in succeed("causal_tracing", *arguments("causal_tracing", folder))
    assert {*table(folder, "causal_tracing").method} == {"exact"}
