"""Prompts with several passages: how they are built, measured and summarised."""

import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from nnsight.modeling.transformers import TransformersModel

import knowstream as ks
from helpers import (
    assert_same_results,
    cases_of,
    per_case,
    refused,
    succeed,
    table,
    without_figures,
    write_rows,
)
from knowstream.cases.text import contains
from knowstream.run.folder import Run
from reference import Plain

BUILD = ("--dataset", "sample", "--limit", 3, "--max-new-tokens", 3, "--ner", "none")
BUILD += ("--passages", 3, "--gold-position", "2,0")
TABLES = ["passage_flow", "knockout_passages"]
SLOW_FAMILIES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("llama-3", "qwen-2.5", "gpt-2")
]


def measured(folder, model, *options):
    with without_figures():
        succeed("build-passages", "--run", folder, "--model", model, *BUILD, *options)
        succeed("many-passages", "--run", folder, "--conditions", "gold,fake", *options)
    return folder


@pytest.fixture(scope="module")
def several(model, tmp_path_factory):
    return measured(tmp_path_factory.mktemp("several"), model)


def test_the_gold_passage_moves_among_the_same_negatives(several):
    cases = cases_of(several)
    placed = [case for case in cases.values() if case.get("gold_position") is not None]
    assert {(c["condition"], c["variant"]) for c in placed} == {
        (condition, at) for condition in ("gold", "fake") for at in "02"
    }
    for case in placed:
        at, texts = case["gold_position"], case["passages"]
        assert [contains(text, [case["planted"]]) for text in texts] == [i == at for i in range(3)]
        first = cases[case["id"], case["condition"], "0"]["passages"]
        assert texts[:at] + texts[at + 1 :] == first[1:] and texts[at] == first[0]
    for case in cases.values():
        several = case["kind"] == "question" and case["condition"] != "closed_book"
        assert len(set(case.get("passages", []))) == 3 * several
        for index, text in enumerate(case.get("passages", [])):
            ((start, end),) = case["spans"][f"passage_{index}"]
            assert case["prompt"][start - 10 : end] == f"\nPassage: {text}"
            assert contains(text, case["answers"]) == (
                case["condition"] == "gold" and index == case["gold_position"]
            )


@pytest.mark.parametrize("family", ["gemma-2", *SLOW_FAMILIES])
def test_flow_and_knockout_equal_the_plain_ones(model_of, family, tmp_path):
    plain, run = Plain(model_of(family)), measured(tmp_path, model_of(family))
    for case, rows in per_case(run, "passage_flow"):
        weights = plain.weights(case).sum(1)
        assert len(rows) == 2 * 3 * len(weights)
        for (destination, passage), part in rows.groupby(["destination", "passage"]):
            paid = weights[:, plain.span(case, destination)]
            expected = paid[..., plain.span(case, f"passage_{passage}")].sum((1, 2))
            np.testing.assert_allclose(part.value, expected[part.layer.tolist()], atol=1e-4)
    for stored, rows in per_case(run, "knockout_passages"):
        case = stored | {"lead": ""}
        end = len(plain.prompt(case)) + len(plain.answer(case, case["response"])) - 1
        rest = range(plain.span(case, "passage_2")[-1] + 1, end)
        for row in rows.itertuples():
            source = plain.span(case, f"passage_{row.passage}")
            expected = [
                plain.knockout(case, case["response"], source, rest, layers)
                for layers in ([], plain.layers)
            ]
            assert [row.logp_clean, row.logp_cut] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_pieces_and_shards_change_nothing(several, model, tmp_path):
    with mock.patch("knowstream.model.traced.SHORTEST_PIECE", 7):
        assert_same_results(measured(tmp_path / "a", model, "--batch-tokens", 1), several, TABLES)
    folder = shutil.copytree(several, tmp_path / "b")
    for name in TABLES:
        (folder / f"{name}.parquet").unlink()
    for shard in ("1/2", "0/2"):
        with without_figures():
            succeed("many-passages", "--run", folder, "--conditions", "gold,fake", "--shard", shard)
    assert_same_results(folder, several, TABLES)


