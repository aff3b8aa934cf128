"""A command that finds nothing new prints its last results, and any change makes it run."""

import json
import runpy
import shutil
import sys

import pytest
from click.testing import CliRunner

from helpers import ROOT, contents, info_of, succeed, table
from knowstream.run.folder import Run
from knowstream.run.parts import Parts

FIXTURES = ROOT / "tests/fixtures"
UP_TO_DATE = "up to date"


@pytest.fixture
def folder(tmp_path, no_figures):
    folder = shutil.copytree(FIXTURES / "format-2", tmp_path / "run")
    info = info_of(folder) | {"model": str((FIXTURES / "model").resolve())}
    (folder / "run.json").write_text(json.dumps(info))
    return folder


def test_a_rerun_prints_the_results_and_warnings_and_reads_no_case(folder, monkeypatch):
    first = succeed("deactivate", "--run", folder)
    succeed("saliency", "--run", folder)  # another step's files are no reason to run
    before = contents(folder)
    monkeypatch.setattr(Run, "cases", None)
    again = succeed("deactivate", "--run", folder)
    assert UP_TO_DATE in again and "redrawn" not in again and contents(folder) == before
    assert "questions test the neurons" in again
    assert again.splitlines()[1:] == [line for line in first.splitlines() if "redrawn" not in line]


def halve_values(folder):
    rows = table(folder, "saliency")
    rows.assign(value=rows.value / 2).to_parquet(folder / "saliency.parquet")


def add_a_part(folder):
    Parts(Run(folder), "saliency").add(table(folder, "saliency"), {"skips": []})


CHANGES = {
    "deleted summary": lambda folder: (folder / "saliency_stages.csv").unlink(),
    "edited summary": lambda folder: (folder / "saliency_stages.csv").write_text("mine"),
    "edited table": halve_values,
    "unmerged rows": add_a_part,
    "rewritten cases": lambda folder: Run(folder).write_cases(Run(folder).cases),
    "damaged receipt": lambda folder: (folder / ".state/receipts/saliency.json").write_text("[]"),
    "script's option": lambda _: ["--stages", "1,2,3"],
    "shared option": lambda _: ["--by", "right"],
    "redraw": lambda _: ["--redraw"],
}


def test_any_change_makes_the_summaries_again(folder):
    for name, change in CHANGES.items():
        twice = (succeed("saliency", "--run", folder) for _ in range(2))
        assert any(UP_TO_DATE in output for output in twice), name
        options = change(folder)
        options = options if isinstance(options, list) else []
        assert UP_TO_DATE not in succeed("saliency", "--run", folder, *options), name


def test_an_edited_copy_or_module_makes_the_summaries_again(folder, tmp_path, monkeypatch):
    copy, text = tmp_path / "mine.py", (ROOT / "analyses/03_saliency.py").read_text()
    text = text.replace("import click\n", "import click, my_names\n")
    text = text.replace('f"{name}_summary"', "my_names.STAGES")
    text = text.replace("    step.finish(", "    print('my line')\n    step.finish(")
    monkeypatch.syspath_prepend(tmp_path)

    def run(text, stages):
        copy.write_text(text)
        (tmp_path / "my_names.py").write_text(f"STAGES = {stages!r}")
        sys.modules.pop("my_names", None)
        main = runpy.run_path(str(copy))["main"]
        return CliRunner().invoke(main, ["--run", str(folder)], catch_exceptions=False).output

    assert UP_TO_DATE not in run(text, "first")
    assert UP_TO_DATE in (again := run(text, "first")) and "my line" in again
    run(text, "second")
    run(text.replace("my_names.STAGES", "my_names.STAGES.replace('second', 'third')"), "second")
    assert all((folder / f"{name}.csv").exists() for name in ("first", "second", "third"))


@pytest.mark.slow
def test_a_report_is_written_again_only_after_a_change(folder):
    first = succeed("report", folder)
    assert UP_TO_DATE in (again := succeed("report", folder)) and again.endswith(first)
    (folder / "claims.csv").unlink()
    assert UP_TO_DATE not in succeed("report", folder)
    halve_values(folder)
    assert UP_TO_DATE not in succeed("report", folder)
