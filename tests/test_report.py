"""The report's files, and with `make test-browser` its page in headless Chromium."""

import re
import shlex
import shutil
from contextlib import contextmanager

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


def test_the_commands_of_a_partial_report_fill_its_gaps(runs, tmp_path, no_figures):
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
    succeed("report", *runs, stored, "--out", tmp_path / "all.html", "--viewed", 0)
    assert len(pd.read_csv(tmp_path / "all_claims.csv")) == 3 * 16
    assert pd.read_csv(tmp_path / "all_table2.csv").run.nunique() == 2
    assert "Oslo lies in" not in (tmp_path / "all.html").read_text()
    assert "is the page" in refused("report", runs[0], "--out", tmp_path / "all_claims.csv")
    succeed("report", runs[0], runs[0], "--out", tmp_path / "twice.html")
    assert "is a folder" in refused("report", runs[0], "--out", tmp_path)


@pytest.fixture
def page(runs, tmp_path):
    with report_of(runs, tmp_path) as page:
        yield page


@contextmanager
def report_of(runs, folder):
    """The report's page. It may log no error, open no dialog and fetch nothing."""
    from playwright.sync_api import sync_playwright

    succeed("report", *runs, "--out", file := folder / "report.html")
    chromium = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None
    )
    assert chromium, "Install Chromium, and put it on PATH."
    with sync_playwright() as playwright:
        browser, faults = playwright.chromium.launch(executable_path=chromium), []
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on(
            "request", lambda r: r.url.startswith(("data:", file.as_uri())) or faults.append(r.url)
        )
        page.goto(file.as_uri())
        drawn(page)
        yield page
        browser.close()
    assert not faults


def drawn(page):
    page.wait_for_function("""() => [...document.querySelectorAll('.exhibit .panels')]
        .every(node => node.children.length) && [...document.querySelectorAll('.chart')]
        .every(node => node.drawn)""")


def means(chart):
    return chart.evaluate("node => node.drawn.spec.data.values")


@pytest.mark.browser
def test_the_charts_draw_side_by_side_on_relative_depth(page, runs):
    assert page.locator(".claims > tbody > tr").count() == 16
    assert page.locator(".exhibit").count() == page.locator(".exhibit:has(svg)").count() == 12
    for chart in page.locator(".chart").all():
        assert chart.locator(".role-mark path[d]").count() and chart.bounding_box()["width"] > 300
    flows = page.locator(".exhibit").first
    left, right = (flows.locator(".chart").nth(index) for index in (0, 1))
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert [point["depth"] for point in means(left)] == [1 / 8, 3 / 8, 5 / 8, 7 / 8]
    assert len(means(right)) == 12
    assert f"knowstream saliency --run {runs[1]}" in page.locator(".exhibit").nth(1).inner_text()

    flows.locator("select").select_option(label=f"questions, {HOSTILE}")
    drawn(page)
    ids = [case["id"] for case in cases_of(runs[0]).values() if case["dataset"] == HOSTILE]
    rows = table(runs[0], "attention_flow").query("flow == 'kc'")
    expected = rows[rows.id.isin(ids)].groupby("layer").value.mean()
    assert [point["mean"] for point in means(left)] == pytest.approx([*expected], rel=1e-4)


@pytest.mark.browser
def test_the_viewer(page, runs):
    case = next(c for c in cases_of(runs[0]).values() if c["passage"] and c["question"][:2] == "3.")
    page.fill("#search", "3. where")
    drawn(page)
    assert page.locator("#question option").count() == 1
    assert page.locator("#prompt").text_content() == case["prompt"]
    assert page.locator("#prompt mark.key").all_text_contents() == ["Norway"]
    assert page.locator("#prompt mark.subject").all_text_contents() == ["Oslo"]
    rows = table(runs[0], "attention_flow")
    expected = rows[(rows.id == case["id"]) & (rows.flow == "ka")].sort_values("layer").value
    points = [p["mean"] for p in means(page.locator("#curves .chart").first) if p["series"] == "ka"]
    assert points == pytest.approx([*expected], rel=1e-2)
    page.select_option("#condition", "closed_book")
    assert HOSTILE not in page.locator("#prompt").text_content()

    page.fill("#search", "")
    page.check("#flipped")
    flips = pd.read_csv(runs[0] / "deactivate_flips.csv")
    assert page.locator("#question option").count() == flips.id.nunique() > 0
    assert page.locator("#flips tbody tr").count() > 0
    page.select_option("#run", index=1)
    assert page.locator("#nothing").is_visible() and not page.locator("#prompt").is_visible()


@pytest.mark.browser
def test_a_phone_needs_no_sideways_scrolling_and_downloads_work(page, tmp_path):
    page.set_viewport_size({"width": 380, "height": 700})
    page.reload()
    drawn(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    with page.expect_download() as download:
        page.click("a[download='table2.tex']")
    assert download.value.path().read_text() == (tmp_path / "table2.tex").read_text()


@pytest.mark.browser
def test_an_answer_is_shown_with_its_sources(model, tmp_path, no_figures):
    said = ["It is <b>far</b>.", "Nobody goes."]
    row = {"question": "Where?", "passages": [HOSTILE, "It is far."], "response": " ".join(said)}
    log = write_rows(tmp_path / "log.jsonl", [row])
    succeed("sources", "--run", tmp_path, "--model", model, "--cases", log, "--max-new-tokens", 2)
    with report_of([tmp_path], tmp_path) as page:
        verdicts = table(tmp_path, "support").verdict
        buttons = page.locator(".answer button")
        shown = [" ".join(text.split()) for text in buttons.all_text_contents()]
        assert shown == [f"{text} {verdict}" for text, verdict in zip(said, verdicts, strict=True)]
        assert page.locator(".answer li").all_text_contents() == row["passages"]
        buttons.last.click()
        assert [b.get_attribute("aria-pressed") for b in buttons.all()] == ["false", "true"]
