"""The verdicts, on made-up tables."""

import math
import re

import numpy as np
import pandas as pd
import pytest

import planted
from helpers import succeed, table
from knowstream.files.storage import write_csv
from knowstream.files.twins import with_twins
from knowstream.results import stats
from knowstream.tools.report import (
    case_curves,
    case_viewer,
    claim_figures,
    evidence,
    paper_figures,
    table2,
)
from knowstream.tools.report.claim_table import judge

NAMES = [f"W{n}" for n in range(1, 13)] + [f"G{n}" for n in range(1, 5)]


def claims(run):
    return judge(run)[0].set_index("claim")


def change(run, name, edit):
    edit(table(run.path, name)).to_parquet(run.path / f"{name}.parquet")


@pytest.mark.parametrize(("sign", "expected"), [(1, "holds"), (-1, "fails"), (0, "undecided")])
def test_a_planted_effect_its_opposite_and_none(tmp_path, sign, expected):
    result, tests = judge(planted.run(tmp_path, sign))
    assert dict(zip(result.claim, result.verdict, strict=True)) == dict.fromkeys(NAMES, expected)
    assert set(result.n) == {"40"} and set(tests.verdict) == {expected, ""}
    for claim in claim_figures.with_evidence(result, tests):  # its figures show its deciding tests
        rows = tests[(tests.claim == claim["claim"]) & (tests.verdict != "")]
        drawn = {
            name: mean
            for figure in claim["figures"]
            for row in figure["rows"]
            for name, mean in zip(row["test"], row["mean"], strict=True)
        }
        assert drawn == pytest.approx(rows.set_index("test")["mean"].to_dict(), rel=1e-5)
        assert claim["tally"] == {expected: len(rows)}


@pytest.mark.parametrize(("gap", "expected"), [(0.1, "holds"), (0.3, "undecided")])
def test_an_effect_within_its_rounding_gets_no_verdict(tmp_path, gap, expected):
    """W1's ratio is 0.22 above its bound, and here a second measurement moves it by `gap`."""

    def with_some_twins(rows):
        records = rows.to_dict("records")
        twins = [row | {"value": row["value"] + 10 * gap * (row["layer"] < 2)} for row in records]
        rows = pd.DataFrame(with_twins(records, twins))
        return rows.assign(jittered=rows.jittered.where(rows.id.isin(rows.id.unique()[:8]), ""))

    run = planted.run(tmp_path, 1)
    change(run, "attention_flow", with_some_twins)
    result, tests = judge(run)
    w1 = result.set_index("claim").loc["W1"]
    assert tests[tests.claim == "W1"].rounding.tolist() == pytest.approx([gap], rel=0.1)
    assert w1.verdict == expected and ("within the rounding" in w1.note) == (gap > 0.22)
    assert not w1.questions_needed


def test_the_figures_are_the_planted_ones(tmp_path):
    tests = judge(planted.run(tmp_path, 1))[1].groupby("claim")["mean"].agg(list)
    expected = {
        "W1": [1.32],
        "W3": [1.32, 1.32],
        "W4": [1] * 16,
        "W6": [1.32, 1.32],
        "W8": [10, 10],
        "W10": [3, 3],
        "W11": [1.32, 1.32],
        "G1": [0.1, 0.1, 1.25, 0.5, 0.4, 0.5, 0],
        "G2": [1.32, 1.32, 5, 5 / 1.32, 5],
        "G3": [1.32, 1],
    }
    for name, means in expected.items():
        assert tests[name] == pytest.approx(means), name


