"""What `knowstream all` leaves: tables, summaries that follow from them, figures and the report."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from helpers import (
    OWN_CASES,
    TABLES,
    cases_of,
    info_of,
    refused,
    succeed,
    table,
    write_rows,
)
from knowstream.files.storage import write_csv
from knowstream.results import charts

COLUMNS = {
    "attention_flow": "layer flow value edges",
    "saliency": "layer flow value edges method",
    "attention_contribution": "layer source value",
    "knockout": "edge first_layer last_layer logp_clean logp_cut control target",
    "causal_tracing": "component position role layer p_clean p_corrupt p_restored",
    "deactivate": "setting response em cem f1 nll_internal nll_external",
    "logit_lens": "layer component target logit logprob rank",
}
HOSTILE = '=1+1 </script><img src="x">'


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    options = ("--dataset", "sample", "--limit", 6, "--max-new-tokens", 4)
    extras = ("--with", "causal-tracing --samples 2 --limit 2", "--with", "kape --lowest 0.2")
    extras += ("--with", "build-passages --subjects given")
    output = succeed("all", "--run", folder, "--model", model, *options, *extras)
    assert output.strip().endswith(f"Report: {folder / 'report.html'}")
    return folder


def mean_in(file, **cell):
    summary = pd.read_csv(file)
    (mean,) = summary.merge(pd.DataFrame([cell]))["mean"]
    return pytest.approx(mean, rel=1e-4, abs=0)


def test_every_table_has_its_columns(whole):
    for name, columns in COLUMNS.items():
        rows = table(whole, name)
        assert {"id", "condition", "variant", "ran_on", "precision", *columns.split()} <= set(rows)
    assert {"layer", "neuron", "p_ik", "p_ek", "kape", "kind"} <= set(table(whole, "kape"))
    assert {"format", "model", "commit", "precision", "template", "seed", "versions"} <= set(
        info_of(whole)
    )


def test_each_script_takes_its_default_cases(whole):
    def taken(name, kind):
        rows = table(whole, name)
        return set(rows.condition[rows.id.str.startswith(f"sample-{kind}")])

    subjects = {"closed_book", "gold", "random"}
    assert {name: (taken(name, "questions"), taken(name, "facts")) for name in COLUMNS} == {
        "attention_flow": ({"gold", "fake", "hard", "hard_minus", "random"}, set()),
        "attention_contribution": ({"gold", "fake"}, subjects),
        "saliency": ({"gold", "fake"}, set()),
        "knockout": ({"gold", "hard", "hard_minus", "random"}, subjects),
        "causal_tracing": (set(), subjects),
        "deactivate": ({"closed_book", "gold", "hard_minus", "fake"}, set()),
        "logit_lens": ({"gold", "fake", "random"}, set()),
    }


def test_summaries_follow_from_the_tables(whole):
    gold = {"condition": "gold", "questions": "shared"}

    rows = table(whole, "attention_flow").query("condition == 'gold' & flow == 'kq' & layer == 1")
    for measure, n in (("total", 1), ("per_edge", rows.edges), ("per_key_token", rows.key_tokens)):
        cell = {**gold, "flow": "kq", "layer": 1, "measure": measure}
        assert (rows.value / n).mean() == mean_in(whole / "attention_flow_summary.csv", **cell)

    cut = table(whole, "knockout").query("condition == 'gold' & ~control & layer == 1")
    rows = cut[cut.edge == "key>query"]
    d = np.exp(rows.logp_clean) - np.exp(rows.logp_cut)
    cell = {**gold, "control": False, "stage": "2 elicitation"}
    assert d.mean() == mean_in(whole / "knockout_stages.csv", **cell, measure="d")
    relative = (d / np.exp(rows.logp_clean)).mean()
    assert relative == mean_in(whole / "knockout_stages.csv", **cell, measure="d_relative")
    rows = cut[cut.edge == "subject>last"]
    change = (np.exp(rows.logp_cut) / np.exp(rows.logp_clean) - 1).mean()
    assert change == mean_in(whole / "knockout_windows.csv", **gold, edge="subject>last", layer=1)

    rows = table(whole, "causal_tracing").query("condition == 'gold' & component == 'mlp'")
    rows = rows[rows.role == "last_subject"]
    file = whole / "causal_tracing_overall.csv"
    aie, total = (rows[p].mean() - rows.p_corrupt.mean() for p in ("p_restored", "p_clean"))
    assert aie == mean_in(file, **gold, effect="mlp at last_subject")
    assert total == mean_in(file, **gold, effect="total")

    rows = table(whole, "deactivate").query("condition == 'gold'")
    losses = rows.groupby("setting").nll_external.mean()
    cell = {"condition": "gold", "measure": "external", "setting": "no_ek"}
    ratio = np.exp(losses["no_ek"] - losses["normal"])
    assert ratio == mean_in(whole / "deactivate_perplexity.csv", **cell)

    rows = table(whole, "logit_lens").query("condition == 'gold' & component == 'mlp' & differ")
    logits = rows[rows.layer == 2].groupby("target").logit.mean()
    cell = {"condition": "gold", "component": "mlp", "layer": 2}
    lead = logits["external"] - logits["internal"]
    assert lead == mean_in(whole / "logit_lens_contest.csv", **cell)


def test_every_figure_has_four_formats_titled_axes_and_the_palette(whole):
    steps = info_of(whole)["steps"]
    for name in [*steps][1:]:
        assert any(file.endswith(".png") for file in steps[name]["outputs"]), name
    for file in whole.glob("figures/*.vl.json"):
        stem = str(file).removesuffix(".vl.json")
        for suffix, start in ((".png", b"\x89PNG"), (".pdf", b"%PDF"), (".svg", b"<svg")):
            assert file.with_name(f"{stem.rpartition('/')[2]}{suffix}").read_bytes()[:4] == start
        svg = file.with_name(file.name.replace(".vl.json", ".svg")).read_text()
        assert not re.search(r'aria-label="[XY]-axis (?!titled)', svg) and "-axis titled" in svg
        for shades in re.findall(r'"range": (\[[^]]*\])', file.read_text()):
            assert set(json.loads(shades)) <= {*charts.PALETTE, "#FFFFFF"}


def test_a_condition_keeps_its_colour_where_a_panel_lacks_another():
    def panel(*conditions):
        cells = [(layer, name, 1, 0, 2) for layer in (0, 1) for name in conditions]
        return pd.DataFrame(cells, columns=["layer", "condition", "mean", "low", "high"])

    panels = {"a": panel("gold"), "b": panel("closed_book", "gold", "random")}
    svg = charts.render(charts.curves(panels, "y", 2, columns=2))["svg"]
    lines = re.findall(r'Condition: (\w+)"[^>]*"line mark"[^>]*stroke="(#\w+)"', svg)
    assert len(lines) == 4 and all(charts.COLOURS[name] == shade for name, shade in lines)
    assert svg.count("Symbol legend") == 1


def test_the_report_holds_every_figure_and_table_and_needs_no_network(whole):
    page = (whole / "report.html").read_text().partition("<script")[0]
    files = [*whole.glob("*.csv"), *whole.glob("figures/*.svg")]
    assert len(files) > 30 and all(file.name in page for file in files)
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_finished_steps_need_no_model(whole, tmp_path, no_figures):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "run.json").write_text(json.dumps({**info_of(run), "model": "/gone"}))
    (run / "logit_lens_summary.csv").unlink()
    for step in ("attention-flow", "saliency", "knockout", "deactivate", "logit-lens"):
        assert "measured already" in succeed(step, "--run", run)
    name = "logit_lens_summary.csv"
    assert (run / name).read_text() == (whole / name).read_text()


def test_experiments_add_up(whole, tmp_path, no_figures):
    run = shutil.copytree(whole, tmp_path / "run")
    succeed("knockout", "--run", run, "--edge", "context>last", "--window", 2, "--limit", 2)
    succeed("knockout", "--run", run, "--target", "internal", "--limit", 2)
    succeed("saliency", "--run", run, "--method", "ablation", "--limit", 1)
    succeed("causal-tracing", "--run", run, "--samples", 2, "--limit", 2)
    succeed("kape", "--run", run, "--lowest", 0.2, "--tokens", "shared")
    succeed("deactivate", "--run", run, "--neurons", run / "kape-tokens_shared.parquet")
    for name in TABLES:
        before, after = table(whole, name), table(run, name)
        assert len(before.merge(after)) == len(before), name
        grew = name in ("knockout", "saliency", "causal_tracing", "deactivate")
        assert (len(after) > len(before)) == grew, name
    assert set(table(run, "knockout").target) == {"external", "internal"}


@pytest.mark.parametrize("step", ["attention-flow", "knockout", "causal-tracing", "kape"])
def test_a_script_runs_alone_on_own_cases(model, own_cases, tmp_path, step, no_figures):
    share = ("--find-share", 1) * (step == "kape")
    output = succeed(step, "--run", tmp_path, "--model", model, "--cases", own_cases, *share)
    assert len(table(tmp_path, step.replace("-", "_"))) and "Next: knowstream" in output
    assert cases_of(tmp_path)["nile", "gold"]["key_source"] == "given"


def test_a_users_text_stays_text(model, tmp_path, no_figures):
    rows = [{**OWN_CASES[0], "dataset": HOSTILE}]
    file = write_rows(tmp_path / "cases.jsonl", rows)
    succeed("logit-lens", "--run", tmp_path / "run", "--model", model, "--cases", file)
    succeed("report", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text().partition("<script")[0]
    assert "<td>=1+1 &lt;/script&gt;&lt;img" in page and "<img" not in page
    assert set(pd.read_csv(tmp_path / "run/logit_lens_summary.csv").dataset) == {f"'{HOSTILE}"}
    write_csv(tmp_path / "a.csv", pd.DataFrame({"text": ["-1", "@a", "b"], "number": [-1, 0, 1]}))
    assert (tmp_path / "a.csv").read_text() == "text,number\n'-1,-1\n'@a,0\nb,1\n"


def test_all_traces_facts_and_leaves_questions_to_the_script(model, tmp_path, no_figures):
    quick = "--samples 1 --components residual"
    start = ("--model", model, "--dataset", "sample", "--limit", 4, "--max-new-tokens", 2)
    succeed(
        "all",
        "--run",
        tmp_path,
        *start,
        "--conditions",
        "gold",
        "--with",
        f"causal-tracing {quick}",
    )
    kinds = {name: case["kind"] for (name, _), case in cases_of(tmp_path).items()}
    assert set(table(tmp_path, "causal_tracing").id.map(kinds)) == {"fact"}
    succeed("causal-tracing", "--run", tmp_path, "--roles", "last", *quick.split())
    assert set(table(tmp_path, "causal_tracing").id.map(kinds)) == {"fact", "question"}


def test_the_report_says_when_summaries_lack_rows(run, no_figures):
    succeed("logit-lens", "--run", run, "--limit", 1)
    refused("logit-lens", "--run", run, "--key-source", "given")  # after it has measured the rest
    said = succeed("report", run)  # the command that stopped had no --limit
    assert "Finish it: knowstream logit-lens --run" in said
    assert "Out of date" in (run / "report.html").read_text()
    succeed("logit-lens", "--run", run)
    assert "Finish it" not in succeed("report", run)
    assert pd.read_csv(run / "logit_lens_summary.csv").n.max() == 4


def test_overwriting_one_selection_of_neurons_keeps_another(run, no_figures):
    succeed("kape", "--run", run)
    first = (run / "kape.parquet").read_bytes()
    succeed("kape", "--run", run, "--tokens", "shared", "--overwrite")
    assert (run / "kape.parquet").read_bytes() == first and (
        run / "kape-tokens_shared.parquet"
    ).exists()
    (run / "kape.parquet").write_text("broken")
    succeed("kape", "--run", run, "--overwrite")
    assert (run / "kape.parquet").read_bytes() == first


def test_an_article_makes_no_contest(run, no_figures):
    cases = [*cases_of(run).values()]
    for case in cases:
        if case["condition"] == "gold":
            case["internal_answer"] = f"The {case['external_answer']}"
    write_rows(run / "cases.jsonl", cases)
    succeed("logit-lens", "--run", run, "--overwrite")
    assert table(run, "logit_lens").query("condition == 'gold'").differ.all()
    assert set(pd.read_csv(run / "logit_lens_contest.csv").condition) == {"fake", "random"}