def test_planted_sources_are_counted(several, tmp_path):
    """The knockout names passage 0 and attention passage 2. Only position 0 is answered right."""
    run = Run(shutil.copytree(several, tmp_path / "run"))
    for case in run.cases:
        case.response = case.planted if case.variant == "0" else "No idea"
    run.write_cases(run.cases)
    shutil.rmtree(run.state / "skipped")  # The planted tables below have no record.
    cut, flow = (table(run.path, name) for name in reversed(TABLES))
    cut = cut.assign(logp_clean=0.0, logp_cut=-2.0 * (cut.passage == 0))
    cut.to_parquet(run.path / "knockout_passages.parquet")
    flow.assign(value=1.0 * flow.passage).to_parquet(run.path / "passage_flow.parquet")
    succeed("many-passages", "--run", run.path, "--conditions", "gold")

    named = pd.read_csv(run.path / "passage_attribution.csv").query("condition == 'gold'")
    expected = {"knockout": 1, "attention": 0, "attention per token": 0, "chance": 1 / 3}
    assert dict(zip(named.method, named["mean"], strict=True)) == pytest.approx(expected, abs=1e-5)
    by_position = pd.read_csv(run.path / "passage_positions.csv").query("condition == 'gold'")
    means = by_position.pivot(index="position", columns="measure", values="mean").to_dict("list")
    planted = {"flow": [0, 2], "knockout": [2, 0]}  # planted by place, so a negative's are the same
    others = {f"other_{name}": values for name, values in planted.items()}
    assert means == {"accuracy": [1, 0], **planted, **others}
    assert set(pd.read_csv(run.path / "passage_sources.csv").passage) == {0}
    assert (run.path / "figures/passage_positions_questions.png").exists()
    drawn = (run.path / "figures/passage_positions_questions.svg").read_text()
    assert 'stroke="#D55E00"' in drawn, "a negative needs a colour of its own"

    with without_figures():  # One question's positions now fall into different groups.
        succeed("many-passages", "--run", run.path, "--conditions", "gold", "--by", "variant")
    split = pd.read_csv(run.path / "passage_positions_by_variant.csv")
    accuracy = split.query("measure == 'accuracy' and condition == 'gold'")
    assert accuracy[["variant", "position", "mean"]].values.tolist() == [[0, 0, 1], [2, 2, 0]]


def test_own_cases_take_a_list(model, tmp_path, no_figures):
    passages = ["Rome is old.", {"title": "Oslo", "text": "It lies in Norway."}, "Bern is small."]
    rows = [
        {"id": "a", "question": "Where is Oslo?", "passages": passages, "answers": ["Norway"]},
        {"id": "b", "question": "What is old?", "passage": passages[:2]},
    ]
    start = ("--run", tmp_path, "--model", model, "--cases", write_rows(tmp_path / "a.jsonl", rows))
    assert "--method attention" in succeed("many-passages", *start, "--method", "knockout")
    cases = cases_of(tmp_path)
    assert (
        cases["a", "gold"]["gold_position"] == 1
        and cases["b", "retrieved"]["gold_position"] is None
    )
    assert table(tmp_path, "knockout_passages").groupby("id").size().to_dict() == {"a": 3, "b": 2}
    gap = write_rows(tmp_path / "gap.jsonl", [{"question": "Who?", "passages": ["", *passages]}])
    assert "shift the others" in refused(
        "many-passages", "--run", tmp_path / "b", *start[2:-1], gap
    )
    succeed("knockout", *start, "--edge", "passage_2>last")
    assert set(table(tmp_path, "knockout").query("edge == 'passage_2>last'").id) == {"a"}


def test_all_measures_the_passages_too(model, tmp_path, no_figures):
    rows = [{"question": "Who?", "passages": ["Rome is old.", "It is Ann."], "answers": ["Ann"]}]
    start = ("all", "--run", tmp_path / "run", "--model", model, "--max-new-tokens", 3)
    start += ("--cases", write_rows(tmp_path / "a.jsonl", rows))
    priced = succeed(*start, "--dry-run")
    succeed(*start)
    for name in TABLES:
        assert name in priced and {*table(tmp_path / "run", name).passage} == {0, 1}

    assert "Next: knowstream many-passages" in succeed("logit-lens", "--run", tmp_path / "run")

    loaded = TransformersModel(str(model), task="text-generation", dispatch=True)
    for name in TABLES:
        assert {*ks.analyse(name, loaded, rows, max_new_tokens=3).passage} == {0, 1}


@pytest.mark.slow
def test_a_named_version_as_a_job(several, tmp_path, no_figures):
    folder = shutil.copytree(several, tmp_path / "run")
    options = ("--conditions", "gold,fake", "--as", "job", "--remote", "--host", "local")
    succeed("many-passages", "--run", folder, *options)
    for name in TABLES:
        (folder / f"{name}-job.parquet").replace(folder / f"{name}.parquet")
    assert_same_results(folder, several, TABLES)


def test_mistakes_are_named(several, built, model, tmp_path):
    assert "No case has several passages" in refused("many-passages", "--run", built)
    start = ("build-passages", "--run", tmp_path, "--model", model, "--dataset", "sample")
    assert "below 3" in refused(*start, "--passages", 3, "--gold-position", 3)
    assert "Add --passages" in refused(*start, "--gold-position", 1)
    assert "not a valid integer" in refused(*start, "--passages", 3, "--gold-position", "0,x")
    assert "--overwrite" in refused("build-passages", "--run", several, *BUILD, "--passages", 4)
    assert "lower --passages" in succeed(
        *start, "--limit", 1, "--passages", 40, "--conditions", "gold"
    )