def test_no_verdict_rests_on_layers_that_the_lens_cannot_read(tmp_path):
    def reversed_below_6(rows):
        return rows.assign(logit=rows.logit.mask(rows.layer < 6, -9 * rows.logit))

    run = planted.run(tmp_path, 1)
    change(run, "logit_lens", reversed_below_6)
    assert claims(run).verdict["W10"] == "fails"

    planted.lens_reads_from(tmp_path, 6)
    result, tests = judge(run)
    assert tests[tests.claim == "W10"]["mean"].tolist() == pytest.approx([3, 3])
    assert "only layers from 6 on" in result.set_index("claim").note["W12"]

    planted.lens_reads_from(tmp_path, 8)
    for claim in claims(run).loc[["W10", "W12"]].itertuples():
        assert (claim.verdict, claim.ours, claim.command) == ("undecided", "", "")
        assert claim.note == "the lens beats guessing in no layer"

    (tmp_path / "logit_lens_readable.csv").unlink()  # as in an older run
    w10 = claims(run).loc["W10"]
    assert w10.verdict == "not run" and w10.command.startswith("knowstream logit-lens")


def test_few_questions_decide_nothing(tmp_path):
    few = claims(planted.run(tmp_path / "a", -1, 18))
    assert set(few.verdict) == {"undecided"} and not few.ours.str.contains("[", regex=False).any()
    assert set(claims(planted.run(tmp_path / "b", -1, 20)).verdict) == {"fails"}


def test_one_test_on_the_wrong_side_fails_a_claim(tmp_path):
    run = planted.run(tmp_path, 1)
    change(run, "attention_flow", lambda t: t.assign(value=t.value + 9 * (t.layer > 5)))
    assert claims(run).verdict["W2"] == "fails"
    assert (
        evidence.verdict(["holds", "undecided"])
        == evidence.verdict(["holds", "not run"])
        == "undecided"
    )


def test_gaps_name_their_command(tmp_path):
    run = planted.run(tmp_path / "my run", 1)
    (run.path / "logit_lens.parquet").unlink()
    change(run, "saliency", lambda t: t.assign(method="ablation"))
    change(run, "causal_tracing", lambda t: t.assign(method="attribution"))
    change(run, "deactivate", lambda t: t[~t.setting.str.endswith("ik")])
    result = claims(run)
    assert result.query("verdict != 'holds'").verdict.to_dict() == {
        **dict.fromkeys(["W5", "W10", "W12", "G1"], "not run"),
        **dict.fromkeys(["W8", "W9", "W11"], "undecided"),
    }
    assert result.command["W10"] == "knowstream logit-lens --run 'my run'"
    assert "gradients" in result.note["W5"] and "no `ik` neuron" in result.note["W8"]
    run.write_cases([case for case in run.cases if case.kind == "question"])
    assert "--dataset knowns" in claims(run).command["G2"]


def test_other_experiments_are_not_mixed_in(tmp_path):
    run = planted.run(tmp_path, 1)

    def beside(rows, **other):
        return pd.concat([rows, rows.assign(**other)])

    change(run, "causal_tracing", lambda t: beside(t, samples=3, p_restored=-9 * t.p_restored))
    change(run, "deactivate", lambda t: beside(t, neurons="effect:2", f1=-9 * t.f1))
    change(run, "deactivate", lambda t: beside(t, neurons="kape (size 2):3", f1=-9 * t.f1))
    change(run, "knockout", lambda t: beside(t, control=True, logp_cut=-t.logp_cut))
    assert set(claims(run).verdict) == {"holds"}


def test_data_sets_weigh_the_same_as_in_every_summary():
    rows = pd.DataFrame({"dataset": ["a"] * 30 + ["b"] * 10, "id": range(40), "group": "questions"})
    rows["value"] = np.random.RandomState(0).randn(40) + 4 * (rows.dataset == "b")
    test = evidence.Test("", [evidence.arm(rows)], np.positive, (0, math.inf))
    columns = ["dataset", "mean", "low", "high", "n"]
    expected = stats.summarise(rows.assign(condition="gold"), [])[columns]
    result = pd.DataFrame(test.results())[columns].sort_values("dataset", ignore_index=True)
    pd.testing.assert_frame_equal(result, expected)


