"""`step.report` gives what plain pandas gives, and never averages what must stay apart."""

import json
import re
import runpy
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import knowstream as ks
from helpers import ROOT, succeed, table
from knowstream.results import findings
from knowstream.results.reporting import Reporter

EXPERIMENTS = [{"span": span, "seed": seed} for span in ("query", "key") for seed in (1, 2)]
LABELS = ["condition", "span", "seed"]


class Files:
    """Keeps what a report would write."""

    def __init__(self):
        self.tables, self.charts = {}, {}
        self.run = SimpleNamespace(cases=[SimpleNamespace(condition="gold")])

    def summary(self, name, summary, caption):
        if len(summary):
            self.tables[name] = summary

    def figures(self, name, title, summary, plot, usual):
        for values, shown in ks.stats.headline(summary).groupby(["group", *usual]):
            self.charts[name, *values[1:]] = lambda shown=shown: json.dumps(plot(shown).to_dict())


@pytest.fixture
def rows():
    """Random numbers. Each question has two cases of each condition."""
    levels = {
        "id": [f"q{number:02}" for number in range(24)],
        "condition": ["gold", "fake"],
        "variant": ["0", "1"],
        "span": ["query", "key"],
        "seed": [1, 2],
        "layer": range(6),
    }
    rows = pd.DataFrame(product(*levels.values()), columns=[*levels])
    value, other = np.random.RandomState(0).randn(2, len(rows))
    return rows.assign(group="questions", dataset="d", value=value, other=other)


def report(rows, measures="Nats", asked=EXPERIMENTS, **how):
    """What is printed, and the files. An experiment that is not `asked` has no cases."""
    experiments = [ks.Experiment("t", ["a case"] if c in asked else [], **c) for c in EXPERIMENTS]
    files = Files()
    printed = Reporter(files, 6, experiments).report("t_summary", "Title", rows, measures, **how)
    return SimpleNamespace(**vars(printed), **vars(files))


def assert_means(summary, rows, labels, column="value"):
    expected = rows.groupby(labels)[column].mean().to_dict()
    assert summary.set_index(labels)["mean"].to_dict() == pytest.approx(expected)
    assert len(summary) == len(expected) and set(summary.n) == {rows.id.nunique()}


def minus(rows, baseline):
    base = rows[rows.condition == baseline].value.to_numpy()
    others = rows[rows.condition != baseline]
    return others.assign(value=others.value - base)


@pytest.mark.parametrize("in_chunks", [False, True])
def test_the_summaries_equal_plain_pandas(rows, in_chunks):
    chunks = ks.Chunks(lambda: [rows[rows.id < "q10"], rows[rows.id >= "q10"]])
    made = report(chunks if in_chunks else rows).tables
    assert [*made] == ["t_summary", "t_overall", "t_differences"]
    assert_means(made["t_summary"], rows, [*LABELS, "layer"])
    assert_means(made["t_overall"], rows, LABELS)
    assert_means(made["t_differences"], minus(rows, "gold"), LABELS)


def test_stages_average_the_layers_that_were_measured(rows):
    rows = rows[rows.layer > 0]
    made = report(rows, cuts=[2, 3, 5], minus="fake")
    names = {1: "1 refinement", 2: "2 elicitation", 3: "3 expression", 4: "3 expression"}
    rows = rows.assign(stage=rows.layer.map(names | {5: "4 contestation"}))
    assert_means(made.tables["t_stages"], rows, [*LABELS, "stage"])
    assert_means(made.tables["t_differences"], minus(rows, "fake"), [*LABELS, "stage"])
    assert [*made.tables["t_stages"].layers.unique()] == ["1 to 1", "2 to 2", "3 to 4", "5 to 5"]
    assert [*made.table] == ["group", "span", "seed", "condition", *rows.stage.unique(), "n"]


def test_each_measure_has_its_means_and_axis_and_the_first_is_printed(rows):
    made = report(rows, {"other": "Metres", "value": "Nats"}, minus=None)
    assert [*made.tables] == ["t_summary", "t_overall"]
    for measure, summary in made.tables["t_overall"].groupby("measure"):
        assert_means(summary, rows, LABELS, measure)
    assert_means(made.summary, rows, [*LABELS, "layer"], "other")
    first = rows.query("span == 'query' and seed == 1 and condition == 'gold'").other.mean()
    assert made.table.gold[0].startswith(f"{first:.3g} [")
    assert made.title == "Title\nMetres, mean over layers"
    chart = made.charts["t", "value"]()
    assert "Nats" in chart and "Metres" not in chart


@pytest.mark.parametrize("over", ["span", "condition"])
def test_rows_without_layers_are_drawn_as_bars(rows, over):
    rows = rows[rows.layer == 0].drop(columns="layer")
    made = report(rows, over=over)
    assert [*made.tables] == ["t_summary", "t_differences"]
    assert_means(made.summary, rows, LABELS)
    assert_means(made.tables["t_differences"], minus(rows, "gold"), LABELS)
    assert '"bar"' in made.charts["t",]()


