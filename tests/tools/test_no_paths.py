"""Files that are made to be shared hold no path."""

import base64
import json
import re
import shutil

import pandas as pd

from helpers import ROOT, conflicting_facts, info_of, succeed
from knowstream.cases.documents import SAMPLE
from knowstream.cases.prompts import DEFAULT_TEMPLATE
from knowstream.results import charts

SECRET = "alices-grant"
SHARED = {".html", ".csv", ".md", ".tex", ".svg", ".pdf", ".png", ".txt", ".json"}


def readable(file):
    """A file's bytes, with what a page holds in base64."""
    content = file.read_bytes()
    return content + b"".join(map(base64.b64decode, re.findall(rb"base64,([\w+/=]{8,})", content)))


def test_no_shared_file_names_the_folder_that_the_work_was_done_in(tmp_path, monkeypatch):
    # The pictures are made from the chart's file alone, so that stands in for each of them.
    monkeypatch.setattr(charts, "render_spec", lambda spec: dict.fromkeys(charts.FORMATS, spec))
    monkeypatch.setattr(charts, "vega_script", lambda: "")
    monkeypatch.chdir(tmp_path)
    home, inputs = tmp_path / SECRET, tmp_path / SECRET / "in"
    model = shutil.copytree(ROOT / "tests/fixtures/model", inputs / "tiny")
    shutil.copytree(SAMPLE, inputs, dirs_exist_ok=True)
    (inputs / "prompt.txt").write_text(DEFAULT_TEMPLATE)
    run, twin, facts = home / "out/run", home / "out/twin/run", home / "out/facts"
    start = "--model", model, "--max-new-tokens", 3
    sources = "--dataset", f"{SECRET}/in/questions.jsonl", "--corpus", inputs / "passages.jsonl"
    options = "--template", inputs / "prompt.txt", "--ner", "none", "--limit", 2
    succeed("build-passages", "--run", run, *start, *sources, *options)
    succeed("attention-flow", "--run", run)
    succeed("kape", "--run", run, "--lowest", 0.2)
    succeed("deactivate", "--run", run, "--neurons", shutil.copy(run / "kape.parquet", inputs))
    succeed("robustness", "--run", run, "--claims", "W1", "--choices", "later-stages")
    cases = "--cases", conflicting_facts(model, inputs)
    succeed("gates", "--run", facts, *start, *cases, "--steps", 1)
    info = info_of(run)
    for step in ("build_passages", "deactivate"):  # The report says how to finish a stopped step.
        del info["steps"][step]["commands"][0]["seconds"]
    (run / "run.json").write_text(json.dumps(info))
    shutil.copytree(run, twin)
    succeed("report", run, twin, facts)
    succeed("compare", run, twin)
    pictures = "--out", run / "lens.html", "--out", run / "lens.csv"
    succeed("show", "lens", "--case", run, "--id", "questions/q04", *pictures)

    files = [f for f in (home / "out").rglob("*") if f.suffix in SHARED and f.name != "run.json"]
    files = [file for file in files if ".state" not in file.parts]
    assert {"table2.tex", "gates.json", "sharing.txt", "robustness.svg"} <= {f.name for f in files}
    assert [file.name for file in files if SECRET.encode() in readable(file)] == []
    page = (run / "report.html").read_text()
    assert "--dataset questions.jsonl" in page and "--neurons kape.parquet --run run" in page
    assert {*pd.read_csv(run / "table2.csv").run} == {"run (1)", "run (2)"}
