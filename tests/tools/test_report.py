"""The report's files. test_report_page.py opens its page in a browser."""

import base64
import json
import re
import shlex
import shutil

import pandas as pd
import pytest

from helpers import ROOT, cases_of, refused, succeed, table, without_figures, write_rows

HOSTILE = '=1+1 </script><img src="x" onerror="alert(1)"> 5% & a_b | \\x \U0001f600'


@pytest.fixture(scope="module")
def runs(model, model_of, tmp_path_factory):
    """A whole run with two data sets, of which one is named and filled with hostile text; and a
    deeper model's, in which only 02 has run."""
    folder = tmp_path_factory.mktemp("reported")
    rows = [
        {
            "dataset": HOSTILE if n % 2 else "007",
            "question": f"{n}. Where is Oslo?",
            "key": "Norway",
        }
        | {"passage": f"{HOSTILE} Oslo lies in Norway.", "answers": ["Norway"], "subject": "Oslo"}
        for n in range(12)
    ]
    start = ("--cases", write_rows(folder / "rows.jsonl", rows), "--max-new-tokens", 3, "--run")
    quick = ("--with", "causal-tracing --samples 1 --limit 2", "--with", "kape --lowest 0.2")
    with without_figures():
        succeed("all", *start, folder / "whole", "--model", model, *quick)
        succeed("attention-flow", *start, folder / "partial", "--model", model_of("gpt-2"))
    return folder / "whole", folder / "partial"


def test_table2_in_three_formats(runs):
    exported = pd.read_csv(runs[0] / "table2.csv").set_index(["condition", "setting"])
    rows = table(runs[0], "deactivate")
    rows["dataset"] = rows.id.map({c["id"]: c["dataset"] for c in cases_of(runs[0]).values()})
    counts = rows.groupby(["dataset", "condition", "setting"]).size()
    assert exported[f"'{HOSTILE} n"].to_dict() == counts[HOSTILE].to_dict()
    assert [*exported][-4:] == [f"average {name}" for name in ("EM", "CEM", "F1", "n")]

    markdown = (runs[0] / "table2.md").read_text().splitlines()[:-2]
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown} == {2 + 3 * 4 + 1}
    assert f"| {HOSTILE} F1 |" in re.sub(r"\\(.)", r"\1", markdown[0])
    assert not re.search(r"(?<!\\)[<>_&]", markdown[0])

    latex, comment = (runs[0] / "table2.tex").read_text().split(" % In percent. ")
    assert "questions, kape:" in comment
    assert r"=1+1 \textless{}/script\textgreater{}" in latex and r"5\% \& a\_b" in latex
    assert not re.search(r"(?<!\\)[%_]|\\x", latex)
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines()[5:-2]} == {13}


def test_table2_holds_the_scores(runs, tmp_path, no_figures):
    run = shutil.copytree(runs[0], tmp_path / "run")
    rows = table(run, "deactivate")
    f1 = 0.125 + 0.5 * ((rows.setting == "no_ek") & (rows.condition == "gold"))
    rows.assign(em=0.01, cem=0.02, f1=f1).to_parquet(run / "deactivate.parquet")
    succeed("deactivate", "--run", run)
    succeed("report", run)
    assert "| gold | no\\_ek | 1.00 | 2.00 | 62.50 |" in (run / "table2.md").read_text()
    assert r"gold & normal & 1.00 & 2.00 & 12.50 &" in (run / "table2.tex").read_text()


def test_the_commands_of_a_partial_report_fill_its_gaps(runs, tmp_path, no_figures, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(runs[1], tmp_path / "a run")
    succeed("report", run)
    before = pd.read_csv(run / "claims.csv", index_col="claim")
    assert len(before) == 16 and before.verdict["W5"] == "not run"
    assert "no questions under fake" in before.note["W4"]
    succeed(*shlex.split(before.command["W5"])[1:])
    succeed("report", run)
    assert pd.read_csv(run / "claims.csv", index_col="claim").verdict["W5"] == "undecided"


def test_several_runs_and_other_names(runs, tmp_path):
    stored = ROOT / "tests/fixtures/format-1"
    quoting = shutil.copytree(runs[1], tmp_path / "quoting")  # as if 09 had run, on a copied answer
    copied = dict.fromkeys(["text", "source_text"], "Oslo lies in Norway.")
    pd.DataFrame([{"verdict": "passage", **copied}]).to_csv(quoting / "support_sentences.csv")
    info = json.loads((quoting / "run.json").read_text())
    info["steps"]["sources"] = {"outputs": {"support_sentences.csv": "Each sentence."}}
    (quoting / "run.json").write_text(json.dumps(info))
    succeed("report", runs[0], quoting, stored, "--out", tmp_path / "all.html", "--viewed", 0)
    assert len(pd.read_csv(tmp_path / "all_claims.csv")) == 3 * 16
    assert pd.read_csv(tmp_path / "all_table2.csv").run.nunique() == 2
    page = (tmp_path / "all.html").read_text()
    parts = re.findall(r'(?:src|href)="data:[^"]*;base64,([^"]*)"', page)
    assert parts and "support_sentences.csv" in page
    assert not any(
        b"Oslo lies in" in text for text in [page.encode(), *map(base64.b64decode, parts)]
    )
    assert "is the page" in refused("report", runs[0], "--out", tmp_path / "all_claims.csv")
    succeed("report", runs[0], runs[0], "--out", tmp_path / "twice.html")
    assert "is a folder" in refused("report", runs[0], "--out", tmp_path)