def test_files_hold_every_experiment_and_the_terminal_those_asked_for(rows):
    made = report(rows, asked=[{"span": "key", "seed": 2}], usual={"seed": 1})
    assert_means(made.tables["t_overall"], rows, LABELS)
    assert_means(made.summary, rows.query("span == 'key' and seed == 2"), [*LABELS, "layer"])
    assert made.table[["span", "seed"]].to_numpy().tolist() == [["key", 2]]
    assert [*made.charts] == [("t", 1), ("t", 2)]
    assert re.findall(r'"text": "(key|query)"', made.charts["t", 1]()) == ["query", "key"]

    usual = report(rows, asked=EXPERIMENTS[::2], usual={"seed": 1}).table
    assert "seed" not in usual and [*usual.span] == ["query", "key"]
    unasked = report(rows, asked=[])
    assert unasked.table.empty and unasked.sentences == [] and "t_summary" in unasked.tables
    assert report(rows[:0]).tables == {}


def test_rows_without_a_label_are_refused_and_not_dropped(rows):
    both = pd.concat([rows.assign(part="mlp"), rows.assign(part=None)])
    with pytest.raises(ks.UserError, match="`part` apart, and some rows have None"):
        report(both, by="part")


def test_the_data_set_is_kept_apart_anyway(rows):
    assert report(rows, by=["dataset"]).summary.equals(report(rows).summary)


def test_a_sentence_names_the_field_that_its_summary_lacks(rows):
    with pytest.raises(ks.UserError, match="field 'head'"):
        findings.change(report(rows).summary, "head {head} {changes} it {by}")


def test_rows_that_differ_in_an_unnamed_column_are_not_averaged(rows):
    both = pd.concat([rows.assign(part="mlp"), rows.assign(part="attention", value=rows.other)])
    for unclear in (both, rows.drop(columns="seed")):
        with pytest.raises(ks.UserError, match="`by`"):
            report(unclear)
    assert_means(report(both, by=["part"]).summary, both, [*LABELS, "part", "layer"])


@pytest.mark.parametrize(
    ("how", "advice"),
    [
        ({"measures": {"valeu": "Nats"}}, "`valeu`"),
        ({"over": "head"}, "`head`"),
        ({"minus": "Gold"}, "names no condition"),
        ({"by": ["measure"]}, "Rename"),
        ({"over": "span", "cuts": [1, 2, 3]}, "only over layers"),
    ],
)
def test_a_mistake_is_named(rows, how, advice):
    with pytest.raises(ks.UserError, match=advice):
        report(rows, **how)


def test_the_sentence_names_the_mean_that_is_furthest_from_zero(rows):
    """A mean over layers would rank the other experiment first."""
    rows.loc[rows.seed == 1, "value"] += 1
    is_peak = (rows.span == "key") & (rows.seed == 2) & (rows.layer == 4)
    rows.loc[is_peak, "value"] -= 3
    mean = rows.value[is_peak & (rows.condition == "gold")].mean()
    (said,) = report(rows).sentences
    assert said.startswith(
        f"Title. Questions, gold (n = 24): the mean for span key, seed 2, layer 4 is {mean:.3g} ["
    )
    assert said.endswith("]. Of the 24 means under gold, none is further from zero.")
    (few,) = report(rows[rows.id < "q05"]).sentences
    assert "too few for a conclusion" in few and "[" not in few


@pytest.mark.parametrize(("low", "doubt"), [(-0.1, "spans zero"), (0.01, "can be chance")])
def test_the_sentence_says_when_a_mean_may_be_zero(low, doubt):
    means = pd.DataFrame({"head": range(20), "mean": 0.0, "low": -0.5, "high": 0.5})
    means.loc[7, ["mean", "low", "high"]] = 0.5, low, 1
    means = means.assign(group="questions", dataset="d", condition="gold", n=30, datasets=1)
    (said,) = findings.furthest(means, ["head"])
    assert "head 7 is 0.5" in said and said.endswith(f"{doubt}.")


def test_the_guides_further_quantity(run, tmp_path, no_figures):
    options = ["--run", str(run), "--limit", "2", "--edge", "key>query", "--conditions", "gold"]
    succeed("knockout", *options)
    guide = (ROOT / "docs/changing-a-script.md").read_text()
    lines = re.search(r"^    nats = .*\n(    .*\n)+", guide, re.MULTILINE)[0].splitlines(True)
    end = "        step.conclude(stage_finding, falls)\n"
    text = (ROOT / "analyses/04_knockout.py").read_text()
    (tmp_path / "mine.py").write_text(text.replace(end, end + "".join(" " * 4 + s for s in lines)))
    main = runpy.run_path(str(tmp_path / "mine.py"))["main"]
    said = CliRunner().invoke(main, options, catch_exceptions=False).output
    assert "measured already" in said and "Cutting a stage. Questions, gold (n = 2" in said
    assert said.count("Why n = 2 for questions under gold: 4 questions built, minus 2 beyond") == 2
    cuts = table(run, "knockout").query("id.str.contains('questions')")
    summary = pd.read_csv(run / "knockout_nats.csv").query("group == 'questions'")
    expected = (cuts.logp_clean - cuts.logp_cut).groupby([cuts.control, cuts.stage]).mean()
    assert [*summary["mean"]] == pytest.approx([*expected], rel=1e-4, abs=1e-9)
