"""Under `ulimit -v`, vl-convert would end the process."""

import json
import subprocess
import sys

import pytest

from helpers import succeed
from knowstream.results import charts

PICTURES = ("svg", "png", "pdf")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_real_limit_leaves_the_chart_file():
    code = "from knowstream.results import charts; print(*charts.render_spec('{}'))"
    code += "; charts.vega_script()"
    limited = ["sh", "-c", 'ulimit -v 67108864 && exec "$@"', "sh", sys.executable, "-c", code]
    done = subprocess.run(limited, capture_output=True, text=True, check=True)
    assert done.stdout == "vl.json\n" and done.stderr.count("ulimit -v") == 1


def test_no_picture_of_older_numbers_stays(model, own_cases, tmp_path, monkeypatch):
    run, shown = tmp_path / "run", tmp_path / "lens.png"
    start = "logit-lens", "--run", run, "--kind", "question"
    monkeypatch.setattr(charts, "can_draw", lambda: False)
    succeed(*start, "--model", model, "--cases", own_cases, "--max-new-tokens", 1)
    chart = run / "figures/logit_lens_questions.vl.json"
    older = [shown, *(run / f"figures/logit_lens_questions.{suffix}" for suffix in PICTURES)]
    for file in older:
        file.write_text("older numbers")
    chart.write_text("{}")

    assert chart.name in succeed(*start)
    said = succeed("show", "lens", "Rome is in", "--model", model, "--out", shown)
    assert "lens.vl.json" in said and not any(file.exists() for file in older)
    for file in (chart, tmp_path / "lens.vl.json"):
        assert json.loads(file.read_text())["datasets"]
    succeed("report", run)
    assert charts.NO_VEGA in (run / "report.html").read_text()