@pytest.mark.parametrize(("sizes", "expected"), [((30, 2), "fails"), ((9, 9, 9), "undecided")])
def test_a_tiny_data_set_decides_nothing(sizes, expected):
    rows = pd.DataFrame({"dataset": np.repeat([*"abc"][: len(sizes)], sizes)}).reset_index()
    rows = rows.assign(id=rows["index"], value=np.where(rows.dataset == "a", -1, 9))
    assert evidence.Test("", [evidence.arm(rows)], np.positive).results()[-1]["verdict"] == expected


def test_an_article_is_no_key(tmp_path):
    run = planted.run(tmp_path, 1)
    for case in run.cases:
        case.external_answer = "The" if case.condition == "random" and case.id < "q/10" else "Oslo"
    run.write_cases(run.cases)
    change(
        run,
        "attention_flow",
        lambda t: t.eval("value = value + 900 * (condition == 'random' and id < 'q/10')"),
    )
    result = claims(run).loc["W6"]
    assert (result.verdict, result.n) == ("holds", "30-40") and "10 random" in result.note
    assert "with articles as keys too, hard / random: 0.12" in result.ours


def test_figures_beside_a_claim_are_on_its_facts(tmp_path):
    run = planted.run(tmp_path, 1)
    change(run, "attention_contribution", lambda t: t[(t.condition != "gold") | (t.id >= "f/04")])
    tests = judge(run)[1]
    assert tests.n[tests.claim == "G2"].tolist() == [36] * 5


@pytest.mark.parametrize(("has_bos", "n"), [(False, "30"), (True, "40")])
def test_a_subject_in_the_very_first_token_is_left_out(tmp_path, has_bos, n):
    run = planted.run(tmp_path, 1)
    run.info["has_bos"] = has_bos
    for case in run.cases:
        opens = case.id < "f/10" and case.condition == "closed_book"
        case.spans = {"subject": [(0, 4) if opens else (3, 7)]}
    run.write_cases(run.cases)
    result = claims(run).loc["G1":]
    assert set(result.n) == {n}
    assert {"left out: 10 facts" in note for note in result.note} == {not has_bos}


def test_an_effect_that_is_sure_but_tiny_does_not_hold(tmp_path):
    run = planted.run(tmp_path, 1)
    change(run, "attention_flow", lambda t: t.assign(value=t.value + 90 * t.key_tokens))
    change(run, "saliency", lambda t: t.assign(value=t.value + 90))
    change(run, "attention_contribution", lambda t: t.assign(value=t.value + 90))
    result = claims(run).verdict
    assert set(result[["W1", "W2", "W3", "W5", "W6", "W11", "G2", "G3"]]) == {"fails"}


def test_what_any_prefix_does_is_no_effect_of_the_context(tmp_path):
    def random_as_gold(rows):
        gold = rows[(rows.condition == "gold") & rows.id.str.startswith("f/")]
        is_kept = (rows.condition != "random") | rows.id.str.startswith("q/")
        return pd.concat([rows[is_kept], gold.assign(condition="random")])

    run = planted.run(tmp_path, 1)
    for name in ("causal_tracing", "attention_contribution", "knockout"):
        change(run, name, random_as_gold)
    assert "holds" not in set(claims(run).verdict[["G1", "G2", "G4"]])


