"""What the report says in words: its opening, and who overtakes whom in a case's lens."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import planted_rivers
from knowstream.files.storage import read_csv, write_csv
from knowstream.run.folder import Run
from knowstream.tools.recorded import command_line
from knowstream.tools.report import (
    case_lens,
    claim_figures,
    claim_table,
    opening,
    paper_figures,
    terms,
)

STORED = Path(__file__).parents[1] / "fixtures/format-2"


@pytest.fixture(scope="module")
def rivers(tmp_path_factory):
    return planted_rivers.run(tmp_path_factory.mktemp("rivers"))


def test_the_opening_has_the_planted_numbers(rivers):
    accuracy, fakes, peak, served = opening.sentences(rivers)
    # The data sets weigh the same: (10/10 + 13/14) / 2 are right, and (7/10 + 10/14) / 2 repeat.
    assert "right on 96% of 24 questions, against 50% with no passage" in accuracy
    assert "+46 points (95% interval" in accuracy and accuracy.endswith("so passages help.")
    assert "repeats it on 71% of 24 questions (95% interval" in fakes
    assert "On 26% it follows its memory" in fakes
    assert "on 49% of the 12 that it gets right with no passage, which is too few" in fakes
    assert "the model's own answer" in peak and "a single layer" in peak
    assert "over 24 questions" in peak and "at layer 5, of layers 0 to 7. Only 6 layers" in peak
    assert served.startswith("Of 2 sentences in 1 response") and served.endswith("for 1.")


def test_the_opening_claims_no_more_than_its_intervals(rivers):
    def accuracy(right):
        cases = [
            replace(c, cem=float(right(c, planted_rivers.IDS.index(c.id)))) for c in rivers.cases
        ]
        return opening.accuracy(cases, "question")

    assert accuracy(lambda c, n: c.condition != "gold" and n > 2).endswith("so passages hurt.")
    assert accuracy(lambda c, n: n % 2 or (c.condition, n) == ("gold", 0)).endswith("nothing.")
    assert "interval" not in accuracy(lambda c, n: c.condition == "gold")  # it would be 100 to 100
    few = [case for case in rivers.cases if case.dataset == "rivers"]
    assert "too few" in opening.accuracy(few, "question")
    assert "interval" not in opening.accuracy(few, "question") + opening.false_passages(few, "")
    assert "10 questions, which is too few" in opening.false_passages(few, "question")
    uneven = [replace(c, dataset="tiny") if c.id == few[0].id else c for c in rivers.cases]
    for sentence in (opening.accuracy, opening.false_passages):
        assert "This leaves out rivers and tiny, which each" in sentence(uneven, "question")
    assert [opening.share({"mean": mean}) for mean in (0, 0.2, 99.8)] == [
        "0%",
        "under 1%",
        "over 99%",
    ]


def test_the_opening_leaves_out_what_was_not_measured(rivers):
    gold = [case for case in rivers.cases if case.condition == "gold"]
    assert opening.accuracy(gold, "question").endswith("is right on 96% of 24 questions.")
    assert opening.false_passages(gold, "question") == ""
    unscored = [replace(case, answers=[], cem=None) for case in rivers.cases]
    assert opening.accuracy(unscored, "question") == ""
    assert "gets right" not in opening.false_passages(unscored, "question")
    unasked = [replace(case, internal_answer=None) for case in unscored]
    assert "memory" not in opening.false_passages(unasked, "question")
    assert opening.attention_peak(Run(STORED)) == ""  # of three questions
    served = Run(rivers.path)
    served.cases = [replace(case, served={"response": "Another model's"}) for case in rivers.cases]
    assert opening.sentences(served) == opening.sentences(rivers)[2:]


def test_the_sample_is_known_by_its_questions_and_not_only_by_its_name():
    run = Run(STORED)
    for cases in ([c for c in Run(STORED).cases if c.kind == k] for k in ("question", "fact")):
        run.cases = cases
        assert opening.uses_sample(run)
    run.cases = [replace(case, question="Who am I?") for case in run.cases]
    assert not opening.uses_sample(run)


def lens(external, readable=0, **other):
    internal = case_lens.Reading(["internal"], "Nile", 1, " N", 0, True, np.zeros(4))
    rival = case_lens.Reading(["external"], "Volga", 2, " V", 0, True, np.array(external, float))
    return case_lens.figure([internal, replace(rival, **other)], 4, readable)


@pytest.mark.parametrize(
    ("external", "words", "layers"),
    [
        ([1, -1, 1, 1], "(external) overtakes “Nile” (internal) at layer 2, and", [2]),
        ([1, -1, 1, 1], "That is the last of 2 changes of the lead.", [2]),
        ([1, 1, 1, -1], "(internal) overtakes “Volga” (external) at layer 3.", [3]),
        ([-1, np.nan, 1, 1], "by layer 2, and is ahead at every measured layer", [2]),
        ([-1, -1, -1, -1], "(internal) is ahead of “Volga” (external) at every layer.", []),
    ],
)
def test_where_an_answer_overtakes(external, words, layers):
    chart = lens(external)
    assert words in chart["note"] and chart["params"]["overtaken"] == layers


def test_nothing_is_concluded_from_layers_that_the_lens_cannot_read():
    chart = lens([-1, 1, 1, 1], readable=2)
    assert "at every layer from 2 on. The layers below 2 are faded" in chart["note"]
    assert not chart["params"]["overtaken"] and "not readable" in chart["chart"].to_json()
    unknown = lens([-1, 1, 1, 1], readable=None)
    assert "overtakes" not in unknown["note"] and unknown["unread"] == 3
    assert lens([-1, 1, 1, 1], readable=4)["note"].startswith("All layers are faded")
    assert "not readable" not in lens([-1, 1, 1, 1])["chart"].to_json()  # nor does it spread


def test_a_case_can_become_readable_later_than_its_group():
    reading = case_lens.Reading(
        ["internal"], "Nile", 1, " N", 0, True, np.array([-20, -9, -12, -1])
    )
    of_group = case_lens.Readable(first_layer=1, guess=-10.8)
    assert case_lens.readable_from([reading], of_group) == 3
    assert case_lens.readable_from([reading, replace(reading, logprobs=np.zeros(4))], of_group) == 1


@pytest.mark.parametrize("other", [{"answer": "the Nile"}, {"offset": 1}, {"token": 1}])
def test_only_different_answers_at_one_position_compete(other):
    chart = lens([-1, -1, 1, 1], **other)
    assert chart["note"].startswith("No contest") and len(chart["rows"]) == 2
    assert not chart["params"]["overtaken"]
    assert chart["rows"][1]["curve"].endswith("at position 2") == ("offset" in other)


def test_terms_are_whole_words():
    assert [*terms.terms_in(["no_ik under hard_minus", "Keys"])] == ["hard_minus", "key", "no_ik"]


def test_the_page_has_no_interval_under_twenty_questions(rivers):
    claims, tests = claim_table.judge(rivers)
    shown = [row for claim in claim_figures.with_evidence(claims, tests) for row in claim["tests"]]
    assert {(n, "[" in text) for _, _, text, n, *_ in shown} == {(10, 0), (14, 0), (24, 1)}
    assert tests.low.notna().all()
    views = paper_figures.described(paper_figures.WANG[0], [rivers])["views"]
    assert ["low" in view["panels"][0][0]["rows"][0] for view in views] == [1, 0, 0]


def test_runs_and_heatmaps_of_one_component_share_a_scale(rivers):
    def limits_and_values(figures):
        rows = [row for figure in figures for row in figure["rows"]]
        values = [row.get(name, []) for row in rows for name in ("mean", "low", "high")]
        (limits,) = {tuple(figure["params"]["limits"]) for figure in figures}
        return limits, pd.Series(np.concatenate(values), dtype=float)

    view = paper_figures.described(paper_figures.WANG[0], [rivers, Run(STORED)])["views"][0]
    limits, values = limits_and_values(view["panels"][0])
    assert limits == (0, values.max())
    (view,) = paper_figures.described(paper_figures.WANG[4], [Run(STORED)])["views"]  # one data set
    for measure in ("d", "d_relative"):
        figures = [
            figure for (figure,) in view["panels"] if figure["title"].split(",")[0] == measure
        ]
        limits, values = limits_and_values(figures)
        assert limits == (-values.abs().max(), 0, values.abs().max())


def test_a_step_that_is_out_of_date_is_offered_with_its_options(rivers):
    run, name = Run(rivers.path), "causal_tracing"
    options = {"model": "m", "limit": 1, "overwrite": True, "chat": False, "job_seconds": 1200.0}
    options |= {"samples": 3, "roles": ["last_subject", "last"], "method": "exact"}
    run.info["steps"][name] = step = {"commands": [{"options": options, "seconds": 1}] * 2}
    given = "--limit 1 --samples 3 --roles last_subject,last"
    assert command_line(run, name) == f"knowstream causal-tracing {given} --run {run.path}"
    step["commands"].append({"options": {"samples": 2}})
    assert command_line(run, name) == f"knowstream causal-tracing --samples 2 --run {run.path}"


def test_two_rows_for_one_point_are_not_drawn(rivers, tmp_path, capsys):
    run = Run(shutil.copytree(rivers.path, tmp_path / "run"))
    rows = read_csv(file := run.path / "attention_flow_summary.csv")
    write_csv(file, pd.concat([rows, rows[rows.flow == "kq"].assign(mean=0)]))
    view = paper_figures.described(paper_figures.WANG[0], [run])["views"][0]
    assert [chart["title"][:2] for (chart,) in view["panels"]] == ["kc", "ck", "ka"]
    assert "several rows for one point" in capsys.readouterr().err