def test_the_users_spans_and_flows_change_no_claim(tmp_path):
    run = planted.run(tmp_path, 1)
    change(run, "knockout", lambda t: t.assign(stage=""))

    def curves():
        return [figure["rows"] for _, figure in case_curves.figures_by_case(run, {"f/00"})]

    before, curves_before = judge(run)[1], curves()

    def with_others(rows):
        rows = rows.assign(corrupted="subject", control=False)
        wrong = rows.assign(p_restored=-9.0)
        return pd.concat([rows, wrong.assign(corrupted="negation"), wrong.assign(control=True)])

    change(run, "causal_tracing", with_others)
    change(run, "attention_flow", lambda t: pd.concat([t, t.assign(flow="no>query", value=99.0)]))
    pd.testing.assert_frame_equal(judge(run)[1], before)
    assert curves() == curves_before != []

    rows = stats.with_groups(run.table("causal_tracing"), run.cases, None)
    summary = stats.summarise(
        rows, [*paper_figures.TRACED, "component", "role", "layer"], "p_restored"
    )
    write_csv(run.path / "causal_tracing_summary.csv", summary)
    views = paper_figures.views_of(paper_figures.GHOSH[0], run)
    assert views["known facts", "", ""]["mean"].min() > 0
    assert {name[1] for name in views} == {"", "control True", "corrupted negation"}
    old = summary.query("corrupted == 'subject' and not control")
    write_csv(run.path / "causal_tracing_summary.csv", old.drop(columns=["corrupted", "control"]))
    assert {name[1] for name in paper_figures.views_of(paper_figures.GHOSH[0], run)} == {""}


def test_the_page_takes_the_users_conditions_spans_and_steps(tmp_path):
    run = planted.run(tmp_path, 1, 4)
    (run.path / "knockout.parquet").unlink()
    names = {"hard": "polite", "hard_minus": "Negated"}
    for case in run.cases:
        case.condition, case.prompt = names.get(case.condition, case.condition), "It never was."
        case.spans = {"context": [(0, 13)], "body": [(0, 13)], "negation": [(3, 8)]}
    run.write_cases(run.cases)
    for name in ("attention_flow", "deactivate"):
        change(run, name, lambda t: t.replace({"condition": names}))
    rows = stats.with_groups(run.table("attention_flow"), run.cases, None).assign(measure="total")
    summary = stats.summarise(rows, ["measure", "flow", "layer"])
    write_csv(run.path / "attention_flow_summary.csv", summary)
    rows = stats.with_groups(run.table("deactivate"), run.cases, None).assign(em=0, cem=0)
    scores = stats.summarise(stats.long(rows, [*table2.SCORES]), ["neurons", "measure", "setting"])
    write_csv(run.path / "deactivate_summary.csv", scores)

    (figure,) = paper_figures.described(paper_figures.WANG[1], [run])["views"][0]["panels"][0]
    assert [row["condition"] for row in figure["rows"]] == ["gold", "fake", "Negated", "polite"]
    assert [*table2.table2([run]).condition.unique()] == ["gold", "Negated"]
    spans = [span for _, span, _ in case_viewer.marked(run.cases[0])]
    assert spans == ["context", "negation", "context"]

    with run.editing() as info:
        info["steps"] = {"heads": {}, "logit_lens-v2": {"script": "my lens.py"}}
    succeed("report", run.path)
    page = (run.path / "report.html").read_text().replace("&#39;", "'")
    titles = re.findall(r"<summary><strong>(.*?)</strong>: \w", page)
    assert titles[7:] == ["08 logit lens", "08 logit lens, as v2", "10 heads"]
    assert f"python 'my lens.py' --run {run.path.name} --as v2" in page
    assert f"knowstream heads --run {run.path.name}" in page


def test_a_control_shares_the_axis_of_its_effect(tmp_path):
    run = planted.run(tmp_path, 1, 4)
    rows = stats.with_groups(run.table("knockout").query("sweep == 'window 9'"), run.cases, None)
    rows = pd.concat([rows.assign(value=5.0), rows.assign(value=0.1, control=True)]).assign(seed=1)
    summary = stats.summarise(rows, ["edge", "control", "sweep", "target", "seed", "layer"])
    write_csv(run.path / "knockout_windows.csv", summary)
    panels = paper_figures.described(paper_figures.GHOSH[-1], [run])["views"][0]["panels"]
    assert [figure["params"]["limits"] for (figure,) in panels] == [[0, 5], [0, 5]]
